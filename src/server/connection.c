#include "server/connection.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "server/bounds.h"
#include "server/error_page.h"
#include "server/spare.h"

struct connection {
    struct guest guest; /* first, so that a guest is its connection */
    struct connections *all;
    struct bufferevent *socket;
    SLIST_ENTRY(connection) link; /* among the newcomers */

    /* Checked when bytes move. A silence is left to the socket's own timeouts. */
    double send_deadline; /* 0 until a request's first byte */
    double read_deadline;

    void (*closed)(void *context); /* set during a reply */
    void *context;
};

struct connections {
    struct patience patience;
    struct timeval timeout;
    struct lobby *lobby;
    SLIST_HEAD(, connection) newcomers;
    struct event *adoption;
    void **by_descriptor; /* each a connection, or NULL */
    size_t count, capacity;
};

/* ---- The pace ---- */

/* Later, since evhttp may be in the middle of using the connection. */
static void drop(struct bufferevent *socket) {
    bufferevent_trigger_event(socket, BEV_EVENT_READING | BEV_EVENT_TIMEOUT, BEV_TRIG_DEFER_CALLBACKS);
}

static void dismiss(struct guest *guest) {
    drop(((struct connection *)guest)->socket);
}

static void keep_pace(struct connection *connection, double *deadline, size_t bytes) {
    const struct patience *patience = &connection->all->patience;
    double now = clock_seconds();
    *deadline = MIN(*deadline + (double)bytes / patience->bytes_per_second, now + patience->seconds);
    if (*deadline < now) drop(connection->socket);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context) {
    struct connection *connection = context;
    if (!change->n_added) return;
    lobby_count_input(connection->all->lobby, &connection->guest, change->n_added);
    /* A high-water mark would stop the reading, and with it the notice of a disconnect. */
    if (evbuffer_get_length(input) > MAX_BODY_BYTES + MAX_HEADER_BYTES) drop(connection->socket);
    if (connection->closed) return;
    if (connection->send_deadline == 0)
        connection->send_deadline = clock_seconds() + connection->all->patience.seconds;
    else
        keep_pace(connection, &connection->send_deadline, change->n_added);
}

/* The clock runs only while bytes wait, so the engine's time is never held against the client. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *context) {
    struct connection *connection = context;
    if (change->orig_size == 0)
        connection->read_deadline = clock_seconds() + connection->all->patience.seconds;
    else if (change->n_deleted && evbuffer_get_length(output))
        keep_pace(connection, &connection->read_deadline, change->n_deleted);
}

/* ---- Opening and closing ---- */

static void connection_free(struct connection *connection) {
    lobby_leave(connection->all->lobby, &connection->guest);
    evbuffer_remove_cb(bufferevent_get_input(connection->socket), on_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->socket), on_output, connection);
    spare_free(connection);
}

static void on_close(struct evhttp_connection *owner, void *context) {
    (void)owner;
    struct connection *connection = context;
    if (connection->closed) connection->closed(connection->context);
    connection->all->by_descriptor[bufferevent_getfd(connection->socket)] = NULL;
    connection_free(connection);
}

static bool adopt(struct connections *all, struct connection *connection) {
    void *owner; /* NULL if evhttp has let go of the socket already */
    bufferevent_getcb(connection->socket, NULL, NULL, NULL, &owner);
    evutil_socket_t descriptor = bufferevent_getfd(connection->socket);
    if (!owner || descriptor < 0) return false;
    if (!ARRAY_RESERVE(all->by_descriptor, all->capacity, (size_t)descriptor + 1)) {
        drop(connection->socket);
        return false;
    }
    while (all->count <= (size_t)descriptor) all->by_descriptor[all->count++] = NULL;
    all->by_descriptor[descriptor] = connection;
    evhttp_connection_set_closecb(owner, on_close, connection);
    return true;
}

/* evhttp asks for a socket before it has a connection to watch. This runs in the same turn of the loop, and
 * so before anything is read. */
