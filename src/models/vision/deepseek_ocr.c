/* DeepSeek-OCR's encoder: SAM, then CLIP on SAM's tokens in place of patches, and a projection of both.
 *
 * CLIP's class token is its last row rather than its first, which attention cannot tell. Its other rows then
 * line up with SAM's. */
#include "models/vision/resample.h"
#include "models/vision/sam.h"

#define CLIP "model.vision_model."
#define EPSILON 1e-5f

struct ocr_encoder {
    struct sam sam;
    const float *class_token, *positions;
    struct norm_weights first_norm;
    struct tower clip;
    struct device_matrix *projector;
    const float *newline, *separator;
    struct device_buffer *joined, *out;
};

static void wire(struct encoder *encoder, int max_tokens) {
    (void)max_tokens;
    static const struct tower_style style = {CLIP "transformer.layers.",
                                             "layer_norm1",
                                             "self_attn.qkv_proj",
                                             "self_attn.out_proj",
                                             "layer_norm2",
                                             "mlp.fc1",
                                             "mlp.fc2",
                                             EPSILON,
                                             GELU_QUICK};
    struct ocr_encoder *self = (struct ocr_encoder *)encoder;
    const struct tower_config *clip = &encoder->config->vision.clip;
    const int width = clip->width, hidden = encoder->config->hidden_size,
              size = encoder->config->vision.clip_patch_size;
    sam_wire(&self->sam);

    loader_set_prefix(&encoder->loader, CLIP);
    self->class_token = wire_table(encoder, "embeddings.class_embedding", (struct sizes){{width}});
    self->positions = wire_table(encoder, "embeddings.position_embedding.weight",
                                 (struct sizes){{1 + clip->table_side * clip->table_side, width}});
    if (loader_has(&encoder->loader, "embeddings.patch_embedding.weight"))
        wire_array(encoder, "embeddings.patch_embedding.weight",
                   (struct sizes){{width, IMAGE_CHANNELS, size, size}}, size);
    wire_layer_norm(encoder, "pre_layrnorm", width, &self->first_norm);
    tower_wire(&self->clip, encoder, clip, style, MAX_OCR_TOKENS + 1);
    tower_wire_case(&self->clip, encoder, VISION_ATTEND);

    loader_set_prefix(&encoder->loader, "model.");
    wire_linear(encoder, "projector.layers", hidden, 2 * width, &self->projector);
    self->newline = wire_table(encoder, "image_newline", (struct sizes){{hidden}});
    self->separator = wire_table(encoder, "view_seperator", (struct sizes){{hidden}});
    wire_buffer(encoder, MAX_OCR_TOKENS, 2 * width, false, &self->joined);
    wire_buffer(encoder, MAX_OCR_TOKENS, hidden, false, &self->out);
}

static void embed(const struct chunk *chunk) {
    const struct ocr_encoder *self = (const struct ocr_encoder *)chunk->encoder;
    const struct tower *clip = &self->clip;
    const int width = clip->config->width, tokens = chunk->rows - 1;
    struct device *device = chunk->device;
    float *staging = chunk->encoder->staging;
    chunk_write_zeros(chunk, clip->normed, chunk->rows, width);
    device->ops->copy_columns(device, tokens, width, (struct column_range){sam_tokens(&self->sam), 0},
                              (struct column_range){clip->normed, 0});
    resample_grid(self->positions + width, clip->config,
                  chunk->view->width / token_pixels(&chunk->encoder->config->vision), 0, tokens, staging);
    for (int i = 0; i < width; i++) staging[tokens * width + i] = self->class_token[i] + self->positions[i];
    device->ops->write_rows(device, clip->residual, chunk->rows, staging);
    chunk_norm(chunk, clip->residual, clip->normed, &self->first_norm, EPSILON, clip->normed);
    device->ops->vision->place_rows(device, chunk->rows, clip->normed, clip->stream, 0);
}

static void project(const struct chunk *chunk) {
    tower_project(&((const struct ocr_encoder *)chunk->encoder)->clip, chunk, NULL);
}

static void mix(const struct chunk *chunk) {
    tower_mix(&((const struct ocr_encoder *)chunk->encoder)->clip, chunk);
}

static void finish(const struct chunk *chunk) {
    const struct ocr_encoder *self = (const struct ocr_encoder *)chunk->encoder;
    const int width = self->clip.config->width;
    const size_t hidden = chunk->encoder->config->hidden_size;
    struct device_buffer *const halves[] = {self->clip.residual, sam_tokens(&self->sam)};
    chunk_gather(chunk, self->clip.stream, self->clip.residual);
    for (int half = 0; half < 2; half++)
        chunk->device->ops->copy_columns(chunk->device, chunk->rows, width,
                                         (struct column_range){halves[half], 0},
                                         (struct column_range){self->joined, half * width});
    chunk_linear(chunk, self->joined, self->projector, self->out);
    chunk_read(chunk, self->out, chunk->features);
    memcpy(chunk->features + chunk->rows * hidden, self->newline, hidden * sizeof(float));
    memcpy(chunk->features + (chunk->rows + 1) * hidden, self->separator, hidden * sizeof(float));
}

static void list_phases(const struct model_config *model, const struct view *view, struct program *program) {
    const struct tower_config *clip = &model->vision.clip;
    const int side = view->width / token_pixels(&model->vision), tokens = side * side, rows = tokens + 1;
    sam_list_phases(&model->vision, view, program);
    program_add(program, (struct phase){embed, 0, rows, rows, 0});
    for (int layer = 0; layer < clip->layers; layer++) {
        program_add(program, (struct phase){project, layer, rows, rows, tower_project_flops(clip)});
        program_add(program, (struct phase){mix, layer, rows, rows, tower_mix_flops(clip, rows)});
    }
    program_add(program, (struct phase){finish, 0, tokens, tokens, 4.0 * clip->width * model->hidden_size});
}

const struct encoder_kind deepseek_ocr_encoder = {sizeof(struct ocr_encoder), wire, list_phases};
