/* Operations at particular shapes: what a model will ask of a device, known before anything is loaded. Each
 * can be tried on the device and compared with the CPU. */
#pragma once

#include "checkpoint/quant/format.h"
#include "device/device.h"

enum op_kind {
    OP_EMBED,
    OP_GATHER_ROWS,
    OP_COPY_COLUMNS,
    OP_ADD_NORM,
    OP_LINEAR, /* by heads and by experts too */
    OP_ATTENTION,
    OP_SPLIT_QKV,
    OP_SPLIT_LATENT,
    OP_COPY_KV,
    OP_ROUTE,
    OP_PERMUTE, /* and combine, which undoes it */
    OP_VISION,
    OP_PICK_TOKENS,
    OP_FUSED_MLP, /* these two only save time, so a model can do without them */
    OP_REPLAY,
    OP_KIND_COUNT,
};

/* The operations of vision.h, and the forms of each. */
enum vision_form {
    VISION_LAYER_NORM,
    VISION_GELU,
    VISION_PLACE_ROWS,
    VISION_ROTATE,
    VISION_ATTEND,
    VISION_ATTEND_GRID,
    VISION_ATTEND_WINDOWS,
};

enum { CASE_TEXT_SIZE = 160 };

struct matrix_case {
    struct quant_format formats[MAX_MATRIX_PARTS]; /* with no name where a part is not quantized */
    enum matrix_use use;
    int part_rows[MAX_MATRIX_PARTS]; /* 0 after the last */
    int columns, group_count;
    enum dtype dtype;
    struct activation activation;
    bool reordered; /* its codes have a column order */
    bool biased;
    bool precise; /* its output buffer is */
};

/* Only the fields of its kind are set. */
struct op_case {
    enum op_kind kind;
    int instances; /* of a matrix: how many the model has */
    struct matrix_case matrix;
    int width;
    bool biased, scaled;
    bool shared, shared_gate; /* of combine */

    struct head_shape heads;
    bool tree; /* the rows form draft trees */
    bool head_norms, interleaved, sinks;
    int rotary_size, window;
    int query_head_size; /* of latent attention, before keys are absorbed */

    struct routing routing;
    enum vision_form vision;
};

/* In the order of their kinds. {0} is an empty one. */
struct case_list {
    struct op_case *cases;
    size_t count, capacity;
};

/* A case that is already there only adds its instances. */
bool case_list_add(struct case_list *list, const struct op_case *op, ud_error *error);
void case_list_free(struct case_list *list);

/* Adds every operation of the device table, at small shapes, for weights of one type. */
bool case_list_add_survey(struct case_list *list, enum dtype dtype, ud_error *error);

/* For people, such as "attention, 9/3 heads of 64, window 512". */
void case_describe(const struct op_case *op, char text[CASE_TEXT_SIZE]);

/* Of the first group. */
struct matrix_case matrix_case_of(const struct matrix_source *source);

/* Whatever their column orders, which the first group does not tell. */
bool matrix_cases_alike(const struct matrix_case *a, const struct matrix_case *b);

bool matrix_case_is_quantized(const struct matrix_case *matrix);

/* Of all its parts and groups. */
double matrix_case_rows(const struct matrix_case *matrix);

/* With quantized parts packed as tightly as their formats allow. */
double matrix_case_bytes(const struct matrix_case *matrix);
