/* The image encoders' operations, with and without leave to round to 16 bits. */
#include <math.h>

#include "device/cpu/kernels.h"
#include "kernels/trial.h"

static const float EPSILON = 1e-6f;

static struct device_buffer *filled_buffer(struct trial *trial, int rows, int width, const float *values) {
    struct device_buffer *buffer = make_buffer(trial, rows, width);
    trial->device->ops->write_rows(trial->device, buffer, rows, values);
    return buffer;
}

static void report_layer_norm(struct trial *trial, const float *sums, const float *weight, const float *bias,
                              int width, const float *got) {
    double mean = 0, variance = 0, largest = 0;
    for (int i = 0; i < width; i++) mean += sums[i] / (double)width;
    for (int i = 0; i < width; i++) {
        variance += (sums[i] - mean) * (sums[i] - mean) / width;
        largest = fmax(largest, fabsf(sums[i]));
    }
    const double deviation = sqrt(variance + EPSILON), error = (width / 2.0 + 8) * ROUNDING;
    for (int i = 0; i < width; i++) {
        const double normal = (sums[i] - mean) / deviation;
        trial_report(
            trial, got[i], normal * weight[i] + bias[i],
            error * (fabsf(weight[i]) * (1 + fabs(normal)) * (1 + largest / deviation) + fabsf(bias[i])));
    }
}

void check_layer_norm(struct trial *trial) {
    const int rows = draw_between(trial, 1, 20), width = DRAW_FROM(trial, 2, 7, 8, 9, 16, 17, 100, 768, 1031);
    const bool adds = draw_between(trial, 0, 1);
    const size_t count = (size_t)rows * width;
    const float shift = (float)DRAW_FROM(trial, 0, 1, 30);
    float *stream = draw_values(trial, count, 1, false), *deltas = draw_values(trial, count, 1, false);
    float *weight = draw_values(trial, width, 2, false), *bias = draw_values(trial, width, 1, false);
    trial_describe(trial, "%d rows of %d around %g%s", rows, width, shift, adds ? ", adding" : "");
    for (size_t i = 0; i < count; i++) stream[i] += shift;

    struct device_buffer *residual = make_buffer(trial, rows, width), *out = make_buffer(trial, rows, width);
    struct layer_norm_op op = {residual, adds ? out : NULL, make_vector(trial, weight, width),
                               NULL,     EPSILON,           out};
    op.bias = make_vector(trial, bias, width);
    float *sums = trial_alloc(trial, count, sizeof *sums), *got = trial_alloc(trial, count, sizeof *got);
    for (int first = 0, some; (some = trial_chunk(trial, rows - first)); first += some) {
        const size_t at = (size_t)first * width;
        trial->device->ops->write_rows(trial->device, residual, some, stream + at);
        trial->device->ops->write_rows(trial->device, out, some, deltas + at);
        trial->device->ops->vision->layer_norm(trial->device, some, &op);
        read_back(trial, residual, some, sums + at);
        read_back(trial, out, some, got + at);
    }
    for (size_t i = 0; i < count; i++)
        trial_report(trial, sums[i], adds ? stream[i] + deltas[i] : stream[i], 0);
    for (size_t at = 0; at < count; at += width)
        report_layer_norm(trial, sums + at, weight, bias, width, got + at);
}

