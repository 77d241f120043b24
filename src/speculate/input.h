/* Puts a model's input together, row by row: runs of tokens, and nodes of trees. */
#pragma once

#include "base/arena.h"
#include "models/model.h"
#include "speculate/round.h"

struct input_builder {
    struct model_input input;
    int page_size, max_depth;

    struct batch_sequence *sequences;
    int32_t *tokens, *indices, *slots, *output_rows, *feature_rows;
    const int32_t **paths;
    int32_t *path_slots; /* max_depth + 1 for each row */
};

struct input_bounds {
    int sequences, rows, page_size, max_depth;
};

bool input_reserve(struct input_builder *builder, struct input_bounds bounds, struct arena *arena,
                   ud_error *error);
void input_clear(struct input_builder *builder);

/* The rows that follow are this sequence's. */
void input_add_sequence(struct input_builder *builder, const int32_t *pages);

/* Returns the row. Its KV goes where its index says. */
int input_add_token(struct input_builder *builder, int32_t token, int index);

/* The same for a node of a tree, whose KV goes to node->slot. The nodes at `first_depth` and below are
 * reached through paths, and the first of them has the index `tree_start`. */
int input_add_node(struct input_builder *builder, const struct draft_tree *tree, int node, int first_depth,
                   int tree_start);

/* Asks for a row's logits, and returns the number of that output. */
int input_want(struct input_builder *builder, int row);
