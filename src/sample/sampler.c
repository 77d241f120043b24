#include "sample/sampler.h"

#include <math.h>

#include "base/random.h"
#include "sample/cutoff.h"
#include "sample/no_repeat.h"

static const float GREEDY_BELOW = 1e-6f;

bool sampler_reserve(struct sampler *sampler, int vocab_size, struct arena *arena, ud_error *error) {
    sampler->vocab_size = vocab_size;
    return (sampler->weights = arena_alloc(arena, vocab_size, sizeof(float), "the sampler", error)) &&
           (sampler->ranks = arena_alloc(arena, vocab_size, sizeof(uint64_t), "the sampler", error)) &&
           (sampler->counts = arena_alloc(arena, vocab_size, sizeof(int32_t), "the sampler", error)) &&
           (sampler->mask =
                arena_alloc(arena, DIV_UP(vocab_size, 32), sizeof(uint32_t), "the sampler", error));
}

static bool has_penalties(const ud_request *request) {
    return request->frequency_penalty != 0 || request->presence_penalty != 0 ||
           request->repetition_penalty != 1;
}

bool sampler_is_greedy(const ud_request *request) {
    return request->temperature < GREEDY_BELOW || request->top_k == 1;
}

static bool has_constraint(const ud_request *request) {
    return request->json_schema.length || request->regex.length || request->ebnf.length ||
           request->structural_tag.length;
}

static double random_fraction(const ud_request *request, int sample, int generated_count) {
    uint64_t stream = random_at(random_at((uint64_t)request->sampling_seed, 0), sample);
    return random_unit(random_at(stream, request->prompt_length + generated_count));
}

bool sampler_plain_rule(const ud_request *request, int sample, int generated_count, struct draw_rule *rule) {
    *rule =
        (struct draw_rule){sampler_is_greedy(request) ? 0 : request->temperature, request->top_k,
                           request->top_p, request->min_p, random_fraction(request, sample, generated_count)};
    return !has_penalties(request) && request->logit_bias_count == 0 && request->no_repeat_ngram_size <= 0 &&
           generated_count >= request->min_new_tokens && !has_constraint(request);
}

/* All three count generated tokens only, not the prompt. */
static void apply_penalties(const struct sampler *sampler, const struct sample_position *position,
                            float *logits) {
    const ud_request *request = position->request;
    if (!has_penalties(request)) return;
    for (int i = 0; i < position->generated_count; i++) sampler->counts[position->generated[i]]++;
    for (int i = 0; i < position->generated_count; i++) {
        int32_t token = position->generated[i], count = sampler->counts[token];
        if (count == 0) continue;
        sampler->counts[token] = 0;
        float logit = logits[token] - request->frequency_penalty * (float)count - request->presence_penalty;
        logits[token] = logit > 0 ? logit / request->repetition_penalty : logit * request->repetition_penalty;
    }
}

void sampler_reweigh(const struct sampler *sampler, const struct sample_position *position, float *logits) {
    const ud_request *request = position->request;
    apply_penalties(sampler, position, logits);
    for (size_t i = 0; i < request->logit_bias_count; i++)
        logits[request->logit_bias[i].token] += request->logit_bias[i].bias;
}

bool sampler_has_ban(const struct sample_position *position, enum ban ban) {
    return ban == BAN_ENDINGS ? position->generated_count < position->request->min_new_tokens
                              : position->request->no_repeat_ngram_size > 0;
}

void sampler_ban(const struct sampler *sampler, const struct sample_position *position, enum ban ban,
                 float *logits) {
    const ud_request *request = position->request;
    if (ban == BAN_REPEATS)
        no_repeat_apply(position, logits, sampler->weights);
    else
        for (size_t i = 0; i < request->stop_token_count; i++) logits[request->stop_token_ids[i]] = -INFINITY;
}

