// Arithmetic that several operators share.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

float sigmoid(float x);
float silu(float x);
float gelu_erf(float x);
float gelu_tanh(float x);

// In place.
void softmax(float *values, int64_t count);

struct ranked {
    double value;
    int64_t index;
};

// Largest first. NaN counts as the largest, and of equal values the lower index comes first.
void sort_ranked(struct ranked *items, int64_t count);
// The values so sorted, in scratch memory.
struct ranked *ranking(const float *values, int64_t count);
