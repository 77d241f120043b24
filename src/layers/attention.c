#include "layers/attention.h"

void attention_wire(struct attention_layer *layer, struct loader *loader, const struct model_config *config,
                    int index, int input_width) {
    const int queries = config->head_count * config->head_size,
              keys = config->kv_head_count * config->head_size;
    const struct head_share own = share_heads(&loader->ranks, config_head_shape(config));
    const struct share own_keys = share_times(own.kv_heads, config->head_size);
    const struct linear_spec qkv = {
        .parts = {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
        .columns = input_width,
        .biased = config->qkv_bias,
        .role.rows = {share_times(own.heads, config->head_size), own_keys, own_keys},
    };
    const struct linear_spec output = {
        .parts = {{"self_attn.o_proj", config->hidden_size}},
        .columns = queries,
        .biased = config->output_bias,
        .role.team = TEAM_ATTENTION,
    };
    layer->index = index;
    loader_add_linear(loader, &qkv, &layer->qkv);
    if (config->qk_norm) {
        loader_add_vector(loader, "self_attn.q_norm.weight", config->head_size, &layer->query_norm);
        loader_add_vector(loader, "self_attn.k_norm.weight", config->head_size, &layer->key_norm);
    }
    if (config->sinks)
        loader_add_vector_share(loader, "self_attn.sinks", config->head_count, own.heads, &layer->sinks);
    loader_add_linear(loader, &output, &layer->output);
}

void attention_attend(const struct attention_layer *layer, struct pass *pass,
                      const struct device_buffer *in) {
    const struct model_config *config = pass->config;
    const struct split_qkv_op split = {
        .shape = pass->heads,
        .qkv = pass->qkv,
        .query_norm = layer->query_norm,
        .key_norm = layer->key_norm,
        .epsilon = config->norm_epsilon,
        .angles = pass->angles,
        .rotary_size = config->rope.rotary_size,
        .interleaved = config->rope.interleaved,
        .queries = pass->queries,
        .kv = pass_kv(pass, layer->index),
    };
    struct device *device = pass->device;
    device->ops->linear(device, pass->rows, in, layer->qkv, pass->qkv);
    device->ops->split_qkv(device, pass->batch, &split);
    pass_attend(pass, layer->index, layer->sinks);
}

void attention_project(const struct attention_layer *layer, struct pass *pass) {
    pass_project(pass, pass_join_heads(pass, pass->attended), layer->output, pass->delta);
}
