// Sorting tokens by expert, and adding the experts' rows back together.
#include "nnopbase/loops.h"
#include "operators/formulas.h"
#include "operators/quantize.h"

// A choice is one of a token's k experts. Choices are numbered token by token.
struct routes {
    int64_t rows;    // choices of an expert in the range
    int64_t *choice; // of each row
    int64_t *expert; // of each row, counted from the start of the range
    int64_t *counts; // of each expert in the range
};

static struct routes route(const struct tensor *choices, int64_t experts, int64_t first, int64_t end) {
    struct routes routes = {.choice = scratch(choices->count, sizeof(int64_t)),
                            .expert = scratch(choices->count, sizeof(int64_t)),
                            .counts = scratch(end - first, sizeof(int64_t))};
    struct ranked *order = scratch(choices->count, sizeof *order);
    for (int64_t i = 0; i < choices->count; i++) {
        int64_t expert = index_at(choices, i, experts);
        if (expert >= first && expert < end)
            order[routes.rows++] = (struct ranked){(double)(first - expert), i};
    }
    sort_ranked(order, routes.rows);
    for (int64_t row = 0; row < routes.rows; row++) {
        routes.choice[row] = order[row].index;
        routes.expert[row] = (int64_t)-order[row].value;
        routes.counts[routes.expert[row]]++;
    }
    return routes;
}

#define TOKENS(X)                                                                                            \
    X(TENSOR, x, FLOATS | ONLY(I8))                                                                          \
    X(TENSOR, expertIdx, ONLY(I32))
#define SCALES(X)                                                                                            \
    X(TENSOR, scale, ONLY(F32), OPTIONAL)                                                                    \
    X(TENSOR, offset, 0, ABSENT)
#define SIZES(X)                                                                                             \
    X(INT64, activeNum)                                                                                      \
    X(INT64, expertCapacity)                                                                                 \
    X(INT64, expertNum)                                                                                      \
    X(INT64, dropPadMode)                                                                                    \
    X(INT64, expertTokensNumType)
#define ROWS(X)                                                                                              \
    X(TENSOR, expandedXOut, FLOATS | ONLY(I8) | FP8 | ONLY(E2M1), OUT)                                       \
    X(TENSOR, expandedRowIdxOut, ONLY(I32), OUT)
#define OLD_COUNTS(X)                                                                                        \
    X(TENSOR, expertTokensOut, ONLY(I32), OPTIONAL | EMPTY | OUT)                                            \
    X(TENSOR, expertTokensBeforeCapacityOut, ONLY(I32), OPTIONAL | EMPTY | OUT)
#define ROUTING_V3(X)                                                                                        \
    TOKENS(X)                                                                                                \
    SCALES(X)                                                                                                \
    SIZES(X)                                                                                                 \
    X(FLAG, expertTokensNumFlag)                                                                             \
    X(INT64, quantMode)                                                                                      \
    X(ARRAY, activeExpertRange)                                                                              \
    X(INT64, rowIdxType)                                                                                     \
    ROWS(X) X(TENSOR, expertTokensOut, ONLY(I64), OUT)                                                       \
    X(TENSOR, expandedScaleOut, ONLY(F32) | ONLY(E8M0), OUT)
#define ROUTING_V2(X)                                                                                        \
    TOKENS(X) SIZES(X) X(FLAG, expertTokensBeforeCapacityFlag)                                               \
    ROWS(X) OLD_COUNTS(X)
#define ROUTING_QUANT_V2(X)                                                                                  \
    TOKENS(X)                                                                                                \
    SCALES(X)                                                                                                \
    SIZES(X)                                                                                                 \
    X(FLAG, expertTokensBeforeCapacityFlag)                                                                  \
    X(INT64, quantMode)                                                                                      \
    ROWS(X) OLD_COUNTS(X) X(TENSOR, expandedScaleOut, ONLY(F32), OUT)
#define EVERY_ROUTING(X)                                                                                     \
    ROUTING_V3(X) X(FLAG, expertTokensBeforeCapacityFlag)                                                    \
    X(TENSOR, expertTokensBeforeCapacityOut)
ARGUMENTS(routing, EVERY_ROUTING);

enum quant_mode { UNQUANTIZED = -1, DYNAMIC_INT8 = 1, MX_E5M2 = 2, MX_E4M3 = 3, MX_E2M1 = 9 };
enum { MX_BLOCK = 32, MAX_EXPERTS = 10240 };

static int64_t quant_mode(const struct routing *a) {
    return a->expandedScaleOut ? a->quantMode : UNQUANTIZED;
}

static enum type expanded_type(const struct routing *a) {
    int64_t mode = quant_mode(a);
    if (mode == UNQUANTIZED) return a->x->type;
    expect_type(a->x, mode == DYNAMIC_INT8 ? FLOATS : HALVES);
    if (mode == DYNAMIC_INT8) return I8;
    expect(on_950() && operator_version() == 3 && (mode == MX_E5M2 || mode == MX_E4M3 || mode == MX_E2M1),
           "%s has no quantMode %" PRId64, settings.soc_name, mode);
    return mode == MX_E5M2 ? E5M2 : mode == MX_E4M3 ? E4M3 : E2M1;
}

