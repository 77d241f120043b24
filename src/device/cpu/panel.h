/* Moves weights into and out of the panels that kernels.h describes. */
#pragma once

#include "device/cpu/kernels.h"

size_t panel_bytes(const struct panel_layout *layout, int depth);

/* `weights` is [layout->columns][depth], in the layout's type; or for pair runs, as many words. */
void panel_pack(const struct panel_layout *layout, void *panel, const void *weights, int depth);

/* The rows that become a panel's columns. The last is repeated if they are too few. */
struct panel_rows {
    const char *first;
    size_t stride;
    int count;
};

void panel_pack_rows(const struct panel_layout *layout, void *panel, struct panel_rows rows, int depth);

void panel_read_column(const struct panel_layout *layout, const void *panel, int column, int depth,
                       float *out);
