/* AVX-512 VNNI, which sums products of unsigned and signed bytes in int32. The operations are those of
 * avx2/ints.h. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "device/cpu/avx512/vec.h"

typedef __m512i ints;

#define NARROW_SUMS 0
#define SIGNED_BYTES 0

ALWAYS_INLINE ints ints_load(const void *bytes) {
    return _mm512_loadu_si512(bytes);
}

ALWAYS_INLINE void ints_store(void *bytes, ints vector) {
    _mm512_storeu_si512(bytes, vector);
}

ALWAYS_INLINE ints ints_broadcast(const void *word) {
    int32_t value;
    memcpy(&value, word, sizeof value);
    return _mm512_set1_epi32(value);
}

ALWAYS_INLINE ints ints_shift_and_mask(ints bytes, int shift, int mask) {
    if (shift) bytes = shift > 0 ? _mm512_slli_epi32(bytes, shift) : _mm512_srli_epi32(bytes, -shift);
    return _mm512_and_si512(bytes, _mm512_set1_epi8((char)mask));
}

ALWAYS_INLINE ints ints_or(ints a, ints b) {
    return _mm512_or_si512(a, b);
}

ALWAYS_INLINE ints ints_load_table(const uint8_t table[16]) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
}

ALWAYS_INLINE ints ints_look_up(ints table, ints codes) {
    return _mm512_shuffle_epi8(table, codes);
}

ALWAYS_INLINE ints ints_dot(ints sums, ints weights, ints inputs) {
    return _mm512_dpbusd_epi32(sums, weights, inputs);
}

ALWAYS_INLINE vec vec_from_ints(ints words) {
    return _mm512_cvtepi32_ps(words);
}

ALWAYS_INLINE vec vec_from_dots(ints sums) {
    return vec_from_ints(sums);
}

ALWAYS_INLINE ints ints_dot_pairs(ints sums, ints weights, ints inputs) {
    return _mm512_dpwssd_epi32(sums, weights, inputs);
}

ALWAYS_INLINE ints ints_from_bits(vec vector) {
    return _mm512_castps_si512(vector);
}

ALWAYS_INLINE ints ints_join_halves(ints first, ints second) {
    return _mm512_mask_blend_epi16(0xAAAAAAAA, first, _mm512_slli_epi32(second, 16));
}

ALWAYS_INLINE void vec_from_e4m3_pairs(ints pairs, bool second, vec *low, vec *high) {
    pairs = _mm512_srai_epi16(second ? pairs : _mm512_slli_epi16(pairs, 8), 1);
    pairs = _mm512_and_si512(pairs, _mm512_set1_epi16(~0x407F));
    *low = _mm512_cvtph_ps(_mm512_castsi512_si256(pairs));
    *high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(pairs, 1));
}

ALWAYS_INLINE vec vec_load_int8(const void *bytes) {
    return vec_from_ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes)));
}

ALWAYS_INLINE vec vec_load_uint8(const void *bytes) {
    return vec_from_ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes)));
}

ALWAYS_INLINE void vec_store_int16(void *out, vec vector) {
    _mm256_storeu_si256(out, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(vector)));
}

ALWAYS_INLINE void vec_store_int8(void *out, vec vector) {
    _mm_storeu_si128(out, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(vector)));
}
