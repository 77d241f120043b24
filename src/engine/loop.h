/* The engine's threads, and the one lock between them and their callers.
 *
 *     callers --inbox--> engine thread --planned steps--> runner thread (the first compute thread)
 *     callers <-mailboxes-- engine thread <--finished steps--
 *
 * With overlap, the engine thread plans and queues step n + 1 before step n is done, and delivers step n
 * while the next one runs. On a device that keeps greedy tokens to itself, the runner also launches step n +
 * 1 before it awaits step n. Without overlap, each step is finished and delivered before another is planned.
 * A pipeline has a step in flight for each stage.
 *
 * A loop serves one replica. Each of its attention groups has a scheduler, and they fill each step together.
 */
#pragma once

#include "comm/comm.h"
#include "engine/engine.h"
#include "engine/runner.h"
#include "engine/scheduler.h"
#include "engine/vision/queue.h"

struct loop;

struct loop_options {
    struct scheduler_options scheduler; /* of each attention group */
    int parts;                          /* how many there are */
    int first_dp_rank;                  /* for the log; -1 if the engine has only one */
    struct step_bounds bounds;
    struct runner *runner;
    struct encoding_options encoding;
    struct comm_world *world; /* that a fault is to end, and whose watcher reports it; NULL with one rank */
    const struct logger *logger;
    double step_limit; /* seconds after which a step is a fault; 0: no limit */
    bool overlap;
    bool audit;          /* check the KV pool's books after every step */
    double log_interval; /* seconds */
};

struct loop *loop_start(const struct loop_options *options, ud_error *error);

/* Whatever is still there ends with an error. */
void loop_stop(struct loop *loop);

/* The rest may be called from any thread. */

/* Takes the generations that were placed on this replica, so that one round sees them all. */
void loop_submit(struct loop *loop, int replica, ud_generation *const *generations, size_t count);
void loop_abort(struct loop *loop, ud_generation *generation);
struct engine_load loop_load(struct loop *loop, int part);

/* The samples that wait, less the free places of the batch in which they would start at once. */
int loop_queued(struct loop *loop, int part);

/* Forgets the cached prefixes, and what drafts have learned of their text, before any later arrival. */
void loop_flush_cache(struct loop *loop);

/* Ends every request, now and from now on, with this error. */
void loop_fail(struct loop *loop, const ud_error *error);
