/* Finds a layer's experts under whichever names the checkpoint uses. Exporters disagree, even for one
 * architecture, so the names are probed. Where none is there, as in a dummy, the first of each list stands.
 */
#include <stdio.h>

#include "layers/moe/moe.h"

enum { MAX_MODULE_NAME = 96 };

static const struct router_name {
    const char *module, *router;
} router_names[] = {
    {"mlp", "gate"},
    {"mlp", "router"},
    {"block_sparse_moe", "gate"},
    {"block_sparse_moe", "router"},
    {"block_sparse_moe", "router.layer"},
};

/* Under experts.N. */
static const struct mlp_names *const separate_names[] = {&usual_mlp_names,
                                                         &(const struct mlp_names){"w1", "w3", "w2"}};

static const struct fused_name {
    const char *gate_up, *down;
} fused_names[] = {
    {"experts.gate_up_proj", "experts.down_proj"},
    {"input_linear.weight", "output_linear.weight"},
};

static const char *const shared_names[] = {"shared_experts", "shared_expert"};

static void wire_fused(struct expert_weights *weights, struct loader *loader,
                       const struct expert_shape *shape, const struct experts_config *config,
                       const char *module, const struct fused_name *names) {
    const int count = shape->experts, hidden = shape->hidden_size, size = shape->expert_size;
    /* gpt-oss's float stacks are transposed, but its MXFP4 blocks run along the inputs like any others. */
    const bool transposed =
        config->fused_transposed && !loader_has(loader, "%s.%s_blocks", module, names->gate_up);
    struct fused_experts fused = {.transposed = transposed, .interleaved = config->interleaved};
    fused.gate_up = loader_find(loader, count, transposed ? hidden : 2 * size, transposed ? 2 * size : hidden,
                                "%s.%s", module, names->gate_up);
    fused.down = loader_find(loader, count, transposed ? size : hidden, transposed ? hidden : size, "%s.%s",
                             module, names->down);
    if (config->expert_bias) {
        fused.gate_up_bias = loader_find(loader, 0, count, 2 * size, "%s.%s_bias", module, names->gate_up);
        fused.down_bias = loader_find(loader, 0, count, hidden, "%s.%s_bias", module, names->down);
    }
    experts_wire_fused(weights, loader, shape, &fused);
}

static void wire_separate(struct expert_weights *weights, struct loader *loader,
                          const struct expert_shape *shape, bool biased, const char *module,
                          const struct mlp_names *names) {
    /* A matrix's groups must come together, so all the experts' first products go before their second. */
    for (int i = 0; i < 2 * shape->experts; i++) {
        const bool gated = i < shape->experts;
        char expert[MAX_MODULE_NAME];
        snprintf(expert, sizeof expert, "%s.experts.%d", module, i % shape->experts);
        const struct mlp_spec spec = {expert, names, shape->hidden_size, shape->expert_size, biased};
        mlp_wire_product(loader, &spec, expert_role(shape, i % shape->experts, gated),
                         gated ? &weights->gate_up : &weights->down);
        if (gated) weights->takes_int8 = loader->took_int8;
    }
}

static void wire_experts(struct expert_weights *weights, struct loader *loader,
                         const struct expert_shape *shape, const struct experts_config *config,
                         const char *module) {
    const struct fused_name *fused = config->fused_transposed ? fused_names : NULL;
    const struct mlp_names *separate = NULL;
    for (size_t i = 0; i < COUNT_OF(fused_names); i++)
        if (loader_has(loader, "%s.%s", module, fused_names[i].gate_up)) fused = &fused_names[i];
    for (size_t i = 0; i < COUNT_OF(separate_names); i++)
        if (loader_has(loader, "%s.experts.0.%s.weight", module, separate_names[i]->down))
            separate = separate_names[i];
    if (fused && !separate)
        wire_fused(weights, loader, shape, config, module, fused);
    else
        wire_separate(weights, loader, shape, config->expert_bias, module,
                      separate ? separate : separate_names[0]);
}

static void wire_shared(struct moe_layer *layer, struct loader *loader, const struct model_config *config,
                        int index, const char *module) {
    const char *shared = shared_names[0];
    for (size_t i = 0; i < COUNT_OF(shared_names); i++)
        if (loader_has(loader, "%s.%s.%s.weight", module, shared_names[i], usual_mlp_names.down))
            shared = shared_names[i];
    char name[MAX_MODULE_NAME];
    snprintf(name, sizeof name, "%s.%s", module, shared);
    const struct mlp_spec spec = {name, &usual_mlp_names, config->hidden_size, config->experts.shared_size,
                                  config->mlp_bias};
    mlp_wire(&layer->shared, loader, &spec, config->layers[index].shared_activation, TEAM_SHARED);

    snprintf(name, sizeof name, "%s.shared_expert_gate", module);
    if (config->experts.shared_gate)
        loader_add_linear(loader, &(struct linear_spec){.parts = {{name, 1}}, .columns = config->hidden_size},
                          &layer->shared_gate);
}

void moe_wire(struct moe_layer *layer, struct loader *loader, const struct model_config *config, int index) {
    const struct experts_config *experts = &config->experts;
    const struct router_name *names = router_names;
    for (size_t i = 0; i < COUNT_OF(router_names); i++)
        if (loader_has(loader, "%s.%s.weight", router_names[i].module, router_names[i].router))
            names = &router_names[i];

    /* A rounded logit can pick another expert, and the router is too small for float32 to cost anything. */
    char name[MAX_MODULE_NAME];
    snprintf(name, sizeof name, "%s.%s", names->module, names->router);
    const struct linear_spec router = {
        {{name, experts->routing.experts}}, config->hidden_size, experts->router_bias, {.precise = true}};
    loader_add_linear(loader, &router, &layer->router);
    snprintf(name, sizeof name, "%s.%s.e_score_correction_bias", names->module, names->router);
    if (experts->method_overridden ? loader_has(loader, "%s", name) : experts->selection_bias)
        loader_add_vector(loader, name, experts->routing.experts,
                          experts->selection_bias ? &layer->selection_bias : &layer->unused_bias);

    struct expert_shape shape = config_expert_shape(config);
    shape.activation = config->layers[index].activation;
    wire_experts(&layer->experts, loader, &shape, experts, names->module);
    if (experts->shared_size) wire_shared(layer, loader, config, index, names->module);
}
