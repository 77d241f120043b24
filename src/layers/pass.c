#include "layers/pass.h"

#include <math.h>

enum { GROUP_BUFFERS = 13, STAGE_BUFFERS = 10 };

struct pass_plans {
    struct buffer_plan group[GROUP_BUFFERS]; /* with the rows of one attention group */
    struct buffer_plan stage[STAGE_BUFFERS]; /* with those of all */
};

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

void pass_init(struct pass *pass, const struct model_config *config, const struct model_ranks *ranks) {
    struct head_shape heads = config_head_shape(config);
    const struct head_share own = share_heads(ranks, heads);
    heads.heads = own.heads.count;
    heads.kv_heads = own.kv_heads.count;
    *pass = (struct pass){.config = config,
                          .ranks = *ranks,
                          .layers = share_layers(ranks, config->layer_count),
                          .heads = heads,
                          .gated.cut = cut_columns(ranks, TEAM_STAGE, config->intermediate_size),
                          .shared_gated.cut = cut_columns(ranks, TEAM_SHARED, config->experts.shared_size)};
}

/* Of one head's output, as the output projection takes it. */
static int head_output_size(const struct model_config *config) {
    return config->latent.kv_rank ? config->latent.value_size : config->head_size;
}

static void plan_group_buffers(struct pass *pass, struct pass_plans *plans) {
    const struct model_config *config = pass->config;
    const struct latent_config *latent = &config->latent;
    const struct head_shape shape = pass->heads;
    const int hidden = config->hidden_size, queries = shape.heads * shape.key_size,
              attended = shape.heads * shape.value_size;
    const bool cut = team_size(&pass->ranks, TEAM_ATTENTION) > 1;
    const struct buffer_plan all[] = {
        {&pass->residual, hidden},
        {&pass->normed, hidden},
        {&pass->spare_residual, hidden},
        {&pass->qkv,
         latent->kv_rank ? shape.key_size : queries + shape.kv_heads * (shape.key_size + shape.value_size)},
        {&pass->queries, queries},
        {&pass->attended, attended},
        {&pass->spare_attended, attended},
        {&pass->query_low, latent->query_rank},
        {&pass->query_normed, latent->query_rank},
        {&pass->query_heads, latent->kv_rank ? shape.heads * config->head_size : 0},
        {&pass->head_values, latent->kv_rank ? shape.heads * latent->value_size : 0},
        {&pass->all_heads, cut ? config->head_count * head_output_size(config) : 0},
        {&pass->projected, cut ? share_columns(&pass->ranks, TEAM_ATTENTION, hidden).count : 0},
    };
    _Static_assert(sizeof all == sizeof plans->group, "one plan for each buffer");
    memcpy(plans->group, all, sizeof all);
}

static void plan_stage_buffers(struct pass *pass, struct pass_plans *plans) {
    const struct model_config *config = pass->config;
    const struct model_ranks *ranks = &pass->ranks;
    const struct experts_config *experts = &config->experts;
    const int hidden = config->hidden_size;
    const bool deals = experts->routing.experts && ranks->dispatch != DISPATCH_TENSOR &&
                       team_size(ranks, TEAM_ATTENTION) > 1;
    bool any_dense = false;
    for (int i = 0; i < config->layer_count; i++) any_dense |= !config->layers[i].sparse;
    const struct buffer_plan all[] = {
        {&pass->gated.own, any_dense ? cut_kept(pass->gated.cut, ranks->rank).count : 0},
        {&pass->gated.whole, any_dense && ranks->size > 1 ? config->intermediate_size : 0},
        {&pass->shared_gated.own, cut_kept(pass->shared_gated.cut, ranks->rank).count},
        {&pass->shared_gated.whole, pass->shared_gated.cut.ways > 1 ? experts->shared_size : 0},
        {&pass->shared, experts->shared_size ? share_columns(ranks, TEAM_SHARED, hidden).count : 0},
        {&pass->shared_gate, experts->shared_size && experts->shared_gate},
        {&pass->all_normed, ranks->attention_groups > 1 ? hidden : 0},
        {&pass->cut_delta, ranks->size > 1 ? share_columns(ranks, TEAM_STAGE, hidden).count : 0},
        {&pass->dealt_normed, deals ? hidden : 0},
        {&pass->dealt_delta, deals ? hidden : 0},
    };
    _Static_assert(sizeof all == sizeof plans->stage, "one plan for each buffer");
    memcpy(plans->stage, all, sizeof all);
}

static struct pass_plans plan_buffers(struct pass *pass) {
    struct pass_plans plans;
    plan_group_buffers(pass, &plans);
    plan_stage_buffers(pass, &plans);
    return plans;
}

size_t pass_row_bytes(struct pass *pass) {
    const struct expert_shape experts = config_expert_shape(pass->config);
    const struct pass_plans plans = plan_buffers(pass);
    const size_t of_group = buffer_plans_values(plans.group, GROUP_BUFFERS) + pass->config->rope.rotary_size;
    const size_t of_stage = buffer_plans_values(plans.stage, STAGE_BUFFERS) + experts.experts +
                            experts.top_k * dispatcher_values(&pass->ranks, &experts);
    return (of_group + pass->ranks.attention_groups * of_stage) * sizeof(float);
}

static bool reserve_mesh(struct pass *pass, struct link *link, int rows, ud_error *error) {
    int32_t *counting = arena_alloc(&pass->arena, rows, sizeof *counting, "a step", error);
    for (int row = 0; counting && row < rows; row++) counting[row] = row;
    pass->mesh = (struct mesh){pass->device, link, pass->ranks.rank, pass->ranks.size, counting};
    return counting != NULL;
}

