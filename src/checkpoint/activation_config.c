/* hidden_act picks a form, and other keys give its constants. Each key holds one value for all layers, or a
 * list with one for each. */
#include "checkpoint/config_readers.h"

#define MIN_CONSTANT 1e-6
#define MAX_CONSTANT 1e9

static const struct form {
    const char *name;
    enum activation_kind kind;
} forms[] = {
    {"silu", ACTIVATION_SWIGLU},
    {"swish", ACTIVATION_SWIGLU},
    {"gelu_pytorch_tanh", ACTIVATION_GEGLU},
    {"gelu_new", ACTIVATION_GEGLU},
    {"gelu_tanh", ACTIVATION_GEGLU},
    {"swigluoai", ACTIVATION_SWIGLU_OAI},
    {"swiglu_oai", ACTIVATION_SWIGLU_OAI},
    {"npu_swiglu_oai", ACTIVATION_SWIGLU_OAI},
    {"situ", ACTIVATION_SITU},
};

enum constant { OAI_ALPHA, LIMIT, ROUTED_LIMIT, SHARED_LIMIT, SITU_BETA, SITU_LINEAR_BETA, CONSTANT_COUNT };

static const struct constant_key {
    const char *key;
    float standard; /* without the key, except under SiLU, which is not clamped unless asked */
    bool optional;  /* 0 and null switch it off */
    unsigned kinds; /* a bit for each form that has a use for it */
    const char *users;
} constant_keys[CONSTANT_COUNT] = {
    [OAI_ALPHA] = {"swiglu_alpha", 1.702f, false, 1 << ACTIVATION_SWIGLU_OAI, "\"swigluoai\""},
    [LIMIT] = {"swiglu_limit", 7, true, 1 << ACTIVATION_SWIGLU | 1 << ACTIVATION_SWIGLU_OAI,
               "\"silu\" or \"swigluoai\""},
    [ROUTED_LIMIT] = {"swiglu_limits", 0, true, 1 << ACTIVATION_SWIGLU, "\"silu\""},
    [SHARED_LIMIT] = {"swiglu_limits_shared", 0, true, 1 << ACTIVATION_SWIGLU, "\"silu\""},
    [SITU_BETA] = {"activation_situ_beta", 4, false, 1 << ACTIVATION_SITU, "\"situ\""},
    [SITU_LINEAR_BETA] = {"activation_situ_linear_beta", 0, true, 1 << ACTIVATION_SITU, "\"situ\""},
};

/* Sets `entry` to NULL for null. A list may go on past the last layer. */
static bool layer_entry(struct config_fields *top, const char *key, int layer, const json_t **entry,
                        ud_error *error) {
    *entry = config_value(top, key);
    if (!json_is_array(*entry)) return true;
    *entry = json_array_get(*entry, layer);
    if (!*entry) return FAIL_KEY(top, key, error, UD_ERR_INVALID, "has no entry for layer %d", layer);
    if (json_is_null(*entry)) *entry = NULL;
    return true;
}

static bool read_form(const struct config_class *family, struct config_fields *top, int layer,
                      enum activation_kind *kind, ud_error *error) {
    const json_t *name;
    if (!layer_entry(top, "hidden_act", layer, &name, error)) return false;
    *kind = family->silu_means_oai ? ACTIVATION_SWIGLU_OAI : ACTIVATION_SWIGLU;
    if (!name || (config_is_word(name, "silu") && !config_is_overridden(top, "hidden_act"))) return true;
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        *kind = forms[i].kind;
        if (config_is_word(name, forms[i].name)) return true;
    }
    return FAIL_KEY(top, "hidden_act", error, UD_ERR_UNSUPPORTED,
                    "%sthe supported activations are silu, gelu_pytorch_tanh, swigluoai and situ",
                    config_is_word(name, "gelu") ? "GELU's erf form is not supported; " : "");
}

