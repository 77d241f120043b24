/* The one way in which rows move between ranks: each sends every other a block of one buffer, and receives a
 * block of another. All-gathers of rows or of columns, all-to-alls and a pipeline's hand-over are all this.
 * Nothing is added on the way, so the count of ranks cannot change a sum. */
#pragma once

#include <stdbool.h>

struct device_buffer;

/* A rectangle of a buffer. With no rows or no columns it is empty, and its place means nothing. */
struct block {
    int first_row, rows;
    int first_column, columns;
};

enum exchange_kind {
    EXCHANGE_ANY,    /* every rank calls it, even with nothing to send or to receive */
    EXCHANGE_GATHER, /* so, and each sends one block to all, itself included: an all-gather */
    EXCHANGE_PAIR,   /* only two ranks call it: one with one block to send, and one with that to receive */
};

struct exchange_op {
    enum exchange_kind kind;
    const struct device_buffer *in; /* NULL if nothing is sent */
    struct device_buffer *out;      /* another one; NULL if nothing is received */
    int in_width, out_width;
    int out_rows; /* that it writes; what no block covers of them is left undefined */

    /* One for each rank, this one included. What one rank sends another has the size that that receives.
     * Sent blocks may overlap. */
    const struct block *sent, *received;
    /* NULL, or for each rank how many of the sent block's first rows matter. The rest may hold anything, and
     * need not travel. */
    const int *filled;

    /* The blocks are whole rows, and will be rounded as INPUT_INT8 says. So they may travel as bytes with a
     * scale, and arrive as any values that round to the same. */
    bool int8;
    /* Operations that touch neither buffer follow, and then finish_exchange. They may overlap it. */
    bool deferred;
};

static inline bool block_is_empty(struct block block) {
    return block.rows == 0 || block.columns == 0;
}
