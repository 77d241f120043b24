#include "models/vision/sam.h"

#include "models/vision/resample.h"

#define PREFIX "model.sam_model."
#define EPSILON 1e-6f

enum { WINDOW = 14, WINDOW_PATCHES = WINDOW * WINDOW, MAX_SIDE = MAX_OCR_SIDE / 16 };
_Static_assert(DIV_UP(MAX_SIDE, WINDOW) * WINDOW_PATCHES <= CHUNK_ROWS, "a chunk is a row of windows");

static const struct neck_shape {
    const char *module, *norm;
    int size, stride;
    int shrink; /* from the grid of patches to that of its outputs */
} neck_shapes[NECK_STAGES] = {{"neck.0", "neck.1", 1, 1, 1},
                              {"neck.2", "neck.3", 3, 1, 1},
                              {"net_2", NULL, 3, 2, 2},
                              {"net_3", NULL, 3, 2, 4}};

/* Of the input to a stage of the neck, or with NECK_STAGES of the last one's output. */
static int neck_width(const struct vision_config *config, int stage) {
    return stage == 0 ? config->tower.width : config->neck_widths[MAX(stage - 2, 0)];
}

static bool is_global(const struct vision_config *config, int layer) {
    return config->global_blocks >> layer & 1;
}

static int stored_offsets(const struct vision_config *config, int layer) {
    return 2 * (is_global(config, layer) ? config->tower.table_side : WINDOW) - 1;
}

static int grid_side(const struct chunk *chunk) {
    return chunk->view->width / chunk->encoder->config->vision.patch_size;
}

/* ---- Wiring ---- */

static void wire_neck(struct sam *sam, int index) {
    const struct neck_shape *shape = &neck_shapes[index];
    struct encoder *encoder = &sam->base;
    struct neck_stage *stage = &sam->neck[index];
    const int in = neck_width(&encoder->config->vision, index),
              out = neck_width(&encoder->config->vision, index + 1);
    const int side = MAX_SIDE / shape->shrink;
    wire_convolution(encoder, shape->module, (struct sizes){{out, in, shape->size, shape->size}}, false, true,
                     &stage->matrix);
    wire_buffer(encoder, MAX_OCR_TOKENS, in * shape->size * shape->size, false, &stage->joined);
    wire_buffer(encoder, MAX_OCR_TOKENS, out, false, &stage->out);
    if (shape->size > 1) wire_buffer(encoder, MAX_OCR_TOKENS, in, false, &stage->tap);
    if (index < NECK_STAGES - 1) wire_buffer(encoder, 1 + side * side, out, false, &stage->all);
    if (!shape->norm) return;
    wire_layer_norm(encoder, shape->norm, out, &stage->norm);
    wire_buffer(encoder, MAX_OCR_TOKENS, out, false, &stage->normed);
}

void sam_wire(struct sam *sam) {
    static const struct tower_style style = {PREFIX "blocks.", "norm1",    "attn.qkv", "attn.proj", "norm2",
                                             "mlp.lin1",       "mlp.lin2", EPSILON,    GELU_ERF};
    struct encoder *encoder = &sam->base;
    const struct vision_config *config = &encoder->config->vision;
    const struct tower_config *tower = &config->tower;
    const int size = config->patch_size, head_size = tower_head_size(tower);
    loader_set_prefix(&encoder->loader, PREFIX);
    wire_convolution(encoder, "patch_embed.proj", (struct sizes){{tower->width, IMAGE_CHANNELS, size, size}},
                     true, false, &sam->patch_embedding);
    sam->positions = wire_table(encoder, "pos_embed",
                                (struct sizes){{1, tower->table_side, tower->table_side, tower->width}});
    for (int index = 0; index < NECK_STAGES; index++) wire_neck(sam, index);
    tower_wire(&sam->tower, encoder, tower, style, MAX_SIDE * MAX_SIDE + 1);
    for (int layer = 0; layer < tower->layers; layer++) {
        const struct sizes sizes = {{stored_offsets(config, layer), head_size}};
        loader_set_prefix(&encoder->loader, "%s%d.attn.", style.blocks, layer);
        sam->offsets[layer][0] = wire_table(encoder, "rel_pos_h", sizes);
        sam->offsets[layer][1] = wire_table(encoder, "rel_pos_w", sizes);
        tower_wire_case(&sam->tower, encoder,
                        is_global(config, layer) ? VISION_ATTEND_GRID : VISION_ATTEND_WINDOWS);
    }
    wire_case(encoder, (struct op_case){OP_GATHER_ROWS, .width = 3 * tower->width});
    wire_buffer(encoder, CHUNK_ROWS, IMAGE_CHANNELS * size * size, false, &sam->patches);
    wire_buffer(encoder, 2 * (2 * MAX_SIDE - 1), head_size, false, &sam->sized_offsets);
}

