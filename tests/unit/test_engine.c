/* A whole engine on a tiny model, through the public interface. */
#include <math.h>
#include <semaphore.h>

#include "engine/generation.h"
#include "unit/tiny_engine.h"

static ud_engine *open_with(void **state, const char *flags) {
    char all[256];
    snprintf(all, sizeof all, "threads=1 audit-kv-pool=true %s", flags);
    return tiny_engine_open(*state, all);
}

/* Prompts of different topics share no prefix. */
static ud_request greedy(int topic, size_t prompt_length, int max_new_tokens) {
    static int32_t text[2 * TINY_CONTEXT];
    for (size_t i = 0; i < COUNT_OF(text); i++) text[i] = (int32_t)(i * 7 % 251);
    ud_request request = UD_REQUEST_INIT;
    request.prompt = text + topic;
    request.prompt_length = prompt_length;
    request.max_new_tokens = max_new_tokens;
    request.temperature = 0;
    request.ignore_eos = request.return_logprob = true;
    return request;
}

static struct reply reply_to(ud_engine *engine, ud_request request) {
    struct reply reply = {0};
    replies_finish(&reply, tiny_generate(engine, &request));
    return reply;
}

/* Frees the reply. */
static void assert_same(struct reply reply, const struct reply *expected) {
    const char *difference = reply_difference(&reply, expected);
    if (difference) fail_msg("the reply differs in its %s", difference);
    assert_int_equal(reply.finish, expected->finish);
    replies_free(&reply, 1);
}

static void assert_refused(ud_engine *engine, ud_request request, ud_status status, const char *beginning) {
    ud_error error;
    assert_null(ud_generate(engine, &request, &error));
    assert_int_equal(error.status, status);
    if (strncmp(error.message, beginning, strlen(beginning)) != 0)
        fail_msg("\"%s\" does not begin with \"%s\"", error.message, beginning);
}

static void generates_text_as_the_header_shows(void **state) {
    ud_engine *engine = open_with(state, "");
    ud_error error;
    ud_request request = UD_REQUEST_INIT;
    request.prompt = ud_tokenize(engine, "café", 5, true, &request.prompt_length, &error);
    request.ignore_eos = true;
    assert_int_equal(request.prompt_length, 5);
    ud_generation *generation = tiny_generate(engine, &request);
    ud_free(request.prompt);

    struct reply reply = {0};
    replies_finish(&reply, generation);
    assert_int_equal(reply_length(&reply), 128);
    size_t length;
    char *text = ud_detokenize(engine, (const int32_t *)reply.tokens.data, 128, true, &length, &error);
    assert_int_equal(length, reply.text.length);
    assert_memory_equal(text, reply.text.data, length);
    ud_free(text);
    replies_free(&reply, 1);
    ud_engine_close(engine);
}

#define REFUSES(beginning, ...)                                                                              \
    do {                                                                                                     \
        ud_request r = greedy(0, 10, 5);                                                                     \
        __VA_ARGS__;                                                                                         \
        assert_refused(engine, r, UD_ERR_INVALID, beginning);                                                \
    } while (0)

static void each_refusal_names_its_field(void **state) {
    static const int32_t beyond[] = {TINY_VOCAB}, negative[] = {-1}, many[MAX_LISTED_TOKENS + 1];
    static const ud_logit_bias biases[TINY_VOCAB + 1] = {{0, NAN}, {TINY_VOCAB, 1}};
    ud_engine *engine = open_with(state, "");
    REFUSES("size ", r.size = offsetof(ud_request, context));
    REFUSES("size ", r.size += 8);
    REFUSES("prompt ", r.prompt_length = 0);
    REFUSES("prompt ", r.prompt = negative, r.prompt_length = 1);
    REFUSES("prompt has 513 tokens, but must be shorter than the context length of 512",
            r.prompt_length = 513);
    REFUSES("n ", r.n = 0);
    REFUSES("n ", r.n = MAX_SAMPLES + 1);
    REFUSES("max_new_tokens ", r.max_new_tokens = -2);
    REFUSES("max_new_tokens ", r.max_new_tokens = TINY_CONTEXT - 9);
    REFUSES("max_new_tokens ", r.max_new_tokens = INT32_MAX);
    REFUSES("min_new_tokens ", r.min_new_tokens = 6);
    REFUSES("temperature ", r.temperature = -1);
    REFUSES("temperature ", r.temperature = NAN);
    REFUSES("top_k ", r.top_k = 0);
    REFUSES("top_p ", r.top_p = 0);
    REFUSES("min_p ", r.min_p = 1.5f);
    REFUSES("frequency_penalty ", r.frequency_penalty = 2.5f);
    REFUSES("presence_penalty ", r.presence_penalty = -INFINITY);
    REFUSES("repetition_penalty ", r.repetition_penalty = 0);
    REFUSES("logit_bias of", r.logit_bias = biases, r.logit_bias_count = 1);
    REFUSES("logit_bias holds", r.logit_bias = biases + 1, r.logit_bias_count = 1);
    REFUSES("logit_bias has", r.logit_bias = biases, r.logit_bias_count = COUNT_OF(biases));
    REFUSES("stop_token_ids ", r.stop_token_ids = beyond, r.stop_token_count = 1);
    REFUSES("stop_regex", r.stop_regex = &(ud_text){"(", 1}, r.stop_regex_count = 1);
    REFUSES("top_logprobs_num ", r.top_logprobs_num = MAX_TOP_LOGPROBS + 1);
    REFUSES("logprob_start_len ", r.logprob_start_len = 11);
    REFUSES("token_ids_logprob ", r.token_ids_logprob = beyond, r.token_ids_logprob_count = 1);
    REFUSES("token_ids_logprob ", r.token_ids_logprob = many, r.token_ids_logprob_count = COUNT_OF(many));
    REFUSES("stream_interval ", r.stream_interval = -1);

    struct reply reply = reply_to(engine, greedy(0, 10, TINY_CONTEXT - 10));
    assert_int_equal(reply_length(&reply), TINY_CONTEXT - 10);
    replies_free(&reply, 1);
    ud_engine_close(engine);
}

