/* A matrix on the card, in the first form that the chip and the release have for its format and shape. */
#pragma once

#include "checkpoint/quant/format.h"
#include "device/ascend/operations.h"

/* Of CANN's grouped and quantized products. */
enum { MAX_PRODUCT_GROUPS = 1024, MAX_PRODUCT_SIDE = 65535 };

enum { ARRAY_WEIGHTS, ARRAY_SCALES, ARRAY_OFFSETS, ARRAY_COUNT };

struct device_matrix {
    const struct weight_form *form;
    enum matrix_use use;
    struct activation activation;
    enum dtype dtype;
    int groups, outputs, depth;      /* a gate and its up are both outputs */
    struct view arrays[ARRAY_COUNT]; /* each starts with the group; a form may leave some out */
    struct view bias;                /* [groups][outputs], or none */

    int block;                            /* columns that share a scale */
    struct view input_factor, input_zero; /* of a static scheme */
};

static inline bool matrix_sides_fit(const struct device_matrix *matrix) {
    return MAX(matrix->depth, matrix->outputs) <= MAX_PRODUCT_SIDE && matrix->groups <= MAX_PRODUCT_GROUPS;
}

/* Rows as a form's product takes them. */
struct product_input {
    struct view rows, scales;
};

/* One row of codes on its way into the host's copy of a group's arrays. */
struct row_to_pack {
    const struct device_matrix *matrix;
    void *const *arrays;
    int output;
    const struct quantization *quantization;
    struct quant_row row;
};

struct weight_form {
    bool (*takes)(struct npu *npu, const struct device_matrix *matrix, const struct matrix_source *source);
    void (*allocate)(struct npu *npu, struct device_matrix *matrix, const struct matrix_source *source);
    /* Rows are packed by many threads, in runs of 64, into zeroed memory. NULL for floats. */
    void (*pack)(const struct row_to_pack *job);
    /* NULL if it takes rows as they are. */
    struct product_input (*quantize)(struct npu *npu, const struct device_matrix *matrix, struct view rows);
    /* `groups` is NULL unless the matrix is of experts. Only the float form adds the bias itself. */
    void (*multiply)(struct npu *npu, const struct device_matrix *matrix, struct product_input in,
                     const struct device_groups *groups, struct view out);
};

extern const struct weight_form float_form, int8_form, int4_form, mx_form, weight_only_form;

/* The arguments of CANN's grouped product that a form may give. */
struct grouped_product {
    struct product_input in;
    struct view weights, bias, scales, expansion_scales, expansion_offsets;
};

void npu_grouped_product(struct npu *npu, const struct grouped_product *product,
                         const struct device_groups *groups, struct view out);

/* Rows as int8, each with its own scale: the `quantize` of two forms. */
struct product_input npu_quantize_int8(struct npu *npu, const struct device_matrix *matrix, struct view rows);
