/* Activations. The gated ones work on a tile's sums while they are still in the first-level cache. */
#pragma once

#include "device/cpu/simd/elementwise.h"

/* value * sigmoid(x) */
ALWAYS_INLINE vec vec_times_sigmoid(vec value, vec x) {
    return vec_div(value, vec_add(vec_set(1), vec_exp(vec_sub(vec_set(0), x))));
}

/* bound * tanh(x / bound) */
ALWAYS_INLINE vec vec_soft_clip(vec x, float bound) {
    vec growth = vec_exp_minus_one(vec_mul(x, vec_set(2 / bound)));
    return vec_mul(vec_set(bound), vec_div(growth, vec_add(growth, vec_set(2))));
}

/* (1 + tanh(x)) / 2 is sigmoid(2x). */
ALWAYS_INLINE vec vec_tanh_gelu(vec x) {
    vec slope = vec_fma(vec_mul(x, x), vec_set(2 * GELU_SLOPE * GELU_CUBIC), vec_set(2 * GELU_SLOPE));
    return vec_times_sigmoid(x, vec_mul(x, slope));
}

/* max(x, 0) - |x| * erfc(|x| / sqrt 2) / 2, by Abramowitz and Stegun's 7.1.26, whose erfc is within 1.5e-7.
 */
ALWAYS_INLINE vec vec_erf_gelu(vec x) {
    static const float factors[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const vec size = vec_max(vec_sub(vec_set(0), x), x);
    const vec t = vec_div(vec_set(1), vec_fma(size, vec_set(0.3275911f * (float)M_SQRT1_2), vec_set(1)));
    vec series = vec_set(-0.5f * 1.061405429f);
    UNROLLED for (size_t i = 0; i < COUNT_OF(factors); i++) series =
        vec_fma(series, t, vec_set(-0.5f * factors[i]));
    const vec tail = vec_mul(vec_mul(series, t), vec_exp(vec_mul(vec_mul(x, x), vec_set(-0.5f))));
    return vec_fma(size, tail, vec_max(vec_set(0), x));
}

static void gelu(enum gelu_kind kind, float *values, int count) {
    for (; count > 0; values += LANES, count -= LANES) {
        const vec x = vec_load_some(values, count);
        vec_store_some(values,
                       kind == GELU_ERF    ? vec_erf_gelu(x)
                       : kind == GELU_TANH ? vec_tanh_gelu(x)
                                           : vec_times_sigmoid(x, vec_mul(x, vec_set(QUICK_GELU_SLOPE))),
                       count);
    }
}

ALWAYS_INLINE vec activate(enum activation_kind kind, const struct activation *activation, vec g, vec u) {
    const float limit = activation->limit > 0 ? activation->limit : INFINITY;
    const vec most = vec_set(limit), capped = vec_min(most, g),
              clipped = vec_max(vec_set(-limit), vec_min(most, u));
    switch (kind) {
    case ACTIVATION_GEGLU: return vec_mul(vec_tanh_gelu(g), u);
    case ACTIVATION_SWIGLU_OAI:
        return vec_mul(vec_times_sigmoid(capped, vec_mul(capped, vec_set(activation->alpha))),
                       vec_add(clipped, vec_set(1)));
    case ACTIVATION_CLAMP_AFTER: return vec_mul(vec_min(most, vec_times_sigmoid(g, g)), clipped);
    case ACTIVATION_CLAMP_BEFORE: return vec_mul(vec_times_sigmoid(capped, capped), clipped);
    case ACTIVATION_SITU:
        return vec_mul(vec_times_sigmoid(vec_soft_clip(g, activation->alpha), g),
                       activation->limit > 0 ? vec_soft_clip(u, limit) : u);
    default: return vec_mul(vec_times_sigmoid(g, g), u);
    }
}

ALWAYS_INLINE void gate(enum activation_kind kind, const struct gate_block *given) {
    const struct gate_block block = *given; /* which the stores cannot then change */
    for (int row = 0; row < block.rows; row++) {
        for (int i = 0, at = row * BAND; i < block.count; i += LANES, at += LANES)
            vec_store_some(
                block.out + row * block.out_stride + i,
                activate(kind, &block.activation, vec_load(block.gates + at), vec_load(block.ups + at)),
                block.count - i);
    }
}