/* An override of hidden_act leaves behind the constants that the file has for its own form. */
static bool read_constant(const struct constant_key *row, enum activation_kind kind,
                          struct config_fields *top, int layer, float *value, ud_error *error) {
    *value = kind == ACTIVATION_SWIGLU ? 0 : row->standard;
    config_value(top, row->key);
    if (!json_object_get(top->object, row->key) || config_is_outdated(top, row->key, "hidden_act"))
        return true;

    const json_t *entry;
    if (!layer_entry(top, row->key, layer, &entry, error)) return false;
    double number = json_number_value(entry);
    if (!entry || (row->optional && json_is_number(entry) && number == 0)) {
        if (row->optional) *value = 0;
        return true;
    }
    if (number < MIN_CONSTANT || number > MAX_CONSTANT)
        return FAIL_KEY(top, row->key, error, UD_ERR_INVALID, "must give layer %d a number from %g to %g%s",
                        layer, MIN_CONSTANT, MAX_CONSTANT, row->optional ? ", or 0 for none" : "");
    if (!(row->kinds & 1U << kind))
        return FAIL_KEY(top, row->key, error, UD_ERR_INVALID,
                        "the activation of layer %d has no use for it; remove it, or set hidden_act to %s",
                        layer, row->users);
    *value = (float)number;
    return true;
}

static struct activation make_activation(enum activation_kind kind, const float *constants,
                                         enum constant after) {
    if (kind == ACTIVATION_SWIGLU_OAI)
        return (struct activation){kind, constants[OAI_ALPHA], constants[LIMIT]};
    if (kind == ACTIVATION_SITU)
        return (struct activation){kind, constants[SITU_BETA], constants[SITU_LINEAR_BETA]};
    if (kind == ACTIVATION_GEGLU) return (struct activation){kind, 0, 0};
    if (constants[LIMIT] > 0) return (struct activation){ACTIVATION_CLAMP_BEFORE, 0, constants[LIMIT]};
    if (constants[after] > 0) return (struct activation){ACTIVATION_CLAMP_AFTER, 0, constants[after]};
    return (struct activation){kind, 0, 0};
}

/* A clamp after SiLU needs an MLP of its kind somewhere in the model, and no clamp before. */
static bool check_clamp(const float *constants, enum constant after, bool has_mlp, struct config_fields *top,
                        ud_error *error) {
    const char *key = constant_keys[after].key;
    if (constants[after] == 0) return true;
    if (constants[LIMIT] > 0)
        return FAIL_KEY(top, key, error, UD_ERR_INVALID,
                        "swiglu_limit clamps too, and a layer takes one clamp; set either to null");
    return has_mlp ||
           FAIL_KEY(top, key, error, UD_ERR_INVALID, "this model has no %s",
                    after == ROUTED_LIMIT ? "routed experts; dense layers take swiglu_limits_shared"
                                          : "shared expert or dense layer; use swiglu_limits");
}

bool config_read_activations(struct model_config *config, const struct config_class *family,
                             struct config_fields *top, ud_error *error) {
    bool has_routed = config->experts.routing.experts > 0, has_shared = config->experts.shared_size > 0;
    for (int index = 0; index < config->layer_count; index++) has_shared |= !config->layers[index].sparse;

    for (int index = 0; index < config->layer_count; index++) {
        enum activation_kind kind;
        float constants[CONSTANT_COUNT];
        if (!read_form(family, top, index, &kind, error)) return false;
        for (int i = 0; i < CONSTANT_COUNT; i++)
            if (!read_constant(&constant_keys[i], kind, top, index, &constants[i], error)) return false;
        if (!check_clamp(constants, ROUTED_LIMIT, has_routed, top, error) ||
            !check_clamp(constants, SHARED_LIMIT, has_shared, top, error))
            return false;

        /* A dense layer's MLP goes with the shared experts, as in Step 3.5. */
        struct layer_config *layer = &config->layers[index];
        layer->shared_activation = make_activation(kind, constants, SHARED_LIMIT);
        layer->activation = make_activation(kind, constants, layer->sparse ? ROUTED_LIMIT : SHARED_LIMIT);
    }
    return true;
}
