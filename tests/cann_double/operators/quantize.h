// Quantizing one row, which routing does too.
#pragma once

#include "nnopbase/rules.h"

// Writes row `row` of `out`, an integer or FP8 tensor, and that row's scale.
void quantize_row(const float *values, const struct tensor *out, const struct tensor *scales, int64_t row);
// The same with an E8M0 scale for each `block` values. A row has an even number of scales.
void quantize_row_mx(const float *values, int64_t block, bool round_scale_up, const struct tensor *out,
                     const struct tensor *scales, int64_t row);
