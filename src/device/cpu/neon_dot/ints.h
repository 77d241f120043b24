/* NEON's dot product, which sums products of signed bytes in int32. The operations are those of avx2/ints.h.
 */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "device/cpu/neon/vec.h"

typedef struct {
    int8x16_t first, second;
} ints;

#define NARROW_SUMS 0
#define SIGNED_BYTES 1

ALWAYS_INLINE ints ints_load(const void *bytes) {
    return (ints){vld1q_s8(bytes), vld1q_s8((const int8_t *)bytes + 16)};
}

ALWAYS_INLINE void ints_store(void *bytes, ints vector) {
    vst1q_s8(bytes, vector.first);
    vst1q_s8((int8_t *)bytes + 16, vector.second);
}

ALWAYS_INLINE ints ints_broadcast(const void *word) {
    int32_t value;
    memcpy(&value, word, sizeof value);
    const int8x16_t words = vreinterpretq_s8_s32(vdupq_n_s32(value));
    return (ints){words, words};
}

ALWAYS_INLINE int8x16_t shift_and_mask(int8x16_t bytes, int shift, int mask) {
    const uint8x16_t bits = vreinterpretq_u8_s8(bytes);
    return vreinterpretq_s8_u8((shift > 0 ? bits << shift : bits >> -shift) & (uint8_t)mask);
}

ALWAYS_INLINE ints ints_shift_and_mask(ints bytes, int shift, int mask) {
    return (ints){shift_and_mask(bytes.first, shift, mask), shift_and_mask(bytes.second, shift, mask)};
}

ALWAYS_INLINE ints ints_or(ints a, ints b) {
    return (ints){vorrq_s8(a.first, b.first), vorrq_s8(a.second, b.second)};
}

ALWAYS_INLINE ints ints_load_table(const uint8_t table[16]) {
    const int8x16_t entries = vreinterpretq_s8_u8(vld1q_u8(table));
    return (ints){entries, entries};
}

ALWAYS_INLINE ints ints_look_up(ints table, ints codes) {
    return (ints){vqtbl1q_s8(table.first, vreinterpretq_u8_s8(codes.first)),
                  vqtbl1q_s8(table.second, vreinterpretq_u8_s8(codes.second))};
}

ALWAYS_INLINE int8x16_t dot(int8x16_t sums, int8x16_t weights, int8x16_t inputs) {
    return vreinterpretq_s8_s32(vdotq_s32(vreinterpretq_s32_s8(sums), weights, inputs));
}

ALWAYS_INLINE ints ints_dot(ints sums, ints weights, ints inputs) {
    return (ints){dot(sums.first, weights.first, inputs.first),
                  dot(sums.second, weights.second, inputs.second)};
}

ALWAYS_INLINE vec vec_from_ints(ints words) {
    return (vec){vcvtq_f32_s32(vreinterpretq_s32_s8(words.first)),
                 vcvtq_f32_s32(vreinterpretq_s32_s8(words.second))};
}

ALWAYS_INLINE vec vec_from_dots(ints sums) {
    return vec_from_ints(sums);
}

ALWAYS_INLINE vec half_from_e4m3_pairs(int8x16_t pairs, bool second) {
    const int16x8_t words = vreinterpretq_s16_s8(pairs);
    return vec_from_f16(vreinterpretq_f16_s16(
        vandq_s16(vshrq_n_s16(second ? words : vshlq_n_s16(words, 8), 1), vdupq_n_s16(~0x407F))));
}

ALWAYS_INLINE void vec_from_e4m3_pairs(ints pairs, bool second, vec *low, vec *high) {
    *low = half_from_e4m3_pairs(pairs.first, second);
    *high = half_from_e4m3_pairs(pairs.second, second);
}

ALWAYS_INLINE vec vec_from_int16(int16x8_t halves) {
    return (vec){vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves))), vcvtq_f32_s32(vmovl_high_s16(halves))};
}

ALWAYS_INLINE vec vec_load_int8(const void *bytes) {
    return vec_from_int16(vmovl_s8(vld1_s8(bytes)));
}

ALWAYS_INLINE vec vec_load_uint8(const void *bytes) {
    return vec_from_int16(vreinterpretq_s16_u16(vmovl_u8(vld1_u8(bytes))));
}

ALWAYS_INLINE void vec_store_int8(void *out, vec vector) {
    vst1_s8(out,
            vmovn_s16(vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(vector.first)), vcvtq_s32_f32(vector.second))));
}
