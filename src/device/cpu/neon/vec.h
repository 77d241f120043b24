/* NEON. A vector is two registers, so that 24 of the 32 hold sums. The operations are those of avx2/vec.h. */
#pragma once

#include <arm_neon.h>
#include <stdint.h>

#include "base/macros.h"

typedef struct {
    float32x4_t first, second;
} vec;

enum { LANES = 8, TILE_ROWS = 6 };

ALWAYS_INLINE vec vec_set(float value) {
    return (vec){vdupq_n_f32(value), vdupq_n_f32(value)};
}

ALWAYS_INLINE vec vec_load(const float *values) {
    return (vec){vld1q_f32(values), vld1q_f32(values + 4)};
}

ALWAYS_INLINE void vec_store(float *values, vec vector) {
    vst1q_f32(values, vector.first);
    vst1q_f32(values + 4, vector.second);
}

ALWAYS_INLINE vec vec_from_f16(float16x8_t halves) {
    return (vec){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

ALWAYS_INLINE vec vec_load_f16(const uint16_t *values) {
    return vec_from_f16(vreinterpretq_f16_u16(vld1q_u16(values)));
}

ALWAYS_INLINE vec vec_load_e4m3(const uint8_t *values) {
    int16x8_t words = vshll_n_s8(vld1_s8((const int8_t *)values), 7);
    return vec_from_f16(vreinterpretq_f16_s16(vandq_s16(words, vdupq_n_s16(~0x4000))));
}

ALWAYS_INLINE void vec_store_f16(uint16_t *values, vec vector) {
    vst1q_u16(values, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(vector.first), vector.second)));
}

ALWAYS_INLINE vec vec_from_bits(uint32x4_t first, uint32x4_t second) {
    return (vec){vreinterpretq_f32_u32(first), vreinterpretq_f32_u32(second)};
}

ALWAYS_INLINE vec vec_load_bf16(const uint16_t *values) {
    uint16x8_t halves = vld1q_u16(values);
    return vec_from_bits(vshll_n_u16(vget_low_u16(halves), 16), vshll_high_n_u16(halves, 16));
}

ALWAYS_INLINE void vec_load_bf16_pairs(const uint16_t *values, vec *even, vec *odd) {
    uint32x4_t first = vreinterpretq_u32_u16(vld1q_u16(values));
    uint32x4_t second = vreinterpretq_u32_u16(vld1q_u16(values + 8)), mask = vdupq_n_u32(0xFFFF0000);
    *even = vec_from_bits(vshlq_n_u32(first, 16), vshlq_n_u32(second, 16));
    *odd = vec_from_bits(vandq_u32(first, mask), vandq_u32(second, mask));
}

ALWAYS_INLINE vec vec_add(vec a, vec b) {
    return (vec){vaddq_f32(a.first, b.first), vaddq_f32(a.second, b.second)};
}

ALWAYS_INLINE vec vec_sub(vec a, vec b) {
    return (vec){vsubq_f32(a.first, b.first), vsubq_f32(a.second, b.second)};
}

ALWAYS_INLINE vec vec_mul(vec a, vec b) {
    return (vec){vmulq_f32(a.first, b.first), vmulq_f32(a.second, b.second)};
}

ALWAYS_INLINE vec vec_div(vec a, vec b) {
    return (vec){vdivq_f32(a.first, b.first), vdivq_f32(a.second, b.second)};
}

ALWAYS_INLINE vec vec_fma(vec a, vec b, vec addend) {
    return (vec){vfmaq_f32(addend.first, a.first, b.first), vfmaq_f32(addend.second, a.second, b.second)};
}

ALWAYS_INLINE vec vec_min(vec a, vec b) {
    return (vec){vminnmq_f32(a.first, b.first), vminnmq_f32(a.second, b.second)};
}

ALWAYS_INLINE vec vec_max(vec a, vec b) {
    return (vec){vmaxnmq_f32(a.first, b.first), vmaxnmq_f32(a.second, b.second)};
}

ALWAYS_INLINE vec vec_low_bits_as_exponent(vec vector) {
    return vec_from_bits(vshlq_n_u32(vreinterpretq_u32_f32(vector.first), 23),
                         vshlq_n_u32(vreinterpretq_u32_f32(vector.second), 23));
}

ALWAYS_INLINE float vec_sum(vec vector) {
    return vaddvq_f32(vaddq_f32(vector.first, vector.second));
}

ALWAYS_INLINE float vec_largest(vec vector) {
    return vmaxnmvq_f32(vmaxnmq_f32(vector.first, vector.second));
}
