/* The loops of an engine's replicas, as one. Its functions may be called from any thread.
 *
 * A dp rank has a scheduler, a pool and a prefix cache: it is a replica, or an attention group of one. */
#pragma once

#include "base/thread.h"
#include "engine/balance.h"
#include "engine/loop.h"

struct fleet {
    struct loop **loops;
    int replicas, parts; /* the second in each of the first */
    int64_t max_queued;

    pthread_mutex_t mutex; /* held from choosing a dp rank until the request counts in its load */
    struct balance balance;
    struct burden *burdens;
};

struct fleet_options {
    int replicas, parts;
    enum balance_method method;
    int64_t pool_tokens; /* of each dp rank */
    int64_t max_queued;  /* samples at each; -1: no limit */
};

/* It lives in the arena. The caller then starts the loops. */
struct fleet *fleet_new(const struct fleet_options *options, struct arena *arena, ud_error *error);
void fleet_stop(struct fleet *fleet);

/* All or none. The balance chooses for those whose request names no dp rank. */
bool fleet_submit(struct fleet *fleet, ud_generation *const *generations, size_t count, ud_error *error);
void fleet_abort(struct fleet *fleet, ud_generation *generation);

/* Of all or none: false if any request is running or waiting. */
bool fleet_flush_cache(struct fleet *fleet);

struct engine_load fleet_load_of(struct fleet *fleet, int dp_rank);
struct engine_load fleet_load(struct fleet *fleet);

/* As a comm_watcher's notice. */
void fleet_fail(void *context, const ud_error *error);
