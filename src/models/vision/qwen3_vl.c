/* Qwen3-VL's encoder: one tower with RoPE over rows and columns, and mergers that make a token of each square
 * of patches. A token's patches are consecutive rows. */
#include <math.h>

#include "models/vision/resample.h"
#include "models/vision/tower.h"

#define PREFIX "model.visual."
#define EPSILON 1e-6f

struct merger {
    struct norm_weights norm;
    struct device_matrix *first, *second;
};

struct qwen_encoder {
    struct encoder base;
    struct device_matrix *patch_embedding;
    const float *positions;
    float frequencies[MAX_PATCH_HEAD_SIZE / 4];
    struct tower tower;
    struct merger mergers[1 + MAX_DEEPSTACK]; /* by feature */
    struct device_buffer *patches, *angles, *joined, *merged, *out;
};

static int token_patches(const struct vision_config *config) {
    return config->merge_size * config->merge_size;
}

static int patch_values(const struct vision_config *config) {
    return IMAGE_CHANNELS * config->frames * config->patch_size * config->patch_size;
}

/* The last merger normalizes each patch, and those of the deepstack a whole token. */
static void wire_merger(struct qwen_encoder *self, int feature) {
    const struct model_config *config = self->base.config;
    const int width = config->vision.tower.width, joined = width * token_patches(&config->vision);
    struct merger *merger = &self->mergers[feature];
    if (feature)
        loader_set_prefix(&self->base.loader, PREFIX "deepstack_merger_list.%d.", feature - 1);
    else
        loader_set_prefix(&self->base.loader, PREFIX "merger.");
    wire_layer_norm(&self->base, "norm", feature ? joined : width, &merger->norm);
    wire_linear(&self->base, "linear_fc1", joined, joined, &merger->first);
    wire_linear(&self->base, "linear_fc2", config->hidden_size, joined, &merger->second);
}

static void wire(struct encoder *encoder, int max_tokens) {
    struct qwen_encoder *self = (struct qwen_encoder *)encoder;
    const struct vision_config *config = &encoder->config->vision;
    const struct tower_config *tower = &config->tower;
    const int size = config->patch_size, head_size = tower_head_size(tower), square = token_patches(config);
    const struct tower_style style = {PREFIX "blocks.", "norm1", "attn.qkv",
                                      "attn.proj",      "norm2", "mlp.linear_fc1",
                                      "mlp.linear_fc2", EPSILON, config->exact_gelu ? GELU_ERF : GELU_TANH};
    loader_set_prefix(&encoder->loader, PREFIX);
    wire_convolution(encoder, "patch_embed.proj",
                     (struct sizes){{tower->width, IMAGE_CHANNELS, config->frames, size, size}}, true, false,
                     &self->patch_embedding);
    self->positions =
        wire_table(encoder, "pos_embed.weight",
                   (struct sizes){{(uint64_t)tower->table_side * tower->table_side, tower->width}});
    tower_wire(&self->tower, encoder, tower, style, MIN(max_tokens, max_grid_tokens(config)) * square);
    tower_wire_case(&self->tower, encoder, VISION_ROTATE);
    tower_wire_case(&self->tower, encoder, VISION_ATTEND);
    for (int feature = 0; feature <= config->deepstack_count; feature++) wire_merger(self, feature);
    wire_buffer(encoder, CHUNK_ROWS, patch_values(config), false, &self->patches);
    wire_buffer(encoder, CHUNK_ROWS, head_size, true, &self->angles);
    wire_buffer(encoder, CHUNK_ROWS / square, tower->width * square, false, &self->joined);
    wire_buffer(encoder, CHUNK_ROWS / square, tower->width * square, false, &self->merged);
    wire_buffer(encoder, CHUNK_ROWS / square, encoder->config->hidden_size, false, &self->out);
    for (int i = 0; i < head_size / 4; i++)
        self->frequencies[i] = 1 / powf(PATCH_ROPE_THETA, (float)(4 * i) / (float)head_size);
}

struct place {
    int y, x;
};

static struct place place_of(const struct chunk *chunk, int row) {
    const struct vision_config *config = &chunk->encoder->config->vision;
    const int merge = config->merge_size, columns = chunk->view->width / token_pixels(config);
    const int token = (chunk->first + row) / token_patches(config),
              patch = (chunk->first + row) % token_patches(config);
    return (struct place){token / columns * merge + patch / merge, token % columns * merge + patch % merge};
}

