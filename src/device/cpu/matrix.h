/* A matrix is cut into bands of outputs, which are what threads share out, and are stored in order. A band is
 * one panel of one part or, with an activation, BAND columns of the gate and then the same of the up. */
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
    int band_panels;
    size_t offset, band_stride, panel_bytes; /* within a group */
    float *bias;                             /* [group_count][rows, in whole bands], or NULL */

    struct part_input *inputs; /* [group_count] */
    bool owns_input;           /* in some group */
};

struct device_matrix {
    struct activation activation;
    int group_count, part_count, band_count;
    int depth;
    struct matrix_part parts[MAX_MATRIX_PARTS];
    size_t group_bytes;
    char *panels;
};

static inline char *part_panel(const struct device_matrix *matrix, const struct matrix_part *part, int group,
                               int panel) {
    return matrix->panels + group * matrix->group_bytes + part->offset +
           panel / part->band_panels * part->band_stride + panel % part->band_panels * part->panel_bytes;
}

static inline float *part_bias(const struct matrix_part *part, int group, int panel) {
    return part->bias ? part->bias + (size_t)group * ROUND_UP(part->rows, BAND) + panel * part->columns
                      : NULL;
}
