#include "layers/moe/moe.h"

void moe_forward(const struct moe_layer *layer, struct pass *pass) {
    struct device *device = pass->device;
    struct dispatcher *dispatcher = &pass->dispatcher;
    device->ops->linear(device, pass->rows, pass->normed, layer->router, pass->router_logits);
    device->ops->route(device, pass->rows, pass->router_logits, &pass->config->experts.routing,
                       layer->selection_bias, dispatcher->routes);

    dispatcher->ops->dispatch(dispatcher, pass->rows, pass->normed);
    experts_run(&layer->experts, device, &dispatcher->batch);
    if (dispatcher->ops->send_back) dispatcher->ops->send_back(dispatcher);

    if (pass->shared) mlp_forward(&layer->shared, pass, pass->shared_gated, pass->shared);
    if (pass->shared_gate)
        device->ops->linear(device, pass->rows, pass->normed, layer->shared_gate, pass->shared_gate);
    dispatcher->ops->combine(dispatcher, pass->rows, (struct shared_output){pass->shared, pass->shared_gate},
                             pass->delta);
}
