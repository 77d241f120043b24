#include "device/cpu/panel.h"

/* Packing goes in slices of the depth, so that the lines being filled stay in the first-level cache. */
enum { SLICE = 128 };

size_t panel_bytes(const struct panel_layout *layout, int depth) {
    if (layout->pair_runs) depth = pair_run_words(depth);
    return (size_t)ROUND_UP(depth, layout->depth_group) * layout->columns * dtype_size(layout->dtype);
}

/* Where a column's first weight is. Weight k follows it by k / group * group * columns + k % group. */
static size_t column_start(const struct panel_layout *layout, int column) {
    int half = layout->columns / 2;
    int lane = layout->paired_halves ? column % half * 2 + column / half : column;
    return (size_t)lane * layout->depth_group;
}

ALWAYS_INLINE void scatter(char *out, size_t out_step, const char *in, int count, size_t item_size) {
#pragma GCC unroll 4
    for (int i = 0; i < count; i++) memcpy(out + i * out_step, in + i * item_size, item_size);
}

void panel_pack(const struct panel_layout *layout, void *panel, const void *weights, int depth) {
    size_t size = dtype_size(layout->dtype), group_bytes = size * layout->depth_group;
    size_t step = group_bytes * layout->columns;
    int groups = depth / layout->depth_group;
    for (int first = 0; first < groups; first += SLICE) {
        for (int column = 0; column < layout->columns; column++) {
            char *out = (char *)panel + column_start(layout, column) * size + first * step;
            const char *in = (const char *)weights + (size_t)column * depth * size + first * group_bytes;
            if (group_bytes == 2)
                scatter(out, step, in, MIN(SLICE, groups - first), 2);
            else
                scatter(out, step, in, MIN(SLICE, groups - first), 4);
        }
    }

    size_t left_over = (size_t)(depth % layout->depth_group) * size;
    for (int column = 0; left_over && column < layout->columns; column++) {
        char *out = (char *)panel + column_start(layout, column) * size + groups * step;
        memset(out, 0, group_bytes);
        memcpy(out, (const char *)weights + (size_t)(column + 1) * depth * size - left_over, left_over);
    }
}

void panel_read_column(const struct panel_layout *layout, const void *panel, int column, int depth,
                       float *out) {
    size_t start = column_start(layout, column), group = layout->depth_group;
    for (size_t first = 0; first < (size_t)depth; first += group)
        for (size_t i = 0; i < group && first + i < (size_t)depth; i++)
            out[first + i] = dtype_get(layout->dtype, panel, start + first * layout->columns + i);
}
