#include "server/workers.h"

#include <stdlib.h>

#include "base/thread.h"

STAILQ_HEAD(task_queue, task);

struct workers {
    pthread_t threads[WORKER_COUNT];
    size_t thread_count;
    struct event *task_done;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct task_queue waiting, done;
    bool closing;
};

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

void workers_free(struct workers *workers) {
    if (!workers) return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->changed);
    for (size_t i = 0; i < workers->thread_count; i++) pthread_join(workers->threads[i], NULL);
    finish_tasks(-1, 0, workers);
    event_free(workers->task_done);
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
