/* The operations that fill the Ascend device's table, and the objects that several of them share. */
#pragma once

#include "device/ascend/algebra.h"
#include "device/vision.h"

struct device_buffer {
    struct view rows;
};

struct device_vector {
    struct view narrow, wide; /* in the activations' type, and in float32 */
};

struct device_groups {
    struct view list; /* of counts */
    int rows;         /* in all the groups */
};

static inline struct view buffer_rows(const struct device_buffer *buffer, int rows) {
    return view_narrow(buffer->rows, 0, 0, rows);
}

/* Its rows as [rows][heads][size]. */
static inline struct view buffer_heads(const struct device_buffer *buffer, int rows, int size) {
    return view_split(buffer_rows(buffer, rows), 1, size);
}

/* For functions that make something: NULL and the error if there was a failure. */
static inline void *npu_made(struct npu *npu, void *made, ud_error *error) {
    return npu_take_failure(npu, error) ? made : NULL;
}

/* rows.c */
struct device_vector *npu_load_vector(struct device *device, const struct tensor *tensor, ud_error *error);
struct device_buffer *npu_new_buffer(struct device *device, int rows, int width, bool precise,
                                     ud_error *error);
void npu_write_rows(struct device *device, struct device_buffer *buffer, int rows, const float *values);
bool npu_read_rows(struct device *device, const struct device_buffer *buffer, int rows, float *values,
                   ud_error *error);
void npu_gather_rows(struct device *device, const struct device_buffer *in, const int32_t *chosen, int rows,
                     struct device_buffer *out);
void npu_copy_columns(struct device *device, int rows, int width, struct column_range from,
                      struct column_range to);
void npu_add_norm(struct device *device, int rows, const struct add_norm_op *op);
void npu_layer_norm(struct device *device, int rows, const struct layer_norm_op *op);
void npu_place_rows(struct device *device, int rows, const struct device_buffer *in,
                    struct device_buffer *out, int first);

/* matrix.c */
bool npu_load_matrix(struct device *device, const struct matrix_source *source, struct device_matrix **matrix,
                     ud_error *error);

/* linear.c */
void npu_embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
               float scale, struct device_buffer *out);
void npu_linear(struct device *device, int rows, const struct device_buffer *in,
                const struct device_matrix *matrix, struct device_buffer *out);
void npu_grouped_linear(struct device *device, const struct device_groups *groups,
                        const struct device_buffer *in, const struct device_matrix *matrix,
                        struct device_buffer *out);
void npu_mlp(struct device *device, int rows, const struct mlp_op *op);

/* activation.c: each row of `both` is a gate and then an up. */
void npu_activate(struct npu *npu, struct activation activation, struct view both, struct view out);
void npu_gelu(struct device *device, int rows, enum gelu_kind kind, struct device_buffer *buffer);

/* kv.c */
size_t npu_page_bytes(const struct device *device, const struct kv_layout *layout);
struct device_kv *npu_new_kv(struct device *device, const struct kv_layout *layout, int pages,
                             ud_error *error);
void npu_copy_kv(struct device *device, struct device_kv *kv, int from_slot, int to_slot, int count);

/* split.c */
void npu_split_qkv(struct device *device, const struct batch *batch, const struct split_qkv_op *op);
void npu_split_latent(struct device *device, const struct batch *batch, const struct split_latent_op *op);
void npu_rotate_patches(struct device *device, int rows, int heads, const struct device_buffer *angles,
                        struct device_buffer *qkv);

/* attention.c */
void npu_attention(struct device *device, const struct batch *batch, const struct attention_op *op);

/* patches.c */
void npu_attend_patches(struct device *device, const struct patch_attention_op *op);

/* route.c */
struct device_routes {
    int top_k;
    struct view experts, weights, places; /* [row * top_k]; a place is a row of the permuted buffer */
    struct view row_numbers;              /* 0, 1, 2 and so on */
};

struct device_routes *npu_new_routes(struct device *device, int pairs, ud_error *error);
void npu_write_routes(struct device *device, struct device_routes *routes, int rows, int top_k,
                      const int32_t *experts, const float *weights);
bool npu_read_routes(struct device *device, const struct device_routes *routes, int rows, int32_t *experts,
                     float *weights, ud_error *error);
void npu_route(struct device *device, int rows, const struct device_buffer *logits,
               const struct routing *routing, const struct device_vector *selection_bias,
               struct device_routes *routes);

/* One of the routes' arrays, as [rows][top_k]. */
static inline struct view routes_view(const struct device_routes *routes, struct view array, int rows) {
    return view_reshape(array, SHAPE(rows, routes->top_k));
}

/* permute.c */
struct device_groups *npu_new_groups(struct device *device, int count, ud_error *error);
void npu_write_groups(struct device *device, struct device_groups *groups, const int64_t *list,
                      enum group_list_kind kind);
bool npu_read_groups(struct device *device, const struct device_groups *groups, int64_t *counts,
                     ud_error *error);
void npu_permute(struct device *device, int rows, const struct device_buffer *in,
                 struct device_routes *routes, struct device_buffer *out, struct device_groups *groups);
void npu_combine(struct device *device, int rows, const struct combine_op *op);

/* tokens.c */
void npu_begin_step(struct device *device, const struct batch *batch);
struct device_picks *npu_new_picks(struct device *device, int count, ud_error *error);
void npu_pick_tokens(struct device *device, int rows, const struct device_buffer *logits,
                     struct device_picks *picks, int first);
void npu_send_picks(struct device *device, struct device_picks *picks, int count);
bool npu_read_picks(struct device *device, struct device_picks *picks, int32_t *tokens, ud_error *error);

/* limits.c */
bool npu_measure_limits(struct device *device, enum dtype weights, struct device_limits *limits,
                        ud_error *error);
