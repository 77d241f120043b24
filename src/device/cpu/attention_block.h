/* One tile of queries against one block of 128 positions. Blocks are fixed by index in the sequence and each
 * takes its own maximum, so a block's result is the same in prefill, in decode and on any thread. */
#pragma once

#include "device/cpu/kv.h"

/* Consecutive rows of one sequence, with the query heads that share one KV head. Query q is head
 * q % group of row q / group. */
struct query_tile {
    const struct batch_sequence *sequence;
    int first_row, row_count, kv_head;
    int first_block, block_count; /* those that any of its rows sees */
};

struct attention_call {
    const struct cpu_kernels *kernels;
    const struct batch *batch;
    const struct attention_op *op;
    struct strip_shape strip;
    int group; /* query heads for each KV head */
};

/* What a tile's queries have gathered from some blocks. A query that saw nothing has a sum of 0. */
struct attention_sums {
    struct softmax_sum *softmax; /* [queries] */
    float *values;               /* [queries][value_stride], weighted but not yet divided by the sum */
};

/* One thread's working memory. */
struct block_scratch {
    float *queries; /* [queries][key_size], scaled */
    float *scores;  /* [queries][BLOCK] */
    char *strips;   /* a block's keys and values, when they are not already in order in the cache */
};

struct span {
    int begin, end;
};

/* The indices that a row sees. */
struct span attention_span(const struct attention_call *call, int row);

void attention_load_queries(const struct attention_call *call, const struct query_tile *tile,
                            const struct block_scratch *scratch);

/* `next` and `next_block` are what the thread is likely to do next, for prefetching. */
void attention_block(const struct attention_call *call, const struct query_tile *tile, int block,
                     const struct query_tile *next, int next_block, const struct block_scratch *scratch,
                     struct attention_sums out);
