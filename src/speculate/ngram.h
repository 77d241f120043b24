/* Drafts with no model: what followed the same last tokens before, in this sequence or in a recent one. It is
 * used by one thread, and allocates nothing once it is made. */
#pragma once

#include "base/error.h"
#include "cache/page_tree.h"
#include "speculate/tree.h"

struct ngram_corpus;

struct ngram_options {
    int64_t capacity;             /* the oldest text is forgotten to stay within this */
    int min_match, max_match;     /* tokens of context */
    int min_breadth, max_breadth; /* children of a node, after the shortest match and after the longest */
    bool by_frequency;            /* PROB; otherwise BFS, which prefers the most recent */
};

/* What the corpus knows of one sequence. {0} is a new one. */
struct ngram_reader {
    int learned; /* leading tokens */
    uint64_t last_entry;
};

struct ngram_corpus *ngram_new(const struct ngram_options *options, ud_error *error);
void ngram_free(struct ngram_corpus *corpus);
void ngram_forget_all(struct ngram_corpus *corpus);

/* Learns the tokens that are new since the reader's last call, and then grows a tree that holds only its
 * root, the last token, to `max_nodes` at most, setting each node's token, parent, depth and confidence.
 * Siblings differ. Text never crosses from one scope to another. */
void ngram_draft(struct ngram_corpus *corpus, struct ngram_reader *reader, const struct cache_scope *scope,
                 const int32_t *tokens, int length, int max_nodes, int max_depth, struct draft_tree *tree);
