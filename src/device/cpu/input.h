/* Turns rows of floats into what a matrix part's kernel reads: first as the format's scheme rounds them, then
 * in the order of the codes, and last in the kernel's carrier. */
#pragma once

#include "device/cpu/matrix.h"

/* Settles how a group of a part takes its rows, after the parts before it. */
bool input_plan(struct device_matrix *matrix, int index, const struct matrix_source *source,
                struct arena *arena, ud_error *error);

/* Of a prepared row. It is 0 if the kernel reads the floats where they are. */
size_t input_stride(const struct matrix_part *part, int width);

size_t input_scratch_bytes(const struct matrix_part *part);

void input_prepare(const struct matrix_part *part, const struct part_input *input, const float *row,
                   int width, float *scratch, char *out);

/* Whether each band of a row can be prepared without the others. */
bool input_takes_bands(const struct matrix_part *part, const struct part_input *input);

/* Prepares `count` columns from `first`, in several rows, and spoils `bands`. */
void input_prepare_bands(const struct matrix_part *part, const struct part_input *input, float (*bands)[BAND],
                         int rows, int first, int count, char *out, size_t out_stride);
