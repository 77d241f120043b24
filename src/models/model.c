/* The registry, and the wiring that all decoders share. */
#include <stdlib.h>

#include "layers/cases.h"
#include "models/internal.h"

/* A config is matched by what it describes, so a new name for known blocks is only a row of the config table.
 */
static const struct architecture *const registry[] = {&llama_architecture, &deepseek_architecture};

static void wire_table(struct model *model, bool here, bool copy) {
    const enum team team = embedding_is_cut(&model->embedding) ? TEAM_ATTENTION : TEAM_ALONE;
    const struct sliced_spec table = {.weights = {slice_whole(model->stored_table)},
                                      .role = {.use = MATRIX_TABLE, .team = team, .copy = copy}};
    model->has_table = here;
    model->loader.elsewhere = !here;
    loader_add_sliced(&model->loader, &table, &model->embedding.table);
    model->loader.elsewhere = model->absent;
}

static bool wire_embedding(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    const struct tensor *table = model->stored_table =
        loader_find(loader, 0, config->vocab_size, config->hidden_size, "model.embed_tokens.weight");
    if (!table) return false;
    model->embedding.tokens = cut_columns(
        &loader->ranks, loader->ranks.whole_embedding ? TEAM_ALONE : TEAM_ATTENTION, config->vocab_size);
    wire_table(model, is_first_stage(model) && !model->absent, false);
    const enum dtype stored = table->quantization ? DTYPE_BF16 : table->dtype;
    model->facts.dtype = loader->dtype == DTYPE_COUNT ? stored : loader->dtype;
    model->head_bytes = loader->bytes; /* until it proves to have a head apart */
    return true;
}

static void wire_blocks(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    struct model_facts *facts = &model->facts;
    const struct share layers = model->pass.layers;
    const double earlier_bytes = loader->bytes, earlier_values = loader->used_values;
    if (model->eagle.config) eagle_wire(&model->eagle, loader, config);
    for (int i = model->eagle.config ? 1 : 0; i < config->layer_count; i++) {
        loader->elsewhere = model->absent || i < layers.first || i >= layers.first + layers.count;
        loader_set_prefix(loader, LAYER_PREFIX "%d.", i);
        model->architecture->wire_block(block_at(model, i), loader, config, i);
    }
    loader->elsewhere = model->absent;
    loader_set_prefix(loader, "%s", "");
    facts->dense_bytes = loader->bytes - earlier_bytes - loader->expert_bytes;
    facts->expert_bytes = loader->expert_bytes;
    facts->block_flops = 2 * (loader->used_values - earlier_values);
    facts->mostly_integers = 2 * loader->used_integers > loader->used_values;
}

static void wire_head(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    const struct linear_spec head = {.parts = {{"lm_head", model->facts.logit_count}},
                                     .columns = config->hidden_size,
                                     .role.team = TEAM_HEAD};
    const double earlier_bytes = loader->bytes;
    loader->elsewhere |= !is_last_stage(model);
    loader_add_linear(loader, &head, &model->head.matrix);
    model->head_bytes = loader->bytes - earlier_bytes;
}

/* The last stage's table is its head too, if the two are cut alike. */
static void wire_tied_head(struct model *model) {
    if (model->absent || !is_last_stage(model)) return;
    const struct sliced_spec head = {.weights = {slice_whole(model->stored_table)},
                                     .role = {.team = TEAM_HEAD, .copy = true}};
    model->tied = model->head.tokens.ways == model->embedding.tokens.ways;
    if (!model->tied)
        loader_add_sliced(&model->loader, &head, &model->head.matrix);
    else if (!model->has_table)
        wire_table(model, true, true);
}

static void wire_decoder(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    if (!wire_embedding(model, config)) return;
    wire_blocks(model, config);
    loader_add_norm(loader, "model.norm", config->hidden_size, &model->final_norm);
    if (config->tied_head && !loader_stores_another(loader, "lm_head.weight", model->stored_table))
        wire_tied_head(model);
    else
        wire_head(model, config);
}

static void wire_eagle(struct model *model, const struct model_config *config) {
    const struct eagle_config *eagle = model->eagle.config;
    model->facts.dtype = model->target->facts.dtype;
    model->embedding.tokens = model->target->embedding.tokens;
    if (eagle->own_embedding) wire_embedding(model, config);
    wire_blocks(model, config);
    if (eagle->third) loader_add_norm(&model->loader, "model.norm", config->hidden_size, &model->final_norm);
    model->head_bytes = model->target->head_bytes;
    if (eagle->own_head) wire_head(model, config);
}

