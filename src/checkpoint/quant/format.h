/* The one plain description that every stored quantization is read into, and that devices pack from. With a
 * column in block b and group g,
 *
 *     weight = scale[b] * group_scale[g] * (level(code) - zero_point[b]) - minimum[b] * group_minimum[g]
 *
 * where a factor that the format lacks is 1, and a term 0. The last block of a row may be short. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Quantizers give biases to modules that the architecture has without. A checkpoint whose scheme allows that
 * offers each such MODULE.bias under this name too, so that in any other it is still a stray tensor. */
#define EXTRA_BIAS "extra_bias"

enum quant_codes {
    CODES_LINEAR, /* level = code - zero */
    CODES_IQ4_NL, /* level = quant_iq4_levels[code] */
    CODES_E2M1,
    CODES_E4M3, /* never its NaN */
};

/* What scales and minimums were stored as, and so can be kept in without loss. */
enum quant_scales { SCALES_F32, SCALES_F16, SCALES_BF16, SCALES_E8M0 };

enum quant_offset { OFFSET_NONE, OFFSET_ZERO_POINT, OFFSET_MINIMUM };

/* What the scheme makes of the rows that the weights multiply. */
enum quant_input {
    INPUT_ANY,         /* nothing: a device takes what is fastest and loses next to nothing */
    INPUT_INT8,        /* round(x / s), where s is the row's largest magnitude over 127 */
    INPUT_INT8_STATIC, /* round(x / input_scale + input_zero), kept within int8 */
    INPUT_MXFP8,       /* E4M3, in blocks of 32 that share the least power of two that holds them */
};

struct quant_format {
    const char *name; /* for people, such as Q4_K */
    enum quant_codes codes;
    int bits;  /* of a code: 2 to 8 */
    int zero;  /* of linear codes; 0 if there are zero points */
    int block; /* columns; 0 is the whole row */
    int group; /* columns, dividing the block; 0 is none */
    enum quant_scales scales;
    enum quant_offset offset;
    enum quant_input input;
};

/* What a quantized tensor has besides. Its `dtype` is float32, and its `read` gives the weights. */
struct quantization {
    struct quant_format format;

    /* Writes quant_row_bytes for each row. Scales are finite. Safe from many threads at once. */
    bool (*read_codes)(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error);

    /* NULL, or for each column of the codes the column of the weights that it is: act-order, sorted so that
     * a block's columns lie together. */
    const int32_t *column_order;
    float input_scale, input_zero;
};

/* One row's arrays, in memory aligned for floats. Those that the format lacks are NULL. */
struct quant_row {
    float *scales, *minimums;
    uint8_t *zero_points;
    int8_t *group_scales;
    uint8_t *group_minimums;
    uint8_t *codes; /* a byte for each column */
};

extern const int8_t quant_iq4_levels[16];

static inline size_t quant_block_size(const struct quant_format *format, size_t columns) {
    return format->block ? (size_t)format->block : columns;
}

size_t quant_row_bytes(const struct quant_format *format, size_t columns);
struct quant_row quant_row_at(const struct quant_format *format, size_t columns, void *rows, size_t row);

/* Of a row, packed as tightly as the format allows. */
double quant_packed_bytes(const struct quant_format *format, size_t columns);

/* Whatever their names. */
bool quant_formats_equal(const struct quant_format *a, const struct quant_format *b);

/* weight = scale * (level - zero_point) - minimum */
struct quant_factors {
    float scale, zero_point, minimum;
};

/* Those of one of a row's codes. */
struct quant_factors quant_factors_at(const struct quant_format *format, size_t columns, struct quant_row row,
                                      size_t column);

/* The weights of one row, in their own order. */
void quant_expand(const struct quantization *quantization, size_t columns, struct quant_row row, float *out);

/* The `read` of every quantized tensor. */
bool quant_read_weights(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error);
