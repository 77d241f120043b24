/* The experts themselves: grouped w13 with its activation, then grouped w2. The runner neither routes nor
 * moves rows, so every routing rule and every dispatcher feeds it. */
#pragma once

#include "layers/loader.h"
#include "layers/mesh.h"

struct expert_shape {
    int experts, hidden_size, expert_size;
    int top_k; /* 0 if it is not known */
    struct activation activation;
};

struct expert_weights {
    struct device_matrix *gate_up, *down;
    bool takes_int8;
};

/* Rows sorted by expert. The runner gives each its expert's output, unweighted. */
struct expert_batch {
    struct device_buffer *rows;
    struct device_groups *groups;
    struct gated_buffers gated;
    struct device_buffer *out; /* `rows` again, unless ranks cut the experts: then this rank's columns */

    struct mesh mesh;
    int edges[MAX_STAGE_RANKS + 1]; /* of each group of experts' rows, as in a spread; only if they are cut */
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

/* For each of its rows. */
size_t expert_batch_values(const struct model_ranks *ranks, const struct expert_shape *shape);

bool expert_batch_reserve(struct expert_batch *batch, const struct mesh *mesh,
                          const struct model_ranks *ranks, const struct expert_shape *shape, int max_rows,
                          ud_error *error);

void experts_run(const struct expert_weights *weights, struct device *device,
                 const struct expert_batch *batch);
