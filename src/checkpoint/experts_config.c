#include <limits.h>

#include "checkpoint/config_readers.h"

/* Reads a count that classes spell in different ways, and sets `key` to the spelling that the file has. */
static bool read_count(struct config_fields *top, const char *const *spellings, int min, int max, int *count,
                       const char **key, ud_error *error) {
    const char *seen = NULL;
    for (const char *const *spelling = spellings; *spelling; spelling++) {
        int earlier = *count;
        if (!config_value(top, *spelling)) continue;
        if (!config_int(top, *spelling, min, max, count, error)) return false;
        if (seen && *count != earlier)
            return FAIL_KEY(top, *spelling, error, UD_ERR_INVALID, "%s, which means the same, is %d", seen,
                            earlier);
        seen = *spelling;
    }
    *key = seen ? seen : spellings[0];
    return true;
}

/* ---- Routing ---- */

static const char *const scoring_names[] = {
    [SCORING_SOFTMAX] = "softmax",
    [SCORING_SIGMOID] = "sigmoid",
    [SCORING_SQRT_SOFTPLUS] = "sqrtsoftplus",
};

enum method { METHOD_GREEDY, METHOD_GROUP_LIMITED, METHOD_BIASED };

static const char *const method_names[] = {
    [METHOD_GREEDY] = "greedy",
    [METHOD_GROUP_LIMITED] = "group_limited_greedy",
    [METHOD_BIASED] = "noaux_tc",
};

/* Greedy routing has no groups. It lets through those that limit nothing, and those that the file has for a
 * method that an override replaced. */
static bool check_unused_groups(const struct routing *routing, struct config_fields *top, ud_error *error) {
    static const char *const keys[] = {"n_group", "topk_group"};
    if (MAX(routing->groups, 1) == MAX(routing->kept_groups, 1)) return true;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (config_value(top, keys[i]) && !config_is_outdated(top, keys[i], "topk_method"))
            return FAIL_KEY(top, keys[i], error, UD_ERR_INVALID,
                            "greedy routing has no groups; set topk_method to \"group_limited_greedy\" or "
                            "\"noaux_tc\"");
    return true;
}

static bool check_groups(const struct routing *routing, enum method method, struct config_fields *top,
                         ud_error *error) {
    if (!routing->groups || !routing->kept_groups) {
        if (method == METHOD_BIASED && routing->groups + routing->kept_groups <= 1) return true;
        return FAIL_KEY(top, routing->groups ? "topk_group" : "n_group", error, UD_ERR_INVALID,
                        "routing by groups needs both n_group and topk_group");
    }
    if (routing->experts % routing->groups)
        return FAIL_KEY(top, "n_group", error, UD_ERR_INVALID, "%d groups do not divide the %d experts",
                        routing->groups, routing->experts);
    if (routing->kept_groups > routing->groups)
        return FAIL_KEY(top, "topk_group", error, UD_ERR_INVALID,
                        "%d groups cannot be kept out of n_group, %d", routing->kept_groups, routing->groups);
    int size = routing->experts / routing->groups;
    if (routing->top_k > routing->kept_groups * size)
        return FAIL_KEY(top, "topk_group", error, UD_ERR_INVALID,
                        "the kept groups hold %d experts, fewer than num_experts_per_tok, %d",
                        routing->kept_groups * size, routing->top_k);
    if (method == METHOD_BIASED && size < 2 && routing->kept_groups < routing->groups)
        return FAIL_KEY(top, "n_group", error, UD_ERR_INVALID,
                        "\"noaux_tc\" ranks a group by its best two experts, and these groups have one each");
    return true;
}

static bool read_groups(struct routing *routing, enum method method, struct config_fields *top,
                        ud_error *error) {
    if (!config_int(top, "n_group", 1, MAX_EXPERTS, &routing->groups, error) ||
        !config_int(top, "topk_group", 1, MAX_EXPERTS, &routing->kept_groups, error))
        return false;
    if (method == METHOD_GREEDY ? !check_unused_groups(routing, top, error)
                                : !check_groups(routing, method, top, error))
        return false;
    bool limits = method != METHOD_GREEDY && routing->kept_groups && routing->kept_groups < routing->groups;
    if (!limits) routing->groups = routing->kept_groups = 1;
    routing->group_top = limits && method == METHOD_BIASED ? 2 : 1;
    return true;
}

static bool read_top_k(struct routing *routing, struct config_fields *top, ud_error *error) {
    const char *key;
    if (!read_count(top, top_k_keys, 1, MAX_TOP_K, &routing->top_k, &key, error)) return false;
    if (routing->top_k < 1 || routing->top_k > routing->experts)
        return FAIL_KEY(top, key, error, UD_ERR_INVALID, "must be from 1 to the number of experts, %d",
                        routing->experts);
    return true;
}

