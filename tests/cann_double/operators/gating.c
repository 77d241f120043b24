// Choosing each token's experts.
#include "nnopbase/rules.h"
#include "operators/formulas.h"

static void check_choice(const struct tensor *x, int64_t k, const struct tensor *weights,
                         const struct tensor *experts) {
    expect_type(weights, ONLY(x->type));
    expect_shape(weights, shape_with(x->shape, -1, k));
    expect_shape(experts, weights->shape);
}

#define SOFTMAX_GATE(X)                                                                                      \
    X(TENSOR, x, FLOATS, STRIDED)                                                                            \
    X(TENSOR, finished, ONLY(BOOL), OPTIONAL | STRIDED)                                                      \
    X(INT64, k)                                                                                              \
    X(INT64, renorm)                                                                                         \
    X(FLAG, outputSoftmaxResultFlag)                                                                         \
    X(TENSOR, yOut, FLOATS, OUT)                                                                             \
    X(TENSOR, expertIdxOut, ONLY(I32), OUT)                                                                  \
    X(TENSOR, softmaxResultOut, ONLY(F32), OPTIONAL | EMPTY | OUT)
ARGUMENTS(softmax_gate, SOFTMAX_GATE);

static bool outputs_softmax(const struct softmax_gate *a) {
    return a->outputSoftmaxResultFlag && !a->renorm;
}

static void check_softmax_gate(const struct softmax_gate *a) {
    expect_rank(a->x, 2, 3);
    expect_range("k", a->k, 1, dim(a->x, -1) < 1024 ? dim(a->x, -1) : 1024);
    expect_range("renorm", a->renorm, 0, 1);
    expect_shape(a->finished, shape_without(a->x->shape, -1));
    check_choice(a->x, a->k, a->yOut, a->expertIdxOut);
    if (!outputs_softmax(a)) return;
    expect_present(a->softmaxResultOut, "softmaxResultOut", "when its flag is set");
    expect_shape(a->softmaxResultOut, a->x->shape);
}

static void run_softmax_gate(const struct softmax_gate *a) {
    int64_t experts = dim(a->x, -1);
    float *x = tensor_read(a->x), *weights = scratch(a->yOut->count, sizeof *weights);
    for (int64_t row = 0; row < a->x->count / experts; row++) {
        if (!a->renorm) softmax(x + row * experts, experts);
        const struct ranked *order = ranking(x + row * experts, experts);
        bool finished = a->finished && tensor_integer(a->finished, row);
        for (int64_t i = 0; i < a->k; i++) {
            weights[row * a->k + i] = (float)order[i].value;
            tensor_set(a->expertIdxOut, row * a->k + i, (double)(finished ? experts : order[i].index));
        }
        if (a->renorm) softmax(weights + row * a->k, a->k);
    }
    tensor_write(a->yOut, weights);
    if (outputs_softmax(a)) tensor_write(a->softmaxResultOut, x);
}

OPERATOR(MoeGatingTopKSoftmaxV2, softmax_gate, SOFTMAX_GATE, check_softmax_gate, run_softmax_gate,
         .tiled = true, .needs_workspace = true)

#define GROUP_GATE(X)                                                                                        \
    X(TENSOR, x, FLOATS, STRIDED)                                                                            \
    X(TENSOR, bias, FLOATS, OPTIONAL | STRIDED)                                                              \
    X(INT64, k)                                                                                              \
    X(INT64, kGroup)                                                                                         \
    X(INT64, groupCount)                                                                                     \
    X(INT64, groupSelectMode)                                                                                \
    X(INT64, renorm)                                                                                         \
    X(INT64, normType)                                                                                       \
    X(FLAG, outFlag)                                                                                         \
    X(REAL, routedScalingFactor)                                                                             \
    X(REAL, eps)                                                                                             \
    X(TENSOR, yOut, FLOATS, OUT)                                                                             \
    X(TENSOR, expertIdxOut, ONLY(I32), OUT)                                                                  \
    X(TENSOR, normOut, ONLY(F32), OUT)
