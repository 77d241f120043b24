#include "layers/pass.h"

#include <math.h>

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
        cut_heads(&pass->ranks, config_head_shape(pass->config), config_head_output(pass->config));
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
