/* Llama's block. Mistral, Qwen, Granite, gpt-oss and the mixtures of experts built on them differ from it
 * only in what their configs switch on. */
#include "layers/attention.h"
#include "layers/feed_forward.h"
#include "models/architecture.h"

struct llama_block {
    struct norm_weights norm;
    struct attention_layer attention;
    struct feed_forward_layer feed_forward;
};

static bool serves(const struct model_config *config) {
    return config->latent.kv_rank == 0;
}

static void wire_block(void *weights, struct loader *loader, const struct model_config *config, int index) {
    struct llama_block *block = weights;
    loader_add_norm(loader, "input_layernorm", config->hidden_size, &block->norm);
    attention_wire(&block->attention, loader, config, index, config->hidden_size);
    feed_forward_wire(&block->feed_forward, loader, config, index);
}

static void attend(const void *weights, struct pass *pass) {
    const struct llama_block *block = weights;
    pass_add_norm(pass, &block->norm, 1);
    attention_attend(&block->attention, pass, pass->normed);
}

static void finish(const void *weights, struct pass *pass) {
    const struct llama_block *block = weights;
    attention_project(&block->attention, pass);
    feed_forward(&block->feed_forward, pass);
}

const struct architecture llama_architecture = {serves, sizeof(struct llama_block), wire_block, attend,
                                                finish};
