/* Stands in for the compiler's header, so that the AVX-512 kernels run on a processor with only AVX2. SIMDe
 * has the arithmetic, the bf16 dot product included. What its release in Debian 12 lacks is written out here,
 * from Intel's descriptions. */
#pragma GCC system_header
#ifdef EMULATED_IMMINTRIN_H
#include_next <immintrin.h>
#else
#define EMULATED_IMMINTRIN_H

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __m512 simde__m512
#define __m512i simde__m512i
#define __m512bh simde__m512bh

typedef union {
    simde__m512 floats;
    simde__m512i integers;
    __m256 halves[2];
    __m256i integer_halves[2];
    float lanes[16];
    uint32_t bits[16];
} emulated_vector;

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
static inline __m512 emulated_cvtph_ps(__m256i values) {
    return (emulated_vector){.halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(values)),
                                        _mm256_cvtph_ps(_mm256_extracti128_si256(values, 1))}}
        .floats;
}

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(vector, rounding)                                                                    \
    _mm256_set_m128i(_mm256_cvtps_ph((emulated_vector){vector}.halves[1], rounding),                         \
                     _mm256_cvtps_ph((emulated_vector){vector}.halves[0], rounding))

#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
static inline __m512i emulated_cvtepu16_epi32(__m256i values) {
    return (emulated_vector){.integer_halves = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(values)),
                                                _mm256_cvtepu16_epi32(_mm256_extracti128_si256(values, 1))}}
        .integers;
}

#define EMULATED_BYTE_WIDENING(name, half)                                                                   \
    static inline __m512i name(__m128i bytes) {                                                              \
        return (emulated_vector){.integer_halves = {half(bytes), half(_mm_srli_si128(bytes, 8))}}.integers;  \
    }
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
EMULATED_BYTE_WIDENING(emulated_cvtepi8_epi32, _mm256_cvtepi8_epi32)
EMULATED_BYTE_WIDENING(emulated_cvtepu8_epi32, _mm256_cvtepu8_epi32)

#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps emulated_cvtepi32_ps
static inline __m512 emulated_cvtepi32_ps(__m512i words) {
    emulated_vector all = {.integers = words};
    for (int i = 0; i < 2; i++) all.halves[i] = _mm256_cvtepi32_ps(all.integer_halves[i]);
    return all.floats;
}

#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
static inline __m512i emulated_cvtps_epi32(__m512 vector) {
    emulated_vector all = {vector};
    for (int i = 0; i < 2; i++) all.integer_halves[i] = _mm256_cvtps_epi32(all.halves[i]);
    return all.integers;
}

#undef _mm512_cvtneps_pbh
#define _mm512_cvtneps_pbh emulated_cvtneps_pbh
static inline __m256i emulated_cvtneps_pbh(__m512 vector) {
    uint16_t rounded[16];
    for (int i = 0; i < 16; i++) {
        uint32_t bits = (emulated_vector){vector}.bits[i], exponent = bits >> 23 & 0xFF;
        if (exponent == 0) bits &= 0x80000000;
        rounded[i] = exponent == 0xFF ? bits >> 16 | (bits & 0x7FFFFF ? 0x40 : 0)
                                      : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    return _mm256_loadu_si256((const __m256i *)rounded);
}

#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#define _mm512_reduce_add_ps(vector) emulated_reduce(vector, 1)
#define _mm512_reduce_max_ps(vector) emulated_reduce(vector, 0)
static inline float emulated_reduce(__m512 vector, int add) {
    emulated_vector all = {vector};
    for (int width = 8; width > 0; width /= 2) {
        for (int i = 0; i < width; i++) {
            float a = all.lanes[i], b = all.lanes[i + width];
            all.lanes[i] = add ? a + b : a > b ? a : b;
        }
    }
    return all.lanes[0];
}

#endif
