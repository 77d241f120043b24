/* Decides which pictures are encoded when. It is used by the engine's thread alone.
 *
 * A request is admitted only once it has the features of every picture that the prefix cache does not cover.
 * Until then each step carries a slice of the work for each encoder, so other requests pass it, and streams
 * are held up for no longer than a slice. */
#pragma once

#include "engine/scheduler.h"
#include "engine/vision/task.h"

struct encoding_options {
    const struct model_config *config;
    int encoders; /* 0 for a model without vision */
    double slice_flops;
    size_t cache_bytes;
};

struct encoding_queue {
    struct encoding_options options;
    struct feature_cache cache;
    struct encoding_task *views; /* what each encoder is in the middle of, and its latest slice */
};

/* It also gives each of the steps room for its tasks. encoding_queue_free is safe either way. */
bool encoding_queue_init(struct encoding_queue *queue, const struct encoding_options *options,
                         struct step *steps, size_t step_count, struct arena *arena, ud_error *error);
void encoding_queue_free(struct encoding_queue *queue);

/* Before the schedulers plan the step. It ends a request whose features cannot be had. */
void encoding_queue_plan(struct encoding_queue *queue, struct scheduler *schedulers, int parts,
                         struct step *step);

/* Returns a failure of a device, which is every request's, or NULL. */
const ud_error *encoding_queue_deliver(const struct encoding_queue *queue, const struct step *step,
                                       struct engine_totals *totals);

/* For admission. If the cache has lost a prefix since the step's plan, the request has to wait again. */
bool encoding_is_complete(struct scheduler *scheduler, const struct sequence *sequence);
