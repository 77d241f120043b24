/* Checks a caller's request, and makes the engine's own copy of it. */
#pragma once

#include "engine/media.h"

/* What the engine's model and settings make of any request. */
struct request_rules {
    int vocab_size, context_length;
    int pool_tokens;
    bool auto_truncate;
    int stream_interval;
    const int32_t *end_tokens;
    size_t end_token_count;
    const struct request_defaults *defaults; /* or NULL, for no images and no rule against repeats */
};

/* In `fields`, nothing is left open: max_new_tokens is a count that fits, stream_interval is at least 1, and
 * stop_token_ids holds every token that ends a sample, once each and in order. Of the texts, only
 * reasoning_end is kept, and the constraint's length. */
struct request {
    ud_request fields;
    int32_t *stop_tokens, *listed_tokens, *whitelist;
    ud_logit_bias *biases;
    char *reasoning_end;
    struct expanded_prompt prompt;
};

/* Reads a request from a caller who may have been compiled against another release. */
bool request_read(ud_request *fields, const ud_request *given, ud_error *error);

/* `tokenizer` may be NULL. request_free is safe either way. */
bool request_init(struct request *request, const ud_request *given, const struct request_rules *rules,
                  const struct tokenizer *tokenizer, ud_error *error);
void request_free(struct request *request);

bool request_ends_at(const struct request *request, int32_t token);

/* Whether any position of the prompt is to be scored. */
static inline bool request_scores_prompt(const ud_request *fields) {
    return fields->return_logprob && fields->logprob_start_len >= 0;
}

/* An error's message begins with `field`. */
bool tokens_check(const char *field, const int32_t *tokens, size_t count, int vocab_size, ud_error *error);
