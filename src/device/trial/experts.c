/* Trials of routing, and of carrying rows to their experts and back. */
#include <math.h>
#include <stdlib.h>

#include "device/trial/run.h"

enum { DRAWS_PER_ROW = 16 };

struct route_scratch {
    const float *bias; /* or NULL */
    float *logits, *merits, *group_merits, *sorted;
};

static int compare_descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

static void sort_copy(float *sorted, const float *values, int count) {
    memcpy(sorted, values, count * sizeof *values);
    qsort(sorted, count, sizeof *sorted, compare_descending);
}

/* How clearly a row's last chosen group and expert beat the first that were passed over. */
static float margin_of(const struct routing *routing, const struct route_scratch *scratch) {
    const int size = routing->experts / routing->groups;
    float *merits = scratch->merits, *sorted = scratch->sorted, total = 0, margin = INFINITY;
    for (int i = 0; i < routing->experts; i++) total += merits[i] = expf(scratch->logits[i]);
    for (int i = 0; i < routing->experts; i++)
        merits[i] = (routing->scoring == SCORING_SOFTMAX   ? merits[i] / total
                     : routing->scoring == SCORING_SIGMOID ? merits[i] / (1 + merits[i])
                                                           : sqrtf(log1pf(merits[i]))) +
                    (scratch->bias ? scratch->bias[i] : 0);
    if (routing->kept_groups < routing->groups) {
        for (int group = 0; group < routing->groups; group++) {
            sort_copy(sorted, merits + group * size, size);
            scratch->group_merits[group] = sorted[0] + (MIN(routing->group_top, size) > 1 ? sorted[1] : 0);
        }
        sort_copy(sorted, scratch->group_merits, routing->groups);
        margin = sorted[routing->kept_groups - 1] - sorted[routing->kept_groups];
        for (int i = 0; i < routing->experts; i++)
            if (scratch->group_merits[i / size] <= sorted[routing->kept_groups]) merits[i] = -1;
    }
    if (routing->top_k == routing->experts) return margin;
    sort_copy(sorted, merits, routing->experts);
    return fminf(margin, sorted[routing->top_k - 1] - sorted[routing->top_k]);
}

/* Of several draws, the one that is farthest from a tie. */
static void draw_logits(struct run *run, const struct route_scratch *scratch, float *logits) {
    const struct routing *routing = &run->op->routing;
    float best = -1;
    for (int i = 0; i < DRAWS_PER_ROW; i++) {
        run_fill(run, scratch->logits, routing->experts, 0, 2);
        const float margin = margin_of(routing, scratch);
        if (margin > best) memcpy(logits, scratch->logits, routing->experts * sizeof *logits);
        best = fmaxf(best, margin);
    }
}

struct host_routes {
    struct device_routes *routes;
    int32_t *experts;
    float *weights;
};

static struct host_routes new_routes(struct run *run) {
    const int pairs = SEVERAL_ROWS * run->op->routing.top_k;
    struct host_routes made = {.experts = run_alloc(run, pairs, sizeof(int32_t))};
    made.weights = run_alloc(run, pairs, sizeof(float));
    if (!run->failed) run_check(run, (made.routes = run->ops->new_routes(run->device, pairs, &run->error)));
    return made;
}

/* As a weight for every expert, since the order of a row's choices only changes rounding. */
static void record_routes(struct run *run, const struct host_routes *host, int rows, float *spread) {
    const struct routing *routing = &run->op->routing;
    if (run->failed || !run_check(run, run->ops->read_routes(run->device, host->routes, rows, host->experts,
                                                             host->weights, &run->error)))
        return;
    for (int row = 0; row < rows; row++) {
        memset(spread, 0, routing->experts * sizeof *spread);
        for (int pair = row * routing->top_k; pair < (row + 1) * routing->top_k; pair++) {
            const bool exists = host->experts[pair] >= 0 && host->experts[pair] < routing->experts;
            spread[exists ? host->experts[pair] : 0] += exists ? host->weights[pair] : NAN;
        }
        run_record_row(run, spread, routing->experts, false);
    }
}

