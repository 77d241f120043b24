#include "fuzz/http_double.h"

#include <stdarg.h>
#include <stdio.h>

#include "fuzz/fuzz.h"
#include "server/download.h"

bool download_file(struct download *download, const char *url, struct buffer *file, ud_error *error) {
    (void)download, (void)url, (void)file;
    return FAIL(error, UD_ERR_INVALID, "nothing is downloaded here");
}

/* ---- The request ---- */

enum evhttp_cmd_type exchange_method(const struct exchange *exchange) {
    (void)exchange;
    return EVHTTP_REQ_POST;
}

const char *exchange_method_name(enum evhttp_cmd_type method) {
    return method == EVHTTP_REQ_POST ? "POST" : "another method";
}

const char *exchange_path(const struct exchange *exchange) {
    return exchange->path;
}

bool exchange_query(const struct exchange *exchange, struct evkeyvalq *query) {
    (void)exchange;
    return evhttp_parse_query_str("", query) == 0;
}

const char *exchange_header(const struct exchange *exchange, const char *name) {
    (void)exchange, (void)name;
    return NULL;
}

struct evbuffer *exchange_body(struct exchange *exchange) {
    return exchange->body;
}

double exchange_start_time(const struct exchange *exchange) {
    (void)exchange;
    return 0;
}

void exchange_watch(struct exchange *exchange, struct exchange_watcher watcher) {
    exchange->watcher = watcher;
}

/* ---- The reply ---- */

void exchange_set_header(struct exchange *exchange, const char *name, const char *value) {
    (void)exchange, (void)name, (void)value;
}

void exchange_skip_log(struct exchange *exchange) {
    (void)exchange;
}

static void finish(struct exchange *exchange, int status) {
    CHECK(exchange->status == 0);
    exchange->status = status;
}

void exchange_reply(struct exchange *exchange, int status, const struct buffer *body) {
    CHECK(!exchange->streamed);
    if (body) buffer_append(&exchange->reply, buffer_string(body), body->length);
    finish(exchange, status);
}

void exchange_reply_as(struct exchange *exchange, int status, const char *type, const struct buffer *body) {
    (void)type;
    exchange_reply(exchange, status, body);
}

void exchange_reply_json(struct exchange *exchange, json_t *value) {
    json_decref(value);
    finish(exchange, HTTP_OK);
}

void exchange_fail(struct exchange *exchange, int status, const char *format, ...) {
    ud_error error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    buffer_truncate(&exchange->reply, 0);
    buffer_append_string(&exchange->reply, error.message);
    finish(exchange, status);
}

void exchange_fail_with(struct exchange *exchange, const ud_error *error) {
    check_refusal(error);
    exchange_fail(exchange, HTTP_BADREQUEST, "%s", error->message);
}

bool exchange_send(struct exchange *exchange, const struct buffer *events) {
    CHECK(exchange->status == 0);
    exchange->streamed = true;
    buffer_append(&exchange->reply, buffer_string(events), events->length);
    return true;
}

size_t exchange_backlog(const struct exchange *exchange) {
    (void)exchange;
    return 0;
}

void exchange_end(struct exchange *exchange) {
    finish(exchange, HTTP_OK);
}
