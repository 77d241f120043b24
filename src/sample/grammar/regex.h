/* A regular expression between parsing and building. What anchors and look-aheads mean depends on what
 * follows them, so the parts that hold any are kept as a tree. All other parts are expressions at once. */
#pragma once

#include "sample/grammar/builder.h"

enum regex_kind {
    REGEX_PLAIN,
    REGEX_START,
    REGEX_END,
    REGEX_BOUNDARY,
    REGEX_NOT_BOUNDARY,
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
    REGEX_REPEAT,
    REGEX_SEQUENCE,
    REGEX_CHOICE,
};

/* What can come before a place in a text. */
enum regex_context { AT_START, AFTER_WORD, AFTER_OTHER, CONTEXT_COUNT };

/* The rest of a text, by what comes before it. */
struct regex_rest {
    grammar_expr after[CONTEXT_COUNT];
};

/* Nodes are in one array, and number 0 stands for none. */
struct regex_node {
    enum regex_kind kind;
    uint32_t last_child, previous_sibling;
    grammar_expr plain;
    uint32_t min, max;
    struct regex_rest result; /* of an option, until the choice is made */
};

struct regex_tree {
    struct grammar_builder *builder;
    struct regex_node *nodes;
    grammar_expr character, word_character; /* any one, as the pattern's characters are spelled */
};

/* The texts that the node matches. With `search`, those that hold a match. */
grammar_expr regex_resolve(const struct regex_tree *tree, uint32_t root, bool search);
