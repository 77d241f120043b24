#include "server/workers.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/thread.h"

static const double SECONDS_BETWEEN_TRIMS = 10;

STAILQ_HEAD(task_queue, task);

struct workers {
    struct event *task_done;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    pthread_t threads[WORKER_COUNT];
    size_t thread_count;
    size_t
        aside_count; /* threads that have given up their place; they are detached, and end with their task */
    struct task_queue waiting, done;
    double next_trim;
    bool closing;
};

/* Call with the lock held. NULL if this thread has none. */
static pthread_t *own_place(struct workers *workers) {
    for (size_t i = 0; i < workers->thread_count; i++)
        if (pthread_equal(workers->threads[i], pthread_self())) return &workers->threads[i];
    return NULL;
}

/* Call with the lock held. glibc keeps what is freed between cached grammars and pictures, in each thread's
 * arena, so a busy server's memory would creep up. This holds the allocator's locks, and so is not for a
 * thread of low priority. */
static void trim_when_due(struct workers *workers) {
    const double now = clock_seconds();
    if (now < workers->next_trim) return;
    workers->next_trim = now + SECONDS_BETWEEN_TRIMS;
    pthread_mutex_unlock(&workers->lock);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    pthread_mutex_lock(&workers->lock);
}

static void *work(void *context) {
    struct workers *workers = context;
    pthread_mutex_lock(&workers->lock);
    while (!STAILQ_EMPTY(&workers->waiting) || !workers->closing) {
        struct task *task = STAILQ_FIRST(&workers->waiting);
        if (!task) {
            pthread_cond_wait(&workers->changed, &workers->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&workers->waiting, link);
        pthread_mutex_unlock(&workers->lock);
        task->run(task->context);
        pthread_mutex_lock(&workers->lock);
        STAILQ_INSERT_TAIL(&workers->done, task, link);
        event_active(workers->task_done, 0, 0);
        if (own_place(workers)) {
            trim_when_due(workers);
            continue;
        }
        workers->aside_count--;
        if (workers->closing) pthread_cond_broadcast(&workers->changed);
        break;
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void finish_tasks(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    struct workers *workers = context;
    pthread_mutex_lock(&workers->lock);
    struct task *task = STAILQ_FIRST(&workers->done);
    STAILQ_INIT(&workers->done);
    pthread_mutex_unlock(&workers->lock);
    for (struct task *next; task; task = next) {
        next = STAILQ_NEXT(task, link);
        task->finish(task->context);
    }
}

struct workers *workers_new(struct event_base *base, ud_error *error) {
    struct workers *workers = calloc(1, sizeof *workers);
    if (!workers || !(workers->task_done = event_new(base, -1, 0, finish_tasks, workers))) {
        free(workers);
        error_set_memory(error, "the server's threads");
        return NULL;
    }
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->changed, NULL);
    workers->next_trim = clock_seconds() + SECONDS_BETWEEN_TRIMS;
    STAILQ_INIT(&workers->waiting);
    STAILQ_INIT(&workers->done);
    for (; workers->thread_count < WORKER_COUNT; workers->thread_count++) {
        if (thread_start(&workers->threads[workers->thread_count], "http-worker", work, workers, error))
            continue;
        workers_free(workers);
        return NULL;
    }
    return workers;
}

void workers_add(struct workers *workers, struct task *task) {
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->waiting, task, link);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->changed);
}

bool workers_step_aside(struct workers *workers) {
    enum { NICER = 10 };
    ud_error ignored;
    pthread_t successor;
    pthread_mutex_lock(&workers->lock);
    pthread_t *place = workers->closing ? NULL : own_place(workers);
    const bool replaced = place && workers->aside_count < MAX_WORKERS_ASIDE &&
                          thread_start(&successor, "http-worker", work, workers, &ignored);
    if (replaced) {
        *place = successor;
        workers->aside_count++;
        pthread_detach(pthread_self());
    }
    pthread_mutex_unlock(&workers->lock);
    /* On Linux each thread has a priority of its own. */
    if (replaced) setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + NICER);
    return replaced || !place;
}

void workers_free(struct workers *workers) {
    if (!workers) return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->changed);
    for (size_t i = 0; i < workers->thread_count; i++) pthread_join(workers->threads[i], NULL);
    pthread_mutex_lock(&workers->lock);
    while (workers->aside_count > 0) pthread_cond_wait(&workers->changed, &workers->lock);
    pthread_mutex_unlock(&workers->lock);
    finish_tasks(-1, 0, workers);
    event_free(workers->task_done);
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
