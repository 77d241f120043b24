#include "operators/attention.h"

#include "nnopbase/loops.h"

#include <float.h>
#include <math.h>
#include <string.h>

// One sequence and one KV head at a time, widened to float.
struct work {
    const struct attention *a;
    struct geometry g;
    struct sequence s;
    int64_t index;    // of the sequence
    int64_t key_size; // with the rope
    float *keys, *values, *query, *scores, *sums;
};

static int64_t query_row(const struct work *w, int64_t position, int64_t head) {
    const struct geometry *g = &w->g;
    if (g->layout == BNSD) return (w->index * g->heads + head) * g->query_room + position;
    return ((g->layout == TND ? w->s.query_start : w->index * g->query_room) + position) * g->heads + head;
}

static int64_t kv_row(const struct work *w, int64_t position, int64_t head) {
    const struct attention *a = w->a;
    int64_t outer = w->g.layout == TND ? 0 : w->index, room = w->g.kv_room;
    bool heads_first = w->g.layout == BNSD;
    if (a->blockTable) {
        outer = index_at(a->blockTable, w->index * dim(a->blockTable, 1) + position / CACHE_BLOCK,
                         dim(a->key, 0));
        room = CACHE_BLOCK;
        position %= CACHE_BLOCK;
        heads_first = rank(a->key) == 4;
    }
    position += w->s.kv_start;
    return heads_first ? (outer * w->g.kv_heads + head) * room + position
                       : (outer * room + position) * w->g.kv_heads + head;
}

static void read_row(const struct tensor *tensor, int64_t row, int64_t size, float *out) {
    if (tensor) loop_widen(tensor->type, tensor->data, tensor->offset + row * size, 1, size, out);
}

static void read_cache(const struct work *w, int64_t head) {
    for (int64_t position = 0; position < w->s.kv_length; position++) {
        int64_t row = kv_row(w, position, head);
        float *key = w->keys + position * w->key_size;
        read_row(w->a->key, row, w->g.head_size, key);
        read_row(w->a->keyRope, row, ROPE_SIZE, key + w->g.head_size);
        read_row(w->a->value, row, w->g.value_size, w->values + position * w->g.value_size);
    }
}

static bool has_full_mask(const struct work *w) {
    return w->a->attenMask && (w->g.decoding || w->a->sparseMode <= FULL_MASK);
}

static bool is_hidden(const struct work *w, int64_t position, int64_t key) {
    const struct tensor *mask = w->a->attenMask;
    int64_t row = w->index;
    if (!w->g.decoding) row = (rank(mask) > 2 && dim(mask, 0) > 1 ? w->index : 0) * dim(mask, -2) + position;
    uint64_t bits = tensor_bits(mask, row * dim(mask, -1) + key);
    expect_of_data(bits <= 1, "attenMask holds %" PRIu64 ", not 0 or 1", bits);
    return bits;
}

struct range {
    int64_t first, end;
};

static struct range keys_in_view(const struct work *w, int64_t position) {
    const struct attention *a = w->a;
    double length = (double)w->s.kv_length;
    if (w->g.decoding || !a->attenMask || a->sparseMode == FULL_MASK)
        return (struct range){0, w->s.kv_length};
    bool banded = a->sparseMode == DEFAULT_MASK || a->sparseMode == BAND;
    double diagonal =
        (double)(position + (a->sparseMode >= CAUSAL_FROM_END ? w->s.kv_length - w->s.query_length : 0));
    double first = banded ? diagonal - (double)a->preTokens : 0,
           end = diagonal + 1 + (banded ? (double)a->nextTokens : 0);
    return (struct range){(int64_t)fmax(0, fmin(first, length)), (int64_t)fmax(0, fmin(end, length))};
}

