/* What evhttp 2.1 has no setting for, added to each connection's buffers. */
#pragma once

#include <event2/bufferevent.h>

/* For evhttp_set_bevcb. The connection is dropped if unread input piles up, and the HTML pages with which
 * evhttp answers broken HTTP become JSON. */
struct bufferevent *connection_new(struct event_base *base, void *unused);
