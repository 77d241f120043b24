/* Tensors over a caller's arrays, of floats or of codes with their scales. They copy nothing, so they give
 * whatever the arrays hold when they are read. */
#pragma once

#include <stdatomic.h>

#include "checkpoint/quant/format.h"

/* The first failure of reads that have nobody to return it to. */
struct array_fault {
    atomic_bool failed;
    ud_error error;
};

/* Dense matrices of one shape, one after another. Four-bit codes and zero points come two to a byte, the
 * first in the low bits: codes of neighbouring columns, and zero points of neighbouring rows. */
struct array_stack {
    const char *name;
    size_t rows, columns; /* of one matrix */
    const void *elements;
    enum dtype dtype; /* of elements that are floats */

    struct quant_format format; /* with no bits if they are */
    bool twos_complement;       /* rather than offset by the format's zero */
    size_t block_rows;          /* that share a scale */
    const void *scales;
    const uint8_t *zero_points;
    struct array_fault *fault;
};

/* It points into itself, so it stays where it was opened. */
struct array_tensor {
    struct tensor tensor;
    struct quantization quantization;
    const struct array_stack *stack;
    size_t matrix, first, step;
};

/* Takes `count` rows of one matrix, `step` apart. */
void array_tensor_open(struct array_tensor *array, const struct array_stack *stack, size_t matrix,
                       size_t first, size_t step, size_t count);

static inline size_t array_row_bytes(const struct array_stack *stack) {
    return stack->format.bits ? DIV_UP(stack->columns * stack->format.bits, 8)
                              : stack->columns * dtype_size(stack->dtype);
}

static inline const char *array_tensor_row(const struct array_tensor *array, size_t row) {
    const struct array_stack *stack = array->stack;
    return (const char *)stack->elements +
           (array->matrix * stack->rows + array->first + row * array->step) * array_row_bytes(stack);
}
