// The few loops in which nearly all the time goes.
#pragma once

#include "nnopbase/numbers.h"

// Converts `count` elements, from index `first` on and `stride` apart.
void loop_widen(enum type type, const void *data, int64_t first, int64_t stride, int64_t count, float *out);
// `backwards` adds the partial sums in the opposite order.
float loop_dot(const float *a, const float *b, int64_t count, bool backwards);
// sums += factor * values
void loop_add_scaled(float *restrict sums, float factor, const float *restrict values, int64_t count);
