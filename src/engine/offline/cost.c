/* What a piece of work must read and compute, for setting a measured time against the hardware's limits. */
#include <math.h>

#include "engine/internal.h"

bool engine_measure_limits(ud_engine *engine, struct engine_limits *per_second, ud_error *error) {
    struct device_limits limits = {0};
    if (!engine->device->ops->measure_limits(engine->device, model_facts(engine->model)->dtype, &limits,
                                             error))
        return false;
    const bool integers = model_facts(engine->model)->mostly_integers && limits.int8_operations > 0;
    const int ranks = engine->info.ranks;
    *per_second = (struct engine_limits){
        .bytes = ranks * limits.bytes_per_second,
        .sustained_bytes =
            ranks * (limits.sustained_bytes > 0 ? limits.sustained_bytes : limits.bytes_per_second),
        .flops = ranks * (integers ? limits.int8_operations : limits.flops)};
    return true;
}

/* The keys that the rows before `end` see, all together. */
static double keys_seen(double end, int window) {
    const double growing = window ? fmin(end, window) : end;
    return growing * (growing + 1) / 2 + (end - growing) * window;
}

/* With even routing, the share of a layer's experts that some row chooses. */
static double experts_reached(const struct routing *routing, double rows) {
    return routing->experts ? 1 - pow(1 - (double)routing->top_k / routing->experts, rows) : 0;
}

struct engine_work engine_step_work(const ud_engine *engine, int sequences, int first, int rows) {
    const struct model_config *config = &engine->config;
    const struct model_facts *facts = model_facts(engine->model);
    const struct head_shape shape = facts->kv_shape;
    double pairs = 0, keys = 0;
    for (int layer = 0; layer < config->layer_count; layer++) {
        const int window = config->layers[layer].window;
        pairs += keys_seen(first + rows, window) - keys_seen(first, window);
        keys += (window ? MIN(first, window - 1) : first) + rows;
    }
    const double key_bytes = (double)shape.kv_heads *
                             (shape.key_size + (shape.value_in_key ? 0 : shape.value_size)) *
                             (double)dtype_size(engine->sizes.kv.dtype);
    const double pair_flops = 2.0 * shape.heads * (shape.key_size + shape.value_size);
    const double reached = experts_reached(&config->experts.routing, (double)sequences * rows);
    return (struct engine_work){
        .bytes = (facts->dense_bytes + reached * facts->expert_bytes) * (1 - engine->device->weight_saving) +
                 sequences * keys * key_bytes,
        .flops = sequences * (rows * facts->block_flops + pairs * pair_flops + facts->head_flops),
    };
}
