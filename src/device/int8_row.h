/* A row on its way to a matrix that takes INPUT_INT8: its largest magnitude, and a byte for each value. What
 * is unpacked rounds to the same bytes with the same scale, so the product keeps its bits. */
#pragma once

#include "base/macros.h"

static inline size_t int8_row_bytes(int width) {
    return sizeof(float) + (size_t)width;
}

void int8_row_pack(const float *values, int width, char *packed);
void int8_row_unpack(const char *packed, int width, float *values);
