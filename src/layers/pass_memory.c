/* Plans and makes the buffers of a pass. */
#include "layers/pass.h"

enum { GROUP_BUFFERS = 13, STAGE_BUFFERS = 10 };

struct pass_plans {
    struct buffer_plan group[GROUP_BUFFERS]; /* with the rows of one attention group */
    struct buffer_plan stage[STAGE_BUFFERS]; /* with those of all */
};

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
        {&pass->all_heads, cut ? config->head_count * config_head_output(config) : 0},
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