static bool read_routing(struct experts_config *experts, struct config_fields *top, ud_error *error) {
    struct routing *routing = &experts->routing;
    int scoring = (int)routing->scoring, method = experts->selection_bias ? METHOD_BIASED : METHOD_GREEDY;
    double scale = routing->scale > 0 ? routing->scale : 1;
    if (!read_top_k(routing, top, error) ||
        !config_choice(top, "scoring_func", scoring_names, COUNT_OF(scoring_names), &scoring, error) ||
        !config_choice(top, "topk_method", method_names, COUNT_OF(method_names), &method, error) ||
        !config_bool(top, "norm_topk_prob", &routing->renormalize, error) ||
        !config_real(top, "routed_scaling_factor", 1e-6, 1e6, &scale, error))
        return false;
    routing->scoring = (enum expert_scoring)scoring;
    routing->scale = (float)scale;
    experts->selection_bias = method == METHOD_BIASED;
    experts->method_overridden = config_is_overridden(top, "topk_method");
    return read_groups(routing, (enum method)method, top, error);
}

/* ---- Sizes and layers ---- */

/* Numbers past the last layer are let through, for an override that makes a model shallower. */
static bool read_dense_layers(struct model_config *config, struct config_fields *top, ud_error *error) {
    const json_t *list = config_value(top, "mlp_only_layers");
    bool ok = !list || json_is_array(list);
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        const json_t *layer = json_array_get(list, i);
        ok = config_is_int(layer, 0, INT_MAX);
        if (config_is_int(layer, 0, config->layer_count - 1))
            config->layers[(int)json_number_value(layer)].sparse = false;
    }
    return ok || FAIL_KEY(top, "mlp_only_layers", error, UD_ERR_INVALID, "must be a list of layer numbers");
}

static bool read_qwen_layout(struct model_config *config, struct config_fields *top, ud_error *error) {
    struct experts_config *experts = &config->experts;
    int step = 1;
    if (!config_int(top, "decoder_sparse_step", 1, INT_MAX, &step, error) ||
        !config_int(top, "moe_intermediate_size", 1, MAX_WIDTH, &experts->expert_size, error))
        return false;
    if (experts->shared_gate &&
        !config_int(top, "shared_expert_intermediate_size", 0, MAX_WIDTH, &experts->shared_size, error))
        return false;
    experts->shared_gate = experts->shared_size > 0;
    for (int layer = 0; layer < config->layer_count; layer++)
        config->layers[layer].sparse &= (layer + 1) % step == 0;
    return read_dense_layers(config, top, error);
}

static bool read_deepseek_layout(struct model_config *config, const struct config_class *family,
                                 struct config_fields *top, ud_error *error) {
    struct experts_config *experts = &config->experts;
    int first = family->first_sparse_layer, step = 1;
    int shared = config_is_null(top, "n_shared_experts") ? 0 : family->shared_experts;
    const char *key;
    if (!config_int(top, "first_k_dense_replace", 0, INT_MAX, &first, error) ||
        !config_int(top, "moe_layer_freq", 1, INT_MAX, &step, error) ||
        !config_int(top, "moe_intermediate_size", 1, MAX_WIDTH, &experts->expert_size, error) ||
        !config_int(top, "n_shared_experts", 0, MAX_WIDTH / experts->expert_size, &shared, error) ||
        !read_count(top, spare_layer_keys, 0, MAX_LAYERS, &config->spare_layers, &key, error))
        return false;
    experts->shared_size = shared * experts->expert_size;
    for (int layer = 0; layer < config->layer_count; layer++)
        config->layers[layer].sparse &= layer >= first && layer % step == 0;
    return true;
}

bool config_read_experts(struct model_config *config, const struct config_class *family,
                         struct config_fields *top, ud_error *error) {
    if (family->experts == EXPERTS_NONE) return true;
    struct experts_config *experts = &config->experts;
    const char *key;
    if (!read_count(top, expert_count_keys, 1, MAX_EXPERTS, &experts->routing.experts, &key, error))
        return false;
    if (!experts->routing.experts)
        return FAIL_KEY(top, key, error, UD_ERR_INVALID, "this class has no default");

    for (int layer = 0; layer < config->layer_count; layer++) config->layers[layer].sparse = true;
    if (family->experts == EXPERTS_EVERYWHERE) experts->expert_size = config->intermediate_size;
    if (family->experts == EXPERTS_QWEN && !read_qwen_layout(config, top, error)) return false;
    if (family->experts == EXPERTS_DEEPSEEK && !read_deepseek_layout(config, family, top, error))
        return false;
    return read_routing(experts, top, error);
}
