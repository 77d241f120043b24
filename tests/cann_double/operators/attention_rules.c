// Where revisions of a page differ, these are the narrowest limits.
#include "operators/attention.h"

#include <string.h>

static enum layout layout_named(const char *name) {
    static const char *const names[] = {[TND] = "TND", [BSH] = "BSH", [BSND] = "BSND", [BNSD] = "BNSD"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0) return (enum layout)i;
    violate(NN_TILING, "inputLayout is '%s', not TND, BSH, BSND or BNSD", name);
}

static struct shape shape_in(enum layout layout, int64_t batch, int64_t positions, int64_t heads,
                             int64_t size) {
    switch (layout) {
    case TND: return SHAPE(positions, heads, size);
    case BSH: return SHAPE(batch, positions, heads * size);
    case BSND: return SHAPE(batch, positions, heads, size);
    default: return SHAPE(batch, heads, positions, size);
    }
}

static int64_t positions_in(enum layout layout, const struct tensor *tensor) {
    return dim(tensor, layout == TND ? 0 : layout == BNSD ? 2 : 1);
}

static void expect_rank_of(enum layout layout, const struct tensor *tensor) {
    int wanted = shape_in(layout, 1, 1, 1, 1).rank;
    expect_rank(tensor, wanted, wanted);
}

// A paged cache is laid out like a batch of blocks.
static enum layout kv_layout(const struct attention *a, enum layout layout) {
    if (!a->blockTable) return layout;
    return rank(a->key) == 4 && (layout == TND || layout == BNSD) ? BNSD : BSH;
}

struct geometry attention_geometry(const struct attention *a) {
    struct geometry g = {.layout = layout_named(a->inputLayout),
                         .heads = a->numHeads,
                         .kv_heads = a->numKeyValueHeads ? a->numKeyValueHeads : a->numHeads};
    enum layout cache = kv_layout(a, g.layout);
    expect_range("numHeads", g.heads, 1, on_950() ? INT32_MAX : 256);
    expect_range("numKeyValueHeads", g.kv_heads, 1, g.heads);
    expect_rank_of(g.layout, a->query);
    expect_rank_of(cache, a->key);
    expect_rank_of(cache, a->value);
    expect_rank(a->blockTable, 2, 2);
    if (g.layout == TND) expect_present(a->actualSeqLengths, "actualSeqLengths", "in TND");
    if (g.layout == TND || a->blockTable)
        expect_present(a->actualSeqLengthsKv, "actualSeqLengthsKv", "in TND and with a blockTable");
    g.batch = g.layout == TND ? a->actualSeqLengths->count : dim(a->query, 0);
    g.head_size = dim(a->query, -1) / (g.layout == BSH ? g.heads : 1);
    g.value_size = dim(a->value, -1) / (cache == BSH ? g.kv_heads : 1);
    g.query_room = positions_in(g.layout, a->query);
    g.kv_room = a->blockTable ? dim(a->blockTable, 1) * CACHE_BLOCK : positions_in(cache, a->key);
    g.decoding = g.layout != TND && g.query_room == 1 && !a->queryRope && !on_950();
    return g;
}

static int64_t length_of(const struct array *lengths, int64_t index, int64_t otherwise) {
    return lengths ? lengths->values[lengths->count == 1 ? 0 : index] : otherwise;
}

struct sequence attention_sequence(const struct attention *a, const struct geometry *g, int64_t index) {
    struct sequence s = {.query_length =
                             g->decoding ? 1 : length_of(a->actualSeqLengths, index, g->query_room),
                         .kv_length = length_of(a->actualSeqLengthsKv, index, g->kv_room)};
    if (g->layout != TND || index == 0) return s;
    s.query_start = a->actualSeqLengths->values[index - 1];
    s.query_length -= s.query_start;
    if (!a->blockTable) s.kv_start = a->actualSeqLengthsKv->values[index - 1];
    s.kv_length -= s.kv_start;
    return s;
}

