#include "server/call.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "server/bounds.h"
#include "server/json_input.h"
#include "server/relay.h"
#include "server/workers.h"

struct errand {
    struct task task;
    struct service *service;
    struct exchange *exchange;
    TAILQ_ENTRY(errand) link;
    bool slow;             /* parsed, and on its way to the workers for images */
    bool held;             /* an abort that waits for earlier errands */
    atomic_bool abandoned; /* the client has gone, and the exchange with it */

    body_handler *handler;
    struct evbuffer *text;
    struct call call;
    bool ok;
    ud_error error;
};

static bool parse_body(struct errand *errand) {
    size_t length = evbuffer_get_length(errand->text);
    const char *text = length ? (const char *)evbuffer_pullup(errand->text, -1) : "";
    if (!text) return FAIL_MEMORY(&errand->error, "the body");
    errand->call.body = json_input_parse(text, length, "the body", &errand->call.values_left, &errand->error);
    evbuffer_drain(errand->text, length);
    return errand->call.body != NULL;
}

static void run(void *context) {
    struct errand *errand = context;
    struct call *call = &errand->call;
    const bool parsed = !errand->abandoned && (errand->slow || parse_body(errand));
    errand->slow = parsed && !errand->slow && attachments_present(call->body);
    if (errand->slow) return;
    errand->ok = parsed && errand->handler(call, &errand->error);
    ud_media_free(call->attachments.media);
    json_decref(call->body);
}

static bool is_abort(const struct errand *errand) {
    return errand->ok && (errand->call.abort_all || errand->call.abort_id);
}

static void deliver(struct errand *errand) {
    struct call *call = &errand->call;
    if (!errand->ok) {
        exchange_fail_with(errand->exchange, &errand->error);
    } else if (call->job) {
        relay_start(errand->service, call->job, errand->exchange);
        call->job = NULL;
    } else {
        if (is_abort(errand)) relay_abort(errand->service, call->abort_id);
        exchange_reply(errand->exchange, HTTP_OK, &call->reply);
    }
}

static void errand_free(struct errand *errand) {
    if (!errand) return;
    if (errand->text) evbuffer_free(errand->text);
    job_free(errand->call.job);
    buffer_free(&errand->call.reply);
    free(errand->call.abort_id);
    free(errand);
}

static void complete(struct errand *errand) {
    TAILQ_REMOVE(&errand->service->errands, errand, link);
    if (!errand->abandoned) deliver(errand);
    errand_free(errand);
}

/* An abort may be meant for an earlier request that a worker still has. So it acts at once, and again when
 * those are all through, and only then is it answered. */
static void finish(void *context) {
    struct errand *errand = context;
    struct service *service = errand->service;
    if (errand->slow) {
        workers_add(service->image_workers, &errand->task);
        return;
    }
    errand->held = is_abort(errand);
    if (errand->held)
        relay_abort(service, errand->call.abort_id);
    else
        complete(errand);
    for (struct errand *first = TAILQ_FIRST(&service->errands), *next; first && first->held; first = next) {
        next = TAILQ_NEXT(first, link);
        complete(first);
    }
}

static void abandon(void *context) {
    struct errand *errand = context;
    errand->abandoned = true;
}

void call_start(struct service *service, struct exchange *exchange, body_handler *handler) {
    struct errand *errand = malloc(sizeof *errand);
    if (errand)
        *errand = (struct errand){.task = {.run = run, .finish = finish, .context = errand},
                                  .service = service,
                                  .exchange = exchange,
                                  .handler = handler,
                                  .text = evbuffer_new(),
                                  .call = {.service = service, .values_left = MAX_JSON_VALUES}};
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
