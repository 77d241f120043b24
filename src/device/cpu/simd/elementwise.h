/* Norms, rotations and softmax. */
#pragma once

#include <math.h>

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

static void add_scaled(float *sum, const float *addend, float factor, int count) {
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(
            sum + i, vec_fma(vec_load_some(addend + i, left), vec_set(factor), vec_load_some(sum + i, left)),
            left);
}

static void scale(float *out, const float *in, float factor, int count) {
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(out + i, vec_mul(vec_load_some(in + i, left), vec_set(factor)), left);
}

static void rms_norm(float *out, const float *in, const float *weight, float epsilon, int count) {
    vec squares = vec_set(0);
    for (int i = 0; i < count; i += LANES) {
        vec value = vec_load_some(in + i, count - i);
        squares = vec_fma(value, value, squares);
    }
    vec factor = vec_set(1 / sqrtf(vec_sum(squares) / (float)count + epsilon));
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        vec normal = vec_mul(vec_load_some(in + i, left), factor);
        vec_store_some(out + i, vec_mul(normal, vec_load_some(weight + i, left)), left);
    }
}

static void rotate_halves(float *head, const float *cosines, const float *sines, int pairs) {
    for (int i = 0, left = pairs; left > 0; i += LANES, left -= LANES) {
        vec cosine = vec_load_some(cosines + i, left), sine = vec_load_some(sines + i, left);
        vec a = vec_load_some(head + i, left), b = vec_load_some(head + pairs + i, left);
        vec_store_some(head + i, vec_sub(vec_mul(a, cosine), vec_mul(b, sine)), left);
        vec_store_some(head + pairs + i, vec_add(vec_mul(b, cosine), vec_mul(a, sine)), left);
    }
}

static struct softmax_sum exponentiate(float *scores, int count) {
    vec largest = vec_load(scores), sum = vec_set(0);
    for (int i = LANES; i < count; i += LANES) largest = vec_max(vec_load(scores + i), largest);
    float max = vec_largest(largest);
    for (int i = 0; i < count; i += LANES) {
        vec weight = vec_exp(vec_sub(vec_load(scores + i), vec_set(max)));
        vec_store(scores + i, weight);
        sum = vec_add(sum, weight);
    }
    return (struct softmax_sum){max, vec_sum(sum)};
}

static void blend(float *total, float total_scale, const float *part, float part_scale, int count) {
    for (int i = 0; i < count; i += LANES) {
        vec kept = vec_mul(vec_load(total + i), vec_set(total_scale));
        vec_store(total + i, vec_fma(vec_load(part + i), vec_set(part_scale), kept));
    }
}

static float read_stream(const void *memory, size_t bytes) {
    enum { LINES = 4, FLOATS = CACHE_LINE / sizeof(float) };
    vec sums[LINES] = {vec_set(0), vec_set(0), vec_set(0), vec_set(0)};
    for (const float *at = memory, *end = at + bytes / sizeof *at; at < end; at += LINES * FLOATS) {
        UNROLLED for (int line = 0; line < LINES; line++) {
            prefetch((uintptr_t)(at + line * FLOATS) + STREAM_AHEAD);
            UNROLLED for (int i = 0; i < FLOATS; i += LANES) sums[line] =
                vec_max(vec_load(at + line * FLOATS + i), sums[line]);
        }
    }
    return vec_sum(vec_add(vec_add(sums[0], sums[1]), vec_add(sums[2], sums[3])));
}
