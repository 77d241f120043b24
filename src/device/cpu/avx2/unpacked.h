/* A few rows times weights that are not packed. The weights are transposed in registers, and each sum then
 * runs in the order of simd/matmul.h, so it has the same bits. The wider levels keep this kernel: it waits
 * for memory anyway. */
#pragma once

#include "device/cpu/simd/tile.h"

enum { UNPACKED_TILE_ROWS = 4, PIECE_BYTES = 16, PIECE_WORDS = 4 };

_Static_assert(UNPACKED_COLUMNS == 2 * LANES, "a tile is two vectors wide");

/* Word i of a piece of each of LANES rows. */
ALWAYS_INLINE void load_words(const char *const rows[LANES], size_t at, __m256i words[PIECE_WORDS]) {
    __m256i pieces[PIECE_WORDS];
    UNROLLED for (int i = 0; i < PIECE_WORDS; i++) pieces[i] =
        _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(rows[i] + at))),
                                _mm_loadu_si128((const __m128i *)(rows[PIECE_WORDS + i] + at)), 1);
    const __m256i a = _mm256_unpacklo_epi32(pieces[0], pieces[1]),
                  b = _mm256_unpacklo_epi32(pieces[2], pieces[3]);
    const __m256i c = _mm256_unpackhi_epi32(pieces[0], pieces[1]),
                  d = _mm256_unpackhi_epi32(pieces[2], pieces[3]);
    words[0] = _mm256_unpacklo_epi64(a, b);
    words[1] = _mm256_unpackhi_epi64(a, b);
    words[2] = _mm256_unpacklo_epi64(c, d);
    words[3] = _mm256_unpackhi_epi64(c, d);
}

/* The first or the second weight of each word. */
ALWAYS_INLINE vec widen_words(enum dtype dtype, __m256i words, int index) {
    if (dtype == DTYPE_F32) return _mm256_castsi256_ps(words);
    if (dtype == DTYPE_BF16)
        return _mm256_castsi256_ps(index ? _mm256_and_si256(words, _mm256_set1_epi32(~0xFFFF))
                                         : _mm256_slli_epi32(words, 16));
    const __m256i order =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i parted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(words, order), 0xD8);
    return _mm256_cvtph_ps(index ? _mm256_extracti128_si256(parted, 1) : _mm256_castsi256_si128(parted));
}

ALWAYS_INLINE void add_depth(int rows, const struct tile *tile, size_t k, vec weights, vec sums[]) {
    UNROLLED for (int row = 0; row < rows; row++) sums[row] =
        vec_fma(vec_set(((const float *)((const char *)tile->input + row * tile->input_stride))[k]), weights,
                sums[row]);
}

ALWAYS_INLINE void add_piece(int rows, enum dtype dtype, const struct tile *tile,
                             const char *const lanes[LANES], size_t at, vec sums[]) {
    const int per_word = (int)(sizeof(uint32_t) / dtype_size(dtype));
    __m256i words[PIECE_WORDS];
    load_words(lanes, at, words);
    UNROLLED for (int k = 0; k < PIECE_WORDS * per_word; k++) add_depth(
        rows, tile, at / dtype_size(dtype) + k, widen_words(dtype, words[k / per_word], k % per_word), sums);
}

ALWAYS_INLINE void multiply_unpacked_rows(int rows, enum dtype dtype, const struct tile *given,
                                          const char *const lanes[UNPACKED_COLUMNS]) {
    const struct tile tile = *given;
    const size_t size = dtype_size(dtype), whole = tile.depth * size / PIECE_BYTES * PIECE_BYTES;
    vec low[UNPACKED_TILE_ROWS], high[UNPACKED_TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) {
        low[row] = tile.bias ? vec_load(tile.bias) : vec_set(0);
        high[row] = tile.bias ? vec_load(tile.bias + LANES) : vec_set(0);
    }
    /* The rows often share a cache set, which has room for half of them. So one half lags by a line. */
    uintptr_t ahead = tile.ahead;
    for (size_t at = 0; at < whole + CACHE_LINE; at += PIECE_BYTES) {
        if (at >= CACHE_LINE) add_piece(rows, dtype, &tile, lanes + LANES, at - CACHE_LINE, high);
        if (at >= whole) continue;
        add_piece(rows, dtype, &tile, lanes, at, low);
        UNROLLED for (int i = 0; i < UNPACKED_COLUMNS * PIECE_BYTES / CACHE_LINE; i++) {
            prefetch(ahead);
            ahead += tile.ahead_step;
        }
    }
    for (size_t k = whole / size; k < (size_t)tile.depth; k++) {
        float weights[UNPACKED_COLUMNS];
        for (int i = 0; i < UNPACKED_COLUMNS; i++) weights[i] = dtype_get(dtype, lanes[i], k);
        add_depth(rows, &tile, k, vec_load(weights), low);
        add_depth(rows, &tile, k, vec_load(weights + LANES), high);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        vec_store(tile.out + row * tile.out_stride, low[row]);
        vec_store(tile.out + row * tile.out_stride + LANES, high[row]);
    }
}

#define UNPACKED_KERNEL(name, dtype)                                                                         \
    static void name(const struct tile *tile, int rows) {                                                    \
        WITH_CONSTANT_ROWS_UP_TO(UNPACKED_TILE_ROWS, rows, multiply_unpacked_rows, dtype, tile, tile->panel) \
    }

UNPACKED_KERNEL(multiply_unpacked_f32, DTYPE_F32)
UNPACKED_KERNEL(multiply_unpacked_f16, DTYPE_F16)
UNPACKED_KERNEL(multiply_unpacked_bf16, DTYPE_BF16)

static void add_unpacked_kernels(struct cpu_kernels *kernels) {
    kernels->unpacked = (struct unpacked_kernel){
        UNPACKED_TILE_ROWS, {multiply_unpacked_f32, multiply_unpacked_f16, multiply_unpacked_bf16}};
}