static void embed(const struct chunk *chunk) {
    const struct qwen_encoder *self = (const struct qwen_encoder *)chunk->encoder;
    const struct vision_config *config = &self->base.config->vision;
    const int side = config->tower.table_side, width = config->tower.width;
    float *staging = self->base.staging;
    for (int row = 0; row < chunk->rows; row++) {
        const struct place place = place_of(chunk, row);
        chunk_copy_patch(chunk, place.y, place.x, staging + (size_t)row * patch_values(config));
    }
    chunk->device->ops->write_rows(chunk->device, self->patches, chunk->rows, staging);
    chunk_linear(chunk, self->patches, self->patch_embedding, self->tower.residual);
    for (int row = 0; row < chunk->rows; row++) {
        const struct place place = place_of(chunk, row);
        struct taps_of_place y, x;
        taps_linear(place.y, side, chunk->view->height / config->patch_size, true, &y);
        taps_linear(place.x, side, chunk->view->width / config->patch_size, true, &x);
        resample_row(self->positions, side, width, &y, &x, staging + (size_t)row * width);
    }
    chunk->device->ops->write_rows(chunk->device, self->tower.normed, chunk->rows, staging);
    tower_store(&self->tower, chunk);
}

/* The first half of a head's pairs turn with the patch's row, and the second with its column. */
static void project(const struct chunk *chunk) {
    const struct qwen_encoder *self = (const struct qwen_encoder *)chunk->encoder;
    const int size = tower_head_size(self->tower.config), pairs = size / 2, each = pairs / 2;
    float *angles = self->base.staging;
    for (int row = 0; row < chunk->rows; row++, angles += size) {
        const struct place place = place_of(chunk, row);
        for (int i = 0; i < pairs; i++) {
            const float angle =
                (float)(i < each ? place.y : place.x) * self->frequencies[i < each ? i : i - each];
            angles[i] = cosf(angle);
            angles[pairs + i] = sinf(angle);
        }
    }
    chunk->device->ops->write_rows(chunk->device, self->angles, chunk->rows, self->base.staging);
    tower_project(&self->tower, chunk, self->angles);
}

static void mix(const struct chunk *chunk) {
    tower_mix(&((const struct qwen_encoder *)chunk->encoder)->tower, chunk);
}

static void merge(const struct chunk *patches) {
    struct qwen_encoder *self = (struct qwen_encoder *)patches->encoder;
    const struct model_config *config = self->base.config;
    const struct merger *merger = &self->mergers[patches->index];
    const struct tower *tower = &self->tower;
    const int square = token_patches(&config->vision), width = tower->config->width;
    const bool deep = patches->index > 0;
    struct chunk tokens = *patches;
    tokens.first /= square;
    tokens.rows /= square;

    chunk_gather(patches, tower->stream, tower->residual);
    if (!deep) chunk_norm(patches, tower->residual, NULL, &merger->norm, EPSILON, tower->normed);
    for (int patch = 0; patch < square; patch++) {
        for (int row = 0; row < tokens.rows; row++) self->base.chosen[row] = row * square + patch;
        chunk_join(&tokens, deep ? tower->residual : tower->normed, tower->attended, width,
                   (struct column_range){deep ? self->merged : self->joined, patch * width});
    }
    if (deep) chunk_norm(&tokens, self->merged, NULL, &merger->norm, EPSILON, self->joined);
    chunk_linear(&tokens, self->joined, merger->first, self->merged);
    tokens.device->ops->vision->gelu(tokens.device, tokens.rows, GELU_ERF, self->merged);
    chunk_linear(&tokens, self->merged, merger->second, self->out);

    const size_t hidden = config->hidden_size, features = 1 + config->vision.deepstack_count;
    chunk_read(&tokens, self->out, self->base.staging);
    for (int row = 0; row < tokens.rows; row++)
        memcpy(tokens.features + ((tokens.first + row) * features + tokens.index) * hidden,
               self->base.staging + row * hidden, hidden * sizeof(float));
}

static void list_phases(const struct model_config *model, const struct view *view, struct program *program) {
    const struct vision_config *config = &model->vision;
    const struct tower_config *tower = &config->tower;
    const int square = token_patches(config), rows = view->rows * square,
              chunk = even_chunk_rows(rows, square);
    const double merge_flops = 2.0 * tower->width * (square * tower->width + model->hidden_size);
    program_add(program, (struct phase){embed, 0, rows, chunk, 2.0 * patch_values(config) * tower->width});
    for (int layer = 0, feature = 0; layer < tower->layers; layer++) {
        program_add(program, (struct phase){project, layer, rows, chunk, tower_project_flops(tower)});
        program_add(program, (struct phase){mix, layer, rows, chunk, tower_mix_flops(tower, rows)});
        if (feature < config->deepstack_count && config->deepstack_blocks[feature] == layer)
            program_add(program, (struct phase){merge, ++feature, rows, chunk, merge_flops});
    }
    program_add(program, (struct phase){merge, 0, rows, chunk, merge_flops});
}

const struct encoder_kind qwen3_vl_encoder = {sizeof(struct qwen_encoder), wire, list_phases};