/* ---- The tower ---- */

static void embed(const struct chunk *chunk) {
    const struct sam *sam = (const struct sam *)chunk->encoder;
    const struct vision_config *config = &sam->base.config->vision;
    const int side = grid_side(chunk), size = config->patch_size;
    float *staging = sam->base.staging;
    for (int row = 0; row < chunk->rows; row++)
        chunk_copy_patch(chunk, (chunk->first + row) / side, (chunk->first + row) % side,
                         staging + (size_t)row * IMAGE_CHANNELS * size * size);
    chunk->device->ops->write_rows(chunk->device, sam->patches, chunk->rows, staging);
    chunk_linear(chunk, sam->patches, sam->patch_embedding, sam->tower.residual);
    resample_grid(sam->positions, &config->tower, side, chunk->first, chunk->rows, staging);
    chunk->device->ops->write_rows(chunk->device, sam->tower.normed, chunk->rows, staging);
    tower_store(&sam->tower, chunk);
}

/* Windows are padded with zeros after the norm, and the padding is not masked. So one more row, after the
 * patches, holds what zeros project to. */
static void project(const struct chunk *chunk) {
    const struct tower *tower = &((const struct sam *)chunk->encoder)->tower;
    struct device *device = chunk->device;
    tower_project(tower, chunk, NULL);
    if (chunk->first > 0 || is_global(&chunk->encoder->config->vision, chunk->index)) return;
    chunk_write_zeros(chunk, tower->normed, 1, tower->config->width);
    device->ops->linear(device, 1, tower->normed, tower->blocks[chunk->index].qkv, tower->qkv);
    device->ops->vision->place_rows(device, 1, tower->qkv, tower->all_qkv, chunk->all_rows);
}

static void attend(const struct chunk *chunk, struct patch_attention_op op, int side) {
    const struct sam *sam = (const struct sam *)chunk->encoder;
    const int stored = stored_offsets(&sam->base.config->vision, chunk->index), count = 2 * side - 1;
    for (int row = 0; row < 2 * count; row++) {
        struct taps_of_place taps;
        taps_linear(row % count, stored, count, false, &taps);
        resample_row(sam->offsets[chunk->index][row / count], 1, op.head_size, &taps, NULL,
                     sam->base.staging + (size_t)row * op.head_size);
    }
    chunk->device->ops->write_rows(chunk->device, sam->sized_offsets, 2 * count, sam->base.staging);
    op.offsets = sam->sized_offsets;
    op.grid_side = side;
    chunk->device->ops->vision->attend_patches(chunk->device, &op);
}

static void mix_globally(const struct chunk *chunk) {
    const struct tower *tower = &((const struct sam *)chunk->encoder)->tower;
    attend(chunk, tower_attention(tower, chunk), grid_side(chunk));
    tower_finish(tower, chunk, tower->attended);
}

