/* What the layers of one forward pass work on. The buffers are shared by all layers, and are NULL where the
 * model has no use for them.
 *
 * Over ranks, the stream holds the rows of this rank's attention group, with all their columns. A matrix that
 * is cut gives each rank some columns, and a gather makes the rows whole again: four times in a block. */
#pragma once

#include "checkpoint/config.h"
#include "layers/loader.h"
#include "layers/moe/dispatcher.h"

struct pass {
    struct device *device;
    const struct model_config *config;
    struct model_ranks ranks;
    struct mesh mesh;
    struct share layers;     /* of this stage */
    struct head_shape heads; /* of this rank */
    struct device_kv *cache;
    struct arena arena;

    struct device_buffer *residual; /* the stream that every block adds to */
    /* A half-block's input, and its output that is yet to be added. They are one buffer, which lets a device
     * add and normalize in place. */
    struct device_buffer *normed, *delta;
    struct device_buffer *angles, *qkv, *queries, *attended;
    struct gated_buffers gated;
    struct device_buffer *spare_residual, *spare_attended;
    struct device_buffer *query_low, *query_normed, *query_heads, *head_values; /* of latent attention */
    struct device_buffer *router_logits, *shared, *shared_gate;                 /* of experts */
    struct gated_buffers shared_gated;
    struct dispatcher dispatcher;
    float *host_angles;

    /* Over ranks. */
    struct device_buffer *all_heads, *projected;      /* around attention's output projection */
    struct device_buffer *all_normed, *cut_delta;     /* every group's rows */
    struct device_buffer *dealt_normed, *dealt_delta; /* this rank's part of its group's rows */
    int group_edges[MAX_STAGE_RANKS + 1], all_edges[2], dealt_edges[MAX_STAGE_RANKS + 1];

    const struct batch *batch;
    int rows;         /* that are still being computed */
    bool has_delta;   /* false until the first block has run */
    bool only_caches; /* the layer is to write its KV, and nothing will read what it attends */
};

/* The rows that a feed-forward block works on. On one rank, `in` is normed and `out` is delta. */
struct site {
    int rows;
    const struct device_buffer *in;
    struct device_buffer *out;
    struct spread spread; /* of `out` */
};

struct head_shape config_head_shape(const struct model_config *config);

/* The size of one head's output, as the output projection takes it. */
static inline int config_head_output(const struct model_config *config) {
    return config->latent.kv_rank ? config->latent.value_size : config->head_size;
}

/* Without the activation, which is each layer's own. */
struct expert_shape config_expert_shape(const struct model_config *config);

/* With no device yet, and nothing to free. */
void pass_init(struct pass *pass, const struct model_config *config, const struct model_ranks *ranks);

/* Bytes of activations for each row of an attention group's largest step. */
size_t pass_row_bytes(struct pass *pass);

/* Makes the buffers. `link` is NULL for one rank. pass_free is safe either way. */
bool pass_reserve(struct pass *pass, struct device *device, struct link *link, int max_rows, ud_error *error);
void pass_free(struct pass *pass);

/* From here on, this attention group has `rows` rows. `group_rows` is NULL if there is no other. */
void pass_count_rows(struct pass *pass, int rows, const int32_t *group_rows);

/* Once its rows are counted, gives the device the batch and their rotations. `grid_positions` may be NULL;
 * see model.h. */
void pass_begin(struct pass *pass, const struct batch *batch, const int32_t *positions,
                const int32_t *grid_positions);

/* Each group's rows on its own ranks, and all rows on all. */
static inline struct spread pass_by_group(const struct pass *pass, struct cut columns) {
    return (struct spread){pass->group_edges, pass->ranks.size / pass->ranks.attention_groups, columns};
}

static inline struct spread pass_everywhere(const struct pass *pass, struct cut columns) {
    return (struct spread){pass->all_edges, pass->ranks.size, columns};
}

static inline struct kv_place pass_kv(const struct pass *pass, int layer) {
    return (struct kv_place){.cache = pass->cache, .layer = layer - pass->layers.first};
}

/* Adds delta to the stream, and normalizes that, times `gain`, into `normed`. */
void pass_add_norm(struct pass *pass, const struct norm_weights *norm, float gain);

/* Normalizes other rows than the stream's, into a buffer that differs. */
void pass_norm(struct pass *pass, struct device_buffer *in, const struct norm_weights *norm,
               struct device_buffer *out);

/* queries -> attended, over a layer's cache. `sinks` may be NULL. */
void pass_attend(struct pass *pass, int layer, const struct device_vector *sinks);

/* Between attention and its output projection: goes on with these rows alone. */
void pass_keep_rows(struct pass *pass, const int32_t *rows, int count, const int32_t *group_counts);

/* Given the outputs of this rank's heads, returns those of all. */
const struct device_buffer *pass_join_heads(const struct pass *pass, const struct device_buffer *own);

/* A product as wide as the stream, with a matrix that is cut by TEAM_ATTENTION. */
void pass_project(const struct pass *pass, const struct device_buffer *in, const struct device_matrix *matrix,
                  struct device_buffer *out);

/* normed -> a site, and the site -> delta. Either every rank takes all groups' rows and gives its columns of
 * them, or the rows are `dealt` out, and each rank gives all the columns of its own. */
struct site pass_enter(const struct pass *pass, bool dealt);
void pass_leave(const struct pass *pass, const struct site *site);
