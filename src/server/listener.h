/* The listening socket. */
#pragma once

#include <event2/listener.h>

#include "base/error.h"
#include "base/log.h"

/* Takes the port; 0 picks a free one. Clients wait in its queue until the listener gets a callback. */
struct evconnlistener *listener_open(struct event_base *base, const char *host, int port,
                                     const struct logger *logger, ud_error *error);

/* Logs the line by which people and scripts learn the address. */
void listener_announce(struct evconnlistener *listener, const char *host, const struct logger *logger);
