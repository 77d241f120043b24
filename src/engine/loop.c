#include "engine/loop.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "engine/delivery.h"
#include "engine/throughput.h"

enum { MAX_STEPS_IN_FLIGHT = 2 };

/* What callers have left for the engine thread. */
struct inbox {
    struct sequence_list arrivals;
    int count;
    int64_t tokens;
    ud_generation *aborts;
    bool flush;
};

struct loop {
    struct loop_options options;
    struct arena arena;
    struct step steps[MAX_STEPS_IN_FLIGHT]; /* step number n is steps[n % MAX_STEPS_IN_FLIGHT] */
    pthread_t engine_thread, runner_thread;
    bool engine_started, runner_started;

    /* The engine thread's own. */
    struct scheduler scheduler;
    struct throughput throughput;
    uint64_t delivered;
    ud_error fault; /* once the audit or the device has failed, every request gets this */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t engine_wake, runner_wake;
    struct inbox inbox;
    uint64_t queued, finished; /* steps */
    uint64_t needed;           /* the engine thread can queue no more until this many have finished */
    double step_start;         /* 0 between steps */
    struct engine_load load;   /* as of the engine thread's last round */
    bool stalled;              /* in that round, a sample was left waiting */
    bool stopping, runner_stopping;
};

static struct step *step_at(struct loop *loop, uint64_t number) {
    return &loop->steps[number % MAX_STEPS_IN_FLIGHT];
}

/* A step whose tokens stay on the device is awaited only once the next is queued behind it, or the engine
 * thread has shown that there is none. */
static void *runner_main(void *argument) {
    struct loop *loop = argument;
    uint64_t launched = 0;
    bool can_wait = false; /* the step that was launched last */
    pthread_mutex_lock(&loop->mutex);
    while (!loop->runner_stopping) {
        const uint64_t oldest = loop->finished, unfinished = launched - oldest;
        const bool open = unfinished == 0 || (unfinished == 1 && can_wait);
        const bool launch = open && launched < loop->queued;
        if (!launch && open && (unfinished == 0 || loop->needed <= oldest)) {
            pthread_cond_wait(&loop->runner_wake, &loop->mutex);
            continue;
        }
        loop->step_start = clock_seconds();
        pthread_mutex_unlock(&loop->mutex);
        if (launch)
            can_wait = runner_launch(loop->options.runner, step_at(loop, launched++));
        else
            runner_finish(loop->options.runner, step_at(loop, oldest));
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

/* Arrivals move into the published load at the moment they leave the inbox, so no count ever misses them. */
static void await_news(struct loop *loop, struct news *news) {
    struct inbox *inbox = &loop->inbox;
    pthread_mutex_lock(&loop->mutex);
    while (!inbox->count && !inbox->aborts && !inbox->flush && loop->finished == loop->delivered &&
           loop->stopping == news->stopping)
        pthread_cond_wait(&loop->engine_wake, &loop->mutex);
    *news = (struct news){*inbox, loop->finished, loop->stopping};
    TAILQ_INIT(&news->inbox.arrivals);
    TAILQ_CONCAT(&news->inbox.arrivals, &inbox->arrivals, link);
    loop->load.waiting += inbox->count;
    loop->load.waiting_tokens += inbox->tokens;
    inbox->count = 0;
    inbox->tokens = 0;
    inbox->aborts = NULL;
    inbox->flush = false;
    pthread_mutex_unlock(&loop->mutex);
}

static void audit(struct loop *loop) {
    if (!loop->options.audit || loop->fault.status != UD_OK ||
        scheduler_audit(&loop->scheduler, &loop->fault))
        return;
    error_prefix(&loop->fault, "the KV pool failed its audit");
    log_line(loop->options.logger, LOG_ERROR, "%s", loop->fault.message);
}

static void note_device_fault(struct loop *loop, const struct step *step) {
    if (!step->failed || step->error.status != UD_ERR_DEVICE || loop->fault.status != UD_OK) return;
    loop->fault = step->error;
    log_line(loop->options.logger, LOG_ERROR, "%s", loop->fault.message);
}

static void take_in(struct loop *loop, struct news *news) {
    struct scheduler *scheduler = &loop->scheduler;
    if (news->inbox.flush) scheduler_flush(scheduler);
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&news->inbox.arrivals));) {
        TAILQ_REMOVE(&news->inbox.arrivals, sequence, link);
        scheduler_add(scheduler, sequence);
    }
    for (; loop->delivered < news->finished; loop->delivered++) {
        note_device_fault(loop, step_at(loop, loop->delivered));
        deliver_step(scheduler, step_at(loop, loop->delivered));
        scheduler->totals.steps++;
        audit(loop);
    }
    for (ud_generation *generation; (generation = news->inbox.aborts);) {
        news->inbox.aborts = generation->next_aborted;
        deliver_abort(scheduler, generation);
        generation_release(generation);
    }
    if (news->stopping && loop->fault.status == UD_OK)
        error_set(&loop->fault, UD_ERR_BUSY, "the engine is closing");
    if (loop->fault.status != UD_OK) deliver_failure(scheduler, &loop->fault);
}

