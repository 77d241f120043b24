/* The exponential of a vector. */
#pragma once

#include "device/cpu/simd/tile.h"

/* exp(x) is power * (1 + excess). The power of two is exactly 0 below about -87.7, and finite for any x. */
ALWAYS_INLINE vec vec_exp_excess(vec x, vec *power) {
    x = vec_max(vec_min(x, vec_set(88)), vec_set(-88));
    /* Adding this rounds x / ln 2 to an integer n, and leaves n + 127 in the sum's lowest bits. */
    const vec magic = vec_set(0x1.8p23f + 127);
    vec shifted = vec_fma(x, vec_set(1.44269504f), magic), n = vec_sub(shifted, magic);
    /* ln 2 in two parts, the first short enough for its product to be exact. */
    vec rest = vec_fma(n, vec_set(2.12194440e-4f), vec_fma(n, vec_set(-0.693359375f), x));

    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
    vec series = vec_set(1.0f / 720);
    UNROLLED for (size_t i = 0; i < COUNT_OF(taylor); i++) series = vec_fma(series, rest, vec_set(taylor[i]));
    *power = vec_low_bits_as_exponent(shifted);
    return vec_mul(series, rest);
}

/* Both are within a few units in the last place. */
ALWAYS_INLINE vec vec_exp(vec x) {
    vec power, excess = vec_exp_excess(x, &power);
    return vec_fma(power, excess, power);
}

ALWAYS_INLINE vec vec_exp_minus_one(vec x) {
    vec power, excess = vec_exp_excess(x, &power);
    return vec_fma(power, excess, vec_sub(power, vec_set(1)));
}
