/* Packs one group of a matrix, on every thread, straight from the checkpoint. */
#pragma once

#include "device/cpu/matrix.h"

/* The parts' inputs and biases are settled before this. */
bool packing_run(struct cpu_device *cpu, const struct device_matrix *matrix,
                 const struct matrix_source *source, ud_error *error);
