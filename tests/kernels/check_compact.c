#include <math.h>

#include "kernels/trial.h"

/* One weight in `rarity` is far smaller than the rest: down to a subnormal, or a zero of either sign. */
static float *draw_weights(struct trial *trial, size_t count, int rarity) {
    const int top = DRAW_FROM(trial, -124, -30, -3, 0, 1, 60);
    float *weights = draw_values(trial, count, 1, false);
    for (size_t i = 0; i < count; i++) {
        const int below =
            draw_between(trial, 1, rarity) == 1 ? DRAW_FROM(trial, 13, 14, 15, 16, 17, 40, 400) : 0;
        weights[i] = ldexpf(weights[i], top - below);
    }
    return weights;
}

static float *multiply(struct trial *trial, const struct device_matrix *matrix, const float *input, int rows,
                       struct device_buffer *in, struct device_buffer *out, size_t depth, size_t outputs) {
    float *got = trial_alloc(trial, rows * outputs, sizeof *got);
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        trial->device->ops->write_rows(trial->device, in, count, input + first * depth);
        trial->device->ops->linear(trial->device, count, in, matrix, out);
        read_back(trial, out, count, got + first * outputs);
    }
    return got;
}

/* However a level stores bfloat16 weights, they come back exactly, and give the sums of the same weights in
 * float32. A level that has a compact form must use it when few weights are small. */
void check_compact_panels(struct trial *trial) {
    const int depth = DRAW_FROM(trial, 8, 16, 24, 256, 264, 1032), outputs = DRAW_FROM(trial, 5, 16, 32, 50);
    const int rows = draw_between(trial, 1, 14), rarity = DRAW_FROM(trial, 2, 30, 60, 2000, 2000);
    trial_describe(trial, "%d rows, %d to %d outputs, 1 in %d small", rows, depth, outputs, rarity);
    float *weights = draw_weights(trial, (size_t)outputs * depth, rarity);
    const struct tensor *tensor = make_tensor(trial, weights, outputs, depth, DTYPE_BF16);
    const float *input = draw_values(trial, (size_t)rows * depth, 1, false);

    struct device_matrix *narrow, *wide;
    load_group(trial, &(struct matrix_source){{tensor}, .dtype = DTYPE_BF16, .group_count = 1}, &narrow);
    const bool must_save =
        strncmp(trial->level, "avx", 3) == 0 && rarity > 60 && depth >= 256 && outputs % 32 == 0;
    trial_report(trial, must_save && trial->device->weight_saving < 0.2, 0, 0);
    load_group(trial, &(struct matrix_source){{tensor}, .dtype = DTYPE_F32, .group_count = 1}, &wide);

    struct device_buffer *in = make_buffer(trial, MAX(rows, outputs), depth),
                         *out = make_buffer(trial, rows, outputs);
    reserve_steps(trial, MAX(rows, outputs), (struct head_shape){0});
    const float *got = multiply(trial, narrow, input, rows, in, out, depth, outputs);
    const float *plain = multiply(trial, wide, input, rows, in, out, depth, outputs);
    const bool rounds_inputs = strcmp(trial->level, "avx512-bf16") == 0;
    for (int i = 0; i < rows * outputs; i++) trial_report(trial, rounds_inputs ? 0 : got[i] - plain[i], 0, 0);

    int32_t *tokens = trial_alloc(trial, outputs, sizeof *tokens);
    float *table = trial_alloc(trial, (size_t)outputs * depth, sizeof *table);
    for (int i = 0; i < outputs; i++) tokens[i] = i;
    trial->device->ops->embed(trial->device, &(struct batch){.row_count = outputs, .tokens = tokens}, narrow,
                              1, in);
    read_back(trial, in, outputs, table);
    for (int i = 0; i < outputs * depth; i++) trial_report(trial, table[i], weights[i], 0);
}
