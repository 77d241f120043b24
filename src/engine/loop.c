#include "engine/loop.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "engine/delivery.h"
#include "engine/throughput.h"

/* What callers have left for the engine thread. */
struct inbox {
    struct sequence_list arrivals;
    ud_generation *aborts;
    bool flush;
    const ud_error *failure;
};

/* An attention group, as callers see it. */
struct part {
    struct engine_load load; /* as of the engine thread's last round */
    bool stalled;            /* in that round, a sample was left waiting */
    int arrivals;            /* in the inbox */
    int64_t arrived_tokens;
};

struct loop {
    struct loop_options options;
    struct arena arena;
    struct step *steps; /* step number n is steps[n % depth] */
    unsigned depth;     /* the most that are planned and not delivered */
    pthread_t engine_thread, runner_thread;
    bool engine_started, runner_started;

    /* The engine thread's own. */
    struct scheduler *schedulers; /* these two for each part */
    struct throughput *throughputs;
    struct encoding_queue encoding;
    uint64_t delivered;
    bool flushed;   /* since the last step was planned */
    ud_error fault; /* once the audit, the device or a rank has failed, every request gets this */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t engine_wake, runner_wake;
    struct inbox inbox;
    uint64_t queued, finished; /* steps */
    uint64_t needed;           /* the engine thread can queue no more until this many have finished */
    double step_start;         /* 0 between steps */
    struct part *parts;
    ud_error failure; /* set once, for the inbox */
    bool stopping, runner_stopping;
};

static struct step *step_at(struct loop *loop, uint64_t number) {
    return &loop->steps[number % loop->depth];
}

/* A step that can wait is finished only once others are launched behind it, or the engine thread has shown
 * that there are no more. */
static void *runner_main(void *argument) {
    struct loop *loop = argument;
    uint64_t launched = 0;
    bool can_wait = false; /* the step that was launched last */
    pthread_mutex_lock(&loop->mutex);
    while (!loop->runner_stopping) {
        const uint64_t oldest = loop->finished, unfinished = launched - oldest;
        const bool open = unfinished == 0 || (unfinished < loop->depth && can_wait);
        const bool launch = open && launched < loop->queued;
        if (!launch && open && (unfinished == 0 || loop->needed <= oldest)) {
            pthread_cond_wait(&loop->runner_wake, &loop->mutex);
            continue;
        }
        loop->step_start = clock_seconds();
        pthread_mutex_unlock(&loop->mutex);
        if (launch) {
            step_at(loop, launched)->in_flight = (int)unfinished + 1;
            can_wait = runner_launch(loop->options.runner, step_at(loop, launched++));
        } else {
            runner_finish(loop->options.runner, step_at(loop, oldest));
        }
        pthread_mutex_lock(&loop->mutex);
        loop->step_start = 0;
        loop->finished += !launch;
        if (!launch) pthread_cond_signal(&loop->engine_wake);
    }
    pthread_mutex_unlock(&loop->mutex);
    return NULL;
}

/* One round's input. */
struct news {
    struct inbox inbox;
    uint64_t finished;
    bool stopping;
};

/* Call with the lock held. */
static void post_failure(struct loop *loop, const ud_error *error) {
    if (loop->failure.status == UD_OK) loop->failure = *error;
    loop->inbox.failure = &loop->failure;
}

/* Call with the lock held. A step that outlasts its limit is news too. */
static void doze(struct loop *loop) {
    const double limit = loop->options.step_limit;
    if (!limit || loop->finished == loop->queued || loop->failure.status != UD_OK) {
        pthread_cond_wait(&loop->engine_wake, &loop->mutex);
        return;
    }
    const double now = clock_seconds(), deadline = (loop->step_start ? loop->step_start : now) + limit;
    if (now < deadline) {
        condition_wait_until(&loop->engine_wake, &loop->mutex, deadline);
        return;
    }
    ud_error error;
    error_set(&error, UD_ERR_DEVICE, "rank 0 has been in one step for %g s, which is over --watchdog-timeout",
              limit);
    post_failure(loop, &error);
}

