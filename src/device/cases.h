/* Operations at particular shapes: what a model will ask of a device, known before anything is loaded. Each
 * can be tried on the device and compared with the CPU. */
#pragma once

#include "checkpoint/quant/format.h"
#include "device/device.h"

enum op_kind {
    OP_EMBED,
    OP_GATHER_ROWS,
    OP_ADD_NORM,
    OP_LINEAR, /* by heads and by experts too */
    OP_ATTENTION,
    OP_SPLIT_QKV,
    OP_SPLIT_LATENT,
    OP_COPY_KV,
    OP_ROUTE,
    OP_PERMUTE, /* and combine, which undoes it */
    OP_PICK_TOKENS,
    OP_KIND_COUNT,
};

struct matrix_case {
    enum matrix_use use;
    int part_rows[MAX_MATRIX_PARTS]; /* 0 after the last */
    int columns, group_count;
    struct quant_format formats[MAX_MATRIX_PARTS]; /* with no name where a part is not quantized */
    bool reordered;                                /* its codes have a column order */
    enum dtype dtype;
    bool biased;
    struct activation activation;
    bool precise; /* its output buffer is */
};

/* Only the fields of its kind are set. */
struct op_case {
    enum op_kind kind;
    int instances; /* of a matrix: how many the model has */
    struct matrix_case matrix;
    int width;
    bool biased;

    struct head_shape heads;
    bool head_norms, interleaved, sinks;
    int rotary_size, window;
    int query_head_size; /* of latent attention, before keys are absorbed */

    struct routing routing;
    bool shared, shared_gate;
};

/* {0} is an empty one. */
struct case_list {
    struct op_case *cases;
    size_t count, capacity;
};
