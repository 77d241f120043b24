/* What the flags of parallelism come to. Ranks are numbered as in SGLang, the last index running fastest:
 *
 *     world:  [replica][stage][tensor]
 *     tensor: [attention_data][attention_tensor]   for attention
 *             [expert][expert_tensor]              for the routed experts */
#pragma once

#include "settings/settings.h"

enum rank_axis {
    AXIS_WORLD,
    AXIS_REPLICA,          /* whole copies of the model: --dp-size without --enable-dp-attention */
    AXIS_IN_REPLICA,       /* the ranks of one copy */
    AXIS_STAGE,            /* --pp-size */
    AXIS_TENSOR,           /* --tp-size: the ranks of one stage */
    AXIS_ATTENTION_DATA,   /* parts of a stage that have their own requests and KV */
    AXIS_ATTENTION_TENSOR, /* the ranks of one such part, which share out its heads */
    AXIS_EXPERT,           /* --ep-size: parts of a stage that hold different experts */
    AXIS_EXPERT_TENSOR,    /* the ranks of one such part, which share out its experts' rows */
    AXIS_COUNT
};

/* Along an axis, a rank's neighbours are `stride` ranks of the world apart. */
struct rank_position {
    int index, size, stride;
};

/* DISPATCH_AUTO is normal for a step with prefill in it, and low-latency otherwise. */
enum dispatch_mode { DISPATCH_TENSOR, DISPATCH_NORMAL, DISPATCH_LOW_LATENCY, DISPATCH_AUTO };

struct rank_place {
    struct rank_position along[AXIS_COUNT];
    enum dispatch_mode dispatch;
    int dispatch_capacity; /* a rank's tokens in a low-latency dispatch */
    bool overlap_shared_experts;
    bool own_lm_head; /* the head is cut along AXIS_ATTENTION_TENSOR, and not AXIS_TENSOR */
    bool data_parallel_encoder;
};

bool parallel_check(const struct settings *settings, ud_error *error);

/* Whether a rank can work with the one that has the `first` settings. */
bool parallel_check_agreement(const struct settings *settings, const struct settings *first, ud_error *error);

/* These take settings that parallel_check has passed. */
int parallel_world_size(const struct settings *settings);
struct rank_place parallel_place(const struct settings *settings, int world_rank);

/* Whether mpiexec or srun has started every rank, so that this process is to start none. */
bool parallel_is_launched(const struct settings *settings);

/* Whether this process is a rank other than the world's first. */
bool parallel_is_follower(const struct settings *settings);

/* With --nnodes, host n has the ranks from parallel_first_rank(n) up to parallel_first_rank(n + 1). */
int parallel_first_rank(const struct settings *settings, int node);

/* Makes the settings those of one rank by itself. */
void parallel_turn_off(struct settings *settings);

/* The world rank of the neighbour at `index`. */
static inline int rank_neighbour(const struct rank_place *place, enum rank_axis axis, int index) {
    const struct rank_position *position = &place->along[axis];
    return place->along[AXIS_WORLD].index + (index - position->index) * position->stride;
}
