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
    errand->ok = !errand->abandoned && parse_body(errand) && errand->handler(&errand->call, &errand->error);
    json_decref(errand->call.body);
}

static void deliver(struct errand *errand) {
    struct call *call = &errand->call;
    if (!errand->ok) {
        exchange_fail_with(errand->exchange, &errand->error);
    } else if (call->job) {
        relay_start(errand->service, call->job, errand->exchange);
        call->job = NULL;
    } else {
        if (call->abort_all || call->abort_id) relay_abort(errand->service, call->abort_id);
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

static void finish(void *context) {
    struct errand *errand = context;
    if (!errand->abandoned) deliver(errand);
    errand_free(errand);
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
    exchange_watch(exchange, (struct exchange_watcher){.closed = abandon, .context = errand});
    workers_add(service->workers, &errand->task);
}