static void check_tensors(const struct attention *a, const struct geometry *g) {
    const struct tensor *same_type[] = {a->key, a->value, a->queryRope, a->keyRope, a->attentionOut};
    for (size_t i = 0; i < COUNT_OF(same_type); i++) expect_type(same_type[i], ONLY(a->query->type));
    enum layout cache = kv_layout(a, g->layout);
    int64_t outer = a->blockTable ? dim(a->key, 0) : g->batch,
            positions = a->blockTable ? CACHE_BLOCK : g->kv_room;
    if (a->blockTable) {
        expect_range("blockSize", a->blockSize, CACHE_BLOCK, CACHE_BLOCK);
        expect_shape(a->blockTable, SHAPE(g->batch, dim(a->blockTable, 1)));
        if (cache == BSH)
            expect_range("numKeyValueHeads times the head size", g->kv_heads * g->head_size, 1, UINT16_MAX);
    }
    expect_shape(a->query, shape_in(g->layout, g->batch, g->query_room, g->heads, g->head_size));
    expect_shape(a->queryRope, shape_in(g->layout, g->batch, g->query_room, g->heads, ROPE_SIZE));
    expect_shape(a->attentionOut, shape_in(g->layout, g->batch, g->query_room, g->heads, g->value_size));
    expect_shape(a->key, shape_in(cache, outer, positions, g->kv_heads, g->head_size));
    expect_shape(a->keyRope, shape_in(cache, outer, positions, g->kv_heads, ROPE_SIZE));
    expect_shape(a->value, shape_in(cache, outer, positions, g->kv_heads, g->value_size));
    expect_shape(a->learnableSink, SHAPE(g->heads));
    if (!a->softmaxLseFlag) return;
    expect_present(a->softmaxLse, "softmaxLse", "when its flag is set");
    expect_shape(a->softmaxLse, g->layout == TND ? SHAPE(g->query_room, g->heads, 1)
                                                 : SHAPE(g->batch, g->heads, g->query_room, 1));
}

static bool is_latent(const struct attention *a, const struct geometry *g) {
    return a->queryRope && g->head_size == LATENT_SIZE;
}

static void check_latent(const struct attention *a, const struct geometry *g) {
    expect_range("numKeyValueHeads with a latent cache", g->kv_heads, 1, 1);
    expect_range("the value size with a latent cache", g->value_size, LATENT_SIZE, LATENT_SIZE);
    expect(g->heads <= 128 && (g->heads & (g->heads - 1)) == 0,
           "numHeads must be a power of two up to 128 with a latent cache");
    expect(a->sparseMode == DEFAULT_MASK || a->sparseMode >= CAUSAL_FROM_END,
           "a latent cache takes sparseMode 0, 3 or 4");
    if (on_950()) return;
    expect_present(a->blockTable, "blockTable", "with a latent cache");
    expect(!a->softmaxLseFlag, "softmaxLseFlag must be false with a latent cache");
    if (g->layout == TND) {
        expect_range("numHeads in TND with a latent cache", g->heads, 32, 128);
        return;
    }
    expect(!a->actualSeqLengths || g->query_room == 1, "with a latent cache only TND takes actualSeqLengths");
    enum sparse_mode usual = g->query_room == 1 ? DEFAULT_MASK : CAUSAL_FROM_END;
    expect(a->sparseMode == usual || (a->sparseMode == BAND && operator_version() > 3),
           "sparseMode must be %d for a latent cache and %" PRId64 " positions", usual, g->query_room);
    if (a->sparseMode == DEFAULT_MASK) expect_absent(a->attenMask, "in mode 0 with a latent cache");
}

static void check_packed_on_910(const struct attention *a, const struct geometry *g) {
    expect_type(a->query, ONLY(BF16));
    expect(!a->blockTable || (operator_version() > 3 && !a->queryRope),
           "in TND, V3 takes a blockTable only with a latent cache, and V4 none with a separate rope");
    bool usual =
        g->head_size == g->value_size && (g->head_size == 128 || (g->head_size == 64 && a->learnableSink));
    bool wide = g->head_size == 192 && !a->blockTable &&
                (g->value_size == 128 || (g->value_size == 192 && g->heads == g->kv_heads));
    expect(usual || wide, "the head size is %" PRId64 " and the value size %" PRId64 ", but TND takes 128",
           g->head_size, g->value_size);
}

