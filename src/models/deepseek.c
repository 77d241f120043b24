/* The block of DeepSeek V2 and V3, with latent attention. */
#include "layers/feed_forward.h"
#include "layers/latent_attention.h"
#include "models/architecture.h"

struct deepseek_block {
    struct norm_weights norm;
    struct latent_layer attention;
    struct feed_forward_layer feed_forward;
};

static bool serves(const struct model_config *config) {
    return config->latent.kv_rank > 0;
}

static void wire_block(void *weights, struct loader *loader, const struct model_config *config, int index) {
    struct deepseek_block *block = weights;
    loader_add_norm(loader, "input_layernorm", config->hidden_size, &block->norm);
    latent_wire(&block->attention, loader, config, index);
    feed_forward_wire(&block->feed_forward, loader, config, index);
}

static void attend(const void *weights, struct pass *pass) {
    const struct deepseek_block *block = weights;
    pass_add_norm(pass, &block->norm, 1);
    latent_attend(&block->attention, pass);
}

static void finish(const void *weights, struct pass *pass) {
    const struct deepseek_block *block = weights;
    latent_project(&block->attention, pass);
    feed_forward(&block->feed_forward, pass);
}

const struct architecture deepseek_architecture = {serves, sizeof(struct deepseek_block), wire_block, attend,
                                                   finish};
