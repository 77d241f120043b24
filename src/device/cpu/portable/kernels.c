/* Plain C for every kernel: what runs on any processor, and what the other levels are checked against. */
#include "device/cpu/kernels.h"

#include <float.h>
#include <math.h>

enum { COLUMNS = 16, TILE_ROWS = 4 };

ALWAYS_INLINE void widen(enum dtype dtype, const void *array, size_t first, float out[16]) {
    for (int i = 0; i < 16; i++) out[i] = dtype_get(dtype, array, first + i);
}

ALWAYS_INLINE void add_lanes(float *restrict sums, float factor, const float values[restrict 16]) {
    for (int i = 0; i < 16; i++) sums[i] += factor * values[i];
}

ALWAYS_INLINE void multiply(enum dtype dtype, const struct tile *tile, int rows) {
    float sums[TILE_ROWS][COLUMNS] = {{0}};
    for (int row = 0; tile->bias && row < rows; row++) memcpy(sums[row], tile->bias, sizeof sums[row]);
    for (int k = 0; k < tile->depth; k++) {
        float weights[COLUMNS];
        widen(dtype, tile->panel, (size_t)k * COLUMNS, weights);
        for (int row = 0; row < rows; row++) {
            const float *input = (const float *)((const char *)tile->input + row * tile->input_stride);
            add_lanes(sums[row], input[k], weights);
        }
    }
    for (int row = 0; row < rows; row++)
        memcpy(tile->out + row * tile->out_stride, sums[row], sizeof sums[row]);
}

ALWAYS_INLINE void narrow(enum dtype dtype, void *out, const float *in, int count) {
    float limit = kv_limit(dtype);
    for (int i = 0; i < count; i++) dtype_set(dtype, out, i, in[i] < limit ? MAX(in[i], -limit) : limit);
}

ALWAYS_INLINE void score(enum dtype dtype, const float *queries, int count, const struct block_part *keys,
                         float *scores) {
    for (int strip = keys->begin / STRIP; strip * STRIP < keys->end; strip++) {
        float *out = scores + strip * STRIP;
        for (int query = 0; query < count; query++) memset(out + query * BLOCK, 0, STRIP * sizeof *out);
        for (int i = 0; i < keys->size; i++) {
            float key[STRIP];
            widen(dtype, keys->strips[strip], (size_t)i * STRIP, key);
            for (int query = 0; query < count; query++)
                add_lanes(out + query * BLOCK, queries[query * keys->size + i], key);
        }
    }
}

ALWAYS_INLINE void weigh(enum dtype dtype, const float *weights, int count, const struct block_part *values,
                         float *out) {
    memset(out, 0, (size_t)count * values->size * sizeof *out);
    for (int position = values->begin; position < values->end; position++) {
        for (int i = 0; i < values->size; i += 16) {
            float value[16];
            widen(dtype, values->strips[position / STRIP], (size_t)(position % STRIP) * values->size + i,
                  value);
            for (int query = 0; query < count; query++)
                add_lanes(out + query * values->size + i, weights[query * BLOCK + position], value);
        }
    }
}

static double run_at_peak(int iterations) {
    static volatile float source = 0.5f;
    float sums[3][16] = {{0}}, values[16];
    for (int i = 0; i < 16; i++) values[i] = source;
    for (int i = 0; i < iterations; i++)
        for (int row = 0; row < 3; row++) add_lanes(sums[row], source, values);
    float total = 0;
    for (int i = 0; i < 3 * 16; i++) total += sums[i / 16][i % 16];
    return total > 0 ? 2.0 * 3 * 16 * iterations : 0;
}

#include "device/cpu/typed_kernels.h"

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

