/* The public speculation kernels: checks on the callers' structs, sizes and pointers. */
#include <stdlib.h>

#include "engine/kernels/arguments.h"
#include "engine/sized_struct.h"
#include "speculate/linked_trees.h"
#include "speculate/probs.h"

/* With these, an index fits the int32_t that holds it, and no array's bytes overflow. */
enum { MAX_NODES = 1 << 20, MAX_VOCAB = 1 << 24 };

static bool read_trees(ud_draft_trees *trees, const ud_draft_trees *given, ud_error *error) {
    static const struct sized_struct kind = {"ud_draft_trees", "UD_DRAFT_TREES_INIT",
                                             offsetof(ud_draft_trees, accept_token_num) + sizeof(int32_t *),
                                             sizeof(ud_draft_trees)};
    if (!given) return FAIL(error, UD_ERR_INVALID, "trees is NULL");
    return sized_struct_read(&kind, trees, given, error) &&
           check_count("num_draft_tokens", trees->num_draft_tokens, 1, MAX_NODES, error) &&
           check_count("num_spec_step", trees->num_spec_step, 1, MAX_NODES, error) &&
           check_count("batch_size", trees->batch_size, 0, INT32_MAX / trees->num_draft_tokens, error) &&
           check_count("predicts_length", trees->predicts_length, trees->batch_size > 0, INT32_MAX, error);
}

static bool read_sampling(ud_tree_sampling *sampling, const ud_tree_sampling *given, ud_error *error) {
    static const struct sized_struct kind = {"ud_tree_sampling", "UD_TREE_SAMPLING_INIT",
                                             offsetof(ud_tree_sampling, threshold_acc) + sizeof(float),
                                             sizeof(ud_tree_sampling)};
    if (!given) return FAIL(error, UD_ERR_INVALID, "sampling is NULL");
    return sized_struct_read(&kind, sampling, given, error) &&
           check_count("vocab_size", sampling->vocab_size, 1, MAX_VOCAB, error);
}

/* Greedy verification has a `sampling` of all zeros. */
static bool check_tree_arrays(const ud_draft_trees *trees, const int64_t *target_predict,
                              const ud_tree_sampling *sampling, ud_error *error) {
    const size_t batch = trees->batch_size, nodes = batch * trees->num_draft_tokens;
    const size_t links = nodes * sizeof(int64_t), probs = nodes * sampling->vocab_size * sizeof(float);
    const size_t sample = sampling->vocab_size > 0 ? sizeof(float) : 0;
    const struct array arrays[] = {
        {"candidates", trees->candidates, links, false},
        {"retrive_index", trees->retrive_index, links, false},
        {"retrive_next_token", trees->retrive_next_token, links, false},
        {"retrive_next_sibling", trees->retrive_next_sibling, links, false},
        {"target_predict", target_predict, sample ? 0 : links, false},
        {"uniform_samples", sampling->uniform_samples, nodes * sample, false},
        {"uniform_samples_for_final_sampling", sampling->uniform_samples_for_final_sampling, batch * sample,
         false},
        {"target_probs", sampling->target_probs, probs, false},
        {"draft_probs", sampling->draft_probs, sampling->draft_probs ? probs : 0, true},
        {"predicts", trees->predicts, trees->predicts_length * sizeof(int32_t), true},
        {"accept_index", trees->accept_index, batch * trees->num_spec_step * sizeof(int32_t), true},
        {"accept_token_num", trees->accept_token_num, batch * sizeof(int32_t), true},
    };
    return check_arrays(arrays, COUNT_OF(arrays), error);
}

bool ud_verify_tree_greedy(const ud_draft_trees *trees, const int64_t *target_predict, ud_error *error) {
    ud_draft_trees batch = UD_DRAFT_TREES_INIT;
    return (read_trees(&batch, trees, error) &&
            check_tree_arrays(&batch, target_predict, &(ud_tree_sampling){0}, error) &&
            linked_trees_verify(&batch, target_predict, error)) ||
           FAIL_IN(error, "verify_tree_greedy");
}

