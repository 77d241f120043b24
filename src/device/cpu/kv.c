#include "device/cpu/kv.h"

struct strip_shape strip_shape_of(struct head_shape shape, enum dtype dtype) {
    size_t lane_bytes = STRIP * dtype_size(dtype);
    int value_stride = ROUND_UP(shape.value_size, 16);
    size_t key_bytes =
        ROUND_UP(MAX(shape.key_size, shape.value_in_key ? value_stride : 0) * lane_bytes, CACHE_LINE);
    size_t value_bytes = value_stride * lane_bytes;
    return (struct strip_shape){dtype,
                                shape.key_size,
                                shape.value_size,
                                value_stride,
                                shape.value_in_key,
                                key_bytes,
                                value_bytes,
                                key_bytes + (shape.value_in_key ? 0 : value_bytes)};
}

/* An odd multiple of a head's strip, so that its successive strips spread over all the sets of a cache. */
static size_t strip_stride(const struct kv_layout *layout) {
    return ((size_t)layout->layers * layout->shape.kv_heads | 1) *
           strip_shape_of(layout->shape, layout->dtype).bytes;
}

size_t cpu_page_bytes(const struct device *device, const struct kv_layout *layout) {
    (void)device;
    return layout->page_size / STRIP * strip_stride(layout);
}

struct device_kv *cpu_new_kv(struct device *device, const struct kv_layout *layout, int pages,
                             ud_error *error) {
    struct cpu_device *cpu = cpu_of(device);
    struct device_kv *kv = arena_alloc(&cpu->scratch, 1, sizeof *kv, "the KV cache", error);
    if (!kv) return NULL;
    *kv = (struct device_kv){
        *layout, strip_shape_of(layout->shape, layout->dtype), strip_stride(layout),
        arena_alloc(&cpu->cache, pages, cpu_page_bytes(device, layout), "the KV cache", error)};
    return kv->memory ? kv : NULL;
}

ALWAYS_INLINE void spread_key(char *lane, const char *key, int count, size_t size) {
    for (int i = 0; i < count; i++) memcpy(lane + i * STRIP * size, key + i * size, size);
}

void strip_write(const struct cpu_kernels *kernels, const struct strip_shape *shape, char *strip, int lane,
                 const float *key, const float *value, void *scratch) {
    size_t size = dtype_size(shape->dtype);
    kernels->kv[shape->dtype].narrow(scratch, key, shape->key_size);
    if (size == 1)
        spread_key(strip + lane, scratch, shape->key_size, 1);
    else if (size == 2)
        spread_key(strip + lane * size, scratch, shape->key_size, 2);
    else
        spread_key(strip + lane * size, scratch, shape->key_size, 4);
    if (shape->value_in_key) return;
    char *values = strip + shape->key_bytes + (size_t)lane * shape->value_stride * size;
    kernels->kv[shape->dtype].narrow(values, value, shape->value_size);
}

/* Deals the two halves of 16 x 16 elements together. Four such deals transpose them, in plain vector
 * shuffles. */
ALWAYS_INLINE void deal(void *restrict out, const void *restrict in, size_t size) {
    enum { HALF = STRIP * STRIP / 2 };
    for (int i = 0; i < HALF; i++) {
        if (size == 1) {
            ((uint8_t *)out)[2 * i] = ((const uint8_t *)in)[i];
            ((uint8_t *)out)[2 * i + 1] = ((const uint8_t *)in)[HALF + i];
        } else if (size == 2) {
            ((uint16_t *)out)[2 * i] = ((const uint16_t *)in)[i];
            ((uint16_t *)out)[2 * i + 1] = ((const uint16_t *)in)[HALF + i];
        } else {
            ((float *)out)[2 * i] = ((const float *)in)[i];
            ((float *)out)[2 * i + 1] = ((const float *)in)[HALF + i];
        }
    }
}

ALWAYS_INLINE void extract_values(const char *strip, char *values, size_t stride, size_t size) {
    union {
        uint16_t narrow[STRIP * STRIP];
        float wide[STRIP * STRIP];
    } one, other;
    for (size_t first = 0; first < stride; first += STRIP) {
        deal(&one, strip + first * STRIP * size, size);
        deal(&other, &one, size);
        deal(&one, &other, size);
        deal(&other, &one, size);
        for (size_t lane = 0; lane < STRIP; lane++)
            memcpy(values + (lane * stride + first) * size, (const char *)&other + lane * STRIP * size,
                   STRIP * size);
    }
}

void strip_extract_values(const struct strip_shape *shape, const char *strip, char *values) {
    if (dtype_size(shape->dtype) == 1)
        extract_values(strip, values, shape->value_stride, 1);
    else if (dtype_size(shape->dtype) == 2)
        extract_values(strip, values, shape->value_stride, 2);
    else
        extract_values(strip, values, shape->value_stride, 4);
}

void strip_copy(const struct strip_shape *shape, char *to, int to_lane, const char *from, int from_lane,
                int count) {
    size_t size = dtype_size(shape->dtype), value_bytes = shape->value_stride * size;
    for (size_t i = 0; i < (size_t)shape->key_size; i++)
        memmove(to + (i * STRIP + to_lane) * size, from + (i * STRIP + from_lane) * size, count * size);
    if (shape->value_in_key) return;
    memmove(to + shape->key_bytes + to_lane * value_bytes, from + shape->key_bytes + from_lane * value_bytes,
            count * value_bytes);
}

struct copy_job {
    const struct device_kv *kv;
    int from_slot, to_slot, count;
};

static void copy_layer(void *context, int layer, int thread) {
    (void)thread;
    const struct copy_job *job = context;
    const struct device_kv *kv = job->kv;
    for (int done = 0, lanes; done < job->count; done += lanes) {
        int from = job->from_slot + done, to = job->to_slot + done;
        lanes = MIN(job->count - done, STRIP - MAX(from % STRIP, to % STRIP));
        for (int head = 0; head < kv->layout.shape.kv_heads; head++)
            strip_copy(&kv->strip, kv_strip(kv, layer, head, to), to % STRIP, kv_strip(kv, layer, head, from),
                       from % STRIP, lanes);
    }
}

void cpu_copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count) {
    struct copy_job job = {kv, from_slot, to_slot, count};
    thread_pool_run(cpu_of(device)->pool, kv->layout.layers, copy_layer, &job);
}
