/* Chooses each row's experts, in float32. */
#include <float.h>

#include "device/ascend/operations.h"

#define COMPOSED "routing is composed"

enum { MAX_GATED_EXPERTS = 2048, GATE_GROUP_MULTIPLE = 32, SCORING_BY_SIGMOID = 1 };

static const double WEIGHT_EPSILON = 1e-20, NEVER_CHOSEN = -1e30;

struct device_routes *npu_new_routes(struct device *device, int pairs, ud_error *error) {
    struct npu *npu = npu_of(device);
    struct device_routes *routes = npu_allocate_host(npu, 1, sizeof *routes);
    if (!routes) return npu_made(npu, NULL, error);
    routes->experts = npu_allocate(npu, ACL_INT32, SHAPE(pairs));
    routes->weights = npu_allocate(npu, ACL_FLOAT, SHAPE(pairs));
    routes->places = npu_allocate(npu, ACL_INT32, SHAPE(pairs));
    routes->row_numbers = npu_allocate(npu, ACL_INT64, SHAPE(pairs, 1));
    int64_t *numbers = npu_stage(npu, routes->row_numbers);
    for (int i = 0; numbers && i < pairs; i++) numbers[i] = i;
    npu_send(npu, routes->row_numbers, numbers);
    return npu_made(npu, routes, error);
}

/* CANN does not define what combining makes of a pair with no expert, so that goes to the first, with no
 * weight. */
void npu_write_routes(struct device *device, struct device_routes *routes, int rows, int top_k,
                      const int32_t *experts, const float *weights) {
    struct npu *npu = npu_of(device);
    routes->top_k = top_k;
    const struct view experts_to = routes_view(routes, routes->experts, rows),
                      weights_to = routes_view(routes, routes->weights, rows);
    int32_t *staged_experts = npu_stage(npu, experts_to);
    float *staged_weights = npu_stage(npu, weights_to);
    for (int pair = 0; staged_experts && staged_weights && pair < rows * top_k; pair++) {
        staged_experts[pair] = MAX(experts[pair], 0);
        staged_weights[pair] = experts[pair] < 0 ? 0 : weights[pair];
    }
    npu_send(npu, experts_to, staged_experts);
    npu_send(npu, weights_to, staged_weights);
}

bool npu_read_routes(struct device *device, const struct device_routes *routes, int rows, int32_t *experts,
                     float *weights, ud_error *error) {
    struct npu *npu = npu_of(device);
    const struct view experts_from = routes_view(routes, routes->experts, rows),
                      weights_from = routes_view(routes, routes->weights, rows);
    void *staged_experts = npu_stage(npu, experts_from);
    npu_receive(npu, staged_experts, experts_from);
    const void *staged_weights = npu_download(npu, weights_from);
    if (staged_experts && staged_weights) {
        memcpy(experts, staged_experts, view_bytes(experts_from));
        memcpy(weights, staged_weights, view_bytes(weights_from));
    }
    return npu_take_failure(npu, error);
}

struct route_job {
    const struct routing *routing;
    struct view logits, bias, row_numbers;
    struct view experts, weights;
};

static bool route_fused(struct npu *npu, const struct route_job *job) {
    const struct routing *routing = job->routing;
    const bool grouped = routing->kept_groups < routing->groups;
    const int groups = grouped ? routing->groups : 1, group_size = routing->experts / groups;
    const struct view scores = npu_temporary(npu, ACL_FLOAT, job->logits.shape);
    if (routing->scoring == SCORING_SOFTMAX && !grouped && !view_exists(job->bias)) {
        if (!npu_prefers(npu, OPERATOR_MoeGatingTopKSoftmaxV2, COMPOSED)) return false;
        LAUNCH(npu, MoeGatingTopKSoftmaxV2, T(job->logits), NULL, routing->top_k, routing->renormalize, false,
               T(job->weights), T(job->experts), T(scores));
        if (routing->scale != 1) npu_copy(npu, job->weights, npu_times(npu, job->weights, routing->scale));
    } else if (routing->scoring == SCORING_SIGMOID && routing->renormalize && group_size > 2 &&
               ROUND_UP(group_size, GATE_GROUP_MULTIPLE) * groups <= MAX_GATED_EXPERTS) {
        if (!npu_prefers(npu, OPERATOR_MoeGatingTopK, COMPOSED)) return false;
        LAUNCH(npu, MoeGatingTopK, T(job->logits), T(job->bias), routing->top_k,
               grouped ? routing->kept_groups : 1, groups, routing->group_top == 2, 0, SCORING_BY_SIGMOID,
               false, routing->scale, WEIGHT_EPSILON, T(job->weights), T(job->experts), T(scores));
    } else {
        work_detour(&npu->notes, COMPOSED ", as CANN has no operator for this rule");
        return false;
    }
    return true;
}

