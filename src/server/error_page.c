#include "server/error_page.h"

#include <event2/http.h>
#include <stdlib.h>
#include <string.h>

#include "server/bounds.h"
#include "server/emit.h"

/* The status of the error page that `output` holds, or 0. None of our own writes ends as such a page does. */
static int error_page_status(struct evbuffer *output) {
    static const char start[] = "HTTP/1.1 ", end[] = "</BODY></HTML>\n";
    char page[512];
    size_t length = evbuffer_get_length(output);
    if (length < sizeof start + sizeof end || length >= sizeof page ||
        evbuffer_search(output, end, strlen(end), NULL).pos != (ev_ssize_t)(length - strlen(end)))
        return 0;
    const unsigned char *bytes = evbuffer_pullup(output, -1);
    if (!bytes) return 0;
    memcpy(page, bytes, length);
    page[length] = '\0';
    return (int)strtol(page + strlen(start), NULL, 10);
}

/* Returns the reason phrase. */
static const char *explain_status(int status, struct buffer *message) {
    switch (status) {
    case HTTP_ENTITYTOOLARGE:
        buffer_printf(message, "the body is over %d MiB, or its chunks are malformed", MAX_BODY_BYTES >> 20);
        return "Content Too Large";
    case HTTP_EXPECTATIONFAILED:
        buffer_append_string(message, "the Expect header must be 100-continue");
        return "Expectation Failed";
    case HTTP_NOTIMPLEMENTED:
        buffer_append_string(message, "this HTTP method is not supported");
        return "Not Implemented";
    default:
        buffer_printf(message, "the request is not valid HTTP/1.1, or its headers are over %d KiB",
                      MAX_HEADER_BYTES >> 10);
        return "Bad Request";
    }
}

/* evhttp queues a whole page before any of it is sent, and closes the connection after it. */
void error_page_replace(struct evbuffer *output, const struct evbuffer_cb_info *change, void *unused) {
    (void)unused;
    int status = change->n_added ? error_page_status(output) : 0;
    if (status < 400) return;

    struct buffer message = {0}, body = {0};
    const char *reason = explain_status(status, &message);
    emit_error(&body, status, buffer_string(&message));
    if (!body.failed) {
        /* A socket's output is frozen at the front, against all but the writer. */
        evbuffer_unfreeze(output, 1);
        evbuffer_drain(output, evbuffer_get_length(output));
        evbuffer_freeze(output, 1);
        evbuffer_add_printf(output,
                            "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                            "Access-Control-Allow-Origin: *\r\nConnection: close\r\n\r\n%s",
                            status, reason, body.length, body.data);
    }
    buffer_free(&message);
    buffer_free(&body);
}
