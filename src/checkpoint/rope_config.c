#include "checkpoint/rope_config.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/json_text.h"
#include "checkpoint/config_fields.h"

/* Bounds that keep every frequency and factor finite. */
#define MIN_FACTOR 1e-3
#define MAX_FACTOR 1e6
#define MAX_THETA 1e30

/* What every kind of scaling starts from. The arithmetic on frequencies is in float, step for step as in
 * transformers, because a position of 100,000 magnifies the last bit. */
struct scaling {
    struct config_fields fields;
    double theta, factor;
    int max_positions;
    int trained_positions; /* the context length before scaling */
};

static float inverse_frequency(const struct scaling *scaling, int pair, int rotary_size) {
    return (float)pow((double)(float)scaling->theta, (double)((float)(2 * pair) / (float)rotary_size));
}

static bool require_real(struct scaling *scaling, const char *key, double *value, ud_error *error) {
    if (!config_value(&scaling->fields, key))
        return FAIL_KEY(&scaling->fields, key, error, UD_ERR_INVALID,
                        "this kind of RoPE needs a number there");
    return config_real(&scaling->fields, key, MIN_FACTOR, MAX_FACTOR, value, error);
}

static bool scale_linear(struct rope_config *rope, struct scaling *scaling, ud_error *error) {
    if (!require_real(scaling, "factor", &scaling->factor, error)) return false;
    for (int i = 0; i < rope->rotary_size / 2; i++) rope->frequencies[i] /= (float)scaling->factor;
    return true;
}

/* Slows the long waves, keeps the short ones, and blends those between. */
static bool scale_llama3(struct rope_config *rope, struct scaling *scaling, ud_error *error) {
    double low = 0, high = 0;
    if (!require_real(scaling, "factor", &scaling->factor, error) ||
        !require_real(scaling, "low_freq_factor", &low, error) ||
        !require_real(scaling, "high_freq_factor", &high, error))
        return false;
    if (high <= low)
        return FAIL_KEY(&scaling->fields, "high_freq_factor", error, UD_ERR_INVALID,
                        "must be above low_freq_factor, which is %g", low);

    for (int i = 0; i < rope->rotary_size / 2; i++) {
        float frequency = rope->frequencies[i], wavelength = 1 / frequency * (float)(2 * M_PI);
        float turns = 1 / wavelength * (float)scaling->trained_positions;
        float kept = fminf(fmaxf((turns - (float)low) / (float)(high - low), 0), 1);
        rope->frequencies[i] = (1 - kept) * frequency / (float)scaling->factor + kept * frequency;
    }
    return true;
}

static double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static bool read_yarn_scale(struct rope_config *rope, struct scaling *scaling, ud_error *error) {
    double mscale = 0, mscale_all_dim = 0;
    if (!config_real(&scaling->fields, "mscale", 0, 100, &mscale, error) ||
        !config_real(&scaling->fields, "mscale_all_dim", 0, 100, &mscale_all_dim, error))
        return false;
    double scale = mscale > 0 && mscale_all_dim > 0 ? yarn_magnitude(scaling->factor, mscale) /
                                                          yarn_magnitude(scaling->factor, mscale_all_dim)
                                                    : yarn_magnitude(scaling->factor, 1);

    double correction = 1; /* SGLang's key, which transformers does not know */
    if (!config_real(&scaling->fields, "attention_factor", MIN_FACTOR, 100, &scale, error) ||
        !config_real(&scaling->fields, "attn_factor", MIN_FACTOR, 100, &correction, error))
        return false;
    rope->scale = (float)(scale * correction);
    rope->latent_gain = pow(yarn_magnitude(scaling->factor, mscale_all_dim), 2);
    return true;
}

/* The pair, as a real number, that makes this many turns over the trained context. */
static double pair_with_turns(const struct scaling *scaling, int rotary_size, double turns) {
    return rotary_size * log(scaling->trained_positions / (turns * 2 * M_PI)) / (2 * log(scaling->theta));
}

static bool scale_yarn(struct rope_config *rope, struct scaling *scaling, ud_error *error) {
    double fast = 32, slow = 1;
    bool truncate = true;
    scaling->factor = (double)scaling->max_positions / scaling->trained_positions;
    if (!config_real(&scaling->fields, "factor", MIN_FACTOR, MAX_FACTOR, &scaling->factor, error) ||
        !config_real(&scaling->fields, "beta_fast", MIN_FACTOR, MAX_FACTOR, &fast, error) ||
        !config_real(&scaling->fields, "beta_slow", MIN_FACTOR, fast, &slow, error) ||
        !config_bool(&scaling->fields, "truncate", &truncate, error) ||
        !read_yarn_scale(rope, scaling, error))
        return false;

    double first = pair_with_turns(scaling, rope->rotary_size, fast);
    double last = pair_with_turns(scaling, rope->rotary_size, slow);
    first = fmax(truncate ? floor(first) : first, 0);
    last = fmin(truncate ? ceil(last) : last, rope->rotary_size - 1);
    float span = last == first ? 0.001f : (float)(last - first);
    for (int i = 0; i < rope->rotary_size / 2; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)first) / span, 0), 1);
        float slowed = 1 / ((float)scaling->factor * inverse_frequency(scaling, i, rope->rotary_size));
        rope->frequencies[i] = slowed * (1 - kept) + rope->frequencies[i] * kept;
    }
    return true;
}

