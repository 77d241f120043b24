/* The tensors in which writers store one quantized matrix. docs/quantization.md lists the same. */
#pragma once

#include "checkpoint/quant/format.h"
#include "checkpoint/quant/plane.h"

enum layout_id {
    LAYOUT_INT8,
    LAYOUT_PACKED_INT,
    LAYOUT_FP8,
    LAYOUT_BLOCK_FP8,
    LAYOUT_PACKED_MXFP4,
    LAYOUT_GPT_OSS_MXFP4,
    LAYOUT_MODELSLIM_STATIC,
    LAYOUT_MODELSLIM_INT4,
    LAYOUT_MODELSLIM_MXFP4,
    LAYOUT_AWQ,
    LAYOUT_GPTQ,
    LAYOUT_COUNT,
};

/* A suffix that starts with a dot follows the module's name, and any other the weight's. */
struct array_layout {
    const char *suffix;
    const char *type; /* in safetensors; NULL is any that a scale can have */
    struct plane_order order;
};

struct layout {
    struct array_layout codes, scales, zero_points;
    const char *groups; /* the suffix of an optional tensor with each column's group */
    enum quant_codes kind;

    bool byte_each;       /* a code takes a byte, however few its bits */
    bool twos_complement; /* rather than offset by half the range */
    bool split_blocks;    /* each block of codes is an axis of the stored shape */
    bool includes_input;  /* each scale has been multiplied by the input's */
};

extern const struct layout layouts[LAYOUT_COUNT];
