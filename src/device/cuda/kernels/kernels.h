/* The kernels, as the module's C sees them. A launch queues its work, and returns the runtime's verdict. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/dtype.h"
#include "checkpoint/experts_config.h"
#include "device/draw.h"

#ifdef __cplusplus
extern "C" {
#endif

struct launcher {
    cudaStream_t stream;
    bool overlaps; /* a kernel may start, and fetch its weights, while the one before it runs */
    int processors;
};

/* A row is padded with zeros to a multiple of this, and no kernel writes there. Products rely on both. */
enum { ROW_MULTIPLE = 128 };

struct card_rows {
    void *data;
    int width, stride; /* in elements */
    enum dtype dtype;
};

/* ---- A step's batch ---- */

enum { NO_TREE = 1 << 30 };

struct step_sequence {
    int first_row, row_count;
    int first_page;    /* in the step's lists */
    int first_key_row; /* where there is no cache */
    int tree_start;    /* or NO_TREE */
};

/* Every address depends only on the counts, so a graph serves any batch that has the same. */
struct step_view {
    int rows, sequence_count;
    const int32_t *const *picks; /* holds the address of the earlier step's */
    const struct step_sequence *sequences;
    const int32_t *tokens, *indices, *slots;
    const int32_t *path_starts; /* where each row's path lies in the lists */
    const int32_t *lists;
};

/* ---- rows.cu ---- */

struct norm_call {
    struct card_rows residual, delta, out; /* `delta` may have no data */
    const float *weight, *bias;            /* padded like rows */
    float delta_scale, epsilon, gain;
};

cudaError_t launch_embed(const struct launcher *on, const struct step_view *step, struct card_rows table,
                         int table_rows, float scale, struct card_rows out);
cudaError_t launch_gather_rows(const struct launcher *on, struct card_rows in, const int32_t *host_chosen,
                               int rows, struct card_rows out);
/* Both start at their first column. */
cudaError_t launch_copy_columns(const struct launcher *on, int rows, struct card_rows from,
                                struct card_rows to);
cudaError_t launch_add_norm(const struct launcher *on, int rows, const struct norm_call *call);

/* ---- product.cu ---- */

/* A matrix is cut into panels of outputs, and those along the depth into chunks, each of which meets
 * CHUNK_BYTES of an input row. */
enum { PANEL = 16, HALF_PANEL = 8, CHUNK_BYTES = 256, CHUNK_VALUES = CHUNK_BYTES / 2 };

/* The first two lie row by row, as cuBLASLt takes them. The others are codes in the order in which a warp
 * reads them (see code_place), and become scale * level + offset in registers. */
enum weight_form {
    FORM_FLOATS,
    FORM_INT8,    /* inputs are int8 too */
    FORM_NIBBLES, /* level + 8 */
    FORM_E2M1,
    FORM_BYTES, /* signed levels */
    FORM_E4M3,
    FORM_COUNT,
};

/* round(x / scale + zero). With no scale, each row takes its largest magnitude over 127. */
struct int8_rounding {
    float scale, zero;
};

struct packed_matrix {
    enum weight_form form;
    enum dtype dtype;            /* of floats, of the codes' scales, and of inputs */
    int outputs, panels, chunks; /* of each group */
    int run;                     /* columns that share a scale: 16, 32, 64 or 128 */

    /* A panel's two halves then make one output: gate and up, or with no activation two terms of a sum. */
    bool paired;
    struct activation activation;

    struct int8_rounding rounding;

    /* Scales of codes are [panel][chunk][run][row of a half][half][scale, offset]. Those of int8 are floats:
     * for each half, its rows' scales, and then what the inputs' zero takes from their outputs. */
    char *weights;
    void *scales;
    float *bias; /* for each row of a panel, or NULL */
};

/* The bit at which a code lies in its panel's chunk. A lane holds 8 of every 32 columns, for a row in each
 * half, and finds neighbours 16 bits apart: the nibbles of lane 0's first word are row 0's columns 0, 2, 4,
 * 6, 1, 3, 5 and 7. */
static inline int code_place(int bits, int row, int column) {
    const int lane = row % HALF_PANEL * 4 + column / 8 % 4, per_word = 32 / bits;
    const int own = (row / HALF_PANEL * 4 + column / 32) * 8 + column % 8, word = own / per_word;
    return ((word / 4 * 32 + lane) * 4 + word % 4) * 32 + own % per_word / 2 * bits + own % 2 * 16;
}

/* Rows that one block multiplies by one group. */
struct row_tile {
    int group, first, count;
};

/* Tiles of the first two sizes stream the weights once; the last is for when arithmetic is the limit. */
enum { THIN_ROWS = 8, MEDIUM_ROWS = 16, WIDE_ROWS = 64 };

