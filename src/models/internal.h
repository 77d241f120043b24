#pragma once

#include "layers/embedding.h"
#include "models/architecture.h"
#include "models/eagle.h"
#include "models/head.h"
#include "models/model.h"
#include "models/vision/given_rows.h"

/* A target's ways to the other ranks, which its draft uses too. Each is NULL where there are none. */
struct model_links {
    struct link *stage, *pipeline;
    struct link *group;           /* only if several attention groups each cut a head */
    struct comm_group *undecided; /* the stage, until its ranks have agreed on what their devices can do */
};

/* What a device may do besides. Over ranks, only what all can. */
struct model_abilities {
    bool picks, draws, repeats;
};

struct model {
    const struct architecture *architecture;
    struct model_facts facts;
    struct loader loader;
    struct pass pass;
    struct given_rows given;

    struct embedding embedding; /* its table may be the target's */
    struct head head;           /* its matrix may be the target's, or the table */
    const struct tensor *stored_table;
    bool has_table, tied; /* on this rank */
    double head_bytes;
    char *blocks;
    struct eagle_block eagle; /* if it has a config, this takes the place of the first block */
    struct norm_weights final_norm;

    struct model_links links;
    struct model_abilities can;
    struct device_buffer *first_residual; /* of the two that take turns */
    struct device_picks *picks[2];        /* steps take turns */
    int turn;

    struct model *draft, *target; /* at most one is set */
    bool absent;                  /* it is a draft, and this is not the last stage */
    struct taps taps;             /* that its draft reads, maybe none */
    struct device_buffer *tapped; /* their values, for each row of the target's last batch */
    struct batch batch;           /* a draft's, with tokens that it knows */
    int32_t *known_tokens;
};

static inline void *block_at(const struct model *model, int index) {
    return model->blocks + index * model->architecture->block_size;
}

static inline int tapped_width(const struct model *model) {
    return model->taps.count * model->pass.config->hidden_size;
}

static inline bool is_first_stage(const struct model *model) {
    return model->pass.ranks.stage == 0;
}

static inline bool is_last_stage(const struct model *model) {
    return model->pass.ranks.stage == model->pass.ranks.stages - 1;
}

/* ---- over_ranks.c ---- */

/* Checks `given`, and fills in its counts of 0. */
bool ranks_settle(struct model_ranks *ranks, const struct model_ranks *given,
                  const struct model_config *config, ud_error *error);

const struct model_links *links_of(const struct model *model);
struct link *head_link(const struct model *model);
void links_close(struct model_links *links);
bool links_check(const struct model *model, ud_error *error);

/* Before each step. It does something only before the first. */
void links_agree(struct model *model);

/* The stream, and the taps that have been taken so far. */
void stage_receive(struct model *model);
void stage_send(struct model *model);
