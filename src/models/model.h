/* A model on a device: tokens in, logits out. It is used by one thread at a time.
 *
 * Over several ranks, each plans and loads its share, and then all make the same calls in the same order, for
 * the target and for its draft. A rank that has no part in a call does nothing, and succeeds. Logits, picks
 * and the draft are on the last stage. */
#pragma once

#include "checkpoint/eagle.h"
#include "device/cases.h"
#include "device/link.h"
#include "layers/ranks.h"

/* Logits are made this many rows at a time: 2,048 rows of a 152,000-token vocabulary would be 1.2 GB. */
enum { LOGIT_SLICE_ROWS = 48 };

struct model;

/* All of these outlive the model, except the checkpoint, which may be closed after model_load. */
struct model_source {
    const struct model_config *config;
    struct checkpoint *checkpoint;
    const struct logger *logger;
    enum dtype dtype; /* of matrices; DTYPE_COUNT keeps each as it is stored */
};

/* What the model needs and costs, known before anything is loaded. Memory is that of this rank's share, and
 * the costs of a step are the whole model's. */
struct model_facts {
    enum dtype dtype;     /* of the embedding, which stands for all the matrices */
    char formats[128];    /* of the matrices, for people */
    bool mostly_integers; /* of the products that a token meets */
    double weight_bytes, whole_weight_bytes;
    size_t row_bytes, fixed_bytes; /* of activations: for each row of the largest step, and besides */
    int logit_count;               /* of each output */
    int context_length;            /* its own */
    int kv_layers;                 /* 0 for a draft on a stage before the last */
    struct head_shape kv_shape;
    int feature_width; /* floats that an image encoder gives for a row; 0 without vision */

    double dense_bytes, expert_bytes; /* of the weights that every step reads, and of all routed experts */
    double block_flops, head_flops;   /* for each row that goes through the blocks, and through the head */

    const struct model_facts *draft; /* of the model that drafts for this one, or NULL */
};

/* Wires the model and checks its tensors against the config. */
struct model *model_plan(const struct model_source *source, ud_error *error);
/* The same for one rank's share of it. A draft takes its target's ranks. */
struct model *model_plan_share(const struct model_source *source, const struct model_ranks *ranks,
                               ud_error *error);
const struct model_facts *model_facts(const struct model *model);

/* Plans a model that drafts for `target`, which is not yet loaded: an EAGLE head, or with no `eagle` an
 * ordinary one. From then on the two functions below serve both, when they are given the target: the draft
 * gets the same device, and a cache with the same slots. It is run and freed by itself. It does not pick, and
 * takes a token that is not in its vocabulary as token 0. */
struct model *model_plan_draft(const struct model_source *source, const struct eagle_config *eagle,
                               struct model *target, ud_error *error);

/* Before it is loaded: adds the operations and shapes that it will ask of a device. */
bool model_list_cases(const struct model *model, struct case_list *cases, ud_error *error);

/* Over ranks, all call this at once, before the pool is sized, since it may take some of the device's memory.
 * `stage` has this stage's ranks, and `pipeline` this rank's like in every stage, in the stages' order. One
 * that would have a single rank may be NULL. They outlive the model. `device` is not wrapped by a fallback.
 */
bool model_connect(struct model *model, struct device *device, struct comm_group *stage,
                   struct comm_group *pipeline, ud_error *error);

/* What this rank has sent, for the target and its draft. */
struct link_traffic model_traffic(const struct model *model);

/* Reads the weights, and makes the cache and the buffers for steps of up to `max_rows` in each attention
 * group. The device outlives the model. After a failure it may be called again. It involves no other rank. */
bool model_load(struct model *model, struct device *device, int max_rows, const struct kv_layout *layout,
                int pages, ud_error *error);
void model_free(struct model *model);

/* The target's token for each of a draft's logits, or NULL if they are the same. Once it is loaded. */
const int32_t *model_token_map(const struct model *model);

/* With no outputs, a step does only what it takes to fill the cache. */
struct model_input {
    struct batch batch;
    const int32_t *positions;   /* per row, for RoPE */
    const int32_t *output_rows; /* the rows whose logits are wanted, ascending */
    int output_count;

    /* For an EAGLE head, whose row also takes features: those of this row of the target's last batch, or of
     * this output of its own last step. */
    const int32_t *feature_rows;
    bool own_features;

    /* Of images. Each is NULL unless some row needs it. */
    const int32_t *grid_positions; /* per row: the second and third positions of M-RoPE */
    const float *const *features;  /* per row: feature_width floats on the host, or NULL for a token */

    /* With several attention groups, all the above is this rank's group's, and may be empty. These then give
     * every group's row_count and output_count. */
    const int32_t *group_rows, *group_outputs;
};

/* A stage takes the stream from the one before it, and gives it to the next; it may wait for either. */
void model_forward(struct model *model, const struct model_input *input);

/* Awaits the step, and gives the logits of `count` outputs from `first`: at most a slice, and maybe none.
 *
 * Over ranks, the outputs are those of all attention groups in their order, and the last stage's first rank
 * gets the logits. With head_by_group they are the group's own, its first rank gets them, and no other group
 * takes part. The other ranks only await, and may give NULL. */
bool model_read_logits(struct model *model, int first, int count, float *logits, ud_error *error);

/* Instead of reading logits: queues the choice of a token for each of `count` outputs, by its rule or with no
 * `rules` the best. Returns NULL if the device leaves that to the host. The next step may be queued before
 * they are read, but not the one after. Over ranks, outputs are numbered as above, and every rank that takes
 * part gets the same picks; a stage before the last gets NULL. */
struct device_picks *model_pick(struct model *model, int count, const struct draw_rule *rules);
bool model_read_picks(struct model *model, struct device_picks *picks, int32_t *tokens, ud_error *error);

/* As the device's copy_kv. */
void model_copy_kv(struct model *model, int from_slot, int to_slot, int count);
