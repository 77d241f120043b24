/* The registry, and the wiring and loading that all decoders share. */
#include <stdlib.h>

#include "layers/cases.h"
#include "models/internal.h"

/* A config is matched by what it describes, so a new name for known blocks is only a row of the config table.
 */
static const struct architecture *const registry[] = {&llama_architecture, &deepseek_architecture};

static const struct tensor *wire_embedding(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    const struct tensor *embedding =
        loader_find(loader, 0, config->vocab_size, config->hidden_size, "model.embed_tokens.weight");
    if (!embedding) return NULL;
    loader_add_sliced(loader,
                      &(struct sliced_spec){.weights = {slice_whole(embedding)}, .role.use = MATRIX_TABLE},
                      &model->embedding);
    const enum dtype stored = embedding->quantization ? DTYPE_BF16 : embedding->dtype;
    model->facts.dtype = loader->dtype == DTYPE_COUNT ? stored : loader->dtype;
    model->head_bytes = loader->bytes; /* until it proves to have a head apart */
    return embedding;
}

static void wire_blocks(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    struct model_facts *facts = &model->facts;
    const double earlier_bytes = loader->bytes, earlier_values = loader->used_values;
    if (model->eagle.config) eagle_wire(&model->eagle, loader, config);
    for (int i = model->eagle.config ? 1 : 0; i < config->layer_count; i++) {
        loader_set_prefix(loader, LAYER_PREFIX "%d.", i);
        model->architecture->wire_block(block_at(model, i), loader, config, i);
    }
    loader_set_prefix(loader, "%s", "");
    facts->dense_bytes = loader->bytes - earlier_bytes - loader->expert_bytes;
    facts->expert_bytes = loader->expert_bytes;
    facts->block_flops = 2 * (loader->used_values - earlier_values);
    facts->mostly_integers = 2 * loader->used_integers > loader->used_values;
}

static void wire_head(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    const struct linear_spec head = {.parts = {{"lm_head", model->facts.logit_count}},
                                     .columns = config->hidden_size};
    const double earlier_bytes = loader->bytes;
    loader_add_linear(loader, &head, &model->head);
    model->head_bytes = loader->bytes - earlier_bytes;
}

static void wire_decoder(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    const struct tensor *embedding = wire_embedding(model, config);
    if (!embedding) return;
    wire_blocks(model, config);
    loader_add_norm(loader, "model.norm", config->hidden_size, &model->final_norm);
    model->tied = config->tied_head && !loader_stores_another(loader, "lm_head.weight", embedding);
    if (!model->tied) wire_head(model, config);
}

static void wire_eagle(struct model *model, const struct model_config *config) {
    const struct eagle_config *eagle = model->eagle.config;
    model->facts.dtype = model->target->facts.dtype;
    if (eagle->own_embedding) wire_embedding(model, config);
    wire_blocks(model, config);
    if (eagle->third) loader_add_norm(&model->loader, "model.norm", config->hidden_size, &model->final_norm);
    model->head_bytes = model->target->head_bytes;
    if (eagle->own_head) wire_head(model, config);
}

static void count_costs(struct model *model, const struct model_config *config) {
    struct model_facts *facts = &model->facts;
    facts->weight_bytes = model->loader.bytes;
    facts->dense_bytes += model->head_bytes;
    facts->head_flops = 2.0 * facts->logit_count * config->hidden_size;
    facts->row_bytes =
        pass_row_bytes(config) + (model->eagle.config ? eagle_row_bytes(&model->eagle, config) : 0);
    facts->fixed_bytes =
        LOGIT_SLICE_ROWS * sizeof(float) * ((size_t)facts->logit_count + config->hidden_size);
}

static bool plan(struct model *model, const struct model_source *source, ud_error *error) {
    const struct model_config *config = source->config;
    const struct eagle_config *eagle = model->eagle.config;
    for (size_t i = 0; i < COUNT_OF(registry); i++)
        if (registry[i]->serves(config)) model->architecture = registry[i];
    if (!model->architecture)
        return FAIL(error, UD_ERR_INTERNAL, "architecture %s has a config but no wiring",
                    config->architecture);
    model->blocks = allocate_zeroed(config->layer_count, model->architecture->block_size, "the model", error);
    if (!model->blocks) return false;

    model->pass = (struct pass){.config = config};
    model->loader = (struct loader){
        .checkpoint = source->checkpoint, .logger = source->logger, .dtype = source->dtype, .error = error};
    model->facts = (struct model_facts){.logit_count = eagle ? eagle->logit_count : config->vocab_size,
                                        .context_length = config->context_length,
                                        .kv_layers = config->layer_count,
                                        .kv_shape = config_head_shape(config),
                                        .feature_width = config_feature_width(config)};
    (eagle ? wire_eagle : wire_decoder)(model, config);
    count_costs(model, config);
    if (!loader_check(&model->loader, config->layer_count, config->layer_count + config->spare_layers))
        return false;
    loader_name_formats(&model->loader, model->facts.formats, sizeof model->facts.formats);
    return true;
}

