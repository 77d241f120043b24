#include "checkpoint/quant/scheme.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "base/json_file.h"
#include "checkpoint/quant/method.h"
#include "checkpoint/shards.h"

#define DESCRIPTION "quant_model_description"

static const struct quant_method *const methods[] = {
    &compressed_tensors_method, &fp8_method, &mxfp4_method, &awq_method, &gptq_method, &modelslim_method};

/* Where AutoGPTQ and AutoAWQ kept their configs before config.json had a key for them. */
static const struct own_file {
    const char *name;
    const struct quant_method *method;
} own_files[] = {{"quantize_config.json", &gptq_method}, {"quant_config.json", &awq_method}};

struct scheme_checkpoint {
    struct checkpoint base;
    struct checkpoint *stored;
    const struct catalog *catalog;

    char *path; /* of the config's file */
    json_t *root;
    const char *key; /* that holds the config, or NULL if it is the whole file */
    const struct quant_method *method;
    struct method_config config;

    struct plane_cache cache;
    struct tensor **made;
    size_t made_count, made_capacity;
};

/* ---- Tensors ---- */

static void close_scheme(struct checkpoint *base) {
    struct scheme_checkpoint *scheme = (struct scheme_checkpoint *)base;
    for (size_t i = 0; i < scheme->made_count; i++) free(scheme->made[i]);
    free((void *)scheme->made);
    plane_cache_free(&scheme->cache);
    for (size_t i = 0; i < scheme->config.group_count; i++) free(scheme->config.groups[i].refusal);
    free(scheme->config.groups);
    name_rules_free(&scheme->config.rules);
    name_rules_free(&scheme->config.ignored);
    json_decref(scheme->root);
    free(scheme->path);
    checkpoint_close(scheme->stored);
    free(scheme);
}

static bool is_quantized(const struct stored_layer *layer) {
    const struct stored_tensor *weight = layer_peek(layer, "");
    if (weight && weight->type->dtype == DTYPE_COUNT) return true;
    for (const struct layout *layout = layouts; layout < layouts + LAYOUT_COUNT; layout++)
        if (layer_peek(layer, layout->scales.suffix) ||
            (*layout->codes.suffix && layer_peek(layer, layout->codes.suffix)))
            return true;
    return false;
}

/* The stored tensor that gives the bias of this name, or NULL if it is not one of the method's biases. */
static const struct stored_tensor *find_bias(const struct scheme_checkpoint *scheme, const char *name,
                                             struct stored_layer *layer) {
    const char *ending = name_ends_with(name, "." EXTRA_BIAS) ? "." EXTRA_BIAS : ".bias";
    if (!scheme->method->adds_biases || !name_ends_with(name, ending)) return NULL;
    layer_init(layer, scheme->catalog, name, ending);
    const struct stored_tensor *folded =
        scheme->method == &modelslim_method ? layer_peek(layer, ".quant_bias") : NULL;
    return folded ? folded : layer_peek(layer, ".bias");
}

static bool has(const struct checkpoint *base, const char *name) {
    const struct scheme_checkpoint *scheme = (const struct scheme_checkpoint *)base;
    struct stored_layer layer;
    if (checkpoint_has(scheme->stored, name) || find_bias(scheme, name, &layer)) return true;
    layer_init(&layer, scheme->catalog, name, ".weight");
    return is_quantized(&layer);
}

static struct tensor *make_weight(struct scheme_checkpoint *scheme, const struct stored_layer *layer,
                                  ud_error *error) {
    struct recipe recipe = scheme->config.recipe;
    if (!scheme->method->choose || scheme->method->choose(&scheme->config, layer, &recipe, error))
        return coded_tensor_new(layer, &recipe, &scheme->cache, error);
    error_prefix(error, "cannot read tensor %s as %s describes it", layer->weight, scheme->path);
    return NULL;
}

static const struct tensor *keep(struct scheme_checkpoint *scheme, struct tensor *tensor, ud_error *error) {
    if (!tensor) return NULL;
    if (array_reserve((void *)&scheme->made, &scheme->made_capacity, scheme->made_count + 1,
                      sizeof(struct tensor *)))
        return scheme->made[scheme->made_count++] = tensor;
    free(tensor);
    error_set_memory(error, "the list of tensors");
    return NULL;
}

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    struct scheme_checkpoint *scheme = (struct scheme_checkpoint *)base;
    struct stored_layer layer;
    if (shape.rank == 1) {
        const struct stored_tensor *bias = find_bias(scheme, name, &layer);
        if (bias && name_ends_with(bias->tensor.name, ".quant_bias"))
            return keep(scheme, modelslim_unfold_bias(&layer, shape.columns, error), error);
        return checkpoint_vector(scheme->stored, bias ? bias->tensor.name : name, shape.columns, error);
    }
    layer_init(&layer, scheme->catalog, name, ".weight");
    layer.shape = shape;
    return is_quantized(&layer) ? keep(scheme, make_weight(scheme, &layer, error), error)
                                : scheme->stored->ops->take(scheme->stored, name, shape, error);
}

static bool is_inert(const struct quant_method *method, const char *name) {
    for (const char *const *ending = method->inert_endings; *ending; ending++)
        if (name_ends_with(name, *ending)) return true;
    return false;
}

static const char *next_unused(const struct checkpoint *base, size_t *cursor) {
    const struct scheme_checkpoint *scheme = (const struct scheme_checkpoint *)base;
    const char *name;
    while ((name = checkpoint_next_unused(scheme->stored, cursor)) && is_inert(scheme->method, name)) {
    }
    return name;
}

