/* Requests with images, on their way to workers of their own, so that slow downloads hold up no text.
 *
 * A small file can make many megabytes of pixels, which stay until its request ends. So while those in flight
 * hold --media-max-memory, later requests wait here with their files unread. All of this runs on the loop. */
#pragma once

#include "server/workers.h"
#include "settings/settings.h"

struct image_queue;

struct image_ticket {
    struct task *task;
    bool waiting;
    TAILQ_ENTRY(image_ticket) link;
};

struct image_queue *image_queue_new(struct event_base *base, const struct settings *settings,
                                    ud_error *error);

/* Runs and finishes the tasks that workers have. None may still be waiting. */
void image_queue_free(struct image_queue *queue);

/* Fails only if --max-queued-requests are waiting for memory already. */
bool image_queue_add(struct image_queue *queue, struct image_ticket *ticket, ud_error *error);

/* Takes a ticket back. False unless it was waiting. */
bool image_queue_withdraw(struct image_queue *queue, struct image_ticket *ticket);

/* Call when a task has run, with the bytes that its request now holds, and release those when it ends. */
void image_queue_done(struct image_queue *queue, int64_t bytes);
void image_queue_release(struct image_queue *queue, int64_t bytes);