static void check_sink(const struct attention *a, const struct geometry *g) {
    expect_type(a->learnableSink, ONLY(on_950() ? a->query->type : BF16));
    expect(g->layout == TND || on_950(), "learnableSink needs TND");
    expect(g->value_size == 64 || g->value_size == 128, "learnableSink needs a value size of 64 or 128");
    expect_range("innerPrecise with learnableSink", a->innerPrecise, 0, 0);
}

static void check_unequal_sizes_on_950(const struct attention *a, const struct geometry *g) {
    expect((g->head_size <= 128 && g->value_size <= 128) || (g->head_size == 192 && g->value_size == 128),
           "the head size and the value size may differ only up to 128, or as 192 and 128");
    expect(!a->blockTable && a->sparseMode != FULL_MASK && a->sparseMode != BAND,
           "when the head size and the value size differ, there is no blockTable and no sparseMode 1 or 4");
}

static void check_heads(const struct attention *a, const struct geometry *g) {
    expect_multiple("numHeads", g->heads, g->kv_heads);
    expect_range("the head size", g->head_size, 1, 512);
    expect(!a->queryRope == !a->keyRope, "queryRope and keyRope go together");
    if (a->learnableSink) check_sink(a, g);
    if (is_latent(a, g)) {
        check_latent(a, g);
        return;
    }
    expect(!a->queryRope || (g->head_size == 128 && (g->layout == TND || on_950())),
           "a separate rope needs a head size of 512, or of 128 in TND");
    if (on_950()) {
        if (g->head_size != g->value_size) check_unequal_sizes_on_950(a, g);
        return;
    }
    expect_range("numHeads over numKeyValueHeads", g->heads / g->kv_heads, 1, 64);
    if (g->layout == TND) {
        check_packed_on_910(a, g);
        return;
    }
    expect_multiple("the head size", g->head_size, 16);
    expect_range("the value size", g->value_size, g->head_size, g->head_size);
}

static void check_full_mask(const struct tensor *mask, const struct geometry *g) {
    expect_rank(mask, on_950() ? 3 : 2, 4);
    bool fits = dim(mask, -1) >= g->kv_room && (rank(mask) < 4 || dim(mask, 1) == 1);
    if (g->decoding)
        fits &= dim(mask, 0) == g->batch && mask->count == g->batch * dim(mask, -1);
    else
        fits &= dim(mask, -2) >= g->query_room &&
                (rank(mask) == 2 || dim(mask, 0) == 1 || dim(mask, 0) == g->batch);
    expect(fits, "attenMask is %s, but must be [%" PRId64 ", 1, %" PRId64 ", at least %" PRId64 "]%s",
           shape_text(mask->shape), g->batch, g->query_room, g->kv_room,
           g->decoding ? ": with one query position sparseMode is ignored" : "");
}

static void check_mask(const struct attention *a, const struct geometry *g) {
    const struct tensor *mask = a->attenMask;
    expect_range("sparseMode", a->sparseMode, DEFAULT_MASK, BAND);
    if (g->layout == TND && !on_950())
        expect(a->sparseMode == DEFAULT_MASK ? !mask : a->sparseMode >= CAUSAL_FROM_END,
               "TND takes sparseMode 0 with no mask, 3 or 4");
    if (!g->decoding && a->sparseMode != DEFAULT_MASK)
        expect(mask, "sparseMode %" PRId64 " needs attenMask", a->sparseMode);
    if (!mask) return;
    expect_rank(mask, 2, 4);
    if (g->decoding || a->sparseMode <= FULL_MASK) {
        if (g->layout != TND) check_full_mask(mask, g); // in TND, against each sequence's lengths
        return;
    }
    expect(dim(mask, -1) == COMPRESSED_MASK && dim(mask, -2) == COMPRESSED_MASK &&
               mask->count == COMPRESSED_MASK * COMPRESSED_MASK,
           "attenMask is %s, but sparseMode %" PRId64 " takes [2048, 2048]", shape_text(mask->shape),
           a->sparseMode);
    if (a->sparseMode == BAND)
        expect((double)a->preTokens + (double)a->nextTokens >= 0, "preTokens and nextTokens leave no band");
}