static bool reserve_angles(struct pass *pass, int rows, ud_error *error) {
    const int width = pass->config->rope.rotary_size;
    return width == 0 ||
           ((pass->angles = pass->device->ops->new_buffer(pass->device, rows, width, true, error)) &&
            (pass->host_angles = arena_alloc(&pass->arena, rows, width * sizeof(float), "RoPE", error)));
}

static bool reserve_experts(struct pass *pass, int rows, ud_error *error) {
    struct device *device = pass->device;
    const struct expert_shape shape = config_expert_shape(pass->config);
    pass->dispatcher = (struct dispatcher){.ops = dispatcher_for(&pass->ranks),
                                           .device = device,
                                           .ranks = pass->ranks,
                                           .mesh = pass->mesh,
                                           .arena = &pass->arena};
    return shape.experts == 0 ||
           ((pass->router_logits = device->ops->new_buffer(device, rows, shape.experts, true, error)) &&
            pass->dispatcher.ops->reserve(&pass->dispatcher, &shape, rows * shape.top_k, error));
}

bool pass_reserve(struct pass *pass, struct device *device, struct link *link, int max_rows,
                  ud_error *error) {
    const int64_t all_rows = (int64_t)max_rows * pass->ranks.attention_groups,
                  pairs = all_rows * MAX(pass->config->experts.routing.top_k, 1);
    if (pairs > INT32_MAX)
        return FAIL(
            error, UD_ERR_INVALID,
            "a step of all attention groups could give the experts %lld rows, but at most %d are allowed; "
            "lower --chunked-prefill-size",
            (long long)pairs, INT32_MAX);
    const struct pass_plans plans = plan_buffers(pass);
    pass_free(pass);
    pass->device = device;
    if (!reserve_mesh(pass, link, (int)(link ? pairs : all_rows), error) ||
        !mesh_make_buffers(&pass->mesh, plans.group, GROUP_BUFFERS, max_rows, error) ||
        !mesh_make_buffers(&pass->mesh, plans.stage, STAGE_BUFFERS, (int)all_rows, error))
        return false;
    pass->delta = pass->normed;
    return reserve_angles(pass, max_rows, error) && reserve_experts(pass, (int)all_rows, error);
}

void pass_free(struct pass *pass) {
    arena_free(&pass->arena);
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

void pass_count_rows(struct pass *pass, int rows, const int32_t *group_rows) {
    const int team = team_size(&pass->ranks, TEAM_ATTENTION);
    int end = 0;
    for (int group = 0; group < pass->ranks.attention_groups; group++) {
        const int count = group_rows ? group_rows[group] : rows;
        for (int i = 0; i < team; i++)
            pass->dealt_edges[group * team + i + 1] = end += share_evenly(count, team, i).count;
        pass->group_edges[group + 1] = end;
    }
    pass->all_edges[1] = end;
    pass->rows = rows;
}

void pass_begin(struct pass *pass, const struct batch *batch, const int32_t *positions,
                const int32_t *grid_positions) {
    pass->batch = batch;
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
        .shape = pass->heads,
        .queries = pass->queries,
        .kv = pass_kv(pass, layer),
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

void pass_keep_rows(struct pass *pass, const int32_t *rows, int count, const int32_t *group_counts) {
    const bool all = count == pass->rows;
    pass_count_rows(pass, count, group_counts);
    if (all) return;
    keep(pass, rows, &pass->residual, &pass->spare_residual);
    keep(pass, rows, &pass->attended, &pass->spare_attended);
}

const struct device_buffer *pass_join_heads(const struct pass *pass, const struct device_buffer *own) {
    const struct cut heads =
        cut_heads(&pass->ranks, config_head_shape(pass->config), head_output_size(pass->config));
    return mesh_gather(&pass->mesh, own, pass_by_group(pass, heads), pass->all_heads);
}

void pass_project(const struct pass *pass, const struct device_buffer *in, const struct device_matrix *matrix,
                  struct device_buffer *out) {
    struct device_buffer *own = pass->projected ? pass->projected : out;
    const struct cut columns = cut_columns(&pass->ranks, TEAM_ATTENTION, pass->config->hidden_size);
    pass->device->ops->linear(pass->device, pass->rows, in, matrix, own);
    mesh_gather(&pass->mesh, own, pass_by_group(pass, columns), out);
}

static struct site deal_rows(const struct pass *pass) {
    const struct cut whole = uncut(pass->config->hidden_size);
    const struct spread dealt = {pass->dealt_edges, 1, whole};
    struct share rows = spread_rows(dealt, pass->ranks.rank);
    if (!pass->dealt_normed) return (struct site){rows.count, pass->normed, pass->delta, dealt};
    rows.first -= spread_rows(pass_by_group(pass, whole), pass->ranks.rank).first;
    mesh_take_rows(&pass->mesh, pass->normed, rows, pass->dealt_normed);
    return (struct site){rows.count, pass->dealt_normed, pass->dealt_delta, dealt};
}

struct site pass_enter(const struct pass *pass, bool dealt) {
    if (dealt) return deal_rows(pass);
    const int hidden = pass->config->hidden_size;
    const struct move move = {.in = pass->normed,
                              .from = pass_by_group(pass, uncut(hidden)),
                              .out = pass->all_normed,
                              .to = pass_everywhere(pass, uncut(hidden))};
    return (struct site){pass->all_edges[1], mesh_move(&pass->mesh, &move),
                         pass->cut_delta ? pass->cut_delta : pass->delta,
                         pass_everywhere(pass, cut_columns(&pass->ranks, TEAM_STAGE, hidden))};
}

void pass_leave(const struct pass *pass, const struct site *site) {
    const struct spread by_group = pass_by_group(pass, uncut(pass->config->hidden_size));
    mesh_move(&pass->mesh,
              &(struct move){.in = site->out, .from = site->spread, .out = pass->delta, .to = by_group});
}
