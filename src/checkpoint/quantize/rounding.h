/* Rounds rows of weights to a target's codes. A row's codes depend on nothing but it and the profile. */
#pragma once

#include "checkpoint/quantize/profile.h"
#include "checkpoint/quantize/targets.h"

/* Rows are rounded side by side, one in each lane of a vector. */
enum { ROUNDED_ROWS = 8 };

struct weight_column {
    float rows[ROUNDED_ROWS];
};

/* The columns that round_rows needs: the weights', and as many more as there are blocks. */
size_t rounding_columns(const struct quant_target *target, size_t columns);

/* Overwrites the weights, and writes the first `row_count` rows as read_codes does. */
void round_rows(const struct quant_target *target, const struct input_profile *profile,
                struct weight_column *weights, size_t columns, size_t row_count, void *out);
