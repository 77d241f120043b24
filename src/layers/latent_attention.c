#include "layers/latent_attention.h"

/* DeepSeek's two inner norms keep their class's default, whatever rms_norm_eps says. */
static const float INNER_EPSILON = 1e-6f;

static void wire_queries(struct latent_layer *layer, struct loader *loader,
                         const struct model_config *config) {
    const int rank = config->latent.query_rank, width = config->head_count * config->head_size;
    const struct share heads = share_heads(&loader->ranks, config_head_shape(config)).heads;
    const struct matrix_role by_heads = {.rows = {share_times(heads, config->head_size)}};
    const struct linear_spec direct = {
        .parts = {{"self_attn.q_proj", width}}, .columns = config->hidden_size, .role = by_heads};
    const struct linear_spec down = {
        .parts = {{"self_attn.q_a_proj", rank}}, .columns = config->hidden_size, .biased = config->qkv_bias};
    const struct linear_spec up = {
        .parts = {{"self_attn.q_b_proj", width}}, .columns = rank, .role = by_heads};
    if (rank) {
        loader_add_linear(loader, &down, &layer->query_down);
        loader_add_norm(loader, "self_attn.q_a_layernorm", rank, &layer->query_norm);
    }
    loader_add_linear(loader, rank ? &up : &direct, &layer->query);
}

/* kv_b_proj holds, for each head, the rows that would make its key and then those that would make its value.
 * GGUF stores the two apart, with the first transposed already, so that both can stay quantized. */
static void wire_heads(struct latent_layer *layer, struct loader *loader, const struct model_config *config) {
    const int heads = config->head_count, key_rows = config->head_size - config->rope.rotary_size;
    const int rank = config->latent.kv_rank, value_rows = config->latent.value_size;
    const int head_rows = key_rows + value_rows;
    const struct share own = share_heads(&loader->ranks, config_head_shape(config)).heads;
    const struct tensor *both = NULL, *key_stack = NULL, *value_stack = NULL;
    if (loader_has(loader, "self_attn.k_b_proj.weight") &&
        !loader_has(loader, "self_attn.kv_b_proj.weight")) {
        key_stack = loader_find(loader, heads, rank, key_rows, "self_attn.k_b_proj.weight");
        value_stack = loader_find(loader, heads, value_rows, rank, "self_attn.v_b_proj.weight");
    } else {
        both = loader_find(loader, 0, heads * head_rows, rank, "self_attn.kv_b_proj.weight");
    }
    for (int i = 0; i < 2 * heads; i++) {
        const bool keys = i < heads;
        const size_t head = (size_t)(i % heads), first = head * head_rows;
        const struct tensor_slice key =
            both ? slice_rows(both, first, key_rows, true) : slice_rows(key_stack, head * rank, rank, false);
        const struct tensor_slice value = both
                                              ? slice_rows(both, first + key_rows, value_rows, false)
                                              : slice_rows(value_stack, head * value_rows, value_rows, false);
        const struct sliced_spec spec = {
            .weights = {keys ? key : value},
            .role = {.group = i % heads, .group_count = heads, .use = MATRIX_HEADS, .groups = own},
        };
        loader_add_sliced(loader, &spec, keys ? &layer->absorb_keys : &layer->expand_values);
    }
}

void latent_wire(struct latent_layer *layer, struct loader *loader, const struct model_config *config,
                 int index) {
    const struct linear_spec compress = {
        .parts = {{"self_attn.kv_a_proj_with_mqa", config_head_shape(config).key_size}},
        .columns = config->hidden_size,
        .biased = config->qkv_bias,
    };
    const struct linear_spec output = {
        .parts = {{"self_attn.o_proj", config->hidden_size}},
        .columns = config->head_count * config->latent.value_size,
        .biased = config->output_bias,
        .role.team = TEAM_ATTENTION,
    };
    layer->index = index;
    wire_queries(layer, loader, config);
    loader_add_linear(loader, &compress, &layer->compress);
    loader_add_vector(loader, "self_attn.kv_a_layernorm.weight", config->latent.kv_rank, &layer->latent_norm);
    wire_heads(layer, loader, config);
    loader_add_linear(loader, &output, &layer->output);
}

void latent_attend(const struct latent_layer *layer, struct pass *pass) {
    const struct split_latent_op split = {
        .shape = pass->heads,
        .heads = pass->query_heads,
        .compressed = pass->qkv,
        .norm = layer->latent_norm,
        .epsilon = INNER_EPSILON,
        .angles = pass->angles,
        .interleaved = pass->config->rope.interleaved,
        .queries = pass->queries,
        .kv = pass_kv(pass, layer->index),
    };
    const struct add_norm_op query_norm = {.residual = pass->query_low,
                                           .weight = layer->query_norm.weight,
                                           .bias = layer->query_norm.bias,
                                           .epsilon = INNER_EPSILON,
                                           .gain = 1,
                                           .out = pass->query_normed};
    struct device *device = pass->device;
    if (layer->query_down) {
        device->ops->linear(device, pass->rows, pass->normed, layer->query_down, pass->query_low);
        device->ops->add_norm(device, pass->rows, &query_norm);
    }
    device->ops->linear(device, pass->rows, layer->query_down ? pass->query_normed : pass->normed,
                        layer->query, pass->query_heads);
    device->ops->linear(device, pass->rows, pass->query_heads, layer->absorb_keys, pass->queries);
    device->ops->linear(device, pass->rows, pass->normed, layer->compress, pass->qkv);
    device->ops->split_latent(device, pass->batch, &split);
    pass_attend(pass, layer->index, NULL);
}

void latent_project(const struct latent_layer *layer, struct pass *pass) {
    pass->device->ops->linear(pass->device, pass->rows, pass->attended, layer->expand_values,
                              pass->head_values);
    pass_project(pass, pass_join_heads(pass, pass->head_values), layer->output, pass->delta);
}
