/* The image encoders' operations. Rotation and attention are those of the text models. */
#include "device/vision.h"

#include "device/cuda/module/operations.h"

static void layer_norm(struct device *device, int rows, const struct layer_norm_op *op) {
    const struct norm_call call = {op->residual->rows, rows_of(op->delta),
                                   op->out->rows,      op->weight->values,
                                   op->bias->values,   1,
                                   op->epsilon,        1};
    LAUNCH(gpu_of(device), layer_norm, rows, &call);
}

static void gelu(struct device *device, int rows, enum gelu_kind kind, struct device_buffer *buffer) {
    static const struct gelu_curve curves[GELU_KIND_COUNT] = {
        [GELU_TANH] = {GELU_TANH_SLOPE, GELU_TANH_CUBIC}, [GELU_QUICK] = {1.702f, 0}};
    LAUNCH(gpu_of(device), gelu, rows, buffer->rows, curves[kind]);
}

static void rotate_patches(struct device *device, int rows, int heads, const struct device_buffer *angles,
                           struct device_buffer *qkv) {
    const int size = qkv->rows.width / (3 * heads);
    const struct head_rows both = heads_in(qkv, 0, size);
    const struct split_call call = {
        .step.rows = rows, .moves = {{both, both, 2 * heads, size, NULL, size}}, .angles = angles->rows};
    LAUNCH(gpu_of(device), split, &call);
}

static void place_rows(struct device *device, int rows, const struct device_buffer *in,
                       struct device_buffer *out, int first) {
    struct card_rows to = out->rows;
    to.data = rows_at(to, first, 0);
    LAUNCH(gpu_of(device), copy_columns, rows, in->rows, to);
}

/* A step in which every query has the last index, and so sees every key. */
static struct step_view send_step(struct gpu *gpu, const struct patch_attention_op *op) {
    const int rows = op->sequences * op->query_count;
    const size_t bytes = op->sequences * sizeof(struct step_sequence) + rows * sizeof(int32_t);
    const struct step_sequence *on_card = gpu_room_in(gpu, &gpu->inputs, bytes);
    struct step_sequence *sequences = gpu_stage(gpu, bytes);
    if (!sequences) return (struct step_view){0};
    int32_t *indices = (int32_t *)(sequences + op->sequences);
    for (int i = 0; i < op->sequences; i++)
        sequences[i] =
            (struct step_sequence){i * op->query_count, op->query_count, 0, i * op->length, NO_TREE};
    for (int row = 0; row < rows; row++) indices[row] = op->length - 1;
    gpu_send(gpu, gpu->inputs.memory, sequences, bytes);
    return (struct step_view){rows, op->sequences, .sequences = on_card,
                              .indices = (const int32_t *)(on_card + op->sequences)};
}

static void attend_patches(struct device *device, const struct patch_attention_op *op) {
    struct gpu *gpu = gpu_of(device);
    const int size = op->head_size, width = op->heads * size,
              terms = op->offsets ? op->heads * 2 * op->grid_side : 0;
    struct attention_call call = {
        .step = send_step(gpu, op),
        .queries = heads_in(op->qkv, 0, size),
        .keys = heads_in(op->qkv, width, size),
        .values = heads_in(op->qkv, 2 * width, size),
        .out = heads_in(op->out, 0, size),
        .heads = op->heads,
        .kv_heads = op->heads,
        .key_size = size,
        .value_size = size,
        .scale = 1 / sqrtf((float)size),
        .grid_height = op->grid_side,
        .grid_width = op->grid_side,
    };
    call.queries.data = rows_at(op->qkv->rows, op->first_query, 0);
    char *spare = gpu_plan_attention(gpu, &call, (size_t)call.step.rows * terms * dtype_size(gpu->dtype));
    if (op->offsets) {
        call.relative_bias = (struct card_rows){spare, terms, terms, gpu->dtype};
        LAUNCH(gpu, relative_terms, &call, op->first_query, op->offsets->rows);
    }
    LAUNCH(gpu, attention, &call);
}

void gpu_add_vision(struct device_ops *ops) {
    static const struct vision_ops vision = {.layer_norm = layer_norm,
                                             .gelu = gelu,
                                             .rotate_patches = rotate_patches,
                                             .place_rows = place_rows,
                                             .attend_patches = attend_patches};
    ops->vision = &vision;
}
