#include "engine/token_run.h"

#define COLUMNS(run)                                                                                         \
    { &(run)->tokens, &(run)->logprobs, &(run)->top_tokens, &(run)->top_logprobs, &(run)->listed_logprobs }

bool token_run_append(struct token_run *run, const ud_request *request, int32_t token,
                      const struct token_scores *scores) {
    const struct token_scores none = {0}, *from = scores ? scores : &none;
    const size_t top = request->top_logprobs_num;
    struct buffer *columns[] = COLUMNS(run);
    const void *values[] = {&token, &from->logprob, from->top_tokens, from->top_logprobs,
                            from->listed_logprobs};
    const size_t bytes[] = {sizeof token, sizeof(float), top * sizeof token, top * sizeof(float),
                            request->token_ids_logprob_count * sizeof(float)};
    const size_t used = scores ? COUNT_OF(columns) : 1;
    for (size_t i = 0; i < used; i++)
        if (!buffer_reserve(columns[i], bytes[i])) return false;
    for (size_t i = 0; i < used; i++) buffer_append(columns[i], values[i], bytes[i]);
    return true;
}

ud_scores token_run_view(const struct token_run *run, const ud_request *request) {
    return (ud_scores){
        .count = run->tokens.length / sizeof(int32_t),
        .tokens = (const int32_t *)run->tokens.data,
        .logprobs = (const float *)run->logprobs.data,
        .top_count = request->top_logprobs_num,
        .top_tokens = (const int32_t *)run->top_tokens.data,
        .top_logprobs = (const float *)run->top_logprobs.data,
        .listed_count = request->token_ids_logprob_count,
        .listed_logprobs = (const float *)run->listed_logprobs.data,
    };
}

void token_run_clear(struct token_run *run) {
    struct buffer *columns[] = COLUMNS(run);
    for (size_t i = 0; i < COUNT_OF(columns); i++) buffer_truncate(columns[i], 0);
}

void token_run_free(struct token_run *run) {
    struct buffer *columns[] = COLUMNS(run);
    for (size_t i = 0; i < COUNT_OF(columns); i++) buffer_free(columns[i]);
}
