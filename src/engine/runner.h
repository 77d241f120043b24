/* Runs planned steps: makes the batch, calls the model, and draws and scores tokens. It is used by one
 * thread, which is also the compute pool's first. */
#pragma once

#include "engine/step.h"
#include "engine/vision/encoders.h"
#include "speculate/speculator.h"

struct runner;

struct runner_options {
    struct executor *model;
    struct thread_pool *pool;
    struct speculator *speculator; /* or NULL */
    struct draft_shape shape;
    double free_rows; /* that one pass over the weights pays for; INFINITY verifies all forced text */
    struct step_bounds bounds;
    struct encoders encoders;
};

/* Bytes that a runner needs, apart from those that grow with the step's size. */
size_t runner_fixed_bytes(int vocab_size, int threads);

/* Lives in the arena. */
struct runner *runner_new(const struct runner_options *options, struct arena *arena, ud_error *error);

/* Queues a step on the device. If that returns true, the next step may be launched before this one is
 * finished: its tokens stay on the device for now, or it is on its way through a pipeline. Steps are finished
 * in order. */
bool runner_launch(struct runner *runner, struct step *step);
void runner_finish(struct runner *runner, struct step *step);
