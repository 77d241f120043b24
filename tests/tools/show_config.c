/* show_config MODEL [OVERRIDES]: prints, as JSON, the config of a model's folder or GGUF file. */
#include <stdio.h>

#include "base/file.h"
#include "checkpoint/gguf/gguf.h"

static json_t *describe_rope(const struct rope_config *rope) {
    json_t *frequencies = json_array();
    for (int i = 0; i < rope->rotary_size / 2; i++)
        json_array_append_new(frequencies, json_real(rope->frequencies[i]));
    return json_pack("{sb so sf}", "interleaved", rope->interleaved, "frequencies", frequencies, "scale",
                     rope->scale);
}

static json_t *describe_sampling(const struct sampling_defaults *sampling) {
    return json_pack("{sf sf sf sf si}", "temperature", sampling->temperature, "top_p", sampling->top_p,
                     "min_p", sampling->min_p, "repetition_penalty", sampling->repetition_penalty, "top_k",
                     sampling->top_k);
}

static json_t *describe_activation(const struct activation *activation) {
    static const char *const names[ACTIVATION_COUNT] = {
        [ACTIVATION_SWIGLU] = "swiglu",
        [ACTIVATION_GEGLU] = "geglu",
        [ACTIVATION_SWIGLU_OAI] = "oai",
        [ACTIVATION_CLAMP_AFTER] = "clamp after",
        [ACTIVATION_CLAMP_BEFORE] = "clamp before",
        [ACTIVATION_SITU] = "situ",
    };
    return json_sprintf("%s %g %g", names[activation->kind], activation->alpha, activation->limit);
}

/* A list for each field. */
static json_t *describe_layers(const struct model_config *config) {
    json_t *windows = json_array(), *sparse = json_array(), *own = json_array(), *shared = json_array();
    for (const struct layer_config *layer = config->layers; layer < config->layers + config->layer_count;
         layer++) {
        json_array_append_new(windows, json_integer(layer->window));
        json_array_append_new(sparse, json_boolean(layer->sparse));
        json_array_append_new(own, describe_activation(&layer->activation));
        json_array_append_new(shared, describe_activation(&layer->shared_activation));
    }
    return json_pack("{so so so so}", "windows", windows, "sparse", sparse, "activations", own,
                     "shared_activations", shared);
}

static json_t *describe_experts(const struct experts_config *experts) {
    static const char *const scorings[SCORING_COUNT] = {[SCORING_SOFTMAX] = "softmax",
                                                        [SCORING_SIGMOID] = "sigmoid",
                                                        [SCORING_SQRT_SOFTPLUS] = "sqrtsoftplus"};
    const struct routing *routing = &experts->routing;
    /* clang-format off */
    return json_pack("{si si ss s[iii] sb sf si si sb sb}",
        "experts", routing->experts, "top_k", routing->top_k, "scoring", scorings[routing->scoring],
        "groups", routing->groups, routing->kept_groups, routing->group_top,
        "renormalize", routing->renormalize, "routed_scale", routing->scale,
        "expert_size", experts->expert_size, "shared_size", experts->shared_size,
        "shared_gate", experts->shared_gate, "selection_bias", experts->selection_bias);
    /* clang-format on */
}

static json_t *describe(const struct model_config *config) {
    json_t *end_tokens = json_array();
    for (int i = 0; i < config->end_token_count; i++)
        json_array_append_new(end_tokens, json_integer(config->end_tokens[i]));
    /* clang-format off */
    json_t *description = json_pack(
        "{ss ss ss si si si si si si si si sf sb sb sb sb sb sb sf s[fff] s[iii] si so so so}",
        "architecture", config->architecture, "model_type", config->model_type,
        "dtype", dtype_name(config->dtype), "vocab_size", config->vocab_size,
        "hidden_size", config->hidden_size, "intermediate_size", config->intermediate_size,
        "layer_count", config->layer_count, "head_count", config->head_count,
        "kv_head_count", config->kv_head_count, "head_size", config->head_size,
        "context_length", config->context_length, "norm_epsilon", config->norm_epsilon,
        "tied_head", config->tied_head, "qkv_bias", config->qkv_bias, "output_bias", config->output_bias,
        "mlp_bias", config->mlp_bias, "qk_norm", config->qk_norm, "sinks", config->sinks,
        "attention_scale", config->attention_scale,
        "multipliers", config->embedding_scale, config->residual_scale, config->logit_scale,
        "latent", config->latent.kv_rank, config->latent.query_rank, config->latent.value_size,
        "spare_layers", config->spare_layers, "rope", describe_rope(&config->rope), "end_tokens", end_tokens,
        "sampling", describe_sampling(&config->sampling));
    /* clang-format on */
    json_object_update_new(description, describe_layers(config));
    json_object_update_new(description, describe_experts(&config->experts));
    return description;
}

static bool load(struct model_config *config, const char *path, json_t *overrides, ud_error *error) {
    const struct logger logger = {LOG_WARNING};
    if (!file_exists(path)) return model_config_load(config, path, overrides, &logger, error);
    struct gguf *gguf = gguf_open(path, error);
    bool ok = gguf && gguf_read_config(gguf, config, overrides, &logger, error);
    gguf_close(gguf);
    return ok;
}

int main(int argc, char **argv) {
    json_t *overrides = argc == 3 ? json_loads(argv[2], 0, NULL) : NULL;
    if (argc != 2 && !overrides) {
        fputs("usage: show_config MODEL [OVERRIDES]\n", stderr);
        return 2;
    }
    struct model_config config = {0};
    ud_error error;
    bool ok = load(&config, argv[1], overrides, &error);
    if (ok) {
        json_t *description = describe(&config);
        json_dumpf(description, stdout, JSON_INDENT(1));
        json_decref(description);
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    model_config_free(&config);
    json_decref(overrides);
    return !ok;
}
