/* compressed-tensors, which llm-compressor writes. Its config has groups, each of which targets some layers.
 */
#include <ctype.h>
#include <stdio.h>

#include "base/minifloat.h"
#include "checkpoint/quant/method.h"
#include "checkpoint/shards.h"

#define PATTERN_MARK "re:"

enum { MAX_KEY_PATH = 128 };

/* ---- The arguments of one kind of value ---- */

enum strategy { BY_TENSOR, BY_CHANNEL, BY_GROUP, BY_BLOCK, BY_TOKEN, BY_TENSOR_GROUP };

struct arguments {
    int bits, floats, strategy;
    bool symmetric, dynamic;
    struct recipe block; /* only the block's sizes are set */
};

static bool read_argument_keys(struct arguments *arguments, struct config_fields *fields, int strategy_count,
                               ud_error *error) {
    static const char *const types[] = {"int", "float"};
    static const char *const strategies[] = {"tensor", "channel", "group", "block", "token", "tensor_group"};
    static const char *const inert_keys[] = {"actorder",    "observer", "observer_kwargs",
                                             "scale_dtype", "zp_dtype", NULL};
    struct recipe *block = &arguments->block;
    const json_t *dynamic = config_value(fields, "dynamic");
    *arguments =
        (struct arguments){.bits = 8, .symmetric = true, .dynamic = dynamic && !json_is_false(dynamic)};
    if (!method_read_group_size(fields, "group_size", block, error)) return false;
    arguments->strategy = block->block_columns                 ? BY_GROUP
                          : config_value(fields, "group_size") ? BY_CHANNEL
                                                               : BY_TENSOR;
    if (!config_int(fields, "num_bits", 2, 8, &arguments->bits, error) ||
        !config_choice(fields, "type", types, COUNT_OF(types), &arguments->floats, error) ||
        !config_bool(fields, "symmetric", &arguments->symmetric, error) ||
        !config_choice(fields, "strategy", strategies, strategy_count, &arguments->strategy, error))
        return false;
    if (arguments->strategy == BY_GROUP && !block->block_columns)
        return FAIL_KEY(fields, "group_size", error, UD_ERR_INVALID,
                        "must be above 0 for the group strategy");
    if (arguments->strategy != BY_GROUP) block->block_columns = 0;
    block->block_rows = arguments->strategy != BY_TENSOR;
    return (arguments->strategy != BY_BLOCK || method_read_block(fields, "block_structure", block, error)) &&
           method_screen_keys(fields, inert_keys, error);
}

static bool read_arguments(struct arguments *arguments, struct config_fields *group, const char *key,
                           int strategy_count, ud_error *error) {
    json_t *object = config_value(group, key);
    if (!json_is_object(object)) return FAIL_KEY(group, key, error, UD_ERR_INVALID, "must be an object");
    char name[2 * MAX_KEY_PATH];
    snprintf(name, sizeof name, "%s.%s", group->name, key);
    struct config_fields fields;
    const bool ok = config_fields_open(&fields, object, name, error) &&
                    read_argument_keys(arguments, &fields, strategy_count, error);
    config_fields_close(&fields);
    return ok;
}

/* ---- Groups ---- */

static const struct stored_format {
    const char *name;
    bool floats;
    int bits; /* 0 is any */
    enum layout_id layout;
    bool microscaled;
} stored_formats[] = {
    {"int-quantized", false, 0, LAYOUT_INT8, false},
    {"naive-quantized", false, 0, LAYOUT_INT8, false},
    {"pack-quantized", false, 0, LAYOUT_PACKED_INT, false},
    {"float-quantized", true, 8, LAYOUT_FP8, false},
    {"naive-quantized", true, 8, LAYOUT_FP8, false},
    {"mxfp8-quantized", true, 8, LAYOUT_FP8, true},
    {"mxfp4-pack-quantized", true, 4, LAYOUT_PACKED_MXFP4, true},
};

/* `holder` has the format. With no `weights`, only its name is checked. */
static const struct stored_format *find_format(struct config_fields *holder, const struct arguments *weights,
                                               ud_error *error) {
    for (const struct stored_format *row = stored_formats; row < stored_formats + COUNT_OF(stored_formats);
         row++)
        if (config_is_word(config_value(holder, "format"), row->name) &&
            (!weights || (row->floats == weights->floats && (!row->bits || row->bits == weights->bits) &&
                          (!row->floats || weights->symmetric))))
            return row;
    if (weights)
        config_reject(holder, "format", error, UD_ERR_INVALID,
                      "that does not hold %s %s of %d bits; " USE_MATCHING_FILES,
                      weights->symmetric ? "symmetric" : "asymmetric",
                      weights->floats ? "floats" : "integers", weights->bits);
    else
        config_reject(holder, "format", error, UD_ERR_UNSUPPORTED,
                      "must be int-quantized, float-quantized, naive-quantized, pack-quantized, "
                      "mxfp8-quantized or mxfp4-pack-quantized; use a release in one of those");
    return NULL;
}

