/* What evhttp lacks for a client's connection: errors in JSON, a bound on unread input, and a least pace. */
#pragma once

#include <event2/bufferevent.h>
#include <event2/http.h>

#include "server/lobby.h"

/* While the server waits for a client to send or to read, the client may fall `seconds` behind a pace of
 * `bytes_per_second`. Going faster earns no credit, so `seconds` also bounds a silence. */
struct patience {
    double seconds, bytes_per_second;
};

struct connections;
struct connection;

/* Governs every connection that `evhttp` accepts. NULL when out of memory. Free it after `evhttp`, and before
 * `lobby`. */
struct connections *connections_new(struct event_base *base, struct evhttp *evhttp, struct lobby *lobby,
                                    struct patience patience);
void connections_free(struct connections *connections);

/* NULL if memory ran out when the client was accepted. */
struct connection *connection_of(const struct connections *connections, struct evhttp_request *request);

/* A whole request has arrived, so its client may be silent for any time. If it leaves, `closed` is called. */
void connection_begin_reply(struct connection *connection, void (*closed)(void *context), void *context);

/* The reply has been written, and the wait for the next request begins. */
void connection_end_reply(struct connection *connection);

/* Closes it at the end of this turn of the loop, as if the client had left. */
void connection_drop(struct connection *connection);

/* Bytes that wait for the client to read. */
size_t connection_backlog(const struct connection *connection);
