#include "layers/pass.h"

#include <math.h>
#include <stdlib.h>

enum { BUFFER_COUNT = 8 };

struct head_shape config_head_shape(const struct model_config *config) {
    return (struct head_shape){config->head_count, config->kv_head_count, config->head_size,
                               config->head_size};
}

/* In the order of pass_reserve's buffers. */
static void buffer_widths(const struct model_config *config, int widths[BUFFER_COUNT]) {
    int hidden = config->hidden_size, queries = config->head_count * config->head_size;
    int qkv = queries + 2 * config->kv_head_count * config->head_size,
        angles = MAX(config->rope.rotary_size, 1);
    const int all[BUFFER_COUNT] = {hidden, hidden,  hidden,  angles,
                                   qkv,    queries, queries, config->intermediate_size};
    memcpy(widths, all, sizeof all);
}

size_t pass_row_bytes(const struct model_config *config) {
    int widths[BUFFER_COUNT];
    size_t bytes = 0;
    buffer_widths(config, widths);
    for (int i = 0; i < BUFFER_COUNT; i++) bytes += widths[i] * sizeof(float);
    return bytes;
}

bool pass_reserve(struct pass *pass, int max_rows, ud_error *error) {
    struct device_buffer **buffers[BUFFER_COUNT] = {&pass->residual, &pass->normed, &pass->delta,
                                                    &pass->angles,   &pass->qkv,    &pass->queries,
                                                    &pass->attended, &pass->gated};
    int widths[BUFFER_COUNT];
    buffer_widths(pass->config, widths);
    for (int i = 0; i < BUFFER_COUNT; i++)
        if (!(*buffers[i] = pass->device->ops->new_buffer(pass->device, max_rows, widths[i], error)))
            return false;
    pass->host_angles =
        allocate_zeroed((size_t)max_rows * pass->config->rope.rotary_size, sizeof(float), "RoPE", error);
    return pass->host_angles &&
           pass->device->ops->reserve(pass->device, max_rows, config_head_shape(pass->config), error);
}

void pass_free(struct pass *pass) {
    free(pass->host_angles);
}

/* Once a step, for all layers. A table of every position would be up to 64 MB, and most of it never read. */
static void compute_angles(const struct rope_config *rope, const int32_t *positions, int rows,
                           float *angles) {
    const int pairs = rope->rotary_size / 2;
    for (int row = 0; row < rows; row++, angles += rope->rotary_size) {
        for (int i = 0; i < pairs; i++) {
            float angle = (float)positions[row] * rope->frequencies[i];
            angles[i] = cosf(angle) * rope->scale;
            angles[pairs + i] = sinf(angle) * rope->scale;
        }
    }
}

void pass_begin(struct pass *pass, const struct batch *batch, const int32_t *positions,
                const struct device_matrix *embedding) {
    pass->batch = batch;
    pass->rows = batch->row_count;
    pass->device->ops->embed(pass->device, batch, embedding, pass->residual);
    if (pass->config->rope.rotary_size == 0) return;
    compute_angles(&pass->config->rope, positions, pass->rows, pass->host_angles);
    pass->device->ops->write_rows(pass->device, pass->angles, pass->rows, pass->host_angles);
}

void pass_add_norm(struct pass *pass, bool add, const struct device_vector *weight) {
    pass->device->ops->add_norm(pass->device, pass->rows, pass->residual, add ? pass->delta : NULL, weight,
                                pass->config->norm_epsilon, pass->normed);
}

/* Gathers into a spare buffer of the same width, which then takes the first one's place. */
static void keep(struct pass *pass, const int32_t *rows, struct device_buffer **buffer,
                 struct device_buffer **spare) {
    struct device_buffer *gathered = *spare;
    pass->device->ops->gather_rows(pass->device, *buffer, rows, pass->rows, gathered);
    *spare = *buffer;
    *buffer = gathered;
}

void pass_keep_rows(struct pass *pass, const int32_t *rows, int count) {
    if (count == pass->rows) return;
    pass->rows = count;
    keep(pass, rows, &pass->residual, &pass->delta);
    keep(pass, rows, &pass->attended, &pass->queries);
}
