/* Streams a generation to stdout. */
#pragma once

#include <signal.h>

#include "base/buffer.h"
#include "base/error.h"

struct reply {
    struct buffer text; /* as the model wrote it; the caller frees it */
    ud_finish finish;
    size_t token_count;
};

/* Prints until the generation ends, or is aborted because `*interrupted` was set; that may be NULL. A
 * terminal gets no control characters, since a model's text could otherwise drive it. Frees the generation.
 */
bool reply_stream(ud_generation *generation, const volatile sig_atomic_t *interrupted, struct reply *reply,
                  ud_error *error);

static inline bool reply_ends_line(const struct reply *reply) {
    return reply->text.length && reply->text.data[reply->text.length - 1] == '\n';
}

/* Fails if anything printed so far could not be written. */
bool stdout_flush(ud_error *error);