/* A scheme that no device has runs with finer inputs than it asks for. */
static enum quant_input choose_input(const struct arguments *inputs, const struct stored_format *weights) {
    if (inputs->bits != 8 || inputs->floats != weights->floats) return INPUT_ANY;
    if (inputs->floats)
        return weights->microscaled && inputs->block.block_columns == MX_BLOCK ? INPUT_MXFP8 : INPUT_ANY;
    if (!inputs->dynamic) return inputs->strategy == BY_TENSOR ? INPUT_INT8_STATIC : INPUT_ANY;
    return inputs->symmetric && inputs->strategy != BY_GROUP ? INPUT_INT8 : INPUT_ANY;
}

static bool read_recipe(struct recipe_group *group, struct config_fields *fields, struct config_fields *top,
                        ud_error *error) {
    static const char *const inert_keys[] = {"output_activations", NULL};
    struct config_fields *holder = config_value(fields, "format") ? fields : top;
    struct arguments weights, inputs = {0};
    if (!find_format(holder, NULL, error) ||
        !read_arguments(&weights, fields, "weights", BY_BLOCK + 1, error))
        return false;
    const struct stored_format *format = find_format(holder, &weights, error);
    if (!format || (config_value(fields, "input_activations") &&
                    !read_arguments(&inputs, fields, "input_activations", BY_TENSOR_GROUP + 1, error)))
        return false;
    group->recipe = (struct recipe){.layout = format->layout,
                                    .bits = weights.bits,
                                    .block_rows = weights.block.block_rows,
                                    .block_columns = weights.block.block_columns,
                                    .microscaled = format->microscaled,
                                    .zero_points = !weights.symmetric,
                                    .input = choose_input(&inputs, format)};
    group->input_zero_point = !inputs.symmetric;
    if (format->microscaled && (weights.strategy != BY_GROUP || weights.block.block_columns != MX_BLOCK))
        return FAIL_KEY(holder, "format", error, UD_ERR_INVALID,
                        "that needs groups of %d weights; " USE_MATCHING_FILES, MX_BLOCK);
    return method_screen_keys(fields, inert_keys, error);
}

static bool add_targets(struct name_rules *rules, struct config_fields *fields, const char *key, int value,
                        ud_error *error) {
    const json_t *list = config_value(fields, key);
    if (list && !json_is_array(list))
        return FAIL_KEY(fields, key, error, UD_ERR_INVALID, "must be a list of names");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *target = json_string_value(json_array_get(list, i));
        if (!target) return FAIL_KEY(fields, key, error, UD_ERR_INVALID, "must be a list of names");
        const bool pattern = strncmp(target, PATTERN_MARK, strlen(PATTERN_MARK)) == 0;
        if (pattern ? !name_rules_add_pattern(rules, target + strlen(PATTERN_MARK), value, error)
                    : !name_rules_add_name(rules, target, value, error))
            return false;
    }
    return true;
}

static bool targets_class_of_experts(const json_t *targets) {
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *target = json_string_value(json_array_get(targets, i));
        if (isupper((unsigned char)*target) && strstr(target, "Experts")) return true;
    }
    return false;
}

/* A recipe is refused only when a layer has it, so that the error names one. */
static bool read_group(struct method_config *config, int index, struct config_fields *fields,
                       struct config_fields *top, ud_error *error) {
    struct recipe_group *group = &config->groups[index];
    if (!add_targets(&config->rules, fields, "targets", index, error)) return false;
    if (targets_class_of_experts(config_value(fields, "targets"))) config->stack_group = index;
    ud_error refusal;
    return read_recipe(group, fields, top, &refusal) ||
           (refusal.status != UD_ERR_MEMORY && (group->refusal = strdup(refusal.message))) ||
           FAIL_MEMORY(error, "the quantization config");
}

