#include <math.h>

#include "cuda/large.h"

/* On both sides of each change of kernel. */
static const int row_counts[] = {1, 8, 9, 16, 17, 48, 49, 130, 511, 600};
enum { MOST_ROWS = 600 };

/* Eighths lose nothing to MXFP8, and little to int8. */
static void write_eighths(struct run *run, const struct rows *rows, int count) {
    run_fill(run, rows->values, (size_t)count * rows->width, 0, 1);
    for (size_t i = 0; i < (size_t)count * rows->width; i++)
        rows->values[i] = roundf(rows->values[i] * 7) / 8;
    run_send(run, rows, count);
}

static void spoil(struct run *run, const struct rows *rows, int count) {
    for (size_t i = 0; i < (size_t)count * rows->width; i++) rows->values[i] = NAN;
    run_send(run, rows, count);
}

static int outputs_of(const struct matrix_case *matrix) {
    return matrix->activation.kind ? matrix->part_rows[0]
                                   : (int)matrix_case_rows(matrix) / matrix->group_count;
}

/* The first group has half the rows, and every third is empty. */
static void write_groups(struct run *run, struct device_groups *groups, int count, int rows) {
    int64_t *counts = run_alloc(run, count, sizeof *counts);
    if (!counts) return;
    for (int row = 0; row < rows; row++) {
        const int group = row % 2 ? 0 : (int)(run_draw(run) % count);
        counts[group % 3 == 1 ? group - 1 : group]++;
    }
    run->ops->write_groups(run->device, groups, counts, GROUP_LIST_COUNTS);
}

/* Every row holds NaNs before its turn, so one that is not written, or that leaks into another, shows. */
void try_many_rows(struct run *run) {
    const struct matrix_case *shape = &run->op->matrix;
    const int heads = shape->use == MATRIX_HEADS ? shape->group_count : 1;
    const struct device_matrix *matrix = run_matrix(run, shape, fmaxf(1, 0.7f * shape->activation.limit));
    const struct rows in = run_rows(run, MOST_ROWS, heads * shape->columns, false);
    const struct rows out = run_rows(run, MOST_ROWS, heads * outputs_of(shape), shape->precise);
    struct device_groups *groups = NULL;
    if (!run->failed && shape->use == MATRIX_EXPERTS)
        run_check(run, (groups = run->ops->new_groups(run->device, shape->group_count, &run->error)));
    if (!run_reserve(run, MOST_ROWS, (struct head_shape){heads, 1, shape->columns, shape->columns, false}))
        return;
    spoil(run, &in, MOST_ROWS);
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        write_eighths(run, &in, row_counts[i]);
        spoil(run, &out, row_counts[i]);
        if (groups) {
            write_groups(run, groups, shape->group_count, row_counts[i]);
            run->ops->grouped_linear(run->device, groups, in.buffer, matrix, out.buffer);
        } else {
            run->ops->linear(run->device, row_counts[i], in.buffer, matrix, out.buffer);
        }
        run_record(run, &out, row_counts[i], false);
    }
}

struct host_routes {
    struct device_routes *routes;
    int32_t *experts;
    float *weights;
};

static struct host_routes new_routes(struct run *run) {
    const int pairs = MOST_ROWS * run->op->routing.top_k;
    struct host_routes made = {NULL, run_alloc(run, pairs, sizeof(int32_t)),
                               run_alloc(run, pairs, sizeof(float))};
    if (!run->failed) run_check(run, (made.routes = run->ops->new_routes(run->device, pairs, &run->error)));
    return made;
}