/* Composed, it is log1p(e^x), with e^x as the ratio of two sigmoids, up to where it is a straight line. */
static struct view softplus(struct npu *npu, struct view x) {
    enum { LINEAR_FROM = 20, ZERO_BELOW = -80 };
    const struct view out = npu_temporary(npu, x.type, x.shape);
    if (npu_prefers(npu, OPERATOR_Softplus, "softplus is composed")) {
        LAUNCH(npu, Softplus, T(x), REAL(1), REAL(LINEAR_FROM), T(out));
        return out;
    }
    const struct view curved = npu_clamp(npu, x, ZERO_BELOW, LINEAR_FROM);
    const struct view rising = npu_sigmoid(npu, curved),
                      falling = npu_sigmoid(npu, npu_times(npu, curved, -1));
    const struct view power = npu_divide(npu, rising, falling);
    LAUNCH(npu, Log1p, T(power), T(out));
    return npu_add(npu, out, npu_clamp(npu, npu_plus(npu, x, -LINEAR_FROM), 0, FLT_MAX), 1);
}

static struct view score(struct npu *npu, enum expert_scoring scoring, struct view logits) {
    if (scoring == SCORING_SOFTMAX) return npu_softmax(npu, logits);
    if (scoring == SCORING_SIGMOID) return npu_sigmoid(npu, logits);
    return npu_sqrt(npu, softplus(npu, logits));
}

struct extremes {
    struct view values, indices;
};

static struct extremes find_extremes(struct npu *npu, struct view x, int count, bool largest) {
    const int last = x.shape.rank - 1;
    struct extremes found = {.values = npu_temporary(npu, x.type, shape_with(x.shape, last, count))};
    found.indices = npu_temporary(npu, ACL_INT64, found.values.shape);
    LAUNCH(npu, Topk, T(x), count, last, largest, true, T(found.values), T(found.indices));
    return found;
}

static struct view drop_weaker_groups(struct npu *npu, const struct routing *routing, struct view merits) {
    const int size = routing->experts / routing->groups;
    const struct view groups = view_split(merits, 1, size);
    const struct view best = find_extremes(npu, groups, MIN(routing->group_top, size), true).values;
    const struct view totals = view_at(npu_sum(npu, best, 2), 2, 0);
    const struct view weak =
        find_extremes(npu, totals, routing->groups - routing->kept_groups, false).indices;
    const struct view zeros = npu_temporary(npu, ACL_FLOAT, totals.shape),
                      penalties = npu_temporary(npu, ACL_FLOAT, totals.shape);
    npu_zero(npu, zeros);
    LAUNCH(npu, ScatterValue, T(zeros), 1, T(weak), REAL(NEVER_CHOSEN), 0, T(penalties));
    return view_reshape(npu_add(npu, groups, view_lift(penalties, 2), 1), merits.shape);
}

static void route_composed(struct npu *npu, const struct route_job *job) {
    const struct routing *routing = job->routing;
    const struct view scores = score(npu, routing->scoring, job->logits);
    struct view merits = view_exists(job->bias) ? npu_add(npu, scores, job->bias, 1) : scores;
    if (routing->kept_groups < routing->groups) merits = drop_weaker_groups(npu, routing, merits);
    const struct extremes chosen = find_extremes(npu, merits, routing->top_k, true);
    struct view weights = chosen.values;
    if (view_exists(job->bias))
        npu_select_rows(npu, view_reshape(scores, SHAPE(shape_count(scores.shape), 1)),
                        npu_add(npu, chosen.indices, job->row_numbers, routing->experts), weights);
    if (routing->renormalize)
        weights = npu_divide(npu, weights, npu_plus(npu, npu_sum(npu, weights, 1), WEIGHT_EPSILON));
    npu_copy(npu, job->weights, npu_times(npu, weights, routing->scale));
    npu_copy(npu, job->experts, chosen.indices);
}

void npu_route(struct device *device, int rows, const struct device_buffer *logits,
               const struct routing *routing, const struct device_vector *selection_bias,
               struct device_routes *routes) {
    struct npu *npu = npu_begin_operation(device);
    routes->top_k = routing->top_k;
    if (rows == 0) return;
    const struct route_job job = {
        .routing = routing,
        .logits = npu_as(npu, ACL_FLOAT, buffer_rows(logits, rows)),
        .bias = selection_bias ? selection_bias->wide : (struct view){0},
        .row_numbers = view_narrow(routes->row_numbers, 0, 0, rows),
        .experts = routes_view(routes, routes->experts, rows),
        .weights = routes_view(routes, routes->weights, rows),
    };
    if (!route_fused(npu, &job)) route_composed(npu, &job);
}
