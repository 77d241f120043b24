/* From a row of logits to a token, in SGLang's order: penalties, the mask on early endings, logit_bias,
 * the no-repeat rule, temperature, then top-k, top-p and min-p. Log-probabilities are taken just before those
 * last three. A grammar's mask comes in through grammar/constraint.h.
 *
 * The sampler keeps no state. Its choice is a function of the logits, the tokens so far and one random
 * number, which is itself a function of the seed, the sample and the token's index. */
#pragma once

#include "base/arena.h"
#include "device/draw.h"

/* One thread's working memory. */
struct sampler {
    int vocab_size;
    float *weights;
    uint64_t *ranks;
    int32_t *counts; /* all 0 between calls */
    uint32_t *mask;  /* a bit for each token */
};

enum { SAMPLER_BYTES_PER_TOKEN = sizeof(float) + sizeof(uint64_t) + sizeof(int32_t) };

bool sampler_reserve(struct sampler *sampler, int vocab_size, struct arena *arena, ud_error *error);

/* What a request asks to know about one position. The caller provides the arrays. */
struct token_scores {
    float logprob;
    int32_t *top_tokens; /* [top_logprobs_num] */
    float *top_logprobs;
    float *listed_logprobs; /* [token_ids_logprob_count] */
};

struct sample_position {
    const ud_request *request; /* with its seed, and with every token that ends it in stop_token_ids */
    int sample;
    const int32_t *generated; /* the tokens after the prompt, so far */
    int generated_count;
};

/* Whether the token after `generated_count` others is drawn from the logits as they come, by this rule. Never
 * so for a request with a constraint. */
bool sampler_plain_rule(const ud_request *request, int sample, int generated_count, struct draw_rule *rule);

/* The token that sampler_draw gives where this rule holds, or -1 if the logits allow none. */
int32_t sampler_apply_rule(const struct sampler *sampler, const struct draw_rule *rule, const float *logits);

/* Both return false if the logits allow no token, which means that they are not finite or are all masked.
 * Drawing changes the logits. `scores` may be NULL there. */
bool sampler_draw(const struct sampler *sampler, const struct sample_position *position, float *logits,
                  int32_t *token, struct token_scores *scores);
bool sampler_score(const struct sampler *sampler, const ud_request *request, const float *logits,
                   int32_t token, struct token_scores *scores);

/* ---- The steps of sampler_draw ---- */

/* Those of min_new_tokens and of the no-repeat rule. */
enum ban { BAN_ENDINGS, BAN_REPEATS, BAN_COUNT };

bool sampler_is_greedy(const ud_request *request);
bool sampler_has_ban(const struct sample_position *position, enum ban ban);

/* Applies the penalties and logit_bias. */
void sampler_reweigh(const struct sampler *sampler, const struct sample_position *position, float *logits);
void sampler_ban(const struct sampler *sampler, const struct sample_position *position, enum ban ban,
                 float *logits);
bool sampler_choose(const struct sampler *sampler, const struct sample_position *position,
                    const float *logits, int32_t *token, struct token_scores *scores);
