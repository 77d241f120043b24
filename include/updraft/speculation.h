/* Kernels that verify trees of drafted tokens and place them, for use in another engine. They have the names,
 * arrays and types of SGLang's; docs/speculation-kernels.md lists the differences.
 *
 * Arrays are dense, row-major and in host memory. A call that fails has written nothing. Nothing here keeps
 * state, so any number of threads may call at once.
 *
 * Later releases add fields only at the end of a struct. */
#ifndef UPDRAFT_SPECULATION_H
#define UPDRAFT_SPECULATION_H

#include "updraft/updraft.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A batch of trees, and the arrays for what is accepted of them. Start from UD_DRAFT_TREES_INIT.
 * Node 0 is the root, whose candidate and sibling are ignored. So is any node that no link leads to. */
typedef struct ud_draft_trees {
    size_t size; /* of this struct as the caller was compiled */

    size_t batch_size;
    size_t num_draft_tokens; /* nodes in each tree, with the root */
    size_t num_spec_step;    /* accept_index's width, which the longest path must fit, with its root */
    size_t predicts_length;

    /* Each is [batch_size][num_draft_tokens]. */
    const int64_t *candidates;           /* the node's token */
    const int64_t *retrive_index;        /* its place in predicts; usually its own place in this array */
    const int64_t *retrive_next_token;   /* its first child, as a node of the same tree, or -1 */
    const int64_t *retrive_next_sibling; /* its parent's next child, or -1 */

    /* Only the root's and the accepted nodes' entries are written. Callers usually fill in -1 first. */
    int32_t *predicts;         /* [predicts_length]: the token that follows the node */
    int32_t *accept_index;     /* [batch_size][num_spec_step]: the path's retrive_index values, root first */
    int32_t *accept_token_num; /* [batch_size]: the path's length without the root */
} ud_draft_trees;

/* Start from UD_TREE_SAMPLING_INIT. Samples and thresholds are from 0 to 1. */
typedef struct ud_tree_sampling {
    size_t size; /* of this struct as the caller was compiled */

    size_t vocab_size;
    const float *uniform_samples;                    /* [batch_size][num_draft_tokens] */
    const float *uniform_samples_for_final_sampling; /* [batch_size] */
    const float *target_probs; /* [batch_size][num_draft_tokens][vocab_size]: of the token after each node */

    /* NULL, or shaped like target_probs and normally all 0. Each rejected child's probability is written into
     * its parent's row, and the last token is drawn from max(target_probs - draft_probs, 0). If the path
     * fills accept_index, it is drawn from target_probs alone. */
    float *draft_probs;

    float threshold_single, threshold_acc; /* below 1, they accept more and bias the output */
} ud_tree_sampling;

/* A span of positions for each request, and their cache slots. Start from UD_TOKEN_SPANS_INIT. */
typedef struct ud_token_spans {
    size_t size; /* of this struct as the caller was compiled */

    size_t pool_size, pool_len;
    int32_t *req_to_token; /* [pool_size][pool_len]: the slot of each position of each request */

    size_t batch_size;
    const int64_t *req_pool_indices, *start_offset, *end_offset; /* [batch_size]; a span excludes its end */

    size_t out_cache_loc_length;
    void *out_cache_loc; /* the spans' slots, one span after another; any further entries are left alone */
    bool int64_slots;    /* its type, rather than int32_t */
} ud_token_spans;

/* clang-format off */
#define UD_TOKEN_SPANS_INIT {.size = sizeof(ud_token_spans)}
#define UD_DRAFT_TREES_INIT {.size = sizeof(ud_draft_trees)}
#define UD_TREE_SAMPLING_INIT {.size = sizeof(ud_tree_sampling), .threshold_single = 1, .threshold_acc = 1}
/* clang-format on */

/* From the root, moves to the first child whose token the target predicts, for as long as there is one.
 * target_predict has batch_size * num_draft_tokens entries, and is indexed by retrive_index. */
bool ud_verify_tree_greedy(const ud_draft_trees *trees, const int64_t *target_predict, ud_error *error);

/* From the root, moves to the first child whose probability is at least threshold_single, or brings the sum
 * over the children so far, divided by threshold_acc, up to the node's uniform sample. Where no child does,
 * it draws one of the other tokens and stops. With both thresholds at 1 and no two siblings alike, the tokens
 * have the target's distribution. */
bool ud_tree_speculative_sampling_target_only(const ud_draft_trees *trees, const ud_tree_sampling *sampling,
                                              ud_error *error);

/* Both keep the likeliest tokens of each row, and any that tie with the last of them. They scale those to a
 * sum of 1 and zero the rest. probs and output are [rows][vocab_size], and may be the same array.
 *
 * top_k[row] is how many to keep, or -1 for all. top_p[row], from 0 to 1, keeps the fewest that have that
 * share of the row's sum, and at least one. */
bool ud_top_k_renorm_prob(size_t rows, size_t vocab_size, const float *probs, const int32_t *top_k,
                          float *output, ud_error *error);
bool ud_top_p_renorm_prob(size_t rows, size_t vocab_size, const float *probs, const float *top_p,
                          float *output, ud_error *error);

/* The first copies out_cache_loc into req_to_token, and the second copies the other way. */
bool ud_assign_req_to_token_pool(const ud_token_spans *spans, ud_error *error);
bool ud_cache_loc_update(const ud_token_spans *spans, ud_error *error);

#ifdef __cplusplus
}
#endif

#endif
