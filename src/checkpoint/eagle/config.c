/* Takes the head's own keys out of its config, and has the rest read as a Llama's. */
#include <limits.h>
#include <stdlib.h>

#include "checkpoint/config_readers.h"
#include "checkpoint/eagle/tensors.h"

#define TAP_KEY "eagle_aux_hidden_state_layer_ids"
#define USE_OWN_HEAD "use a head that was trained for this model"

/* clang-format off */
static const char *const inert_keys[] = {
    /* What the tensors tell */
    "architectures", "model_type", "bias", "fusion_bias", "num_aux_hidden_states", "tie_word_embeddings",
    "transformer_layer_architecture",
    /* Where it came from, and how it was trained */
    "speculators_config", "speculators_version", "embed_requires_grad", "base_model_ep_plan",
    "target_model_type", "has_no_defaults_at_init",
    /* Copied from the target, and of no effect on a head's dense Llama block */
    "num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size",
    "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers", "attention_multiplier",
    "embedding_multiplier", "residual_multiplier", "logits_scaling", "num_nextn_predict_layers",
    "num_mtp_layers",
};
/* clang-format on */

static const struct refused_key refused_keys[] = {
    {"layernorms", "the extra norms of HASS heads", 0},
    {"use_mtp_layernorm", "the norms of MTP layers", 0},
    {"parallel_drafting", "heads that draft several tokens in one step", 0},
};

static const struct refused_key refused_third_keys[] = {
    {"use_aux_hidden_state", "EAGLE3 heads without taps", 1},
    {"use_input_layernorm_in_first_layer", "EAGLE3 heads without an input norm", 1},
    {"use_last_layernorm", "EAGLE3 heads without a final norm", 1},
};

struct reading {
    const struct eagle_source *source;
    struct eagle_config *eagle;
    struct checkpoint *head;
    struct config_fields top, nested; /* the second is "eagle_config" */
    json_t *layer;                    /* the keys of its blocks */
    int declared_width, declared_logits;
};

/* ---- Which kind of head ---- */

static bool names_mtp(json_t *object) {
    const char *name = json_string_value(json_array_get(json_object_get(object, "architectures"), 0));
    bool found = name && (strstr(name, "NextN") || strstr(name, "MTP"));
    for (const char *const *key = spare_layer_keys; *key; key++)
        found |= json_number_value(json_object_get(object, *key)) > 0;
    return found;
}

static bool check_kind(struct reading *reading, ud_error *error) {
    static const char *const kinds[] = {"eagle", "eagle3"}, *const flags[] = {"EAGLE", "EAGLE3"};
    const struct eagle_source *source = reading->source;
    const bool is_head = !reading->head->catalog || checkpoint_has(reading->head, "model.fc.weight");
    int third = source->third;
    if (!is_head && names_mtp(source->object))
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "drafting with a model's own NEXTN (MTP) layers is not supported; use an EAGLE head, or "
                    "--speculative-algorithm NGRAM");
    if (!config_choice(&reading->top, "speculators_model_type", kinds, COUNT_OF(kinds), &third, error))
        return false;
    if (!is_head)
        return FAIL(error, UD_ERR_INVALID,
                    "it has no tensor fc.weight, so it is not an %s head; draft with an ordinary model by "
                    "--speculative-algorithm STANDALONE",
                    flags[source->third]);
    if (reading->head->catalog) third = checkpoint_has(reading->head, FIRST_LAYER "hidden_norm.weight");
    reading->eagle->third = third;
    return reading->eagle->third == source->third ||
           FAIL(error, UD_ERR_INVALID, "it is an %s head, but --speculative-algorithm is %s; change the flag",
                flags[third], flags[source->third]);
}

/* ---- The head's own keys ---- */

static bool read_flags(struct eagle_config *eagle, struct config_fields *fields, ud_error *error) {
    return config_refuse(fields, refused_keys, COUNT_OF(refused_keys), error) &&
           (!eagle->third ||
            (config_refuse(fields, refused_third_keys, COUNT_OF(refused_third_keys), error) &&
             config_bool(fields, "norm_before_residual", &eagle->norm_before_residual, error) &&
             config_bool(fields, "norm_before_fc", &eagle->norm_all_taps, error) &&
             config_bool(fields, "fc_norm", &eagle->norm_each_tap, error) &&
             config_bool(fields, "norm_output", &eagle->norm_output, error)));
}

/* `shift` is 1 where ids name the layer that a stream leaves. */
static bool read_tap_ids(struct taps *taps, struct config_fields *fields, int shift, int layer_count,
                         ud_error *error) {
    const json_t *ids = config_value(fields, TAP_KEY);
    if (!ids || (json_is_array(ids) && !json_array_size(ids))) return true;
    if (!json_is_array(ids) || json_array_size(ids) > MAX_TAPS)
        return FAIL_KEY(fields, TAP_KEY, error, UD_ERR_INVALID, "must be a list of at most %d layers",
                        MAX_TAPS);
    for (taps->count = 0; taps->count < (int)json_array_size(ids); taps->count++) {
        const json_t *id = json_array_get(ids, taps->count);
        if (!config_is_int(id, 0, layer_count - shift))
            return FAIL_KEY(fields, TAP_KEY, error, UD_ERR_INVALID,
                            "the target has %d layers, so each must be from 0 to %d; " USE_OWN_HEAD,
                            layer_count, layer_count - shift);
        taps->layers[taps->count] = (int)json_number_value(id) + shift;
    }
    return true;
}

