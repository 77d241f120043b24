/* JSON from and to text. Use these and not jansson's own, which go on after some failed allocations: its
 * parser drops bytes and may then run past its buffer, and its printer drops parts of keys. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

/* Counted as commas and opening brackets, before any is made. A value takes up to a hundred times its text.
 */
enum { MAX_JSON_VALUES = 4 << 20 };

/* As json_loadb and json_loads. `problem` may be NULL. */
json_t *json_parse(const char *text, size_t length, size_t flags, json_error_t *problem);
json_t *json_parse_string(const char *text, size_t flags, json_error_t *problem);

/* The same for a text that is read in pieces, perhaps twice. */
typedef bool json_reader(void *context, size_t offset, size_t count, char *out);
json_t *json_parse_pieces(json_reader *read, void *context, size_t length, size_t flags,
                          json_error_t *problem);

/* If a parse failed for want of memory or for too many values, says so of `what` and returns true. */
bool json_blame_size(const json_error_t *problem, const char *what, ud_error *error);

/* Whether a parse that failed did so for want of memory. */
static inline bool json_lacked_memory(const json_error_t *problem) {
    return json_error_code(problem) == json_error_out_of_memory;
}

/* As json_dumps. NULL when out of memory. */
char *json_print(const json_t *value, size_t flags);
