/* Trials of the operations that work row by row. */
#include <math.h>

#include "device/trial/run.h"

void try_gather_rows(struct run *run) {
    static const int32_t chosen[] = {SEVERAL_ROWS - 1, 0, 2};
    const struct rows in = run_rows(run, SEVERAL_ROWS, run->op->width, false);
    const struct rows out = run_rows(run, SEVERAL_ROWS, run->op->width, false);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;
    for (int rows = 1; rows <= (int)COUNT_OF(chosen); rows += 2) {
        run_write(run, &in, SEVERAL_ROWS);
        run->ops->gather_rows(run->device, in.buffer, chosen, rows, out.buffer);
        run_record(run, &out, rows, true);
    }
}

/* Into the middle of wider rows, whose other columns must stay, and out of their end. */
void try_copy_columns(struct run *run) {
    const int width = run->op->width;
    const struct rows narrow = run_rows(run, SEVERAL_ROWS, width, false);
    const struct rows wide = run_rows(run, SEVERAL_ROWS, 3 * width, false);
    const struct column_range whole = {narrow.buffer, 0};
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;
    for (int rows = 1; rows <= SEVERAL_ROWS; rows += SEVERAL_ROWS - 1) {
        run_write(run, &narrow, rows);
        run_write(run, &wide, rows);
        run->ops->copy_columns(run->device, rows, width, whole, (struct column_range){wide.buffer, width});
        run->ops->copy_columns(run->device, rows, width, (struct column_range){wide.buffer, 2 * width},
                               whole);
        run_record(run, &wide, rows, true);
        run_record(run, &narrow, rows, true);
    }
}

void try_add_norm(struct run *run) {
    enum { NO_DELTA, OWN_BUFFER, IN_PLACE };
    static const struct {
        int rows, delta;
        bool gained;
    } rounds[] = {{SEVERAL_ROWS, NO_DELTA, false},
                  {1, IN_PLACE, false},
                  {SEVERAL_ROWS, IN_PLACE, true},
                  {SEVERAL_ROWS, OWN_BUFFER, false}};
    const int width = run->op->width;
    const struct rows residual = run_rows(run, SEVERAL_ROWS, width, false);
    const struct rows apart = run_rows(run, SEVERAL_ROWS, width, false);
    const struct rows out = run_rows(run, SEVERAL_ROWS, width, false);
    struct add_norm_op op = {.residual = residual.buffer,
                             .delta_scale = run->op->scaled ? 0.25f : 1,
                             .weight = run_vector(run, width, 1, 0.5f),
                             .epsilon = LOUD_EPSILON,
                             .out = out.buffer};
    if (run->op->biased) op.bias = run_vector(run, width, 0, 1);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;

    for (size_t i = 0; i < COUNT_OF(rounds); i++) {
        const struct rows *delta = rounds[i].delta == IN_PLACE ? &out : &apart;
        op.delta = rounds[i].delta == NO_DELTA ? NULL : delta->buffer;
        op.gain = rounds[i].gained && run->op->scaled ? 0.75f : 1;
        run_write(run, &residual, rounds[i].rows);
        run_write(run, delta, rounds[i].rows);
        run->ops->add_norm(run->device, rounds[i].rows, &op);
        run_record(run, &residual, rounds[i].rows, false);
        run_record(run, &out, rounds[i].rows, false);
    }
}

enum { PICKS = 4, FIRST_SLICE = 1 };

/* Each row has one logit that stands out, or else spoils it. */
static void pick_slice(struct run *run, const struct rows *logits, struct device_picks *picks,
                       const int32_t *wanted, int first, int rows) {
    run_fill(run, logits->values, (size_t)rows * logits->width, -2, 1);
    for (int row = 0; row < rows; row++) {
        const int32_t token = wanted[first + row];
        logits->values[(size_t)row * logits->width + (token < 0 ? logits->width / 2 : token)] =
            token < 0 ? NAN : -0.5f;
    }
    run_send(run, logits, rows);
    if (picks) run->ops->pick_tokens(run->device, rows, logits->buffer, picks, first);
}

/* Three tokens share all the weight, as 1/4, 1 and 1/2 at a temperature of 1. Each rule changes the draw. */
static void try_draws(struct run *run, const struct rows *logits, struct device_picks *picks) {
    static const struct draw_rule rules[PICKS] = {
        {4, -1, 1, 0, 0.25}, {1, 2, 1, 0, 0.05}, {1, -1, 0.5f, 0, 0.9}, {1, -1, 1, 0.3f, 0.69}};
    const int first = 0, middle = logits->width / 2, last = logits->width - 1;
    int32_t tokens[PICKS] = {first, middle, middle, last};
    run_fill(run, logits->values, (size_t)PICKS * logits->width, -200, 1);
    for (float *row = logits->values; row < logits->values + (size_t)PICKS * logits->width;
         row += logits->width) {
        row[first] = -1.375f;
        row[middle] = 0;
        row[last] = -0.6875f;
    }
    run_send(run, logits, PICKS);
    if (picks) {
        memset(tokens, 0, sizeof tokens);
        run->ops->draw_tokens(run->device, PICKS, logits->buffer, rules, picks, 0);
        run->ops->send_picks(run->device, picks, PICKS);
        run_check(run, run->ops->read_picks(run->device, picks, tokens, &run->error));
    }
    for (int i = 0; i < PICKS; i++) run_record_row(run, &(float){(float)tokens[i]}, 1, true);
}

/* The next step embeds two of the picks before they are read. A reference with no picks is told the answer.
 */
void try_picks(struct run *run) {
    static const int32_t pages[] = {0};
    run->absent = !run->bench->device->ops->new_picks;
    if (run->absent) return;
    const int vocabulary = run->op->width, known = MIN(vocabulary, SMALL_TABLE);
    const struct device_matrix *matrix = run_small_table(run);
    const struct rows logits = run_rows(run, PICKS, vocabulary, false);
    const struct rows embedded = run_rows(run, PICKS, SMALL_TABLE, false);
    struct run_batch *batch = run_batch_new(run, PICKS);
    struct device_picks *picks = NULL;
    if (!run->failed && run->ops->new_picks)
        run_check(run, (picks = run->ops->new_picks(run->device, PICKS, &run->error)));
    if (!run_reserve(run, PICKS, (struct head_shape){0})) return;

    int32_t tokens[PICKS] = {vocabulary - 1, known / 3, -1, known - 1};
    pick_slice(run, &logits, picks, tokens, 0, FIRST_SLICE);
    pick_slice(run, &logits, picks, tokens, FIRST_SLICE, PICKS - FIRST_SLICE);
    if (picks) run->ops->send_picks(run->device, picks, PICKS);

    run_batch_add(run, batch, pages, 0, 3);
    batch->batch.earlier_picks = picks;
    batch->tokens[0] = picks ? -1 - 3 : tokens[3];
    batch->tokens[2] = picks ? -1 - 1 : tokens[1];
    run_begin_step(run, batch);
    run->ops->embed(run->device, &batch->batch, matrix, 1, embedded.buffer);

    if (picks) {
        memset(tokens, 0, sizeof tokens);
        run_check(run, run->ops->read_picks(run->device, picks, tokens, &run->error));
    }
    for (int i = 0; i < PICKS; i++) run_record_row(run, &(float){(float)tokens[i]}, 1, true);
    run_record(run, &embedded, batch->batch.row_count, false);
    if (run->bench->device->ops->draw_tokens && vocabulary >= 3 && !run->failed)
        try_draws(run, &logits, picks);
}