/* Arrivals move into the published load at the moment they leave the inbox, so no count ever misses them. */
static void await_news(struct loop *loop, struct news *news) {
    struct inbox *inbox = &loop->inbox;
    pthread_mutex_lock(&loop->mutex);
    while (TAILQ_EMPTY(&inbox->arrivals) && !inbox->aborts && !inbox->flush && !inbox->failure &&
           loop->finished == loop->delivered && loop->stopping == news->stopping)
        doze(loop);
    *news = (struct news){*inbox, loop->finished, loop->stopping};
    TAILQ_INIT(&news->inbox.arrivals);
    TAILQ_CONCAT(&news->inbox.arrivals, &inbox->arrivals, link);
    for (struct part *part = loop->parts; part < loop->parts + loop->options.parts; part++) {
        part->load.waiting += part->arrivals;
        part->load.waiting_tokens += part->arrived_tokens;
        part->arrivals = 0;
        part->arrived_tokens = 0;
    }
    inbox->aborts = NULL;
    inbox->flush = false;
    inbox->failure = NULL;
    pthread_mutex_unlock(&loop->mutex);
}

static void set_fault(struct loop *loop, const ud_error *error) {
    if (loop->fault.status != UD_OK) return;
    loop->fault = *error;
    if (loop->options.world)
        comm_fail(loop->options.world, error);
    else
        log_line(loop->options.logger, LOG_ERROR, "%s", error->message);
}

static void audit(struct loop *loop) {
    ud_error error;
    for (int i = 0; loop->options.audit && loop->fault.status == UD_OK && i < loop->options.parts; i++) {
        if (scheduler_audit(&loop->schedulers[i], &error)) continue;
        error_prefix(&error, "the KV pool failed its audit");
        set_fault(loop, &error);
    }
}

static void take_in(struct loop *loop, struct news *news) {
    struct scheduler *schedulers = loop->schedulers;
    const int parts = loop->options.parts;
    for (int i = 0; news->inbox.flush && i < parts; i++) kv_pool_flush(schedulers[i].pool, NULL);
    if (news->inbox.flush) feature_cache_clear(&loop->encoding.cache);
    loop->flushed |= news->inbox.flush;
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&news->inbox.arrivals));) {
        TAILQ_REMOVE(&news->inbox.arrivals, sequence, link);
        scheduler_add(&schedulers[sequence->generation->part], sequence);
    }
    if (news->inbox.failure) set_fault(loop, news->inbox.failure);
    for (; loop->delivered < news->finished; loop->delivered++) {
        const struct step *step = step_at(loop, loop->delivered);
        if (step->failed && step->error.status == UD_ERR_DEVICE) set_fault(loop, &step->error);
        deliver_step(schedulers, step);
        const ud_error *fault = encoding_queue_deliver(&loop->encoding, step, &schedulers->totals);
        if (fault) set_fault(loop, fault);
        totals_add_step(&schedulers->totals, step->in_flight);
        audit(loop);
    }
    for (ud_generation *generation; (generation = news->inbox.aborts);) {
        news->inbox.aborts = generation->next_aborted;
        deliver_abort(&schedulers[generation->part], generation);
        generation_release(generation);
    }
    if (news->stopping && loop->fault.status == UD_OK)
        error_set(&loop->fault, UD_ERR_BUSY, "the engine is closing");
    for (int i = 0; loop->fault.status != UD_OK && i < parts; i++)
        deliver_failure(&schedulers[i], &loop->fault);
}

/* Returns how many steps have been queued in all. */
static uint64_t queue_steps(struct loop *loop, uint64_t queued) {
    for (; queued - loop->delivered < loop->depth; queued++) {
        struct step *step = step_at(loop, queued);
        step_clear(step);
        encoding_queue_plan(&loop->encoding, loop->schedulers, loop->options.parts, step);
        for (int i = 0; i < loop->options.parts; i++) scheduler_plan(&loop->schedulers[i], step);
        audit(loop);
        if (step->entry_count == 0 && !step->encodes) break;
        step->cache_flushed = loop->flushed;
        loop->flushed = false;
        pthread_mutex_lock(&loop->mutex);
        loop->queued++;
        pthread_cond_signal(&loop->runner_wake);
        pthread_mutex_unlock(&loop->mutex);
    }
    pthread_mutex_lock(&loop->mutex);
    loop->needed = loop->delivered + 1;
    if (loop->finished < queued) pthread_cond_signal(&loop->runner_wake);
    pthread_mutex_unlock(&loop->mutex);
    return queued;
}

