/* An encoder's kernels on pairs of int16, for the level whose ints.h was included before this. */
#pragma once

#include "device/cpu/simd/pair_words.h"

#include "device/cpu/simd/patches.h"

static void prepare_pairs(const float *row, int depth, void *out) {
    uint32_t *run = out;
    for (int first = 0; first < depth; first += PAIR_RUN, run += 1 + PAIR_RUN / 2) {
        const int count = MIN(depth - first, PAIR_RUN);
        const float scale = scale_of_run(sum_of_squares(row + first, count));
        run[0] = f32_to_bits(scale);
        encode_pairs(row + first, count, scale, run + 1);
    }
}

ALWAYS_INLINE void add_pair_run(float *total, words sums, const uint32_t *weight_scales, vec input_scale) {
    const vec scale = vec_mul(vec_load((const float *)weight_scales), input_scale);
    vec_store(total, vec_fma(vec_from_sums(sums), scale, vec_load(total)));
}

ALWAYS_INLINE void multiply_pair_rows(int rows, const struct tile *tile) {
    const uint32_t *panel = tile->panel;
    uintptr_t ahead = tile->ahead;
    float totals[TILE_ROWS][WORD_COLUMNS];
    struct row_cursor input;
    cursor_start(rows, &input, tile->input, tile->input_stride);
    UNROLLED for (int row = 0; row < rows; row++) for (int i = 0; i < WORD_COLUMNS; i += LANES)
        vec_store(totals[row] + i, tile->bias ? vec_load(tile->bias + i) : vec_set(0));

    for (int first = 0; first < tile->depth; first += PAIR_RUN) {
        const int count = DIV_UP(MIN(tile->depth - first, PAIR_RUN), 2);
        const uint32_t *scales = panel;
        struct word_pair sums[TILE_ROWS];
        word_tile_clear(rows, sums);
        cursor_advance(rows, &input, sizeof *panel);
        word_tile_add(rows, sums, &input, 1, panel + WORD_COLUMNS, count, &ahead, tile->ahead_step);
        panel += (1 + count) * WORD_COLUMNS;
        UNROLLED for (int row = 0; row < rows; row++) {
            const vec input_scale =
                vec_set(f32_from_bits(((const uint32_t *)cursor_row(&input, row))[-1 - count]));
            add_pair_run(totals[row], sums[row].low, scales, input_scale);
            add_pair_run(totals[row] + LANES, sums[row].high, scales + LANES, input_scale);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) for (int i = 0; i < WORD_COLUMNS; i += LANES)
        vec_store(tile->out + row * tile->out_stride + i, vec_load(totals[row] + i));
}

static void multiply_pair_runs(const struct tile *tile, int rows) {
    WITH_CONSTANT_ROWS(rows, multiply_pair_rows, tile)
}

static void add_pair_kernels(struct cpu_kernels *kernels) {
    kernels->pair_matmul = (struct matmul_kernel){
        .layout = {.dtype = DTYPE_F32, .columns = WORD_COLUMNS, .depth_group = 1, .pair_runs = true},
        .tile_rows = TILE_ROWS,
        .multiply = multiply_pair_runs,
        .prepare = prepare_pairs,
    };
    kernels->pair_patches = patch_kernel;
}
