/* A quantized tensor over the arrays of one of the layouts. */
#pragma once

#include "checkpoint/quant/layer.h"
#include "checkpoint/quant/layouts.h"

enum { MAX_QUANT_BLOCK = 1 << 20 };

/* What a checkpoint's config says of one layer. */
struct recipe {
    enum layout_id layout;
    int bits;
    int block_rows, block_columns; /* that share a scale; 0 is all */
    bool microscaled;              /* its scales must be E8M0 */
    bool zero_points;
    bool zero_points_less_one; /* as GPTQ first stored them */
    const char *second_scales; /* the suffix of the blocks' scales, if the layout's are only the rows' */
    enum quant_input input;
    float input_scale, input_zero;
};

/* Checks the arrays' types and shapes before it allocates anything in proportion to them. The result is one
 * block of the heap, and needs the catalog and the cache to stay. */
struct tensor *coded_tensor_new(const struct stored_layer *layer, const struct recipe *recipe,
                                struct plane_cache *cache, ud_error *error);

/* Makes the input static, from the module's input_scale and, unless its suffix is NULL, its zero point. */
bool recipe_read_static_input(struct recipe *recipe, const struct stored_layer *layer,
                              const char *zero_suffix, ud_error *error);
