/* A family of writers, and how its config gives each layer a recipe. The tensors say whether a layer is
 * quantized, and the config says how. */
#pragma once

#include "checkpoint/config_fields.h"
#include "checkpoint/quant/coded_tensor.h"
#include "checkpoint/quant/name_rules.h"

/* What a method has made of its config. */
struct method_config {
    json_t *object;
    struct recipe recipe;    /* of the layers that no rule picks */
    struct name_rules rules; /* whose values index `groups` */
    struct name_rules ignored;
    struct recipe_group {
        struct recipe recipe;
        bool input_zero_point;
        char *refusal; /* NULL, or why no layer can have this recipe */
    } * groups;
    size_t group_count;
    int stack_group; /* that targets a class of fused experts, or NO_RULE */
};

struct quant_method {
    const char *name;
    const char *const *inert_keys, *const *inert_endings; /* of tensors' names; each list ends with NULL */
    bool adds_biases;

    /* A key that it leaves unread is refused, unless it is inert or switched off. */
    bool (*read_config)(struct method_config *config, struct config_fields *fields,
                        const struct catalog *catalog, ud_error *error);

    /* Optional. `recipe` comes as the config's. */
    bool (*choose)(const struct method_config *config, const struct stored_layer *layer,
                   struct recipe *recipe, ud_error *error);
};

extern const struct quant_method modelslim_method, compressed_tensors_method, fp8_method, mxfp4_method,
    awq_method, gptq_method;

/* Marks the inert keys as read, and refuses any other unread one that is not switched off. */
bool method_screen_keys(struct config_fields *fields, const char *const *inert_keys, ud_error *error);

/* A group size of -1 is a whole row. */
bool method_read_group_size(struct config_fields *fields, const char *key, struct recipe *recipe,
                            ud_error *error);

/* From a list of rows and columns. */
bool method_read_block(struct config_fields *fields, const char *key, struct recipe *recipe, ud_error *error);

bool method_allocate_groups(struct method_config *config, size_t count, ud_error *error);

/* The float bias that a static ModelSlim layer has folded into its quant_bias, as one block of the heap. */
struct tensor *modelslim_unfold_bias(const struct stored_layer *layer, size_t rows, ud_error *error);
