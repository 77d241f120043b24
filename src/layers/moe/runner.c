#include "layers/moe/runner.h"

struct matrix_role expert_role(const struct expert_shape *shape, int expert, bool gated) {
    return (struct matrix_role){.activation = gated ? shape->activation : (struct activation){0},
                                .group = expert,
                                .group_count = shape->experts,
                                .groups_per_token = shape->top_k,
                                .use = MATRIX_EXPERTS};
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
    for (int expert = 0; expert < shape->experts; expert++) {
        const struct sliced_spec down = {
            .weights = {slice_expert(fused->down, shape, expert, fused->transposed)},
            .biases = {slice_expert(fused->down_bias, shape, expert, false)},
            .role = expert_role(shape, expert, false)};
        loader_add_sliced(loader, &down, &weights->down);
    }
}

bool expert_batch_reserve(struct expert_batch *batch, struct device *device, const struct expert_shape *shape,
                          int max_rows, ud_error *error) {
    return (batch->rows = device->ops->new_buffer(device, max_rows, shape->hidden_size, false, error)) &&
           (batch->gated = device->ops->new_buffer(device, max_rows, shape->expert_size, false, error)) &&
           (batch->groups = device->ops->new_groups(device, shape->experts, error));
}

void experts_run(const struct expert_weights *weights, struct device *device,
                 const struct expert_batch *batch) {
    const struct mlp_op op = {batch->groups, batch->rows,  weights->gate_up,
                              weights->down, batch->gated, batch->rows};
    device_mlp(device, 0, &op);
}
