/* The operations that work on one row at a time. */
#include <math.h>

#include "device/cpu/levels.h"
#include "kernels/trial.h"

static const float EPSILON = 1e-5f;

/* In place. A NULL weight leaves the values as they are. */
static void normalize(double *values, const float *weight, int count) {
    double squares = 0;
    for (int i = 0; weight && i < count; i++) squares += values[i] * values[i];
    for (int i = 0; weight && i < count; i++) values[i] *= weight[i] / sqrt(squares / count + EPSILON);
}

static double norm_error(int count) {
    return (count / 2.0 + 8) * ROUNDING;
}

void check_add_norm(struct trial *trial) {
    const int rows = draw_between(trial, 1, 40),
              width = DRAW_FROM(trial, 1, 3, 7, 8, 9, 15, 16, 17, 33, 100, 577, 1031);
    const bool adds = draw_between(trial, 0, 2) > 0;
    const float scale = DRAW_FROM(trial, 0, 1, 1, 1000) + 1e-3f;
    const float *stream = draw_values(trial, (size_t)rows * width, scale, false);
    const float *deltas = draw_values(trial, (size_t)rows * width, scale, false);
    const float delta_scale = (float)DRAW_FROM(trial, 1, 4) / 4, gain = (float)DRAW_FROM(trial, 1, 6) / 6;
    float *weight = draw_values(trial, width, 2, false);
    trial_describe(trial, "%d rows of %d%s", rows, width, adds ? ", adding" : "");

    const struct device_vector *vector = make_vector(trial, weight, width);
    struct device_buffer *residual = make_buffer(trial, rows, width),
                         *delta = make_buffer(trial, rows, width);
    struct device_buffer *out = make_buffer(trial, rows, width);
    float *sums = trial_alloc(trial, (size_t)rows * width, sizeof *sums),
          *got = trial_alloc(trial, (size_t)rows * width, sizeof *got);
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        const size_t at = (size_t)first * width;
        trial->device->ops->write_rows(trial->device, residual, count, stream + at);
        trial->device->ops->write_rows(trial->device, delta, count, deltas + at);
        trial->device->ops->add_norm(trial->device, count,
                                     &(struct add_norm_op){residual, adds ? delta : NULL, delta_scale, vector,
                                                           EPSILON, gain, out, NULL});
        read_back(trial, residual, count, sums + at);
        read_back(trial, out, count, got + at);
    }

    double *formula = trial_alloc(trial, width, sizeof *formula);
    for (size_t at = 0; at < (size_t)rows * width; at += width) {
        for (int i = 0; i < width; i++) {
            formula[i] = adds ? stream[at + i] + deltas[at + i] * delta_scale : stream[at + i];
            trial_report(trial, sums[at + i], formula[i], 0);
        }
        normalize(formula, weight, width);
        for (int i = 0; i < width; i++)
            trial_report(trial, got[at + i], formula[i] * gain, norm_error(width) * fabs(formula[i]) * gain);
    }
}

static void report_head(struct trial *trial, const struct split_qkv_op *op, const float *input,
                        const float *weight, const float *angles, const float *got) {
    const int size = op->shape.key_size, pairs = op->rotary_size / 2;
    double *head = trial_alloc(trial, size, sizeof *head);
    for (int i = 0; i < size; i++) head[i] = input[i];
    normalize(head, weight, size);
    for (int i = 0; i < size; i++) {
        double own = head[i], other = 0;
        if (i < op->rotary_size) {
            const bool second = op->interleaved ? i % 2 : i >= pairs;
            const int pair = op->interleaved ? i / 2 : i % pairs, distance = op->interleaved ? 1 : pairs;
            own *= angles[pair];
            other = angles[pairs + pair] * (second ? head[i - distance] : -head[i + distance]);
        }
        trial_report(trial, got[i], own + other,
                     (norm_error(size) + 3 * ROUNDING) * (fabs(own) + fabs(other)));
    }
}

