#pragma once

#include "engine/load/draft_files.h"
#include "engine/load/model_files.h"
#include "engine/load/sizing.h"
#include "engine/loop.h"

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
    struct request_rules rules;
    _Atomic uint64_t seeds_drawn;

    struct thread_pool *pool;
    struct device *device;
    struct fallback *fallback;
    struct model *model;
    struct model *draft;           /* or NULL */
    struct speculator *speculator; /* or NULL */
    struct arena arena;
    struct loop *loop;
};
