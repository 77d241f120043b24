/* Norms, rotations and softmax. */
#pragma once

#include <float.h>
#include <math.h>

#include "device/cpu/simd/exp.h"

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

static void center(float *out, const float *in, int count) {
    vec sum = vec_set(0);
    for (int i = 0; i < count; i += LANES) sum = vec_add(sum, vec_load_some(in + i, count - i));
    const vec mean = vec_set(vec_sum(sum) / (float)count);
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(out + i, vec_sub(vec_load_some(in + i, left), mean), left);
}

static void rotate_halves(float *head, const float *cosines, const float *sines, int pairs) {
    for (int i = 0, left = pairs; left > 0; i += LANES, left -= LANES) {
        vec cosine = vec_load_some(cosines + i, left), sine = vec_load_some(sines + i, left);
        vec a = vec_load_some(head + i, left), b = vec_load_some(head + pairs + i, left);
        vec_store_some(head + i, vec_sub(vec_mul(a, cosine), vec_mul(b, sine)), left);
        vec_store_some(head + pairs + i, vec_add(vec_mul(b, cosine), vec_mul(a, sine)), left);
    }
}

/* All the maximums come first, so that no exponential waits for one. */
static void exponentiate(float *scores, int queries, int count, struct softmax_sum *sums) {
    for (int query = 0; query < queries; query++) {
        vec largest = vec_set(-FLT_MAX);
        for (int i = 0; i < count; i += LANES)
            largest = vec_max(vec_load(scores + query * BLOCK + i), largest);
        sums[query].max = vec_largest(largest);
    }
    for (int query = 0; query < queries; query++, scores += BLOCK) {
        const vec max = vec_set(sums[query].max);
        vec sum = vec_set(0);
        for (int i = 0; i < count; i += LANES) {
            const vec weight = vec_exp(vec_sub(vec_load(scores + i), max));
            vec_store(scores + i, weight);
            sum = vec_add(sum, weight);
        }
        sums[query].sum = vec_sum(sum);
    }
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
