/* Writes JSON straight into a buffer. Replies are built from pieces that were rendered once, so that a token
 * costs no tree of values and a cumulative stream only copies what it has already sent. */
#pragma once

#include "base/buffer.h"

/* Text that is JSON already. */
static inline void emit(struct buffer *out, const char *json) {
    buffer_append_string(out, json);
}

/* The inside of a string. Broken UTF-8 becomes U+FFFD. */
void emit_escaped(struct buffer *out, const char *text, size_t length);
void emit_string(struct buffer *out, const char *text, size_t length);

void emit_integer(struct buffer *out, int64_t value);

/* The fewest digits that read back as the same float. */
void emit_float(struct buffer *out, float value);

/* A piece rendered earlier, between two literals. If the piece has failed, so does `out`. */
void emit_piece(struct buffer *out, const char *before, const struct buffer *piece, const char *after);

/* Starts the next item of a list that is kept without its brackets, and returns the list. */
struct buffer *emit_item(struct buffer *list);

/* The body of every error: SGLang's flat object, with OpenAI's nested one inside it. */
void emit_error(struct buffer *out, int status, const char *message);
