#include "operators/product.h"

#include "nnopbase/loops.h"

#include <math.h>

// The weight is widened a line at a time, along whichever axis is contiguous.
static void multiply_into(float *sums, const float *x, int64_t rows, int64_t row_stride,
                          const struct tensor *weight, bool by_position, float *line) {
    int64_t depth = dim(weight, 0), columns = dim(weight, 1), down = weight->strides[0],
            across = weight->strides[1];
    if (down == 1 || across != 1) {
        for (int64_t n = 0; n < columns; n++) {
            loop_widen(weight->type, weight->data, weight->offset + n * across, down, depth, line);
            for (int64_t m = 0; m < rows; m++)
                sums[m * columns + n] += loop_dot(x + m * row_stride, line, depth, by_position && m % 2);
        }
        return;
    }
    for (int64_t k = 0; k < depth; k++) {
        loop_widen(weight->type, weight->data, weight->offset + k * down, 1, columns, line);
        for (int64_t m = 0; m < rows; m++)
            loop_add_scaled(sums + m * columns, x[m * row_stride + k], line, columns);
    }
}

static float *line_for(const struct tensor *weight) {
    return scratch(dim(weight, 0) + dim(weight, 1), sizeof(float));
}

float *multiply(const struct tensor *x, const struct tensor *weight, bool by_position) {
    float *sums = scratch(dim(x, 0) * dim(weight, 1), sizeof *sums);
    multiply_into(sums, tensor_read(x), dim(x, 0), dim(x, 1), weight, by_position, line_for(weight));
    return sums;
}

// Of a 64-bit scale the hardware uses the top 19 bits of the float in its low word.
static const float *read_scales(const struct tensor *scale) {
    if (!scale) return NULL;
    if (!type_in(scale->type, WORDS_64)) return tensor_read(scale);
    float *values = scratch(scale->count, sizeof *values);
    for (int64_t i = 0; i < scale->count; i++)
        values[i] = (float)number_decode(F32, tensor_bits(scale, i) & 0xFFFFE000);
    return values;
}

static int64_t scale_index(const struct product *p, int64_t group, int64_t n) {
    int64_t columns = dim(p->weight, 1);
    if (p->scheme == MX) return (group / 2 * columns + n) * 2 + group % 2;
    if (p->scheme == BLOCKS) return group * ceil_div(columns, BLOCK) + n / BLOCK;
    return p->scale->count == 1 ? 0 : group * columns + n;
}

static int64_t group_size(const struct product *p) {
    return p->group ? p->group : dim(p->weight, 0);
}

// Each weight is expanded to the type of x before it is multiplied.
static float *weight_only_sums(const struct product *p) {
    int64_t columns = dim(p->weight, 1);
    enum type type = p->x->type;
    float *weights = tensor_read(p->weight);
    const float *scales = read_scales(p->scale), *offsets = read_scales(p->offset);
    for (int64_t k = 0; k < dim(p->weight, 0); k++)
        for (int64_t n = 0, group = k / group_size(p); n < columns; n++) {
            int64_t at = scale_index(p, group, n);
            float *weight = &weights[k * columns + n];
            *weight = (float)number_rounded(type, (*weight + (offsets ? offsets[at] : 0)) * scales[at]);
        }
    struct tensor expanded = tensor_over(weights, p->weight->shape);
    return multiply(p->x, &expanded, false);
}

// The unscaled sums over some rows of the weight. 1024 products of two INT8 values still add up exactly in a
// float.
static void sum_group(const struct product *p, const float *x, int64_t first, int64_t end, double *sums,
                      float *piece, float *line) {
    enum { EXACT_TERMS = 1024 };
    for (int64_t i = 0; i < p->out->count; i++) sums[i] = 0;
    for (; first < end; first += EXACT_TERMS) {
        struct tensor rows =
            tensor_narrowed(p->weight, 0, first, end - first < EXACT_TERMS ? end - first : EXACT_TERMS);
        for (int64_t i = 0; i < p->out->count; i++) piece[i] = 0;
        multiply_into(piece, x + first, dim(p->x, 0), dim(p->x, 1), &rows, false, line);
        for (int64_t i = 0; i < p->out->count; i++) sums[i] += piece[i];
    }
}

static bool has_integer_bias(const struct product *p) {
    return p->bias && p->bias->type == I32;
}

static bool scales_tokens_by_group(const struct product *p) {
    return p->scheme == MX || p->scheme == BLOCKS;
}