bool ud_tree_speculative_sampling_target_only(const ud_draft_trees *trees, const ud_tree_sampling *sampling,
                                              ud_error *error) {
    ud_draft_trees batch = UD_DRAFT_TREES_INIT;
    ud_tree_sampling rule = UD_TREE_SAMPLING_INIT;
    return (read_trees(&batch, trees, error) && read_sampling(&rule, sampling, error) &&
            check_tree_arrays(&batch, NULL, &rule, error) && linked_trees_sample(&batch, &rule, error)) ||
           FAIL_IN(error, "tree_speculative_sampling_target_only");
}

static bool check_filters(int32_t top_k, float top_p, ud_error *error) {
    if (top_k < 1 && top_k != -1)
        return FAIL(error, UD_ERR_INVALID, "top_k is %d, but must be at least 1, or -1 for all", top_k);
    return (top_p >= 0 && top_p <= 1) ||
           FAIL(error, UD_ERR_INVALID, "top_p is %g, but must be from 0 to 1", top_p);
}

/* One of top_k and top_p is NULL, and `filter` describes the other. */
static bool renormalize(size_t rows, size_t vocab, const float *probs, struct array filter,
                        const int32_t *top_k, const float *top_p, float *output, ud_error *error) {
    if (!check_count("rows", rows, 0, INT32_MAX, error) ||
        !check_count("vocab_size", vocab, 1, MAX_VOCAB, error))
        return false;
    const size_t bytes = rows * vocab * sizeof(float);
    const struct array arrays[] = {
        filter, {"output", output, bytes, true}, {"probs", probs, probs == output ? 0 : bytes, false}};
    if (!check_arrays(arrays, COUNT_OF(arrays), error)) return false;
    for (size_t row = 0; row < rows; row++)
        if (!check_filters(top_k ? top_k[row] : -1, top_p ? top_p[row] : 1, error) ||
            !probs_check(probs + row * vocab, (int)vocab, false, error))
            return FAIL_IN(error, "row %zu", row);

    uint64_t *ranks = allocate_zeroed(vocab, sizeof *ranks, "a row's ranks", error);
    if (!ranks) return false;
    for (size_t row = 0; row < rows; row++)
        probs_renormalize(probs + row * vocab, (int)vocab, top_k ? top_k[row] : -1, top_p ? top_p[row] : 1,
                          output + row * vocab, ranks);
    free(ranks);
    return true;
}

bool ud_top_k_renorm_prob(size_t rows, size_t vocab_size, const float *probs, const int32_t *top_k,
                          float *output, ud_error *error) {
    const struct array filter = {"top_k", top_k, rows * sizeof *top_k, false};
    return renormalize(rows, vocab_size, probs, filter, top_k, NULL, output, error) ||
           FAIL_IN(error, "top_k_renorm_prob");
}

bool ud_top_p_renorm_prob(size_t rows, size_t vocab_size, const float *probs, const float *top_p,
                          float *output, ud_error *error) {
    const struct array filter = {"top_p", top_p, rows * sizeof *top_p, false};
    return renormalize(rows, vocab_size, probs, filter, NULL, top_p, output, error) ||
           FAIL_IN(error, "top_p_renorm_prob");
}