static const struct rope_kind {
    const char *name;
    bool (*scale)(struct rope_config *rope, struct scaling *scaling, ud_error *error);
    bool stretches; /* the factor lengthens the context, unless the original length is stated too */
} kinds[] = {
    {"default", NULL, false},
    {"linear", scale_linear, true},
    {"llama3", scale_llama3, false},
    {"yarn", scale_yarn, true},
};

static const struct refused_key refused_keys[] = {
    {"full_attention", "a RoPE for each type of layer", 0},
    {"sliding_attention", "a RoPE for each type of layer", 0},
    {"mrope_section", "multimodal RoPE", 0},
    {"llama_4_scaling_beta", "scaling queries by position", 0},
    {"extrapolation_factor", "weighted extrapolation", 1},
};

/* Where both are filled in, the later one is used, as in transformers. */
static const char *const scaling_keys[] = {"rope_parameters", "rope_scaling"};

static const struct rope_kind *read_kind(struct config_fields *fields, ud_error *error) {
    const json_t *old = config_value(fields, "type"), *current = config_value(fields, "rope_type");
    if (!old && !current) return &kinds[0];
    struct buffer names = {0};
    const struct rope_kind *kind = NULL;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (config_is_word(current ? current : old, kinds[i].name)) kind = &kinds[i];
        buffer_printf(&names, "%s%s", i ? ", " : "", kinds[i].name);
    }
    if (!kind)
        config_reject(fields, current ? "rope_type" : "type", error, UD_ERR_UNSUPPORTED,
                      "the supported kinds of RoPE are %s; use a model with one of them",
                      buffer_string(&names));
    buffer_free(&names);
    return kind;
}

static bool read_rotary_size(struct rope_config *rope, struct config_fields *top, int head_size,
                             ud_error *error) {
    double share = 1;
    if (!config_real(top, "partial_rotary_factor", 0, 1, &share, error)) return false;
    rope->rotary_size = (int)(head_size * share);
    if (rope->rotary_size == 0 || rope->rotary_size % 2)
        return FAIL_KEY(top, "partial_rotary_factor", error, UD_ERR_INVALID,
                        "must rotate an even number of a head's %d values, not %d", head_size,
                        rope->rotary_size);
    return true;
}

/* Any one of three keys can ask for interleaved pairs. */
static bool read_pairing(struct rope_config *rope, struct config_fields *top, ud_error *error) {
    bool neox_style = true, interleaved = false, interleave = false;
    if (!config_bool(top, "rope_is_neox_style", &neox_style, error) ||
        !config_bool(top, "rope_interleaved", &interleaved, error) ||
        !config_bool(top, "rope_interleave", &interleave, error))
        return false;
    bool stated = config_value(top, "rope_is_neox_style") || config_value(top, "rope_interleaved") ||
                  config_value(top, "rope_interleave");
    if (stated) rope->interleaved = !neox_style || interleaved || interleave;
    return true;
}

/* Only an override can do away with a class's scaling by a null. */
static bool add_default_scaling(const char *scaling, struct config_fields *top, ud_error *error) {
    if (!scaling) return true;
    for (size_t i = 0; i < COUNT_OF(scaling_keys); i++)
        if (config_value(top, scaling_keys[i]) || config_is_overridden(top, scaling_keys[i])) return true;
    return json_object_set_new(top->object, scaling_keys[0], json_parse_string(scaling, 0, NULL)) == 0 ||
           FAIL_MEMORY(error, "the model's config");
}

static bool open_scaling(struct scaling *scaling, struct config_fields *top, ud_error *error) {
    const char *name = NULL;
    json_t *object = NULL;
    for (size_t i = 0; i < COUNT_OF(scaling_keys); i++) {
        json_t *value = config_value(top, scaling_keys[i]);
        if (value && !json_is_object(value))
            return FAIL_KEY(top, scaling_keys[i], error, UD_ERR_INVALID, "must be an object or null");
        if (json_object_size(value) == 0) continue;
        name = scaling_keys[i];
        object = value;
    }
    return config_fields_open(&scaling->fields, object, name, error);
}