static void check_rows(const struct routing *a, int64_t experts) {
    expect_rank(a->x, 2, 2);
    expect_rank(a->expertIdx, 2, 2);
    int64_t tokens = dim(a->x, 0), width = dim(a->x, 1), rows = a->expertIdx->count;
    expect_shape(a->expertIdx, SHAPE(tokens, dim(a->expertIdx, 1)));
    expect_range("dropPadMode", a->dropPadMode, 0, 0);
    enum type type = expanded_type(a);
    expect_type(a->expandedXOut, ONLY(type));
    expect_shape(a->expandedXOut, SHAPE(rows, width));
    expect_shape(a->expandedRowIdxOut, SHAPE(rows));
    if (!type_in(type, MICROSCALING)) {
        expect_type(a->expandedScaleOut, ONLY(F32));
        expect_shape(a->expandedScaleOut, SHAPE(rows));
        expect_shape(a->scale, quant_mode(a) == UNQUANTIZED ? SHAPE(tokens) : SHAPE(experts, width));
        return;
    }
    int64_t pairs = ceil_div(width, 2 * MX_BLOCK);
    expect_absent(a->scale, "in an MX mode");
    if (type == E2M1) expect_multiple("the last dimension", width, 2);
    expect_type(a->expandedScaleOut, ONLY(E8M0));
    expect_shape(a->expandedScaleOut, type == E2M1 ? SHAPE(rows, pairs, 2) : SHAPE(rows, 2 * pairs));
}

static void write_rows(const struct routing *a, const struct routes *routes) {
    int64_t width = dim(a->x, 1), mode = quant_mode(a);
    float *values = scratch(width, sizeof *values);
    for (int64_t i = 0; !a->rowIdxType && i < a->expertIdx->count; i++)
        tensor_set(a->expandedRowIdxOut, i, -1);
    for (int64_t row = 0; row < routes->rows; row++) {
        int64_t choice = routes->choice[row], token = choice / dim(a->expertIdx, 1);
        tensor_set(a->expandedRowIdxOut, a->rowIdxType ? row : choice,
                   (double)(a->rowIdxType ? choice : row));
        if (mode == UNQUANTIZED) {
            tensor_copy(a->expandedXOut, row * width, a->x, token * width, width);
            if (a->scale) tensor_copy(a->expandedScaleOut, row, a->scale, token, 1);
            continue;
        }
        loop_widen(a->x->type, a->x->data, tensor_position(a->x, token * width), 1, width, values);
        for (int64_t i = 0; a->scale && i < width; i++)
            values[i] *= (float)tensor_get(a->scale, routes->expert[row] * width + i);
        if (mode == DYNAMIC_INT8)
            quantize_row(values, a->expandedXOut, a->expandedScaleOut, row);
        else
            quantize_row_mx(values, MX_BLOCK, false, a->expandedXOut, a->expandedScaleOut, row);
    }
}

enum { V3_COUNTS = 1, V3_PAIRS = 2 };

static void check_routing_v3(const struct routing *a) {
    expect_range("activeNum", a->activeNum, a->expertIdx->count, a->expertIdx->count);
    expect_range("expertTokensNumType", a->expertTokensNumType, V3_COUNTS, V3_PAIRS);
    expect_range("expertNum", a->expertNum, 1,
                 a->expertTokensNumType == V3_PAIRS ? MAX_EXPERTS / 2 : MAX_EXPERTS);
    expect(a->expertTokensNumFlag, "expertTokensNumFlag must be true");
    expect_range("rowIdxType", a->rowIdxType, 0, 1);
    expect_range("the length of activeExpertRange", a->activeExpertRange->count, 2, 2);
    const int64_t *range = a->activeExpertRange->values;
    expect_range("the start of activeExpertRange", range[0], 0, a->expertNum - 1);
    expect_range("the end of activeExpertRange", range[1], range[0] + 1, a->expertNum);
    expect_shape(a->expertTokensOut,
                 a->expertTokensNumType == V3_PAIRS ? SHAPE(a->expertNum, 2) : SHAPE(range[1] - range[0]));
    check_rows(a, range[1] - range[0]);
}

static void run_routing_v3(const struct routing *a) {
    int64_t first = a->activeExpertRange->values[0], end = a->activeExpertRange->values[1], at = 0;
    struct routes routes = route(a->expertIdx, a->expertNum, first, end);
    write_rows(a, &routes);
    for (int64_t expert = first; expert < end; expert++) {
        int64_t count = routes.counts[expert - first];
        if (a->expertTokensNumType == V3_PAIRS && !count) continue;
        if (a->expertTokensNumType == V3_PAIRS) tensor_set(a->expertTokensOut, at++, (double)expert);
        tensor_set(a->expertTokensOut, at++, (double)count);
    }
    // One pair of zeros ends a list of pairs.
    for (int64_t i = at; i < at + 2 && i < a->expertTokensOut->count; i++)
        tensor_set(a->expertTokensOut, i, 0);
}