static void publish_load(struct loop *loop, int part) {
    const struct scheduler *scheduler = &loop->schedulers[part];
    const int64_t page_size = scheduler->options.page_size, pages = scheduler->options.pages;
    struct engine_load load = {
        .running = scheduler->running_count,
        .waiting = scheduler->waiting_count,
        .used_tokens = (pages - kv_pool_available(scheduler->pool)) * page_size,
        .idle_tokens = kv_pool_idle(scheduler->pool) * page_size,
        .waiting_tokens = scheduler->waiting_tokens,
        .faulted = loop->fault.status != UD_OK,
        .totals = scheduler->totals,
    };
    throughput_update(&loop->throughputs[part], &load, pages * page_size, clock_seconds());
    pthread_mutex_lock(&loop->mutex);
    if (loop->inbox.flush) load.idle_tokens = 0;
    loop->parts[part].load = load;
    loop->parts[part].stalled = load.waiting > 0;
    pthread_mutex_unlock(&loop->mutex);
}

static void *engine_main(void *argument) {
    struct loop *loop = argument;
    struct news news = {0};
    for (uint64_t queued = 0; !news.stopping || loop->delivered < queued;) {
        await_news(loop, &news);
        take_in(loop, &news);
        queued = queue_steps(loop, queued);
        for (int i = 0; i < loop->options.parts; i++) publish_load(loop, i);
        for (int i = 0; i < loop->options.parts; i++) deliver_to_readers(&loop->schedulers[i]);
    }
    return NULL;
}

static bool init_part(struct loop *loop, int part, ud_error *error) {
    const struct loop_options *options = &loop->options;
    struct throughput *throughput = &loop->throughputs[part];
    struct scheduler_options scheduler = options->scheduler;
    scheduler.part = part;
    *throughput = (struct throughput){.logger = options->logger, .log_interval = options->log_interval};
    if (options->first_dp_rank >= 0)
        snprintf(throughput->label, sizeof throughput->label, "dp rank %d: ", options->first_dp_rank + part);
    return scheduler_init(&loop->schedulers[part], &scheduler, error);
}

static bool reserve(struct loop *loop, ud_error *error) {
    struct arena *arena = &loop->arena;
    const int parts = loop->options.parts;
    bool ready =
        (loop->steps = arena_alloc(arena, loop->depth, sizeof *loop->steps, "the engine", error)) &&
        (loop->parts = arena_alloc(arena, parts, sizeof *loop->parts, "the engine", error)) &&
        (loop->throughputs = arena_alloc(arena, parts, sizeof *loop->throughputs, "the engine", error)) &&
        (loop->schedulers = arena_alloc(arena, parts, sizeof *loop->schedulers, "the engine", error));
    for (int i = 0; ready && i < parts; i++) ready = init_part(loop, i, error);
    for (unsigned i = 0; ready && i < loop->depth; i++)
        ready = step_reserve(&loop->steps[i], &loop->options.bounds, arena, error);
    return ready;
}

struct loop *loop_start(const struct loop_options *options, ud_error *error) {
    struct loop *loop = allocate_zeroed(1, sizeof *loop, "the engine", error);
    if (!loop) return NULL;
    loop->options = *options;
    loop->depth = MAX(options->scheduler.stages, options->overlap ? 2 : 1);
    pthread_mutex_init(&loop->mutex, NULL);
    condition_init(&loop->engine_wake);
    pthread_cond_init(&loop->runner_wake, NULL);
    TAILQ_INIT(&loop->inbox.arrivals);

