/* Chooses each row's experts. Scores are doubles, so that two logits which differ do not tie by rounding. */
#include <math.h>

#include "device/cpu/internal.h"

/* One thread's. Only the start of each array is touched. */
struct route_scratch {
    double scores[MAX_EXPERTS], merits[MAX_EXPERTS], group_merits[MAX_EXPERTS];
    int32_t ranked[MAX_EXPERTS];
};

bool cpu_reserve_route(struct cpu_device *cpu, ud_error *error) {
    cpu->route_scratch =
        arena_alloc(&cpu->scratch, thread_pool_size(cpu->pool), sizeof *cpu->route_scratch, "routing", error);
    return cpu->route_scratch != NULL;
}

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

static void drop_weaker_groups(const struct routing *routing, struct route_scratch *scratch) {
    const int size = routing->experts / routing->groups, top = MIN(routing->group_top, size);
    for (int group = 0; group < routing->groups; group++) {
        const double *merits = scratch->merits + group * size;
        choose_largest(merits, size, top, scratch->ranked);
        scratch->group_merits[group] = 0;
        for (int i = 0; i < top; i++) scratch->group_merits[group] += merits[scratch->ranked[i]];
    }
    choose_largest(scratch->group_merits, routing->groups, routing->groups, scratch->ranked);
    for (int rank = routing->kept_groups; rank < routing->groups; rank++)
        for (int i = 0; i < size; i++) scratch->merits[scratch->ranked[rank] * size + i] = -INFINITY;
}

struct route_job {
    struct route_scratch *scratch;
    const struct device_buffer *logits;
    const struct routing *routing;
    const struct device_vector *bias;
    struct device_routes *routes;
};

static void route_row(void *context, int row, int thread) {
    const struct route_job *job = context;
    struct route_scratch *scratch = &job->scratch[thread];
    const struct routing *routing = job->routing;
    int32_t *chosen = job->routes->experts + (size_t)row * routing->top_k;
    float *weights = job->routes->weights + (size_t)row * routing->top_k;
    double *scores = scratch->scores, *merits = scratch->merits, sum = 1e-20;

    scorers[routing->scoring](buffer_row(job->logits, row), routing->experts, scores);
    for (int i = 0; i < routing->experts; i++) merits[i] = scores[i] + (job->bias ? job->bias->values[i] : 0);
    if (routing->kept_groups < routing->groups) drop_weaker_groups(routing, scratch);
    choose_largest(merits, routing->experts, routing->top_k, chosen);
    for (int i = 0; i < routing->top_k; i++) sum += scores[chosen[i]];
    for (int i = 0; i < routing->top_k; i++)
        weights[i] = (float)(scores[chosen[i]] / (routing->renormalize ? sum : 1) * routing->scale);
}

void cpu_route(struct device *device, int rows, const struct device_buffer *logits,
               const struct routing *routing, const struct device_vector *selection_bias,
               struct device_routes *routes) {
    enum { COST_PER_EXPERT = 32 }; /* in values of a plain pass over a row */
    struct route_job job = {cpu_of(device)->route_scratch, logits, routing, selection_bias, routes};
    routes->top_k = routing->top_k;
    cpu_for_rows(cpu_of(device), rows, COST_PER_EXPERT * routing->experts, route_row, &job);
}