static void mix_in_windows(const struct chunk *chunk) {
    const struct tower *tower = &((const struct sam *)chunk->encoder)->tower;
    const int side = grid_side(chunk), windows = DIV_UP(side, WINDOW);
    struct device *device = chunk->device;
    int32_t *chosen = chunk->encoder->chosen;
    for (int row = 0; row < windows * WINDOW_PATCHES; row++) {
        const int y = row % WINDOW_PATCHES / WINDOW, x = row / WINDOW_PATCHES * WINDOW + row % WINDOW;
        chosen[row] = x < side && y * side < chunk->rows ? chunk->first + y * side + x : chunk->all_rows;
    }
    device->ops->gather_rows(device, tower->all_qkv, chosen, windows * WINDOW_PATCHES, tower->qkv);

    struct patch_attention_op op = tower_attention(tower, chunk);
    op.qkv = tower->qkv;
    op.sequences = windows;
    op.first_query = 0;
    op.length = op.query_count = WINDOW_PATCHES;
    attend(chunk, op, WINDOW);

    for (int row = 0; row < chunk->rows; row++)
        chosen[row] = row % side / WINDOW * WINDOW_PATCHES + row / side * WINDOW + row % side % WINDOW;
    device->ops->gather_rows(device, tower->attended, chosen, chunk->rows, tower->residual);
    tower_finish(tower, chunk, tower->residual);
}

/* ---- The neck ---- */

/* Each output's 3 x 3 inputs, side by side. */
static void join_taps(const struct chunk *chunk, const struct neck_stage *stage) {
    const struct neck_shape *shape = &neck_shapes[chunk->index];
    const int side = grid_side(chunk) / shape->shrink, in_side = side * shape->stride;
    const int width = neck_width(&chunk->encoder->config->vision, chunk->index);
    for (int tap = 0; tap < shape->size * shape->size; tap++) {
        for (int row = 0; row < chunk->rows; row++) {
            const int y = (chunk->first + row) / side * shape->stride + tap / shape->size - 1;
            const int x = (chunk->first + row) % side * shape->stride + tap % shape->size - 1;
            chunk->encoder->chosen[row] = MIN(y, x) >= 0 && MAX(y, x) < in_side ? 1 + y * in_side + x : 0;
        }
        chunk_join(chunk, stage[-1].all, stage->tap, width,
                   (struct column_range){stage->joined, tap * width});
    }
}

static void convolve(const struct chunk *chunk) {
    const struct sam *sam = (const struct sam *)chunk->encoder;
    const struct neck_stage *stage = &sam->neck[chunk->index];
    const struct vision_ops *ops = chunk->device->ops->vision;
    if (stage->all && chunk->first == 0) {
        chunk_write_zeros(chunk, stage->out, 1, neck_width(&sam->base.config->vision, chunk->index + 1));
        ops->place_rows(chunk->device, 1, stage->out, stage->all, 0);
    }
    if (stage->tap)
        join_taps(chunk, stage);
    else
        chunk_gather(chunk, sam->tower.stream, stage->joined);
    chunk_linear(chunk, stage->joined, stage->matrix, stage->out);
    if (stage->normed) chunk_norm(chunk, stage->out, NULL, &stage->norm, EPSILON, stage->normed);
    if (stage->all)
        ops->place_rows(chunk->device, chunk->rows, stage->normed ? stage->normed : stage->out, stage->all,
                        1 + chunk->first);
}

void sam_list_phases(const struct vision_config *config, const struct view *view, struct program *program) {
    const struct tower_config *tower = &config->tower;
    const int size = config->patch_size, side = view->width / size, rows = side * side;
    const int chunk = even_chunk_rows(rows, side);
    program_add(program,
                (struct phase){embed, 0, rows, chunk, 2.0 * IMAGE_CHANNELS * size * size * tower->width});
    for (int layer = 0; layer < tower->layers; layer++) {
        program_add(program, (struct phase){project, layer, rows, chunk, tower_project_flops(tower)});
        program_add(program,
                    is_global(config, layer)
                        ? (struct phase){mix_globally, layer, rows, chunk, tower_mix_flops(tower, rows)}
                        : (struct phase){mix_in_windows, layer, rows, WINDOW * side,
                                         tower_mix_flops(tower, WINDOW_PATCHES)});
    }
    for (int index = 0; index < NECK_STAGES; index++) {
        const struct neck_shape *shape = &neck_shapes[index];
        const double taps = shape->size * shape->size;
        program_add(program,
                    (struct phase){convolve, index, rows / shape->shrink / shape->shrink, MAX_OCR_TOKENS,
                                   2 * taps * neck_width(config, index) * neck_width(config, index + 1)});
    }
}
