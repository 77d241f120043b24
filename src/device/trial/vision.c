/* Trials of the image encoders' operations. */
#include "device/vision.h"

#include "device/trial/run.h"

static void try_layer_norm(struct run *run) {
    const int width = run->op->width;
    const struct rows residual = run_rows(run, SEVERAL_ROWS, width, false);
    const struct rows out = run_rows(run, SEVERAL_ROWS, width, false);
    struct layer_norm_op op = {.residual = residual.buffer, .epsilon = LOUD_EPSILON, .out = out.buffer};
    op.weight = run_vector(run, width, 1, 0.5f);
    op.bias = run_vector(run, width, 0, 1);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;
    for (int adds = 0; adds < 2; adds++) {
        op.delta = adds ? out.buffer : NULL;
        run_fill(run, residual.values, (size_t)SEVERAL_ROWS * width, 1, 1); /* so that the mean matters */
        run_send(run, &residual, SEVERAL_ROWS);
        run_write(run, &out, SEVERAL_ROWS);
        run->ops->vision->layer_norm(run->device, SEVERAL_ROWS, &op);
        run_record(run, &residual, SEVERAL_ROWS, false);
        run_record(run, &out, SEVERAL_ROWS, false);
    }
}

/* Negative inputs are where the kinds differ most, for the size of their results. */
static void try_gelu(struct run *run) {
    const struct rows rows = run_rows(run, SEVERAL_ROWS, run->op->width, false);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;
    for (int i = 0; i < 2 * GELU_KIND_COUNT; i++) {
        run_fill(run, rows.values, (size_t)SEVERAL_ROWS * rows.width, i % 2 ? -1 : 0, i % 2 ? 1 : 4);
        run_send(run, &rows, SEVERAL_ROWS);
        run->ops->vision->gelu(run->device, SEVERAL_ROWS, i / 2, rows.buffer);
        run_record(run, &rows, SEVERAL_ROWS, false);
    }
}

static void try_place_rows(struct run *run) {
    enum { TALL = 3 * SEVERAL_ROWS };
    const struct rows in = run_rows(run, SEVERAL_ROWS, run->op->width, false);
    const struct rows out = run_rows(run, TALL, run->op->width, false);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;
    run_write(run, &out, TALL);
    run_write(run, &in, SEVERAL_ROWS);
    run->ops->vision->place_rows(run->device, SEVERAL_ROWS, in.buffer, out.buffer, 2);
    run->ops->vision->place_rows(run->device, 1, in.buffer, out.buffer, TALL - 1);
    run_record(run, &out, TALL, true);
}

static void try_rotate(struct run *run) {
    const struct head_shape shape = run->op->heads;
    const struct rows qkv = run_rows(run, SEVERAL_ROWS, 3 * shape.heads * shape.key_size, false);
    const struct rows angles = run_rows(run, SEVERAL_ROWS, shape.key_size, true);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;
    run_write(run, &qkv, SEVERAL_ROWS);
    run_write(run, &angles, SEVERAL_ROWS);
    run->ops->vision->rotate_patches(run->device, SEVERAL_ROWS, shape.heads, angles.buffer, qkv.buffer);
    run_record(run, &qkv, SEVERAL_ROWS, false);
}

/* Windows are asked for whole, and of one sequence some rows from its middle. */
void try_patches_on_grid(struct run *run, int side) {
    enum { WINDOWS = 2 };
    const int length = side * side, offset_count = 2 * (2 * side - 1);
    const bool windows = run->op->vision == VISION_ATTEND_WINDOWS;
    struct patch_attention_op op = {.heads = run->op->heads.heads,
                                    .head_size = run->op->heads.key_size,
                                    .sequences = windows ? WINDOWS : 1,
                                    .length = length,
                                    .first_query = windows ? 0 : side / 3 * side,
                                    .query_count = windows ? length : side / 2 * side};
    const int queries = op.sequences * op.query_count;
    const struct rows qkv = run_rows(run, op.sequences * length, 3 * op.heads * op.head_size, false);
    const struct rows offsets = run_rows(run, offset_count, op.head_size, false);
    const struct rows out = run_rows(run, queries, op.heads * op.head_size, false);
    if (!run_reserve(run, queries, (struct head_shape){0})) return;
    op.qkv = qkv.buffer;
    op.out = out.buffer;
    if (run->op->vision != VISION_ATTEND) {
        op.offsets = offsets.buffer;
        op.grid_side = side;
    }
    run_fill(run, qkv.values, (size_t)op.sequences * length * qkv.width, 0, 2);
    run_send(run, &qkv, op.sequences * length);
    run_fill(run, offsets.values, (size_t)offset_count * offsets.width, 0, 0.125f);
    run_send(run, &offsets, offset_count);
    run->ops->vision->attend_patches(run->device, &op);
    run_record(run, &out, queries, false);
}

static void try_attend(struct run *run) {
    try_patches_on_grid(run, 6);
}

void try_vision(struct run *run) {
    static trial_script *const scripts[] = {
        [VISION_LAYER_NORM] = try_layer_norm, [VISION_GELU] = try_gelu,
        [VISION_PLACE_ROWS] = try_place_rows, [VISION_ROTATE] = try_rotate,
        [VISION_ATTEND] = try_attend,         [VISION_ATTEND_GRID] = try_attend,
        [VISION_ATTEND_WINDOWS] = try_attend,
    };
    run->absent = !run->bench->device->ops->vision;
    if (!run->absent) scripts[run->op->vision](run);
}
