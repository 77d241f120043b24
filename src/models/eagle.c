#include "models/eagle.h"

#include <stdio.h>

enum { BUFFER_COUNT = 5 };

static int taps_width(const struct eagle_config *eagle) {
    return eagle->taps.count * eagle->tap_width;
}

void eagle_wire(struct eagle_block *block, struct loader *loader, const struct model_config *config) {
    const struct eagle_config *eagle = block->config;
    const int hidden = config->hidden_size;
    const struct linear_spec fusion = {.parts = {{"fc", hidden}},
                                       .columns = eagle->third ? taps_width(eagle) : 2 * hidden,
                                       .biased = eagle->fusion_bias,
                                       .role.team = TEAM_ATTENTION};
    loader_set_prefix(loader, "model.");
    loader_add_linear(loader, &fusion, &block->fusion);
    if (eagle->norm_all_taps) loader_add_norm(loader, "input_norm", taps_width(eagle), &block->taps_norm);
    for (int i = 0; eagle->norm_each_tap && i < eagle->taps.count; i++) {
        char module[32];
        snprintf(module, sizeof module, "fc_norm.%d", i);
        loader_add_norm(loader, module, eagle->tap_width, &block->tap_norms[i]);
    }

    loader_set_prefix(loader, LAYER_PREFIX "0.");
    if (eagle->third) {
        loader_add_norm(loader, "input_layernorm", hidden, &block->embedding_norm);
        loader_add_norm(loader, "hidden_norm", hidden, &block->stream_norm);
    }
    attention_wire(&block->attention, loader, config, 0, eagle->third ? 2 * hidden : hidden);
    feed_forward_wire(&block->feed_forward, loader, config, 0);
}

bool eagle_list_cases(const struct eagle_block *block, const struct model_config *config,
                      struct case_list *cases, ud_error *error) {
    const struct eagle_config *eagle = block->config;
    const struct op_case all[] = {
        {OP_COPY_COLUMNS, .width = config->hidden_size},
        {OP_COPY_COLUMNS, .width = eagle->tap_width},
        {OP_GATHER_ROWS, .width = taps_width(eagle)},
        {OP_ADD_NORM, .width = eagle->norm_all_taps ? taps_width(eagle) : eagle->tap_width},
    };
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (!case_list_add(cases, &all[i], error)) return false;
    return true;
}

static void plan_buffers(struct eagle_block *block, const struct model_config *config,
                         struct buffer_plan plans[BUFFER_COUNT]) {
    const struct eagle_config *eagle = block->config;
    plans[0] = (struct buffer_plan){&block->joined, 2 * config->hidden_size};
    plans[1] = (struct buffer_plan){&block->taps, eagle->third ? taps_width(eagle) : 0};
    plans[2] = (struct buffer_plan){&block->normed_taps, eagle->norm_all_taps ? taps_width(eagle) : 0};
    plans[3] = (struct buffer_plan){&block->tap, eagle->norm_each_tap ? eagle->tap_width : 0};
    plans[4] = (struct buffer_plan){&block->normed_tap, plans[3].width};
}

size_t eagle_row_bytes(const struct eagle_block *block, const struct model_config *config) {
    struct eagle_block unused = {.config = block->config};
    struct buffer_plan plans[BUFFER_COUNT];
    plan_buffers(&unused, config, plans);
    return buffer_plans_values(plans, BUFFER_COUNT) * sizeof(float);
}

bool eagle_reserve(struct eagle_block *block, const struct pass *pass, int max_rows, ud_error *error) {
    struct buffer_plan plans[BUFFER_COUNT];
    plan_buffers(block, pass->config, plans);
    return mesh_make_buffers(&pass->mesh, plans, BUFFER_COUNT, max_rows, error);
}

static void copy(struct pass *pass, int width, struct column_range from, struct column_range to) {
    pass->device->ops->copy_columns(pass->device, pass->rows, width, from, to);
}

static void join(const struct eagle_block *block, struct pass *pass, struct device_buffer *part, int half) {
    const int hidden = pass->config->hidden_size;
    copy(pass, hidden, (struct column_range){part, 0}, (struct column_range){block->joined, half * hidden});
}

static void fuse_taps(const struct eagle_block *block, struct pass *pass, struct device_buffer *out) {
    const struct eagle_config *eagle = block->config;
    struct device_buffer *taps = eagle->norm_all_taps ? block->normed_taps : block->taps;
    if (eagle->norm_all_taps) pass_norm(pass, block->taps, &block->taps_norm, taps);
    for (int i = 0; eagle->norm_each_tap && i < eagle->taps.count; i++) {
        const struct column_range place = {taps, i * eagle->tap_width};
        copy(pass, eagle->tap_width, place, (struct column_range){block->tap, 0});
        pass_norm(pass, block->tap, &block->tap_norms[i], block->normed_tap);
        copy(pass, eagle->tap_width, (struct column_range){block->normed_tap, 0}, place);
    }
    pass_project(pass, taps, block->fusion, out);
}

/* Leaves the stream in `residual`, and gives attention's input. */
static struct device_buffer *start_third(const struct eagle_block *block, struct pass *pass,
                                         struct device_buffer *embedded, struct device_buffer *features) {
    pass_norm(pass, embedded, &block->embedding_norm, pass->normed);
    join(block, pass, pass->normed, 0);
    pass_norm(pass, features, &block->stream_norm, embedded);
    join(block, pass, embedded, 1);
    pass->residual = block->config->norm_before_residual ? embedded : features;
    pass->spare_residual = block->config->norm_before_residual ? features : embedded;
    return block->joined;
}

static struct device_buffer *start_first(const struct eagle_block *block, struct pass *pass,
                                         struct device_buffer *embedded, struct device_buffer *features) {
    join(block, pass, embedded, 0);
    join(block, pass, features, 1);
    pass_project(pass, block->joined, block->fusion, pass->residual);
    return pass->residual;
}

void eagle_attend(const struct eagle_block *block, struct pass *pass, const struct embedding *embedding,
                  struct eagle_features features) {
    struct device *device = pass->device;
    const bool third = block->config->third, fuses = third && features.tapped;
    struct device_buffer *embedded = pass->residual, *chosen = pass->spare_residual;
    device->ops->gather_rows(device, features.buffer, features.rows, pass->rows,
                             fuses ? block->taps : chosen);
    if (fuses) fuse_taps(block, pass, chosen);
    embedding_run(embedding, pass, 1, embedded);
    attention_attend(&block->attention, pass,
                     (third ? start_third : start_first)(block, pass, embedded, chosen));
    pass->has_delta = true;
}

void eagle_finish(const struct eagle_block *block, struct pass *pass) {
    attention_project(&block->attention, pass);
    feed_forward(&block->feed_forward, pass);
}