static void adopt_newcomers(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    struct connections *all = context;
    for (struct connection *connection; (connection = SLIST_FIRST(&all->newcomers));) {
        SLIST_REMOVE_HEAD(&all->newcomers, link);
        struct bufferevent *socket = connection->socket;
        if (!adopt(all, connection)) connection_free(connection);
        bufferevent_decref(socket);
    }
}

static struct bufferevent *new_socket(struct event_base *base, void *context) {
    struct connections *all = context;
    struct connection *connection = spare_allocate(sizeof *connection);
    struct bufferevent *socket = bufferevent_socket_new(base, -1, 0);
    if (!connection || !socket || !evbuffer_add_cb(bufferevent_get_input(socket), on_input, connection) ||
        !evbuffer_add_cb(bufferevent_get_output(socket), on_output, connection) ||
        !evbuffer_add_cb(bufferevent_get_output(socket), error_page_replace, NULL)) {
        if (socket) bufferevent_free(socket);
        spare_free(connection);
        return NULL;
    }
    /* The default of 16 KiB would take many turns of the loop for one event of a cumulative stream. */
    bufferevent_set_max_single_write(socket, 1 << 20);
    *connection = (struct connection){.guest = {.dismiss = dismiss}, .all = all, .socket = socket};
    lobby_enter(all->lobby, &connection->guest);
    bufferevent_incref(socket);
    SLIST_INSERT_HEAD(&all->newcomers, connection, link);
    event_active(all->adoption, 0, 0);
    return socket;
}

struct connections *connections_new(struct event_base *base, struct evhttp *evhttp, struct lobby *lobby,
                                    struct patience patience) {
    struct connections *all = calloc(1, sizeof *all);
    if (!all || !(all->adoption = event_new(base, -1, 0, adopt_newcomers, all))) {
        free(all);
        return NULL;
    }
    int64_t microseconds = MAX((int64_t)(patience.seconds * 1e6), (int64_t)1); /* 0 would mean never */
    all->patience = patience;
    all->lobby = lobby;
    all->timeout = (struct timeval){.tv_sec = microseconds / 1000000, .tv_usec = microseconds % 1000000};
    evhttp_set_timeout_tv(evhttp, &all->timeout);
    evhttp_set_bevcb(evhttp, new_socket, all);
    return all;
}

void connections_free(struct connections *connections) {
    if (!connections) return;
    adopt_newcomers(-1, 0, connections);
    event_free(connections->adoption);
    free(connections->by_descriptor);
    free(connections);
}

/* ---- Replies ---- */

struct connection *connection_of(const struct connections *connections, struct evhttp_request *request) {
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    size_t descriptor = (size_t)bufferevent_getfd(socket);
    return descriptor < connections->count ? connections->by_descriptor[descriptor] : NULL;
}

/* evhttp stops reading until the reply starts, and so would miss a disconnect. Its read callback must stay
 * off, because it ends the process if a pipelined request arrives now. */
static void listen_for_disconnect(struct bufferevent *socket) {
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *context;
    bufferevent_getcb(socket, NULL, &on_write, &on_event, &context);
    bufferevent_setcb(socket, NULL, on_write, on_event, context);
    bufferevent_enable(socket, EV_READ);
}

void connection_begin_reply(struct connection *connection, void (*closed)(void *context), void *context) {
    connection->closed = closed;
    connection->context = context;
    lobby_step_out(connection->all->lobby, &connection->guest,
                   evbuffer_get_length(bufferevent_get_input(connection->socket)));
    listen_for_disconnect(connection->socket);
    /* The timer can be removed only while reading is on. */
    bufferevent_set_timeouts(connection->socket, NULL, &connection->all->timeout);
}

void connection_end_reply(struct connection *connection) {
    connection->closed = NULL;
    connection->send_deadline = 0;
    lobby_step_in(connection->all->lobby, &connection->guest);
    bufferevent_set_timeouts(connection->socket, &connection->all->timeout, &connection->all->timeout);
}

void connection_drop(struct connection *connection) {
    drop(connection->socket);
}

size_t connection_backlog(const struct connection *connection) {
    return evbuffer_get_length(bufferevent_get_output(connection->socket));
}
