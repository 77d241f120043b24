/* A rank's place among those that hold one model together. {0} is a model on one rank.
 *
 *   stage 0   | rank 0  rank 1 | rank 2  rank 3 |    Each stage has a run of the layers. Its ranks cut every
 *   stage 1   | rank 0  rank 1 | rank 2  rank 3 |    matrix by output rows. An attention group has requests
 *               group 0          group 1             and KV of its own, and cuts attention among its ranks.
 */
#pragma once

#include "settings/parallel.h"

enum { MAX_STAGE_RANKS = 256, MAX_STAGES = 256 };

/* A count of 0 is 1. */
struct model_ranks {
    int rank, size;              /* within a stage; --tp-size */
    int stage, stages;           /* --pp-size */
    int attention_groups;        /* of consecutive ranks; it divides `size` */
    int expert_groups;           /* likewise; --ep-size */
    enum dispatch_mode dispatch; /* all but the first need a group of experts for each rank */
    int dispatch_capacity; /* DISPATCH_AUTO is normal for more tokens than this on a rank; 0 is no limit */
    bool head_by_group;    /* each attention group has the whole head; --enable-dp-lm-head */
    bool overlap_shared;   /* --enable-single-batch-overlap */

    /* Each rank keeps the whole embedding, so that a batch may have earlier_picks. */
    bool whole_embedding;
};
