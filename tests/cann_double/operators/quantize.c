#include "operators/quantize.h"

#include "operators/formulas.h"

#include <string.h>

static double largest_of(enum type type) {
    return type_is_float(type) ? type_largest(type) : ldexp(1, type_bits(type) - 1) - 1;
}

static double saturated(enum type type, double value) {
    double most = largest_of(type), least = type_is_float(type) ? -most : -most - 1;
    return value > most ? most : value < least ? least : value;
}

static void store_rounded(const struct tensor *out, int64_t index, double value) {
    tensor_set(out, index, saturated(out->type, type_is_float(out->type) ? value : rint(value)));
}

static float largest_magnitude(const float *values, int64_t count) {
    float largest = 0;
    for (int64_t i = 0; i < count; i++)
        if (isnan(values[i]) || fabsf(values[i]) > largest) largest = fabsf(values[i]);
    return largest;
}

void quantize_row(const float *values, const struct tensor *out, const struct tensor *scales, int64_t row) {
    int64_t width = dim(out, -1);
    float scale = largest_magnitude(values, width) / (float)largest_of(out->type);
    tensor_set(scales, row, scale);
    for (int64_t i = 0; i < width; i++)
        store_rounded(out, row * width + i, scale != 0 ? values[i] / scale : 0);
}

static double block_scale(float largest, enum type type, bool round_up) {
    if (!round_up) return number_rounded(E8M0, ldexp(largest, -ilogb(type_largest(type))));
    float exact = largest / (float)type_largest(type);
    double below = number_rounded(E8M0, exact);
    return below < exact ? 2 * below : below;
}

void quantize_row_mx(const float *values, int64_t block, bool round_scale_up, const struct tensor *out,
                     const struct tensor *scales, int64_t row) {
    int64_t width = dim(out, -1), blocks = 2 * ceil_div(width, 2 * block);
    for (int64_t b = 0; b < blocks; b++) {
        int64_t first = b * block, end = first + block < width ? first + block : width;
        float largest = first < end ? largest_magnitude(values + first, end - first) : 0;
        double scale = block_scale(largest, out->type, round_scale_up);
        tensor_set(scales, row * blocks + b, scale);
        for (int64_t i = first; i < end; i++) store_rounded(out, row * width + i, values[i] / scale);
    }
}

#define QUANTIZED (ONLY(I8) | ONLY(I4) | ONLY(I32) | FP8)

// An INT32 output holds eight INT4 values in each element.
static struct tensor expect_quantized_like(const struct tensor *out, const struct tensor *x) {
    expect_rank(out, rank(x), rank(x));
    struct tensor view = out->type == I32 ? tensor_unpacked(out, rank(out) - 1) : *out;
    expect_shape(&view, x->shape);
    if (view.type == I4) {
        expect_multiple("the last dimension", dim(&view, -1), 2);
        expect(out->contiguous, "%s must be contiguous to hold INT4", out->name);
    }
    return view;
}

#define DYNAMIC_QUANT(X)                                                                                     \
    X(TENSOR, x, HALVES, VIEW)                                                                               \
    X(TENSOR, smoothScales, HALVES, OPTIONAL | STRIDED)                                                      \
    X(TENSOR, yOut, QUANTIZED, VIEW | OUT)                                                                   \
    X(TENSOR, scaleOut, ONLY(F32), VIEW | OUT)
ARGUMENTS(dynamic_quant, DYNAMIC_QUANT);

static void check_dynamic_quant(const struct dynamic_quant *a) {
    expect_rank(a->x, 2, MAX_RANK);
    expect_type(a->smoothScales, ONLY(a->x->type));
    expect_shape(a->smoothScales, SHAPE(dim(a->x, -1)));
    expect_quantized_like(a->yOut, a->x);
    expect_shape(a->scaleOut, shape_without(a->x->shape, -1));
}