static int compare_ints(const void *left, const void *right) {
    return *(const int *)left - *(const int *)right;
}

static bool read_taps(struct reading *reading, ud_error *error) {
    const int layers = reading->source->target->layer_count;
    struct taps *taps = &reading->eagle->taps;
    if (!reading->eagle->third) {
        *taps = (struct taps){1, {layers}, true};
        return true;
    }
    *taps = (struct taps){3, {2, layers / 2, layers - 3}, false};
    if (!read_tap_ids(taps, &reading->nested, 1, layers, error) ||
        !read_tap_ids(taps, &reading->top, 0, layers, error))
        return false;
    /* Every trainer and server collects them as the target runs. */
    qsort(taps->layers, taps->count, sizeof *taps->layers, compare_ints);
    return taps->layers[0] >= 0 ||
           FAIL(error, UD_ERR_INVALID,
                "it reads the usual layers 2, %d and %d, but the target has only %d; " USE_OWN_HEAD,
                layers / 2, layers - 3, layers);
}

static bool open_nested(struct config_fields *top, const char *key, json_t **object, ud_error *error) {
    *object = config_value(top, key);
    return !*object || json_is_object(*object) ||
           FAIL_KEY(top, key, error, UD_ERR_INVALID, "must be an object");
}

static bool read_own_keys(struct reading *reading, ud_error *error) {
    struct eagle_config *eagle = reading->eagle;
    struct config_fields *top = &reading->top;
    json_t *nested;
    if (!open_nested(top, "eagle_config", &nested, error) ||
        !config_fields_open(&reading->nested, nested, "eagle_config", error) ||
        !read_flags(eagle, &reading->nested, error) || !read_flags(eagle, top, error) ||
        !read_taps(reading, error) ||
        !config_int(top, "target_hidden_size", 1, MAX_WIDTH, &reading->declared_width, error) ||
        !config_int(top, "draft_vocab_size", 1, INT_MAX, &reading->declared_logits, error))
        return false;
    eagle->norm_all_taps |= eagle->third && checkpoint_has(reading->head, "model.input_norm.weight");
    eagle->norm_each_tap |= eagle->third && checkpoint_has(reading->head, "model.fc_norm.0.weight");
    eagle->fusion_bias = checkpoint_has(reading->head, "model.fc.bias");
    head_pass_over_inert(reading->head);
    return true;
}

/* ---- Its blocks ---- */

static bool set_size(json_t *layer, const char *key, int size) {
    return size == 0 || json_object_set_new(layer, key, json_integer(size)) == 0;
}

static bool correct_sizes(const struct reading *reading) {
    struct checkpoint *head = reading->head;
    json_t *layer = reading->layer;
    const json_int_t heads = json_integer_value(json_object_get(layer, "num_attention_heads"));
    const int queries = head_length(head, FIRST_LAYER "self_attn.q_proj.weight", 0);
    const int keys = head_length(head, FIRST_LAYER "self_attn.k_proj.weight", 0);
    const int head_size = heads > 0 && queries % heads == 0 ? (int)(queries / heads) : 0;
    const int embedded = head_length(head, "model.embed_tokens.weight", 0);
    return (json_object_get(layer, "vocab_size") ||
            set_size(layer, "vocab_size", reading->source->target->vocab_size)) &&
           set_size(layer, "vocab_size", embedded ? embedded : head_length(head, "t2d", 0)) &&
           set_size(layer, "num_hidden_layers", head_count_layers(head)) &&
           set_size(layer, "intermediate_size", head_length(head, FIRST_LAYER "mlp.up_proj.weight", 0)) &&
           set_size(layer, "head_dim", head_size) &&
           set_size(layer, "num_key_value_heads", head_size && keys % head_size == 0 ? keys / head_size : 0);
}

/* speculators keeps the block's keys apart, and the others have them among the head's. */
static bool gather_layer_keys(struct reading *reading, ud_error *error) {
    json_t *apart;
    if (!open_nested(&reading->top, "transformer_layer_config", &apart, error)) return false;
    json_t *layer = reading->layer = json_deep_copy(reading->top.unread);
    bool gathered = layer && (!apart || json_object_update(layer, apart) == 0);
    for (size_t i = 0; gathered && i < COUNT_OF(inert_keys); i++) json_object_del(layer, inert_keys[i]);
    gathered = gathered && json_object_set_new(layer, "model_type", json_string("llama")) == 0 &&
               correct_sizes(reading);
    return gathered || FAIL_MEMORY(error, "the draft's config");
}

