/* Takes each token's row to its experts, and brings their outputs back. Every rank calls it, even with no
 * tokens. Whichever it is, the outputs come back unreduced and are added in the token's top-k order. */
#pragma once

#include "base/arena.h"
#include "layers/moe/runner.h"

struct dispatcher {
    const struct dispatcher_ops *ops;
    struct device *device;
    struct device_routes *routes; /* filled in before `dispatch` */
    struct expert_batch batch;    /* filled in by it, for the runner */
    int top_k;

    /* Over ranks. These are set before `reserve`, */
    struct model_ranks ranks;
    struct mesh mesh;
    struct arena *arena;
    /* these before `dispatch`, */
    struct spread tokens; /* which rank has which */
    bool int8;            /* the experts take int8 */
    bool prefills;        /* some attention group's step does */
    /* and this is the dispatcher's own. */
    struct expert_traffic *traffic;
};

/* What the shared experts add. */
struct shared_output {
    const struct device_buffer *rows; /* or NULL */
    const struct device_buffer *gate; /* a logit for each row, or NULL */
};

struct dispatcher_ops {
    /* For steps of up to `max_pairs` choices of an expert, by all ranks' tokens together. */
    bool (*reserve)(struct dispatcher *dispatcher, const struct expert_shape *shape, int max_pairs,
                    ud_error *error);
    void (*dispatch)(struct dispatcher *dispatcher, int rows, const struct device_buffer *in);
    /* Optional. Starts the outputs on their way back, which then overlaps the shared experts. */
    void (*send_back)(struct dispatcher *dispatcher);
    void (*combine)(struct dispatcher *dispatcher, int rows, struct shared_output shared,
                    struct device_buffer *out);
};

/* SGLang's ascend_tp: every rank has every token and every expert, or its rows of each. */
extern const struct dispatcher_ops local_dispatcher;

/* Every rank has every token, and runs the experts of its group. */
extern const struct dispatcher_ops grouped_dispatcher;

/* SGLang's deepep: each rank has tokens of its own and whole experts, and rows travel. */
extern const struct dispatcher_ops all_to_all_dispatcher;

static inline const struct dispatcher_ops *dispatcher_for(const struct model_ranks *ranks) {
    return ranks->dispatch != DISPATCH_TENSOR ? &all_to_all_dispatcher
           : ranks->expert_groups > 1         ? &grouped_dispatcher
                                              : &local_dispatcher;
}

/* Of its buffers, for each pair. */
static inline size_t dispatcher_values(const struct model_ranks *ranks, const struct expert_shape *shape) {
    const size_t batch = expert_batch_values(ranks, shape), hidden = shape->hidden_size;
    /* Whole rows on one side of an exchange, and a rank's share of them, or at most twice that, on the other.
     */
    return dispatcher_for(ranks) == &local_dispatcher ? batch
                                                      : batch + hidden + DIV_UP(2 * hidden, ranks->size);
}
