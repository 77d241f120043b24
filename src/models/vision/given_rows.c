#include "models/vision/given_rows.h"

#include <stdlib.h>

bool given_rows_reserve(struct given_rows *given, const struct model_config *config, int max_rows,
                        ud_error *error) {
    given_rows_free(given);
    return config->vision.kind == VISION_NONE ||
           (given->staging = allocate_zeroed(max_rows, config->hidden_size * sizeof(float), "images", error));
}

void given_rows_free(struct given_rows *given) {
    free(given->staging);
    *given = (struct given_rows){0};
}

static void send(const struct given_rows *given, const struct pass *pass, int feature,
                 struct device_buffer *out) {
    const size_t width = pass->config->hidden_size;
    for (int row = 0; row < pass->rows; row++)
        if (given->features[row])
            memcpy(given->staging + row * width, given->features[row] + feature * width,
                   width * sizeof(float));
    pass->device->ops->write_rows(pass->device, out, pass->rows, given->staging);
}

void given_rows_embed(struct given_rows *given, struct pass *pass) {
    ud_error error;
    if (!given->features) return;
    if (!pass->device->ops->read_rows(pass->device, pass->residual, pass->rows, given->staging, &error))
        given->failure = error;
    send(given, pass, 0, pass->residual);
}

/* A row of text adds zeros, so its bits are those of a step without images. */
void given_rows_add(struct given_rows *given, struct pass *pass, int layer, const struct norm_weights *norm) {
    if (!given->features || layer >= pass->config->vision.deepstack_count) return;
    pass_add_norm(pass, norm, 1);
    memset(given->staging, 0, (size_t)pass->rows * pass->config->hidden_size * sizeof(float));
    send(given, pass, 1 + layer, pass->delta);
}

bool given_rows_check(struct given_rows *given, ud_error *error) {
    if (given->failure.status == UD_OK) return true;
    *error = given->failure;
    given->failure.status = UD_OK;
    return false;
}
