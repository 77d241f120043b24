/* A regular expression between parsing and building. What anchors and look-aheads mean depends on what
 * follows them, so the parts that hold any are kept as a tree. All other parts are expressions at once. */
#pragma once

#include "sample/grammar/builder.h"

enum regex_kind {
    REGEX_PLAIN,
    REGEX_START,
    REGEX_END,
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
    REGEX_REPEAT,
    REGEX_SEQUENCE,
    REGEX_CHOICE,
};

/* The rest of a text, from its very start and from anywhere later. */
struct regex_rest {
    grammar_expr at_start, later;
};

/* Nodes are in one array, and number 0 stands for none. */
struct regex_node {
    enum regex_kind kind;
    uint32_t last_child, previous_sibling;
    grammar_expr plain;
    uint32_t min, max;
    struct regex_rest result; /* of an option, until the choice is made */
};

/* The texts that start with a match of the node and go on with one of `rest`. */
struct regex_rest regex_resolve(struct grammar_builder *builder, struct regex_node *nodes, uint32_t node,
                                struct regex_rest rest);
