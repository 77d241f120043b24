/* HTTP over libevent's evhttp. An exchange is one request and its reply. All of this runs on the loop. */
#pragma once

#include <event2/buffer.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <event2/listener.h>
#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/log.h"
#include "server/connection.h"

struct http;
struct exchange;

/* A handler must finish the exchange, now or later, with exchange_reply, exchange_fail or exchange_end. */
typedef void http_handler(struct exchange *exchange, void *context);

struct http_options {
    struct patience patience;
    size_t max_arriving_bytes;
    const struct logger *logger, *request_log; /* the second may be NULL */
};

/* Owns the listener from now on, also on failure, which means no memory. */
struct http *http_new(struct evconnlistener *listener, const struct http_options *options,
                      http_handler *handler, void *context);

/* Ends the event loop as soon as no exchange is open, and returns how many are. */
size_t http_drain(struct http *http);

/* Closes every connection, which the watchers of open exchanges hear of. */
void http_free(struct http *http);

enum evhttp_cmd_type exchange_method(const struct exchange *exchange);
const char *exchange_method_name(enum evhttp_cmd_type method);

/* Without the query, and with percent escapes decoded. */
const char *exchange_path(const struct exchange *exchange);

/* False if the query is malformed. Otherwise release it with evhttp_clear_headers. */
bool exchange_query(const struct exchange *exchange, struct evkeyvalq *query);

/* NULL if the request has no such header. */
const char *exchange_header(const struct exchange *exchange, const char *name);
struct evbuffer *exchange_body(struct exchange *exchange);

/* When the request had arrived, by clock_seconds. */
double exchange_start_time(const struct exchange *exchange);

/* Whoever holds an exchange over a turn of the loop must watch it. Nothing is called once it is finished. */
struct exchange_watcher {
    void (*closed)(void *context);  /* the client has gone, and so has the exchange */
    void (*drained)(void *context); /* all events so far have been sent; may be NULL */
    void *context;
};
void exchange_watch(struct exchange *exchange, struct exchange_watcher watcher);

void exchange_set_header(struct exchange *exchange, const char *name, const char *value);

/* Keeps the request out of the log of requests. */
void exchange_skip_log(struct exchange *exchange);

/* Finishes with a JSON body, or with none if it is NULL or empty. */
void exchange_reply(struct exchange *exchange, int status, const struct buffer *body);
void exchange_reply_as(struct exchange *exchange, int status, const char *type, const struct buffer *body);

/* Takes the reference to `value`, which may be NULL from a failed allocation. */
void exchange_reply_json(struct exchange *exchange, json_t *value);

/* Finishes with an error: a reply, or the last event if a stream has begun. */
void exchange_fail(struct exchange *exchange, int status, const char *format, ...) PRINTF_LIKE(3, 4);
void exchange_fail_with(struct exchange *exchange, const ud_error *error);

/* Sends whole server-sent events; the first call starts the reply. False when out of memory. */
bool exchange_send(struct exchange *exchange, const struct buffer *events);

/* Bytes that wait for the client to read. */
size_t exchange_backlog(const struct exchange *exchange);

/* Finishes a stream with [DONE]. */
void exchange_end(struct exchange *exchange);
