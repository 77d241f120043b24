/* Words that are pairs of int16, over a level's ints.h, for twice the products of floats in a cycle.
 *
 * A run of values is scaled so that its length, as a vector, is 32,767. No dot product of two such runs can
 * pass an int32, and a run of 128 keeps about 13 bits of its typical value, where bfloat16 keeps 8. */
#pragma once

#include <math.h>

#include "device/cpu/simd/exp.h"

typedef ints words;

enum { WORD_VALUES = 2 };

ALWAYS_INLINE words words_zero(void) {
    return ints_from_bits(vec_set(0));
}

ALWAYS_INLINE words words_load(const uint32_t *at) {
    return ints_load(at);
}

ALWAYS_INLINE words words_broadcast(const uint32_t *at) {
    return ints_broadcast(at);
}

ALWAYS_INLINE words words_dot(words sums, words a, words b) {
    return ints_dot_pairs(sums, a, b);
}

ALWAYS_INLINE vec vec_from_sums(words sums) {
    return vec_from_ints(sums);
}

/* Rounds a * b, and leaves it in the low half of each lane's bits. */
ALWAYS_INLINE ints round_product(vec a, vec b) {
    return ints_from_bits(vec_fma(a, b, vec_set(0x1.8p23f)));
}

ALWAYS_INLINE float sum_of_squares(const float *values, int count) {
    vec squares = vec_set(0);
    for (int i = 0; i < count; i += LANES) {
        const vec value = vec_load_some(values + i, count - i);
        squares = vec_fma(value, value, squares);
    }
    return vec_sum(squares);
}

/* The floor covers values whose squares vanish. */
ALWAYS_INLINE float scale_of_run(float squares) {
    return (sqrtf(squares) + 1e-17f) / INT16_MAX;
}

/* Writes whole words. */
ALWAYS_INLINE void encode_pairs(const float *values, int count, float scale, uint32_t *out) {
    const vec factor = vec_set(1 / scale);
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        vec_store_int16(out + i / 2, vec_mul(vec_load(values + i), factor));
    if (i == count) return;
    uint32_t last[LANES / 2];
    vec_store_int16(last, vec_mul(vec_load_some(values + i, count - i), factor));
    memcpy(out + i / 2, last, DIV_UP(count - i, 2) * sizeof *last);
}

/* ---- Attention ---- */

/* TOP_WEIGHT * exp(x) for x <= 0, to within a unit. */
ALWAYS_INLINE ints round_weight(vec x) {
    const vec magic = vec_set(0x1.8p23f + 127), log2_e = vec_set(1.44269504f);
    x = vec_max(x, vec_set(-16));
    const vec shifted = vec_fma(x, log2_e, magic), rest = vec_fma(x, log2_e, vec_sub(magic, shifted));
    /* The cubic nearest to 2^rest that is exact at 0. */
    vec series = vec_fma(vec_set(0.05500893f * TOP_WEIGHT), rest, vec_set(0.24221096f * TOP_WEIGHT));
    series = vec_fma(vec_fma(series, rest, vec_set(0.69328293f * TOP_WEIGHT)), rest, vec_set(TOP_WEIGHT));
    return round_product(series, vec_low_bits_as_exponent(shifted));
}

/* As in float_words.h. The sums are of the rounded weights, so they still make a mean. */
ALWAYS_INLINE words store_weights(uint32_t *out, const vec x[WORD_VALUES], words sums) {
    static const uint32_t ones = 0x10001;
    const ints weights = ints_join_halves(round_weight(x[0]), round_weight(x[1]));
    ints_store(out, weights);
    return ints_dot_pairs(sums, weights, ints_broadcast(&ones));
}

static float encode_rows(const struct patch_rows *rows, uint32_t *out) {
    float squares = 0;
    for (int row = 0; row < rows->count; row++)
        squares = fmaxf(squares, sum_of_squares(rows->first + row * rows->stride, rows->size));
    const float scale = scale_of_run(squares);
    for (int row = 0; row < rows->count; row++)
        encode_pairs(rows->first + row * rows->stride, rows->size, scale, out + row * DIV_UP(rows->size, 2));
    return scale;
}

static float encode_values(const struct patch_rows *rows, uint32_t *out) {
    vec high = vec_set(0), low = high;
    for (int row = 0; row < rows->count; row++) {
        for (int i = 0; i < rows->size; i += LANES) {
            const vec value = vec_load_some(rows->first + row * rows->stride + i, rows->size - i);
            high = vec_max(value, high);
            low = vec_min(value, low);
        }
    }
    const float scale = (vec_largest(vec_max(high, vec_sub(vec_set(0), low))) + 1e-30f) / TOP_VALUE;
    const vec factor = vec_set(1 / scale);
    /* A row's last store runs over into the next, or into the block's spare room. */
    for (int row = 0; row < rows->count; row += 2, out += rows->size) {
        const float *even = rows->first + row * rows->stride;
        const float *odd = row + 1 < rows->count ? even + rows->stride : even;
        for (int i = 0, left = rows->size; left > 0; i += LANES, left -= LANES)
            ints_store(out + i, ints_join_halves(round_product(vec_load_some(even + i, left), factor),
                                                 round_product(vec_load_some(odd + i, left), factor)));
    }
    return scale;
}