/* Logits take so few values that ties are common, and must go the same way. */
void try_many_routes(struct run *run) {
    const struct routing *routing = &run->op->routing;
    const struct device_vector *bias = run->op->biased ? run_vector(run, routing->experts, 0, 0.25f) : NULL;
    const struct rows logits = run_rows(run, MOST_ROWS, routing->experts, true);
    const struct host_routes host = new_routes(run);
    if (!run_reserve(run, MOST_ROWS, (struct head_shape){0})) return;
    run_write(run, &logits, MOST_ROWS);
    run->ops->route(run->device, MOST_ROWS, logits.buffer, routing, bias, host.routes);
    if (!run_check(run, run->ops->read_routes(run->device, host.routes, MOST_ROWS, host.experts, host.weights,
                                              &run->error)))
        return;
    for (int pair = 0; pair < MOST_ROWS * routing->top_k; pair++) {
        run_record_row(run, &(float){(float)host.experts[pair]}, 1, true);
        run_record_row(run, &host.weights[pair], 1, false);
    }
}

/* There and back through one product, which takes its tiles from the permutation. Some routes are to no
 * expert. */
void try_many_experts(struct run *run) {
    const int top_k = run->op->routing.top_k, experts = run->op->routing.experts, width = run->op->width;
    const struct matrix_case shape = {.use = MATRIX_EXPERTS,
                                      .part_rows = {width},
                                      .columns = width,
                                      .group_count = experts,
                                      .dtype = run->bench->device->kv_dtype};
    const struct device_matrix *matrix = run_matrix(run, &shape, 1);
    const struct rows tokens = run_rows(run, MOST_ROWS, width, false),
                      shared = run_rows(run, MOST_ROWS, width, false);
    const struct rows copies = run_rows(run, MOST_ROWS * top_k, width, false),
                      results = run_rows(run, MOST_ROWS * top_k, width, false);
    const struct host_routes host = new_routes(run);
    struct device_groups *groups = NULL;
    if (!run->failed) run_check(run, (groups = run->ops->new_groups(run->device, experts, &run->error)));
    if (!run_reserve(run, MOST_ROWS, (struct head_shape){0})) return;
    spoil(run, &results, MOST_ROWS * top_k);
    run_write(run, &shared, MOST_ROWS);
    for (size_t i = 0; i <= COUNT_OF(row_counts); i++) {
        const int rows = i < COUNT_OF(row_counts) ? row_counts[i] : 0;
        for (int pair = 0, first = 0; pair < rows * top_k; pair++) {
            if (pair % top_k == 0) first = (int)(run_draw(run) % experts * (run_draw(run) % 2));
            host.experts[pair] = pair % 11 == 10 ? -1 : (first + pair % top_k) % experts;
        }
        run_fill(run, host.weights, (size_t)rows * top_k, 0.5f, 0.375f);
        run->ops->write_routes(run->device, host.routes, rows, top_k, host.experts, host.weights);
        run_write(run, &tokens, rows);
        run->ops->permute(run->device, rows, tokens.buffer, host.routes, copies.buffer, groups);
        run->ops->grouped_linear(run->device, groups, copies.buffer, matrix, results.buffer);
        run->ops->combine(
            run->device, rows,
            &(struct combine_op){results.buffer, host.routes, shared.buffer, NULL, tokens.buffer});
        run_record(run, &tokens, rows, false);
    }
}

void try_wide_rows(struct run *run) {
    const int width = run->op->width;
    const struct rows residual = run_rows(run, MOST_ROWS, width, false),
                      out = run_rows(run, MOST_ROWS, width, false);
    struct add_norm_op op = {residual.buffer, out.buffer, 0.5f,       run_vector(run, width, 1, 0.5f),
                             LOUD_EPSILON,    1,          out.buffer, NULL};
    op.bias = run_vector(run, width, 0, 1);
    int32_t chosen[MOST_ROWS];
    if (!run_reserve(run, MOST_ROWS, (struct head_shape){0})) return;
    for (int row = 0; row < MOST_ROWS; row++) chosen[row] = (int32_t)(run_draw(run) % MOST_ROWS);
    run_write(run, &residual, MOST_ROWS);
    run->ops->gather_rows(run->device, residual.buffer, chosen, MOST_ROWS, out.buffer);
    run_record(run, &out, MOST_ROWS, true);
    run->ops->add_norm(run->device, MOST_ROWS, &op);
    run_record(run, &residual, MOST_ROWS, false);
    run_record(run, &out, MOST_ROWS, false);
}