void check_gelu(struct trial *trial) {
    const int rows = draw_between(trial, 1, 9), width = DRAW_FROM(trial, 1, 7, 16, 33, 301);
    const enum gelu_kind kind = trial->number % GELU_KIND_COUNT;
    const float reach = (float)DRAW_FROM(trial, 1, 4, 8, 1000);
    const float *in = draw_values(trial, (size_t)rows * width, reach, false);
    float *got = trial_alloc(trial, (size_t)rows * width, sizeof *got);
    trial_describe(trial, "kind %d, %d rows of %d within %g", kind, rows, width, reach);
    struct device_buffer *buffer = filled_buffer(trial, rows, width, in);
    trial->device->ops->vision->gelu(trial->device, rows, kind, buffer);
    read_back(trial, buffer, rows, got);
    for (int i = 0; i < rows * width; i++) {
        const double x = in[i];
        const double share = kind == GELU_ERF    ? (1 + erf(x / sqrt(2))) / 2
                             : kind == GELU_TANH ? (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2
                                                 : 1 / (1 + exp(-1.702 * x));
        trial_report(trial, got[i], x * share, 8 * ROUNDING * fabs(x));
    }
}

/* Rotates rows, and places them among others. */
void check_patch_rows(struct trial *trial) {
    const int rows = draw_between(trial, 1, 20), heads = draw_between(trial, 1, 3),
              first = draw_between(trial, 0, 5);
    const int size = DRAW_FROM(trial, 4, 20, 64, 72), pairs = size / 2, width = 3 * heads * size,
              tall = rows + 7;
    const float *in = draw_values(trial, (size_t)rows * width, 1, false);
    const float *angles = draw_values(trial, (size_t)rows * size, 1, false);
    const float *others = draw_values(trial, (size_t)tall * width, 1, false);
    float *got = trial_alloc(trial, (size_t)tall * width, sizeof *got);
    trial_describe(trial, "%d rows of %d heads of %d, from row %d", rows, heads, size, first);
    struct device_buffer *qkv = filled_buffer(trial, rows, width, in),
                         *all = filled_buffer(trial, tall, width, others);
    trial->device->ops->vision->rotate_patches(trial->device, rows, heads,
                                               filled_buffer(trial, rows, size, angles), qkv);
    trial->device->ops->vision->place_rows(trial->device, rows, qkv, all, first);
    read_back(trial, all, tall, got);
    for (int at = 0; at < tall * width; at++) {
        const int row = at / width - first, own = at - first * width, pair = at % size % pairs;
        if (row < 0 || row >= rows || at % width >= 2 * heads * size) {
            trial_report(trial, got[at], row < 0 || row >= rows ? others[at] : in[own], 0);
            continue;
        }
        const double other = at % size < pairs ? -in[own + pairs] : in[own - pairs];
        trial_report(trial, got[at],
                     (double)in[own] * angles[row * size + pair] + other * angles[row * size + pairs + pair],
                     6 * ROUNDING);
    }
}

/* ---- Products ---- */

static double length_of(const float *values, int count) {
    double squares = 0;
    for (int i = 0; i < count; i++) squares += (double)values[i] * values[i];
    return sqrt(squares);
}

struct estimate {
    double value, bound;
};

/* Where both sides are rounded to int16, each is off by half a step, of which its scale's run is 32,767 long.
 */
static struct estimate dot(const float *a, const float *b, int count, double a_length, double b_length) {
    const double a_error = 0.51 * a_length / INT16_MAX, b_error = 0.51 * b_length / INT16_MAX;
    struct estimate sum = {0};
    for (int i = 0; i < count; i++) {
        sum.value += (double)a[i] * b[i];
        sum.bound += (count + 8) * ROUNDING * fabs((double)a[i] * b[i]) + fabsf(a[i]) * b_error +
                     fabsf(b[i]) * a_error + a_error * b_error;
    }
    return sum;
}

static bool draw_rounding(struct trial *trial) {
    const bool rounds = draw_between(trial, 0, 2) > 0;
    if (rounds) trial->device->ops->vision->dedicate(trial->device, true);
    return rounds;
}

/* Equal values make the largest sum that a run can have, and an outlier the coarsest steps. */
static void make_extreme(struct trial *trial, float *values, size_t count, int shape) {
    for (size_t i = 0; shape == 1 && i < count; i++) values[i] = values[0];
    if (shape == 2) values[draw_between(trial, 0, (int)count - 1)] = -512;
    if (shape == 3) memset(values, 0, count / 2 * sizeof *values);
}

void check_rounded_linear(struct trial *trial) {
    const int rows = DRAW_FROM(trial, 1, 5, 6, 13, 50), outputs = DRAW_FROM(trial, 1, 15, 16, 33, 70);
    const int depth = DRAW_FROM(trial, 1, 2, 7, 10, 127, 128, 129, 256, 391),
              shape = draw_between(trial, 0, 5);
    float *in = draw_values(trial, (size_t)rows * depth, 4, false),
          *bias = draw_values(trial, outputs, 1, false);
    float *weights = draw_values(trial, (size_t)outputs * depth, 1, false);
    make_extreme(trial, in, (size_t)rows * depth, shape);
    make_extreme(trial, weights, (size_t)outputs * depth, shape);
    trial_describe(trial, "%d rows, %d x %d, of shape %d", rows, outputs, depth, shape);

    trial->device->ops->vision->dedicate(trial->device, true);
    struct device_matrix *matrix;
    const struct matrix_source source = {.weights = {make_tensor(trial, weights, outputs, depth, DTYPE_F16)},
                                         .biases = {make_tensor(trial, bias, 1, outputs, DTYPE_F32)},
                                         .dtype = DTYPE_F16,
                                         .group_count = 1};
    load_group(trial, &source, &matrix);
    struct device_buffer *input = make_buffer(trial, rows, depth), *out = make_buffer(trial, rows, outputs);
    float *got = trial_alloc(trial, (size_t)rows * outputs, sizeof *got);
    reserve_steps(trial, rows, (struct head_shape){0});
    for (int first = 0, some; (some = trial_chunk(trial, rows - first)); first += some) {
        trial->device->ops->write_rows(trial->device, input, some, in + (size_t)first * depth);
        trial->device->ops->linear(trial->device, some, input, matrix, out);
        read_back(trial, out, some, got + (size_t)first * outputs);
    }
    for (int at = 0; at < rows * outputs; at++) {
        struct estimate sum = {bias[at % outputs], (depth + 8) * ROUNDING};
        for (int first = 0; trial->wants_formula && first < depth; first += PAIR_RUN) {
            const float *a = in + at / outputs * depth + first, *b = weights + at % outputs * depth + first;
            const int count = MIN(depth - first, PAIR_RUN);
            const struct estimate run = dot(a, b, count, length_of(a, count), length_of(b, count));
            sum = (struct estimate){sum.value + run.value, sum.bound + run.bound};
        }
        trial_report(trial, got[at], sum.value, sum.bound);
    }
}

/* ---- Attention ---- */

struct patch_case {
    struct patch_attention_op op;
    bool rounds;
    float *qkv, *offsets;
    double longest, largest; /* at least the length of any key or offset, and the size of any value */
};

static struct estimate logit_of(const struct patch_case *given, const float *query, const float *key,
                                int from, int to) {
    const int size = given->op.head_size, side = given->op.grid_side;
    const double own = given->rounds ? length_of(query, size) : 0, other = given->rounds ? given->longest : 0;
    struct estimate sum = dot(query, key, size, own, other);
    sum = (struct estimate){sum.value / sqrt(size), sum.bound / sqrt(size)};
    for (int axis = 0; side && axis < 2; axis++) {
        const int offset =
            side - 1 + (axis ? 2 * side - 1 + from % side - to % side : from / side - to / side);
        const struct estimate term = dot(query, given->offsets + offset * size, size, own, other / 8);
        sum = (struct estimate){sum.value + term.value, sum.bound + term.bound};
    }
    return sum;
}

static void report_query(struct trial *trial, const struct patch_case *given, int row, int head,
                         const float *got) {
    const struct patch_attention_op *op = &given->op;
    const size_t size = op->head_size, part = op->heads * size, width = 3 * part;
    const float *first = given->qkv + (size_t)(row - row % op->length) * width + head * size;
    double sums[MAX_PATCH_HEAD_SIZE] = {0}, total = 0, top = 0, logit_error = 0;
    for (int key = 0; trial->wants_formula && key < op->length; key++) {
        const struct estimate logit = logit_of(given, first + row % op->length * width,
                                               first + key * width + part, row % op->length, key);
        const double weight = exp(logit.value);
        total += weight;
        top = fmax(top, weight);
        logit_error = fmax(logit_error, logit.bound);
        for (size_t i = 0; i < size; i++) sums[i] += weight * first[key * width + 2 * part + i];
    }
    /* A rounded weight is off by up to a unit, in which its block's largest is TOP_WEIGHT. */
    const double rounding = fmin(op->length * top / total, KEY_BLOCK) / TOP_WEIGHT + 0.5 / TOP_VALUE;
    const double error =
        2 * expm1(logit_error) + (op->length + 64) * ROUNDING + (given->rounds ? 2 * rounding : 0);
    for (size_t i = 0; i < size; i++) trial_report(trial, got[i], sums[i] / total, error * given->largest);
}

static struct patch_case draw_patch_case(struct trial *trial) {
    const int side = DRAW_FROM(trial, 0, 0, 0, 1, 3, 5, 14, 20),
              sequences = side > 14 ? 1 : DRAW_FROM(trial, 1, 1, 2);
    const int length = side ? side * side : DRAW_FROM(trial, 1, 2, 17, 95, 96, 97, 193, 401);
    const int size = length > 200   ? DRAW_FROM(trial, 3, 8)
                     : length > 100 ? DRAW_FROM(trial, 7, 20)
                                    : DRAW_FROM(trial, 1, 21, 64, 72);
    const int heads = length > 100 ? 1 : draw_between(trial, 1, 3), shape = draw_between(trial, 0, 3) == 0;
    const float reach = (float)DRAW_FROM(trial, 1, 2, 4) / 2;
    const size_t count = (size_t)sequences * length * 3 * heads * size;
    struct patch_case given = {.op = {.heads = heads,
                                      .head_size = size,
                                      .sequences = sequences,
                                      .length = length,
                                      .grid_side = side},
                               .qkv = draw_values(trial, count, reach, false),
                               .longest = reach * sqrt(size),
                               .largest = reach};
    given.offsets = draw_values(trial, (size_t)(4 * side + 1) * size, reach / 8, false);
    given.rounds = draw_rounding(trial);
    make_extreme(trial, given.qkv, count, shape);
    trial_describe(trial, "%d x %d patches, side %d, %d heads of %d, within %g%s%s", sequences, length, side,
                   heads, size, reach, shape ? ", all equal" : "", given.rounds ? ", rounding" : "");
    return given;
}

void check_patch_attention(struct trial *trial) {
    struct patch_case given = draw_patch_case(trial);
    struct patch_attention_op *op = &given.op;
    const int rows = op->sequences * op->length, width = op->heads * op->head_size;
    const int unit = op->sequences > 1 ? op->length : op->grid_side ? op->grid_side : 1;
    float *got = trial_alloc(trial, (size_t)rows * width, sizeof *got);
    op->qkv = filled_buffer(trial, rows, 3 * width, given.qkv);
    op->offsets =
        op->grid_side ? filled_buffer(trial, 4 * op->grid_side - 2, op->head_size, given.offsets) : NULL;
    op->out = make_buffer(trial, rows, width);
    reserve_steps(trial, rows, (struct head_shape){0});
    for (; (op->query_count = unit * trial_chunk(trial, (op->length - op->first_query) / unit));
         op->first_query += op->query_count) {
        trial->device->ops->vision->attend_patches(trial->device, op);
        read_back(trial, op->out, op->sequences * op->query_count, got + (size_t)op->first_query * width);
    }
    for (int at = 0; at < rows * op->heads; at++)
        report_query(trial, &given, at / op->heads, at % op->heads, got + (size_t)at * op->head_size);
}
