#include "server/image_queue.h"

#include <stdlib.h>

struct image_queue {
    const struct settings *settings;
    struct workers *workers;
    TAILQ_HEAD(, image_ticket) waiting;
    int64_t waiting_count, running_count, held_bytes;
};

struct image_queue *image_queue_new(struct event_base *base, const struct settings *settings,
                                    ud_error *error) {
    struct image_queue *queue = allocate_zeroed(1, sizeof *queue, "the server", error);
    if (!queue) return NULL;
    queue->settings = settings;
    TAILQ_INIT(&queue->waiting);
    if ((queue->workers = workers_new(base, error))) return queue;
    free(queue);
    return NULL;
}

void image_queue_free(struct image_queue *queue) {
    if (queue) workers_free(queue->workers);
    free(queue);
}

static bool has_room(const struct image_queue *queue) {
    return queue->held_bytes < queue->settings->media.max_memory;
}

bool image_queue_withdraw(struct image_queue *queue, struct image_ticket *ticket) {
    if (!ticket->waiting) return false;
    ticket->waiting = false;
    TAILQ_REMOVE(&queue->waiting, ticket, link);
    queue->waiting_count--;
    return true;
}

/* A request's size is known only once it is read, so no more are begun than there are workers. */
static void advance(struct image_queue *queue) {
    while (queue->waiting_count && queue->running_count < WORKER_COUNT && has_room(queue)) {
        struct image_ticket *ticket = TAILQ_FIRST(&queue->waiting);
        image_queue_withdraw(queue, ticket);
        queue->running_count++;
        workers_add(queue->workers, ticket->task);
    }
}

bool image_queue_add(struct image_queue *queue, struct image_ticket *ticket, ud_error *error) {
    const int64_t most = queue->settings->max_queued_requests;
    if (!has_room(queue) && most >= 0 && queue->waiting_count >= most)
        return FAIL(error, UD_ERR_BUSY,
                    "images fill --media-max-memory, and their queue is full (--max-queued-requests is "
                    "%lld); try again later",
                    (long long)most);
    ticket->waiting = true;
    TAILQ_INSERT_TAIL(&queue->waiting, ticket, link);
    queue->waiting_count++;
    advance(queue);
    return true;
}

void image_queue_done(struct image_queue *queue, int64_t bytes) {
    queue->running_count--;
    queue->held_bytes += bytes;
    advance(queue);
}

void image_queue_release(struct image_queue *queue, int64_t bytes) {
    queue->held_bytes -= bytes;
    advance(queue);
}