static void check_array(const struct array *lengths, const char *name, const struct geometry *g) {
    if (!lengths) return;
    expect(g->layout == TND ? lengths->count == g->batch : lengths->count == 1 || lengths->count >= g->batch,
           "%s has %" PRId64 " entries for %" PRId64 " sequences", name, lengths->count, g->batch);
    for (int64_t i = 0; i < lengths->count && !operator_is_sizing(); i++)
        expect_range(name, lengths->values[i], 0, INT32_MAX);
}

// Returns the blocks that the sequences take between them.
static int64_t check_lengths(const struct attention *a, const struct geometry *g) {
    int64_t blocks = 0;
    struct sequence s = {0};
    for (int64_t i = 0; i < g->batch; i++) {
        s = attention_sequence(a, g, i);
        expect_range("a sequence's query length", s.query_length, 0, g->query_room - s.query_start);
        expect_range("a sequence's KV length", s.kv_length, 0, g->kv_room - s.kv_start);
        if (is_latent(a, g) && !on_950())
            expect_range("a query length with a latent cache", s.query_length, 0, 16);
        if (g->layout == TND && a->sparseMode == CAUSAL_FROM_END && !on_950())
            expect(s.query_length <= s.kv_length,
                   "sequence %" PRId64 " has %" PRId64 " queries but only %" PRId64 " keys", i,
                   s.query_length, s.kv_length);
        if (g->layout == TND && a->attenMask && a->sparseMode <= FULL_MASK)
            check_full_mask(a->attenMask,
                            &(struct geometry){.batch = g->batch,
                                               .query_room = s.query_length,
                                               .kv_room = a->blockTable ? g->kv_room : s.kv_length});
        blocks += ceil_div(s.kv_length, CACHE_BLOCK);
    }
    if (g->layout == TND)
        expect_range("the last of actualSeqLengths", s.query_start + s.query_length, g->query_room,
                     g->query_room);
    if (g->layout == TND && !a->blockTable)
        expect_range("the last of actualSeqLengthsKv", s.kv_start + s.kv_length, g->kv_room, g->kv_room);
    expect(!a->blockTable || blocks <= dim(a->key, 0),
           "the sequences take %" PRId64 " blocks between them, but key has %" PRId64, blocks,
           dim(a->key, 0));
    return blocks;
}

void attention_check(const struct attention *a) {
    struct geometry g = attention_geometry(a);
    expect_range("the number of sequences", g.batch, 1, g.layout == TND && !on_950() ? 4096 : 65536);
    if (g.layout == TND) expect_range("the number of tokens", g.query_room, 1, 1 << 20);
    expect_range("innerPrecise", a->innerPrecise, 0, g.decoding ? 1 : 3);
    expect(!(a->antiquantMode | a->keyAntiquantMode | a->valueAntiquantMode | a->queryQuantMode | a->pseType),
           "every quantization mode, and pseType, must be 0");
    check_heads(a, &g);
    check_tensors(a, &g);
    check_mask(a, &g);
    if (!g.decoding) check_array(a->actualSeqLengths, "actualSeqLengths", &g);
    check_array(a->actualSeqLengthsKv, "actualSeqLengthsKv", &g);
    // The workspace grows with the lengths, so one that was sized for a capture's own will not do for an
    // update.
    operator_add_workspace(
        64 * (operator_is_sizing() ? g.batch * ceil_div(g.kv_room, CACHE_BLOCK) : check_lengths(a, &g)));
}
