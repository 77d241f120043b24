/* Which part of anything is whose. Every count can be cut among every number of ranks. */
#pragma once

#include "device/device.h"
#include "layers/ranks.h"

/* The consecutive ranks of a stage that cut one matrix among themselves. */
enum team {
    TEAM_ALONE,
    TEAM_ATTENTION,
    TEAM_EXPERTS, /* those that hold the same routed experts */
    TEAM_SHARED,  /* of shared experts: the stage, unless each rank has tokens of its own */
    TEAM_HEAD,
    TEAM_STAGE,
};

struct share {
    int first, count;
};

/* Units of `size` columns each, cut among each run of `ways` ranks. */
struct cut {
    int units, size, ways;
    int kv_heads; /* if the units are heads; otherwise 0 */
};

int team_size(const struct model_ranks *ranks, enum team team);

/* The first shares are the larger, and the last may be empty. */
struct share share_evenly(int total, int ways, int index);

struct cut cut_columns(const struct model_ranks *ranks, enum team team, int total);

/* A rank has whole KV heads with all their query heads or, if ranks outnumber them, some of those of one. */
struct cut cut_heads(const struct model_ranks *ranks, struct head_shape shape, int head_size);

/* The columns that a rank answers for. Together they cover each once. */
struct share cut_share(struct cut cut, int rank);

/* The columns that it computes. If it answers for none it repeats a unit, so that no layer is ever empty. */
struct share cut_kept(struct cut cut, int rank);

static inline struct share share_columns(const struct model_ranks *ranks, enum team team, int total) {
    return cut_kept(cut_columns(ranks, team, total), ranks->rank);
}

static inline struct share share_times(struct share share, int factor) {
    return (struct share){share.first * factor, share.count * factor};
}

/* The heads that a rank computes. */
struct head_share {
    struct share heads, kv_heads;
};

struct head_share share_heads(const struct model_ranks *ranks, struct head_shape shape);

/* The routed experts that a group of them answers for, and those that this rank keeps. */
struct share experts_of_group(const struct model_ranks *ranks, int experts, int group);
struct share share_experts(const struct model_ranks *ranks, int experts);

static inline struct share share_layers(const struct model_ranks *ranks, int layers) {
    return share_evenly(layers, MAX(ranks->stages, 1), ranks->stage);
}
