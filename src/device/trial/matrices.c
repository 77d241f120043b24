/* Trials of what reads a matrix. The depth, formats and activation are the case's own; rows and groups are
 * few.
 */
#include <math.h>

#include "device/trial/run.h"

enum { ROW_MULTIPLE = 64, MAX_GROUPS = 4, HEAD_PADDING = 16, MLP_INNER_SIZE = 512 };

/* A part keeps its remainder, so that a rule about multiples treats it as it would the real one. */
static struct matrix_case shrink(struct run *run) {
    struct matrix_case small = run->op->matrix;
    small.group_count = MIN(small.group_count, MAX_GROUPS);
    for (int i = 0; i < MAX_MATRIX_PARTS; i++)
        small.part_rows[i] = MIN(small.part_rows[i], ROW_MULTIPLE + small.part_rows[i] % ROW_MULTIPLE);
    run->matrix_share = matrix_case_rows(&small) / matrix_case_rows(&run->op->matrix);
    return small;
}

static int output_count(const struct matrix_case *matrix) {
    if (matrix->activation.kind != ACTIVATION_NONE) return matrix->part_rows[0];
    return (int)matrix_case_rows(matrix) / matrix->group_count;
}

/* Large enough for sums to pass an activation's limit. */
static float gain_of(const struct matrix_case *matrix) {
    return fmaxf(1, 0.7f * matrix->activation.limit);
}

static bool takes(const struct matrix_case *matrix, enum quant_input input) {
    bool any = false;
    for (int i = 0; i < MAX_MATRIX_PARTS; i++) any |= matrix->formats[i].input == input;
    return any;
}

bool may_take_mxfp8(const struct matrix_case *matrix) {
    bool any = takes(matrix, INPUT_MXFP8);
    for (int i = 0; i < MAX_MATRIX_PARTS; i++) any |= matrix->formats[i].scales == SCALES_E8M0;
    return any;
}

/* Inputs lose little or nothing when they are quantized, so a device that expands the weights agrees too.
 * Every other row is small, which keeps its sums where a clamped activation still bends. */
static void write_inputs(struct run *run, const struct matrix_case *matrix, const struct rows *in, int rows) {
    const bool coarse = may_take_mxfp8(matrix);
    const float small = gain_of(matrix) > 1 && !takes(matrix, INPUT_INT8_STATIC) ? 0.25f : 1;
    run_fill(run, in->values, (size_t)rows * in->width, 0, 1);
    for (size_t i = 0; i < (size_t)rows * in->width; i++) {
        if (coarse) in->values[i] = roundf(in->values[i] * 7) / 8;
        if (i / in->width % 2) in->values[i] *= small;
    }
    run_send(run, in, rows);
}

void try_embed(struct run *run) {
    static const int32_t pages[] = {0};
    const struct matrix_case table = shrink(run);
    const struct device_matrix *matrix = run_matrix(run, &table, 1);
    const struct rows out = run_rows(run, SEVERAL_ROWS, table.columns, false);
    struct run_batch *batch = run_batch_new(run, SEVERAL_ROWS);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;

    const int last = table.part_rows[0] - 1;
    memcpy(batch->tokens, (int32_t[SEVERAL_ROWS]){last, 0, last / 2, last, last / 3},
           sizeof(int32_t[SEVERAL_ROWS]));
    for (int rows = 1; rows <= SEVERAL_ROWS; rows += SEVERAL_ROWS - 1) {
        run_batch_clear(batch);
        run_batch_add(run, batch, pages, 0, rows);
        run_begin_step(run, batch);
        run->ops->embed(run->device, &batch->batch, matrix, run->op->scaled ? 12 : 1, out.buffer);
        run_record(run, &out, rows, false);
    }
}

static struct device_groups *new_groups(struct run *run, const struct matrix_case *matrix) {
    if (run->failed || matrix->use != MATRIX_EXPERTS) return NULL;
    struct device_groups *groups = run->ops->new_groups(run->device, matrix->group_count, &run->error);
    run_check(run, groups);
    return groups;
}

