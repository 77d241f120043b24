/* AVX2's integer operations. It has no exact dot product of bytes: small weights are summed in int16, and
 * large ones are widened to it first. */
#pragma once

#include <stdbool.h>

#include "device/cpu/avx2/vec.h"

typedef __m256i ints;

#define NARROW_SUMS 1
#define SIGNED_BYTES 0

ALWAYS_INLINE ints ints_load(const void *bytes) {
    return _mm256_loadu_si256(bytes);
}

ALWAYS_INLINE void ints_store(void *bytes, ints vector) {
    _mm256_storeu_si256(bytes, vector);
}

/* On Zen, the float form is a load alone, and the integer form takes a vector unit too. */
ALWAYS_INLINE ints ints_broadcast(const void *word) {
    return _mm256_castps_si256(_mm256_broadcast_ss(word));
}

/* Shifts each byte left, or right if `shift` is negative. The mask must drop what its neighbours shift in. */
ALWAYS_INLINE ints ints_shift_and_mask(ints bytes, int shift, int mask) {
    if (shift) bytes = shift > 0 ? _mm256_slli_epi16(bytes, shift) : _mm256_srli_epi16(bytes, -shift);
    return _mm256_and_si256(bytes, _mm256_set1_epi8((char)mask));
}

ALWAYS_INLINE ints ints_or(ints a, ints b) {
    return _mm256_or_si256(a, b);
}

ALWAYS_INLINE ints ints_load_table(const uint8_t table[16]) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
}

ALWAYS_INLINE ints ints_look_up(ints table, ints codes) {
    return _mm256_shuffle_epi8(table, codes);
}

/* Adds to each lane the products of its four weights and four inputs. Only `vec_from_dots` can read the sums.
 * Given the addition as an intrinsic, GCC adds the products up in a tree, copies the sums, and spills. */
ALWAYS_INLINE ints ints_dot(ints sums, ints weights, ints inputs) {
    __asm__ volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(weights, inputs)));
    return sums;
}

ALWAYS_INLINE vec vec_from_ints(ints words) {
    return _mm256_cvtepi32_ps(words);
}

ALWAYS_INLINE vec vec_from_dots(ints sums) {
    __asm__ volatile("" : "+x"(sums));
    return vec_from_ints(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
}

/* A lane of sums as if every weight were `weight`, from a run's inputs added up by their place in a vector.
 * The int16 halves wrap around, and come back into range as the run's products are added. */
ALWAYS_INLINE int32_t dots_of_constant(vec inputs, int weight) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(inputs), _mm256_extractf128_ps(inputs, 1));
    __m128i pairs = _mm_cvtps_epi32(_mm_add_ps(four, _mm_movehdup_ps(four)));
    return _mm_cvtsi128_si32(
        _mm_mullo_epi16(_mm_shufflelo_epi16(_mm_shuffle_epi32(pairs, 8), 8), _mm_set1_epi16((short)weight)));
}

ALWAYS_INLINE ints ints_load_widened(const void *bytes) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes));
}

/* The same for two int16 of each, with sums in int32. */
ALWAYS_INLINE ints ints_dot_pairs(ints sums, ints weights, ints inputs) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(weights, inputs)));
    return sums;
}

ALWAYS_INLINE ints ints_from_bits(vec vector) {
    return _mm256_castps_si256(vector);
}

/* A pair from the low 16 bits of each lane of the two. */
ALWAYS_INLINE ints ints_join_halves(ints first, ints second) {
    return _mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xAA);
}

/* The low or high byte of each 16 bits, as vec_load_e4m3 gives it. */
ALWAYS_INLINE void vec_from_e4m3_pairs(ints pairs, bool second, vec *low, vec *high) {
    pairs = second ? _mm256_srai_epi16(pairs, 1) : _mm256_maddubs_epi16(_mm256_set1_epi16(128), pairs);
    pairs = _mm256_and_si256(pairs, _mm256_set1_epi16(~0x407F));
    *low = _mm256_cvtph_ps(_mm256_castsi256_si128(pairs));
    *high = _mm256_cvtph_ps(_mm256_extracti128_si256(pairs, 1));
}

ALWAYS_INLINE vec vec_load_int8(const void *bytes) {
    return vec_from_ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes)));
}

ALWAYS_INLINE vec vec_load_uint8(const void *bytes) {
    return vec_from_ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes)));
}

/* These take whole numbers that fit. */
ALWAYS_INLINE __m128i narrow_to_int16(vec vector) {
    __m256i words = _mm256_cvtps_epi32(vector);
    return _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

ALWAYS_INLINE void vec_store_int16(void *out, vec vector) {
    _mm_storeu_si128(out, narrow_to_int16(vector));
}

ALWAYS_INLINE void vec_store_int8(void *out, vec vector) {
    __m128i halves = narrow_to_int16(vector);
    _mm_storel_epi64(out, _mm_packs_epi16(halves, halves));
}