static void fill_scores(const struct softmax *softmax, const ud_request *request, int32_t token,
                        struct token_scores *scores) {
    scores->logprob = softmax_logprob(softmax, token);
    softmax_top(softmax, request->top_logprobs_num, scores->top_tokens);
    for (int i = 0; i < request->top_logprobs_num; i++)
        scores->top_logprobs[i] = softmax_logprob(softmax, scores->top_tokens[i]);
    for (size_t i = 0; i < request->token_ids_logprob_count; i++)
        scores->listed_logprobs[i] = softmax_logprob(softmax, request->token_ids_logprob[i]);
}

static int32_t likeliest(const struct softmax *softmax) {
    return next_at_least(softmax->logits, 0, softmax->size, softmax->max);
}

/* Walks the tokens that the filters keep, by id, to where their running weight passes a fraction of it all.
 */
static int32_t pick(const struct sampler *sampler, const struct softmax *softmax,
                    const struct draw_rule *rule) {
    uint64_t cutoff = cutoff_rank(softmax, rule->top_k, rule->top_p, rule->min_p, sampler->ranks);
    const float *weights = softmax->weights, least = rank_weight(cutoff);
    const int32_t size = softmax->size;
    double total = softmax->total;
    if (cutoff > 0) {
        total = 0;
        for (int32_t token = 0; (token = next_at_least(weights, token, size, least)) < size; token++)
            if (token_rank(weights[token], token) >= cutoff) total += weights[token];
    }
    double left = rule->fraction * total;
    for (int32_t token = 0; (token = next_at_least(weights, token, size, least)) < size; token++)
        if (token_rank(weights[token], token) >= cutoff && (left -= weights[token]) < 0) return token;
    return likeliest(softmax); /* what rounding left over */
}

static struct softmax begin_softmax(const struct sampler *sampler, const float *logits, float temperature) {
    return (struct softmax){
        .logits = logits,
        .size = sampler->vocab_size,
        .max = logits_max(logits, sampler->vocab_size),
        .inverse_temperature = 1 / temperature,
        .weights = sampler->weights,
    };
}

int32_t sampler_apply_rule(const struct sampler *sampler, const struct draw_rule *rule, const float *logits) {
    struct softmax softmax = begin_softmax(sampler, logits, rule->temperature > 0 ? rule->temperature : 1);
    if (!isfinite(softmax.max)) return -1;
    if (rule->temperature == 0) return likeliest(&softmax);
    softmax_compute(&softmax);
    return pick(sampler, &softmax, rule);
}

bool sampler_choose(const struct sampler *sampler, const struct sample_position *position,
                    const float *logits, int32_t *token, struct token_scores *scores) {
    const ud_request *request = position->request;
    bool cold = request->temperature < GREEDY_BELOW, greedy = sampler_is_greedy(request);
    struct softmax softmax = begin_softmax(sampler, logits, cold ? 1 : request->temperature);
    if (!isfinite(softmax.max)) return false;
    if (scores || !greedy) softmax_compute(&softmax);

    struct draw_rule rule;
    sampler_plain_rule(request, position->sample, position->generated_count, &rule);
    *token = greedy ? likeliest(&softmax) : pick(sampler, &softmax, &rule);
    if (scores) fill_scores(&softmax, request, *token, scores);
    return true;
}

bool sampler_draw(const struct sampler *sampler, const struct sample_position *position, float *logits,
                  int32_t *token, struct token_scores *scores) {
    sampler_reweigh(sampler, position, logits);
    for (enum ban ban = 0; ban < BAN_COUNT; ban++)
        if (sampler_has_ban(position, ban)) sampler_ban(sampler, position, ban, logits);
    return sampler_choose(sampler, position, logits, token, scores);
}

bool sampler_score(const struct sampler *sampler, const ud_request *request, const float *logits,
                   int32_t token, struct token_scores *scores) {
    struct softmax softmax = begin_softmax(sampler, logits, 1);
    if (!isfinite(softmax.max)) return false;
    softmax_compute(&softmax);
    fill_scores(&softmax, request, token, scores);
    return true;
}
