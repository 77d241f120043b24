/* A tree of guessed tokens, whichever drafter made it. Node 0 is the root, the sequence's last token, and a
 * parent always comes before its children. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct draft_node {
    int32_t token;
    int parent;       /* -1 for the root */
    int depth;        /* 0 for the root */
    float confidence; /* the drafter's own estimate that this token follows its parent's, above 0 and at most
                         1 */
    float chance;     /* that the whole path down to here is accepted */
};

struct draft_tree {
    struct draft_node *nodes;
    int count;
};
