#include "operators/formulas.h"

#include "runtime/api.h"

#include <stdlib.h>

float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

float silu(float x) {
    return x * sigmoid(x);
}

float gelu_erf(float x) {
    return x / 2 * erfcf(-x * (float)M_SQRT1_2);
}

float gelu_tanh(float x) {
    return x * sigmoid(2 * sqrtf((float)M_2_PI) * (x + 0.044715F * x * x * x));
}

void softmax(float *values, int64_t count) {
    float largest = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++) largest = fmaxf(largest, values[i]);
    for (int64_t i = 0; i < count; i++) values[i] = expf(values[i] - largest);
    for (int64_t first = 0; first < count; first += 64) { // in pieces, as one long float sum would drift
        float piece = 0;
        for (int64_t i = first; i < count && i < first + 64; i++) piece += values[i];
        sum += piece;
    }
    for (int64_t i = 0; i < count; i++) values[i] /= sum;
}

static int compare_ranked(const void *left, const void *right) {
    const struct ranked *a = left, *b = right;
    if (!isnan(a->value) != !isnan(b->value)) return isnan(a->value) ? -1 : 1;
    if (islessgreater(a->value, b->value)) return a->value > b->value ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

void sort_ranked(struct ranked *items, int64_t count) {
    qsort(items, count, sizeof *items, compare_ranked);
}

struct ranked *ranking(const float *values, int64_t count) {
    struct ranked *items = scratch(count, sizeof *items);
    for (int64_t i = 0; i < count; i++) items[i] = (struct ranked){values[i], i};
    sort_ranked(items, count);
    return items;
}
