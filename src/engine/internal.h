#pragma once

#include "engine/fleet.h"
#include "engine/load/draft_files.h"
#include "engine/load/model_files.h"
#include "engine/load/sizing.h"
#include "engine/ranks/crew.h"
#include "engine/vision/loading.h"

/* A copy of the model, as rank 0 drives it. */
struct replica {
    struct executor *models[MODELS];      /* the draft may be NULL */
    struct local_executor locals[MODELS]; /* what those are if the copy is all on rank 0 */
    struct crew *crew;                    /* and otherwise */
    struct thread_pool *pool;
    struct speculator *speculator; /* or NULL */
};

struct ud_engine {
    struct settings settings;
    struct logger logger;
    struct engine_info info;
    struct model_files files;
    struct model_config config;
    struct model_text text;
    struct draft_files draft_files;
    struct sizes sizes;

    int32_t end_tokens[MAX_END_TOKENS + 1];
    struct request_defaults defaults;
    struct request_rules rules;
    struct grammars *grammars;
    _Atomic uint64_t seeds_drawn;

    struct thread_pool *pool;
    struct device *device;
    struct fallback *fallback;
    struct model *model; /* this rank's share of each */
    struct model *draft; /* or NULL */
    struct loaded_encoder encoder;
    struct arena arena;

    struct comm_world *world;
    bool owns_world;
    struct rank_layout layout;
    struct comm_group **channels; /* for each replica; NULL with one rank */
    const double *rank_weight_bytes;

    /* Rank 0's. */
    struct replica *replicas;
    struct fleet *fleet;
    struct comm_watcher watcher;
};

static inline int ranks_along(const ud_engine *engine, enum rank_axis axis) {
    return comm_place(engine->world)->along[axis].size;
}

static inline bool is_first_rank(const ud_engine *engine) {
    return comm_place(engine->world)->along[AXIS_WORLD].index == 0;
}
