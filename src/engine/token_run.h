/* A growing run of tokens with their scores, which a ud_scores can point into; {0} is an empty one. */
#pragma once

#include "base/buffer.h"
#include "sample/sampler.h"

struct token_run {
    struct buffer tokens, logprobs, top_tokens, top_logprobs, listed_logprobs;
};

/* `scores` may be NULL. False when out of memory, and the run is then as it was. */
bool token_run_append(struct token_run *run, const ud_request *request, int32_t token,
                      const struct token_scores *scores);

ud_scores token_run_view(const struct token_run *run, const ud_request *request);
void token_run_clear(struct token_run *run);
void token_run_free(struct token_run *run);
