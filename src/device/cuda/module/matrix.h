/* A matrix on the card, and how its rows are packed. kernels.h describes the layouts. */
#pragma once

#include "checkpoint/quant/format.h"
#include "device/cuda/module/gpu.h"

struct device_matrix {
    struct packed_matrix packed;
    enum matrix_use use;
    int depth, groups;
    bool precise;   /* each weight is the sum of a pair */
    int32_t *order; /* on the card: the input column for each of the codes'; or NULL */
};

static inline bool form_is_coded(enum weight_form form) {
    return form >= FORM_NIBBLES;
}

static inline int form_bits(enum weight_form form) {
    return form == FORM_FLOATS ? 16 : form == FORM_NIBBLES || form == FORM_E2M1 ? 4 : 8;
}

static inline int chunk_columns(enum weight_form form) {
    return form == FORM_INT8 ? CHUNK_BYTES : CHUNK_VALUES;
}

static inline int padded_depth(const struct packed_matrix *matrix) {
    return matrix->chunks * chunk_columns(matrix->form);
}

static inline size_t panel_weight_bytes(const struct packed_matrix *matrix) {
    return (size_t)PANEL * padded_depth(matrix) * form_bits(matrix->form) / 8;
}

static inline size_t panel_scale_bytes(const struct packed_matrix *matrix) {
    if (form_is_coded(matrix->form))
        return (size_t)PANEL * padded_depth(matrix) / matrix->run * 2 * sizeof(uint16_t);
    return matrix->form == FORM_INT8 ? PANEL * 2 * sizeof(float) : 0;
}

/* ---- forms.c ---- */

/* Sets the form and its run. Returns the order of the codes' columns, if they have one. */
const int32_t *form_choose(struct gpu *gpu, const struct matrix_source *source, struct packed_matrix *matrix);

/* These write a row of `panels`, which are on the host and start as zeros. */
void form_pack_floats(const struct packed_matrix *panels, int row, const void *values, int depth);
void form_pack_codes(const struct packed_matrix *panels, int row, const struct quant_format *format,
                     struct quant_row codes, int depth);
