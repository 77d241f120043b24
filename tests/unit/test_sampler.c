/* The sampler against a plain one that sorts, in double precision. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "sample/cutoff.h"
#include "sample/sampler.h"
#include "unit/dice.h"
#include "unit/unit.h"

enum { MAX_VOCAB = 1100, MAX_TOP = 8, MAX_GENERATED = 30 };

static struct arena arena;
static struct sampler sampler;

struct candidate {
    int32_t token;
    double logit, logprob;
};

static int likeliest_first(const void *left, const void *right) {
    const struct candidate *a = left, *b = right;
    return a->logit == b->logit ? a->token - b->token : a->logit > b->logit ? -1 : 1;
}

static double plain_logit(const struct sample_position *position, int32_t token, double logit) {
    const ud_request *request = position->request;
    int count = 0;
    for (int i = 0; i < position->generated_count; i++) count += position->generated[i] == token;
    if (count > 0) {
        logit -= (double)request->frequency_penalty * count + request->presence_penalty;
        logit *= logit > 0 ? 1.0 / request->repetition_penalty : request->repetition_penalty;
    }
    for (size_t i = 0; i < request->stop_token_count; i++)
        if (request->stop_token_ids[i] == token && position->generated_count < request->min_new_tokens)
            logit = -INFINITY;
    for (size_t i = 0; i < request->logit_bias_count; i++)
        if (request->logit_bias[i].token == token) logit += request->logit_bias[i].bias;
    return logit;
}

static void plain_distribution(struct candidate *sorted, const struct sample_position *position,
                               const float *logits) {
    const double temperature = position->request->temperature > 0 ? position->request->temperature : 1;
    for (int32_t token = 0; token < sampler.vocab_size; token++)
        sorted[token] = (struct candidate){token, plain_logit(position, token, logits[token]), 0};
    qsort(sorted, sampler.vocab_size, sizeof *sorted, likeliest_first);
    double total = 0;
    for (int i = 0; i < sampler.vocab_size; i++)
        total += exp((sorted[i].logit - sorted[0].logit) / temperature);
    for (int i = 0; i < sampler.vocab_size; i++)
        sorted[i].logprob = (sorted[i].logit - sorted[0].logit) / temperature - log(total);
}

/* How many of the sorted tokens the filters keep. `slack` moves their thresholds by that share. */
static int plain_kept(const struct candidate *sorted, const ud_request *request, double slack) {
    int kept = 1;
    for (double mass = exp(sorted[0].logprob); kept < sampler.vocab_size; mass += exp(sorted[kept++].logprob))
        if (kept == request->top_k || (request->top_p < 1 && mass > request->top_p * (1 + slack)) ||
            exp(sorted[kept].logprob - sorted[0].logprob) < request->min_p * (1 - slack))
            break;
    return kept;
}

static int place_of(const struct candidate *sorted, int32_t token) {
    int place = 0;
    while (sorted[place].token != token) place++;
    return place;
}

/* Logits and penalties are multiples of 1/64, so floats hold them exactly and ties are real. */
static void draw_logits(struct dice *dice, float *logits) {
    sampler.vocab_size = ONE_OF(dice, int, 1, 2, 15, 16, 17, 100, 513, MAX_VOCAB);
    const int levels = ONE_OF(dice, int, 1, 3, 200, 1000, 100000), masked = ONE_OF(dice, int, 0, 0, 50);
    const float grain = ONE_OF(dice, float, 1.0f / 64, 1), centre = ONE_OF(dice, float, 0, -3, 500);
    for (int i = 0; i < sampler.vocab_size; i++)
        logits[i] =
            i > 0 && roll(dice, 100) < masked ? -INFINITY : centre - grain * (float)roll(dice, levels);
}

static ud_request draw_filters(struct dice *dice) {
    ud_request request = UD_REQUEST_INIT;
    request.temperature = ONE_OF(dice, float, 0.01f, 0.7f, 1, 1, 100);
    request.top_k = ONE_OF(dice, int, -1, -1, 1, 2, 16, 50, MAX_VOCAB, INT32_MAX);
    request.top_p = ONE_OF(dice, float, 1, 1, 0.999f, 0.9f, 0.5f, 0.01f, FLT_MIN);
    request.min_p = ONE_OF(dice, float, 0, 0, 1e-9f, 0.05f, 0.9f, 1);
    request.sampling_seed = roll(dice, 1 << 30);
    return request;
}

