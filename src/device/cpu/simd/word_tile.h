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

/* Adds each row's words, `step` apart, times `count` lines of a panel. With `ahead`, it prefetches as a
 * struct tile asks. Unrolled, the loop is slower on Zen 3, and GCC may spill the sums. */
ALWAYS_INLINE void word_tile_add(int rows, struct word_pair sums[], struct row_cursor *cursor, int step,
                                 const uint32_t *panel, int count, uintptr_t *ahead, size_t ahead_step) {
#pragma GCC unroll 1
    for (; count > 0; count--, panel += WORD_COLUMNS) {
        UNROLLED for (size_t at = 0; at < WORD_COLUMNS * sizeof *panel; at += CACHE_LINE) {
            if (!ahead) break;
            prefetch(*ahead);
            *ahead += ahead_step;
        }
        const words low = words_load(panel), high = words_load(panel + LANES);
        UNROLLED for (int row = 0; row < rows; row++) {
            const words word = words_broadcast(cursor_row(cursor, row));
            sums[row].low = words_dot(sums[row].low, low, word);
            sums[row].high = words_dot(sums[row].high, high, word);
        }
        cursor_advance(rows, cursor, sizeof *panel * step);
    }
}
