/* The radix tree of cached prefixes. Its edges are KV pages: a node is a page with the tokens whose KV it
 * holds, and a path from the root spells a prefix. Only a full page has children.
 *
 *     (root) - [the cat sat on] - [the mat and sl] - [ept]
 *            |                  \ [the mat today.]
 *            \ [the dog ran to]
 *
 * A page cannot be split where two texts part, so siblings may begin alike; none is a prefix of another. They
 * are kept in lexicographic order, in a treap, where the one that shares most with a given run of tokens lies
 * on that run's search path. Nodes are indexed by page, so nothing is allocated after the start. */
#pragma once

#include "base/arena.h"

enum { NO_PAGE = -1 };

/* Prefixes in different scopes never match. */
struct cache_scope {
    uint8_t digest[16];
};

struct page_node {
    int32_t token_count; /* 0 unless the page is in the tree */
    int32_t parent;      /* NO_PAGE under the root */
    int32_t children;    /* the top of their treap */
    int32_t before, after;
    struct cache_scope scope;
};

struct page_tree {
    int page_size;
    struct page_node *nodes;
    int64_t *keys; /* [page][page_size] */
    int32_t roots;
};

/* What a child of `parent` would hold: from 1 to page_size tokens. */
struct page_key {
    int32_t parent;
    const struct cache_scope *scope;
    const int32_t *tokens;
    int count;
    const int64_t *keys; /* these stand in for the first tokens, or for all if those are NULL */
    int key_count;
};

bool page_tree_init(struct page_tree *tree, int pages, int page_size, struct arena *arena, ud_error *error);

/* The child that begins with the most of the key's tokens, and in `*shared` how many; or NO_PAGE and 0. */
int32_t page_tree_closest(const struct page_tree *tree, const struct page_key *key, int *shared);

/* No child may begin with the whole key. If one is a prefix of the key, it is removed and returned. */
int32_t page_tree_insert(struct page_tree *tree, int32_t page, const struct page_key *key);

/* The page must be a leaf. */
void page_tree_remove(struct page_tree *tree, int32_t page);

/* Checks every rule above, and counts the pages that can be reached from the root. */
bool page_tree_audit(const struct page_tree *tree, int pages, int *reached, ud_error *error);
