#include "layers/feed_forward.h"

void feed_forward_wire(struct feed_forward_layer *layer, struct loader *loader,
                       const struct model_config *config, int index) {
    const struct mlp_spec dense = {"mlp", &usual_mlp_names, config->hidden_size, config->intermediate_size,
                                   config->mlp_bias};
    loader_add_norm(loader, "post_attention_layernorm", config->hidden_size, &layer->norm);
    layer->sparse = config->layers[index].sparse;
    if (layer->sparse)
        moe_wire(&layer->moe, loader, config, index);
    else
        mlp_wire(&layer->mlp, loader, &dense, config->layers[index].activation, TEAM_STAGE);
}

void feed_forward(const struct feed_forward_layer *layer, struct pass *pass) {
    pass_add_norm(pass, &layer->norm, 1);
    const struct site site = pass_enter(pass, layer->sparse && pass->ranks.dispatch != DISPATCH_TENSOR);
    if (layer->sparse)
        moe_forward(&layer->moe, pass, &site);
    else
        mlp_forward(&layer->mlp, pass, &site, &pass->gated, site.out);
    pass_leave(pass, &site);
}