/* A float sum of 32 terms, an exponential and a product are each good to a few parts in ten million. */
static const double ROUNDING = 4e-6;

static void filters_keep_what_sorting_keeps(void **state) {
    struct dice dice = {1, 0};
    (void)state;
    for (int round = 0; round < 3000; round++) {
        float logits[MAX_VOCAB];
        struct candidate sorted[MAX_VOCAB];
        draw_logits(&dice, logits);
        const ud_request request = draw_filters(&dice);
        plain_distribution(sorted, &(struct sample_position){.request = &request}, logits);
        struct softmax softmax = {logits,
                                  sampler.vocab_size,
                                  logits_max(logits, sampler.vocab_size),
                                  1 / request.temperature,
                                  sampler.weights,
                                  0};
        softmax_compute(&softmax);
        const uint64_t cutoff =
            cutoff_rank(&softmax, request.top_k, request.top_p, request.min_p, sampler.ranks);
        const int least = plain_kept(sorted, &request, -ROUNDING),
                  most = plain_kept(sorted, &request, ROUNDING);
        for (int i = 0; i < sampler.vocab_size; i++) {
            const float weight = sampler.weights[sorted[i].token];
            const bool kept = token_rank(weight, sorted[i].token) >= cutoff;
            if (weight == 0)
                assert_true(sorted[i].logprob < log((double)FLT_MIN));
            else if (kept ? i >= most : i < least)
                fail_msg("round %d: place %d is wrongly %s", round, i, kept ? "kept" : "dropped");
        }
    }
}

static void assert_logprob(float logprob, const struct candidate *sorted, int32_t token) {
    const double expected = fmax(sorted[place_of(sorted, token)].logprob, UD_LOGPROB_FLOOR);
    if (!(fabs(logprob - expected) <= ROUNDING * (1 + fabs(expected))))
        fail_msg("token %d has logprob %.9g, not %.9g", token, logprob, expected);
}

static void assert_scores(const struct token_scores *scores, const ud_request *request,
                          const struct candidate *sorted, int32_t token) {
    assert_logprob(scores->logprob, sorted, token);
    assert_logprob(scores->listed_logprobs[0], sorted, request->token_ids_logprob[0]);
    for (int i = 0; i < request->top_logprobs_num; i++) {
        assert_int_equal(scores->top_tokens[i], sorted[i].token);
        assert_logprob(scores->top_logprobs[i], sorted, sorted[i].token);
    }
}

static void check_one_position(struct dice *dice) {
    float logits[MAX_VOCAB];
    struct candidate sorted[MAX_VOCAB];
    struct token_scores scores = {0, (int32_t[MAX_TOP]){0}, (float[MAX_TOP]){0}, &(float){0}};
    draw_logits(dice, logits);
    const int vocab = sampler.vocab_size, top = roll(dice, MAX_TOP + 1);
    int32_t generated[MAX_GENERATED], token = roll(dice, vocab), listed = roll(dice, vocab), stop = vocab - 1;
    for (int i = 0; i < MAX_GENERATED; i++) generated[i] = roll(dice, MIN(vocab, 20));

    const ud_request bare = UD_REQUEST_INIT;
    ud_request request = draw_filters(dice);
    if (roll(dice, 4) == 0) request.temperature = 0;
    request.frequency_penalty = ONE_OF(dice, float, 0, 0.25f, -2);
    request.presence_penalty = ONE_OF(dice, float, 0, 1.5f, -0.5f);
    request.repetition_penalty = ONE_OF(dice, float, 1, 2, 0.5f);
    request.logit_bias = (ud_logit_bias[]){{stop, 100}, {listed, -7.5f}};
    request.logit_bias_count = roll(dice, 3);
    request.stop_token_ids = &stop;
    request.stop_token_count = vocab > 1;
    request.min_new_tokens = roll(dice, MAX_GENERATED);
    request.top_logprobs_num = MIN(top, vocab);
    request.token_ids_logprob = &listed;
    request.token_ids_logprob_count = 1;

    /* A prompt is scored as the model has it, whatever the sampling settings. */
    plain_distribution(sorted, &(struct sample_position){.request = &bare}, logits);
    assert_true(sampler_score(&sampler, &request, logits, token, &scores));
    assert_scores(&scores, &request, sorted, token);

    const struct sample_position position = {&request, 0, generated, roll(dice, MAX_GENERATED)};
    plain_distribution(sorted, &position, logits);
    assert_true(sampler_draw(&sampler, &position, logits, &token, &scores));
    assert_scores(&scores, &request, sorted, token);
    assert_true(place_of(sorted, token) <
                (request.temperature == 0 ? 1 : plain_kept(sorted, &request, ROUNDING)));
}