/* Llama's class has no windows. */
static bool read_windows(struct model_config *config, json_t *layer, ud_error *error) {
    const json_t *types = json_object_get(layer, "layer_types");
    const bool all = !json_is_array(types) && json_is_true(json_object_get(layer, "use_sliding_window"));
    struct config_fields fields;
    bool read = config_fields_open(&fields, layer, NULL, error);
    for (int i = 0; read && i < config->layer_count; i++)
        if (all || config_is_word(json_array_get(types, i), "sliding_attention"))
            read = config_int(&fields, "sliding_window", 1, MAX_CONTEXT_LENGTH, &config->layers[i].window,
                              error);
    config_fields_close(&fields);
    return read;
}

static bool read_layers(struct reading *reading, struct model_config *config, ud_error *error) {
    const struct eagle_source *source = reading->source;
    struct checkpoint *head = reading->head;
    if (!model_config_read(config, reading->layer, NULL, source->path, NULL, source->logger, error))
        return false;
    if (reading->head->catalog) {
        config->qk_norm = checkpoint_has(head, FIRST_LAYER "self_attn.q_norm.weight");
        config->qkv_bias = checkpoint_has(head, FIRST_LAYER "self_attn.q_proj.bias");
        config->output_bias = checkpoint_has(head, FIRST_LAYER "self_attn.o_proj.bias");
        config->mlp_bias = checkpoint_has(head, FIRST_LAYER "mlp.up_proj.bias");
    }
    return read_windows(config, reading->layer, error) || FAIL_IN(error, "%s", source->path);
}

/* ---- Whether it suits the target ---- */

static bool check_width(const struct reading *reading, const struct model_config *config, ud_error *error) {
    struct eagle_config *eagle = reading->eagle;
    const int target = reading->source->target->hidden_size, count = eagle->taps.count;
    const int fused = head_length(reading->head, "model.fc.weight", 1);
    int width = eagle->third && reading->declared_width ? reading->declared_width : config->hidden_size;
    if (eagle->third && fused && fused != count * width) {
        if (fused % count || (fused % target == 0 && width == target))
            return FAIL(
                error, UD_ERR_INVALID,
                "its fc has %d columns, but %d taps of the target's width of %d make %d; name the taps "
                "in " TAP_KEY,
                fused, count, target, count * target);
        width = fused / count;
    }
    eagle->tap_width = width;
    return width == target ||
           FAIL(error, UD_ERR_INVALID,
                "it was built for a target of width %d, but the target's hidden_size is %d; " USE_OWN_HEAD,
                width, target);
}

static bool read_vocabulary(const struct reading *reading, const struct model_config *config,
                            ud_error *error) {
    const struct model_config *target = reading->source->target;
    struct checkpoint *head = reading->head;
    struct eagle_config *eagle = reading->eagle;
    if (config->vocab_size != target->vocab_size)
        return FAIL(error, UD_ERR_INVALID,
                    "it was built for a vocabulary of %d, but the target's vocab_size is %d; " USE_OWN_HEAD,
                    config->vocab_size, target->vocab_size);

    int logits = head_length(head, "lm_head.weight", 0);
    if (!logits) logits = head_length(head, "d2t", 0);
    const bool dummy = !head->catalog, other_width = config->hidden_size != target->hidden_size;
    eagle->own_embedding = other_width || checkpoint_has(head, "model.embed_tokens.weight");
    eagle->own_head = other_width || checkpoint_has(head, "lm_head.weight") ||
                      (logits && logits != target->vocab_size) || (dummy && reading->declared_logits);
    if (!logits && eagle->own_head) logits = reading->declared_logits;
    eagle->logit_count = logits ? logits : target->vocab_size;
    if (eagle->logit_count > target->vocab_size)
        return FAIL(error, UD_ERR_INVALID,
                    "it has %d logits, but the target has only %d tokens; " USE_OWN_HEAD, eagle->logit_count,
                    target->vocab_size);
    return head_read_token_map(eagle, head, target->vocab_size, error);
}

static void warn_of_unread(const struct reading *reading) {
    struct buffer unknown = {0};
    config_list_unread(&reading->nested, &unknown);
    if (unknown.length)
        log_line(reading->source->logger, LOG_WARNING, "%s: ignoring unknown keys: %s", reading->source->path,
                 buffer_string(&unknown));
    buffer_free(&unknown);
}

bool eagle_config_read(struct eagle_config *eagle, struct model_config *layers,
                       const struct eagle_source *source, ud_error *error) {
    struct reading reading = {.source = source, .eagle = eagle, .head = source->checkpoint};
    *eagle = (struct eagle_config){0};
    *layers = (struct model_config){0};
    const bool read = config_fields_open(&reading.top, source->object, NULL, error) &&
                      check_kind(&reading, error) &&
                      ((read_own_keys(&reading, error) && gather_layer_keys(&reading, error)) ||
                       FAIL_IN(error, "%s", source->path)) &&
                      read_layers(&reading, layers, error) && check_width(&reading, layers, error) &&
                      read_vocabulary(&reading, layers, error);
    if (read) warn_of_unread(&reading);
    json_decref(reading.layer);
    config_fields_close(&reading.nested);
    config_fields_close(&reading.top);
    return read;
}

void eagle_config_free(struct eagle_config *eagle) {
    free(eagle->token_map);
    eagle->token_map = NULL;
}
