#include "kernels/formats.h"

#include <math.h>

#include "base/minifloat.h"

enum { MAX_DEPTH = 1024 };

/* name, codes, bits, zero, block, group, scales, offset, input */
const struct quant_format trial_formats[] = {
    {"floats", CODES_LINEAR, 0, 0, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_ANY},
    {"Q8_0", CODES_LINEAR, 8, 128, 32, 0, SCALES_F16, OFFSET_NONE, INPUT_ANY},
    {"Q4_0", CODES_LINEAR, 4, 8, 32, 0, SCALES_F16, OFFSET_NONE, INPUT_ANY},
    {"Q4_1", CODES_LINEAR, 4, 0, 32, 0, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY},
    {"Q5_0", CODES_LINEAR, 5, 16, 32, 0, SCALES_F16, OFFSET_NONE, INPUT_ANY},
    {"Q5_1", CODES_LINEAR, 5, 0, 32, 0, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY},
    {"Q2_K", CODES_LINEAR, 2, 0, 256, 16, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY},
    {"Q3_K", CODES_LINEAR, 3, 4, 256, 16, SCALES_F16, OFFSET_NONE, INPUT_ANY},
    {"Q4_K", CODES_LINEAR, 4, 0, 256, 32, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY},
    {"Q5_K", CODES_LINEAR, 5, 0, 256, 32, SCALES_F16, OFFSET_MINIMUM, INPUT_ANY},
    {"Q6_K", CODES_LINEAR, 6, 32, 256, 16, SCALES_F16, OFFSET_NONE, INPUT_ANY},
    {"IQ4_NL", CODES_IQ4_NL, 4, 0, 32, 0, SCALES_F16, OFFSET_NONE, INPUT_ANY},
    {"IQ4_XS", CODES_IQ4_NL, 4, 0, 256, 32, SCALES_F16, OFFSET_NONE, INPUT_ANY},
    {"MXFP4", CODES_E2M1, 4, 0, 32, 0, SCALES_E8M0, OFFSET_NONE, INPUT_ANY},
    {"MXFP4 by MXFP8", CODES_E2M1, 4, 0, 32, 0, SCALES_E8M0, OFFSET_NONE, INPUT_MXFP8},
    {"MXFP8", CODES_E4M3, 8, 0, 32, 0, SCALES_E8M0, OFFSET_NONE, INPUT_MXFP8},
    {"FP8 by row", CODES_E4M3, 8, 0, 0, 0, SCALES_BF16, OFFSET_NONE, INPUT_ANY},
    {"FP8 by block", CODES_E4M3, 8, 0, 128, 0, SCALES_F32, OFFSET_NONE, INPUT_ANY},
    {"W8A8", CODES_LINEAR, 8, 128, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_INT8},
    {"W8A8 static", CODES_LINEAR, 8, 128, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_INT8_STATIC},
    {"W8A16", CODES_LINEAR, 8, 128, 0, 0, SCALES_BF16, OFFSET_NONE, INPUT_ANY},
    {"W4A8 by row", CODES_LINEAR, 4, 8, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_INT8},
    {"W4A8 by block", CODES_LINEAR, 4, 8, 64, 0, SCALES_BF16, OFFSET_NONE, INPUT_INT8},
    {"int4 with zero points", CODES_LINEAR, 4, 0, 128, 0, SCALES_F16, OFFSET_ZERO_POINT, INPUT_ANY},
    {"int8 with zero points", CODES_LINEAR, 8, 0, 16, 0, SCALES_F16, OFFSET_ZERO_POINT, INPUT_INT8},
    {"int3 in blocks of 24", CODES_LINEAR, 3, 0, 24, 0, SCALES_F16, OFFSET_ZERO_POINT, INPUT_ANY},
    {"any other", CODES_LINEAR, -1, 0, 0, 0, SCALES_F32, OFFSET_NONE, INPUT_ANY},
};
const int trial_format_count = COUNT_OF(trial_formats);

/* Anything that the description can say. A trial has one such format, since groups must agree. */
static struct quant_format any_format(const struct trial *trial) {
    struct trial own = {.seed = ~trial->seed};
    struct quant_format format = {.name = "any other"};
    format.codes =
        DRAW_FROM(&own, CODES_LINEAR, CODES_LINEAR, CODES_LINEAR, CODES_IQ4_NL, CODES_E2M1, CODES_E4M3);
    format.bits = format.codes == CODES_LINEAR ? draw_between(&own, 2, 8)
                  : format.codes == CODES_E4M3 ? 8
                                               : 4;
    format.group = DRAW_FROM(&own, 0, 0, 0, 5, 16, 48);
    format.block =
        format.group ? format.group * draw_between(&own, 0, 3) : DRAW_FROM(&own, 0, 1, 7, 48, 100, 256);
    format.scales = draw_between(&own, SCALES_F32, SCALES_E8M0);
    format.offset = draw_between(&own, OFFSET_NONE, OFFSET_MINIMUM);
    format.input = draw_between(&own, INPUT_ANY, INPUT_MXFP8);
    if (format.codes == CODES_LINEAR && format.offset != OFFSET_ZERO_POINT)
        format.zero = DRAW_FROM(&own, 0, 1, 1 << (format.bits - 1));
    return format;
}

