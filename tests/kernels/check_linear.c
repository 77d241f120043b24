#include <math.h>

#include "kernels/trial.h"

/* A matrix's parts, stacked as floats. */
struct stacked {
    struct matrix_source source;
    float *weights, *bias;
    int rows, depth;
};

static struct stacked draw_matrix(struct trial *trial, bool gated) {
    struct stacked matrix = {.depth = DRAW_FROM(trial, 1, 2, 3, 4, 5, 7, 16, 31, 33, 64, 127, 130, 259, 577)};
    const int parts = gated ? 2 : draw_between(trial, 1, MAX_MATRIX_PARTS);
    int part_rows[MAX_MATRIX_PARTS];
    for (int part = 0; part < parts; part++) {
        part_rows[part] =
            gated && part ? part_rows[0] : DRAW_FROM(trial, 1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 50);
        matrix.rows += part_rows[part];
    }
    matrix.source.dtype = draw_between(trial, 0, DTYPE_COUNT - 1);
    matrix.source.activation = gated ? ACTIVATION_SWIGLU : ACTIVATION_NONE;
    /* Short values are the same in every type, so they also check conversion at load. */
    const bool convert = draw_between(trial, 0, 3) == 0, biased = draw_between(trial, 0, 1);
    matrix.weights = draw_values(trial, (size_t)matrix.rows * matrix.depth, 1, convert);
    matrix.bias = draw_values(trial, matrix.rows, 1, false);

    for (int part = 0, first = 0; part < parts; first += part_rows[part++]) {
        enum dtype stored =
            convert ? (enum dtype)draw_between(trial, 0, DTYPE_COUNT - 1) : matrix.source.dtype;
        float *weights = matrix.weights + (size_t)first * matrix.depth;
        matrix.source.weights[part] = make_tensor(trial, weights, part_rows[part], matrix.depth, stored);
        if (biased && draw_between(trial, 0, 3))
            matrix.source.biases[part] = make_tensor(trial, matrix.bias + first, 1, part_rows[part], stored);
        else
            memset(matrix.bias + first, 0, part_rows[part] * sizeof(float));
    }
    return matrix;
}

static struct device_matrix *load(struct trial *trial, const struct stacked *matrix) {
    ud_error error;
    return must(trial->device->ops->load_matrix(trial->device, &matrix->source, &error), &error);
}

/* `input_rounding` is the relative error with which a level may take the inputs. */
static struct outcome dot(const struct stacked *matrix, int row, const float *input, double input_rounding) {
    double sum = matrix->bias[row], size = fabs(sum);
    for (int k = 0; k < matrix->depth; k++) {
        double term = (double)matrix->weights[(size_t)row * matrix->depth + k] * input[k];
        sum += term;
        size += fabs(term);
    }
    return (struct outcome){.expected = sum,
                            .bound = ((matrix->depth + 2) * ROUNDING + input_rounding) * size};
}

/* SiLU's slope is at most 1.1. The last term is for gates so negative that exp is cut off. */
static struct outcome swiglu(struct outcome gate, struct outcome up) {
    double silu = gate.expected / (1 + exp(-gate.expected)),
           silu_bound = 1.1 * gate.bound + 16 * ROUNDING * fabs(silu) + 1e-30;
    return (struct outcome){.expected = silu * up.expected,
                            .bound = silu_bound * (fabs(up.expected) + up.bound) + fabs(silu) * up.bound};
}

void check_linear(struct trial *trial) {
    const bool gated = draw_between(trial, 0, 2) == 0, short_inputs = draw_between(trial, 0, 3) > 0;
    const struct stacked matrix = draw_matrix(trial, gated);
    const int rows = draw_between(trial, 0, 9) ? draw_between(trial, 1, 26) : draw_between(trial, 140, 160);
    const int outputs = matrix.rows / (gated ? 2 : 1), depth = matrix.depth;
    const float *input =
        draw_values(trial, (size_t)rows * depth, (float)DRAW_FROM(trial, 1, 1, 64), short_inputs);
    trial_describe(trial, "%d rows of %d to %d outputs, %s%s", rows, depth, outputs,
                   dtype_name(matrix.source.dtype), gated ? ", gated" : "");

    const struct device_matrix *packed = load(trial, &matrix);
    struct device_buffer *in = make_buffer(trial, rows, depth), *out = make_buffer(trial, rows, outputs);
    float *got = trial_alloc(trial, (size_t)rows * outputs, sizeof *got);
    reserve_steps(trial, rows, (struct head_shape){1, 1, 2, 2});
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        trial->device->ops->write_rows(trial->device, in, count, input + (size_t)first * depth);
        trial->device->ops->linear(trial->device, count, in, packed, out);
        read_back(trial, out, count, got + (size_t)first * outputs);
    }

    const double input_rounding = matrix.source.dtype == DTYPE_BF16 && !short_inputs ? 0x1p-8 : 0;
    for (int i = 0; i < rows * outputs; i++) {
        struct outcome formula = {0};
        const float *row = input + (size_t)(i / outputs) * depth;
        if (trial->wants_formula) formula = dot(&matrix, i % outputs, row, input_rounding);
        if (trial->wants_formula && gated)
            formula = swiglu(formula, dot(&matrix, outputs + i % outputs, row, input_rounding));
        trial_report(trial, got[i], formula.expected, formula.bound);
    }
}

/* Every row of a packed matrix comes back exactly. */
void check_embedding(struct trial *trial) {
    const struct stacked matrix = draw_matrix(trial, false);
    trial_describe(trial, "%d tokens of %d, %s", matrix.rows, matrix.depth, dtype_name(matrix.source.dtype));
    int32_t *tokens = trial_alloc(trial, matrix.rows, sizeof *tokens);
    for (int i = 0; i < matrix.rows; i++) tokens[i] = matrix.rows - 1 - i;

    struct device_buffer *reversed = make_buffer(trial, matrix.rows, matrix.depth);
    struct device_buffer *out = make_buffer(trial, matrix.rows, matrix.depth);
    float *got = trial_alloc(trial, (size_t)matrix.rows * matrix.depth, sizeof *got);
    trial->device->ops->embed(trial->device, &(struct batch){.row_count = matrix.rows, .tokens = tokens},
                              load(trial, &matrix), reversed);
    trial->device->ops->gather_rows(trial->device, reversed, tokens, matrix.rows, out);
    read_back(trial, out, matrix.rows, got);
    for (int i = 0; i < matrix.rows * matrix.depth; i++) trial_report(trial, got[i], matrix.weights[i], 0);
}