/* Without a cache, so that keys and values can be read back. The attention cases store through one. */
void check_split_qkv(struct trial *trial) {
    const int rows = draw_between(trial, 1, 12), kv_heads = draw_between(trial, 1, 3);
    const int size =
        draw_between(trial, 0, 1) ? 2 * draw_between(trial, 1, 40) : DRAW_FROM(trial, 64, 80, 96, 128, 192);
    const struct head_shape shape = {kv_heads * draw_between(trial, 1, 3), kv_heads, size,
                                     draw_between(trial, 1, 40), false};
    const int widths[] = {shape.heads * size, kv_heads * size, kv_heads * shape.value_size},
              width = widths[0] + widths[1] + widths[2];
    const int rotary = draw_between(trial, 0, 1) ? size : 2 * draw_between(trial, 1, size / 2);
    const bool normed = draw_between(trial, 0, 1), interleaved = draw_between(trial, 0, 1);
    const float *input = draw_values(trial, (size_t)rows * width, 4, false),
                *angles = draw_values(trial, (size_t)rows * rotary, 1, false);
    float *weights[] = {normed ? draw_values(trial, size, 2, false) : NULL,
                        normed ? draw_values(trial, size, 2, false) : NULL};
    trial_describe(trial, "%d rows, %d/%d heads of %d, rotary %d%s%s", rows, shape.heads, kv_heads, size,
                   rotary, interleaved ? ", interleaved" : "", normed ? ", normed" : "");

    struct device_buffer *qkv = make_buffer(trial, rows, width),
                         *angle_rows = make_buffer(trial, rows, rotary), *outs[3];
    float *got[3];
    for (int i = 0; i < 3; i++) {
        outs[i] = make_buffer(trial, rows, widths[i]);
        got[i] = trial_alloc(trial, (size_t)rows * widths[i], sizeof(float));
    }
    const struct split_qkv_op op = {shape,
                                    qkv,
                                    normed ? make_vector(trial, weights[0], size) : NULL,
                                    normed ? make_vector(trial, weights[1], size) : NULL,
                                    EPSILON,
                                    angle_rows,
                                    rotary,
                                    interleaved,
                                    outs[0],
                                    {.keys = outs[1], .values = outs[2]}};
    reserve_steps(trial, rows, shape);
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        trial->device->ops->write_rows(trial->device, qkv, count, input + (size_t)first * width);
        trial->device->ops->write_rows(trial->device, angle_rows, count, angles + (size_t)first * rotary);
        trial->device->ops->split_qkv(trial->device, &(struct batch){.row_count = count}, &op);
        for (int i = 0; i < 3; i++) read_back(trial, outs[i], count, got[i] + (size_t)first * widths[i]);
    }

    for (size_t row = 0; row < (size_t)rows; row++) {
        const float *in = input + row * width;
        for (int part = 0; part < 2; part++)
            for (int at = 0; at < widths[part]; at += size, in += size)
                report_head(trial, &op, in, weights[part], angles + row * rotary,
                            got[part] + row * widths[part] + at);
        for (int i = 0; i < widths[2]; i++) trial_report(trial, got[2][row * widths[2] + i], in[i], 0);
    }
}

/* What the cache stores is rounded exactly, and is finite whatever came in. */
void check_narrowing(struct trial *trial) {
    static const float extremes[] = {NAN, INFINITY, -INFINITY, FLT_MAX, 65520, -1e6f, 6e-8f, -3e-5f, 0};
    const enum dtype dtype = draw_kv_dtype(trial);
    const int count = draw_between(trial, 1, 70);
    float *values = draw_values(trial, count, 300, false);
    for (int i = 0; i < count; i += 3) values[i] = extremes[draw_between(trial, 0, COUNT_OF(extremes) - 1)];
    trial_describe(trial, "%d values to %s", count, dtype_name(dtype));

    ud_error error;
    struct cpu_kernels kernels;
    void *stored = trial_alloc(trial, count, dtype_size(dtype));
    must(cpu_level_choose(trial->level, &kernels, &error), &error);
    kernels.kv[dtype].narrow(stored, values, count);
    for (int i = 0; i < count; i++) {
        union {
            float whole;
            uint16_t half;
        } rounded;
        dtype_set(dtype, &rounded, 0, fmaxf(fminf(values[i], kv_limit(dtype)), -kv_limit(dtype)));
        trial_report(trial, dtype_get(dtype, stored, i), dtype_get(dtype, &rounded, 0), 0);
    }
}
