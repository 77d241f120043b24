/* What the dispatchers that share out experts have in common. Each sorts its tokens' rows by expert, as one
 * rank would, and the outputs come back to those same places. So combine cannot tell where they have been. */
#pragma once

#include "layers/moe/dispatcher.h"

struct expert_traffic {
    int experts, hidden_size;
    struct share own; /* the experts that this rank answers for; maybe none */

    struct device_buffer *sorted;   /* a row for each of this rank's pairs */
    struct device_groups *groups;   /* of those, over all the experts */
    struct device_buffer *returned; /* their outputs; it may be `sorted` */
    int64_t *counts;                /* for each expert: how many rows of `sorted`, or of the batch */
    int32_t *table;                 /* [rank][expert]: counts that ranks have shared */

    /* Of all-to-alls. */
    struct device_buffer *arrived; /* by sender, then by expert and by token */
    int32_t *choices;              /* [token][top_k], of all ranks' tokens */
    float *weights;
    int32_t *sources;  /* for each row of the batch, its row in `arrived` */
    int32_t *arrivals; /* and the reverse */
    int *homes;        /* the rank of each expert */
    int *cursors;      /* for each expert */
    struct block sent[MAX_STAGE_RANKS], received[MAX_STAGE_RANKS]; /* of `sorted` and of `arrived` */
};

/* Makes the routes, the batch, and the traffic up to `table`, without `returned`. */
bool traffic_reserve(struct dispatcher *dispatcher, const struct expert_shape *shape, int max_pairs,
                     int sorted_rows, ud_error *error);

void traffic_sort(struct dispatcher *dispatcher, int rows, const struct device_buffer *in);

/* Awaits the sort of `rows` tokens, and fills in `counts`. They add up even after a failure. */
void traffic_count(struct dispatcher *dispatcher, int rows);

void traffic_combine(struct dispatcher *dispatcher, int rows, struct shared_output shared,
                     struct device_buffer *out);