static void truncates_only_when_asked(void **state) {
    ud_engine *engine = open_with(state, "allow-auto-truncate=true");
    struct reply fitting = reply_to(engine, greedy(0, TINY_CONTEXT - 1, 1));
    assert_same(reply_to(engine, greedy(0, TINY_CONTEXT + 1, 20)), &fitting);
    replies_free(&fitting, 1);
    ud_engine_close(engine);
}

static void a_request_beyond_the_pool_is_refused_or_cut_short(void **state) {
    ud_engine *engine = open_with(state, "max-total-tokens=256");
    assert_refused(engine, greedy(0, 300, 1), UD_ERR_INVALID,
                   "prompt has 300 tokens, but must be shorter than the KV pool");
    struct reply reply = reply_to(engine, greedy(0, 250, 20));
    assert_int_equal(reply.finish, UD_FINISH_LENGTH);
    assert_int_equal(reply_length(&reply), 6);
    replies_free(&reply, 1);
    ud_engine_close(engine);
}

static void a_hit_equals_a_miss_and_seeds_decide(void **state) {
    ud_engine *engine = open_with(state, "");
    ud_request request = greedy(0, 141, 20);
    request.temperature = request.has_sampling_seed = 1;
    struct reply miss = reply_to(engine, request);
    for (int i = 0; i < 10; i++) {
        struct reply hit = reply_to(engine, request);
        assert_int_equal(hit.cached_tokens, 140);
        assert_same(hit, &miss);
    }
    struct reply others[2] = {0};
    request.sampling_seed = 2;
    request.n = 2;
    replies_finish(others, tiny_generate(engine, &request));
    assert_non_null(reply_difference(&others[0], &miss));
    assert_non_null(reply_difference(&others[0], &others[1]));
    replies_free(others, 2);
    replies_free(&miss, 1);
    ud_engine_close(engine);
}

static void a_crowded_pool_equals_a_roomy_one(void **state) {
    ud_engine *roomy = open_with(state, ""), *crowded = open_with(state, "max-total-tokens=512");
    ud_generation *generations[8];
    struct brake brake;
    brake_apply(&brake, crowded, greedy(0, 1, 1));
    for (int i = 0; i < 8; i++) {
        const ud_request request = greedy(i % 6, 20, 200);
        generations[i] = tiny_generate(crowded, &request);
    }
    brake_free(&brake);
    for (int i = 0; i < 8; i++) {
        struct reply reply = {0}, expected = reply_to(roomy, greedy(i % 6, 20, 200));
        replies_finish(&reply, generations[i]);
        assert_same(reply, &expected);
        replies_free(&expected, 1);
    }
    assert_true(engine_load(crowded).totals.retractions > 0);
    assert_pool_whole(crowded);
    ud_engine_close(roomy);
    ud_engine_close(crowded);
}

static void an_aborted_prefill_leaves_nothing_wrong_in_the_cache(void **state) {
    ud_engine *engine = open_with(state, "chunked-prefill-size=7");
    const ud_request request = greedy(0, 400, 10);
    struct reply cold = reply_to(engine, request);
    assert_pool_whole(engine);

    /* The second brake holds the engine ten steps into the long prompt. */
    struct brake start, midway;
    brake_apply(&start, engine, greedy(1, 1, 1));
    ud_request timer = greedy(2, 1, 10);
    timer.stream_interval = 10;
    brake_arm(&midway, engine, timer);
    ud_generation *generation = tiny_generate(engine, &request);
    brake_free(&start);
    sem_wait(&midway.reached);
    ud_generation_free(generation);
    brake_free(&midway);

    struct reply other = reply_to(engine, greedy(3, 100, 10)), again = reply_to(engine, request);
    assert_in_range(again.cached_tokens, 7 * 8, 7 * 13);
    assert_same(again, &cold);
    assert_pool_whole(engine);
    replies_free(&other, 1);
    replies_free(&cold, 1);
    ud_engine_close(engine);
}