static void run_dynamic_quant(const struct dynamic_quant *a) {
    struct tensor out = expect_quantized_like(a->yOut, a->x);
    int64_t width = dim(a->x, -1);
    float *x = tensor_read(a->x);
    for (int64_t i = 0; a->smoothScales && i < a->x->count; i++)
        x[i] *= (float)tensor_get(a->smoothScales, i % width);
    for (int64_t row = 0; row < a->scaleOut->count; row++)
        quantize_row(x + row * width, &out, a->scaleOut, row);
}

OPERATOR(DynamicQuant, dynamic_quant, DYNAMIC_QUANT, check_dynamic_quant, run_dynamic_quant,
         .needs_workspace = true)

#define STATIC_QUANT(X)                                                                                      \
    X(TENSOR, x, FLOATS, VIEW)                                                                               \
    X(TENSOR, scale, FLOATS, STRIDED)                                                                        \
    X(TENSOR, offset, FLOATS, OPTIONAL | STRIDED)                                                            \
    X(FLAG, sqrtMode)                                                                                        \
    X(TEXT, roundMode)                                                                                       \
    X(INT32, dstType)                                                                                        \
    X(INT32, axis)                                                                                           \
    X(TENSOR, y, QUANTIZED, VIEW | OUT)
ARGUMENTS(static_quant, STATIC_QUANT);

typedef double (*rounding)(double);

static rounding expect_rounding(const char *name) {
    static const struct {
        const char *name;
        rounding function;
    } modes[] = {{"round", rint}, {"ceil", ceil}, {"trunc", trunc}, {"floor", floor}};
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        if (strcmp(name, modes[i].name) == 0) return modes[i].function;
    violate(NN_INVALID, "roundMode is '%s', not round, ceil, trunc or floor", name);
}

static void check_static_quant(const struct static_quant *a) {
    int axis = expect_axis(a->x, a->axis);
    expect(axis >= rank(a->x) - 2, "axis must be one of the last two");
    expect(a->dstType == (int)a->y->type, "dstType is %d, but y is %s", a->dstType, type_name(a->y->type));
    expect_rounding(a->roundMode);
    if (type_is_float(a->y->type)) expect_text("roundMode", a->roundMode, "round");
    expect_quantized_like(a->y, a->x);
    int64_t count = a->scale->count == 1 ? 1 : dim(a->x, axis);
    struct shape full = a->x->shape;
    for (int i = 0; i < full.rank; i++) full.dims[i] = i == axis ? count : 1;
    expect_type(a->scale, ONLY(a->x->type));
    expect_either_shape(a->scale, SHAPE(count), full);
    expect_like(a->offset, a->scale);
}

static void run_static_quant(const struct static_quant *a) {
    struct tensor out = expect_quantized_like(a->y, a->x);
    rounding to_whole = expect_rounding(a->roundMode);
    int64_t step = expect_axis(a->x, a->axis) == rank(a->x) - 1 ? 1 : dim(a->x, -1);
    const float *x = tensor_read(a->x), *scales = tensor_read(a->scale),
                *offsets = a->offset ? tensor_read(a->offset) : NULL;
    for (int64_t i = 0; i < out.count; i++) {
        int64_t at = i / step % a->scale->count;
        float value = x[i] * scales[at] * (a->sqrtMode ? scales[at] : 1) + (offsets ? offsets[at] : 0);
        store_rounded(&out, i, type_is_float(out.type) ? value : to_whole(value));
    }
}

OPERATOR(AscendQuantV3, static_quant, STATIC_QUANT, check_static_quant, run_static_quant)

#define MX_QUANT(X)                                                                                          \
    X(TENSOR, x, HALVES, STRIDED)                                                                            \
    X(INT64, axis)                                                                                           \
    X(TEXT, roundMode, 0, OPTIONAL)                                                                          \
    X(INT64, dstType)                                                                                        \
    X(INT64, blocksize)                                                                                      \
    X(INT64, scaleAlg)                                                                                       \
    X(TENSOR, yOut, FP8 | FP4, OUT)                                                                          \
    X(TENSOR, mxscaleOut, ONLY(E8M0), OUT)
ARGUMENTS(mx_quant, MX_QUANT);

