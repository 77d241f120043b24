/* The registry, and what all decoders share: embedding, a stack of blocks, final norm and head. */
#include "models/model.h"

#include <stdlib.h>

#include "layers/cases.h"
#include "models/architecture.h"

/* A config is matched by what it describes, so a new name for known blocks is only a row of the config table.
 */
static const struct architecture *const registry[] = {&llama_architecture, &deepseek_architecture};

/* Logits that stay on the device come in larger slices, so that a batch reads the head once. */
enum { PICK_SLICE_ROWS = 256 };
_Static_assert((int)PICK_SLICE_ROWS >= (int)LOGIT_SLICE_ROWS, "one list of rows serves both");

struct model {
    const struct architecture *architecture;
    struct model_facts facts;
    struct loader loader;
    struct pass pass;

    struct device_matrix *embedding;
    char *blocks;
    struct norm_weights final_norm;
    struct device_matrix *head; /* NULL if the embedding serves */
    struct device_buffer *head_input, *logits;
    struct device_picks *picks[2]; /* steps take turns; NULL if the device does not pick */
    int turn;

    struct model *draft, *target; /* at most one is set */
    struct batch batch;           /* a draft's, with tokens that it knows */
    int32_t *known_tokens;
};

static void *block_at(const struct model *model, int index) {
    return model->blocks + index * model->architecture->block_size;
}

static void wire(struct model *model, const struct model_config *config) {
    struct loader *loader = &model->loader;
    const struct tensor *embedding =
        loader_find(loader, 0, config->vocab_size, config->hidden_size, "model.embed_tokens.weight");
    if (!embedding) return;
    loader_add_sliced(loader,
                      &(struct sliced_spec){.weights = {slice_whole(embedding)}, .role.use = MATRIX_TABLE},
                      &model->embedding);
    const enum dtype stored = embedding->quantization ? DTYPE_BF16 : embedding->dtype;
    model->facts.dtype = loader->dtype == DTYPE_COUNT ? stored : loader->dtype;
    model->facts.head_flops = 2 * loader->used_values;

    for (int i = 0; i < config->layer_count; i++) {
        loader_set_prefix(loader, LAYER_PREFIX "%d.", i);
        model->architecture->wire_block(block_at(model, i), loader, config, i);
    }
    /* So far the embedding has stood in for the head, which is of its size. */
    model->facts.dense_bytes = loader->bytes - loader->expert_bytes;
    model->facts.mostly_integers = 2 * loader->used_integers > loader->used_values;
    model->facts.expert_bytes = loader->expert_bytes;
    model->facts.block_flops = 2 * loader->used_values - model->facts.head_flops;

    const struct linear_spec head = {.parts = {{"lm_head", config->vocab_size}},
                                     .columns = config->hidden_size};
    loader_set_prefix(loader, "%s", "");
    loader_add_norm(loader, "model.norm", config->hidden_size, &model->final_norm);
    if (!config->tied_head || loader_stores_another(loader, "lm_head.weight", embedding))
        loader_add_linear(loader, &head, &model->head);
}

static bool plan(struct model *model, const struct model_source *source, ud_error *error) {
    const struct model_config *config = source->config;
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
    wire(model, config);
    model->facts.weight_bytes = model->loader.bytes;
    model->facts.row_bytes = pass_row_bytes(config);
    model->facts.fixed_bytes =
        LOGIT_SLICE_ROWS * sizeof(float) * ((size_t)config->vocab_size + config->hidden_size);
    model->facts.logit_count = config->vocab_size;
    model->facts.context_length = config->context_length;
    model->facts.kv_layers = config->layer_count;
    model->facts.kv_shape = config_head_shape(config);
    if (!loader_check(&model->loader, config->layer_count, config->layer_count + config->spare_layers))
        return false;
    loader_name_formats(&model->loader, model->facts.formats, sizeof model->facts.formats);
    return true;
}

const int32_t *model_token_map(const struct model *model) {
    (void)model;
    return NULL;
}

struct model *model_plan(const struct model_source *source, ud_error *error) {
    struct model *model = allocate_zeroed(1, sizeof *model, "the model", error);
    if (model && plan(model, source, error)) return model;
    model_free(model);
    return NULL;
}

struct model *model_plan_draft(const struct model_source *source, struct model *target, ud_error *error) {
    struct model *model = model_plan(source, error);
    if (!model) return NULL;
    model->target = target;
    target->draft = model;
    target->facts.draft = &model->facts;
    return model;
}

const struct model_facts *model_facts(const struct model *model) {
    return &model->facts;
}

