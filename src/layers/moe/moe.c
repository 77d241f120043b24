#include "layers/moe/moe.h"

void moe_forward(const struct moe_layer *layer, struct pass *pass, const struct site *site) {
    struct device *device = pass->device;
    struct dispatcher *dispatcher = &pass->dispatcher;
    device->ops->linear(device, site->rows, site->in, layer->router, pass->router_logits);
    device->ops->route(device, site->rows, pass->router_logits, &pass->config->experts.routing,
                       layer->selection_bias, dispatcher->routes);

    dispatcher->tokens = site->spread;
    dispatcher->int8 = layer->experts.takes_int8;
    dispatcher->ops->dispatch(dispatcher, site->rows, site->in);
    experts_run(&layer->experts, device, &dispatcher->batch);
    if (dispatcher->ops->send_back) dispatcher->ops->send_back(dispatcher);

    if (pass->shared) mlp_forward(&layer->shared, pass, site, &pass->shared_gated, pass->shared);
    if (pass->shared_gate)
        device->ops->linear(device, site->rows, site->in, layer->shared_gate, pass->shared_gate);
    dispatcher->ops->combine(dispatcher, site->rows, (struct shared_output){pass->shared, pass->shared_gate},
                             site->out);
}
