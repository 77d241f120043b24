/* The KV cache, and the operations that write and read it. */
#include "device/cuda/module/operations.h"

/* Layer by layer. A slot holds its heads' keys, and then their values. */
struct device_kv {
    struct kv_layout layout;
    char *memory;
    size_t layer_bytes;
};

/* Both halves of a slot start on 16 bytes, in any type. */
static int key_width(struct head_shape shape) {
    return ROUND_UP(shape.kv_heads * shape.key_size, 16);
}

static int slot_width(struct head_shape shape) {
    return key_width(shape) + (shape.value_in_key ? 0 : ROUND_UP(shape.kv_heads * shape.value_size, 16));
}

static size_t slot_bytes(const struct kv_layout *layout) {
    return slot_width(layout->shape) * dtype_size(layout->dtype);
}

static size_t page_bytes(const struct device *device, const struct kv_layout *layout) {
    (void)device;
    return (size_t)layout->layers * layout->page_size * slot_bytes(layout);
}

static struct device_kv *new_kv(struct device *device, const struct kv_layout *layout, int pages,
                                ud_error *error) {
    struct gpu *gpu = gpu_of(device);
    struct device_kv *kv = gpu_allocate_handle(gpu, sizeof *kv);
    if (kv)
        *kv = (struct device_kv){*layout, gpu_allocate(gpu, pages * page_bytes(device, layout)),
                                 (size_t)pages * layout->page_size * slot_bytes(layout)};
    gpu->page_size = layout->page_size;
    return gpu_made(gpu, kv, error);
}

static void copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count) {
    LAUNCH(gpu_of(device), copy_slots, kv->memory, kv->layout.layers, kv->layer_bytes,
           slot_bytes(&kv->layout), from_slot, to_slot, count);
}

static struct head_rows heads_in_cache(const struct kv_place *place, int first, int head_stride) {
    const struct device_kv *kv = place->cache;
    return (struct head_rows){kv->memory + place->layer * kv->layer_bytes +
                                  first * dtype_size(kv->layout.dtype),
                              kv->layout.dtype, slot_width(kv->layout.shape), head_stride, true};
}

static struct head_rows keys_of(const struct kv_place *place, struct head_shape shape) {
    return heads_in_cache(place, 0, shape.key_size);
}

static struct head_rows values_in(const struct kv_place *place, struct head_shape shape) {
    if (shape.value_in_key) return keys_of(place, shape);
    return heads_in_cache(place, key_width(shape), shape.value_size);
}

static void split_qkv(struct device *device, const struct batch *batch, const struct split_qkv_op *op) {
    (void)batch;
    struct gpu *gpu = gpu_of(device);
    const struct head_shape shape = op->shape;
    const int size = shape.key_size, first_key = shape.heads * size,
              first_value = first_key + shape.kv_heads * size;
    const struct split_call call = {gpu->step,
                                    {{heads_in(op->qkv, 0, size), heads_in(op->queries, 0, size), shape.heads,
                                      size, values_of(op->query_norm), op->rotary_size},
                                     {heads_in(op->qkv, first_key, size), keys_of(&op->kv, shape),
                                      shape.kv_heads, size, values_of(op->key_norm), op->rotary_size},
                                     {heads_in(op->qkv, first_value, shape.value_size),
                                      values_in(&op->kv, shape), shape.kv_heads, shape.value_size, NULL, 0}},
                                    rows_of(op->angles),
                                    op->epsilon,
                                    op->interleaved};
    LAUNCH(gpu, split, &call);
}

static void split_latent(struct device *device, const struct batch *batch, const struct split_latent_op *op) {
    (void)batch;
    struct gpu *gpu = gpu_of(device);
    const struct head_shape shape = op->shape;
    const int rank = shape.value_size, turned = shape.key_size - rank,
              head_size = op->heads->rows.width / MAX(shape.heads, 1);
    const struct split_call call = {
        gpu->step,
        {{heads_in(op->heads, head_size - turned, head_size), heads_in(op->queries, rank, shape.key_size),
          shape.heads, turned, NULL, turned},
         {heads_in(op->compressed, 0, 0), heads_in_cache(&op->kv, 0, 0), 1, rank, op->norm->values, 0},
         {heads_in(op->compressed, rank, 0), heads_in_cache(&op->kv, rank, 0), 1, turned, NULL, turned}},
        rows_of(op->angles),
        op->epsilon,
        op->interleaved};
    LAUNCH(gpu, split, &call);
}

void *gpu_plan_attention(struct gpu *gpu, struct attention_call *call, size_t spare_bytes) {
    const size_t bytes = attention_plan(&gpu->launcher, call);
    call->partials = gpu_room_in(gpu, &gpu->scratch, bytes + spare_bytes);
    return call->partials ? (char *)call->partials + bytes : NULL;
}

static void attention(struct device *device, const struct batch *batch, const struct attention_op *op) {
    struct gpu *gpu = gpu_of(device);
    const struct head_shape shape = op->shape;
    if (batch->row_count == 0 || shape.heads == 0) return;
    struct attention_call call = {
        .step = gpu->step,
        .queries = heads_in(op->queries, 0, shape.key_size),
        .keys = keys_of(&op->kv, shape),
        .values = values_in(&op->kv, shape),
        .out = heads_in(op->out, 0, shape.value_size),
        .heads = shape.heads,
        .kv_heads = shape.kv_heads,
        .key_size = shape.key_size,
        .value_size = shape.value_size,
        .page_size = gpu->page_size,
        .window = op->window,
        .scale = op->scale,
        .sinks = values_of(op->sinks),
    };
    if (call.keys.dtype != gpu->dtype)
        work_detour(&gpu->notes, "the cache's %s is converted to %s as it is read",
                    dtype_name(call.keys.dtype), dtype_name(gpu->dtype));
    gpu_plan_attention(gpu, &call, 0);
    LAUNCH(gpu, attention, &call);
}

void gpu_add_attention(struct device_ops *ops) {
    ops->page_bytes = page_bytes;
    ops->new_kv = new_kv;
    ops->copy_kv = copy_kv;
    ops->split_qkv = split_qkv;
    ops->split_latent = split_latent;
    ops->attention = attention;
}
