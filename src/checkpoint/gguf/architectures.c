/* The architectures that GGUF names, and how a file of one lays its tensors out. */
#include "checkpoint/gguf/translation.h"

/* clang-format off */
#define DEEPSEEK_KEYS "\"n_routed_experts\": 1, \"num_experts_per_tok\": 1, \"n_shared_experts\": 0," \
                      "\"first_k_dense_replace\": 0, \"num_nextn_predict_layers\": 0, \"n_group\": 1," \
                      "\"topk_group\": 1, \"scoring_func\": \"softmax\", \"norm_topk_prob\": false," \
                      "\"routed_scaling_factor\": 1"

static const struct gguf_architecture architectures[] = {
    {"llama",         "llama",       "mixtral",     PAIRS_ROWS | WINDOWS, 0, "{}"},
    {"qwen2",         "qwen2",       "qwen2",       WINDOWS, 0, "{}"},
    {"qwen3",         "qwen3",       "qwen3",       WINDOWS, 0, "{}"},
    {"qwen2moe",      "qwen2_moe",   "qwen2_moe",   WINDOWS | LISTS_DENSE_LAYERS, 0, "{}"},
    {"qwen3moe",      "qwen3_moe",   "qwen3_moe",   WINDOWS | LISTS_DENSE_LAYERS, 0, "{\"norm_topk_prob\": true}"},
    {"granite",       "granite",     "granitemoe",  PAIRS_ROWS | MULTIPLIERS, 0, "{}"},
    {"granitemoe",    "granite",     "granitemoe",  PAIRS_ROWS | MULTIPLIERS, 0, "{}"},
    {"gpt-oss",       "gpt_oss",     "gpt_oss",     WINDOWS, 2, "{\"rope_scaling\": {\"truncate\": false}}"},
    {"deepseek",      "deepseek",    "deepseek",    PAIRS_ROWS, 0, "{" DEEPSEEK_KEYS "}"},
    {"deepseek2",     "deepseek_v2", "deepseek_v2", LATENT, 0, "{" DEEPSEEK_KEYS ", \"q_lora_rank\": null}"},
    {"deepseek2-ocr", "deepseek_v2", "deepseek_v2", 0, 0, "{" DEEPSEEK_KEYS ", \"use_mla\": false}"},
};
/* clang-format on */

static bool find_architecture(struct translation *t) {
    struct config_fields top = {.object = t->gguf->header.metadata};
    const json_t *name = config_value(&top, "general.architecture"),
                 *type = config_value(&top, "general.type");
    if (type && !config_is_word(type, "model"))
        return FAIL_KEY(&top, "general.type", t->error, UD_ERR_UNSUPPORTED,
                        "only a \"model\" can be served; give the file of the model itself");
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (config_is_word(name, architectures[i].name)) t->architecture = &architectures[i];
    if (t->architecture) return true;

    struct buffer list = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        buffer_printf(&list, "%s%s", i ? ", " : "", architectures[i].name);
    config_reject(&top, "general.architecture", t->error, UD_ERR_UNSUPPORTED,
                  "the supported architectures are %s; use a model of one of them", buffer_string(&list));
    buffer_free(&list);
    return false;
}

static bool open_own_keys(struct translation *t) {
    const char *name = t->architecture->name, *key;
    const size_t length = strlen(name);
    json_t *value;
    bool ok = (t->own_keys = json_object()) != NULL;
    json_object_foreach(t->gguf->header.metadata, key, value) {
        if (ok && strncmp(key, name, length) == 0 && key[length] == '.')
            ok = json_object_set(t->own_keys, key + length + 1, value) == 0;
    }
    return ok ? config_fields_open(&t->fields, t->own_keys, name, t->error)
              : FAIL_MEMORY(t->error, "the model's config");
}

bool translation_require(struct translation *t, const char *key) {
    return json_number_value(json_object_get(t->own_keys, key)) > 0 ||
           FAIL_KEY(&t->fields, key, t->error, UD_ERR_INVALID, "must be one number above 0");
}

static bool require_int(struct translation *t, const char *key, int max, int *value) {
    return translation_require(t, key) && translation_int(t, key, 1, max, value);
}

/* With latent attention split for the cache, the plain lengths are the cache's, and the others a head's. */
static bool read_head_sizes(struct translation *t, int hidden_size) {
    struct gguf_layout *layout = &t->layout;
    const bool latent = t->architecture->traits & LATENT;
    t->value_size = layout->head_size = MAX(hidden_size / layout->head_count, 1);
    if (!translation_int(t, "attention.key_length", 1, MAX_HEAD_SIZE, &layout->head_size) ||
        !translation_int(t, "attention.value_length", 1, MAX_HEAD_SIZE, &t->value_size) ||
        (latent && (!translation_int(t, "attention.key_length_mla", 1, MAX_HEAD_SIZE, &layout->head_size) ||
                    !translation_int(t, "attention.value_length_mla", 1, MAX_HEAD_SIZE, &t->value_size) ||
                    !translation_require(t, "attention.kv_lora_rank") ||
                    !translation_require(t, "rope.dimension_count"))) ||
        !translation_int(t, "rope.dimension_count", 0, layout->head_size, &t->rotary_size))
        return false;
    if (!latent && t->value_size != layout->head_size)
        return FAIL_KEY(&t->fields, "attention.value_length", t->error, UD_ERR_UNSUPPORTED,
                        "values must be as long as keys, %d", layout->head_size);
    if (t->rotary_size % 2)
        return FAIL_KEY(&t->fields, "rope.dimension_count", t->error, UD_ERR_INVALID, "must be even");
    if (!t->rotary_size) t->rotary_size = layout->head_size;
    if (t->architecture->traits & PAIRS_ROWS) layout->paired_rows = t->rotary_size & ~1;
    return true;
}

bool translation_begin(struct translation *t) {
    struct gguf_layout *layout = &t->layout;
    int blocks = 0, hidden_size = 0;
    if (!find_architecture(t) || !open_own_keys(t) || !require_int(t, "block_count", MAX_LAYERS, &blocks) ||
        !translation_int(t, "nextn_predict_layers", 0, blocks - 1, &layout->spare_layers) ||
        !require_int(t, "embedding_length", MAX_WIDTH, &hidden_size) ||
        !require_int(t, "attention.head_count", MAX_WIDTH, &layout->head_count))
        return false;
    layout->layer_count = blocks - layout->spare_layers;
    layout->kv_head_count = layout->head_count;
    return translation_int(t, "attention.head_count_kv", 1, MAX_WIDTH, &layout->kv_head_count) &&
           read_head_sizes(t, hidden_size);
}

void translation_end(struct translation *t) {
    config_fields_close(&t->fields);
    json_decref(t->own_keys);
    json_decref(t->config);
}

bool gguf_read_layout(const struct gguf *gguf, struct gguf_layout *layout, ud_error *error) {
    struct translation t = {.gguf = gguf, .error = error};
    const bool ok = translation_begin(&t) || FAIL_IN(error, "%s", gguf->path);
    *layout = t.layout;
    translation_end(&t);
    return ok;
}