static void plans_ahead_only_with_overlap_and_aborts_within_a_step(void **state) {
    for (int overlap = 0; overlap <= 1; overlap++) {
        ud_engine *engine = open_with(state, overlap ? "" : "disable-overlap-schedule=true");
        struct brake brake;
        struct reply reply = {0};
        brake_apply(&brake, engine, greedy(0, 10, 400));
        const int delivered = (int)engine_load(engine).totals.steps;
        assert_int_equal(brake.generation->sequences[0].steps_in_flight, 1 + overlap);
        assert_false(ud_engine_flush_cache(engine));
        ud_generation_abort(brake.generation);
        sem_post(&brake.released);
        replies_finish(&reply, brake.generation);
        assert_int_equal(reply.finish, UD_FINISH_ABORT);
        assert_in_range(reply_length(&reply), delivered, delivered + 1 + overlap);
        assert_int_equal(engine_load(engine).used_tokens, 0);
        replies_free(&reply, 1);
        ud_engine_close(engine);
    }
}

static void the_queue_is_bounded_and_reading_can_time_out(void **state) {
    ud_engine *engine = open_with(state, "max-running-requests=1 max-queued-requests=2");
    const ud_request request = greedy(1, 10, 3);
    struct brake brake;
    brake_apply(&brake, engine, greedy(0, 10, 400));
    ud_generation *queued[] = {tiny_generate(engine, &request), tiny_generate(engine, &request)};
    assert_refused(engine, request, UD_ERR_BUSY, "the request queue is full");
    assert_int_equal(engine_load(engine).waiting, 2);
    assert_null(ud_generation_next(queued[0], 0));
    assert_null(ud_generation_next(queued[0], 2));
    assert_false(ud_generation_done(queued[0]));
    brake_free(&brake);

    struct reply replies[2] = {0};
    for (int i = 0; i < 2; i++) replies_finish(&replies[i], queued[i]);
    assert_same(reply_to(engine, request), &replies[1]);
    replies_free(replies, 2);
    ud_engine_close(engine);
}

static void wake(void *semaphore) {
    sem_post(semaphore);
}

static void on_ready_announces_every_output(void **state) {
    ud_engine *engine = open_with(state, "");
    const int32_t intervals[] = {1, 7, INT32_MAX};
    for (size_t i = 0; i < COUNT_OF(intervals); i++) {
        struct reply replies[MAX_SAMPLES] = {0};
        ud_request request = greedy(0, 20, 20);
        sem_t ready;
        sem_init(&ready, 0, 0);
        request.n = MAX_SAMPLES;
        request.stream_interval = intervals[i];
        request.on_ready = wake;
        request.context = &ready;
        ud_generation *generation = tiny_generate(engine, &request);
        while (!ud_generation_done(generation) && sem_wait(&ready) == 0) replies_read(replies, generation, 0);
        assert_null(ud_generation_next(generation, UD_WAIT));
        ud_generation_free(generation);
        for (int sample = 0; sample < MAX_SAMPLES; sample++) {
            assert_int_equal(reply_length(&replies[sample]), 20);
            assert_in_range(replies[sample].outputs, 1, DIV_UP(20, (int64_t)intervals[i]));
        }
        replies_free(replies, MAX_SAMPLES);
    }
    ud_engine_close(engine);
}

static void a_long_queue_can_be_dropped_and_the_engine_closed_at_once(void **state) {
    enum { COUNT = 10000 };
    static ud_generation *generations[COUNT];
    ud_engine *engine = open_with(state, "max-running-requests=2 schedule-policy=priority");
    struct brake brake;
    brake_apply(&brake, engine, greedy(0, 10, 400));
    for (int i = 0; i < COUNT; i++) {
        ud_request request = greedy(i % 100, 5, 100);
        request.priority = i;
        generations[i] = tiny_generate(engine, &request);
    }
    assert_int_equal(engine_load(engine).waiting, COUNT);
    brake_free(&brake);
    for (int i = 0; i < COUNT; i++) ud_generation_free(generations[i]);
    ud_engine_close(engine);
}

static int write_model(void **state) {
    *state = tiny_model_new(TINY_LLAMA);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(generates_text_as_the_header_shows),
        cmocka_unit_test(each_refusal_names_its_field),
        cmocka_unit_test(truncates_only_when_asked),
        cmocka_unit_test(a_request_beyond_the_pool_is_refused_or_cut_short),
        cmocka_unit_test(a_hit_equals_a_miss_and_seeds_decide),
        cmocka_unit_test(a_crowded_pool_equals_a_roomy_one),
        cmocka_unit_test(an_aborted_prefill_leaves_nothing_wrong_in_the_cache),
        cmocka_unit_test(plans_ahead_only_with_overlap_and_aborts_within_a_step),
        cmocka_unit_test(the_queue_is_bounded_and_reading_can_time_out),
        cmocka_unit_test(on_ready_announces_every_output),
        cmocka_unit_test(a_long_queue_can_be_dropped_and_the_engine_closed_at_once),
    };
    return cmocka_run_group_tests(tests, write_model, scratch_teardown);
}
