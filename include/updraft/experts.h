/* Updraft's mixture-of-experts runner on the CPU, for use in another engine. Pack a layer's weights once,
 * then run tokens through it. examples/experts.c is a whole program.
 *
 * An expert is w2(activation(gate, up)), where w13 makes gate and up. A token's result has the same bits
 * whatever the other tokens and the number of threads. ud_experts_run and ud_experts_run_sorted allocate
 * nothing.
 *
 * Later releases add fields only at the end of a struct, and values only at the end of an enum. */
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
    UD_GEGLU_ERF,           /* gelu(g) * u, in the exact form */

    /* These have no up, so w13 has intermediate_size rows for each expert. */
    UD_SILU,
    UD_GELU,         /* in the exact form */
    UD_RELU_SQUARED, /* max(g, 0)^2 */
} ud_activation;

/* What quantized weights are stored as. Those of 4 bits come two to a byte, the first in the low bits, and a
 * row is whole bytes. */
typedef enum ud_codes {
    UD_CODES_NONE,
    UD_CODES_INT8,
    UD_CODES_UINT8, /* less the zero point, or 128 */
    UD_CODES_UINT4, /* less the zero point, or 8 */
    UD_CODES_E4M3,
    UD_CODES_E2M1,
} ud_codes;

/* What is done to the rows that quantized weights multiply. */
typedef enum ud_inputs {
    UD_INPUTS_FREE,  /* whatever is fastest and loses next to nothing */
    UD_INPUTS_INT8,  /* for integer codes: each is scaled by its largest magnitude over 127, and rounded */
    UD_INPUTS_MXFP8, /* for the others: they become E4M3, in blocks of 32 that share a power of two */
} ud_inputs;

/* Start from UD_EXPERTS_WEIGHTS_INIT. Arrays are dense and row-major. */
typedef struct ud_experts_weights {
    size_t size; /* of this struct as the caller was compiled */

    int32_t experts, hidden_size, intermediate_size;
    ud_dtype dtype;       /* of all four arrays, unless a field below says otherwise */
    const void *w13;      /* [experts][2 * intermediate_size][hidden_size]: gate's rows, then up's */
    const void *w2;       /* [experts][hidden_size][intermediate_size] */
    const void *w13_bias; /* [experts][2 * intermediate_size], or NULL */
    const void *w2_bias;  /* [experts][hidden_size], or NULL */
    bool interleaved;     /* gate's and up's rows alternate instead, as in gpt-oss */

    ud_activation activation;
    float alpha; /* above 0 where the formula has one, and otherwise 0 */
    float limit; /* 0 is none: g and u stay as they are */

    /* With codes, a weight is its code's value times the scale of its block. */
    ud_codes codes; /* of w13 and w2 */
    ud_inputs inputs;
    int32_t block_rows, block_columns;  /* of an expert's matrix; 0 is all, and the last may be short */
    const void *w13_scales, *w2_scales; /* [experts][blocks down][blocks across] */
    /* For unsigned codes, and otherwise NULL. Shaped like the scales, but those of 4 bits share a byte with
     * the block below. */
    const uint8_t *w13_zero_points, *w2_zero_points;
    ud_dtype scale_dtype;
    bool e8m0_scales; /* they are bytes instead; for E4M3 and E2M1 */

    bool float32_biases; /* whatever `dtype` is */
} ud_experts_weights;

/* Start from UD_EXPERTS_BATCH_INIT.
 * output[t] = scale * the sum over j of topk_weights[t][j] * expert topk_ids[t][j] of input[t]. */
typedef struct ud_experts_batch {
    size_t size; /* of this struct as the caller was compiled */

    size_t tokens;
    int32_t top_k;
    ud_dtype dtype;            /* of input and output */
    const void *input;         /* [tokens][hidden_size] */
    const int32_t *topk_ids;   /* [tokens][top_k]; -1 adds nothing */
    const float *topk_weights; /* the same */
    void *output;              /* like the input, which it may be */
    float scale;
    bool weights_on_input; /* they multiply the experts' inputs instead; w13 must have no bias */
    bool no_combine;       /* the output is the terms of the sum, [tokens][top_k][hidden_size] */
} ud_experts_batch;

/* clang-format off */
#define UD_EXPERTS_WEIGHTS_INIT {.size = sizeof(ud_experts_weights)}
#define UD_EXPERTS_BATCH_INIT {.size = sizeof(ud_experts_batch), .scale = 1}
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

/* The same with a batch's choices, on any threads of the CPU level that the layer was packed for. */
bool ud_experts_apply(ud_compute *compute, const ud_experts *experts, const ud_experts_batch *batch,
                      ud_error *error);

/* Gives the same bits from weights that are not packed, and keeps nothing of them. It reads only the chosen
 * experts. A NaN in floats spreads; one in codes or scales is an error, which may leave part of the output
 * written. */
bool ud_experts_apply_unpacked(ud_compute *compute, const ud_experts_weights *weights,
                               const ud_experts_batch *batch, ud_error *error);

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
