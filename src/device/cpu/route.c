/* Chooses each row's experts. Scores are doubles, so that two logits which differ do not tie by rounding. */
#include <math.h>

#include "device/cpu/internal.h"

static void score_softmax(const float *logits, int count, double *scores) {
    double max = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++) max = MAX(logits[i], max);
    for (int i = 0; i < count; i++) sum += scores[i] = exp(logits[i] - max);
    for (int i = 0; i < count; i++) scores[i] /= sum;
}

static void score_sigmoid(const float *logits, int count, double *scores) {
    for (int i = 0; i < count; i++) scores[i] = 1 / (1 + exp(-(double)logits[i]));
}

static void score_sqrt_softplus(const float *logits, int count, double *scores) {
    for (int i = 0; i < count; i++)
        scores[i] = sqrt(fmax(logits[i], 0) + log1p(exp(-fabs((double)logits[i]))));
}

static void (*const scorers[SCORING_COUNT])(const float *logits, int count, double *scores) = {
    [SCORING_SOFTMAX] = score_softmax,
    [SCORING_SIGMOID] = score_sigmoid,
    [SCORING_SQRT_SOFTPLUS] = score_sqrt_softplus,
};

/* The places of the `wanted` largest, in order, and of equals the first. They are distinct even among NaNs.
 */
static void choose_largest(const double *merits, int count, int wanted, int32_t *chosen) {
    for (int32_t candidate = 0, kept = 0; candidate < count; candidate++) {
        if (kept == wanted && !(merits[candidate] > merits[chosen[wanted - 1]])) continue;
        int at = kept < wanted ? kept++ : wanted - 1;
        for (; at > 0 && merits[candidate] > merits[chosen[at - 1]]; at--) chosen[at] = chosen[at - 1];
        chosen[at] = candidate;
    }
}

static void drop_weaker_groups(const struct routing *routing, double *merits) {
    const int size = routing->experts / routing->groups, top = MIN(routing->group_top, size);
    double group_merits[MAX_EXPERTS] = {0};
    int32_t chosen[MAX_EXPERTS] = {0};
    bool kept[MAX_EXPERTS] = {0};
    for (int group = 0; group < routing->groups; group++) {
        choose_largest(merits + group * size, size, top, chosen);
        for (int i = 0; i < top; i++) group_merits[group] += merits[group * size + chosen[i]];
    }
    choose_largest(group_merits, routing->groups, routing->kept_groups, chosen);
    for (int i = 0; i < routing->kept_groups; i++) kept[chosen[i]] = true;
    for (int expert = 0; expert < routing->experts; expert++)
        if (!kept[expert / size]) merits[expert] = -INFINITY;
}

struct route_job {
    const struct device_buffer *logits;
    const struct routing *routing;
    const struct device_vector *bias;
    struct device_routes *routes;
};

static void route_row(void *context, int row, int thread) {
    (void)thread;
    const struct route_job *job = context;
    const struct routing *routing = job->routing;
    int32_t *chosen = job->routes->experts + (size_t)row * routing->top_k;
    float *weights = job->routes->weights + (size_t)row * routing->top_k;
    double scores[MAX_EXPERTS], merits[MAX_EXPERTS], sum = 1e-20;

    scorers[routing->scoring](buffer_row(job->logits, row), routing->experts, scores);
    for (int i = 0; i < routing->experts; i++) merits[i] = scores[i] + (job->bias ? job->bias->values[i] : 0);
    if (routing->kept_groups < routing->groups) drop_weaker_groups(routing, merits);
    choose_largest(merits, routing->experts, routing->top_k, chosen);
    for (int i = 0; i < routing->top_k; i++) sum += scores[chosen[i]];
    for (int i = 0; i < routing->top_k; i++)
        weights[i] = (float)(scores[chosen[i]] / (routing->renormalize ? sum : 1) * routing->scale);
}

void cpu_route(struct device *device, int rows, const struct device_buffer *logits,
               const struct routing *routing, const struct device_vector *selection_bias,
               struct device_routes *routes) {
    enum { COST_PER_EXPERT = 32 }; /* in values of a plain pass over a row */
    struct route_job job = {logits, routing, selection_bias, routes};
    routes->top_k = routing->top_k;
    cpu_for_rows(cpu_of(device), rows, COST_PER_EXPERT * routing->experts, route_row, &job);
}
