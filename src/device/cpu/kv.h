/* The paged cache. Slots are grouped in strips of 16, whatever the page size, and all that a strip of slots
 * holds is consecutive, so memory is touched only as slots are used:
 *
 *     slots 0-15                                          slots 16-31
 *     | layer 0: head 0 K V, head 1 K V | layer 1 ... |   | ...
 *
 * kernels.h gives the order inside one head's K and V. */
#pragma once

#include "device/cpu/internal.h"

struct strip_shape {
    enum dtype dtype;
    int key_size, value_size, value_stride;
    bool value_in_key;
    size_t key_bytes, value_bytes; /* of one head's K and V */
    size_t bytes;                  /* that it stores: without V, if that is in K */
};

struct device_kv {
    struct kv_layout layout;
    struct strip_shape strip;
    size_t stride; /* bytes from one strip of slots to the next */
    char *memory;
};

struct strip_shape strip_shape_of(struct head_shape shape, enum dtype dtype);

/* The strip that holds `slot`, at lane slot % STRIP. */
static inline char *kv_strip(const struct device_kv *kv, int layer, int head, int slot) {
    size_t index = (size_t)layer * kv->layout.shape.kv_heads + head;
    return kv->memory + (size_t)(slot / STRIP) * kv->stride + index * kv->strip.bytes;
}

/* `scratch` holds key_size floats. */
void strip_write(const struct cpu_kernels *kernels, const struct strip_shape *shape, char *strip, int lane,
                 const float *key, const float *value, void *scratch);

/* Makes the V of a strip that holds it in K. */
void strip_extract_values(const struct strip_shape *shape, const char *strip, char *values);

/* Copies `count` consecutive lanes. */
void strip_copy(const struct strip_shape *shape, char *to, int to_lane, const char *from, int from_lane,
                int count);
