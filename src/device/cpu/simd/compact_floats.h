/* Rows of floats times a compact panel, whose plain form has `paired_halves`. */
#pragma once

#include "device/cpu/simd/compact_panel.h"

ALWAYS_INLINE void add_two_depths(int rows, struct vec_pair sums[], struct row_cursor *input,
                                  struct reader *reader, bool expands, int k) {
    static const alignas(CACHE_LINE) uint64_t high_halves[] = {EIGHT_TIMES(0xFFFF0000FFFF0000)};
    const bytevec highs = read_highs(reader, k > 0);
    UNROLLED for (int depth = k; depth < k + 2; depth++) {
        const bytevec plain = read_vector(reader, expands, highs, depth);
        const vec low = (vec)((word_lanes)plain << 16), high = (vec)bytes_mask(plain, high_halves);
        UNROLLED for (int row = 0; row < rows; row++) {
            const vec factor = vec_set(((const float *)cursor_row(input, row))[depth]);
            vec_add_product(&sums[row].low, factor, low);
            vec_add_product(&sums[row].high, factor, high);
        }
    }
    if (k + 2 == GROUP_DEPTHS) cursor_advance(rows, input, GROUP_DEPTHS * sizeof(float));
}