/* The last group always has a row, and the second never has unless it is the last. */
static void write_groups(struct run *run, struct device_groups *groups, int count, int rows) {
    int64_t counts[MAX_GROUPS] = {0};
    for (int row = 0; row < rows; row++) counts[row == 0 ? count - 1 : row % 2 * MIN(2, count - 1)]++;
    for (int i = 1; rows > 1 && i < count; i++) counts[i] += counts[i - 1];
    run->ops->write_groups(run->device, groups, counts, rows > 1 ? GROUP_LIST_CUMULATIVE : GROUP_LIST_COUNTS);
}

/* Each head's part of a row may be wider than its matrix. */
static void try_heads(struct run *run, const struct matrix_case *small, const struct device_matrix *matrix) {
    const int heads = small->group_count, outputs = output_count(small);
    struct rows in[2], out[2];
    for (int i = 0; i < 2; i++) {
        in[i] = run_rows(run, SEVERAL_ROWS, heads * (small->columns + i * HEAD_PADDING), false);
        out[i] = run_rows(run, SEVERAL_ROWS, heads * (outputs + i * HEAD_PADDING), false);
    }
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){heads, 1, small->columns, small->columns, false}))
        return;
    for (int round = 0; round < 4; round++) {
        const int i = round % 2, rows = round < 2 ? 1 : SEVERAL_ROWS;
        run_write(run, &in[i], rows);
        run_write(run, &out[i], rows);
        run->ops->linear(run->device, rows, in[i].buffer, matrix, out[i].buffer);
        if (!run_read(run, &out[i], rows)) return;
        for (int part = 0; part < rows * heads; part++)
            run_record_row(run, out[i].values + (size_t)part * (out[i].width / heads), outputs, false);
    }
}

void try_linear(struct run *run) {
    const struct matrix_case small = shrink(run);
    const struct device_matrix *matrix = run_matrix(run, &small, gain_of(&small));
    if (small.use == MATRIX_HEADS) {
        try_heads(run, &small, matrix);
        return;
    }
    const struct rows in = run_rows(run, SEVERAL_ROWS, small.columns, false);
    const struct rows out = run_rows(run, SEVERAL_ROWS, output_count(&small), small.precise);
    struct device_groups *groups = new_groups(run, &small);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;

    for (int rows = 1; rows <= SEVERAL_ROWS; rows += SEVERAL_ROWS - 1) {
        write_inputs(run, &small, &in, rows);
        if (groups) {
            write_groups(run, groups, small.group_count, rows);
            run->ops->grouped_linear(run->device, groups, in.buffer, matrix, out.buffer);
        } else {
            run->ops->linear(run->device, rows, in.buffer, matrix, out.buffer);
        }
        run_record(run, &out, rows, false);
    }
}

/* The case is the gate and up. The second product is made to match them, and writes over the input. */
void try_fused_mlp(struct run *run) {
    run->absent = !run->bench->device->ops->mlp;
    if (run->absent) return;
    struct matrix_case first = shrink(run);
    first.group_count = MIN(first.group_count, 2);
    first.part_rows[0] = first.part_rows[1] = MIN(run->op->matrix.part_rows[0], MLP_INNER_SIZE);
    struct matrix_case second = {.use = first.use,
                                 .part_rows = {first.columns},
                                 .columns = first.part_rows[0],
                                 .group_count = first.group_count,
                                 .formats = {first.formats[0]},
                                 .reordered = first.reordered,
                                 .dtype = first.dtype,
                                 .biased = first.biased};
    /* A fixed scale that was made up would clip the gated rows. */
    if (second.formats[0].input == INPUT_INT8_STATIC) second.formats[0].input = INPUT_INT8;

    struct mlp_op op = {.gate_up = run_matrix(run, &first, gain_of(&first))};
    op.down = run_matrix(run, &second, 1);
    const struct rows in = run_rows(run, SEVERAL_ROWS, first.columns, false);
    struct device_groups *groups = new_groups(run, &first);
    op.gated = run_rows(run, SEVERAL_ROWS, second.columns, false).buffer;
    op.in = op.out = in.buffer;
    op.groups = groups;
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;

    for (int rows = 1; rows <= SEVERAL_ROWS; rows += SEVERAL_ROWS - 1) {
        write_inputs(run, &first, &in, rows);
        if (groups) write_groups(run, groups, first.group_count, rows);
        device_mlp(run->device, groups ? 0 : rows, &op);
        run_record(run, &in, rows, false);
    }
}
