#pragma once

#include "base/buffer.h"

/* SCHEME://HOST[:PORT]. It has no password and no signed query, so messages may show it. */
struct origin {
    char text[300];
    bool secure;
};

/* False unless the address is a valid one of HTTP or HTTPS. */
bool url_origin(const char *url, struct origin *origin);

void url_append_escaped(struct buffer *url, const char *text, bool keep_slashes);

/* Appends the "?..." of the address that a Link header marks as next, if it has one. The rest of that address
 * is dropped, because a mirror passes on links that lead to the hub itself. */
void url_append_next_query(struct buffer *query, const char *link);
