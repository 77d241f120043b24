/* The paged cache: for each layer, a plane of keys and a plane of values, each [slot][head][width]. CANN's
 * attention wants both of one width, a multiple of 16, so narrower heads are padded with zeros. */
#pragma once

#include "device/ascend/operations.h"

enum { MAX_FUSED_HEAD_SIZE = 512, HEAD_WIDTH_MULTIPLE = 16 };

static inline int kv_head_width(struct head_shape shape) {
    return ROUND_UP(MAX(shape.key_size, shape.value_size), HEAD_WIDTH_MULTIPLE);
}

enum kv_planes {
    PLANES_KEY_AND_VALUE,
    PLANES_KEY_ONLY,    /* the value is its start */
    PLANES_LATENT_ROPE, /* a key too wide for one: its start, which is also the value, and then the rest */
};

struct device_kv {
    struct head_shape shape;
    int layers, pages;
    enum kv_planes planes;
    struct view (*layer_planes)[2];
    int32_t *page_list; /* room for planning, of `pages` */
};

/* `keys` and `values` are [rows][heads][size], for the step's slots. A value that is in its key is no view.
 */
void kv_store(struct npu *npu, const struct device_kv *kv, int layer, struct view keys, struct view values);

/* A plane as CANN's attention takes it: [page][slot][heads * width]. */
struct view kv_pages(const struct device_kv *kv, int layer, int plane);