struct product_call {
    struct packed_matrix matrix;
    struct card_rows in, out;
    const float *row_scales; /* of int8 inputs */
    int rows, tile_rows, tile_count;
    const struct row_tile *tiles; /* of experts; NULL cuts the rows evenly */
    int heads, in_part, out_part; /* a row's columns for each head */
};

cudaError_t launch_product(const struct launcher *on, const struct product_call *call);
/* Makes outputs of the sums that cuBLASLt left, with a column for each row of a panel. They are int32 for
 * FORM_INT8. */
cudaError_t launch_finish(const struct launcher *on, const struct product_call *call, struct card_rows sums);
/* Writes a matrix of codes as FORM_FLOATS. */
cudaError_t launch_expand(const struct launcher *on, const struct packed_matrix *matrix, void *floats);

/* ---- inputs.cu ---- */

/* Each of a row's `parts` gives `depth` columns, in `order` if there is one, and is padded. */
cudaError_t launch_arrange(const struct launcher *on, int rows, struct card_rows in, int parts, int depth,
                           const int32_t *order, struct card_rows out);
cudaError_t launch_round_to_int8(const struct launcher *on, int rows, struct card_rows in,
                                 struct int8_rounding rounding, int8_t *out, int out_stride, float *scales);

/* ---- split.cu, attention.cu ---- */

/* Heads side by side, in rows or in the slots of a cache. */
struct head_rows {
    void *data;
    enum dtype dtype;
    int stride, head_stride; /* in elements */
    bool by_slot;
};

struct head_move {
    struct head_rows from, to;
    int heads, size;
    const float *norm; /* or NULL */
    int rotary_size;
};

struct split_call {
    struct step_view step;
    struct head_move moves[3];
    struct card_rows angles;
    float epsilon;
    bool interleaved;
};

cudaError_t launch_split(const struct launcher *on, const struct split_call *call);
cudaError_t launch_copy_slots(const struct launcher *on, char *cache, int layers, size_t layer_bytes,
                              size_t slot_bytes, int from, int to, int count);

struct attention_call {
    struct step_view step;
    struct head_rows queries, keys, values, out;
    int heads, kv_heads, key_size, value_size;
    int page_size, window;
    float scale;
    const float *sinks;             /* or NULL */
    struct card_rows relative_bias; /* may have no data */
    int grid_height, grid_width;

    int splits;      /* of each query's keys, among blocks */
    float *partials; /* with more than one */
};

/* Sets `splits`, and returns the bytes that `partials` needs. */
size_t attention_plan(const struct launcher *on, struct attention_call *call);
cudaError_t launch_attention(const struct launcher *on, const struct attention_call *call);

/* ---- experts.cu ---- */

struct card_routes {
    int top_k;
    int32_t *experts, *places;
    float *weights;
};

struct card_groups {
    int count;
    int32_t *starts; /* and one more */
    struct row_tile *tiles;
    int tile_rows, tile_count; /* the last tiles may be empty */
};

struct combine_call {
    struct card_routes routes;
    struct card_rows expert_rows, shared, shared_gate, out; /* the middle two may have no data */
};

cudaError_t launch_route(const struct launcher *on, int rows, struct card_rows logits,
                         const struct routing *routing, const float *bias, struct card_routes routes);
cudaError_t launch_permute(const struct launcher *on, int rows, struct card_rows in,
                           struct card_routes routes, struct card_rows out, struct card_groups groups);
/* For starts that came from the host. */
cudaError_t launch_cut_tiles(const struct launcher *on, struct card_groups groups);
cudaError_t launch_combine(const struct launcher *on, int rows, const struct combine_call *call);

/* ---- vision.cu ---- */

/* x * sigmoid(slope * x * (1 + cubic * x^2)), or with no slope the exact GELU. */
struct gelu_curve {
    float slope, cubic;
};

#define GELU_TANH_SLOPE 1.5957691216f
#define GELU_TANH_CUBIC 0.044715f

cudaError_t launch_layer_norm(const struct launcher *on, int rows, const struct norm_call *call);
cudaError_t launch_gelu(const struct launcher *on, int count, struct card_rows rows, struct gelu_curve curve);
/* Writes the call's relative bias. `first_query` is its first row's place in the grid. */
cudaError_t launch_relative_terms(const struct launcher *on, const struct attention_call *call,
                                  int first_query, struct card_rows offsets);

/* ---- sample.cu ---- */

/* With no rules, each row takes its largest logit. */
cudaError_t launch_draw(const struct launcher *on, int rows, struct card_rows logits,
                        const struct draw_rule *host_rules, int32_t *tokens);

/* ---- probes.cu ---- */

/* The compute capability, times ten, for which the code that this card runs was written. */
cudaError_t kernels_built_for(int *capability);

/* Values within +-1. A card multiplies zeros faster than it does real data. */
cudaError_t launch_fill_noise(const struct launcher *on, void *data, enum dtype dtype, size_t count);
cudaError_t launch_read_all(const struct launcher *on, void *data, size_t bytes);

#ifdef __cplusplus
}
#endif
