/* Updraft's mixture-of-experts runner on the CPU, for use in another engine. Pack a layer's weights once,
 * then run tokens through it. examples/experts.c is a whole program.
 *
 * An expert is w2(activation(gate, up)), where w13 makes gate and up. A token's result has the same bits
 * whatever the other tokens and the number of threads. Nothing here allocates after packing.
 *
 * Later releases add fields only at the end of ud_experts_weights, and values only at the end of an enum. */
#ifndef UPDRAFT_EXPERTS_H
#define UPDRAFT_EXPERTS_H

#include "updraft/updraft.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ud_dtype { UD_FLOAT32, UD_FLOAT16, UD_BFLOAT16 } ud_dtype;

/* Of a gate g and an up u. clip(u) keeps u within +-limit. */
typedef enum ud_activation {
    UD_SWIGLU,              /* silu(g) * u */
    UD_GEGLU,               /* gelu(g) * u, in the tanh form */
    UD_SWIGLU_OAI,          /* h * sigmoid(alpha * h) * (clip(u) + 1), where h = min(g, limit) */
    UD_SWIGLU_CLAMP_AFTER,  /* min(silu(g), limit) * clip(u) */
    UD_SWIGLU_CLAMP_BEFORE, /* silu(min(g, limit)) * clip(u) */
    UD_SITU,                /* alpha * tanh(g / alpha) * sigmoid(g) * limit * tanh(u / limit) */
} ud_activation;

/* Start from UD_EXPERTS_WEIGHTS_INIT. Arrays are dense and row-major. */
typedef struct ud_experts_weights {
    size_t size; /* of this struct as the caller was compiled */

    int32_t experts, hidden_size, intermediate_size;
    ud_dtype dtype;       /* of all four arrays */
    const void *w13;      /* [experts][2 * intermediate_size][hidden_size]: gate's rows, then up's */
    const void *w2;       /* [experts][hidden_size][intermediate_size] */
    const void *w13_bias; /* [experts][2 * intermediate_size], or NULL */
    const void *w2_bias;  /* [experts][hidden_size], or NULL */
    bool interleaved;     /* gate's and up's rows alternate instead, as in gpt-oss */

    ud_activation activation;
    float alpha; /* above 0 where the formula has one, and otherwise 0 */
    float limit; /* 0 is none: g and u stay as they are */
} ud_experts_weights;

/* clang-format off */
#define UD_EXPERTS_WEIGHTS_INIT {.size = sizeof(ud_experts_weights)}
/* clang-format on */

/* Compute threads, which any number of layers may share. Their calls take turns. */
typedef struct ud_compute ud_compute;
typedef struct ud_experts ud_experts;

/* Of the options, "threads" and "cpu-level" apply. NULL takes the defaults. */
ud_compute *ud_compute_open(const ud_options *options, ud_error *error);

/* Free its layers first. */
void ud_compute_close(ud_compute *compute);

/* The weights are copied, and must be finite. */
ud_experts *ud_experts_pack(ud_compute *compute, const ud_experts_weights *weights, ud_error *error);
void ud_experts_free(ud_experts *experts);

/* output[t] = the sum over j of topk_weights[t][j] * expert topk_ids[t][j] of input[t], added in that order.
 * An id of -1 adds nothing. Input and output are [tokens][hidden_size], and may be the same array. */
bool ud_experts_run(ud_experts *experts, size_t tokens, const float *input, int32_t top_k,
                    const int32_t *topk_ids, const float *topk_weights, float *output, ud_error *error);

/* With 2, 0 and 3 rows for three experts, the first is {2, 2, 5} and the second {2, 0, 3}. */
typedef enum ud_group_list { UD_GROUP_LIST_CUMULATIVE, UD_GROUP_LIST_COUNTS } ud_group_list;

/* For a caller with a dispatcher of its own: rows already sorted by expert, and a list with an entry for each
 * expert. Each output row is its expert's, unweighted. Rows past the list's total are padding, and are left
 * alone. */
bool ud_experts_run_sorted(ud_experts *experts, size_t rows, const float *input, const int64_t *group_list,
                           ud_group_list kind, float *output, ud_error *error);

#ifdef __cplusplus
}
#endif

#endif
