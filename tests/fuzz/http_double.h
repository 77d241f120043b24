/* Stands in for server/http.c and server/download.c, so that the routes run with no socket in reach. The
 * linker takes no file from the server's archive whose functions are already here. */
#pragma once

#include "server/http.h"

struct exchange {
    const char *path;
    struct evbuffer *body;
    struct exchange_watcher watcher;

    int status; /* 0 until it is finished */
    bool streamed;
    struct buffer reply; /* the body, the events, or an error's message */
};
