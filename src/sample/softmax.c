#include "sample/softmax.h"

#include <math.h>

#include "base/dtype.h"
#include "base/macros.h"
#include "updraft/updraft.h"

/* Loops over this many independent lanes compile to vector instructions, with the same bits at any width. */
enum { LANES = 16 };

/* The loader picks a version, before a sanitizer would be ready. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) &&    \
    !defined(__SANITIZE_THREAD__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

WIDEST_VECTORS float logits_max(const float *logits, int size) {
    float lanes[LANES], max = -INFINITY;
    int nans[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = -INFINITY;
    int i = 0;
    for (; i + LANES <= size; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            lanes[lane] = MAX(logits[i + lane], lanes[lane]);
            nans[lane] |= isnan(logits[i + lane]) != 0;
        }
    }
    for (; i < size; i++) {
        max = MAX(logits[i], max);
        nans[0] |= isnan(logits[i]) != 0;
    }
    for (int lane = 0; lane < LANES; lane++) {
        if (nans[lane]) return NAN;
        max = MAX(lanes[lane], max);
    }
    return max;
}

WIDEST_VECTORS int32_t skip_smaller(const float *values, int32_t from, int32_t size, float least) {
    for (; from + 2 * LANES <= size; from += 2 * LANES) {
        int smaller = 0;
#pragma GCC unroll 8
        for (int lane = 0; lane < 2 * LANES; lane++) smaller += values[from + lane] < least;
        if (smaller < 2 * LANES) break;
    }
    while (from < size && values[from] < least) from++;
    return from;
}

/* exp(x) for x <= 0, in a form that vectorizes, unlike expf. It is exactly 1 at 0, and 0 below about -87.7.
 */
ALWAYS_INLINE float exp_of_negative(float x) {
    /* For negative floats, larger bits mean a smaller value. */
    x = f32_from_bits(MIN(f32_to_bits(x), f32_to_bits(-88.0f)));
    const float magic = 0x1.8p23f + 127; /* rounds to an integer n, and leaves n + 127 in the lowest bits */
    float shifted = x * 1.44269504f + magic, n = shifted - magic;
    float rest = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series =
        ((((rest * (1.0f / 720) + 1.0f / 120) * rest + 1.0f / 24) * rest + 1.0f / 6) * rest + 0.5f) * rest;
    return ((series + 1) * rest + 1) * f32_from_bits(f32_to_bits(shifted) << 23);
}

WIDEST_VECTORS static double exponentiate(const float *restrict logits, float *restrict weights, int count,
                                          float max, float factor) {
    float lanes[LANES] = {0};
    double sum = 0;
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += weights[i + lane] = exp_of_negative((logits[i + lane] - max) * factor);
    for (; i < count; i++) sum += weights[i] = exp_of_negative((logits[i] - max) * factor);
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

void softmax_compute(struct softmax *softmax) {
    softmax->total = 0;
    for (int first = 0; first < softmax->size; first += SOFTMAX_BLOCK)
        softmax->total += exponentiate(softmax->logits + first, softmax->weights + first,
                                       MIN(SOFTMAX_BLOCK, softmax->size - first), softmax->max,
                                       softmax->inverse_temperature);
}

float softmax_logprob(const struct softmax *softmax, int32_t token) {
    float scaled = (softmax->logits[token] - softmax->max) * softmax->inverse_temperature;
    return fmaxf((float)(scaled - log(softmax->total)), UD_LOGPROB_FLOOR);
}

void softmax_top(const struct softmax *softmax, int count, int32_t *tokens) {
    const float *logits = softmax->logits;
    for (int32_t token = 0, kept = 0; count > 0 && token < softmax->size; token++) {
        if (kept == count) token = next_at_least(logits, token, softmax->size - 1, logits[tokens[count - 1]]);
        if (kept == count && !(logits[token] > logits[tokens[count - 1]])) continue;
        int at = kept < count ? kept++ : count - 1;
        for (; at > 0 && logits[token] > logits[tokens[at - 1]]; at--) tokens[at] = tokens[at - 1];
        tokens[at] = token;
    }
}
