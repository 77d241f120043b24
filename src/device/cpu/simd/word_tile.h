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

/* Adds `count` lines, and moves the cursor on by `step` words for each. With `ahead`, it prefetches as a
 * struct tile asks. The loop is unrolled here, since GCC's own unrolling makes it spill the sums. */
ALWAYS_INLINE void word_tile_run(int rows, struct word_pair sums[], struct row_cursor *cursor, int step,
                                 const uint32_t *panel, int count, uintptr_t *ahead, size_t ahead_step) {
    enum { UNROLL = 4, LINES = sizeof *panel * UNROLL * WORD_COLUMNS / CACHE_LINE };
    for (; count >= UNROLL; count -= UNROLL, panel += UNROLL * WORD_COLUMNS) {
        UNROLLED for (int line = 0; line < LINES; line++) {
            if (!ahead) break;
            prefetch(*ahead);
            *ahead += ahead_step;
        }
        UNROLLED for (int i = 0; i < UNROLL; i++)
            word_tile_add(rows, sums, cursor, i * step, panel + i * WORD_COLUMNS);
        cursor_advance(rows, cursor, sizeof *panel * UNROLL * step);
    }
#pragma GCC unroll 1
    for (; count > 0; count--, panel += WORD_COLUMNS) {
        word_tile_add(rows, sums, cursor, 0, panel);
        cursor_advance(rows, cursor, sizeof *panel * step);
    }
}
