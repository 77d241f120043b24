#include "speculate/input.h"

bool input_reserve(struct input_builder *builder, struct input_bounds bounds, struct arena *arena,
                   ud_error *error) {
    *builder = (struct input_builder){.page_size = bounds.page_size, .max_depth = bounds.max_depth};
    int32_t **per_row[] = {&builder->tokens, &builder->indices, &builder->slots, &builder->output_rows,
                           &builder->feature_rows};
    for (size_t i = 0; i < COUNT_OF(per_row); i++)
        if (!(*per_row[i] = arena_alloc(arena, bounds.rows, sizeof(int32_t), "a step", error))) return false;
    return (builder->sequences =
                arena_alloc(arena, bounds.sequences, sizeof *builder->sequences, "a step", error)) &&
           (builder->paths = arena_alloc(arena, bounds.rows, sizeof *builder->paths, "a step", error)) &&
           (builder->path_slots =
                arena_alloc(arena, bounds.rows, (bounds.max_depth + 1) * sizeof(int32_t), "a step", error));
}

void input_clear(struct input_builder *builder) {
    builder->input = (struct model_input){
        .batch = {.sequences = builder->sequences,
                  .tokens = builder->tokens,
                  .indices = builder->indices,
                  .slots = builder->slots},
        .positions = builder->indices,
        .output_rows = builder->output_rows,
        .feature_rows = builder->feature_rows,
    };
}

void input_add_sequence(struct input_builder *builder, const int32_t *pages) {
    struct batch *batch = &builder->input.batch;
    builder->sequences[batch->sequence_count++] =
        (struct batch_sequence){.first_row = batch->row_count, .pages = pages};
}

static struct batch_sequence *last_sequence(const struct input_builder *builder) {
    return &builder->sequences[builder->input.batch.sequence_count - 1];
}

static int add_row(struct input_builder *builder, int32_t token, int index, int slot) {
    const int row = builder->input.batch.row_count++;
    last_sequence(builder)->row_count++;
    builder->tokens[row] = token;
    builder->indices[row] = index;
    builder->slots[row] = slot;
    return row;
}

int input_add_token(struct input_builder *builder, int32_t token, int index) {
    return add_row(builder, token, index,
                   slot_in_pages(last_sequence(builder)->pages, builder->page_size, index));
}

int input_add_node(struct input_builder *builder, const struct draft_tree *tree, int node, int first_depth,
                   int tree_start) {
    const struct draft_node *nodes = tree->nodes;
    const int row =
        add_row(builder, nodes[node].token, tree_start + nodes[node].depth - first_depth, nodes[node].slot);
    int32_t *path = builder->path_slots + (size_t)row * (builder->max_depth + 1);
    for (; node >= 0 && nodes[node].depth >= first_depth; node = nodes[node].parent)
        path[nodes[node].depth - first_depth] = nodes[node].slot;
    builder->paths[row] = path;
    last_sequence(builder)->paths = builder->paths + last_sequence(builder)->first_row;
    last_sequence(builder)->tree_start = tree_start;
    return row;
}

int input_want(struct input_builder *builder, int row) {
    builder->output_rows[builder->input.output_count] = row;
    return builder->input.output_count++;
}
