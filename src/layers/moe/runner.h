/* The experts themselves: grouped w13 with its activation, then grouped w2. The runner neither routes nor
 * moves rows, so every routing rule and every dispatcher feeds it. */
#pragma once

#include "layers/loader.h"

struct expert_shape {
    int experts, hidden_size, expert_size;
    int top_k; /* 0 if it is not known */
    struct activation activation;
};

struct expert_weights {
    struct device_matrix *gate_up, *down;
};

/* Rows sorted by expert. The runner replaces each with its expert's output, unweighted. */
struct expert_batch {
    struct device_buffer *rows;
    struct device_groups *groups;
    struct device_buffer *gated; /* room for as many rows between the two products */
};

/* All experts in two tensors, and maybe two of biases with a row for each expert. */
struct fused_experts {
    const struct tensor *gate_up, *down, *gate_up_bias, *down_bias;
    bool transposed;  /* each expert is [input][output] */
    bool interleaved; /* gate and up alternate */
};

struct matrix_role expert_role(const struct expert_shape *shape, int expert, bool gated);

void experts_wire_fused(struct expert_weights *weights, struct loader *loader,
                        const struct expert_shape *shape, const struct fused_experts *fused);

bool expert_batch_reserve(struct expert_batch *batch, struct device *device, const struct expert_shape *shape,
                          int max_rows, ud_error *error);

void experts_run(const struct expert_weights *weights, struct device *device,
                 const struct expert_batch *batch);
