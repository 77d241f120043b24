/* A growable run of bytes; {0} is an empty one. A failed allocation sets `failed` and makes later appends do
 * nothing, so a writer checks once, at the end. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/macros.h"

struct buffer {
    char *data; /* NULL until the first append; from then on a NUL follows the last byte */
    size_t length, capacity;
    bool failed;
};

/* Makes room for `extra` more bytes. */
bool buffer_reserve(struct buffer *buffer, size_t extra);

void buffer_append(struct buffer *buffer, const void *bytes, size_t length);
void buffer_append_string(struct buffer *buffer, const char *string);
void buffer_append_byte(struct buffer *buffer, char byte);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2, 3);

/* Shortens the contents and keeps the memory. */
void buffer_truncate(struct buffer *buffer, size_t length);

/* Sets the length. The caller fills in any new bytes. */
bool buffer_resize(struct buffer *buffer, size_t length);

/* Hands the contents to the caller, who frees them, and empties the buffer. NULL if it had failed. */
char *buffer_release(struct buffer *buffer);

void buffer_free(struct buffer *buffer);

/* The contents as a C string, never NULL. */
static inline const char *buffer_string(const struct buffer *buffer) {
    return buffer->data ? buffer->data : "";
}

/* A new formatted string, or NULL when out of memory. */
char *string_printf(const char *format, ...) PRINTF_LIKE(1, 2);

/* Makes a heap array hold at least `needed` items, by doubling. On failure it is left as it was. */
#define ARRAY_RESERVE(items, capacity, needed) array_reserve(&(items), &(capacity), needed, sizeof *(items))
bool array_reserve(void *items_address, size_t *capacity, size_t needed, size_t item_size);
