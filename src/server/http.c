#include "server/http.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/http_struct.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/bounds.h"
#include "server/emit.h"
#include "server/spare.h"

struct http {
    struct event_base *base;
    struct evhttp *evhttp;
    struct lobby *lobby;
    struct connections *connections;
    struct evbuffer *chunk; /* evhttp empties it at each use */
    const struct logger *request_log;
    http_handler *handler;
    void *context;
    size_t open_exchanges;
    bool draining;
};

/* Lives until the reply has been written or the connection has closed. */
struct exchange {
    struct http *http;
    struct evhttp_request *request;
    struct connection *connection;
    struct exchange_watcher watcher;
    char *path;
    double start_time;
    bool streaming, unlogged;
};

/* ---- The life of an exchange ---- */

static void release(struct exchange *exchange, const char *outcome) {
    struct http *http = exchange->http;
    log_line(exchange->unlogged ? NULL : http->request_log, LOG_INFO, "%s %s %.200s: %s in %.3f s",
             exchange->request->remote_host, exchange_method_name(exchange_method(exchange)), exchange->path,
             outcome, clock_seconds() - exchange->start_time);
    spare_free(exchange->path);
    free(exchange);
    if (--http->open_exchanges == 0 && http->draining) event_base_loopbreak(http->base);
}

static void on_reply_written(struct evhttp_request *request, void *context) {
    struct exchange *exchange = context;
    connection_end_reply(exchange->connection);
    char status[16];
    snprintf(status, sizeof status, "%d", evhttp_request_get_response_code(request));
    release(exchange, status);
}

static void on_connection_closed(void *context) {
    struct exchange *exchange = context;
    struct evhttp_request *request = exchange->request;
    if (exchange->watcher.closed) exchange->watcher.closed(exchange->watcher.context);
    release(exchange, "disconnected");
    /* evhttp detaches a request whose reply was unfinished, and leaves it to us. */
    if (!evhttp_request_get_connection(request)) evhttp_request_free(request);
}

static char *decode_path(struct evhttp_request *request) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    if (!path) path = "";
    /* A decoded NUL would hide the rest. */
    return strstr(path, "%00") ? strdup(path) : evhttp_uridecode(path, 0, NULL);
}

static void on_request(struct evhttp_request *request, void *context) {
    struct http *http = context;
    struct exchange *exchange = malloc(sizeof *exchange);
    char *path = decode_path(request);
    struct connection *connection = connection_of(http->connections, request);
    if (!exchange || !path || !connection) {
        free(exchange);
        spare_free(path);
        evhttp_send_reply(request, HTTP_SERVUNAVAIL, NULL, NULL);
        return;
    }
    *exchange = (struct exchange){.http = http,
                                  .request = request,
                                  .connection = connection,
                                  .path = path,
                                  .start_time = clock_seconds()};
    http->open_exchanges++;
    evhttp_request_set_on_complete_cb(request, on_reply_written, exchange);
    connection_begin_reply(connection, on_connection_closed, exchange);
    exchange_set_header(exchange, "Access-Control-Allow-Origin", "*");
    http->handler(exchange, http->context);
}

/* ---- The server ---- */

