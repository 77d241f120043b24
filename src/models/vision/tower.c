#include "models/vision/tower.h"

void tower_wire_case(const struct tower *tower, struct encoder *encoder, enum vision_form form) {
    const int heads = tower->config->heads, size = tower_head_size(tower->config);
    wire_case(encoder,
              (struct op_case){OP_VISION, .vision = form, .heads = {heads, heads, size, size, false}});
}

void tower_wire(struct tower *tower, struct encoder *encoder, const struct tower_config *config,
                struct tower_style style, int max_rows) {
    const int width = config->width, rows = MIN(max_rows, CHUNK_ROWS);
    tower->config = config;
    tower->style = style;
    for (int layer = 0; layer < config->layers; layer++) {
        struct tower_block *block = &tower->blocks[layer];
        loader_set_prefix(&encoder->loader, "%s%d.", style.blocks, layer);
        wire_layer_norm(encoder, style.first_norm, width, &block->first_norm);
        wire_linear(encoder, style.qkv, 3 * width, width, &block->qkv);
        wire_linear(encoder, style.output, width, width, &block->output);
        wire_layer_norm(encoder, style.second_norm, width, &block->second_norm);
        wire_linear(encoder, style.up, config->inner_size, width, &block->up);
        wire_linear(encoder, style.down, width, config->inner_size, &block->down);
    }
    wire_buffer(encoder, max_rows, width, false, &tower->stream);
    wire_buffer(encoder, max_rows, 3 * width, false, &tower->all_qkv);
    wire_buffer(encoder, rows, width, false, &tower->residual);
    wire_buffer(encoder, rows, width, false, &tower->normed);
    wire_buffer(encoder, rows, 3 * width, false, &tower->qkv);
    wire_buffer(encoder, rows, width, false, &tower->attended);
    wire_buffer(encoder, rows, config->inner_size, false, &tower->inner);
    wire_case(encoder, (struct op_case){OP_GATHER_ROWS, .width = width});
    wire_case(encoder, (struct op_case){OP_COPY_COLUMNS, .width = width});
    wire_case(encoder, (struct op_case){OP_VISION, .vision = VISION_PLACE_ROWS, .width = width});
    wire_case(encoder, (struct op_case){OP_VISION, .vision = VISION_GELU, .width = config->inner_size});
}

double tower_project_flops(const struct tower_config *config) {
    return 6.0 * config->width * config->width;
}

double tower_mix_flops(const struct tower_config *config, int keys) {
    return 2.0 * config->width * (2 * keys + config->width + 2 * config->inner_size);
}

/* A device adds only while it normalizes, so any weights will do. */
void tower_store(const struct tower *tower, const struct chunk *chunk) {
    chunk_norm(chunk, tower->residual, tower->normed, &tower->blocks->first_norm, tower->style.epsilon,
               tower->normed);
    chunk->device->ops->vision->place_rows(chunk->device, chunk->rows, tower->residual, tower->stream,
                                           chunk->first);
}

void tower_project(const struct tower *tower, const struct chunk *chunk, const struct device_buffer *angles) {
    const struct tower_block *block = &tower->blocks[chunk->index];
    const struct vision_ops *ops = chunk->device->ops->vision;
    chunk_gather(chunk, tower->stream, tower->residual);
    chunk_norm(chunk, tower->residual, NULL, &block->first_norm, tower->style.epsilon, tower->normed);
    chunk_linear(chunk, tower->normed, block->qkv, tower->qkv);
    if (angles) ops->rotate_patches(chunk->device, chunk->rows, tower->config->heads, angles, tower->qkv);
    ops->place_rows(chunk->device, chunk->rows, tower->qkv, tower->all_qkv, chunk->first);
}

struct patch_attention_op tower_attention(const struct tower *tower, const struct chunk *chunk) {
    return (struct patch_attention_op){.heads = tower->config->heads,
                                       .head_size = tower_head_size(tower->config),
                                       .qkv = tower->all_qkv,
                                       .sequences = 1,
                                       .length = chunk->all_rows,
                                       .first_query = chunk->first,
                                       .query_count = chunk->rows,
                                       .out = tower->attended};
}

void tower_finish(const struct tower *tower, const struct chunk *chunk,
                  const struct device_buffer *attended) {
    const struct tower_block *block = &tower->blocks[chunk->index];
    chunk_linear(chunk, attended, block->output, tower->normed);
    chunk_gather(chunk, tower->stream, tower->residual);
    chunk_norm(chunk, tower->residual, tower->normed, &block->second_norm, tower->style.epsilon,
               tower->normed);
    chunk_linear(chunk, tower->normed, block->up, tower->inner);
    chunk->device->ops->vision->gelu(chunk->device, chunk->rows, tower->style.gelu, tower->inner);
    chunk_linear(chunk, tower->inner, block->down, tower->normed);
    tower_store(tower, chunk);
}

void tower_mix(const struct tower *tower, const struct chunk *chunk) {
    const struct patch_attention_op op = tower_attention(tower, chunk);
    chunk->device->ops->vision->attend_patches(chunk->device, &op);
    tower_finish(tower, chunk, tower->attended);
}
