/* Streams a generation to stdout. */
#pragma once

#include <signal.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"

struct reply {
    struct buffer text; /* as the model wrote it; the caller frees it */
    ud_finish finish;
    size_t token_count;

    /* If set, it sees each piece of text first, and replaces it by what is printed and kept. */
    bool (*filter)(void *context, ud_text *text, bool is_last, ud_error *error);
    void *context;
};

/* Prints until the generation ends, or is aborted because `*interrupted` was set; that may be NULL. A
 * terminal gets no control characters, since a model's text could otherwise drive it. Frees the generation.
 */
bool reply_stream(ud_generation *generation, const volatile sig_atomic_t *interrupted, struct reply *reply,
                  ud_error *error);

static inline bool reply_ends_line(const struct reply *reply) {
    return reply->text.length && reply->text.data[reply->text.length - 1] == '\n';
}

/* Writes a model's text, without control characters if the file is a terminal. */
void reply_print(FILE *file, ud_text text);

/* Fails if anything printed so far could not be written. */
bool stdout_flush(ud_error *error);
