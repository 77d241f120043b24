#include "device/cpu/attention_block.h"

#include <math.h>

struct span attention_span(const struct attention_call *call, int row) {
    const int window = call->op->window, end = call->batch->indices[row] + 1;
    return (struct span){window && window < end ? end - window : 0, end};
}

/* The positions that a row sees, counted from the block's start. It is {0, 0} if there are none. */
static struct span span_in_block(const struct attention_call *call, int row, int block) {
    struct span span = attention_span(call, row);
    span = (struct span){MAX(span.begin - block * BLOCK, 0), MIN(span.end - block * BLOCK, BLOCK)};
    return span.begin < span.end ? span : (struct span){0, 0};
}

static struct span tile_span_in_block(const struct attention_call *call, const struct query_tile *tile,
                                      int block) {
    struct span all = {BLOCK, 0};
    for (int row = tile->first_row; row < tile->first_row + tile->row_count; row++) {
        struct span span = span_in_block(call, row, block);
        if (span.end > 0) all = (struct span){MIN(all.begin, span.begin), MAX(all.end, span.end)};
    }
    return all;
}

void attention_load_queries(const struct attention_call *call, const struct query_tile *tile,
                            const struct block_scratch *scratch) {
    const int width = call->group * call->strip.key_size;
    for (int row = 0; row < tile->row_count; row++) {
        const float *in =
            buffer_row(call->op->queries, tile->first_row + row) + (size_t)tile->kv_head * width;
        memcpy(scratch->queries + (size_t)row * width, in, width * sizeof *in);
    }
    call->kernels->scale(scratch->queries, scratch->queries, call->op->scale, tile->row_count * width);
}

static const char *cached_strip(const struct attention_call *call, const struct query_tile *tile, int index) {
    const struct kv_place *place = &call->op->kv;
    int slot = slot_in_pages(tile->sequence->pages, place->cache->layout.page_size, index);
    return kv_strip(place->cache, place->layer, tile->kv_head, slot);
}

/* Puts the ancestors of the tile's one row in the lanes that they would have if they were accepted. */
static void gather_path(const struct attention_call *call, const struct query_tile *tile, int first, int end,
                        char *strip) {
    const struct kv_place *place = &call->op->kv;
    const struct batch_sequence *sequence = tile->sequence;
    const int32_t *path = sequence->paths[tile->first_row - sequence->first_row];
    if (first < sequence->tree_start) memcpy(strip, cached_strip(call, tile, first), call->strip.bytes);
    for (int index = MAX(first, sequence->tree_start); index < end; index++) {
        int slot = path[index - sequence->tree_start];
        const char *from = kv_strip(place->cache, place->layer, tile->kv_head, slot);
        strip_copy(&call->strip, strip, index % STRIP, from, slot % STRIP, 1);
    }
}

/* Whether the indices before `end` all lie in the sequence's pages. */
static bool is_paged(const struct query_tile *tile, int end) {
    return !tile->sequence->paths || end <= tile->sequence->tree_start;
}

static void find_strips(const struct attention_call *call, const struct query_tile *tile, int block,
                        const struct block_scratch *scratch, struct block_part *keys,
                        struct block_part *values) {
    for (int i = keys->begin / STRIP; i * STRIP < keys->end; i++) {
        int first = block * BLOCK + i * STRIP, end = MIN(first + STRIP, block * BLOCK + keys->end);
        char *gathered = scratch->strips + i * (call->strip.key_bytes + call->strip.value_bytes);
        const char *strip = gathered;
        if (is_paged(tile, end))
            strip = cached_strip(call, tile, first);
        else
            gather_path(call, tile, first, end, gathered);
        if (call->strip.value_in_key)
            strip_extract_values(&call->strip, strip, gathered + call->strip.key_bytes);
        keys->strips[i] = strip;
        values->strips[i] = (call->strip.value_in_key ? gathered : strip) + call->strip.key_bytes;
        /* Scoring fetches this block's values; weighing fetches the next block's keys, if they are known. */
        keys->ahead[i] = values->ahead[i] = (uintptr_t)values->strips[i];
    }
}

static void aim_at_next_keys(const struct attention_call *call, const struct query_tile *next, int block,
                             struct block_part *values) {
    struct span span = tile_span_in_block(call, next, block);
    for (int i = span.begin / STRIP; i * STRIP < span.end; i++) {
        int first = block * BLOCK + i * STRIP;
        if (is_paged(next, first + 1)) values->ahead[i] = (uintptr_t)cached_strip(call, next, first);
    }
}

/* Turns each query's scores into weights, which are 0 for the positions of `all` that its row does not see.
 */
static void weigh_scores(const struct attention_call *call, const struct query_tile *tile, int block,
                         struct span all, float *scores, struct softmax_sum *softmax) {
    const int first = all.begin / STRIP * STRIP, end = ROUND_UP(all.end, STRIP);
    float *query = scores;
    for (int row = tile->first_row; row < tile->first_row + tile->row_count; row++) {
        const struct span span = span_in_block(call, row, block);
        for (int head = 0; head < call->group; head++, query += BLOCK) {
            for (int i = first; i < span.begin; i++) query[i] = -INFINITY;
            for (int i = MAX(span.end, first); i < end; i++) query[i] = -INFINITY;
        }
    }
    call->kernels->exponentiate(scores + first, tile->row_count * call->group, end - first, softmax);
}

/* For rows that see the same keys wherever they see any. `first_query` is their place in the loaded tile. */
static void attend(const struct attention_call *call, const struct query_tile *tile, int first_query,
                   int block, const struct query_tile *next, int next_block,
                   const struct block_scratch *scratch, struct attention_sums out) {
    const struct kv_kernel *kernel = &call->kernels->kv[call->strip.dtype];
    const int count = tile->row_count * call->group;
    struct span all = tile_span_in_block(call, tile, block);
    struct block_part keys = {.begin = all.begin, .end = all.end, .size = call->strip.key_size};
    struct block_part values = {.begin = all.begin, .end = all.end, .size = call->strip.value_stride};
    if (all.end == 0) {
        memset(out.softmax + first_query, 0, count * sizeof *out.softmax);
        return;
    }
    find_strips(call, tile, block, scratch, &keys, &values);
    if (next) aim_at_next_keys(call, next, next_block, &values);

    kernel->score(scratch->queries + (size_t)first_query * keys.size, count, &keys, scratch->scores);
    weigh_scores(call, tile, block, all, scratch->scores, out.softmax + first_query);
    kernel->weigh(scratch->scores, count, &values, out.values + (size_t)first_query * values.size);
}

void attention_block(const struct attention_call *call, const struct query_tile *tile, int block,
                     const struct query_tile *next, int next_block, const struct block_scratch *scratch,
                     struct attention_sums out) {
    if (is_paged(tile, (block + 1) * BLOCK)) {
        attend(call, tile, 0, block, next, next_block, scratch, out);
        return;
    }
    /* Inside a tree, each row has keys of its own. */
    for (int i = 0; i < tile->row_count; i++) {
        struct query_tile one = *tile;
        one.first_row += i;
        one.row_count = 1;
        attend(call, &one, i * call->group, block, NULL, 0, scratch, out);
    }
}
