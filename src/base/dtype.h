/* The floating-point element types, and conversions that round to nearest, ties to even. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Tensors have the types before DTYPE_COUNT, which also stands for none. A KV cache may have any. */
enum dtype { DTYPE_F32, DTYPE_F16, DTYPE_BF16, DTYPE_COUNT, DTYPE_E4M3, KV_DTYPE_END };

#define F16_MAX 65504.0f
#define E4M3_MAX 448.0f

static inline size_t dtype_size(enum dtype dtype) {
    return dtype == DTYPE_F32 ? 4 : dtype == DTYPE_E4M3 ? 1 : 2;
}

/* "float32", "float16", "bfloat16" or "fp8_e4m3". */
const char *dtype_name(enum dtype dtype);

/* The arrays must not overlap. */
void dtype_convert(void *out, enum dtype to, const void *in, enum dtype from, size_t count);

/* For the types of tensors. */
bool dtype_all_finite(enum dtype dtype, const void *array, size_t count);

static inline uint32_t f32_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float bf16_to_f32(uint16_t value) {
    return f32_from_bits((uint32_t)value << 16);
}

static inline uint16_t f32_to_bf16(float value) {
    uint32_t bits = f32_to_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return (uint16_t)(bits >> 16 | 0x40); /* a NaN must stay one */
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_f32(uint16_t value) {
    uint32_t sign = (uint32_t)(value & 0x8000) << 16, magnitude = value & 0x7FFFu;
    if (magnitude >= 0x7C00) return f32_from_bits(sign | 0x7F800000 | magnitude << 13);
    if (magnitude < 0x400) return f32_from_bits(sign | f32_to_bits((float)magnitude * 0x1p-24f));
    return f32_from_bits(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

static inline uint16_t f32_to_f16(float value) {
    uint32_t bits = f32_to_bits(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return (uint16_t)(sign | 0x7E00);
    if (magnitude >= 0x47800000) return (uint16_t)(sign | 0x7C00);
    /* Adding one half leaves a subnormal's rounded bits at the bottom of the sum. */
    if (magnitude < 0x38800000) return (uint16_t)(sign | f32_to_bits(f32_from_bits(magnitude) + 0.5f));
    return (uint16_t)(sign | (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13);
}

static inline bool e4m3_is_nan(uint8_t code) {
    return (code & 0x7F) == 0x7F;
}

/* An E4M3 is a float16 with a shorter fraction and a bias of 7 instead of 15. */
static inline float e4m3_to_f32(uint8_t code) {
    return e4m3_is_nan(code) ? NAN : 256 * f16_to_f32((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7));
}

/* It has no infinity, and saturates. */
static inline uint8_t f32_to_e4m3(float value) {
    const uint32_t bits = f32_to_bits(value), sign = bits >> 24 & 0x80, magnitude = bits & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return (uint8_t)(sign | 0x7F);
    if (magnitude >= f32_to_bits(E4M3_MAX)) return (uint8_t)(sign | 0x7E);
    /* Adding 2^14 leaves a subnormal's rounded bits at the bottom of the sum. */
    if (magnitude < f32_to_bits(0x1p-6f)) return (uint8_t)(sign | f32_to_bits(fabsf(value) + 0x1p14f));
    return (uint8_t)(sign | (magnitude - ((127 - 7) << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20);
}

static inline float dtype_get(enum dtype dtype, const void *array, size_t index) {
    if (dtype == DTYPE_F32) return ((const float *)array)[index];
    if (dtype == DTYPE_E4M3) return e4m3_to_f32(((const uint8_t *)array)[index]);
    uint16_t value = ((const uint16_t *)array)[index];
    return dtype == DTYPE_F16 ? f16_to_f32(value) : bf16_to_f32(value);
}

static inline void dtype_set(enum dtype dtype, void *array, size_t index, float value) {
    if (dtype == DTYPE_F32)
        ((float *)array)[index] = value;
    else if (dtype == DTYPE_E4M3)
        ((uint8_t *)array)[index] = f32_to_e4m3(value);
    else
        ((uint16_t *)array)[index] = dtype == DTYPE_F16 ? f32_to_f16(value) : f32_to_bf16(value);
}