void try_route(struct run *run) {
    const struct routing *routing = &run->op->routing;
    const int experts = routing->experts;
    struct route_scratch scratch = {0};
    float **arrays[] = {&scratch.logits, &scratch.merits, &scratch.group_merits, &scratch.sorted};
    for (size_t i = 0; i < COUNT_OF(arrays); i++) *arrays[i] = run_alloc(run, experts, sizeof(float));

    /* The bias is as large as the gaps among the best scores, so it changes the choice. */
    const float reach = routing->scoring == SCORING_SOFTMAX ? 1.0f / (float)experts : 0.25f;
    const struct tensor *bias = run->op->biased ? run_row_tensor(run, experts, 0, reach) : NULL;
    const struct device_vector *loaded_bias = bias ? run_load_vector(run, bias) : NULL;
    const struct rows logits = run_rows(run, SEVERAL_ROWS, experts, true);
    const struct host_routes host = new_routes(run);
    if (run->failed) return;
    scratch.bias = bias ? ((const struct run_tensor *)bias)->data : NULL;
    for (int row = 0; row < SEVERAL_ROWS; row++) draw_logits(run, &scratch, logits.values + row * experts);
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;

    for (int rows = 1; rows <= SEVERAL_ROWS; rows += SEVERAL_ROWS - 1) {
        run_send(run, &logits, rows);
        run->ops->route(run->device, rows, logits.buffer, routing, loaded_bias, host.routes);
        record_routes(run, &host, rows, scratch.sorted);
    }
}

/* Rows choose among few experts, in any order, so that they share some. The first and last are among those.
 */
static void write_routes(struct run *run, const struct host_routes *host, int rows) {
    const int top_k = run->op->routing.top_k, experts = run->op->routing.experts;
    const int choices = MIN(experts, 2 * top_k);
    for (int row = 0; row < rows; row++) {
        const int start = (int)(run_draw(run) % choices);
        for (int i = 0; i < top_k; i++)
            host->experts[row * top_k + i] =
                (start + choices - i) % choices * (experts - 1) / MAX(choices - 1, 1);
    }
    run_fill(run, host->weights, (size_t)rows * top_k, 0.5f, 0.375f);
    run->ops->write_routes(run->device, host->routes, rows, top_k, host->experts, host->weights);
}

static void record_groups(struct run *run, const struct device_groups *groups, int64_t *counts) {
    if (run->failed || !run_check(run, run->ops->read_groups(run->device, groups, counts, &run->error)))
        return;
    for (int i = 0; i < run->op->routing.experts; i++)
        run_record_row(run, &(float){(float)counts[i]}, 1, true);
}

void try_permute(struct run *run) {
    const struct op_case *op = run->op;
    const int top_k = op->routing.top_k;
    const struct rows tokens = run_rows(run, SEVERAL_ROWS, op->width, false);
    const struct rows copies = run_rows(run, SEVERAL_ROWS * top_k, op->width, false);
    const struct rows shared = op->shared ? run_rows(run, SEVERAL_ROWS, op->width, false) : (struct rows){0};
    const struct rows gate = op->shared_gate ? run_rows(run, SEVERAL_ROWS, 1, false) : (struct rows){0};
    const struct host_routes host = new_routes(run);
    int64_t *counts = run_alloc(run, op->routing.experts, sizeof *counts);
    struct device_groups *groups = NULL;
    if (!run->failed)
        run_check(run, (groups = run->ops->new_groups(run->device, op->routing.experts, &run->error)));
    if (!run_reserve(run, SEVERAL_ROWS, (struct head_shape){0})) return;

    const struct combine_op combine = {copies.buffer, host.routes, shared.buffer, gate.buffer, tokens.buffer};
    for (int rows = 1; rows <= SEVERAL_ROWS; rows += SEVERAL_ROWS - 1) {
        run_write(run, &tokens, rows);
        write_routes(run, &host, rows);
        run->ops->permute(run->device, rows, tokens.buffer, host.routes, copies.buffer, groups);
        record_groups(run, groups, counts);
        run_record(run, &copies, rows * top_k, true);
        if (run->failed) return;

        run_write(run, &copies, rows * top_k);
        if (shared.buffer) run_write(run, &shared, rows);
        if (gate.buffer) run_write(run, &gate, rows);
        run->ops->combine(run->device, rows, &combine);
        run_record(run, &tokens, rows, false);
    }
}
