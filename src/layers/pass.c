#include "layers/pass.h"

#include <math.h>
#include <stdlib.h>

enum { BUFFER_COUNT = 17 };

struct head_shape config_head_shape(const struct model_config *config) {
    const int rank = config->latent.kv_rank;
    if (rank) return (struct head_shape){config->head_count, 1, rank + config->rope.rotary_size, rank, true};
    return (struct head_shape){config->head_count, config->kv_head_count, config->head_size,
                               config->head_size, false};
}

struct expert_shape config_expert_shape(const struct model_config *config) {
    const struct experts_config *experts = &config->experts;
    return (struct expert_shape){
        experts->routing.experts, config->hidden_size, experts->expert_size, experts->routing.top_k, {0}};
}

static void plan_buffers(struct pass *pass, struct buffer_plan plans[BUFFER_COUNT]) {
    const struct model_config *config = pass->config;
    const struct latent_config *latent = &config->latent;
    const struct experts_config *experts = &config->experts;
    const struct head_shape shape = config_head_shape(config);
    const int hidden = config->hidden_size, queries = shape.heads * shape.key_size,
              attended = shape.heads * shape.value_size;
    bool any_dense = false;
    for (int i = 0; i < config->layer_count; i++) any_dense |= !config->layers[i].sparse;
    const struct buffer_plan all[] = {
        {&pass->residual, hidden},
        {&pass->normed, hidden},
        {&pass->spare_residual, hidden},
        {&pass->angles, config->rope.rotary_size},
        {&pass->qkv,
         latent->kv_rank ? shape.key_size : queries + shape.kv_heads * (shape.key_size + shape.value_size)},
        {&pass->queries, queries},
        {&pass->attended, attended},
        {&pass->spare_attended, attended},
        {&pass->gated, any_dense ? config->intermediate_size : 0},
        {&pass->query_low, latent->query_rank},
        {&pass->query_normed, latent->query_rank},
        {&pass->query_heads, latent->kv_rank ? shape.heads * config->head_size : 0},
        {&pass->head_values, latent->kv_rank ? shape.heads * latent->value_size : 0},
        {&pass->router_logits, experts->routing.experts},
        {&pass->shared_gated, experts->shared_size},
        {&pass->shared, experts->shared_size ? hidden : 0},
        {&pass->shared_gate, experts->shared_size && experts->shared_gate},
    };
    _Static_assert(COUNT_OF(all) == BUFFER_COUNT, "one plan for each buffer");
    memcpy(plans, all, sizeof all);
}

size_t pass_row_bytes(const struct model_config *config) {
    const struct expert_shape experts = config_expert_shape(config);
    struct pass pass = {.config = config};
    struct buffer_plan plans[BUFFER_COUNT];
    size_t values = (size_t)experts.top_k * (experts.hidden_size + experts.expert_size);
    plan_buffers(&pass, plans);
    for (int i = 0; i < BUFFER_COUNT; i++) values += plans[i].width;
    return values * sizeof(float);
}

bool pass_make_buffers(const struct pass *pass, const struct buffer_plan *plans, int count, int max_rows,
                       ud_error *error) {
    struct device *device = pass->device;
    for (int i = 0; i < count; i++) {
        const bool precise = plans[i].buffer == &pass->angles || plans[i].buffer == &pass->router_logits;
        if (plans[i].width &&
            !(*plans[i].buffer = device->ops->new_buffer(device, max_rows, plans[i].width, precise, error)))
            return false;
    }
    return true;
}

bool pass_reserve(struct pass *pass, int max_rows, ud_error *error) {
    struct device *device = pass->device;
    const struct expert_shape experts = config_expert_shape(pass->config);
    struct buffer_plan plans[BUFFER_COUNT];
    plan_buffers(pass, plans);
    if (!pass_make_buffers(pass, plans, BUFFER_COUNT, max_rows, error)) return false;
    pass->delta = pass->normed;
    pass->dispatcher = (struct dispatcher){.ops = &local_dispatcher, .device = device};
    if (experts.experts &&
        !pass->dispatcher.ops->reserve(&pass->dispatcher, &experts, max_rows * experts.top_k, error))
        return false;
    pass->host_angles =
        allocate_zeroed((size_t)max_rows * pass->config->rope.rotary_size, sizeof(float), "RoPE", error);
    return pass->host_angles != NULL;
}

