/* Every routing rule, seen through permute and combine: each expert answers with a row that is 1 at its own
 * id, so a token's result is its weight for every expert. */
#include <stdlib.h>

#include "kernels/formulas.h"
#include "kernels/trial.h"

struct ranked {
    double merit;
    int id;
};

static int by_merit_then_id(const void *left, const void *right) {
    const struct ranked *a = left, *b = right;
    return a->merit != b->merit ? (a->merit < b->merit ? 1 : -1) : a->id - b->id;
}

static double score_of(const struct routing *routing, const float *logits, int expert) {
    double total = 0;
    if (routing->scoring == SCORING_SIGMOID) return formula_sigmoid(logits[expert]);
    if (routing->scoring == SCORING_SQRT_SOFTPLUS) return sqrt(log1p(exp((double)logits[expert])));
    for (int i = 0; i < routing->experts; i++) total += exp((double)logits[i]);
    return exp((double)logits[expert]) / total;
}

static void route_by_sorting(struct trial *trial, const struct routing *routing, const float *logits,
                             const float *bias, double *weights) {
    const int size = routing->experts / routing->groups;
    struct ranked *experts = trial_alloc(trial, routing->experts, sizeof *experts);
    struct ranked *groups = trial_alloc(trial, routing->groups, sizeof *groups);
    for (int i = 0; i < routing->experts; i++)
        experts[i] = (struct ranked){score_of(routing, logits, i) + (bias ? bias[i] : 0), i};
    for (int group = 0; group < routing->groups; group++) {
        struct ranked *members = experts + (size_t)group * size;
        qsort(members, size, sizeof *members, by_merit_then_id);
        groups[group] = (struct ranked){
            members[0].merit + (routing->group_top > 1 && size > 1 ? members[1].merit : 0), group};
    }
    qsort(groups, routing->groups, sizeof *groups, by_merit_then_id);
    for (int rank = routing->kept_groups; rank < routing->groups; rank++)
        for (int i = 0; i < size; i++) experts[groups[rank].id * size + i].merit = -INFINITY;
    qsort(experts, routing->experts, sizeof *experts, by_merit_then_id);

    double total = 0;
    for (int i = 0; i < routing->top_k; i++) total += score_of(routing, logits, experts[i].id);
    for (int i = 0; i < routing->top_k; i++)
        weights[experts[i].id] =
            routing->scale * score_of(routing, logits, experts[i].id) / (routing->renormalize ? total : 1);
}

static struct routing draw_routing(struct trial *trial) {
    struct routing routing = {.groups = DRAW_FROM(trial, 1, 1, 2, 3, 5)};
    const int size = DRAW_FROM(trial, 1, 2, 3, 7, 13);
    routing.experts = routing.groups * size;
    routing.kept_groups = draw_between(trial, 1, routing.groups);
    routing.top_k = draw_between(trial, 1, MIN(routing.kept_groups * size, 9));
    routing.scoring = draw_between(trial, 0, SCORING_COUNT - 1);
    routing.group_top = draw_between(trial, 1, 2);
    routing.renormalize = draw_between(trial, 0, 1);
    routing.scale = (float)DRAW_FROM(trial, 2, 5) / 2;
    return routing;
}

/* Each expert maps a 1 to a row that names it. */
static struct device_matrix *naming_experts(struct trial *trial, int experts) {
    struct device_matrix *matrix = NULL;
    for (int expert = 0; expert < experts; expert++) {
        float *column = trial_alloc(trial, experts, sizeof *column);
        column[expert] = 1;
        load_group(trial,
                   &(struct matrix_source){.weights = {make_tensor(trial, column, experts, 1, DTYPE_F32)},
                                           .dtype = DTYPE_F32,
                                           .group = expert,
                                           .group_count = experts},
                   &matrix);
    }
    return matrix;
}

void check_routing(struct trial *trial) {
    const struct routing routing = draw_routing(trial);
    const int rows = draw_between(trial, 1, 40), experts = routing.experts, pairs = rows * routing.top_k;
    const bool tied = draw_between(trial, 0, 1), has_shared = draw_between(trial, 0, 1),
               has_gate = has_shared && draw_between(trial, 0, 1);
    float *logits = draw_values(trial, (size_t)rows * experts, 8, false),
          *ones = trial_alloc(trial, rows, sizeof *ones);
    float *bias = draw_between(trial, 0, 1) ? draw_values(trial, experts, 0.5f, false) : NULL;
    const float *shared = draw_values(trial, (size_t)rows * experts, 1, false),
                *gates = draw_values(trial, rows, 4, false);
    for (int i = 0; tied && i < rows * experts; i++) logits[i] = truncf(logits[i] / 3);
    for (int i = 0; i < rows; i++) ones[i] = 1;
    trial_describe(trial, "%d rows, top %d of %d, %d of %d groups by %d, scoring %d%s%s", rows, routing.top_k,
                   experts, routing.kept_groups, routing.groups, routing.group_top, (int)routing.scoring,
                   bias ? ", biased" : "", tied ? ", with ties" : "");

    ud_error error;
    struct device *device = trial->device;
    const struct device_vector *bias_vector = bias ? make_vector(trial, bias, experts) : NULL;
    const struct device_matrix *matrix = naming_experts(trial, experts);
    struct device_routes *routes = must(device->ops->new_routes(device, pairs, &error), &error);
    struct device_groups *groups = must(device->ops->new_groups(device, experts, &error), &error);
    struct device_buffer *scores = make_buffer(trial, rows, experts), *in = make_buffer(trial, rows, 1);
    struct device_buffer *sorted = make_buffer(trial, pairs, 1),
                         *answers = make_buffer(trial, pairs, experts);
    struct device_buffer *shared_rows = make_buffer(trial, rows, experts),
                         *gate_rows = make_buffer(trial, rows, 1);
    const struct combine_op combine = {answers, routes, has_shared ? shared_rows : NULL,
                                       has_gate ? gate_rows : NULL, make_buffer(trial, rows, experts)};
    float *got = trial_alloc(trial, (size_t)rows * experts, sizeof *got);
    reserve_steps(trial, rows, (struct head_shape){0});
    for (int first = 0, count; (count = trial_chunk(trial, rows - first)); first += count) {
        device->ops->write_rows(device, scores, count, logits + (size_t)first * experts);
        device->ops->write_rows(device, shared_rows, count, shared + (size_t)first * experts);
        device->ops->write_rows(device, gate_rows, count, gates + first);
        device->ops->write_rows(device, in, count, ones);
        device->ops->route(device, count, scores, &routing, bias_vector, routes);
        device->ops->permute(device, count, in, routes, sorted, groups);
        device->ops->grouped_linear(device, groups, sorted, matrix, answers);
        device->ops->combine(device, count, &combine);
        read_back(trial, combine.out, count, got + (size_t)first * experts);
    }

    for (size_t row = 0; row < (size_t)rows; row++) {
        double *weights = trial_alloc(trial, experts, sizeof *weights);
        if (trial->wants_formula) route_by_sorting(trial, &routing, logits + row * experts, bias, weights);
        for (size_t i = 0, at = row * experts; i < (size_t)experts; i++, at++) {
            const double beside = has_shared ? shared[at] * (has_gate ? formula_sigmoid(gates[row]) : 1) : 0;
            trial_report(trial, got[at], weights[i] + beside, 8 * ROUNDING * (weights[i] + fabs(beside)));
        }
    }
}
