/* A tile of sums over the words of float_words.h or pair_words.h, one of which is included first. */
#pragma once

#include "device/cpu/simd/tile.h"

enum { WORD_COLUMNS = 2 * LANES };

struct word_pair {
    words low, high;
};

ALWAYS_INLINE void word_tile_clear(int rows, struct word_pair sums[]) {
    UNROLLED for (int row = 0; row < rows; row++) sums[row] = (struct word_pair){words_zero(), words_zero()};
}

/* Adds word `index` of each row times a panel's line. */
ALWAYS_INLINE void word_tile_add(int rows, struct word_pair sums[], const struct row_cursor *cursor,
                                 int index, const uint32_t *line) {
    const words low = words_load(line), high = words_load(line + LANES);
    UNROLLED for (int row = 0; row < rows; row++) {
        const words word = words_broadcast((const uint32_t *)cursor_row(cursor, row) + index);
        sums[row].low = words_dot(sums[row].low, low, word);
        sums[row].high = words_dot(sums[row].high, high, word);
    }
}

/* Adds `count` lines, and moves the cursor on by `step` bytes for each. */
ALWAYS_INLINE void word_tile_run(int rows, struct word_pair sums[], struct row_cursor *cursor, size_t step,
                                 const uint32_t *panel, int count) {
#pragma GCC unroll 2
    for (const uint32_t *end = panel + count * WORD_COLUMNS; panel < end; panel += WORD_COLUMNS) {
        word_tile_add(rows, sums, cursor, 0, panel);
        cursor_advance(rows, cursor, step);
    }
}
