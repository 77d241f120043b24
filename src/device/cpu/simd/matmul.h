/* Rows of floats times a panel of 2 * LANES columns. */
#pragma once

#include "device/cpu/simd/tile.h"

enum { PANEL_COLUMNS = 2 * LANES, DEPTH_UNROLL = 4 };

ALWAYS_INLINE struct vec_pair load_weights(enum dtype dtype, const void *panel, size_t k) {
    struct vec_pair weights;
    if (dtype == DTYPE_BF16) {
        vec_load_bf16_pairs((const uint16_t *)panel + k * PANEL_COLUMNS, &weights.low, &weights.high);
    } else {
        weights.low = vec_load_as(dtype, panel, k * PANEL_COLUMNS);
        weights.high = vec_load_as(dtype, panel, k * PANEL_COLUMNS + LANES);
    }
    return weights;
}

ALWAYS_INLINE void multiply_rows(int rows, enum dtype dtype, const struct tile *tile) {
    const size_t step_bytes = PANEL_COLUMNS * dtype_size(dtype);
    const char *panel = tile->panel;
    uintptr_t ahead = tile->ahead;
    struct vec_pair sums[TILE_ROWS];
    struct row_cursor input;
    tile_start(rows, sums, tile->bias);
    cursor_start(rows, &input, tile->input, tile->input_stride);

    int left = tile->depth;
    for (; left >= DEPTH_UNROLL; left -= DEPTH_UNROLL, panel += DEPTH_UNROLL * step_bytes) {
        UNROLLED for (size_t line = 0; line < DEPTH_UNROLL * step_bytes / CACHE_LINE; line++) {
            prefetch(ahead);
            ahead += tile->ahead_step;
        }
        UNROLLED for (int k = 0; k < DEPTH_UNROLL; k++)
            tile_add(rows, sums, &input, k, load_weights(dtype, panel, k));
        cursor_advance(rows, &input, DEPTH_UNROLL * sizeof(float));
    }
    for (int k = 0; k < left; k++) tile_add(rows, sums, &input, k, load_weights(dtype, panel, k));
    tile_store(rows, sums, tile->out, tile->out_stride, true);
}

ALWAYS_INLINE void multiply(enum dtype dtype, const struct tile *tile,
                            int rows){WITH_CONSTANT_ROWS(rows, multiply_rows, dtype, tile)}

/* Distinct starting values keep the compiler from merging the chains, and the total from dropping them. */
ALWAYS_INLINE void peak_start(vec sums[2 * TILE_ROWS]) {
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        sums[2 * i] = vec_set((float)(2 * i + 1));
        sums[2 * i + 1] = vec_set((float)(2 * i + 2));
    }
}

ALWAYS_INLINE double peak_operations(const vec sums[2 * TILE_ROWS], double per_lane) {
    vec total = vec_set(0);
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) total =
        vec_add(total, vec_add(sums[2 * i], sums[2 * i + 1]));
    return vec_sum(total) > 0 ? per_lane * 2 * TILE_ROWS * LANES : 0;
}

static inline double run_at_peak(int iterations) {
    vec sums[2 * TILE_ROWS], factor = vec_set(1 / (float)iterations);
    peak_start(sums);
    for (int iteration = 0; iteration < iterations; iteration++) {
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            sums[2 * i] = vec_fma(factor, factor, sums[2 * i]);
            sums[2 * i + 1] = vec_fma(factor, factor, sums[2 * i + 1]);
        }
    }
    return peak_operations(sums, 2.0 * iterations);
}