struct http *http_new(struct evconnlistener *listener, const struct http_options *options,
                      http_handler *handler, void *context) {
    struct event_base *base = evconnlistener_get_base(listener);
    struct http *http = malloc(sizeof *http);
    if (http)
        *http = (struct http){.base = base,
                              .evhttp = evhttp_new(base),
                              .chunk = evbuffer_new(),
                              .lobby = lobby_new(listener, options->max_arriving_bytes, options->logger),
                              .request_log = options->request_log,
                              .handler = handler,
                              .context = context};
    if (http && http->evhttp && http->lobby)
        http->connections = connections_new(base, http->evhttp, http->lobby, options->patience);
    if (!http || !http->connections || !http->chunk || !evhttp_bind_listener(http->evhttp, listener)) {
        evconnlistener_free(listener);
        http_free(http);
        return NULL;
    }
    if (evconnlistener_enable(listener) != 0) { /* evhttp does not check its own try */
        http_free(http);
        return NULL;
    }
    evhttp_set_allowed_methods(http->evhttp, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST |
                                                 EVHTTP_REQ_PUT | EVHTTP_REQ_DELETE | EVHTTP_REQ_PATCH |
                                                 EVHTTP_REQ_OPTIONS);
    evhttp_set_max_headers_size(http->evhttp, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(http->evhttp, MAX_BODY_BYTES);
    /* Read an oversized body to its end, or the client would see a reset and not the 413. */
    evhttp_set_flags(http->evhttp, EVHTTP_SERVER_LINGERING_CLOSE);
    evhttp_set_default_content_type(http->evhttp, NULL);
    evhttp_set_gencb(http->evhttp, on_request, http);
    return http;
}

size_t http_drain(struct http *http) {
    http->draining = true;
    if (http->open_exchanges == 0) event_base_loopbreak(http->base);
    return http->open_exchanges;
}

void http_free(struct http *http) {
    if (!http) return;
    if (http->evhttp) evhttp_free(http->evhttp);
    connections_free(http->connections);
    lobby_free(http->lobby);
    if (http->chunk) evbuffer_free(http->chunk);
    free(http);
}

/* ---- The request ---- */

enum evhttp_cmd_type exchange_method(const struct exchange *exchange) {
    return evhttp_request_get_command(exchange->request);
}

const char *exchange_method_name(enum evhttp_cmd_type method) {
    switch (method) {
    case EVHTTP_REQ_GET: return "GET";
    case EVHTTP_REQ_HEAD: return "HEAD";
    case EVHTTP_REQ_POST: return "POST";
    case EVHTTP_REQ_PUT: return "PUT";
    case EVHTTP_REQ_DELETE: return "DELETE";
    case EVHTTP_REQ_PATCH: return "PATCH";
    case EVHTTP_REQ_OPTIONS: return "OPTIONS";
    default: return "?";
    }
}

const char *exchange_path(const struct exchange *exchange) {
    return exchange->path;
}

bool exchange_query(const struct exchange *exchange, struct evkeyvalq *query) {
    const char *text = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(exchange->request));
    return evhttp_parse_query_str(text ? text : "", query) == 0;
}

const char *exchange_header(const struct exchange *exchange, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(exchange->request), name);
}

struct evbuffer *exchange_body(struct exchange *exchange) {
    return evhttp_request_get_input_buffer(exchange->request);
}

double exchange_start_time(const struct exchange *exchange) {
    return exchange->start_time;
}

void exchange_watch(struct exchange *exchange, struct exchange_watcher watcher) {
    exchange->watcher = watcher;
}

/* ---- The reply ---- */

/* evhttp goes on without a header or a chunk's frame that it has no memory for, and tells nobody. The client
 * would wait for ever, or take the reply for a whole one. Dropping it also gives back any spare memory. */
#define SEND_OR_DROP(exchange, call)                                                                         \
    do {                                                                                                     \
        errno = 0;                                                                                           \
        call;                                                                                                \
        if (errno == ENOMEM) connection_drop((exchange)->connection);                                        \
    } while (0)

void exchange_set_header(struct exchange *exchange, const char *name, const char *value) {
    SEND_OR_DROP(exchange,
                 evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value));
}

void exchange_skip_log(struct exchange *exchange) {
    exchange->unlogged = true;
}

void exchange_reply(struct exchange *exchange, int status, const struct buffer *body) {
    exchange_reply_as(exchange, status, "application/json", body);
}

void exchange_reply_as(struct exchange *exchange, int status, const char *type, const struct buffer *body) {
    struct evbuffer *output = evhttp_request_get_output_buffer(exchange->request);
    if (body && (body->length || body->failed)) {
        exchange_set_header(exchange, "Content-Type", type);
        /* evhttp would send the body even in answer to HEAD. */
        bool wanted = exchange_method(exchange) != EVHTTP_REQ_HEAD;
        if (body->failed || (wanted && evbuffer_add(output, body->data, body->length) != 0))
            status = HTTP_INTERNAL;
    }
    if (exchange->http->draining) exchange_set_header(exchange, "Connection", "close");
    exchange->watcher = (struct exchange_watcher){0};
    SEND_OR_DROP(exchange, evhttp_send_reply(exchange->request, status, NULL, NULL));
}

