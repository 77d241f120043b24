/* Brings a planned model, and its draft, onto a device. */
#include <stdlib.h>

#include "models/internal.h"

static struct model_abilities abilities_of(const struct model *model) {
    const struct device_ops *ops = model->pass.device->ops;
    const struct model_ranks *ranks = &model->pass.ranks;
    const bool picks = ops->new_picks && !model->target && is_last_stage(model);
    /* A recording cannot hold the host's work, nor sizes that depend on routing or on other ranks' batches.
     */
    const bool fixed = ranks->attention_groups == 1 &&
                       (ranks->expert_groups == 1 || model->pass.config->experts.routing.experts == 0) &&
                       (!model->links.stage || link_is_on_device(model->links.stage));
    return (struct model_abilities){picks, picks && ops->draw_tokens,
                                    ops->begin_repeat && !model->target && fixed};
}

static bool reserve_head(struct model *model, int max_rows, ud_error *error) {
    struct device *device = model->pass.device;
    const int outputs = max_rows * model->pass.ranks.attention_groups;
    for (size_t i = 0; model->can.picks && i < COUNT_OF(model->picks); i++)
        if (!(model->picks[i] = device->ops->new_picks(device, outputs, error))) return false;
    return !is_last_stage(model) ||
           head_reserve(&model->head, &model->pass, head_link(model), max_rows,
                        model->can.picks ? PICK_SLICE_ROWS : LOGIT_SLICE_ROWS, error);
}

static bool reserve_pipeline(struct model *model, int max_rows, ud_error *error) {
    const size_t width = MAX(model->pass.config->hidden_size, tapped_width(model));
    return !model->links.pipeline || link_reserve(model->links.pipeline, max_rows * width, error);
}

/* What either side needs of a pair of target and draft. */
static bool reserve_drafting(struct model *model, int max_rows, ud_error *error) {
    const struct buffer_plan tapped = {&model->tapped, tapped_width(model)};
    if (!model->target) return mesh_make_buffers(&model->pass.mesh, &tapped, 1, max_rows, error);
    model->tapped = model->target->tapped;
    if (model->eagle.config) return eagle_reserve(&model->eagle, &model->pass, max_rows, error);
    if (model->facts.logit_count >= model->target->facts.logit_count) return true;
    free(model->known_tokens);
    model->known_tokens = allocate_zeroed(max_rows, sizeof *model->known_tokens, "the draft", error);
    return model->known_tokens != NULL;
}

static void share_matrices(struct model *model) {
    const struct eagle_config *eagle = model->eagle.config;
    if (model->tied) model->head.matrix = model->embedding.table;
    if (eagle && !eagle->own_embedding) model->embedding.table = model->target->embedding.table;
    if (eagle && !eagle->own_head) model->head.matrix = model->target->head.matrix;
}

static bool load_one(struct model *model, struct device *device, int max_rows, struct kv_layout layout,
                     int pages, ud_error *error) {
    struct pass *pass = &model->pass;
    model->loader.error = error;
    model->loader.failed = false;
    layout.layers = model->facts.kv_layers;
    layout.shape = model->facts.kv_shape;
    if (!loader_run(&model->loader, device) ||
        !pass_reserve(pass, device, links_of(model)->stage, max_rows, error))
        return false;
    share_matrices(model);
    model->can = abilities_of(model);
    model->first_residual = pass->residual;
    return embedding_reserve(&model->embedding, pass, max_rows, error) &&
           reserve_head(model, max_rows, error) && reserve_pipeline(model, max_rows, error) &&
           reserve_drafting(model, max_rows, error) &&
           given_rows_reserve(&model->given, pass->config, max_rows, error) &&
           (pass->cache = device->ops->new_kv(device, &layout, pages, error));
}

static struct head_shape widest_heads(const struct model *model) {
    const struct head_shape a = model->facts.kv_shape, b = model->draft ? model->draft->facts.kv_shape : a;
    return (struct head_shape){MAX(a.heads, b.heads), MAX(a.kv_heads, b.kv_heads),
                               MAX(a.key_size, b.key_size), MAX(a.value_size, b.value_size),
                               a.value_in_key && b.value_in_key};
}

bool model_load(struct model *model, struct device *device, int max_rows, const struct kv_layout *layout,
                int pages, ud_error *error) {
    if (!load_one(model, device, max_rows, *layout, pages, error)) return false;
    if (model->draft && !model->draft->absent &&
        !load_one(model->draft, device, max_rows, *layout, pages, error))
        return FAIL_IN(error, "the draft model");
    if (!device->ops->reserve(device, max_rows, widest_heads(model), error)) return false;
    for (; model; model = model->draft) loader_free(&model->loader);
    return true;
}
