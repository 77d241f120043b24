/* Reads weights in the type that a device wants. They must be finite: a cache would hide a NaN, and the reply
 * would be wrong with no error. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Goes through `scratch`, which has room for the rows as stored, if that is in another type. */
bool tensor_read_finite(const struct tensor *tensor, size_t first_row, size_t rows, enum dtype dtype,
                        void *out, void *scratch, ud_error *error);

/* All of a tensor, be it a row or a column. */
bool tensor_read_floats(const struct tensor *tensor, float *values, ud_error *error);
