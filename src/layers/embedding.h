/* Tokens to rows. An attention group cuts the table by tokens: each rank looks up those that it has, and the
 * rows are gathered and put back in order. */
#pragma once

#include "layers/pass.h"

struct embedding {
    struct device_matrix *table;
    struct cut tokens;

    /* Only if it is cut. */
    struct device_buffer *own_rows, *rows_by_rank;
    int32_t *own_tokens;
    int32_t *places;                /* of each row in `rows_by_rank` */
    int edges[MAX_STAGE_RANKS + 1]; /* of the rows that each rank of the group looks up */
    struct batch batch;
};

static inline bool embedding_is_cut(const struct embedding *embedding) {
    return embedding->tokens.ways > 1;
}

size_t embedding_row_bytes(const struct embedding *embedding, int hidden_size);
bool embedding_reserve(struct embedding *embedding, struct pass *pass, int max_rows, ud_error *error);

/* Returns the batch to begin the pass with, whose tokens are those that this rank looks up. */
const struct batch *embedding_prepare(struct embedding *embedding, const struct pass *pass,
                                      const struct batch *batch);

void embedding_run(const struct embedding *embedding, const struct pass *pass, float scale,
                   struct device_buffer *out);
