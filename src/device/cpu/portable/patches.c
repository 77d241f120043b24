/* Plain C for the image encoders' kernels. */
#include <math.h>

#include "device/cpu/kernels.h"

enum { COLUMNS = 16 };

static float copy_rows(const struct patch_rows *rows, uint32_t *out) {
    for (int row = 0; row < rows->count; row++)
        memcpy(out + row * rows->size, rows->first + row * rows->stride, rows->size * sizeof *out);
    return 1;
}

static void score(const uint32_t *rows, int count, int words, float scale, const struct query_panel *panel,
                  float *scores) {
    for (int row = 0; row < count; row++, rows += words, scores += COLUMNS) {
        float sums[COLUMNS] = {0};
        for (int i = 0; i < words; i++)
            for (int lane = 0; lane < COLUMNS; lane++)
                sums[lane] += f32_from_bits(rows[i]) * f32_from_bits(panel->queries[i * COLUMNS + lane]);
        for (int lane = 0; lane < COLUMNS; lane++) scores[lane] = sums[lane] * scale;
    }
}

static void add_terms(float *scores, int first, int count, int side, const float *terms) {
    for (int key = first; key < first + count; key++, scores += COLUMNS)
        for (int lane = 0; lane < COLUMNS; lane++)
            scores[lane] += terms[key / side * COLUMNS + lane] + terms[(side + key % side) * COLUMNS + lane];
}

static void absorb(float *scores, const struct value_block *values, struct query_panel *panel) {
    float kept[COLUMNS];
    for (int lane = 0; lane < COLUMNS; lane++) {
        float largest = panel->maxima[lane], sum = 0;
        for (int key = 0; key < values->count; key++) largest = MAX(largest, scores[key * COLUMNS + lane]);
        for (float *at = scores + lane; at < scores + values->count * COLUMNS; at += COLUMNS) {
            *at = expf(*at - largest);
            sum += *at;
        }
        kept[lane] = expf(panel->maxima[lane] - largest);
        panel->maxima[lane] = largest;
        panel->sums[lane] = panel->sums[lane] * kept[lane] + sum;
    }
    for (int i = 0; i < values->size; i++) {
        float sums[COLUMNS] = {0}, *totals = panel->totals + i * COLUMNS;
        for (int key = 0; key < values->count; key++)
            for (int lane = 0; lane < COLUMNS; lane++)
                sums[lane] +=
                    f32_from_bits(values->words[key * values->size + i]) * scores[key * COLUMNS + lane];
        for (int lane = 0; lane < COLUMNS; lane++) totals[lane] = totals[lane] * kept[lane] + sums[lane];
    }
}

static void center(float *out, const float *in, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += in[i];
    for (int i = 0; i < count; i++) out[i] = in[i] - (float)(sum / count);
}

static void gelu(enum gelu_kind kind, float *values, int count) {
    for (int i = 0; i < count; i++) {
        const float x = values[i];
        values[i] = kind == GELU_ERF    ? x * erfcf(-x * (float)M_SQRT1_2) / 2
                    : kind == GELU_TANH ? x * (1 + tanhf(GELU_SLOPE * (x + GELU_CUBIC * x * x * x))) / 2
                                        : x / (1 + expf(-QUICK_GELU_SLOPE * x));
    }
}

void kernels_add_portable_patches(struct cpu_kernels *kernels) {
    kernels->patches = (struct patch_kernel){COLUMNS, 1, copy_rows, copy_rows, score, add_terms, absorb};
    kernels->center = center;
    kernels->gelu = gelu;
}
