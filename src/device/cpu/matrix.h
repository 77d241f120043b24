#pragma once

#include "device/cpu/internal.h"

/* With an activation, each panel holds half its columns of gate and then the same columns of up, so that one
 * tile has all that the activation needs. */
struct device_matrix {
    const struct matmul_kernel *kernel;
    struct activation activation;
    int group_count;
    int outputs, depth;
    int panel_count, panel_outputs; /* in each group */
    size_t panel_bytes;
    char *panels; /* [group_count][panel_count] */
    float *bias;  /* [group_count][panel_count][columns], or NULL */
};