/* ---- Finding the config ---- */

static bool load_file(struct scheme_checkpoint *scheme, const char *folder, const char *name,
                      ud_error *error) {
    json_decref(scheme->root);
    free(scheme->path);
    scheme->path = path_join(folder, name);
    scheme->root = scheme->path ? json_file_load(scheme->path, error) : NULL;
    return scheme->path ? scheme->root != NULL : FAIL_MEMORY(error, name);
}

static bool take_whole_file(struct scheme_checkpoint *scheme, const char *folder, const char *name,
                            const struct quant_method *method, ud_error *error) {
    if (!load_file(scheme, folder, name, error)) return false;
    scheme->config.object = scheme->root;
    scheme->method = method;
    return true;
}

/* Older versions put the type in the name. NULL if there is none. */
static bool find_description(const char *folder, json_t *present, const char **found, ud_error *error) {
    *found = json_object_get(present, DESCRIPTION ".json") ? DESCRIPTION ".json" : NULL;
    if (*found) return true;
    const char *name;
    json_t *value;
    json_object_foreach(present, name, value) {
        if (fnmatch(DESCRIPTION "_*.json", name, 0) != 0) continue;
        if (*found)
            return FAIL(error, UD_ERR_INVALID,
                        "%s has both %s and %s; keep the files of only one checkpoint in the folder", folder,
                        *found, name);
        *found = name;
    }
    return true;
}

static bool has_ending(const struct catalog *catalog, const char *ending) {
    for (size_t i = 0; i < catalog->count; i++)
        if (name_ends_with(catalog->tensors[i].tensor.name, ending)) return true;
    return false;
}

/* Leaves no object if the folder declares no quantization. */
static bool find_config(struct scheme_checkpoint *scheme, const char *folder, json_t *present,
                        ud_error *error) {
    static const char *const keys[] = {"quantization_config", "compression_config"};
    const char *description;
    if (!find_description(folder, present, &description, error)) return false;
    if (description) return take_whole_file(scheme, folder, description, &modelslim_method, error);

    if (json_object_get(present, "config.json") && !load_file(scheme, folder, "config.json", error))
        return false;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_t *object = json_object_get(scheme->root, keys[i]);
        if (json_object_size(object) == 0) continue;
        scheme->key = keys[i];
        scheme->config.object = object;
        scheme->method = json_object_get(object, "model_quant_type") ? &modelslim_method
                         : json_object_get(object, "config_groups")  ? &compressed_tensors_method
                                                                     : NULL;
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(own_files); i++)
        if (json_object_get(present, own_files[i].name) && has_ending(scheme->catalog, ".qweight"))
            return take_whole_file(scheme, folder, own_files[i].name, own_files[i].method, error);
    return true;
}

/* Where no quant_method is given, the file's name or the config's keys have told. Ascend's servers each have
 * their own word for ModelSlim. */
static bool choose_method(struct scheme_checkpoint *scheme, struct config_fields *fields, ud_error *error) {
    const char *given = json_string_value(config_value(fields, "quant_method"));
    if (scheme->method && (!given || scheme->method == &modelslim_method)) return true;
    struct buffer names = {0};
    scheme->method = NULL;
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (given && strcasecmp(given, methods[i]->name) == 0) scheme->method = methods[i];
        buffer_printf(&names, "%s%s", i ? ", " : "", methods[i]->name);
    }
    if (!scheme->method)
        config_reject(fields, "quant_method", error, UD_ERR_UNSUPPORTED,
                      "must be one of %s; use a model in one of those, or an unquantized one",
                      buffer_string(&names));
    buffer_free(&names);
    return scheme->method != NULL;
}

static bool read_config(struct scheme_checkpoint *scheme, ud_error *error) {
    struct config_fields fields;
    const bool ok = config_fields_open(&fields, scheme->config.object, scheme->key, error) &&
                    choose_method(scheme, &fields, error) &&
                    scheme->method->read_config(&scheme->config, &fields, scheme->catalog, error) &&
                    method_screen_keys(&fields, scheme->method->inert_keys, error);
    config_fields_close(&fields);
    if (ok) return true;
    for (size_t i = 0; i < scheme->catalog->count; i++)
        if (scheme->catalog->tensors[i].type->dtype == DTYPE_COUNT)
            return FAIL_IN(error, "cannot read tensor %.200s as %s describes it",
                           scheme->catalog->tensors[i].tensor.name, scheme->path);
    return FAIL_IN(error, "%s", scheme->path);
}

struct checkpoint *scheme_open(struct checkpoint *stored, const struct catalog *catalog, const char *folder,
                               json_t *present, ud_error *error) {
    static const struct checkpoint_ops ops = {close_scheme, has, take, next_unused};
    struct scheme_checkpoint *scheme = allocate_zeroed(1, sizeof *scheme, "a checkpoint", error);
    if (!scheme) {
        checkpoint_close(stored);
        return NULL;
    }
    *scheme = (struct scheme_checkpoint){.base.ops = &ops, .stored = stored, .catalog = catalog};
    plane_cache_init(&scheme->cache);
    const bool found = find_config(scheme, folder, present, error), plain = found && !scheme->config.object;
    if (found && !plain && read_config(scheme, error)) {
        scheme->base.method = scheme->method->name;
        return &scheme->base;
    }
    if (plain) scheme->stored = NULL;
    close_scheme(&scheme->base);
    return plain ? stored : NULL;
}
