#include "device/cpu/panel.h"

#include "device/cpu/zip.h"

size_t panel_bytes(const struct panel_layout *layout, int depth) {
    if (layout->pair_runs) depth = pair_run_words(depth);
    return (size_t)ROUND_UP(depth, layout->depth_group) * layout->columns * dtype_size(layout->dtype);
}

/* Where a column's first weight is. Weight k follows it by k / group * group * columns + k % group. */
static size_t column_start(const struct panel_layout *layout, int column) {
    int half = layout->columns / 2;
    int lane = !layout->paired_halves ? column : column < half ? 2 * column : 2 * (column - half) + 1;
    return (size_t)lane * layout->depth_group;
}

/* An item is a depth group. A line of each row is used up at once, since rows often share a cache set. */
ALWAYS_INLINE void pack_lines(size_t item_bytes, const char *const lanes[], int columns, size_t bytes,
                              char *out) {
    const size_t step = item_bytes * columns;
    for (size_t line = 0; line < bytes; line += CACHE_LINE)
        for (int lane = 0; lane < columns; lane += VECTOR_BYTES / (int)item_bytes)
#pragma GCC unroll 4
            for (size_t at = line; at < line + CACHE_LINE; at += VECTOR_BYTES)
                zip_rows(item_bytes, lanes + lane, at, out + at * columns + lane * item_bytes, step);
}

void panel_pack_rows(const struct panel_layout *layout, void *panel, struct panel_rows rows, int depth) {
    const size_t size = dtype_size(layout->dtype), item_bytes = size * layout->depth_group;
    const size_t bytes = depth * size, whole = bytes / CACHE_LINE * CACHE_LINE;
    const char *lanes[MAX_PANEL_COLUMNS];
    for (int lane = 0; lane < MAX_PANEL_COLUMNS; lane++) {
        const int column = layout->paired_halves ? lane / 2 + lane % 2 * (layout->columns / 2) : lane;
        lanes[lane] = rows.first + MIN(column, rows.count - 1) * rows.stride;
    }

    if (layout->pack_lines)
        layout->pack_lines(lanes, whole, panel);
    else if (item_bytes == 2)
        pack_lines(2, lanes, layout->columns, whole, panel);
    else
        pack_lines(4, lanes, layout->columns, whole, panel);

    char *out = (char *)panel + whole * layout->columns;
    for (size_t at = whole; at < bytes; at += item_bytes)
        for (int lane = 0; lane < layout->columns; lane++, out += item_bytes) {
            memset(out, 0, item_bytes);
            memcpy(out, lanes[lane] + at, MIN(item_bytes, bytes - at));
        }
}

void panel_pack(const struct panel_layout *layout, void *panel, const void *weights, int depth) {
    const size_t stride = depth * dtype_size(layout->dtype);
    panel_pack_rows(layout, panel, (struct panel_rows){weights, stride, layout->columns}, depth);
}

void panel_read_column(const struct panel_layout *layout, const void *panel, int column, int depth,
                       float *out) {
    size_t start = column_start(layout, column), group = layout->depth_group;
    for (size_t first = 0; first < (size_t)depth; first += group)
        for (size_t i = 0; i < group && first + i < (size_t)depth; i++)
            out[first + i] = dtype_get(layout->dtype, panel, start + first * layout->columns + i);
}
