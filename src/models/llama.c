/* Llama's block. Mistral, Qwen2 and Qwen3 differ from it only in what their configs switch on. */
#include "layers/attention.h"
#include "layers/mlp.h"
#include "models/architecture.h"

struct llama_block {
    struct device_vector *attention_norm, *mlp_norm;
    struct attention_layer attention;
    struct mlp_layer mlp;
};

static void wire_block(void *weights, struct loader *loader, const struct model_config *config, int index) {
    struct llama_block *block = weights;
    loader_add_vector(loader, "input_layernorm", config->hidden_size, &block->attention_norm);
    attention_wire(&block->attention, loader, config, index);
    loader_add_vector(loader, "post_attention_layernorm", config->hidden_size, &block->mlp_norm);
    mlp_wire(&block->mlp, loader, config);
}

static void attend(const void *weights, struct pass *pass) {
    const struct llama_block *block = weights;
    pass_add_norm(pass, block->attention.index > 0, block->attention_norm);
    attention_attend(&block->attention, pass);
}

static void finish(const void *weights, struct pass *pass) {
    const struct llama_block *block = weights;
    attention_project(&block->attention, pass);
    pass_add_norm(pass, true, block->mlp_norm);
    mlp_forward(&block->mlp, pass);
}

const struct architecture llama_architecture = {sizeof(struct llama_block), wire_block, attend, finish};
