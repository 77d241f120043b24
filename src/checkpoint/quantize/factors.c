#include "checkpoint/quantize/factors.h"

#include <math.h>
#include <stdlib.h>

#define LEAST_FACTOR 0.5f
#define MASSIVE_SQUARE 100.0f /* times the usual one */

enum { MAX_MASSIVE = 64, TRIALS = 32, ROWS_AT_ONCE = 32 };

/* Moves each factor to where the norm's weight can be divided by it without rounding. */
static bool fit_to_norm(const struct tensor *norm, float *factors, ud_error *error) {
    void *weights = allocate_zeroed(norm->columns, sizeof(float), norm->name, error);
    const bool read = weights && norm->read(norm, 0, 1, weights, error);
    for (size_t i = 0; read && i < norm->columns; i++) {
        const float before = dtype_get(norm->dtype, weights, i);
        dtype_set(norm->dtype, weights, i, before / factors[i]);
        const float after = dtype_get(norm->dtype, weights, i);
        factors[i] = isnormal(after) ? before / after : 1;
    }
    free(weights);
    return read;
}

/* ---- Massive inputs ----
 *
 * A few neurons fire thousands of times as strongly as the rest, mostly at a sequence's first token, and
 * reach the stream through a few large weights. E2M1 would miss those by up to a fifth, since a block's scale
 * is a power of two. So their columns' factors are moved to where they fall on its levels. */

struct massive_column {
    size_t column;
    float errors[TRIALS];
};

static void add_errors(struct massive_column *massive, float weight, const float trials[TRIALS]) {
    enum { DROPPED_BITS = (1 << 22) - 1 };
    for (int i = 0; i < TRIALS; i++) {
        const float moved = weight * trials[i];
        const float miss =
            f32_from_bits((f32_to_bits(moved) + DROPPED_BITS / 2) & ~(uint32_t)DROPPED_BITS) - moved;
        massive->errors[i] += miss * miss / (trials[i] * trials[i]);
    }
}

static bool fit_to_levels(const struct tensor *weights, const float *squares, float usual, float *factors,
                          ud_error *error) {
    struct massive_column found[MAX_MASSIVE];
    size_t count = 0;
    for (size_t i = 0; i < weights->columns && count < MAX_MASSIVE; i++)
        if (squares[i] > MASSIVE_SQUARE * usual) found[count++] = (struct massive_column){.column = i};
    if (count == 0) return true;

    float trials[TRIALS];
    for (int i = 0; i < TRIALS; i++) trials[i] = exp2f((float)i / TRIALS - 0.5f);
    void *rows = allocate_zeroed(ROWS_AT_ONCE * weights->columns, sizeof(float), weights->name, error);
    bool read = rows != NULL;
    for (size_t row = 0; read && row < weights->rows; row++) {
        if (row % ROWS_AT_ONCE == 0)
            read = weights->read(weights, row, MIN(weights->rows - row, (size_t)ROWS_AT_ONCE), rows, error);
        for (struct massive_column *massive = found; massive < found + count; massive++) {
            const float weight =
                dtype_get(weights->dtype, rows, row % ROWS_AT_ONCE * weights->columns + massive->column);
            add_errors(massive, weight * factors[massive->column], trials);
        }
    }
    for (const struct massive_column *massive = found; massive < found + count; massive++) {
        int best = 0;
        for (int i = 1; i < TRIALS; i++) best = massive->errors[i] < massive->errors[best] ? i : best;
        factors[massive->column] *= trials[best];
    }
    free(rows);
    return read;
}

/* ---- All inputs ---- */

static size_t output_of(const struct factor_site *site, size_t input) {
    return input / site->head_size / site->sharing_heads * site->head_size + input % site->head_size;
}

bool factors_choose(struct factors *factors, const struct quant_target *target,
                    const struct factor_site *site, const struct input_samples *samples, ud_error *error) {
    const size_t inputs = samples->columns, outputs = inputs / site->sharing_heads;
    float *squares = factors->inputs = allocate_zeroed(inputs, sizeof(float), "calibration", error), usual;
    float *chosen = factors->outputs = allocate_zeroed(outputs, sizeof(float), "calibration", error);
    if (!squares || !chosen || !samples_measure(samples, squares, &usual, error)) return false;
    for (size_t i = 0; i < inputs; i++)
        chosen[output_of(site, i)] += squares[i] / usual / (float)site->sharing_heads;
    for (size_t i = 0; i < outputs; i++)
        chosen[i] =
            fminf(fmaxf(powf(chosen[i], target->smoothing / 2), LEAST_FACTOR), target->greatest_factor);

    const bool coarse = site->only_consumer && target->format.codes == CODES_E2M1;
    if ((site->norm && !fit_to_norm(site->norm, chosen, error)) ||
        (coarse && !fit_to_levels(site->only_consumer, squares, usual, chosen, error)))
        return false;
    for (size_t i = 0; i < inputs; i++) factors->inputs[i] = chosen[output_of(site, i)];
    return true;
}

void factors_free(struct factors *factors) {
    free(factors->outputs);
    free(factors->inputs);
    *factors = (struct factors){0};
}
