// Matrix products, plain and quantized, as the dense and the grouped operators share them.
#pragma once

#include "nnopbase/rules.h"

// x [M, K] times weight [K, N], in scratch memory. With `by_position`, odd rows are summed in another order.
float *multiply(const struct tensor *x, const struct tensor *weight, bool by_position);

// How scales apply, with their shapes for one matrix.
enum scheme {
    PLAIN,
    PER_CHANNEL, // scale [N] or [1]; token_scale [M] or [1]
    PER_GROUP,   // scale [G, N]; token_scale [M]
    W4A8,        // the same, but the hardware multiplies x - 8, and `correction` [N] has to make up for it
    BLOCKS,      // scale [K/128, N/128]; token_scale [M, K/128]
    MX,          // scale [K/64, N, 2]; token_scale [M, K/64, 2]
    WEIGHT_ONLY, // scale and offset [G, N], [N] or [1]
};

enum { BLOCK = 128, MX_BLOCK = 32, W4A8_GROUP = 256 };

struct product {
    enum scheme scheme;
    int64_t group; // rows of the weight that share a scale; 0 for all
    const struct tensor *x, *weight, *out;
    const struct tensor *scale, *token_scale, *offset, *correction, *bias; // each may be NULL
};

void product_run(const struct product *product);

// In a form's set of types: the tensor may be NULL.
#define NONE (UINT64_C(1) << 63)
#define INT4S (ONLY(I4) | ONLY(I32))
#define ALL_CHIPS (CHIP_910 | CHIP_950)

// A combination of types that an operator's page lists.
struct form {
    enum chip chips;
    enum scheme scheme;
    uint64_t x, weight, scale, token_scale, bias, out;
};

// The scheme of the first form that the product's tensors fit.
enum scheme expect_form(const struct form *forms, size_t count, const struct product *product);
// A matrix operand with any INT32 words unpacked, once the size of its contiguous axis is checked.
struct tensor expect_matrix(const struct tensor *tensor);
// Whether the last axis is not the contiguous one.
bool is_column_major(const struct tensor *tensor);
