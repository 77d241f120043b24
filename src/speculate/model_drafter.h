/* Grows trees with a model: an EAGLE head, or a small model of its own. Its KV has the target's pages and
 * slots.
 *
 * A head's row at index i takes token i + 1 and the target's features of row i. Those last for one step, so
 * it has to follow every row of the target. A small model needs only tokens, so it does nothing until it is
 * asked for a draft, and then catches up. */
#pragma once

#include "settings/speculation.h"
#include "speculate/executor.h"
#include "speculate/input.h"

struct model_drafter;

struct drafter_options {
    struct executor *model;
    struct draft_shape shape;
    struct input_bounds bounds;
    int pages;
    /* The pages are in equal runs, one for each attention group, and so are the rows of the bounds. Rounds
     * come in the order of their groups. */
    int parts;
    int vocab_size; /* the target's */
    struct thread_pool *pool;
    const struct odds *odds; /* NULL ranks nodes by the draft's own probabilities */
};

/* Lives in the arena. */
struct model_drafter *drafter_new(const struct drafter_options *options, struct arena *arena,
                                  ud_error *error);

/* What happens to the target's KV. */
void drafter_copy_kv(struct model_drafter *drafter, int from_slot, int to_slot, int count);
void drafter_note_rows(struct model_drafter *drafter, const struct batch *batch);

/* Rows that the model must run before it can draft for a sequence, beyond those that it runs anyway; -1 if it
 * cannot draft. */
int drafter_backlog(const struct model_drafter *drafter, const struct round *round);

/* Follows the target's step, and gives children to the roots of the rounds that are `wanted`. */
bool drafter_begin(struct model_drafter *drafter, struct round *rounds, const bool *wanted, int count,
                   ud_error *error);

/* The chance of the likeliest node that the next pass would expand; 0 if there is none. */
float drafter_best_frontier(const struct model_drafter *drafter, const struct round *round);

/* Adds a level to the trees that are still wanted. */
bool drafter_deepen(struct model_drafter *drafter, struct round *rounds, const bool *wanted, int count,
                    ud_error *error);

/* Of the last pass. */
int drafter_rows(const struct model_drafter *drafter);
