/* Files that a client names by URL. Every hop must be to a host that --allowed-media-domains lists. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"
#include "settings/settings.h"

struct download {
    const struct settings *settings;
    size_t max_bytes;
    double seconds_left;          /* counts down, from one file to the next */
    const atomic_bool *abandoned; /* ends it early */
};

/* Once, before any thread downloads, and after the last. */
bool downloads_start(const struct settings *settings, ud_error *error);
void downloads_stop(void);

/* Whatever goes wrong on the way is the request's fault, a UD_ERR_INVALID. */
bool download_file(struct download *download, const char *url, struct buffer *file, ud_error *error);
