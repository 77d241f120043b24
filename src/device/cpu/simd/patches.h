/* Attention among patches, over the words of float_words.h or pair_words.h, one of which is included first.
 */
#pragma once

#include "device/cpu/simd/word_tile.h"

ALWAYS_INLINE void score_keys(int rows, const uint32_t *keys, int size, const uint32_t *queries,
                              const float *factors, float *scores) {
    struct word_pair sums[TILE_ROWS];
    struct row_cursor cursor;
    word_tile_clear(rows, sums);
    cursor_start(rows, &cursor, keys, size * sizeof *keys);
    word_tile_add(rows, sums, &cursor, 1, queries, size, NULL, 0);
    UNROLLED for (int row = 0; row < rows; row++, scores += WORD_COLUMNS) {
        vec_store(scores, vec_mul(vec_from_sums(sums[row].low), vec_load(factors)));
        vec_store(scores + LANES, vec_mul(vec_from_sums(sums[row].high), vec_load(factors + LANES)));
    }
}

static void score_patches(const uint32_t *keys, int count, int size, float key_scale,
                          const struct query_panel *panel, float *scores) {
    float factors[WORD_COLUMNS];
    for (int i = 0; i < WORD_COLUMNS; i += LANES)
        vec_store(factors + i, vec_mul(vec_load(panel->scales + i), vec_set(key_scale)));
    for (int first = 0; first < count; first += TILE_ROWS)
        WITH_CONSTANT_ROWS(MIN(count - first, TILE_ROWS), score_keys, keys + first * size, size,
                           panel->queries, factors, scores + first * WORD_COLUMNS)
}

static void add_terms(float *scores, int first, int count, int side, const float *terms) {
    for (int y = first / side, x = first % side; count > 0; y++, x = 0) {
        const vec low = vec_load(terms + y * WORD_COLUMNS), high = vec_load(terms + y * WORD_COLUMNS + LANES);
        for (; x < side && count > 0; x++, count--, scores += WORD_COLUMNS) {
            const float *across = terms + (side + x) * WORD_COLUMNS;
            vec_store(scores, vec_add(vec_load(scores), vec_add(low, vec_load(across))));
            vec_store(scores + LANES,
                      vec_add(vec_load(scores + LANES), vec_add(high, vec_load(across + LANES))));
        }
    }
}

/* What a block does to each query's totals: totals * kept + sums * added. */
struct rescaling {
    float kept[WORD_COLUMNS], added[WORD_COLUMNS];
};

/* Replaces one vector of each key's scores by words of weights. `count` is whole words. */
ALWAYS_INLINE void weigh_lanes(float *scores, int count, int lane, float value_scale,
                               struct query_panel *panel, struct rescaling *rescaling) {
    vec even = vec_load(scores + lane), odd = vec_load(scores + (count - 1) * WORD_COLUMNS + lane);
    for (int key = 1; key < count; key += 2) {
        even = vec_max(vec_load(scores + (key - 1) * WORD_COLUMNS + lane), even);
        odd = vec_max(vec_load(scores + key * WORD_COLUMNS + lane), odd);
    }
    const vec largest = vec_max(even, odd);
    words sums = words_zero();
#pragma GCC unroll 2
    for (int word = 0; word < count / WORD_VALUES; word++) {
        vec x[WORD_VALUES];
        UNROLLED for (int i = 0; i < WORD_VALUES; i++) x[i] =
            vec_sub(vec_load(scores + (word * WORD_VALUES + i) * WORD_COLUMNS + lane), largest);
        sums = store_weights((uint32_t *)scores + word * WORD_COLUMNS + lane, x, sums);
    }
    const vec earlier = vec_load(panel->maxima + lane), overall = vec_max(earlier, largest);
    const vec kept = vec_exp(vec_sub(earlier, overall)), added = vec_exp(vec_sub(largest, overall));
    vec_store(panel->maxima + lane, overall);
    vec_store(panel->sums + lane,
              vec_fma(vec_from_sums(sums), added, vec_mul(vec_load(panel->sums + lane), kept)));
    vec_store(rescaling->kept + lane, kept);
    vec_store(rescaling->added + lane, vec_mul(added, vec_set(value_scale)));
}

ALWAYS_INLINE void add_to_total(float *total, words sums, const struct rescaling *rescaling, int lane) {
    const vec kept = vec_mul(vec_load(total + lane), vec_load(rescaling->kept + lane));
    vec_store(total + lane, vec_fma(vec_from_sums(sums), vec_load(rescaling->added + lane), kept));
}

/* The tile's rows are values of the head, from `first`. */
ALWAYS_INLINE void gather_values(int rows, const struct value_block *values, int first,
                                 const uint32_t *weights, const struct rescaling *rescaling, float *totals) {
    struct word_pair sums[TILE_ROWS];
    struct row_cursor cursor;
    word_tile_clear(rows, sums);
    cursor_start(rows, &cursor, values->words + first, sizeof *weights);
    word_tile_add(rows, sums, &cursor, values->size, weights, DIV_UP(values->count, WORD_VALUES), NULL, 0);
    UNROLLED for (int row = 0; row < rows; row++) {
        add_to_total(totals + (first + row) * WORD_COLUMNS, sums[row].low, rescaling, 0);
        add_to_total(totals + (first + row) * WORD_COLUMNS, sums[row].high, rescaling, LANES);
    }
}

static void absorb(float *scores, const struct value_block *values, struct query_panel *panel) {
    const int count = ROUND_UP(values->count, WORD_VALUES);
    struct rescaling rescaling;
    for (int i = values->count * WORD_COLUMNS; i < count * WORD_COLUMNS; i++) scores[i] = -INFINITY;
    weigh_lanes(scores, count, 0, values->scale, panel, &rescaling);
    weigh_lanes(scores, count, LANES, values->scale, panel, &rescaling);
    for (int first = 0; first < values->size; first += TILE_ROWS)
        WITH_CONSTANT_ROWS(MIN(values->size - first, TILE_ROWS), gather_values, values, first,
                           (const uint32_t *)scores, &rescaling, panel->totals)
}

static const struct patch_kernel patch_kernel = {WORD_COLUMNS,  WORD_VALUES, encode_rows, encode_values,
                                                 score_patches, add_terms,   absorb};