/* GGUF's form of any scaling that treats each frequency on its own. */
static bool divide_frequencies(struct rope_config *rope, struct config_fields *fields, ud_error *error) {
    const json_t *divisors = config_value(fields, "frequency_divisors");
    for (int i = 0, count = rope->rotary_size / 2; divisors && i < count; i++) {
        const double divisor = json_number_value(json_array_get(divisors, (size_t)i));
        if (json_array_size(divisors) != (size_t)count || divisor < MIN_FACTOR || divisor > MAX_THETA)
            return FAIL_KEY(fields, "frequency_divisors", error, UD_ERR_INVALID,
                            "must be a list of %d numbers from %g to %g", count, MIN_FACTOR, MAX_THETA);
        rope->frequencies[i] /= (float)divisor;
    }
    return true;
}

static bool read_frequencies(struct rope_config *rope, struct scaling *scaling, struct config_fields *top,
                             ud_error *error) {
    const struct rope_kind *kind = read_kind(&scaling->fields, error);
    int original = 0;
    if (!kind || !config_refuse(&scaling->fields, refused_keys, COUNT_OF(refused_keys), error) ||
        !config_not_null(top, "rope_theta", error) ||
        !config_real(top, "rope_theta", 2, MAX_THETA, &scaling->theta, error) ||
        !config_int(&scaling->fields, "original_max_position_embeddings", 1, INT_MAX, &original, error) ||
        !config_int(top, "original_max_position_embeddings", 1, INT_MAX, &original, error))
        return false;
    scaling->trained_positions = original ? original : scaling->max_positions;
    config_value(&scaling->fields, "finetuned"); /* a note that YaRN's authors leave */

    rope->frequencies = malloc(rope->rotary_size / 2 * sizeof *rope->frequencies);
    if (!rope->frequencies) return FAIL_MEMORY(error, "RoPE's frequencies");
    for (int i = 0; i < rope->rotary_size / 2; i++)
        rope->frequencies[i] = 1 / inverse_frequency(scaling, i, rope->rotary_size);
    if (kind->scale && !kind->scale(rope, scaling, error)) return false;
    if (kind->stretches && !original) rope->stretch = scaling->factor;
    return divide_frequencies(rope, &scaling->fields, error);
}

/* Older files call the default kind "mrope". */
static bool read_sections(struct rope_config *rope, struct config_fields *fields, ud_error *error) {
    static const int usual[] = {24, 20, 20};
    const json_t *sections = config_value(fields, "mrope_section");
    bool interleaved = true;
    for (size_t i = 0; i < COUNT_OF(usual); i++) {
        const json_t *section = json_array_get(sections, i);
        if (sections &&
            (json_array_size(sections) != COUNT_OF(usual) || !config_is_int(section, 0, INT16_MAX)))
            return FAIL_KEY(fields, "mrope_section", error, UD_ERR_INVALID,
                            "must be three counts of pairs: for time, rows and columns");
        if (i > 0) rope->grid_pairs[i - 1] = sections ? (int)json_number_value(section) : usual[i];
    }
    if (config_is_word(config_value(fields, "type"), "mrope")) json_object_del(fields->object, "type");
    return config_bool(fields, "mrope_interleaved", &interleaved, error) &&
           (interleaved || FAIL_KEY(fields, "mrope_interleaved", error, UD_ERR_UNSUPPORTED,
                                    "Qwen3-VL's sections are always interleaved"));
}

bool rope_config_read(struct rope_config *rope, struct config_fields *top,
                      const struct rope_defaults *defaults, struct buffer *unknown, ud_error *error) {
    *rope = (struct rope_config){
        .scale = 1, .stretch = 1, .latent_gain = 1, .interleaved = defaults->interleaved};
    struct scaling scaling = {.theta = defaults->theta > 0 ? defaults->theta : 10000,
                              .max_positions = defaults->max_positions};
    bool ok = read_rotary_size(rope, top, defaults->size, error) && read_pairing(rope, top, error) &&
              add_default_scaling(defaults->scaling, top, error) && open_scaling(&scaling, top, error) &&
              (!defaults->multimodal || read_sections(rope, &scaling.fields, error)) &&
              read_frequencies(rope, &scaling, top, error);
    if (ok) config_list_unread(&scaling.fields, unknown);
    config_fields_close(&scaling.fields);
    return ok;
}

bool rope_config_hoist(json_t *root, ud_error *error) {
    static const char *const hoisted[] = {"rope_theta", "partial_rotary_factor"};
    for (size_t i = 0; i < COUNT_OF(scaling_keys); i++) {
        json_t *scaling = json_object_get(root, scaling_keys[i]);
        for (size_t j = 0; j < COUNT_OF(hoisted); j++) {
            json_t *value = json_object_get(scaling, hoisted[j]);
            bool is_set = value && !(json_is_null(value) && json_object_get(root, hoisted[j]));
            if (is_set && json_object_set(root, hoisted[j], value) != 0)
                return FAIL_MEMORY(error, "the model's config");
            json_object_del(scaling, hoisted[j]);
        }
    }
    return true;
}