static bool read_codes(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    const size_t bytes = quant_row_bytes(&tensor->quantization->format, tensor->columns);
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    memcpy(out, ((const struct drawn_tensor *)tensor)->codes + first_row * bytes, row_count * bytes);
    return true;
}

/* Exact in its type, and within +-size, which is a power of two. */
static float draw_scale(struct trial *trial, enum quant_scales type, float size) {
    if (type == SCALES_E8M0) return size / (float)DRAW_FROM(trial, 1, 2, 4);
    const int steps = type == SCALES_F32 ? 1 << 23 : 128;
    return size * (float)draw_between(trial, -steps, steps) / (float)steps;
}

static void draw_row(struct trial *trial, const struct quant_format *format, int depth, enum spread spread,
                     struct quant_row row) {
    const int codes = 1 << format->bits, extreme = draw_between(trial, 0, 1) * (codes - 1);
    const float top = format->codes == CODES_E4M3 ? 256 : format->codes == CODES_IQ4_NL ? 128 : (float)codes;
    const float size = format->group ? 1.0f / 64 : 1;
    for (size_t block = 0; block < DIV_UP(depth, quant_block_size(format, depth)); block++) {
        row.scales[block] = draw_scale(trial, format->scales, size / top);
        if (row.minimums) row.minimums[block] = draw_scale(trial, format->scales, size / 2);
        if (row.zero_points) row.zero_points[block] = (uint8_t)draw_between(trial, 0, MIN(codes, UINT8_MAX));
    }
    for (int group = 0; format->group && group < DIV_UP(depth, format->group); group++) {
        row.group_scales[group] = (int8_t)draw_between(trial, INT8_MIN, INT8_MAX);
        if (row.group_minimums) row.group_minimums[group] = (uint8_t)draw_between(trial, 0, UINT8_MAX);
    }
    for (int k = 0; k < depth; k++) {
        row.codes[k] = (uint8_t)(spread == SPREAD_EXTREME ? extreme : draw_between(trial, 0, codes - 1));
        if (format->codes == CODES_E4M3 && e4m3_is_nan(row.codes[k])) row.codes[k]--;
    }
}

/* A kernel may count a code from the middle of its range, and take the offset apart from it. */
static void find_sizes(const struct quantization *quantization, int depth, struct quant_row row,
                       const float *weights, float *sizes) {
    const struct quant_format *format = &quantization->format;
    const bool centred =
        format->codes != CODES_LINEAR || (format->zero == 1 << (format->bits - 1) && format->bits != 7);
    for (int k = 0; k < depth; k++) {
        const size_t block = k / quant_block_size(format, depth),
                     group = format->group ? k / format->group : 0;
        const int to = quantization->column_order ? quantization->column_order[k] : k;
        const float scale =
            fabsf(row.scales[block] * (row.group_scales ? (float)row.group_scales[group] : 1));
        sizes[to] = fabsf(weights[to]);
        if (!centred || row.zero_points) sizes[to] += scale * (float)(4 << format->bits);
        if (row.minimums)
            sizes[to] +=
                2 * fabsf(row.minimums[block] * (row.group_minimums ? (float)row.group_minimums[group] : 1));
    }
}

static void draw_input_rules(struct trial *trial, struct quantization *quantization, int depth) {
    if (quantization->format.input == INPUT_INT8_STATIC) {
        quantization->input_scale = (float)DRAW_FROM(trial, 1, 1, 3) / 150;
        quantization->input_zero = (float)DRAW_FROM(trial, 0, 0, -60, 14, 5) / 2;
    }
    if (trial->timed || draw_between(trial, 0, 3)) return;
    int32_t *order = trial_alloc(trial, depth, sizeof *order);
    for (int i = 0; i < depth; i++) {
        const int other = draw_between(trial, 0, i);
        order[i] = order[other];
        order[other] = i;
    }
    quantization->column_order = order;
}

