#pragma once

#include <jansson.h>

#include "base/error.h"

/* Reads a file that holds one JSON object, as Python's json module writes them: integers too large for 64
 * bits become reals, and NaN and Infinity become null. The caller owns the reference. */
json_t *json_file_load(const char *path, ud_error *error);
