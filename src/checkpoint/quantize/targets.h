/* The schemes that a float checkpoint can be quantized to. */
#pragma once

#include "checkpoint/quant/format.h"

enum { MAX_REACHES = 6 };

struct quant_target {
    struct quant_format format; /* whose name is the flag's value */

    /* The levels. They are `unit` apart up to `dense_until`, and twice as far with each doubling from there.
     */
    float lowest, highest, unit, dense_until;

    /* Each candidate for a block's scale maps its largest weight to one of these levels, which may lie beyond
     * the last. A 0 ends the list. */
    float reaches[MAX_REACHES];

    int calibration_tokens; /* 0 needs no calibration */
    int rank;               /* directions of the input along which rounding errors are cancelled */
    float smoothing;        /* the power of an input's relative size that moves into its column */
    float greatest_factor;  /* beyond which a column would only coarsen the others that share its scale */

    /* How compressed-tensors stores it: the format, and the codes' suffix and type. */
    struct {
        const char *format, *suffix, *type;
        int bits_per_element;
    } stored;
};

/* NULL if the name is not that of a target. */
const struct quant_target *quant_target_find(const char *name);

#define QUANT_TARGET_NAMES "w8a8_int8, w4a8_int8, mxfp8 or mxfp4"