static int append_dumped(const char *bytes, size_t length, void *out) {
    buffer_append(out, bytes, length);
    return 0;
}

void exchange_reply_json(struct exchange *exchange, json_t *value) {
    struct buffer body = {0};
    if (json_dump_callback(value, append_dumped, &body, JSON_COMPACT | JSON_REAL_PRECISION(15)) == 0)
        exchange_reply(exchange, HTTP_OK, &body);
    else
        exchange_fail(exchange, HTTP_INTERNAL, "out of memory for the reply");
    buffer_free(&body);
    json_decref(value);
}

void exchange_fail(struct exchange *exchange, int status, const char *format, ...) {
    char message[sizeof(ud_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    struct buffer body = {0};
    if (exchange->streaming) {
        emit(&body, "data: ");
        emit_error(&body, status, message);
        emit(&body, "\n\n");
        exchange_send(exchange, &body);
        exchange_end(exchange);
    } else {
        emit_error(&body, status, message);
        exchange_reply(exchange, status, &body);
    }
    buffer_free(&body);
}

void exchange_fail_with(struct exchange *exchange, const ud_error *error) {
    int status = HTTP_BADREQUEST;
    if (error->status == UD_ERR_BUSY || error->status == UD_ERR_DEVICE) status = HTTP_SERVUNAVAIL;
    if (error->status == UD_ERR_IO || error->status == UD_ERR_MEMORY || error->status == UD_ERR_INTERNAL)
        status = HTTP_INTERNAL;
    exchange_fail(exchange, status, "%s", error->message);
}

static void start_stream(struct exchange *exchange) {
    struct evhttp_request *request = exchange->request;
    /* HTTP/1.0 has no chunks, so only closing can end the stream. With keep-alive, evhttp would declare a
     * length of 0. */
    if (request->minor == 0) evhttp_remove_header(evhttp_request_get_input_headers(request), "Connection");
    exchange_set_header(exchange, "Content-Type", "text/event-stream; charset=utf-8");
    exchange_set_header(exchange, "Cache-Control", "no-cache");
    exchange_set_header(exchange, "X-Accel-Buffering", "no"); /* or nginx holds the events back */
    SEND_OR_DROP(exchange, evhttp_send_reply_start(request, HTTP_OK, NULL));
    exchange->streaming = true;
}

static void on_drained(struct evhttp_connection *connection, void *context) {
    (void)connection;
    struct exchange *exchange = context;
    if (exchange->watcher.drained) exchange->watcher.drained(exchange->watcher.context);
}

static bool send_chunk(struct exchange *exchange, const char *bytes, size_t length) {
    if (evbuffer_add(exchange->http->chunk, bytes, length) != 0) return false;
    if (!exchange->streaming) start_stream(exchange);
    SEND_OR_DROP(exchange, evhttp_send_reply_chunk_with_cb(exchange->request, exchange->http->chunk,
                                                           on_drained, exchange));
    return true;
}

bool exchange_send(struct exchange *exchange, const struct buffer *events) {
    return !events->failed && (events->length == 0 || send_chunk(exchange, events->data, events->length));
}

size_t exchange_backlog(const struct exchange *exchange) {
    return connection_backlog(exchange->connection);
}

void exchange_end(struct exchange *exchange) {
    static const char done[] = "data: [DONE]\n\n";
    if (!exchange->streaming) start_stream(exchange);
    if (!send_chunk(exchange, done, strlen(done))) connection_drop(exchange->connection);
    exchange->watcher = (struct exchange_watcher){0};
    if (exchange->request->chunked)
        SEND_OR_DROP(exchange, evhttp_send_reply_end(exchange->request));
    else
        evhttp_send_reply_end(exchange->request); /* which may end the exchange at once */
}
