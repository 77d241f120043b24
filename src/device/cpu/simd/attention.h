/* Attention's two products. Where only one vector of positions or of values is left, the tile's second vector
 * repeats the first and is not stored. */
#pragma once

#include "device/cpu/simd/tile.h"

ALWAYS_INLINE void restore_scale(int rows, enum dtype dtype, struct vec_pair sums[]) {
    if (dtype != DTYPE_E4M3) return;
    const vec factor = vec_set(E4M3_SHRINK);
    UNROLLED for (int row = 0; row < rows; row++) sums[row] =
        (struct vec_pair){vec_mul(sums[row].low, factor), vec_mul(sums[row].high, factor)};
}

/* Scores 2 * LANES positions from `first`. */
ALWAYS_INLINE void score_rows(int rows, enum dtype dtype, const float *queries, const struct block_part *keys,
                              int first, float *scores) {
    const size_t step_bytes = STRIP * dtype_size(dtype);
    const bool two_strips = LANES % STRIP == 0, both = !two_strips || first + STRIP < keys->end;
    const int strip = first / STRIP, second = two_strips && both ? strip + 1 : strip;
    const char *low = keys->strips[strip], *high = keys->strips[second];
    struct vec_pair sums[TILE_ROWS];
    struct row_cursor input;
    tile_start(rows, sums, NULL);
    cursor_start(rows, &input, queries, keys->size * sizeof *queries);

    const uintptr_t ahead[2] = {keys->ahead[strip], keys->ahead[second]};
#pragma GCC unroll 2
    for (size_t at = 0, end = keys->size * step_bytes; at < end; at += step_bytes) {
        prefetch(ahead[0] + at);
        if (two_strips) prefetch(ahead[1] + at);
        struct vec_pair key = {vec_load_as(dtype, low + at, 0), vec_load_as(dtype, high + at, LANES % STRIP)};
        tile_add(rows, sums, &input, 0, key);
        cursor_advance(rows, &input, sizeof *queries);
    }
    restore_scale(rows, dtype, sums);
    tile_store(rows, sums, scores + first, BLOCK, both);
}

ALWAYS_INLINE void score(enum dtype dtype, const float *queries, int count, const struct block_part *keys,
                         float *scores) {
    for (int tile = 0, tiles = DIV_UP(count, TILE_ROWS); tile < tiles; tile++) {
        int rows = even_share(count, tiles, tile);
        for (int first = keys->begin / STRIP * STRIP; first < keys->end; first += 2 * LANES)
            WITH_CONSTANT_ROWS(rows, score_rows, dtype, queries, keys, first, scores)
        queries += rows * keys->size;
        scores += rows * BLOCK;
    }
}

/* Sums 2 * LANES values from `first`, over all the positions. */
ALWAYS_INLINE void weigh_rows(int rows, enum dtype dtype, const float *weights,
                              const struct block_part *values, int first, float *out) {
    const size_t size = dtype_size(dtype), stride = values->size * size;
    const bool both = 2 * LANES == STRIP || first + LANES < values->size;
    struct vec_pair sums[TILE_ROWS];
    tile_start(rows, sums, NULL);

    for (int position = values->begin; position < values->end;) {
        int strip = position / STRIP, end = MIN(values->end, (strip + 1) * STRIP);
        const char *stored = (const char *)values->strips[strip] + position % STRIP * stride + first * size;
        uintptr_t ahead = values->ahead[strip] + (size_t)first * STRIP * size;
#pragma GCC unroll 2
        for (; position < end; position++, stored += stride, ahead += 2 * LANES * size) {
            prefetch(ahead);
            struct vec_pair value = {vec_load_as(dtype, stored, 0),
                                     vec_load_as(dtype, stored, both ? LANES : 0)};
            UNROLLED for (int row = 0; row < rows; row++)
                pair_add(&sums[row], weights[row * BLOCK + position], value);
        }
    }
    restore_scale(rows, dtype, sums);
    tile_store(rows, sums, out + first, values->size, both);
}

ALWAYS_INLINE void weigh(enum dtype dtype, const float *weights, int count, const struct block_part *values,
                         float *out) {
    for (int tile = 0, tiles = DIV_UP(count, TILE_ROWS); tile < tiles; tile++) {
        int rows = even_share(count, tiles, tile);
        for (int first = 0; first < values->size; first += 2 * LANES)
            WITH_CONSTANT_ROWS(rows, weigh_rows, dtype, weights, values, first, out)
        weights += rows * BLOCK;
        out += rows * values->size;
    }
}

ALWAYS_INLINE void narrow(enum dtype dtype, void *out, const float *in, int count) {
    const vec limit = vec_set(kv_limit(dtype)), negative_limit = vec_set(-kv_limit(dtype));
    for (int i = 0; i < count; i += LANES) {
        vec finite = vec_max(vec_min(vec_load_some(in + i, count - i), limit), negative_limit);
        if (dtype == DTYPE_F16 && count - i >= LANES) {
            vec_store_f16((uint16_t *)out + i, finite);
            continue;
        }
        float lanes[LANES];
        vec_store(lanes, finite);
        for (int lane = 0; lane < MIN(LANES, count - i); lane++) dtype_set(dtype, out, i + lane, lanes[lane]);
    }
}
