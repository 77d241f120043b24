#include "device/ascend/kv.h"

static enum kv_planes plan_planes(struct head_shape shape, int widths[2]) {
    if (shape.value_in_key && shape.key_size > MAX_FUSED_HEAD_SIZE && shape.key_size > shape.value_size) {
        widths[0] = ROUND_UP(shape.value_size, HEAD_WIDTH_MULTIPLE);
        widths[1] = ROUND_UP(shape.key_size - shape.value_size, HEAD_WIDTH_MULTIPLE);
        return PLANES_LATENT_ROPE;
    }
    widths[0] = kv_head_width(shape);
    widths[1] = shape.value_in_key ? 0 : widths[0];
    return shape.value_in_key ? PLANES_KEY_ONLY : PLANES_KEY_AND_VALUE;
}

size_t npu_page_bytes(const struct device *device, const struct kv_layout *layout) {
    (void)device;
    int widths[2];
    plan_planes(layout->shape, widths);
    return (size_t)layout->layers * layout->page_size * layout->shape.kv_heads * (widths[0] + widths[1]) *
           dtype_size(layout->dtype);
}

struct device_kv *npu_new_kv(struct device *device, const struct kv_layout *layout, int pages,
                             ud_error *error) {
    struct npu *npu = npu_of(device);
    if (layout->page_size != PAGE_SIZE_TOKENS)
        work_refuse(&npu->notes, "pages hold %d tokens here, not %d", PAGE_SIZE_TOKENS, layout->page_size);
    if (layout->dtype == DTYPE_E4M3 && npu->chip != CHIP_950)
        work_refuse(&npu->notes, "this chip has no FP8, so leave --kv-cache-dtype out");
    struct device_kv *kv = npu_allocate_host(npu, 1, sizeof *kv);
    if (!kv) return npu_made(npu, NULL, error);
    int widths[2];
    *kv = (struct device_kv){.shape = layout->shape,
                             .layers = layout->layers,
                             .pages = pages,
                             .planes = plan_planes(layout->shape, widths)};
    kv->layer_planes = npu_allocate_host(npu, layout->layers, sizeof *kv->layer_planes);
    kv->page_list = npu_allocate_host(npu, pages, sizeof *kv->page_list);
    if (kv->planes != PLANES_LATENT_ROPE && widths[0] != layout->shape.key_size)
        work_detour(&npu->notes, "heads of %d are padded to %d", layout->shape.key_size, widths[0]);

    /* A hidden slot still gets a weight of zero, which would not cancel a NaN that was left in the memory. */
    for (int i = 0; i < 2 * layout->layers && !npu_failed(npu); i++) {
        if (widths[i % 2] == 0) continue;
        const struct shape shape =
            SHAPE((int64_t)pages * PAGE_SIZE_TOKENS, layout->shape.kv_heads, widths[i % 2]);
        npu_zero(npu,
                 kv->layer_planes[i / 2][i % 2] = npu_allocate(npu, type_of_dtype(layout->dtype), shape));
    }
    return npu_made(npu, kv, error);
}

struct view kv_pages(const struct device_kv *kv, int layer, int plane) {
    const struct view slots = kv->layer_planes[layer][plane];
    return view_reshape(slots, SHAPE(kv->pages, PAGE_SIZE_TOKENS, kv->shape.kv_heads * view_width(slots)));
}

static struct view fit(struct npu *npu, struct view rows, struct view plane) {
    rows = npu_padded(npu, rows, view_width(plane));
    if (plane.type == ACL_FLOAT8_E4M3FN) rows = npu_clamp(npu, rows, -E4M3_MAX, E4M3_MAX);
    return npu_as(npu, plane.type, rows);
}

static struct view as_matrix(struct view heads) {
    return view_reshape(heads, SHAPE(heads.shape.sizes[0], heads.shape.sizes[1] * heads.shape.sizes[2]));
}

void kv_store(struct npu *npu, const struct device_kv *kv, int layer, struct view keys, struct view values) {
    const struct view *planes = kv->layer_planes[layer];
    const struct view slots = view_narrow(npu->slots, 0, 0, keys.shape.sizes[0]);
    if (kv->planes == PLANES_LATENT_ROPE) {
        values = view_narrow(keys, 2, kv->shape.value_size, kv->shape.key_size - kv->shape.value_size);
        keys = view_narrow(keys, 2, 0, kv->shape.value_size);
    }
    keys = fit(npu, keys, planes[0]);
    if (view_exists(planes[1])) values = fit(npu, values, planes[1]);

    if (kv->planes == PLANES_KEY_AND_VALUE && type_bytes(keys.type, 1) == 2 &&
        npu_prefers(npu, OPERATOR_ScatterPaKvCache, "keys and values are stored apart")) {
        LAUNCH(npu, ScatterPaKvCache, T(keys), T(view_split(planes[0], 0, PAGE_SIZE_TOKENS)), T(slots),
               T(values), T(view_split(planes[1], 0, PAGE_SIZE_TOKENS)), NULL, NULL, NULL, "Norm", "None",
               INTS(1, 1), INTS(0, 0));
        return;
    }
    for (int i = 0; i < 2 && view_exists(planes[i]); i++)
        LAUNCH(npu, ScatterNdUpdate, T(as_matrix(planes[i])), T(view_lift(slots, 1)),
               T(as_matrix(i ? values : keys)));
}

void npu_copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count) {
    const bool overlap = from_slot < to_slot + count && to_slot < from_slot + count;
    for (int i = 0; i < 2 * kv->layers; i++) {
        struct npu *npu = npu_begin_operation(device);
        const struct view plane = kv->layer_planes[i / 2][i % 2];
        if (!view_exists(plane)) continue;
        struct view from = view_narrow(plane, 0, from_slot, count);
        if (overlap) {
            const struct view apart = npu_temporary(npu, from.type, from.shape);
            npu_copy(npu, apart, from);
            from = apart;
        }
        npu_copy(npu, view_narrow(plane, 0, to_slot, count), from);
    }
}
