/* The small floating-point types of quantized weights and rows, with E4M3 from dtype.h. Conversions round to
 * nearest, ties to even, and saturate. */
#pragma once

#include <math.h>

#include "base/dtype.h"

#define E2M1_MAX 6.0f

enum { MX_BLOCK = 32, E8M0_BIAS = 127, E8M0_NAN = 255 };

static inline float e2m1_to_f32(uint8_t code) {
    static const float magnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

static inline uint8_t f32_to_e2m1(float value) {
    const float x = fabsf(value);
    const int code =
        (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5);
    return (uint8_t)(code | (signbit(value) ? 8 : 0));
}

/* A power of two. */
static inline float e8m0_to_f32(uint8_t code) {
    return code == E8M0_NAN ? NAN : code ? f32_from_bits((uint32_t)code << 23) : 0x1p-127f;
}
