#pragma once

#include "device/cpu/internal.h"

/* With an activation, each panel holds half its columns of gate and then the same columns of up, so that one
 * tile has all that the activation needs. */
struct device_matrix {
    const struct matmul_kernel *kernel;
    enum activation activation;
    int outputs, depth;
    int panel_count, panel_outputs;
    size_t panel_bytes;
    char *panels;
    float *bias; /* [panel_count][columns], or NULL */
};