// Fills `sums`, and returns the log of the softmax's denominator. A masked key scores the least float rather
// than minus infinity: its value is still multiplied, by 0, and a row that is all masked gets the mean unless
// innerPrecise mends it.
static float attend(const struct work *w, int64_t position, int64_t head) {
    const struct attention *a = w->a;
    struct range keys = position < w->s.query_length ? keys_in_view(w, position) : (struct range){0};
    memset(w->sums, 0, w->g.value_size * sizeof *w->sums);
    read_row(a->query, query_row(w, position, head), w->g.head_size, w->query);
    read_row(a->queryRope, query_row(w, position, head), ROPE_SIZE, w->query + w->g.head_size);
    float sink = a->learnableSink ? (float)tensor_get(a->learnableSink, head) : -INFINITY, largest = sink;
    for (int64_t key = keys.first; key < keys.end; key++) {
        w->scores[key] =
            has_full_mask(w) && is_hidden(w, position, key)
                ? -FLT_MAX
                : loop_dot(w->query, w->keys + key * w->key_size, w->key_size, false) * (float)a->scaleValue;
        if (w->scores[key] > largest) largest = w->scores[key];
    }
    if (keys.first >= keys.end || (largest == -FLT_MAX && a->innerPrecise >= 2)) return INFINITY;

    float total = expf(sink - largest);
    for (int64_t key = keys.first; key < keys.end; key++) {
        float weight = expf(w->scores[key] - largest);
        total += weight;
        // The second product takes its operands in the input's type.
        loop_add_scaled(w->sums, (float)number_rounded(a->query->type, weight),
                        w->values + key * w->g.value_size, w->g.value_size);
    }
    for (int64_t i = 0; i < w->g.value_size; i++) w->sums[i] /= total;
    return largest + logf(total);
}

static void attend_with_head(const struct work *w, int64_t head) {
    const struct geometry *g = &w->g;
    for (int64_t position = 0; position < (g->layout == TND ? w->s.query_length : g->query_room);
         position++) {
        float log_total = attend(w, position, head);
        int64_t row = query_row(w, position, head);
        for (int64_t i = 0; i < g->value_size; i++)
            tensor_set(w->a->attentionOut, row * g->value_size + i, w->sums[i]);
        if (g->layout != TND) row = (w->index * g->heads + head) * g->query_room + position;
        if (w->a->softmaxLseFlag) tensor_set(w->a->softmaxLse, row, log_total);
    }
}

// The kernel cuts its tiles out of this matrix. Reading all 4 MB at each launch would be slow, so some rows
// stand for it.
static void expect_triangle(const struct tensor *mask) {
    enum { ROW_STEP = 89 }; // divides 2047, so the last row is among them
    char steps[2 * COMPRESSED_MASK] = {0};
    memset(steps + COMPRESSED_MASK, 1, COMPRESSED_MASK);
    for (int64_t row = 0; row < COMPRESSED_MASK; row += ROW_STEP)
        expect_of_data(memcmp(mask->data + mask->offset + row * COMPRESSED_MASK,
                              steps + COMPRESSED_MASK - 1 - row, COMPRESSED_MASK) == 0,
                       "row %" PRId64 " of attenMask must be 1 exactly where the column is past the row",
                       row);
}

static void run_attention(const struct attention *a) {
    struct work w = {.a = a, .g = attention_geometry(a)};
    if (a->attenMask && !has_full_mask(&w)) expect_triangle(a->attenMask);
    int64_t longest = 0, sharing = w.g.heads / w.g.kv_heads;
    for (int64_t i = 0; i < w.g.batch; i++)
        if (attention_sequence(a, &w.g, i).kv_length > longest)
            longest = attention_sequence(a, &w.g, i).kv_length;
    w.key_size = w.g.head_size + (a->keyRope ? ROPE_SIZE : 0);
    w.keys = scratch(longest * w.key_size, sizeof(float));
    w.values = scratch(longest * w.g.value_size, sizeof(float));
    w.query = scratch(w.key_size, sizeof(float));
    w.scores = scratch(longest, sizeof(float));
    w.sums = scratch(w.g.value_size, sizeof(float));
    for (; w.index < w.g.batch; w.index++) {
        w.s = attention_sequence(a, &w.g, w.index);
        for (int64_t head = 0; head < w.g.heads; head++) {
            if (head % sharing == 0 && w.s.query_length) read_cache(&w, head / sharing);
            attend_with_head(&w, head);
        }
    }
}

#define ATTENTION(title, PARAMETERS, ...)                                                                    \
    OPERATOR(title, attention, PARAMETERS, attention_check, run_attention, .tiled = true,                    \
             .needs_workspace = true, __VA_ARGS__)                                                           \
    MAX_WORKSPACE_SIZE(title, attention, PARAMETERS)

ATTENTION(FusedInferAttentionScoreV3, ATTENTION_V3, .version = 3, .absent_from = CHIP_950)
ATTENTION(FusedInferAttentionScoreV4, ATTENTION_V4, .version = 4, .absent_from = CHIP_950, RECENT)
ATTENTION(FusedInferAttentionScoreV5, ATTENTION_V5, .version = 5, .absent_from = CHIP_910, RECENT)
