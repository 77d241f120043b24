#include "layers/moe/dispatcher.h"

static bool reserve(struct dispatcher *dispatcher, const struct expert_shape *shape, int max_pairs,
                    ud_error *error) {
    struct device *device = dispatcher->mesh.device = dispatcher->device;
    dispatcher->top_k = shape->top_k;
    return (dispatcher->routes = device->ops->new_routes(device, max_pairs, error)) &&
           expert_batch_reserve(&dispatcher->batch, &dispatcher->mesh, &dispatcher->ranks, shape, max_pairs,
                                error);
}

static void dispatch(struct dispatcher *dispatcher, int rows, const struct device_buffer *in) {
    struct device *device = dispatcher->device;
    dispatcher->batch.edges[1] = rows * dispatcher->top_k;
    device->ops->permute(device, rows, in, dispatcher->routes, dispatcher->batch.rows,
                         dispatcher->batch.groups);
}

static void combine(struct dispatcher *dispatcher, int rows, struct shared_output shared,
                    struct device_buffer *out) {
    const struct combine_op op = {dispatcher->batch.out, dispatcher->routes, shared.rows, shared.gate, out};
    dispatcher->device->ops->combine(dispatcher->device, rows, &op);
}

const struct dispatcher_ops local_dispatcher = {.reserve = reserve, .dispatch = dispatch, .combine = combine};
