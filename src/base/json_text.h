/* JSON from and to text. Use these and not jansson's own, which go on after some failed allocations: its
 * parser drops bytes and may then run past its buffer, and its printer drops parts of keys. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* As json_loadb, json_loads and json_load_callback. `problem` may be NULL. */
json_t *json_parse(const char *text, size_t length, size_t flags, json_error_t *problem);
json_t *json_parse_string(const char *text, size_t flags, json_error_t *problem);
json_t *json_parse_stream(json_load_callback_t feed, void *context, size_t flags, json_error_t *problem);

/* Whether a parse that failed did so for want of memory. */
static inline bool json_lacked_memory(const json_error_t *problem) {
    return json_error_code(problem) == json_error_out_of_memory;
}

/* As json_dumps. NULL when out of memory. */
char *json_print(const json_t *value, size_t flags);
