/* Saves the weights that --quantization would make at load. */
#pragma once

#include <signal.h>

#include "base/reporter.h"
#include "settings/settings.h"

struct save_request {
    const char *output; /* a new or an empty folder */
    uint64_t shard_bytes;
    const struct reporter *calibrating, *writing; /* each counts bytes, and may be NULL */

    /* Nothing is on the disk before the first report of writing. From then on, setting this ends the work and
     * removes what there is. */
    const volatile sig_atomic_t *stop;
};

bool engine_save_quantized(const struct settings *settings, const struct save_request *request,
                           ud_error *error);