bool model_list_cases(const struct model *model, struct case_list *cases, ud_error *error) {
    for (; model; model = model->draft)
        if (!cases_of_model(cases, model->pass.config, &model->loader, !model->head, error)) return false;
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
           (model->logits = device->ops->new_buffer(device, rows, config->vocab_size, false, error));
}

static bool reserve_tokens(struct model *model, int max_rows, ud_error *error) {
    if (!model->target || model->pass.config->vocab_size >= model->target->pass.config->vocab_size)
        return true;
    free(model->known_tokens);
    model->known_tokens = allocate_zeroed(max_rows, sizeof *model->known_tokens, "the draft", error);
    return model->known_tokens != NULL;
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
    return loader_run(&model->loader, device) && pass_reserve(pass, max_rows, error) &&
           reserve_head(model, max_rows, error) && reserve_tokens(model, max_rows, error) &&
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
    free(model->known_tokens);
    free(model->blocks);
    free(model);
}

static void run_blocks(struct model *model, const struct model_input *input) {
    struct pass *pass = &model->pass;
    pass->has_delta = false; /* this runs again after a recording that failed */
    pass->device->ops->embed(pass->device, pass->batch, model->embedding, pass->config->embedding_scale,
                             pass->residual);
    for (int i = 0, last = pass->config->layer_count - 1; i <= last; i++) {
        /* Once the last KV is written, a row matters only for its own logits. */
        pass->only_caches = i == last && input->output_count == 0;
        model->architecture->attend(block_at(model, i), pass);
        if (pass->only_caches) return;
        if (i == last) pass_keep_rows(pass, input->output_rows, input->output_count);
        model->architecture->finish(block_at(model, i), pass);
    }
    pass_add_norm(pass, &model->final_norm, pass->config->logit_scale); /* the head is linear */
}

/* A target's vocabulary may be padded further than its draft's. A pick that is still on the device could be
 * any token, so it too counts as unknown. */
static const struct batch *known_batch(struct model *model, const struct batch *batch) {
    if (!model->known_tokens) return batch;
    for (int row = 0; row < batch->row_count; row++) {
        const int32_t token = batch->tokens[row];
        model->known_tokens[row] = token >= 0 && token < model->pass.config->vocab_size ? token : 0;
    }
    model->batch = *batch;
    model->batch.tokens = model->known_tokens;
    return &model->batch;
}

void model_forward(struct model *model, const struct model_input *input) {
    struct device *device = model->pass.device;
    const struct batch *batch = known_batch(model, &input->batch);
    const bool repeats = device->ops->begin_repeat && !model->target &&
                         batch->row_count == batch->sequence_count && input->output_count == batch->row_count;
    pass_begin(&model->pass, batch, input->positions);
    if (repeats && device->ops->begin_repeat(device, batch)) return;
    run_blocks(model, input);
    if (repeats && !device->ops->end_repeat(device)) run_blocks(model, input);
}

static void run_head(struct model *model, int first, int count) {
    struct device *device = model->pass.device;
    int32_t rows[PICK_SLICE_ROWS] = {0};
    for (int i = 0; i < count; i++) rows[i] = first + i;
    if (first > 0) device->ops->gather_rows(device, model->pass.normed, rows, count, model->head_input);
    device->ops->linear(device, count, first > 0 ? model->head_input : model->pass.normed,
                        model->head ? model->head : model->embedding, model->logits);
}

bool model_read_logits(struct model *model, int first, int count, float *logits, ud_error *error) {
    run_head(model, first, count);
    return model->pass.device->ops->read_rows(model->pass.device, model->logits, count, logits, error);
}

struct device_picks *model_pick(struct model *model, int count) {
    struct device *device = model->pass.device;
    struct device_picks *picks = model->picks[model->turn ^= 1];
    for (int first = 0; picks && first < count; first += PICK_SLICE_ROWS) {
        const int rows = MIN(PICK_SLICE_ROWS, count - first);
        run_head(model, first, rows);
        device->ops->pick_tokens(device, rows, model->logits, picks, first);
    }
    if (picks) device->ops->send_picks(device, picks, count);
    return picks;
}

bool model_read_picks(struct model *model, struct device_picks *picks, int32_t *tokens, ud_error *error) {
    return model->pass.device->ops->read_picks(model->pass.device, picks, tokens, error);
}

void model_copy_kv(struct model *model, int from_slot, int to_slot, int count) {
    model->pass.device->ops->copy_kv(model->pass.device, model->pass.cache, from_slot, to_slot, count);
}
