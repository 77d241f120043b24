/* AVX-512, with 24 of its 32 registers for sums. The operations are those of avx2/vec.h. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

#include "base/macros.h"

typedef __m512 vec;

enum { LANES = 16, TILE_ROWS = 12 };

ALWAYS_INLINE vec vec_set(float value) {
    return _mm512_set1_ps(value);
}

ALWAYS_INLINE vec vec_load(const float *values) {
    return _mm512_loadu_ps(values);
}

ALWAYS_INLINE void vec_store(float *values, vec vector) {
    _mm512_storeu_ps(values, vector);
}

ALWAYS_INLINE vec vec_load_f16(const uint16_t *values) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)values));
}

ALWAYS_INLINE void vec_store_f16(uint16_t *values, vec vector) {
    _mm256_storeu_si256((__m256i *)values, _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE vec vec_load_bf16(const uint16_t *values) {
    __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)values));
    return _mm512_castsi512_ps(_mm512_slli_epi32(words, 16));
}

ALWAYS_INLINE vec vec_load_e4m3(const uint8_t *values) {
    __m256i words = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)values)), 7);
    return _mm512_cvtph_ps(_mm256_and_si256(words, _mm256_set1_epi16(~0x4000)));
}

ALWAYS_INLINE void vec_load_bf16_pairs(const uint16_t *values, vec *even, vec *odd) {
    __m512i words = _mm512_loadu_si512((const __m512i *)values);
    *even = _mm512_castsi512_ps(_mm512_slli_epi32(words, 16));
    *odd = _mm512_castsi512_ps(_mm512_and_si512(words, _mm512_set1_epi32(~0xFFFF)));
}

ALWAYS_INLINE vec vec_add(vec a, vec b) {
    return _mm512_add_ps(a, b);
}

ALWAYS_INLINE vec vec_sub(vec a, vec b) {
    return _mm512_sub_ps(a, b);
}

ALWAYS_INLINE vec vec_mul(vec a, vec b) {
    return _mm512_mul_ps(a, b);
}

ALWAYS_INLINE vec vec_div(vec a, vec b) {
    return _mm512_div_ps(a, b);
}

ALWAYS_INLINE vec vec_fma(vec a, vec b, vec addend) {
    return _mm512_fmadd_ps(a, b, addend);
}

ALWAYS_INLINE vec vec_min(vec a, vec b) {
    return _mm512_min_ps(a, b);
}

ALWAYS_INLINE vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

ALWAYS_INLINE vec vec_low_bits_as_exponent(vec vector) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(vector), 23));
}

ALWAYS_INLINE float vec_sum(vec vector) {
    return _mm512_reduce_add_ps(vector);
}

ALWAYS_INLINE float vec_largest(vec vector) {
    return _mm512_reduce_max_ps(vector);
}