static void check_mx_quant(const struct mx_quant *a) {
    bool four_bits = type_in(a->yOut->type, FP4);
    expect(expect_axis(a->x, a->axis) == rank(a->x) - 1, "the double models only the last axis");
    expect_text("roundMode", a->roundMode, "rint");
    expect(a->dstType == a->yOut->type, "dstType is %" PRId64 ", but yOut is %s", a->dstType,
           type_name(a->yOut->type));
    expect_range("blocksize", a->blocksize, 32, 1024);
    expect_multiple("blocksize", a->blocksize, 32);
    expect_range("scaleAlg", a->scaleAlg, 0, !four_bits);
    if (four_bits) expect_multiple("the last dimension", dim(a->x, -1), 2);
    expect_shape(a->yOut, a->x->shape);
    expect_shape(a->mxscaleOut,
                 shape_appended(shape_with(a->x->shape, -1, ceil_div(dim(a->x, -1), 2 * a->blocksize)), 2));
}

static void run_mx_quant(const struct mx_quant *a) {
    int64_t width = dim(a->x, -1);
    const float *x = tensor_read(a->x);
    for (int64_t row = 0; row < a->x->count / width; row++)
        quantize_row_mx(x + row * width, a->blocksize, a->scaleAlg, a->yOut, a->mxscaleOut, row);
}

OPERATOR(DynamicMxQuant, mx_quant, MX_QUANT, check_mx_quant, run_mx_quant, RECENT, .absent_from = CHIP_910)

#define QUANT_PARAM(X)                                                                                       \
    X(TENSOR, scale, ONLY(F32))                                                                              \
    X(TENSOR, offset, ONLY(F32), OPTIONAL)                                                                   \
    X(TENSOR, out, WORDS_64, OUT)
ARGUMENTS(quant_param, QUANT_PARAM);

static void check_quant_param(const struct quant_param *a) {
    expect_rank(a->scale, 1, 2);
    struct shape shape = a->scale->shape;
    if (a->offset) {
        expect_rank(a->offset, 1, 2);
        expect(a->scale->count == dim(a->scale, -1) && a->offset->count == dim(a->offset, -1),
               "with an offset, scale and offset must each be one row");
        if (rank(a->scale) == 1) shape = expect_broadcast(shape, SHAPE(a->offset->count));
        expect_range("the length of offset", a->offset->count, 1, shape_count(shape));
        expect_broadcast(shape, a->offset->shape);
    }
    expect_shape(a->out, shape);
}

static void run_quant_param(const struct quant_param *a) {
    for (int64_t i = 0; i < a->out->count; i++) {
        double scale = tensor_get(a->scale, i % a->scale->count);
        double offset = a->offset ? tensor_get(a->offset, i % a->offset->count) : 0;
        expect_of_data(isfinite(scale) && isfinite(offset), "scale or offset %" PRId64 " is not finite", i);
        uint64_t field = (uint64_t)(int64_t)fmax(-256, fmin(rint(offset), 255)) & 0x1FF;
        tensor_set(a->out, i,
                   (double)((number_encode(F32, scale) & 0xFFFFE000) | field << 37 | UINT64_C(1) << 46));
    }
}

OPERATOR(TransQuantParamV2, quant_param, QUANT_PARAM, check_quant_param, run_quant_param)

#define SWIGLU_QUANT(X)                                                                                      \
    X(TENSOR, x, HALVES | ONLY(I32))                                                                         \
    X(TENSOR, weightScale, ONLY(F32), OPTIONAL)                                                              \
    X(TENSOR, activationScale, ONLY(F32), OPTIONAL)                                                          \
    X(TENSOR, bias, FLOATS | ONLY(I32), OPTIONAL)                                                            \
    X(TENSOR, quantScale, ONLY(F32), OPTIONAL)                                                               \
    X(TENSOR, quantOffset, 0, ABSENT)                                                                        \
    X(TENSOR, groupIndex, ONLY(I64), OPTIONAL)                                                               \
    X(FLAG, activateLeft)                                                                                    \
    X(TEXT, quantMode)                                                                                       \
    X(TENSOR, yOut, ONLY(I8), OUT)                                                                           \
    X(TENSOR, scaleOut, ONLY(F32), OUT)