static void draws_and_scores_as_the_plain_sampler_does(void **state) {
    struct dice dice = {2, 0};
    (void)state;
    for (int round = 0; round < 2000; round++) check_one_position(&dice);
}

static bool draw_from(const float *row, const ud_request *request, int sample, int32_t *token) {
    float logits[MAX_VOCAB];
    memcpy(logits, row, sampler.vocab_size * sizeof *row);
    return sampler_draw(&sampler, &(struct sample_position){.request = request, .sample = sample}, logits,
                        token, NULL);
}

static void refuses_logits_that_make_no_distribution(void **state) {
    const float poisons[] = {NAN, -NAN, INFINITY};
    ud_request request = UD_REQUEST_INIT;
    int32_t token;
    (void)state;
    request.top_p = 0.5f;
    sampler.vocab_size = 35;
    for (int at = 0; at < sampler.vocab_size; at++) {
        for (size_t i = 0; i < COUNT_OF(poisons); i++) {
            float logits[35] = {0};
            logits[at] = poisons[i];
            assert_false(draw_from(logits, &request, 0, &token));
            assert_false(sampler_score(&sampler, &request, logits, 0, &(struct token_scores){0}));
        }
    }
    sampler.vocab_size = 2;
    assert_false(draw_from((float[]){-INFINITY, -INFINITY}, &request, 0, &token));
}

static void survives_extreme_logits_and_temperatures(void **state) {
    const float temperatures[] = {0, FLT_TRUE_MIN, 1e-6f, 1, 1e30f, FLT_MAX};
    ud_request request = UD_REQUEST_INIT;
    (void)state;
    sampler.vocab_size = 3;
    for (size_t i = 0; i < COUNT_OF(temperatures); i++) {
        int32_t token;
        request.temperature = temperatures[i];
        assert_true(draw_from((float[]){-INFINITY, FLT_MAX, -INFINITY}, &request, 0, &token));
        assert_int_equal(token, 1);
        assert_true(draw_from((float[]){-INFINITY, -FLT_MAX, FLT_MAX}, &request, 0, &token));
        assert_in_range(token, temperatures[i] < FLT_MAX ? 2 : 1, 2);
    }
}

/* Draws vary by seed, by sample or by position, and each must give the distribution. */
static double chi_squared(ud_request request, int varied, int *kept) {
    enum { DRAWS = 20000, VOCAB = 20 };
    float logits[VOCAB];
    struct candidate sorted[VOCAB];
    int counts[VOCAB] = {0};
    sampler.vocab_size = VOCAB;
    for (int i = 0; i < VOCAB; i++) logits[i] = (float)(i * 7 % VOCAB) / 6;
    plain_distribution(sorted, &(struct sample_position){.request = &request}, logits);
    *kept = plain_kept(sorted, &request, 0);
    for (int draw = 0; draw < DRAWS; draw++) {
        int32_t token;
        request.sampling_seed = varied == 0 ? draw : 1;
        request.prompt_length = varied == 1 ? draw : 1;
        assert_true(draw_from(logits, &request, varied == 2 ? draw : 0, &token));
        assert_true(place_of(sorted, token) < *kept);
        counts[token]++;
    }
    double mass = 0, sum = 0;
    for (int i = 0; i < *kept; i++) mass += exp(sorted[i].logprob);
    for (int i = 0; i < *kept; i++) {
        const double expected = DRAWS * exp(sorted[i].logprob) / mass;
        sum += pow(counts[sorted[i].token] - expected, 2) / expected;
    }
    return sum;
}

