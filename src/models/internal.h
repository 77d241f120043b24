#pragma once

#include "models/architecture.h"
#include "models/eagle.h"
#include "models/model.h"
#include "models/vision/given_rows.h"

/* Logits that stay on the device come in larger slices, so that a batch reads the head once. */
enum { PICK_SLICE_ROWS = 256 };
_Static_assert((int)PICK_SLICE_ROWS >= (int)LOGIT_SLICE_ROWS, "one list of rows serves both");

struct model {
    const struct architecture *architecture;
    struct model_facts facts;
    struct loader loader;
    struct pass pass;
    struct given_rows given;

    struct device_matrix *embedding, *head; /* either may be the target's, and the second the first */
    bool tied;
    double head_bytes;
    char *blocks;
    struct eagle_block eagle; /* if it has a config, this takes the place of the first block */
    struct norm_weights final_norm;

    struct device_buffer *outputs; /* of the last step, ready for the head; one of the pass's buffers */
    struct device_buffer *head_input, *logits;
    struct device_picks *picks[2]; /* steps take turns; NULL if the device does not pick */
    int turn;

    struct model *draft, *target; /* at most one is set */
    struct taps taps;             /* that its draft reads, maybe none */
    struct device_buffer *tapped; /* their values, for each row of the target's last batch */
    struct batch batch;           /* a draft's, with tokens that it knows */
    int32_t *known_tokens;
};

static inline void *block_at(const struct model *model, int index) {
    return model->blocks + index * model->architecture->block_size;
}
