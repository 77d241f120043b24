/* A matrix is cut into bands of outputs, which are what threads share out. A band is one panel of one part
 * or, with an activation, BAND columns of the gate and then the same of the up.
 *
 * Each panel lies in the memory of the thread that packed it, so a thread's share is mostly one stream. On
 * several NUMA nodes, every group's bands are cut into as many slices, each stored on its node. */
#pragma once

#include "device/cpu/internal.h"

/* How one group of one part takes its input rows. */
struct part_input {
    int owner; /* the first part that takes them in the same form */
    const int32_t
        *sources; /* for each place of the padded depth, a column or -1; NULL if they are in order */
    struct rounding rounding; /* of static inputs */
};

struct matrix_part {
    const struct matmul_kernel *floats; /* NULL if it is quantized */
    struct code_layout codes;
    int columns, tile_rows; /* of either kernel */

    int rows, first_output, first_band;
    int band_panels, earlier_panels; /* in a band: its own, and those of other parts before them */
    size_t panel_bytes;              /* unless one is compact */
    float *bias;                     /* [group_count][rows, in whole bands], or NULL */

    struct part_input *inputs; /* [group_count] */
    bool owns_input;           /* in some group */

    struct lent_part *lent; /* NULL if it is packed; see lent.h */
};

struct device_matrix {
    struct activation activation;
    int group_count, part_count, band_count, band_panels;
    int depth;
    struct matrix_part parts[MAX_MATRIX_PARTS];
    struct byte_range *panels; /* [group_count][band_count][band_panels], and an empty one */
};

static inline struct byte_range *band_panels(const struct device_matrix *matrix, int group, int band) {
    return matrix->panels + ((size_t)group * matrix->band_count + band) * matrix->band_panels;
}

static inline struct byte_range *part_panel(const struct device_matrix *matrix,
                                            const struct matrix_part *part, int group, int panel) {
    return band_panels(matrix, group, part->first_band + panel / part->band_panels) + part->earlier_panels +
           panel % part->band_panels;
}

static inline bool is_compact(const struct matrix_part *part, const struct byte_range *panel) {
    return panel->size < part->panel_bytes;
}

static inline int slice_start(const struct device_matrix *matrix, int slices, int slice) {
    return (int)DIV_UP((int64_t)matrix->band_count * slice, slices);
}

static inline int slice_of_band(const struct device_matrix *matrix, int slices, int band) {
    return (int)((int64_t)band * slices / matrix->band_count);
}

static inline float *part_bias(const struct matrix_part *part, int group, int panel) {
    return part->bias ? part->bias + (size_t)group * ROUND_UP(part->rows, BAND) + panel * part->columns
                      : NULL;
}
