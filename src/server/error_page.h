/* evhttp answers broken HTTP by itself, in HTML, and has no hook for it. */
#pragma once

#include <event2/buffer.h>

/* A callback for a connection's output, which rewrites such a page as one of our JSON errors. */
void error_page_replace(struct evbuffer *output, const struct evbuffer_cb_info *change, void *unused);