static bool read_config(struct method_config *config, struct config_fields *top,
                        const struct catalog *catalog, ud_error *error) {
    (void)catalog;
    static const struct refused_key refused[] = {{"transform_config", "rotations of the activations", 0},
                                                 {"moe_sparsity_config", "pruned experts", 0},
                                                 {"sparsity_config", "sparse storage", 0}};
    /* Weights with many zeros, stored in full, are weights like any others. */
    if (config_is_word(json_object_get(json_object_get(top->object, "sparsity_config"), "format"), "dense"))
        config_value(top, "sparsity_config");
    config_value(top, "format");
    json_t *groups = config_value(top, "config_groups"), *object;
    if (groups && !json_is_object(groups))
        return FAIL_KEY(top, "config_groups", error, UD_ERR_INVALID, "must be an object");
    bool ok = config_refuse(top, refused, COUNT_OF(refused), error) &&
              add_targets(&config->ignored, top, "ignore", 0, error) &&
              method_allocate_groups(config, json_object_size(groups), error);
    const char *key;
    int index = 0;
    config->stack_group = NO_RULE;
    json_object_foreach(groups, key, object) {
        if (!ok) break;
        if (!json_is_object(object))
            return FAIL_KEY(top, "config_groups", error, UD_ERR_INVALID, "each group must be an object");
        char name[MAX_KEY_PATH];
        snprintf(name, sizeof name, "config_groups.%s", key);
        struct config_fields fields;
        ok = config_fields_open(&fields, object, name, error) &&
             read_group(config, index++, &fields, top, error);
        config_fields_close(&fields);
    }
    name_rules_sort(&config->rules);
    return ok;
}

/* ---- Layers ---- */

/* By its name, then by a pattern, and then by the class that such a module has. */
static bool find_group(const struct method_config *config, const struct stored_layer *layer, int *group,
                       ud_error *error) {
    const char *class_name = name_ends_with(layer->module, "embed_tokens") ? "Embedding" : "Linear";
    int ignored;
    if (!name_rules_match(&config->ignored, layer->module, &ignored, error) ||
        !name_rules_match(&config->rules, layer->module, group, error))
        return false;
    if (*group == NO_RULE && layer->shape.rank == 3) *group = config->stack_group;
    if (*group == NO_RULE) *group = name_rules_find_name(&config->rules, class_name);
    if (ignored != NO_RULE || *group == NO_RULE)
        return FAIL(error, UD_ERR_INVALID, "it is stored quantized, but %s; " USE_MATCHING_FILES,
                    ignored != NO_RULE ? "the config's ignore list has it"
                                       : "none of config_groups targets it");
    const char *refusal = config->groups[*group].refusal;
    return !refusal || FAIL(error, UD_ERR_UNSUPPORTED, "%s", refusal);
}

static bool check_recorded_shape(const struct stored_layer *layer, ud_error *error) {
    const struct tensor_shape shape = layer->shape;
    const double expected[] = {(double)shape.count, (double)shape.rows, (double)shape.columns};
    double recorded[COUNT_OF(expected)];
    if (!layer_peek(layer, "_shape")) return true;
    if (!layer_read_numbers(layer, "_shape", shape.rank, recorded, error)) return false;
    for (size_t i = 0; i < shape.rank; i++)
        if (recorded[i] != expected[3 - shape.rank + i])
            return FAIL_STORED(layer_peek(layer, "_shape"), error, UD_ERR_INVALID,
                               "gives a size of %.0f, but the config calls for %.0f; " USE_MATCHING_FILES,
                               recorded[i], expected[3 - shape.rank + i]);
    return true;
}

static bool choose(const struct method_config *config, const struct stored_layer *layer,
                   struct recipe *recipe, ud_error *error) {
    int index;
    if (!find_group(config, layer, &index, error) || !check_recorded_shape(layer, error)) return false;
    const struct recipe_group *group = &config->groups[index];
    *recipe = group->recipe;
    if (!recipe->zero_points && !layer_check_zeros(layer, "_zero_point", error)) return false;
    if (recipe->input != INPUT_INT8_STATIC) return true;
    const bool has_zero = group->input_zero_point || layer_peek(layer, ".input_zero_point");
    return recipe_read_static_input(recipe, layer, has_zero ? ".input_zero_point" : NULL, error);
}

const struct quant_method compressed_tensors_method = {
    .name = "compressed-tensors",
    .inert_keys = (const char *const[]){"version", "quantization_status", "global_compression_ratio",
                                        "kv_cache_scheme", NULL},
    .inert_endings = (const char *const[]){".input_scale", ".input_zero_point", ".output_scale",
                                           ".output_zero_point", ".q_scale", ".k_scale", ".v_scale",
                                           ".q_zero_point", ".k_zero_point", ".v_zero_point", NULL},
    .read_config = read_config,
    .choose = choose,
};
