/* Random tensors in every quantized format, and what their products should be. */
#pragma once

#include "checkpoint/quant/format.h"
#include "kernels/trial.h"

/* The first, with no bits, stands for floats, and the last for a format that is drawn at random. */
extern const struct quant_format trial_formats[];
extern const int trial_format_count;

/* Values that no level's carrier rounds make for a tight bound, and the largest find an overflow. */
enum spread { SPREAD_ANY, SPREAD_EXACT, SPREAD_EXTREME };

struct drawn_tensor {
    struct tensor tensor;
    struct quantization quantization;
    const struct tensor *source; /* to load */
    char *codes;
    float *weights;
    float *sizes; /* of the terms that make up each weight */
};

/* Floats are of `dtype`. Weights are within about +-1. */
const struct drawn_tensor *draw_tensor(struct trial *trial, const struct quant_format *format, int rows,
                                       int depth, enum dtype dtype, enum spread spread);

float *draw_inputs(struct trial *trial, int rows, int depth, enum spread spread);

/* Adds the tensor's product with one row to each of `outcomes`. */
void add_product(const struct drawn_tensor *drawn, const float *input, enum spread spread,
                 struct outcome *outcomes);