ARGUMENTS(swiglu_quant, SWIGLU_QUANT);

static int64_t bytes_of(const struct tensor *tensor) {
    return tensor ? tensor->count * type_bits(tensor->type) / 8 : 0;
}

static void expect_row_per_group(const struct tensor *tensor, const struct tensor *groups, int64_t width) {
    expect_shape(tensor, groups ? SHAPE(groups->count, width) : SHAPE(width));
}

static void check_swiglu_quant(const struct swiglu_quant *a) {
    expect_text("quantMode", a->quantMode, "dynamic");
    expect_rank(a->x, 2, MAX_RANK);
    expect_rank(a->groupIndex, 1, 1);
    if (!on_950()) expect_absent(a->groupIndex, "except on the 950");
    int64_t width = dim(a->x, -1);
    expect_multiple("the last dimension", width, 2);
    expect_shape(a->yOut, shape_with(a->x->shape, -1, width / 2));
    expect_shape(a->scaleOut, shape_without(a->x->shape, -1));
    if (a->x->type == I32) {
        expect_present(a->weightScale, "weightScale", "when x is INT32");
    } else {
        expect_absent(a->weightScale, "unless x is INT32");
        expect_absent(a->activationScale, "unless x is INT32");
        expect_absent(a->bias, "unless x is INT32");
    }
    expect_row_per_group(a->weightScale, a->groupIndex, width);
    expect_row_per_group(a->bias, a->groupIndex, width);
    expect_row_per_group(a->quantScale, a->groupIndex, width / 2);
    expect_shape(a->activationScale, on_950() ? a->scaleOut->shape : shape_with(a->x->shape, -1, 1));
    if (on_950()) {
        expect_range("the last dimension of yOut", width / 2, 1, 5120);
        return;
    }
    int64_t bytes = bytes_of(a->weightScale) + bytes_of(a->bias) + bytes_of(a->quantScale) +
                    (bytes_of(a->activationScale) + bytes_of(a->scaleOut)) / 40 +
                    10 * width * type_bits(a->x->type) / 8;
    require(bytes < 192 * 1024, NN_TILING, "a core would need %" PRId64 " bytes, and has 192 KB", bytes);
}

static float dequantized(const struct swiglu_quant *a, int64_t group, int64_t row, int64_t column) {
    int64_t width = dim(a->x, -1);
    double value = tensor_get(a->x, row * width + column),
           bias = a->bias ? tensor_get(a->bias, group * width + column) : 0;
    double scale = a->weightScale ? tensor_get(a->weightScale, group * width + column) : 1;
    if (a->activationScale) scale *= tensor_get(a->activationScale, row);
    return (float)(a->bias && a->bias->type == I32 ? (value + bias) * scale : value * scale + bias);
}

static void run_swiglu_quant(const struct swiglu_quant *a) {
    int64_t half = dim(a->yOut, -1), gate = a->activateLeft ? 0 : half, rows = a->scaleOut->count;
    float *values = scratch(half, sizeof *values);
    if (a->groupIndex) rows = total_of(a->groupIndex, rows);
    for (int64_t row = 0, group = -1, group_end = 0; row < rows; row++) {
        while (row == group_end) {
            group++;
            group_end += a->groupIndex ? tensor_integer(a->groupIndex, group) : rows;
        }
        for (int64_t i = 0; i < half; i++) {
            values[i] =
                silu(dequantized(a, group, row, gate + i)) * dequantized(a, group, row, half - gate + i);
            if (a->quantScale) values[i] *= (float)tensor_get(a->quantScale, group * half + i);
        }
        quantize_row(values, a->yOut, a->scaleOut, row);
    }
}

OPERATOR(DequantSwigluQuant, swiglu_quant, SWIGLU_QUANT, check_swiglu_quant, run_swiglu_quant,
         .absent_from = CHIP_A3, .needs_workspace = true)
