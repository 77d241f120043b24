/* Errors travel up as a ud_error. A function that can fail takes one last and returns false or NULL.
 * A message is one line that names the operation, the value and the rule, and the remedy if there is one. */
#pragma once

#include "base/macros.h"
#include "updraft/updraft.h"

/* Control characters and broken UTF-8 in the arguments become '?', so that the message stays one line. */
void error_set(ud_error *error, ud_status status, const char *format, ...) PRINTF_LIKE(3, 4);

/* Puts "CONTEXT: " before the message. */
void error_prefix(ud_error *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* Appends ": " and the text of `code`, an errno value, which also picks the status. */
void error_set_errno(ud_error *error, int code, const char *format, ...) PRINTF_LIKE(3, 4);

void error_set_memory(ud_error *error, const char *what);

/* Zeroed heap memory for `count` items, or NULL and an error that names `what`. */
void *allocate_zeroed(size_t count, size_t item_size, const char *what, ud_error *error);

/* For `return FAIL(...)`. They are macros so that static analysis sees the false. */
#define FAIL(error, ...) (error_set(error, __VA_ARGS__), false)
#define FAIL_IN(error, ...) (error_prefix(error, __VA_ARGS__), false)
#define FAIL_ERRNO(error, ...) (error_set_errno(error, __VA_ARGS__), false)
#define FAIL_MEMORY(error, what) (error_set_memory(error, what), false)
