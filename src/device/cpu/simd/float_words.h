/* Words for simd/patches.h that are floats. */
#pragma once

#include <math.h>

#include "device/cpu/simd/exp.h"

typedef vec words;

enum { WORD_VALUES = 1 };

ALWAYS_INLINE words words_zero(void) {
    return vec_set(0);
}

ALWAYS_INLINE words words_load(const uint32_t *at) {
    return vec_load((const float *)at);
}

ALWAYS_INLINE words words_broadcast(const uint32_t *at) {
    return vec_set(f32_from_bits(*at));
}

ALWAYS_INLINE words words_dot(words sums, words a, words b) {
    return vec_fma(a, b, sums);
}

ALWAYS_INLINE vec vec_from_sums(words sums) {
    return sums;
}

/* Stores the weights of one word's keys, whose logits less the largest are `x`, and adds them to `sums`. */
ALWAYS_INLINE words store_weights(uint32_t *out, const vec x[WORD_VALUES], words sums) {
    const vec weights = vec_exp(x[0]);
    vec_store((float *)out, weights);
    return vec_add(sums, weights);
}

static float encode_rows(const struct patch_rows *rows, uint32_t *out) {
    for (int row = 0; row < rows->count; row++)
        memcpy(out + row * rows->size, rows->first + row * rows->stride, rows->size * sizeof *out);
    return 1;
}

static float encode_values(const struct patch_rows *rows, uint32_t *out) {
    return encode_rows(rows, out);
}
