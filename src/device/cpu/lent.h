/* Weights that stay in their owner's arrays. A thread packs each panel just before it multiplies by it, or
 * for a few rows transposes it in registers. So the result has the bits of a packed matrix's, and nothing
 * outlives the product. */
#pragma once

#include "device/cpu/matrix.h"

/* Notes where one group is, in place of packing it. */
bool lent_load(struct cpu_device *cpu, struct device_matrix *matrix, const struct matrix_source *source,
               ud_error *error);

/* Multiplies `rows` rows by one panel. The tile comes with its input, depth and output. */
void lent_multiply(const struct cpu_device *cpu, const struct matrix_part *part, int group, int panel,
                   struct tile tile, int rows, int thread);