ARGUMENTS(group_gate, GROUP_GATE);

enum { MAX_EXPERTS = 2048 };
enum norm { SOFTMAX, SIGMOID };
enum group_score { BEST, BEST_TWO };

static void check_group_gate(const struct group_gate *a) {
    expect_rank(a->x, 2, 2);
    int64_t experts = dim(a->x, 1);
    expect_range("groupCount", a->groupCount, 1, experts);
    expect_multiple("the number of experts", experts, a->groupCount);
    int64_t size = experts / a->groupCount;
    expect_range("the size of a group", size, 3, MAX_EXPERTS);
    expect_range("the number of experts with each group padded to 32",
                 ceil_div(size, 32) * 32 * a->groupCount, 1, MAX_EXPERTS);
    expect_range("kGroup", a->kGroup, 1, a->groupCount);
    expect_range("k", a->k, 1, size * a->kGroup);
    expect_range("groupSelectMode", a->groupSelectMode, BEST, BEST_TWO);
    expect_range("renorm", a->renorm, 0, 0);
    expect_range("normType", a->normType, SOFTMAX, SIGMOID);
    expect_type(a->bias, ONLY(a->x->type));
    expect_shape(a->bias, SHAPE(experts));
    expect_shape(a->normOut, a->x->shape);
    check_choice(a->x, a->k, a->yOut, a->expertIdxOut);
}

// The experts of the best groups, best first.
static const struct ranked *choose(const struct group_gate *a, const float *scores) {
    int64_t experts = dim(a->x, 1), size = experts / a->groupCount;
    float *biased = scratch(experts, sizeof *biased),
          *group_scores = scratch(a->groupCount, sizeof *group_scores);
    for (int64_t i = 0; i < experts; i++)
        biased[i] = scores[i] + (a->bias ? (float)tensor_get(a->bias, i) : 0);
    for (int64_t group = 0; group < a->groupCount; group++) {
        const struct ranked *best = ranking(biased + group * size, size);
        group_scores[group] = (float)(best[0].value + (a->groupSelectMode == BEST_TWO ? best[1].value : 0));
    }
    const struct ranked *groups = ranking(group_scores, a->groupCount);
    struct ranked *candidates = scratch(a->kGroup * size, sizeof *candidates);
    for (int64_t i = 0; i < a->kGroup * size; i++) {
        int64_t expert = groups[i / size].index * size + i % size;
        candidates[i] = (struct ranked){biased[expert], expert};
    }
    sort_ranked(candidates, a->kGroup * size);
    return candidates;
}

static void run_group_gate(const struct group_gate *a) {
    int64_t experts = dim(a->x, 1);
    float *x = tensor_read(a->x);
    for (int64_t row = 0; row < dim(a->x, 0); row++) {
        float *scores = x + row * experts, sum = 0;
        if (a->normType == SOFTMAX) softmax(scores, experts);
        for (int64_t i = 0; a->normType == SIGMOID && i < experts; i++) scores[i] = sigmoid(scores[i]);
        const struct ranked *chosen = choose(a, scores);
        for (int64_t i = 0; i < a->k; i++) sum += scores[chosen[i].index];
        float divisor =
            a->normType == SIGMOID ? sum + (float)a->eps : 1; // the kernel leaves softmax scores as they are
        for (int64_t i = 0; i < a->k; i++) {
            tensor_set(a->yOut, row * a->k + i,
                       scores[chosen[i].index] / divisor * (float)a->routedScalingFactor);
            tensor_set(a->expertIdxOut, row * a->k + i, (double)chosen[i].index);
        }
    }
    if (a->outFlag) tensor_write(a->normOut, x);
}

OPERATOR(MoeGatingTopK, group_gate, GROUP_GATE, check_group_gate, run_group_gate, RECENT, .tiled = true,
         .needs_workspace = true)
