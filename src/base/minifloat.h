/* The 8-bit and 4-bit floating-point types of quantized weights and rows. Conversions round to nearest, ties
 * to even, and saturate. */
#pragma once

#include <math.h>

#include "base/dtype.h"

#define E4M3_MAX 448.0f
#define E2M1_MAX 6.0f

enum { MX_BLOCK = 32, E8M0_BIAS = 127, E8M0_NAN = 255 };

static inline bool e4m3_is_nan(uint8_t code) {
    return (code & 0x7F) == 0x7F;
}

/* An E4M3 is a float16 with a shorter fraction and a bias of 7 instead of 15. */
static inline float e4m3_to_f32(uint8_t code) {
    return e4m3_is_nan(code) ? NAN : 256 * f16_to_f32((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7));
}

static inline uint8_t f32_to_e4m3(float value) {
    const uint32_t bits = f32_to_bits(value), sign = bits >> 24 & 0x80, magnitude = bits & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return (uint8_t)(sign | 0x7F);
    if (magnitude >= f32_to_bits(E4M3_MAX)) return (uint8_t)(sign | 0x7E);
    /* Adding 2^14 leaves a subnormal's rounded bits at the bottom of the sum. */
    if (magnitude < f32_to_bits(0x1p-6f)) return (uint8_t)(sign | f32_to_bits(fabsf(value) + 0x1p14f));
    return (uint8_t)(sign | (magnitude - ((127 - 7) << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20);
}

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
