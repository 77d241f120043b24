/* AVX2 with FMA and F16C. Sixteen registers hold twelve sums, two weights, a scalar and a mask. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

#include "base/macros.h"

typedef __m256 vec;

enum { LANES = 8, TILE_ROWS = 6 };

ALWAYS_INLINE vec vec_set(float value) {
    return _mm256_set1_ps(value);
}

ALWAYS_INLINE vec vec_load(const float *values) {
    return _mm256_loadu_ps(values);
}

ALWAYS_INLINE void vec_store(float *values, vec vector) {
    _mm256_storeu_ps(values, vector);
}

ALWAYS_INLINE vec vec_load_f16(const uint16_t *values) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)values));
}

ALWAYS_INLINE void vec_store_f16(uint16_t *values, vec vector) {
    _mm_storeu_si128((__m128i *)values, _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE vec vec_load_bf16(const uint16_t *values) {
    __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)values));
    return _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
}

/* Gives 1 / 256 of each value, which is what its bits mean in a float16. */
ALWAYS_INLINE vec vec_load_e4m3(const uint8_t *values) {
    __m128i words = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)values)), 7);
    return _mm256_cvtph_ps(_mm_and_si128(words, _mm_set1_epi16(~0x4000)));
}

/* Loads 2 * LANES values, and parts those at even places from those at odd ones. */
ALWAYS_INLINE void vec_load_bf16_pairs(const uint16_t *values, vec *even, vec *odd) {
    __m256i words = _mm256_loadu_si256((const __m256i *)values);
    *even = _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
    *odd = _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(~0xFFFF)));
}

ALWAYS_INLINE vec vec_add(vec a, vec b) {
    return _mm256_add_ps(a, b);
}

ALWAYS_INLINE vec vec_sub(vec a, vec b) {
    return _mm256_sub_ps(a, b);
}

ALWAYS_INLINE vec vec_mul(vec a, vec b) {
    return _mm256_mul_ps(a, b);
}

ALWAYS_INLINE vec vec_div(vec a, vec b) {
    return _mm256_div_ps(a, b);
}

ALWAYS_INLINE vec vec_fma(vec a, vec b, vec addend) {
    return _mm256_fmadd_ps(a, b, addend);
}

/* Both give `b` where `a` is NaN. */
ALWAYS_INLINE vec vec_min(vec a, vec b) {
    return _mm256_min_ps(a, b);
}

ALWAYS_INLINE vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

ALWAYS_INLINE vec vec_low_bits_as_exponent(vec vector) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(vector), 23));
}

ALWAYS_INLINE float vec_sum(vec vector) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps(vector, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

ALWAYS_INLINE float vec_largest(vec vector) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps(vector, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}