static void draws_follow_the_distribution(void **state) {
    const struct {
        float temperature, top_p, min_p;
        int top_k;
    } cases[] = {{1, 1, 0, -1}, {0.6f, 1, 0, 7}, {2, 0.7f, 0, -1}, {1, 1, 0.2f, -1}};
    (void)state;
    for (size_t i = 0; i < 3 * COUNT_OF(cases); i++) {
        ud_request request = UD_REQUEST_INIT;
        request.temperature = cases[i / 3].temperature;
        request.top_p = cases[i / 3].top_p;
        request.min_p = cases[i / 3].min_p;
        request.top_k = cases[i / 3].top_k;
        int kept;
        const double statistic = chi_squared(request, (int)i % 3, &kept);
        /* The 99.99th percentile, by Wilson and Hilferty's approximation. */
        const double spread = 2.0 / (9 * (kept - 1)),
                     limit = (kept - 1) * pow(1 - spread + 3.72 * sqrt(spread), 3);
        if (!(statistic < limit)) fail_msg("case %zu: chi-squared is %.1f, over %.1f", i, statistic, limit);
    }
}

static bool plainly_banned(const ud_request *request, const int32_t *history, int length, int32_t token) {
    const int size = request->no_repeat_ngram_size;
    for (int i = MAX(length - request->no_repeat_window_size, 0); i + size <= length; i++)
        if (history[i + size - 1] == token &&
            memcmp(history + i, history + length - (size - 1), (size - 1) * sizeof *history) == 0)
            return request->no_repeat_whitelist_count == 0 || token != *request->no_repeat_whitelist;
    return false;
}

static void the_no_repeat_rule_bans_what_a_plain_search_finds(void **state) {
    enum { VOCAB = 4 };
    struct dice dice = {0};
    int banned = 0;
    (void)state;
    sampler.vocab_size = VOCAB;
    for (int trial = 0; trial < 20000; trial++) {
        int32_t history[MAX_GENERATED], token;
        const int length = 1 + roll(&dice, MAX_GENERATED), kinds = 1 + roll(&dice, VOCAB - 1);
        for (int i = 0; i < length; i++) history[i] = roll(&dice, kinds);
        ud_request request = UD_REQUEST_INIT;
        request.temperature = (float)roll(&dice, 2);
        request.prompt = history;
        request.prompt_length = 1 + roll(&dice, length);
        request.no_repeat_ngram_size = 1 + roll(&dice, 7);
        request.no_repeat_window_size = request.no_repeat_ngram_size + roll(&dice, MAX_GENERATED);
        request.no_repeat_whitelist = (int32_t[]){1};
        request.no_repeat_whitelist_count = roll(&dice, 2);
        const struct sample_position position = {&request, 0, history + request.prompt_length,
                                                 length - (int)request.prompt_length};
        float logits[VOCAB] = {3, 2, 1, 0};
        assert_false(sampler_plain_rule(&request, 0, position.generated_count, &(struct draw_rule){0}));
        assert_true(sampler_draw(&sampler, &position, logits, &token, NULL));
        assert_false(plainly_banned(&request, history, length, token));
        for (token = 0; token < VOCAB; token++) {
            assert_int_equal(logits[token] == -INFINITY, plainly_banned(&request, history, length, token));
            banned += logits[token] == -INFINITY;
        }
    }
    assert_true(banned > 5000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_no_repeat_rule_bans_what_a_plain_search_finds),
        cmocka_unit_test(filters_keep_what_sorting_keeps),
        cmocka_unit_test(draws_and_scores_as_the_plain_sampler_does),
        cmocka_unit_test(refuses_logits_that_make_no_distribution),
        cmocka_unit_test(survives_extreme_logits_and_temperatures),
        cmocka_unit_test(draws_follow_the_distribution),
    };
    ud_error error;
    int failures =
        sampler_reserve(&sampler, MAX_VOCAB, &arena, &error) ? cmocka_run_group_tests(tests, NULL, NULL) : 1;
    arena_free(&arena);
    return failures;
}