ALWAYS_INLINE float activate(enum activation_kind kind, const struct activation *activation, float g,
                             float u) {
    const float alpha = activation->alpha, limit = activation->limit > 0 ? activation->limit : INFINITY;
    const float capped = MIN(limit, g), clipped = MAX(-limit, MIN(limit, u));
    switch (kind) {
    case ACTIVATION_GEGLU: return g * (1 + tanhf(GELU_SLOPE * (g + GELU_CUBIC * g * g * g))) / 2 * u;
    case ACTIVATION_SWIGLU_OAI: return capped * sigmoid(alpha * capped) * (clipped + 1);
    case ACTIVATION_CLAMP_AFTER: return MIN(limit, g * sigmoid(g)) * clipped;
    case ACTIVATION_CLAMP_BEFORE: return capped * sigmoid(capped) * clipped;
    case ACTIVATION_SITU:
        return alpha * tanhf(g / alpha) * sigmoid(g) * (activation->limit > 0 ? limit * tanhf(u / limit) : u);
    default: return g * sigmoid(g) * u;
    }
}

ALWAYS_INLINE void gate(enum activation_kind kind, const struct gate_block *block) {
    for (int row = 0; row < block->rows; row++) {
        for (int i = 0; i < block->count; i++)
            block->out[row * block->out_stride + i] =
                activate(kind, &block->activation, block->gates[row * BAND + i], block->ups[row * BAND + i]);
    }
}

#include "device/cpu/gate_kernels.h"

static void add_scaled(float *sum, const float *addend, float factor, int count) {
    for (int i = 0; i < count; i++) sum[i] += addend[i] * factor;
}

static void scale(float *out, const float *in, float factor, int count) {
    for (int i = 0; i < count; i++) out[i] = in[i] * factor;
}

static void rms_norm(float *out, const float *in, const float *weight, float epsilon, int count) {
    double squares = 0;
    for (int i = 0; i < count; i++) squares += (double)in[i] * in[i];
    float factor = 1 / sqrtf((float)(squares / count) + epsilon);
    for (int i = 0; i < count; i++) out[i] = in[i] * factor * weight[i];
}

static void rotate_pair(float *a, float *b, float cosine, float sine) {
    float rotated = *a * cosine - *b * sine;
    *b = *b * cosine + *a * sine;
    *a = rotated;
}

static void rotate_halves(float *head, const float *cosines, const float *sines, int pairs) {
    for (int i = 0; i < pairs; i++) rotate_pair(&head[i], &head[pairs + i], cosines[i], sines[i]);
}

static void rotate_neighbours(float *head, const float *cosines, const float *sines, int pairs) {
    for (int i = 0; i < pairs; i++) rotate_pair(&head[2 * i], &head[2 * i + 1], cosines[i], sines[i]);
}

static void exponentiate(float *scores, int queries, int count, struct softmax_sum *sums) {
    for (struct softmax_sum *query = sums; query < sums + queries; query++, scores += BLOCK) {
        *query = (struct softmax_sum){-FLT_MAX, 0};
        for (int i = 0; i < count; i++) query->max = MAX(query->max, scores[i]);
        for (int i = 0; i < count; i++) {
            scores[i] = expf(scores[i] - query->max);
            query->sum += scores[i];
        }
    }
}

static void blend(float *total, float total_scale, const float *part, float part_scale, int count) {
    for (int i = 0; i < count; i++) total[i] = total[i] * total_scale + part[i] * part_scale;
}

static float read_stream(const void *memory, size_t bytes) {
    const uint64_t *words = memory;
    uint64_t sum = 0;
    for (size_t i = 0; i < bytes / sizeof *words; i += 8) {
        prefetch((uintptr_t)(words + i) + STREAM_AHEAD);
        for (int j = 0; j < 8; j++) sum |= words[i + j];
    }
    return (float)sum;
}

void kernels_add_portable(struct cpu_kernels *kernels) {
    add_typed_kernels(kernels, COLUMNS, TILE_ROWS);
    add_gate_kernels(kernels);
    kernels_add_portable_codes(kernels);
    kernels_add_portable_patches(kernels);
    kernels->add_scaled = add_scaled;
    kernels->scale = scale;
    kernels->rms_norm = rms_norm;
    kernels->rotate_halves = rotate_halves;
    kernels->rotate_neighbours = rotate_neighbours;
    kernels->exponentiate = exponentiate;
    kernels->blend = blend;
    kernels->read_stream = read_stream;
}
