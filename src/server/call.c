#include "server/call.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/json_text.h"
#include "server/bounds.h"
#include "server/image_queue.h"
#include "server/json_input.h"
#include "server/relay.h"

/* A parsed value takes far more memory than its text, so a body with more than this many waits as text. */
enum { MAX_WAITING_VALUES = 1024 };

struct errand {
    struct task task;
    struct image_ticket ticket;
    struct service *service;
    struct exchange *exchange; /* NULL once it is answered */
    TAILQ_ENTRY(errand) link;
    bool has_images;       /* so the image queue's workers run the handler */
    atomic_bool abandoned; /* the client has gone, and the exchange with it */

    body_handler *handler;
    struct evbuffer *text;
    struct call call;
    bool ok;
    ud_error error;
};

/* ---- On a worker ---- */

static bool parse_body(struct errand *errand) {
    struct call *call = &errand->call;
    size_t length = evbuffer_get_length(errand->text);
    const char *text = length ? (const char *)evbuffer_pullup(errand->text, -1) : "";
    if (!text) return FAIL_MEMORY(&errand->error, "the body");
    call->values_left = MAX_JSON_VALUES;
    call->body = json_input_parse(text, length, "the body", &call->values_left, &errand->error);
    return call->body != NULL;
}

static void drop_text(struct errand *errand) {
    evbuffer_drain(errand->text, evbuffer_get_length(errand->text));
}

static void drop_body(struct errand *errand) {
    json_decref(errand->call.body);
    errand->call.body = NULL;
}

static void handle(struct errand *errand) {
    drop_text(errand);
    errand->ok = errand->handler(&errand->call, &errand->error);
    attachments_end_prompt(&errand->call.attachments);
    drop_body(errand);
}

static void run(void *context) {
    struct errand *errand = context;
    if (errand->abandoned || !parse_body(errand)) return;
    errand->has_images = attachments_present(errand->call.body);
    if (!errand->has_images)
        handle(errand);
    else if (MAX_JSON_VALUES - errand->call.values_left > MAX_WAITING_VALUES)
        drop_body(errand);
    else
        drop_text(errand);
}

static void run_with_images(void *context) {
    struct errand *errand = context;
    if (!errand->abandoned && (errand->call.body || parse_body(errand))) handle(errand);
}

/* ---- On the loop ---- */

static void errand_free(struct errand *errand) {
    if (!errand) return;
    if (errand->text) evbuffer_free(errand->text);
    json_decref(errand->call.body);
    job_free(errand->call.job);
    buffer_free(&errand->call.reply);
    free(errand->call.abort_id);
    free(errand);
}

static void deliver(struct errand *errand) {
    struct call *call = &errand->call;
    if (!errand->ok) {
        exchange_fail_with(errand->exchange, &errand->error);
    } else if (call->job) {
        const bool started = relay_start(errand->service, call->job, errand->exchange);
        for (const struct errand *later = errand; started && (later = TAILQ_NEXT(later, link));)
            if (!later->exchange) job_abort(call->job, later->call.abort_id);
        call->job = NULL;
    } else {
        exchange_reply(errand->exchange, HTTP_OK, &call->reply);
    }
}

static void forget(struct errand *errand) {
    TAILQ_REMOVE(&errand->service->errands, errand, link);
    errand_free(errand);
}

/* An abort may be meant for an earlier request that has not come back from the workers. So it stays in the
 * list, answered, until all those have passed it. */
static void complete(struct errand *errand) {
    struct service *service = errand->service;
    const bool is_abort = errand->ok && (errand->call.abort_all || errand->call.abort_id);
    if (is_abort) relay_abort(service, errand->call.abort_id);
    if (!errand->abandoned) deliver(errand);
    errand->exchange = NULL;
    if (!is_abort) forget(errand);
    for (struct errand *first = TAILQ_FIRST(&service->errands), *next; first && !first->exchange;
         first = next) {
        next = TAILQ_NEXT(first, link);
        forget(first);
    }
}

static void finish_with_images(void *context) {
    struct errand *errand = context;
    struct job *job = errand->call.job;
    if (job) job->pixel_bytes = errand->call.attachments.spent.bytes;
    image_queue_done(errand->service->image_queue, job ? job->pixel_bytes : 0);
    complete(errand);
}

static void finish(void *context) {
    struct errand *errand = context;
    if (errand->has_images && !errand->abandoned) {
        errand->task = (struct task){.run = run_with_images, .finish = finish_with_images, .context = errand};
        errand->ticket.task = &errand->task;
        if (image_queue_add(errand->service->image_queue, &errand->ticket, &errand->error)) return;
    }
    complete(errand);
}

static void abandon(void *context) {
    struct errand *errand = context;
    errand->abandoned = true;
    if (image_queue_withdraw(errand->service->image_queue, &errand->ticket)) complete(errand);
}

void call_start(struct service *service, struct exchange *exchange, body_handler *handler) {
    struct errand *errand = malloc(sizeof *errand);
    if (errand)
        *errand = (struct errand){.task = {.run = run, .finish = finish, .context = errand},
                                  .service = service,
                                  .exchange = exchange,
                                  .handler = handler,
                                  .text = evbuffer_new(),
                                  .call = {.service = service}};
    /* The body moves to a buffer of its own, since the request's dies with the connection. */
    if (!errand || !errand->text || evbuffer_add_buffer(errand->text, exchange_body(exchange)) != 0) {
        errand_free(errand);
        exchange_fail(exchange, HTTP_INTERNAL, "out of memory for the request");
        return;
    }
    const struct settings *settings = service->settings;
    errand->call.attachments =
        (struct attachments){.engine = service->engine,
                             .download = {settings, (size_t)settings->media.max_bytes,
                                          settings->media.timeout, &errand->abandoned}};
    exchange_watch(exchange, (struct exchange_watcher){.closed = abandon, .context = errand});
    TAILQ_INSERT_TAIL(&service->errands, errand, link);
    workers_add(service->workers, &errand->task);
}
