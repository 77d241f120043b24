/* A model as the runner and the drafter use it, whether it is in this process or spread over ranks. The calls
 * are those of models/model.h, except that a pass says at its start what is wanted of it, so that other ranks
 * need to be told only once. */
#pragma once

#include "models/model.h"

/* What is read after a pass. Logits are read in full, slice after slice, or up to a failure. */
enum yield { YIELD_NOTHING, YIELD_LOGITS, YIELD_TOKENS };

struct launch {
    bool gives_tokens; /* otherwise logits, even if tokens were asked for */
    bool can_wait;     /* another pass may be launched before this one is read */
    bool chains;       /* and may name this one's tokens, as batch.h says */
};

struct executor {
    const struct executor_ops *ops;
    const struct model_facts *facts;
    const int32_t *token_map;
};

/* Passes are read in the order of launching. */
struct executor_ops {
    /* For tokens, `rules` has one for each output, or is NULL to take the best. */
    struct launch (*launch)(struct executor *executor, const struct model_input *input, enum yield yield,
                            const struct draw_rule *rules);
    bool (*read_logits)(struct executor *executor, int first, int count, float *logits, ud_error *error);
    bool (*read_tokens)(struct executor *executor, int32_t *tokens, ud_error *error);

    void (*copy_kv)(struct executor *executor, int from_slot, int to_slot, int count);
    /* Once every pass has been read: waits for what was queued since, and tells if it failed. */
    bool (*await)(struct executor *executor, ud_error *error);
};

/* For a model that is whole in this process. */
struct local_executor {
    struct executor executor;
    struct model *model;
    struct device_picks *unread[2]; /* oldest first */
    int unread_count;
};

struct executor *local_executor_init(struct local_executor *local, struct model *model);