/* Returns how many steps have been queued in all. */
static uint64_t queue_steps(struct loop *loop, uint64_t queued) {
    for (; queued - loop->delivered < (loop->options.overlap ? MAX_STEPS_IN_FLIGHT : 1); queued++) {
        struct step *step = step_at(loop, queued);
        step_clear(step);
        scheduler_plan(&loop->scheduler, step);
        audit(loop);
        if (step->entry_count == 0) break;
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

static void publish_load(struct loop *loop) {
    const struct scheduler *scheduler = &loop->scheduler;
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
    throughput_update(&loop->throughput, &load, pages * page_size, clock_seconds());
    pthread_mutex_lock(&loop->mutex);
    if (loop->inbox.flush) load.idle_tokens = 0;
    loop->load = load;
    loop->stalled = load.waiting > 0;
    pthread_mutex_unlock(&loop->mutex);
}

static void *engine_main(void *argument) {
    struct loop *loop = argument;
    struct news news = {0};
    for (uint64_t queued = 0; !news.stopping || loop->delivered < queued;) {
        await_news(loop, &news);
        take_in(loop, &news);
        queued = queue_steps(loop, queued);
        publish_load(loop);
        deliver_to_readers(&loop->scheduler);
    }
    return NULL;
}

struct loop *loop_start(const struct loop_options *options, ud_error *error) {
    struct loop *loop = allocate_zeroed(1, sizeof *loop, "the engine", error);
    if (!loop) return NULL;
    loop->options = *options;
    loop->throughput = (struct throughput){.logger = options->logger, .log_interval = options->log_interval};
    pthread_mutex_init(&loop->mutex, NULL);
    pthread_cond_init(&loop->engine_wake, NULL);
    pthread_cond_init(&loop->runner_wake, NULL);
    TAILQ_INIT(&loop->inbox.arrivals);

    bool ready = scheduler_init(&loop->scheduler, &options->scheduler, error);
    for (int i = 0; i < MAX_STEPS_IN_FLIGHT; i++)
        ready = ready && step_reserve(&loop->steps[i], &options->bounds, &loop->arena, error);
    loop->runner_started = ready && thread_start(&loop->runner_thread, "runner", runner_main, loop, error);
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
    scheduler_free(&loop->scheduler);
    arena_free(&loop->arena);
    pthread_mutex_destroy(&loop->mutex);
    pthread_cond_destroy(&loop->engine_wake);
    pthread_cond_destroy(&loop->runner_wake);
    free(loop);
}

/* Call with the lock held. A sample that will start at once, in a free place of the batch, is not queued. */
static bool queue_is_full(const struct loop *loop) {
    const struct engine_load *load = &loop->load;
    int places = loop->stalled ? 0 : loop->options.scheduler.max_running - load->running;
    return loop->options.max_queued >= 0 &&
           load->waiting + loop->inbox.count - places >= loop->options.max_queued;
}

bool loop_submit(struct loop *loop, ud_generation *generation, ud_error *error) {
    const ud_request *request = &generation->request.fields;
    pthread_mutex_lock(&loop->mutex);
    bool full = queue_is_full(loop);
    if (!full) {
        atomic_fetch_add(&generation->references, request->n);
        for (int i = 0; i < request->n; i++)
            TAILQ_INSERT_TAIL(&loop->inbox.arrivals, &generation->sequences[i], link);
        loop->inbox.count += request->n;
        loop->inbox.tokens += request->n * (int64_t)request->prompt_length;
        pthread_cond_signal(&loop->engine_wake);
    }
    pthread_mutex_unlock(&loop->mutex);
    return !full || FAIL(error, UD_ERR_BUSY,
                         "the request queue is full (--max-queued-requests is %lld); try again later",
                         (long long)loop->options.max_queued);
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

/* The engine thread flushes before it takes in any later arrival, so there is nothing to wait for. */
bool loop_flush_cache(struct loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    bool idle = loop->load.running + loop->load.waiting + loop->inbox.count == 0;
    if (idle) {
        loop->inbox.flush = true;
        loop->load.idle_tokens = 0;
        pthread_cond_signal(&loop->engine_wake);
    }
    pthread_mutex_unlock(&loop->mutex);
    return idle;
}

struct engine_load loop_load(struct loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    struct engine_load load = loop->load;
    load.waiting += loop->inbox.count;
    load.waiting_tokens += loop->inbox.tokens;
    load.step_seconds = loop->step_start ? clock_seconds() - loop->step_start : 0;
    pthread_mutex_unlock(&loop->mutex);
    return load;
}
