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

    /* Set once it is a row of some model's batch, and -1 until then. */
    int output; /* the number of its logits, in a draft's pass */
    int slot;   /* of its KV */
};

struct draft_tree {
    struct draft_node *nodes;
    int count;
};

/* Leaves the root alone. */
void tree_reset(struct draft_tree *tree, int32_t token);

/* The child that carries this token, or -1. */
int tree_child(const struct draft_tree *tree, int node, int32_t token);

/* Whether each node is the child of the one before. */
bool tree_is_chain(const struct draft_tree *tree);

/* Adds a node that is no likelier than its parent. A full tree keeps the likeliest, and of equals the
 * earlier, so no node loses its parent. Later nodes may be numbered anew. */
void tree_offer(struct draft_tree *tree, int capacity, struct draft_node node);

struct tree_limits {
    int nodes, depth;
    float least_chance;
};

/* Copies the likeliest nodes that are within the limits, depth first, so that the KV of a first child lies
 * where it belongs if it is accepted. `out` has room for all of `tree`. */
void tree_select(const struct draft_tree *tree, struct tree_limits limits, struct draft_tree *out);