void pass_free(struct pass *pass) {
    free(pass->host_angles);
}

/* Once a step, for all layers. A table of every position would be up to 64 MB, and most of it never read. */
static void compute_angles(const struct rope_config *rope, const int32_t *positions,
                           const int32_t *grid_positions, int rows, float *angles) {
    const int pairs = rope->rotary_size / 2;
    for (int row = 0; row < rows; row++, angles += rope->rotary_size) {
        for (int i = 0; i < pairs; i++) {
            const int axis = grid_positions ? rope_axis(rope, i) : 0;
            float angle =
                (float)(axis ? grid_positions[2 * row + axis - 1] : positions[row]) * rope->frequencies[i];
            angles[i] = cosf(angle) * rope->scale;
            angles[pairs + i] = sinf(angle) * rope->scale;
        }
    }
}

void pass_begin(struct pass *pass, const struct batch *batch, const int32_t *positions,
                const int32_t *grid_positions) {
    pass->batch = batch;
    pass->rows = batch->row_count;
    pass->has_delta = false;
    if (pass->device->ops->begin_step) pass->device->ops->begin_step(pass->device, batch);
    if (pass->config->rope.rotary_size == 0) return;
    compute_angles(&pass->config->rope, positions, grid_positions, pass->rows, pass->host_angles);
    pass->device->ops->write_rows(pass->device, pass->angles, pass->rows, pass->host_angles);
}

void pass_add_norm(struct pass *pass, const struct norm_weights *norm, float gain) {
    const struct add_norm_op op = {
        .residual = pass->residual,
        .delta = pass->has_delta ? pass->delta : NULL,
        .delta_scale = pass->config->residual_scale,
        .weight = norm->weight,
        .bias = norm->bias,
        .epsilon = pass->config->norm_epsilon,
        .gain = gain,
        .out = pass->normed,
    };
    pass->device->ops->add_norm(pass->device, pass->rows, &op);
    pass->has_delta = true;
}

void pass_norm(struct pass *pass, struct device_buffer *in, const struct norm_weights *norm,
               struct device_buffer *out) {
    const struct add_norm_op op = {.residual = in,
                                   .weight = norm->weight,
                                   .bias = norm->bias,
                                   .epsilon = pass->config->norm_epsilon,
                                   .gain = 1,
                                   .out = out};
    pass->device->ops->add_norm(pass->device, pass->rows, &op);
}

void pass_attend(struct pass *pass, int layer, const struct device_vector *sinks) {
    if (pass->only_caches) return;
    const struct attention_op op = {
        .shape = config_head_shape(pass->config),
        .queries = pass->queries,
        .kv = {.cache = pass->cache, .layer = layer},
        .scale = pass->config->attention_scale,
        .window = pass->config->layers[layer].window,
        .sinks = sinks,
        .out = pass->attended,
    };
    pass->device->ops->attention(pass->device, pass->batch, &op);
}

/* Gathers into a spare buffer of the same width, which then takes the first one's place. */
static void keep(struct pass *pass, const int32_t *rows, struct device_buffer **buffer,
                 struct device_buffer **spare) {
    struct device_buffer *gathered = *spare;
    pass->device->ops->gather_rows(pass->device, *buffer, rows, pass->rows, gathered);
    *spare = *buffer;
    *buffer = gathered;
}

void pass_keep_rows(struct pass *pass, const int32_t *rows, int count) {
    if (count == pass->rows) return;
    pass->rows = count;
    keep(pass, rows, &pass->residual, &pass->spare_residual);
    keep(pass, rows, &pass->attended, &pass->spare_attended);
}
