/* How rank 0 and the ranks of a replica talk. Each replica has a channel, whose members are rank 0 and then
 * those of its ranks that are not rank 0.
 *
 *                commands              commands
 *     rank 0 ----------------> stage 0 --------> ... --------> last stage
 *        ^                        |                                |  tokens or logits, from each head's
 *        +---------- a status from every rank ---------------------+  first rank
 *
 * A head is the ranks that make one run of logits together: the last stage or, with --enable-dp-lm-head, each
 * of its attention groups. */
#pragma once

#include "comm/comm.h"
#include "engine/ranks/command.h"
#include "engine/step.h"

/* The same on every rank. */
struct rank_layout {
    int stages, stage_ranks, heads;
    struct command_format format;
    struct step_bounds bounds; /* of an attention group */
    int logit_counts[MODELS];
    int window_rows; /* logits are sent this many rows at a time; a multiple of a slice */

    /* Whether every rank can keep tokens on its device for the next pass: the best ones, or drawn ones too.
     */
    bool chains_picks, chains_draws;
};

/* All but what the ranks must agree on: whether they chain. */
struct rank_layout rank_layout_of(const struct rank_place *place, struct step_bounds bounds,
                                  const struct model_facts *facts);

/* `rank` counts within the replica. */
static inline int channel_member(int replica, int rank) {
    return rank + (replica > 0);
}

static inline int head_leader(const struct rank_layout *layout, int head) {
    return (layout->stages - 1) * layout->stage_ranks + head * (layout->stage_ranks / layout->heads);
}

static inline size_t logits_row_bytes(const struct rank_layout *layout) {
    return MAX(layout->logit_counts[TARGET], layout->logit_counts[DRAFT]) * sizeof(float);
}

/* Enough for a window of either model's logits, and for all of a pass's tokens. */
static inline size_t window_bytes(const struct rank_layout *layout) {
    return MAX(layout->window_rows * logits_row_bytes(layout),
               (size_t)layout->format.parts * layout->bounds.rows * sizeof(int32_t));
}