static double *scaled_sums(const struct product *p) {
    int64_t rows = dim(p->x, 0), depth = dim(p->x, 1), columns = dim(p->weight, 1), size = group_size(p);
    float *x = tensor_read(p->x), *piece = scratch(rows * columns, sizeof *piece),
          *line = line_for(p->weight);
    for (int64_t i = 0; p->scheme == W4A8 && i < p->x->count; i++) x[i] -= 8;
    const float *scales = p->out->type == I32 ? NULL : read_scales(p->scale);
    const float *token_scales = scales_tokens_by_group(p) ? tensor_read(p->token_scale) : NULL;
    double *sums = scratch(rows * columns, sizeof *sums), *totals = scratch(rows * columns, sizeof *totals);
    for (int64_t group = 0, first = 0; first < depth; group++, first += size) {
        sum_group(p, x, first, first + size < depth ? first + size : depth, sums, piece, line);
        for (int64_t m = 0; m < rows; m++) {
            double factor = token_scales ? token_scales[m * (p->token_scale->count / rows) + group] : 1;
            for (int64_t n = 0; n < columns; n++) {
                double sum = sums[m * columns + n] + (has_integer_bias(p) ? tensor_get(p->bias, n) : 0);
                totals[m * columns + n] += sum * factor * (scales ? scales[scale_index(p, group, n)] : 1);
            }
        }
    }
    return totals;
}

static double entry_or_only(const struct tensor *tensor, int64_t index) {
    return tensor_get(tensor, tensor->count == 1 ? 0 : index);
}

// An INT8 result is shifted by the offset, or by the nine bits that TransQuantParam put in the scale.
static double requantized(const struct product *p, double value, int64_t n) {
    int64_t field = (int64_t)(tensor_bits(p->scale, p->scale->count == 1 ? 0 : n) >> 37 & 0x1FF);
    double offset = p->offset ? entry_or_only(p->offset, n) : (double)((field ^ 0x100) - 0x100);
    return fmax(INT8_MIN, fmin(rint(value + offset), INT8_MAX));
}

static void run_quantized(const struct product *p) {
    int64_t columns = dim(p->out, 1);
    const double *totals = scaled_sums(p);
    for (int64_t m = 0; m < dim(p->out, 0); m++) {
        double factor = p->token_scale && !scales_tokens_by_group(p) ? entry_or_only(p->token_scale, m) : 1;
        double x_sum = 0;
        for (int64_t k = 0; p->scheme == W4A8 && p->offset && k < dim(p->x, 1); k++)
            x_sum += tensor_get(p->x, m * dim(p->x, 1) + k);
        for (int64_t n = 0; n < columns; n++) {
            double value = totals[m * columns + n];
            if (p->correction) value += tensor_get(p->correction, n);
            if (p->scheme == W4A8 && p->offset) value += x_sum * tensor_get(p->offset, n);
            value *= factor;
            if (p->bias && !has_integer_bias(p)) value += tensor_get(p->bias, n);
            tensor_set(p->out, m * columns + n, p->out->type == I8 ? requantized(p, value, n) : value);
        }
    }
}

void product_run(const struct product *p) {
    if (p->scheme != PLAIN && p->scheme != WEIGHT_ONLY) {
        run_quantized(p);
        return;
    }
    float *sums = p->scheme == PLAIN ? multiply(p->x, p->weight, false) : weight_only_sums(p);
    for (int64_t i = 0; p->bias && i < p->out->count; i++)
        sums[i] += (float)tensor_get(p->bias, i % dim(p->out, 1));
    tensor_write(p->out, sums);
}

static bool fits(const struct tensor *tensor, uint64_t types) {
    return tensor ? type_in(tensor->type, types) : (types & NONE) != 0;
}

static const char *type_text(const struct tensor *tensor) {
    return tensor ? type_name(tensor->type) : "NULL";
}

enum scheme expect_form(const struct form *forms, size_t count, const struct product *p) {
    for (const struct form *form = forms; form < forms + count; form++)
        if (form->chips & settings.chip && fits(p->x, form->x) && fits(p->weight, form->weight) &&
            fits(p->scale, form->scale) && fits(p->token_scale, form->token_scale) &&
            fits(p->bias, form->bias) && fits(p->out, form->out))
            return form->scheme;
    violate(NN_INVALID,
            "%s has no form with x %s, weight %s, weight scale %s, token scale %s, bias %s and out %s",
            settings.soc_name, type_text(p->x), type_text(p->weight), type_text(p->scale),
            type_text(p->token_scale), type_text(p->bias), type_text(p->out));
}

bool is_column_major(const struct tensor *tensor) {
    return tensor->strides[rank(tensor) - 1] != 1 && tensor->strides[rank(tensor) - 2] == 1;
}

struct tensor expect_matrix(const struct tensor *tensor) {
    int axis = rank(tensor) - (is_column_major(tensor) ? 2 : 1);
    struct tensor matrix = tensor->type == I32 ? tensor_unpacked(tensor, axis) : *tensor;
    expect(on_950() || dim(&matrix, axis) <= UINT16_MAX,
           "the contiguous axis of %s has %" PRId64 " elements, more than 65535", tensor->name,
           dim(&matrix, axis));
    expect(type_bits(matrix.type) > 4 || (dim(&matrix, axis) % 2 == 0 && matrix.offset % 2 == 0),
           "the rows of %s must be whole bytes", tensor->name);
    return matrix;
}
