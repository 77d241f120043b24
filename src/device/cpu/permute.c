/* Carries rows to their experts and back. */
#include <math.h>

#include "device/cpu/internal.h"

struct device_routes *cpu_new_routes(struct device *device, int pairs, ud_error *error) {
    struct arena *arena = &cpu_of(device)->scratch;
    struct device_routes *routes = arena_alloc(arena, 1, sizeof *routes, "routing", error);
    bool made = routes && (routes->experts = arena_alloc(arena, pairs, sizeof(int32_t), "routing", error)) &&
                (routes->places = arena_alloc(arena, pairs, sizeof(int32_t), "routing", error)) &&
                (routes->weights = arena_alloc(arena, pairs, sizeof(float), "routing", error));
    return made ? routes : NULL;
}

struct device_groups *cpu_new_groups(struct device *device, int count, ud_error *error) {
    struct device_groups *groups = arena_alloc(&cpu_of(device)->scratch, 1,
                                               sizeof *groups + (count + 1) * sizeof(int), "routing", error);
    if (groups) groups->count = count;
    return groups;
}

void cpu_write_routes(struct device *device, struct device_routes *routes, int rows, int top_k,
                      const int32_t *experts, const float *weights) {
    (void)device;
    routes->top_k = top_k;
    memcpy(routes->experts, experts, (size_t)rows * top_k * sizeof *experts);
    memcpy(routes->weights, weights, (size_t)rows * top_k * sizeof *weights);
}

void cpu_write_groups(struct device *device, struct device_groups *groups, const int64_t *list,
                      enum group_list_kind kind) {
    (void)device;
    for (int i = 0; i < groups->count; i++)
        groups->starts[i + 1] = (int)list[i] + (kind == GROUP_LIST_COUNTS ? groups->starts[i] : 0);
}

bool cpu_read_routes(struct device *device, const struct device_routes *routes, int rows, int32_t *experts,
                     float *weights, ud_error *error) {
    (void)device, (void)error;
    memcpy(experts, routes->experts, (size_t)rows * routes->top_k * sizeof *experts);
    memcpy(weights, routes->weights, (size_t)rows * routes->top_k * sizeof *weights);
    return true;
}

bool cpu_read_groups(struct device *device, const struct device_groups *groups, int64_t *counts,
                     ud_error *error) {
    (void)device, (void)error;
    for (int i = 0; i < groups->count; i++) counts[i] = groups->starts[i + 1] - groups->starts[i];
    return true;
}

struct permute_job {
    const struct device_routes *routes;
    const struct device_buffer *in, *out;
};

static void spread_row(void *context, int row, int thread) {
    (void)thread;
    const struct permute_job *job = context;
    const int32_t *places = job->routes->places + (size_t)row * job->routes->top_k;
    for (int i = 0; i < job->routes->top_k; i++)
        if (places[i] >= 0)
            memcpy(buffer_row(job->out, places[i]), buffer_row(job->in, row), job->in->width * sizeof(float));
}

/* A counting sort. Each expert's entry is first its end; filling from the back moves it to its start. */
void cpu_permute(struct device *device, int rows, const struct device_buffer *in,
                 struct device_routes *routes, struct device_buffer *out, struct device_groups *groups) {
    const int pairs = rows * routes->top_k;
    memset(groups->starts, 0, (groups->count + 1) * sizeof *groups->starts);
    for (int pair = 0; pair < pairs; pair++)
        if (routes->experts[pair] >= 0) groups->starts[routes->experts[pair]]++;
    for (int i = 1; i <= groups->count; i++) groups->starts[i] += groups->starts[i - 1];
    for (int pair = pairs - 1; pair >= 0; pair--)
        routes->places[pair] = routes->experts[pair] < 0 ? -1 : --groups->starts[routes->experts[pair]];

    struct permute_job job = {routes, in, out};
    cpu_for_rows(cpu_of(device), rows, in->width * routes->top_k, spread_row, &job);
}

struct combine_job {
    const struct cpu_kernels *kernels;
    const struct combine_op *op;
};

static void combine_row(void *context, int row, int thread) {
    (void)thread;
    const struct combine_job *job = context;
    const struct combine_op *op = job->op;
    const struct device_routes *routes = op->routes;
    const int width = op->out->width;
    float *out = buffer_row(op->out, row);
    memset(out, 0, width * sizeof *out);
    for (size_t pair = (size_t)row * routes->top_k, end = pair + routes->top_k; pair < end; pair++)
        if (routes->places[pair] >= 0)
            job->kernels->add_scaled(out, buffer_row(op->expert_rows, routes->places[pair]),
                                     routes->weights[pair], width);
    if (!op->shared) return;
    const float weight = op->shared_gate ? 1 / (1 + expf(-*buffer_row(op->shared_gate, row))) : 1;
    job->kernels->add_scaled(out, buffer_row(op->shared, row), weight, width);
}

void cpu_combine(struct device *device, int rows, const struct combine_op *op) {
    struct combine_job job = {&cpu_of(device)->kernels, op};
    cpu_for_rows(cpu_of(device), rows, op->out->width * op->routes->top_k, combine_row, &job);
}
