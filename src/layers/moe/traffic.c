#include "layers/moe/traffic.h"

bool traffic_reserve(struct dispatcher *dispatcher, const struct expert_shape *shape, int max_pairs,
                     int sorted_rows, ud_error *error) {
    struct device *device = dispatcher->device;
    const struct model_ranks *ranks = &dispatcher->ranks;
    struct expert_traffic *traffic = arena_alloc(dispatcher->arena, 1, sizeof *traffic, "routing", error);
    if (!traffic) return false;
    traffic->experts = shape->experts;
    traffic->hidden_size = shape->hidden_size;
    traffic->own = experts_of_group(ranks, shape->experts, ranks->rank / team_size(ranks, TEAM_EXPERTS));
    dispatcher->traffic = traffic;
    return local_dispatcher.reserve(dispatcher, shape, max_pairs, error) &&
           (traffic->sorted =
                device->ops->new_buffer(device, sorted_rows, shape->hidden_size, false, error)) &&
           (traffic->groups = device->ops->new_groups(device, shape->experts, error)) &&
           (traffic->table = arena_alloc(dispatcher->arena, ranks->size, shape->experts * sizeof(int32_t),
                                         "routing", error)) &&
           (traffic->counts =
                arena_alloc(dispatcher->arena, shape->experts, sizeof *traffic->counts, "routing", error));
}

void traffic_sort(struct dispatcher *dispatcher, int rows, const struct device_buffer *in) {
    struct device *device = dispatcher->device;
    device->ops->permute(device, rows, in, dispatcher->routes, dispatcher->traffic->sorted,
                         dispatcher->traffic->groups);
}

/* Memory is indexed with the counts, so they are checked. */
static bool read_counts(const struct dispatcher *dispatcher, int pairs, ud_error *error) {
    struct device *device = dispatcher->device;
    const struct expert_traffic *traffic = dispatcher->traffic;
    if (!device->ops->read_groups(device, traffic->groups, traffic->counts, error)) return false;
    int64_t left = pairs;
    int expert = 0;
    for (; expert < traffic->experts && traffic->counts[expert] >= 0 && traffic->counts[expert] <= left;
         expert++)
        left -= traffic->counts[expert];
    return (expert == traffic->experts && left == 0) ||
           FAIL(error, UD_ERR_INTERNAL,
                "%s sorted %d rows by expert, but its counts add up to another number", device->name, pairs);
}

void traffic_count(struct dispatcher *dispatcher, int rows) {
    struct expert_traffic *traffic = dispatcher->traffic;
    ud_error error;
    if (read_counts(dispatcher, rows * dispatcher->top_k, &error)) return;
    link_fail(dispatcher->mesh.link, &error);
    for (int expert = 0; expert < traffic->experts; expert++)
        traffic->counts[expert] = expert < dispatcher->top_k ? rows : 0;
}

void traffic_combine(struct dispatcher *dispatcher, int rows, struct shared_output shared,
                     struct device_buffer *out) {
    const struct combine_op op = {dispatcher->traffic->returned, dispatcher->routes, shared.rows, shared.gate,
                                  out};
    link_finish(dispatcher->mesh.link, dispatcher->device);
    dispatcher->device->ops->combine(dispatcher->device, rows, &op);
}
