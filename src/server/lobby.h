/* Keeps room for new clients, in descriptors and in memory.
 *
 * Connections from which the server awaits a request stand in a line, and go to its end whenever they make
 * headway. When room runs out, the first in line is closed. One whose request has arrived is never closed for
 * another's sake. All of this runs on the loop. */
#pragma once

#include <event2/listener.h>
#include <sys/queue.h>

#include "base/log.h"

struct lobby;

/* A part of a connection. Zero it, but for the first member. */
struct guest {
    void (*dismiss)(struct guest *guest); /* must lead to lobby_leave, though not before it returns */
    TAILQ_ENTRY(guest) link;
    bool in_line;
    double since;
    size_t held, held_since; /* bytes of its next request: now, and when it took its place */
};

/* `max_bytes` is for all the requests that have partly arrived. NULL when out of memory. */
struct lobby *lobby_new(struct evconnlistener *listener, size_t max_bytes, const struct logger *logger);
void lobby_free(struct lobby *lobby);

void lobby_enter(struct lobby *lobby, struct guest *guest);
void lobby_leave(struct lobby *lobby, struct guest *guest);

void lobby_count_input(struct lobby *lobby, struct guest *guest, size_t bytes);

/* Its request has arrived, and `early_bytes` of the next. */
void lobby_step_out(struct lobby *lobby, struct guest *guest, size_t early_bytes);

/* Its reply has been written. */
void lobby_step_in(struct lobby *lobby, struct guest *guest);
