/* /flush_cache?timeout=SECONDS. The engine flushes only when idle, so the request may have to wait. */
#include <stdlib.h>

#include "base/clock.h"
#include "server/routes.h"

static const struct timeval retry_interval = {.tv_usec = 50000};

struct flush {
    ud_engine *engine;
    struct exchange *exchange;
    struct event *timer;
    double deadline;
};

static void flush_free(void *context) {
    struct flush *flush = context;
    event_free(flush->timer);
    free(flush);
}

static void try_flush(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    struct flush *flush = context;
    if (ud_engine_flush_cache(flush->engine))
        exchange_reply(flush->exchange, HTTP_OK, NULL);
    else if (clock_seconds() < flush->deadline && evtimer_add(flush->timer, &retry_interval) == 0)
        return;
    else
        exchange_fail(flush->exchange, HTTP_BADREQUEST,
                      "the cache cannot be flushed while requests are running; add ?timeout=SECONDS to wait");
    flush_free(flush);
}

static bool read_timeout(const struct exchange *exchange, double *seconds) {
    struct evkeyvalq query;
    *seconds = 0;
    if (!exchange_query(exchange, &query)) return false;
    const char *text = evhttp_find_header(&query, "timeout");
    char *end;
    if (text) *seconds = strtod(text, &end);
    bool valid = !text || (*text && !*end && *seconds >= 0);
    evhttp_clear_headers(&query);
    return valid;
}

void route_flush_cache(const struct service *service, struct exchange *exchange) {
    double timeout;
    if (!read_timeout(exchange, &timeout)) {
        exchange_fail(exchange, HTTP_BADREQUEST, "timeout must be a number of seconds, as in ?timeout=60");
        return;
    }
    struct flush *flush = malloc(sizeof *flush);
    struct event *timer = flush ? evtimer_new(service->base, try_flush, flush) : NULL;
    if (!timer) {
        free(flush);
        exchange_fail(exchange, HTTP_INTERNAL, "out of memory for the request");
        return;
    }
    *flush = (struct flush){service->engine, exchange, timer, clock_seconds() + timeout};
    exchange_watch(exchange, (struct exchange_watcher){.closed = flush_free, .context = flush});
    try_flush(-1, 0, flush);
}
