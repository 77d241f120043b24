/* Takes each token's row to its experts, and brings their outputs back. A dispatcher that exchanges rows
 * between ranks fills the same table: it sizes the batch for what it may receive, and every rank calls it,
 * even with no tokens. Whichever it is, the outputs come back unreduced and are added in the token's top-k
 * order. */
#pragma once

#include "layers/moe/runner.h"

struct dispatcher {
    const struct dispatcher_ops *ops;
    struct device *device;
    struct device_routes *routes; /* filled in before `dispatch` */
    struct expert_batch batch;    /* filled in by it, for the runner */
};

/* What the shared experts add. */
struct shared_output {
    const struct device_buffer *rows; /* or NULL */
    const struct device_buffer *gate; /* a logit for each row, or NULL */
};

struct dispatcher_ops {
    /* For steps of up to `max_pairs` choices of an expert by this rank's tokens. */
    bool (*reserve)(struct dispatcher *dispatcher, const struct expert_shape *shape, int max_pairs,
                    ud_error *error);
    void (*dispatch)(struct dispatcher *dispatcher, int rows, const struct device_buffer *in);
    /* Optional. Starts the outputs on their way back, which then overlaps the shared experts. */
    void (*send_back)(struct dispatcher *dispatcher);
    void (*combine)(struct dispatcher *dispatcher, int rows, struct shared_output shared,
                    struct device_buffer *out);
};

/* SGLang's ascend_tp: every expert is here. */
extern const struct dispatcher_ops local_dispatcher;
