/* The public mixture-of-experts runner, over the models' own dispatcher and runner.
 *
 * A packed layer's weights are on a device of their own, so that they can be freed alone. Layers of one form
 * (shape, types and activation) share a workspace, which has the buffers. It also has a pair of lent
 * matrices, which a call with unpacked weights points at its arrays. */
#pragma once

#include <pthread.h>

#include "checkpoint/array_tensor.h"
#include "layers/moe/dispatcher.h"
#include "updraft/experts.h"

/* With these, no array's bytes overflow. */
enum { MAX_KERNEL_WIDTH = 1 << 20, MAX_KERNEL_TOKENS = 1 << 30 };

/* Longer calls run in slices. Buffers cost memory only as far as they are used. */
enum { SLICE_PAIRS = 4096 };

struct activation_rule {
    enum activation_kind kind; /* that the device fuses into w13's product, or none */
    bool has_alpha, has_limit, no_up;
    float (*of_gate)(float gate); /* if the kind is none */
};

/* A caller's weights, as tensors. They point into it, so it stays where it was opened. */
struct expert_arrays {
    struct array_stack w13, w2, w13_bias, w2_bias;
    struct array_fault fault;
    struct expert_tensors *experts;
};

struct workspace {
    struct workspace *next; /* the one that was used before it */
    atomic_int layers;      /* that keep it from being freed */
    ud_experts_weights form;
    struct expert_arrays arrays;
    struct expert_weights lent;

    struct device *device;
    struct dispatcher dispatcher;
    struct device_buffer *tokens;
    struct device_buffer *sums; /* w13's, if the device has not the activation */
    int64_t slice_list[];
};

struct ud_compute {
    struct thread_pool *pool;
    char *cpu_level;
    struct device *device; /* with nothing loaded */
    pthread_mutex_t turn;  /* guards the pool and the workspaces */
    struct workspace *workspaces;
};

struct ud_experts {
    ud_compute *compute;
    struct device *holder;
    struct expert_weights weights;
    struct workspace *workspace;
};

/* experts.c. It needs the turn, and its result lasts as long as that. */
struct workspace *compute_find_workspace(ud_compute *compute, const ud_experts_weights *form,
                                         ud_error *error);

/* expert_arrays.c */
const struct activation_rule *expert_activation(const ud_experts_weights *weights);
bool expert_weights_read(ud_experts_weights *weights, const ud_experts_weights *given, ud_error *error);
bool expert_forms_equal(const ud_experts_weights *a, const ud_experts_weights *b);

/* Closing is safe either way, and for zeroed arrays. */
bool expert_arrays_open(struct expert_arrays *arrays, const ud_experts_weights *weights, ud_error *error);
void expert_arrays_close(struct expert_arrays *arrays);

/* Points them at other weights of the same form. */
void expert_arrays_aim(struct expert_arrays *arrays, const ud_experts_weights *weights);

bool expert_arrays_load(const struct expert_arrays *arrays, const ud_experts_weights *form, bool lent,
                        struct device *device, struct expert_weights *matrices, ud_error *error);