static void count_costs(struct model *model, const struct model_config *config) {
    struct model_facts *facts = &model->facts;
    facts->weight_bytes = model->loader.kept_bytes;
    facts->whole_weight_bytes = model->loader.bytes;
    facts->dense_bytes += model->head_bytes;
    facts->head_flops = 2.0 * facts->logit_count * config->hidden_size;
    if (model->absent) return;
    facts->row_bytes =
        pass_row_bytes(&model->pass) + embedding_row_bytes(&model->embedding, config->hidden_size) +
        head_row_bytes(&model->pass) + (model->eagle.config ? eagle_row_bytes(&model->eagle, config) : 0);
    facts->fixed_bytes = LOGIT_SLICE_ROWS * head_slice_row_bytes(&model->head, &model->pass);
}

static bool plan(struct model *model, const struct model_source *source, const struct model_ranks *ranks,
                 ud_error *error) {
    const struct model_config *config = source->config;
    const struct eagle_config *eagle = model->eagle.config;
    for (size_t i = 0; i < COUNT_OF(registry); i++)
        if (registry[i]->serves(config)) model->architecture = registry[i];
    if (!model->architecture)
        return FAIL(error, UD_ERR_INTERNAL, "architecture %s has a config but no wiring",
                    config->architecture);
    model->blocks = allocate_zeroed(config->layer_count, model->architecture->block_size, "the model", error);
    if (!model->blocks) return false;

    pass_init(&model->pass, config, ranks);
    model->loader = (struct loader){.checkpoint = source->checkpoint,
                                    .logger = source->logger,
                                    .dtype = source->dtype,
                                    .ranks = *ranks,
                                    .elsewhere = model->absent,
                                    .error = error};
    model->facts = (struct model_facts){.logit_count = eagle ? eagle->logit_count : config->vocab_size,
                                        .context_length = config->context_length,
                                        .kv_layers = model->absent ? 0 : model->pass.layers.count,
                                        .kv_shape = model->pass.heads,
                                        .feature_width = config_feature_width(config)};
    model->head.tokens = cut_columns(ranks, TEAM_HEAD, model->facts.logit_count);
    (eagle ? wire_eagle : wire_decoder)(model, config);
    count_costs(model, config);
    if (!loader_check(&model->loader, config->layer_count, config->layer_count + config->spare_layers))
        return false;
    loader_name_formats(&model->loader, model->facts.formats, sizeof model->facts.formats);
    return true;
}

static struct model *new_model(const struct model_source *source, const struct model_ranks *ranks,
                               const struct eagle_config *eagle, struct model *target, ud_error *error) {
    struct model *model = allocate_zeroed(1, sizeof *model, "the model", error);
    if (!model) return NULL;
    model->eagle.config = eagle;
    model->target = target;
    model->absent = target && !is_last_stage(target);
    if (plan(model, source, ranks, error)) return model;
    model_free(model);
    return NULL;
}

struct model *model_plan_share(const struct model_source *source, const struct model_ranks *ranks,
                               ud_error *error) {
    struct model_ranks settled;
    return ranks_settle(&settled, ranks, source->config, error)
               ? new_model(source, &settled, NULL, NULL, error)
               : NULL;
}

struct model *model_plan(const struct model_source *source, ud_error *error) {
    return model_plan_share(source, &(struct model_ranks){0}, error);
}

/* An EAGLE head may take its target's table, which the last stage would not otherwise have. */
static bool lend_table(struct model *target, ud_error *error) {
    if (target->has_table || !is_last_stage(target)) return true;
    target->loader.error = error;
    wire_table(target, true, true);
    target->facts.weight_bytes = target->loader.kept_bytes;
    return !target->loader.failed;
}

struct model *model_plan_draft(const struct model_source *source, const struct eagle_config *eagle,
                               struct model *target, ud_error *error) {
    struct model_ranks one_stage = target->pass.ranks;
    one_stage.stage = 0;
    one_stage.stages = 1;
    if ((eagle && !eagle->own_embedding && !lend_table(target, error)) ||
        !(target->draft = new_model(source, &one_stage, eagle, target, error)))
        return NULL;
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
    if (model->taps.count &&
        !case_list_add(cases, &(struct op_case){OP_COPY_COLUMNS, .width = model->pass.config->hidden_size},
                       error))
        return false;
    for (; model && !model->absent; model = model->draft)
        if (!cases_of_model(cases, &model->pass, &model->loader, model->tied, error) ||
            (model->eagle.config && !eagle_list_cases(&model->eagle, model->pass.config, cases, error)))
            return false;
    return true;
}

void model_free(struct model *model) {
    if (!model) return;
    loader_free(&model->loader);
    links_close(&model->links);
    pass_free(&model->pass);
    given_rows_free(&model->given);
    free(model->known_tokens);
    free(model->blocks);
    free(model);
}
