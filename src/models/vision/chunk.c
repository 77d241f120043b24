/* Operations on the rows of one stage. */
#include "models/vision/internal.h"

void chunk_gather(const struct chunk *chunk, const struct device_buffer *tall, struct device_buffer *out) {
    for (int row = 0; row < chunk->rows; row++) chunk->encoder->chosen[row] = chunk->first + row;
    chunk->device->ops->gather_rows(chunk->device, tall, chunk->encoder->chosen, chunk->rows, out);
}

void chunk_linear(const struct chunk *chunk, const struct device_buffer *in,
                  const struct device_matrix *matrix, struct device_buffer *out) {
    chunk->device->ops->linear(chunk->device, chunk->rows, in, matrix, out);
}

void chunk_norm(const struct chunk *chunk, struct device_buffer *residual, const struct device_buffer *delta,
                const struct norm_weights *norm, float epsilon, struct device_buffer *out) {
    const struct layer_norm_op op = {residual, delta, norm->weight, norm->bias, epsilon, out};
    chunk->device->ops->vision->layer_norm(chunk->device, chunk->rows, &op);
}

void chunk_write_zeros(const struct chunk *chunk, struct device_buffer *buffer, int rows, int width) {
    memset(chunk->encoder->staging, 0, sizeof(float) * rows * width);
    chunk->device->ops->write_rows(chunk->device, buffer, rows, chunk->encoder->staging);
}

void chunk_read(const struct chunk *chunk, const struct device_buffer *buffer, float *values) {
    ud_error error;
    if (!chunk->device->ops->read_rows(chunk->device, buffer, chunk->rows, values, &error) &&
        chunk->encoder->failure.status == UD_OK)
        chunk->encoder->failure = error;
}

void chunk_join(const struct chunk *chunk, const struct device_buffer *in, struct device_buffer *gathered,
                int width, struct column_range joined) {
    struct device *device = chunk->device;
    device->ops->gather_rows(device, in, chunk->encoder->chosen, chunk->rows, gathered);
    device->ops->copy_columns(device, chunk->rows, width, (struct column_range){gathered, 0}, joined);
}

/* A still image stands for every frame. */
void chunk_copy_patch(const struct chunk *chunk, int patch_y, int patch_x, float *out) {
    const struct vision_config *config = &chunk->encoder->config->vision;
    const struct view *view = chunk->view;
    const struct pixel_scaling *scaling = view->video ? &config->video_scaling : &config->image_scaling;
    const size_t size = config->patch_size, line = (size_t)view->width * IMAGE_CHANNELS;
    for (int channel = 0; channel < IMAGE_CHANNELS; channel++) {
        const float scale = scaling->scale / scaling->deviation[channel];
        const float shift = scaling->mean[channel] / scaling->deviation[channel];
        for (int frame = 0; frame < config->frames; frame++) {
            const size_t top = (size_t)MIN(frame, view->frames - 1) * view->height + patch_y * size;
            const uint8_t *in = chunk->pixels + top * line + patch_x * size * IMAGE_CHANNELS + channel;
            for (size_t y = 0; y < size; y++)
                for (size_t x = 0; x < size; x++)
                    *out++ = (float)in[y * line + x * IMAGE_CHANNELS] * scale - shift;
        }
    }
}
