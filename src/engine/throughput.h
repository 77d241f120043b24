/* The recent rate of generation, and the periodic log line. Both advance only when the engine does something,
 * so an idle engine needs no timer. */
#pragma once

#include "engine/engine.h"

struct throughput_mark {
    double time;
    uint64_t generated, admitted, cached;
};

struct throughput {
    const struct logger *logger;
    char label[24]; /* begins the line */
    double log_interval;
    bool busy;
    double tokens_per_second;
    struct throughput_mark rate_mark, log_mark;
};

/* Fills in the load's tokens_per_second from the rest of it. */
void throughput_update(struct throughput *throughput, struct engine_load *load, int64_t pool_tokens,
                       double now);
