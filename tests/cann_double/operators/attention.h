// FusedInferAttentionScore: its parameters, and what they come to.
#pragma once

#include "nnopbase/rules.h"

#define UNMODELLED(X, name) X(TENSOR, name, 0, ABSENT)

#define ATTENTION_TENSORS(X)                                                                                 \
    X(TENSOR, query, HALVES)                                                                                 \
    X(LIST, key, HALVES)                                                                                     \
    X(LIST, value, HALVES)                                                                                   \
    UNMODELLED(X, pseShift)                                                                                  \
    X(TENSOR, attenMask, ONLY(BOOL) | ONLY(I8) | ONLY(U8), OPTIONAL)                                         \
    X(ARRAY, actualSeqLengths, 0, OPTIONAL)                                                                  \
    X(ARRAY, actualSeqLengthsKv, 0, OPTIONAL)                                                                \
    UNMODELLED(X, deqScale1)                                                                                 \
    UNMODELLED(X, quantScale1)                                                                               \
    UNMODELLED(X, deqScale2)                                                                                 \
    UNMODELLED(X, quantScale2)                                                                               \
    UNMODELLED(X, quantOffset2)                                                                              \
    UNMODELLED(X, antiquantScale)                                                                            \
    UNMODELLED(X, antiquantOffset)                                                                           \
    X(TENSOR, blockTable, ONLY(I32), OPTIONAL)                                                               \
    UNMODELLED(X, queryPaddingSize)                                                                          \
    UNMODELLED(X, kvPaddingSize)                                                                             \
    UNMODELLED(X, keyAntiquantScale)                                                                         \
    UNMODELLED(X, keyAntiquantOffset)                                                                        \
    UNMODELLED(X, valueAntiquantScale)                                                                       \
    UNMODELLED(X, valueAntiquantOffset)                                                                      \
    UNMODELLED(X, keySharedPrefix)                                                                           \
    UNMODELLED(X, valueSharedPrefix)                                                                         \
    X(ARRAY, actualSharedPrefixLen, 0, ABSENT)                                                               \
    X(TENSOR, queryRope, HALVES, OPTIONAL)                                                                   \
    X(TENSOR, keyRope, HALVES, OPTIONAL)                                                                     \
    UNMODELLED(X, keyRopeAntiquantScale)
#define ATTENTION_V4_TENSORS(X)                                                                              \
    ATTENTION_TENSORS(X) UNMODELLED(X, dequantScaleQuery)                                                    \
    X(TENSOR, learnableSink, HALVES, OPTIONAL)
#define ATTENTION_ATTRIBUTES(X)                                                                              \
    X(INT64, numHeads)                                                                                       \
    X(REAL, scaleValue)                                                                                      \
    X(INT64, preTokens)                                                                                      \
    X(INT64, nextTokens)                                                                                     \
    X(TEXT, inputLayout)                                                                                     \
    X(INT64, numKeyValueHeads)                                                                               \
    X(INT64, sparseMode)                                                                                     \
    X(INT64, innerPrecise)                                                                                   \
    X(INT64, blockSize)                                                                                      \
    X(INT64, antiquantMode)                                                                                  \
    X(FLAG, softmaxLseFlag)                                                                                  \
    X(INT64, keyAntiquantMode)                                                                               \
    X(INT64, valueAntiquantMode)
#define ATTENTION_OUTPUTS(X)                                                                                 \
    X(TENSOR, attentionOut, HALVES, OUT)                                                                     \
    X(TENSOR, softmaxLse, ONLY(F32), OPTIONAL | EMPTY | OUT)

#define ATTENTION_V3(X) ATTENTION_TENSORS(X) ATTENTION_ATTRIBUTES(X) ATTENTION_OUTPUTS(X)
#define ATTENTION_V4(X)                                                                                      \
    ATTENTION_V4_TENSORS(X) ATTENTION_ATTRIBUTES(X) X(INT64, queryQuantMode)                                 \
    ATTENTION_OUTPUTS(X)
#define ATTENTION_V5(X)                                                                                      \
    ATTENTION_V4_TENSORS(X)                                                                                  \
    X(ARRAY, qStartIdx, 0, ABSENT)                                                                           \
    X(ARRAY, kvStartIdx, 0, ABSENT)                                                                          \
    ATTENTION_ATTRIBUTES(X) X(INT64, queryQuantMode)                                                         \
    X(INT64, pseType)                                                                                        \
    ATTENTION_OUTPUTS(X)
ARGUMENTS(attention, ATTENTION_V5);

enum layout { TND, BSH, BSND, BNSD };
enum sparse_mode { DEFAULT_MASK, FULL_MASK, CAUSAL_FROM_START, CAUSAL_FROM_END, BAND };
enum { CACHE_BLOCK = 128, COMPRESSED_MASK = 2048, LATENT_SIZE = 512, ROPE_SIZE = 64 };

struct geometry {
    enum layout layout;
    int64_t batch, heads, kv_heads, head_size, value_size;
    int64_t query_room, kv_room; // positions of one sequence; in TND without pages, of all
    bool decoding;               // A2's and A3's kernel for one position, which knows only full masks
};

struct sequence {
    int64_t query_start, query_length, kv_start, kv_length;
};

struct geometry attention_geometry(const struct attention *a);
struct sequence attention_sequence(const struct attention *a, const struct geometry *g, int64_t index);
void attention_check(const struct attention *a);
