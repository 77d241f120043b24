/* Attention in three steps: choose a way for the shape, plan the step's calls once for all layers, and launch
 * them. */
#pragma once

#include "device/ascend/kv.h"

enum { MAX_PIECES_PER_CALL = 4096, MAX_COMPOSED_SCORES = 1 << 24 };

enum attention_way {
    WAY_RAGGED,   /* CANN's TND layout: the whole batch in one call */
    WAY_BATCHED,  /* its BSND layout: a call for each run of sequences with as many rows */
    WAY_LATENT,   /* the same, with the rotary part of the key apart, and few rows at a time */
    WAY_COMPOSED, /* from products and a softmax, a sequence at a time */
};

/* Consecutive rows of the batch, in pieces that each belong to one sequence. */
struct attention_call {
    int first_row, rows, pieces;
    const int64_t *query_lengths; /* per piece; running totals in a ragged call */
    const int64_t *key_lengths;
    int first_key_row, key_rows; /* in attention_among */
    struct view page_table;      /* [pieces][pages], elsewhere */
    struct view
        mask; /* [pieces][1][rows of a piece][keys], 1 for hidden; or none, if the lengths say it all */
};

struct attention_plan {
    struct attention_call *calls;
    int call_count;
};

/* All that a fused call needs besides its plan, which a graph keeps in order to launch it again. */
struct attention_task {
    struct attention_op op;
    enum attention_way way;
    struct view queries, query_rope, out; /* [rows][heads][width] */
    struct view keys, values;             /* the same, if there is no cache */
    struct view log_sums;                 /* of the call at hand, or none */
};

/* attention_plan.c */
bool attention_has_tree(const struct batch *batch);
struct view attention_new_causal_mask(struct npu *npu);
void attention_reserve(struct npu *npu, int max_rows);
void attention_forget_plans(struct npu *npu);
struct attention_plan attention_plan(struct npu *npu, const struct batch *batch,
                                     const struct attention_op *op, enum attention_way way);

/* attention.c */
void attention_launch(struct npu *npu, const struct attention_task *task, const struct attention_call *call);
/* With no batch, no cache and no mask: the task's queries and its keys are each as many equal sequences. */
void attention_among(struct npu *npu, const struct attention_task *task, int sequences);

/* attention_composed.c */
void attention_compose(struct npu *npu, const struct attention_op *op, const struct attention_call *call);
void attention_compose_among(struct npu *npu, const struct attention_task *task, int sequences);
