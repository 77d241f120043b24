/* Moves quantized weights into and out of the panels that code_kernels.h describes. */
#pragma once

#include "device/cpu/kernels.h"

struct code_layout code_layout_choose(const struct cpu_kernels *kernels, const struct quant_format *format,
                                      int depth);

/* Of one unit of one column: weight = scale * (level - zero_point) - minimum. */
struct unit_scales {
    float scale, minimum;
    uint8_t zero_point;
};

static inline int padded_depth(const struct code_layout *layout) {
    return layout->runs * layout->run;
}

/* The column of the codes that is at a place of the padded depth, or -1. */
int code_layout_column(const struct code_layout *layout, int place);

size_t code_panel_scale_bytes(const struct code_layout *layout);

/* `rows` holds a quant_row for each of the panel's columns. The panel must be zero. */
void code_panel_pack(const struct code_layout *layout, char *panel, void *rows);

struct unit_scales code_panel_scales(const struct code_layout *layout, const char *panel, int unit,
                                     int column);

/* The weights of one column, exactly. `sources` is NULL, or where each place of the padded depth goes. */
void code_panel_read_column(const struct code_layout *layout, const char *panel, int column,
                            const int32_t *sources, float *out);

/* Whether the kernel's `multiply` reads the chunks as they are. */
static inline bool is_stored_unpacked(const struct code_layout *layout) {
    return layout->bits == 8 && layout->carrier != CARRIER_FLOAT;
}

/* Whether so many rows have the panel's codes unpacked first. */
static inline bool code_panel_unpacks(const struct code_layout *layout, int rows) {
    return !is_stored_unpacked(layout) && rows > layout->kernel->packed_rows;
}

size_t code_panel_scratch_bytes(const struct code_layout *layout);

/* Readies `tile`, which points at a panel, for `rows` rows in all, and returns what multiplies them. */
tile_function *code_panel_open(const struct code_layout *layout, struct tile *tile, int rows, char *scratch);