const struct drawn_tensor *draw_tensor(struct trial *trial, const struct quant_format *format, int rows,
                                       int depth, enum dtype dtype, enum spread spread) {
    struct drawn_tensor *drawn = trial_alloc(trial, 1, sizeof *drawn);
    struct quantization *quantization = &drawn->quantization;
    quantization->format = format->bits < 0 ? any_format(trial) : *format;
    format = &quantization->format;
    if (format->bits == 0) {
        drawn->sizes = drawn->weights = draw_values(trial, (size_t)rows * depth, 1, false);
        drawn->source = make_tensor(trial, drawn->weights, rows, depth, dtype);
        return drawn;
    }
    quantization->read_codes = read_codes;
    draw_input_rules(trial, quantization, depth);
    drawn->tensor = (struct tensor){"a tensor", DTYPE_F32, rows, depth, quant_read_weights, quantization};
    drawn->source = &drawn->tensor;
    drawn->codes = trial_alloc(trial, rows, quant_row_bytes(format, depth));
    drawn->weights = trial_alloc(trial, rows, 2 * sizeof(float) * depth);
    drawn->sizes = drawn->weights + (size_t)rows * depth;
    for (size_t row = 0; row < (size_t)rows; row++) {
        const struct quant_row arrays = quant_row_at(format, depth, drawn->codes, row);
        draw_row(trial, format, depth, spread, arrays);
        if (!trial->wants_formula) continue;
        quant_expand(quantization, depth, arrays, drawn->weights + row * depth);
        find_sizes(quantization, depth, arrays, drawn->weights + row * depth, drawn->sizes + row * depth);
    }
    return drawn;
}

float *draw_inputs(struct trial *trial, int rows, int depth, enum spread spread) {
    float *values = draw_values(trial, (size_t)rows * depth, 1, false);
    for (float *row = values; row < values + (size_t)rows * depth; row += depth) {
        const float size = (float)DRAW_FROM(trial, 0, 1, 5, -5, 7, -11, 25, -25) / 8;
        for (int k = 0; k < depth; k++)
            row[k] = size * (spread == SPREAD_ANY     ? row[k] / (float)(1 + k / 16 % 3)
                             : spread == SPREAD_EXACT ? roundf(1.4f * row[k])
                                                      : 1);
    }
    return values;
}

static float largest_of(const float *values, int count) {
    float largest = 0;
    for (int i = 0; i < count; i++) largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

/* The row as the scheme rounds it. Which way a value goes is decided in float32. */
static void round_row(const struct quantization *quantization, const float *input, int depth, double *out) {
    const enum quant_input scheme = quantization->format.input;
    const float zero = quantization->input_zero;
    float scale = scheme == INPUT_INT8 ? largest_of(input, depth) / 127 : quantization->input_scale;
    for (int k = 0; k < depth; k++) {
        if (scheme == INPUT_MXFP8 && k % MX_BLOCK == 0)
            scale =
                (float)exp2(fmax(ceil(log2(largest_of(input + k, MIN(MX_BLOCK, depth - k)) / 448.0)), -127));
        if (scheme == INPUT_ANY || scale == 0)
            out[k] = input[k];
        else if (scheme == INPUT_MXFP8)
            out[k] = (double)e4m3_to_f32(f32_to_e4m3(input[k] / scale)) * scale;
        else
            out[k] = (fmin(fmax(rintf(input[k] / scale + zero), -128), 127) - zero) * scale;
    }
}

/* How far a level's carrier may move an input, beyond what the scheme does. */
static double carrier_error(const struct drawn_tensor *drawn, const float *input, enum spread spread) {
    const struct quant_format *format = &drawn->quantization.format;
    const double largest = largest_of(input, (int)drawn->source->columns);
    if (spread != SPREAD_ANY) return 0;
    if (format->bits == 0) return drawn->source->dtype == DTYPE_BF16 ? largest * 0x1p-8 : 0;
    if (format->codes == CODES_E4M3 || format->input == INPUT_INT8 || format->input == INPUT_INT8_STATIC)
        return 0;
    if (format->input == INPUT_MXFP8) return format->codes == CODES_E2M1 ? 0 : 1.07 * largest / 254;
    return 1.001 * largest / 254;
}

void add_product(const struct drawn_tensor *drawn, const float *input, enum spread spread,
                 struct outcome *outcomes) {
    const int depth = (int)drawn->source->columns;
    const double moved = carrier_error(drawn, input, spread);
    const double zero_share = 2.0 * fabsf(drawn->quantization.input_zero) * drawn->quantization.input_scale;
    double rounded[MAX_DEPTH];
    round_row(&drawn->quantization, input, depth, rounded);
    for (size_t row = 0; row < drawn->source->rows; row++) {
        const float *weights = drawn->weights + row * depth, *sizes = drawn->sizes + row * depth;
        double size = fabs(outcomes[row].expected), reach = 0;
        for (int k = 0; k < depth; k++) {
            outcomes[row].expected += weights[k] * rounded[k];
            size += fabsf(sizes[k]) * (fabs(rounded[k]) + zero_share + moved);
            reach += fabsf(weights[k]);
        }
        outcomes[row].bound += (2 * depth + 10) * ROUNDING * size + moved * reach + 1e-30;
    }
}