    loop->runner_started = reserve(loop, error) &&
                           encoding_queue_init(&loop->encoding, &options->encoding, loop->steps, loop->depth,
                                               &loop->arena, error) &&
                           thread_start(&loop->runner_thread, "runner", runner_main, loop, error);
    loop->engine_started =
        loop->runner_started && thread_start(&loop->engine_thread, "engine", engine_main, loop, error);
    if (loop->engine_started) return loop;
    loop_stop(loop);
    return NULL;
}

static void raise_flag(struct loop *loop, bool *flag, pthread_cond_t *wake) {
    pthread_mutex_lock(&loop->mutex);
    *flag = true;
    pthread_cond_signal(wake);
    pthread_mutex_unlock(&loop->mutex);
}

void loop_stop(struct loop *loop) {
    if (!loop) return;
    raise_flag(loop, &loop->stopping, &loop->engine_wake);
    if (loop->engine_started) pthread_join(loop->engine_thread, NULL);
    raise_flag(loop, &loop->runner_stopping, &loop->runner_wake);
    if (loop->runner_started) pthread_join(loop->runner_thread, NULL);
    for (int i = 0; loop->schedulers && i < loop->options.parts; i++) scheduler_free(&loop->schedulers[i]);
    encoding_queue_free(&loop->encoding);
    arena_free(&loop->arena);
    pthread_mutex_destroy(&loop->mutex);
    pthread_cond_destroy(&loop->engine_wake);
    pthread_cond_destroy(&loop->runner_wake);
    free(loop);
}

int loop_queued(struct loop *loop, int part) {
    pthread_mutex_lock(&loop->mutex);
    const struct part *own = &loop->parts[part];
    const int places = own->stalled ? 0 : loop->options.scheduler.max_running - own->load.running;
    const int queued = own->load.waiting + own->arrivals - places;
    pthread_mutex_unlock(&loop->mutex);
    return queued;
}

/* Call with the lock held. */
static void post_arrival(struct loop *loop, ud_generation *generation) {
    const ud_request *request = &generation->request.fields;
    struct part *part = &loop->parts[generation->part];
    generation->submitted = true;
    atomic_fetch_add(&generation->references, request->n);
    for (int i = 0; i < request->n; i++)
        TAILQ_INSERT_TAIL(&loop->inbox.arrivals, &generation->sequences[i], link);
    part->arrivals += request->n;
    part->arrived_tokens += request->n * (int64_t)request->prompt_length;
    pthread_cond_signal(&loop->engine_wake);
}

void loop_submit(struct loop *loop, int replica, ud_generation *const *generations, size_t count) {
    pthread_mutex_lock(&loop->mutex);
    for (size_t i = 0; i < count; i++)
        if (generations[i]->replica == replica) post_arrival(loop, generations[i]);
    pthread_mutex_unlock(&loop->mutex);
}

void loop_abort(struct loop *loop, ud_generation *generation) {
    if (atomic_exchange(&generation->aborted, true)) return;
    atomic_fetch_add(&generation->references, 1);
    pthread_mutex_lock(&loop->mutex);
    generation->next_aborted = loop->inbox.aborts;
    loop->inbox.aborts = generation;
    pthread_cond_signal(&loop->engine_wake);
    pthread_mutex_unlock(&loop->mutex);
}

void loop_flush_cache(struct loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    loop->inbox.flush = true;
    for (int i = 0; i < loop->options.parts; i++) loop->parts[i].load.idle_tokens = 0;
    pthread_cond_signal(&loop->engine_wake);
    pthread_mutex_unlock(&loop->mutex);
}

void loop_fail(struct loop *loop, const ud_error *error) {
    pthread_mutex_lock(&loop->mutex);
    post_failure(loop, error);
    pthread_cond_signal(&loop->engine_wake);
    pthread_mutex_unlock(&loop->mutex);
}

struct engine_load loop_load(struct loop *loop, int part) {
    pthread_mutex_lock(&loop->mutex);
    struct engine_load load = loop->parts[part].load;
    load.waiting += loop->parts[part].arrivals;
    load.waiting_tokens += loop->parts[part].arrived_tokens;
    load.step_seconds = loop->step_start ? clock_seconds() - loop->step_start : 0;
    pthread_mutex_unlock(&loop->mutex);
    return load;
}