static bool check_spans(const ud_token_spans *spans, size_t *total, ud_error *error) {
    *total = 0;
    for (size_t i = 0; i < spans->batch_size; i++) {
        const long long request = spans->req_pool_indices[i], start = spans->start_offset[i],
                        end = spans->end_offset[i];
        if (request < 0 || (size_t)request >= spans->pool_size)
            return FAIL(error, UD_ERR_INVALID, "req_pool_indices[%zu] is %lld, but the pool has %zu rows", i,
                        request, spans->pool_size);
        if (start < 0 || end < start || (size_t)end > spans->pool_len)
            return FAIL(
                error, UD_ERR_INVALID,
                "start_offset[%zu] is %lld and end_offset[%zu] is %lld, but they must be in that order, "
                "from 0 to %zu",
                i, start, i, end, spans->pool_len);
        *total += (size_t)(end - start);
    }
    return *total <= spans->out_cache_loc_length ||
           FAIL(error, UD_ERR_INVALID, "out_cache_loc has %zu entries, but the spans need %zu",
                spans->out_cache_loc_length, *total);
}

static bool read_spans(ud_token_spans *spans, const ud_token_spans *given, bool to_pool, ud_error *error) {
    static const struct sized_struct kind = {"ud_token_spans", "UD_TOKEN_SPANS_INIT",
                                             offsetof(ud_token_spans, int64_slots) + sizeof(bool),
                                             sizeof(ud_token_spans)};
    if (!given) return FAIL(error, UD_ERR_INVALID, "spans is NULL");
    if (!sized_struct_read(&kind, spans, given, error) ||
        !check_count("pool_size", spans->pool_size, 0, INT32_MAX, error) ||
        !check_count("pool_len", spans->pool_len, 0, INT32_MAX, error) ||
        !check_count("batch_size", spans->batch_size, 0, INT32_MAX, error) ||
        !check_count("out_cache_loc_length", spans->out_cache_loc_length, 0, INT32_MAX, error))
        return false;
    const size_t indices = spans->batch_size * sizeof(int64_t),
                 slot = spans->int64_slots ? sizeof(int64_t) : sizeof(int32_t);
    const struct array arrays[] = {
        {"req_pool_indices", spans->req_pool_indices, indices, false},
        {"start_offset", spans->start_offset, indices, false},
        {"end_offset", spans->end_offset, indices, false},
        {"req_to_token", spans->req_to_token, spans->pool_size * spans->pool_len * sizeof(int32_t), to_pool},
        {"out_cache_loc", spans->out_cache_loc, spans->out_cache_loc_length * slot, !to_pool},
    };
    size_t total;
    if (!check_arrays(arrays, COUNT_OF(arrays), error) || !check_spans(spans, &total, error)) return false;
    const int64_t *wide = spans->out_cache_loc;
    for (size_t i = 0; to_pool && spans->int64_slots && i < total; i++)
        if (wide[i] < INT32_MIN || wide[i] > INT32_MAX)
            return FAIL(error, UD_ERR_INVALID, "out_cache_loc[%zu] is %lld, but the pool holds 32 bits", i,
                        (long long)wide[i]);
    return true;
}

static bool copy_spans(const ud_token_spans *given, bool to_pool, ud_error *error) {
    ud_token_spans spans = UD_TOKEN_SPANS_INIT;
    if (!read_spans(&spans, given, to_pool, error)) return false;
    int64_t *wide = spans.out_cache_loc;
    int32_t *narrow = spans.out_cache_loc;
    for (size_t i = 0, done = 0; i < spans.batch_size; i++)
        for (int64_t position = spans.start_offset[i]; position < spans.end_offset[i]; position++, done++) {
            int32_t *slot = spans.req_to_token + spans.req_pool_indices[i] * spans.pool_len + position;
            if (to_pool)
                *slot = spans.int64_slots ? (int32_t)wide[done] : narrow[done];
            else if (spans.int64_slots)
                wide[done] = *slot;
            else
                narrow[done] = *slot;
        }
    return true;
}

bool ud_assign_req_to_token_pool(const ud_token_spans *spans, ud_error *error) {
    return copy_spans(spans, true, error) || FAIL_IN(error, "assign_req_to_token_pool");
}

bool ud_cache_loc_update(const ud_token_spans *spans, ud_error *error) {
    return copy_spans(spans, false, error) || FAIL_IN(error, "cache_loc_update");
}
