#include "layers/moe/runner.h"

struct matrix_role expert_role(const struct expert_shape *shape, int expert, bool gated) {
    return (struct matrix_role){.activation = gated ? shape->activation : (struct activation){0},
                                .group = expert,
                                .group_count = shape->experts,
                                .groups_per_token = shape->top_k,
                                .use = MATRIX_EXPERTS,
                                .team = TEAM_EXPERTS};
}

static struct tensor_slice slice_expert(const struct tensor *stack, const struct expert_shape *shape,
                                        int expert, bool transposed) {
    const size_t rows = stack ? stack->rows / shape->experts : 0;
    return slice_rows(stack, expert * rows, rows, transposed);
}

void experts_wire_fused(struct expert_weights *weights, struct loader *loader,
                        const struct expert_shape *shape, const struct fused_experts *fused) {
    for (int expert = 0; expert < shape->experts; expert++) {
        /* A bias is transposed so that, like the weights, it has a row for each output. */
        const struct tensor_slice both = slice_expert(fused->gate_up, shape, expert, fused->transposed);
        const struct tensor_slice biases = slice_expert(fused->gate_up_bias, shape, expert, true);
        struct sliced_spec gate_up = {.role = expert_role(shape, expert, true)};
        for (int half = 0; half < 2; half++) {
            gate_up.weights[half] = slice_half(both, half, fused->interleaved);
            gate_up.biases[half] = slice_half(biases, half, fused->interleaved);
        }
        loader_add_sliced(loader, &gate_up, &weights->gate_up);
    }
    weights->takes_int8 = loader->took_int8;
    for (int expert = 0; expert < shape->experts; expert++) {
        const struct sliced_spec down = {
            .weights = {slice_expert(fused->down, shape, expert, fused->transposed)},
            .biases = {slice_expert(fused->down_bias, shape, expert, false)},
            .role = expert_role(shape, expert, false)};
        loader_add_sliced(loader, &down, &weights->down);
    }
}

size_t expert_batch_values(const struct model_ranks *ranks, const struct expert_shape *shape) {
    const size_t uncut_values = (size_t)shape->hidden_size + shape->expert_size;
    if (team_size(ranks, TEAM_EXPERTS) == 1) return uncut_values;
    return uncut_values + share_columns(ranks, TEAM_EXPERTS, shape->hidden_size).count +
           share_columns(ranks, TEAM_EXPERTS, shape->expert_size).count;
}

bool expert_batch_reserve(struct expert_batch *batch, const struct mesh *mesh,
                          const struct model_ranks *ranks, const struct expert_shape *shape, int max_rows,
                          ud_error *error) {
    struct device *device = mesh->device;
    *batch = (struct expert_batch){.gated.cut = cut_columns(ranks, TEAM_EXPERTS, shape->expert_size),
                                   .mesh = *mesh};
    const bool cut = batch->gated.cut.ways > 1;
    const struct buffer_plan plans[] = {
        {&batch->rows, shape->hidden_size},
        {&batch->gated.own, cut_kept(batch->gated.cut, ranks->rank).count},
        {&batch->gated.whole, cut ? shape->expert_size : 0},
        {&batch->out, cut ? share_columns(ranks, TEAM_EXPERTS, shape->hidden_size).count : 0},
    };
    if (!mesh_make_buffers(mesh, plans, COUNT_OF(plans), max_rows, error)) return false;
    if (!cut) batch->out = batch->rows;
    return (batch->groups =
                device->ops->new_groups(device, share_experts(ranks, shape->experts).count, error));
}

void experts_run(const struct expert_weights *weights, struct device *device,
                 const struct expert_batch *batch) {
    const struct mlp_op op = {batch->groups, batch->rows,      weights->gate_up,
                              weights->down, batch->gated.own, batch->out};
    const struct cut cut = batch->gated.cut;
    if (batch->gated.whole)
        mesh_mlp(&batch->mesh, 0, &op, (struct spread){batch->edges, cut.ways, cut}, batch->gated.whole);
    else
        device_mlp(device, 0, &op);
}