static struct model *new_model(const struct model_source *source, const struct eagle_config *eagle,
                               struct model *target, ud_error *error) {
    struct model *model = allocate_zeroed(1, sizeof *model, "the model", error);
    if (!model) return NULL;
    model->eagle.config = eagle;
    model->target = target;
    if (plan(model, source, error)) return model;
    model_free(model);
    return NULL;
}

struct model *model_plan(const struct model_source *source, ud_error *error) {
    return new_model(source, NULL, NULL, error);
}

static int tapped_width(const struct model *model) {
    return model->taps.count * model->pass.config->hidden_size;
}

struct model *model_plan_draft(const struct model_source *source, const struct eagle_config *eagle,
                               struct model *target, ud_error *error) {
    if (!(target->draft = new_model(source, eagle, target, error))) return NULL;
    if (eagle) target->taps = eagle->taps;
    target->facts.row_bytes += tapped_width(target) * sizeof(float);
    target->facts.draft = &target->draft->facts;
    return target->draft;
}

const int32_t *model_token_map(const struct model *model) {
    return model->eagle.config ? model->eagle.config->token_map : NULL;
}

const struct model_facts *model_facts(const struct model *model) {
    return &model->facts;
}

bool model_list_cases(const struct model *model, struct case_list *cases, ud_error *error) {
    for (; model; model = model->draft)
        if (!cases_of_model(cases, model->pass.config, &model->loader, model->tied, error) ||
            (model->eagle.config && !eagle_list_cases(&model->eagle, model->pass.config, cases, error)))
            return false;
    return true;
}

static bool reserve_head(struct model *model, int max_rows, ud_error *error) {
    const struct model_config *config = model->pass.config;
    struct device *device = model->pass.device;
    const bool picks = device->ops->new_picks && !model->target;
    const int rows = picks ? PICK_SLICE_ROWS : LOGIT_SLICE_ROWS;
    for (size_t i = 0; picks && i < COUNT_OF(model->picks); i++)
        if (!(model->picks[i] = device->ops->new_picks(device, max_rows, error))) return false;
    return (model->head_input = device->ops->new_buffer(device, rows, config->hidden_size, false, error)) &&
           (model->logits = device->ops->new_buffer(device, rows, model->facts.logit_count, false, error));
}

/* What either side needs of a pair of target and draft. */
static bool reserve_drafting(struct model *model, int max_rows, ud_error *error) {
    const struct buffer_plan tapped = {&model->tapped, tapped_width(model)};
    if (!model->target) return pass_make_buffers(&model->pass, &tapped, 1, max_rows, error);
    model->tapped = model->target->tapped;
    if (model->eagle.config) return eagle_reserve(&model->eagle, &model->pass, max_rows, error);
    if (model->facts.logit_count >= model->target->facts.logit_count) return true;
    free(model->known_tokens);
    model->known_tokens = allocate_zeroed(max_rows, sizeof *model->known_tokens, "the draft", error);
    return model->known_tokens != NULL;
}

static void share_matrices(struct model *model) {
    const struct eagle_config *eagle = model->eagle.config;
    if (model->tied) model->head = model->embedding;
    if (eagle && !eagle->own_embedding) model->embedding = model->target->embedding;
    if (eagle && !eagle->own_head) model->head = model->target->head;
}

static bool load_one(struct model *model, struct device *device, int max_rows, struct kv_layout layout,
                     int pages, ud_error *error) {
    struct pass *pass = &model->pass;
    pass_free(pass);
    *pass = (struct pass){.device = device, .config = pass->config};
    memset(model->picks, 0, sizeof model->picks);
    model->loader.error = error;
    model->loader.failed = false;
    layout.layers = model->facts.kv_layers;
    layout.shape = model->facts.kv_shape;
    if (!loader_run(&model->loader, device)) return false;
    share_matrices(model);
    return pass_reserve(pass, max_rows, error) && reserve_head(model, max_rows, error) &&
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
    if (model->draft && !load_one(model->draft, device, max_rows, *layout, pages, error))
        return FAIL_IN(error, "the draft model");
    if (!device->ops->reserve(device, max_rows, widest_heads(model), error)) return false;
    for (; model; model = model->draft) loader_free(&model->loader);
    return true;
}

void model_free(struct model *model) {
    if (!model) return;
    loader_free(&model->loader);
    pass_free(&model->pass);
    given_rows_free(&model->given);
    free(model->known_tokens);
    free(model->blocks);
    free(model);
}