OPERATOR(MoeInitRoutingV3, routing, ROUTING_V3, check_routing_v3, run_routing_v3, RECENT, .version = 3,
         .tiled = true, .needs_workspace = true)

enum { V2_NOTHING, V2_CUMULATIVE, V2_COUNTS };

static void check_routing_v2(const struct routing *a) {
    expect_type(a->x, FLOATS);
    if (a->expandedScaleOut) expect_range("quantMode", a->quantMode, DYNAMIC_INT8, DYNAMIC_INT8);
    if (a->activeNum) expect_range("activeNum", a->activeNum, a->expertIdx->count, INT64_MAX);
    expect_range("expertCapacity", a->expertCapacity, 0, INT64_MAX);
    expect_range("expertTokensCountOrCumsumFlag", a->expertTokensNumType, V2_NOTHING, V2_COUNTS);
    expect_range("expertNum", a->expertNum, a->expertTokensNumType != V2_NOTHING || a->scale, MAX_EXPERTS);
    if (a->expertTokensNumType != V2_NOTHING) {
        expect_present(a->expertTokensOut, "expertTokensCountOrCumsumOut", "when its flag is set");
        expect_shape(a->expertTokensOut, SHAPE(a->expertNum));
    }
    check_rows(a, a->expertNum);
}

static void run_routing_v2(const struct routing *a) {
    int64_t experts = a->expertNum ? a->expertNum : MAX_EXPERTS, total = 0;
    struct routes routes = route(a->expertIdx, experts, 0, experts);
    write_rows(a, &routes);
    for (int64_t expert = 0; a->expertTokensNumType != V2_NOTHING && expert < experts; expert++) {
        total += routes.counts[expert];
        tensor_set(a->expertTokensOut, expert,
                   (double)(a->expertTokensNumType == V2_COUNTS ? routes.counts[expert] : total));
    }
}

OPERATOR(MoeInitRoutingV2, routing, ROUTING_V2, check_routing_v2, run_routing_v2, .version = 2, .tiled = true,
         .needs_workspace = true)
OPERATOR(MoeInitRoutingQuantV2, routing, ROUTING_QUANT_V2, check_routing_v2, run_routing_v2, .version = 2,
         .tiled = true, .needs_workspace = true)

#define UNPERMUTE(X)                                                                                         \
    X(TENSOR, permutedTokens, FLOATS, STRIDED)                                                               \
    X(TENSOR, sortedIndices, ONLY(I32), STRIDED)                                                             \
    X(TENSOR, probs, FLOATS, OPTIONAL | STRIDED)                                                             \
    X(FLAG, paddedMode)                                                                                      \
    X(ARRAY, restoreShape, 0, ABSENT)                                                                        \
    X(TENSOR, out, FLOATS, OUT)
ARGUMENTS(unpermute, UNPERMUTE);

static int64_t choices_per_token(const struct unpermute *a) {
    return a->probs ? dim(a->probs, 1) : 1;
}

static void check_unpermute(const struct unpermute *a) {
    expect(!a->paddedMode, "paddedMode must be false");
    expect_rank(a->permutedTokens, 2, 2);
    expect_rank(a->probs, 2, 2);
    int64_t k = choices_per_token(a), tokens = a->probs ? dim(a->probs, 0) : a->sortedIndices->count;
    expect_range("k", k, 1, 512);
    expect_shape(a->sortedIndices, SHAPE(tokens * k));
    expect_type(a->out, ONLY(a->permutedTokens->type));
    expect_shape(a->out, SHAPE(tokens, dim(a->permutedTokens, 1)));
}

static void run_unpermute(const struct unpermute *a) {
    int64_t k = choices_per_token(a), width = dim(a->out, 1);
    const float *rows = tensor_read(a->permutedTokens);
    float *sums = scratch(a->out->count, sizeof *sums);
    for (int64_t i = 0; i < a->sortedIndices->count; i++) {
        int64_t row = index_at(a->sortedIndices, i, dim(a->permutedTokens, 0));
        float weight = a->probs ? (float)tensor_get(a->probs, i) : 1;
        // The kernel of A2 and A3 skips a row of weight 0, so that row need not have been written.
        if (weight != 0 || on_950()) loop_add_scaled(sums + i / k * width, weight, rows + row * width, width);
    }
    tensor_write(a->out, sums);
}

OPERATOR(MoeTokenUnpermute, unpermute, UNPERMUTE, check_unpermute, run_unpermute, .tiled = true,
         .needs_workspace = true)
