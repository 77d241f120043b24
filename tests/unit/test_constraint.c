/* Constraints as the engine applies them. A token of the tiny model is a byte. */
#include "engine/grammars.h"
#include "text/phrase.h"
#include "unit/tiny_engine.h"

#define TEXT(literal) ((ud_text){literal, sizeof(literal) - 1})

struct fixture {
    char *folder;
    ud_engine *engine;
};

static ud_engine *engine_of(void **state) {
    return ((struct fixture *)*state)->engine;
}

static ud_request matching(const char *regex) {
    static const int32_t prompt[] = {'h', 'i'};
    ud_request request = UD_REQUEST_INIT;
    request.prompt = prompt;
    request.prompt_length = COUNT_OF(prompt);
    request.has_sampling_seed = true;
    request.regex = (ud_text){regex, strlen(regex)};
    return request;
}

static void assert_reply(ud_engine *engine, const ud_request *request, const char *text, ud_finish finish) {
    struct reply reply = {0};
    replies_finish(&reply, tiny_generate(engine, request));
    assert_string_equal(buffer_string(&reply.text), text);
    assert_int_equal(reply.finish, finish);
    replies_free(&reply, 1);
}

static void assert_refused(ud_engine *engine, const ud_request *request, const char *start) {
    ud_error error;
    assert_null(ud_generate(engine, request, &error));
    if (strncmp(error.message, start, strlen(start)) != 0) fail_msg("%s", error.message);
}

static void no_bias_or_penalty_escapes_the_grammar(void **state) {
    static const ud_logit_bias biases[] = {{'x', 100}, {TINY_END, 100}, {'a', -100}, {'b', -50}};
    ud_request request = matching("[ab]{5}");
    request.logit_bias = biases;
    request.logit_bias_count = COUNT_OF(biases);
    request.frequency_penalty = 2;
    for (int temperature = 0; temperature < 2; temperature++) {
        request.temperature = (float)temperature;
        assert_reply(engine_of(state), &request, "bbbbb", UD_FINISH_STOP_TOKEN);
    }
}

static void an_ending_is_put_off_only_while_the_grammar_can_go_on(void **state) {
    ud_request request = matching("a{1,6}");
    request.logit_bias = &(ud_logit_bias){TINY_END, 100};
    request.logit_bias_count = 1;
    assert_reply(engine_of(state), &request, "a", UD_FINISH_STOP_TOKEN);
    request.min_new_tokens = 4;
    assert_reply(engine_of(state), &request, "aaaa", UD_FINISH_STOP_TOKEN);
    request.min_new_tokens = 20;
    assert_reply(engine_of(state), &request, "aaaaaa", UD_FINISH_STOP_TOKEN);
    request.min_new_tokens = 0;
    request.ignore_eos = true;
    assert_reply(engine_of(state), &request, "aaaaaa", UD_FINISH_STOP_TOKEN);
}

static void the_no_repeat_rule_gives_way(void **state) {
    ud_request request = matching("aaaa[ab]");
    request.logit_bias = &(ud_logit_bias){'a', 100};
    request.logit_bias_count = 1;
    request.no_repeat_ngram_size = 2;
    assert_reply(engine_of(state), &request, "aaaab", UD_FINISH_STOP_TOKEN);
}

static void forced_text_still_meets_stops_and_the_length(void **state) {
    ud_request request = matching("one two three");
    request.max_new_tokens = 6;
    assert_reply(engine_of(state), &request, "one tw", UD_FINISH_LENGTH);
    request.max_new_tokens = 20;
    request.stop = &TEXT("wo");
    request.stop_count = 1;
    assert_reply(engine_of(state), &request, "one t", UD_FINISH_STOP_STRING);
}

static void logprobs_come_after_the_mask(void **state) {
    ud_request request = matching("x");
    request.return_logprob = true;
    request.top_logprobs_num = 2;
    request.max_new_tokens = 1;
    request.temperature = 0;
    ud_generation *generation = tiny_generate(engine_of(state), &request);
    const ud_scores *scores = ud_generation_next(generation, UD_WAIT)->scores;
    assert_int_equal(scores->top_tokens[0], 'x');
    assert_true(scores->logprobs[0] == 0 && scores->top_logprobs[1] == UD_LOGPROB_FLOOR);
    ud_generation_free(generation);
}

/* Passes for the ten bytes after the first, and the end token. */
static uint64_t passes_for_forced_text(const char *folder, const char *flags) {
    ud_engine *engine = tiny_engine_open(folder, flags);
    const ud_request request = matching("abcdefghijk");
    assert_reply(engine, &request, "abcdefghijk", UD_FINISH_STOP_TOKEN);
    const struct engine_totals totals = engine_load(engine).totals;
    ud_engine_close(engine);
    return totals_generated(&totals) - 1 - totals.accepted_drafts;
}

static void forced_text_costs_one_pass(void **state) {
    const char *folder = ((struct fixture *)*state)->folder;
    assert_int_equal(passes_for_forced_text(folder, "threads=1"), 1);
    assert_int_equal(passes_for_forced_text(folder, "threads=1 max-running-requests=1"), 1);
    assert_int_equal(passes_for_forced_text(folder, "threads=1 speculative-algorithm=NGRAM"), 1);
    assert_int_equal(passes_for_forced_text(folder, "threads=1 disable-jump-forward=true"), 11);
}

/* The model drafts for itself without the mask, so nearly all its guesses are forbidden. */
static void forbidden_guesses_take_no_rows(void **state) {
    const char *folder = ((struct fixture *)*state)->folder;
    char *flags = string_printf("threads=1 speculative-algorithm=STANDALONE speculative-fixed-tree=true "
                                "disable-jump-forward=true speculative-draft-model-path=%s",
                                folder);
    ud_engine *engine = tiny_engine_open(folder, flags);
    const ud_request request = matching("abcdefghijk");
    assert_reply(engine, &request, "abcdefghijk", UD_FINISH_STOP_TOKEN);
    const struct engine_totals totals = engine_load(engine).totals;
    assert_true(totals.draft_rounds > 5 && totals.proposed_drafts == totals.accepted_drafts);
    ud_engine_close(engine);
    free(flags);
}

static void a_constraint_waits_for_the_reasoning(void **state) {
    static const ud_logit_bias biases[] = {{'z', 100}};
    ud_request request = matching("");
    request.logit_bias = biases;
    request.logit_bias_count = COUNT_OF(biases);
    request.reasoning_end = TEXT("zzz");
    request.max_new_tokens = 8;
    request.stream_interval = INT32_MAX;
    for (int constrained = 0; constrained < 2; constrained++) {
        request.regex = constrained ? TEXT("ok") : TEXT("");
        ud_generation *generation = tiny_generate(engine_of(state), &request);
        const ud_output *output = ud_generation_next(generation, UD_WAIT);
        assert_string_equal(output->text.data, constrained ? "zzzok" : "zzzzzzzz");
        assert_int_equal(output->reasoning_tokens, 3);
        ud_generation_free(generation);
    }
}

static void a_phrase_is_found_after_false_starts(void **state) {
    static const char text[] = "abaabababc";
    ud_error error;
    struct phrase marker = {.tokenizer = engine_tokenizer(engine_of(state), &error), .text = TEXT("ababc")};
    for (const char *next = text; *next; next++) {
        assert_false(phrase_is_found(&marker));
        assert_int_equal(phrase_read(&marker, *next), 0);
    }
    assert_true(phrase_is_found(&marker));
    marker = (struct phrase){.tokenizer = marker.tokenizer, .text = TEXT("</")};
    assert_int_equal(phrase_read(&marker, TINY_END), strlen("s>"));
}

/* Its only way on is a token that may only end it. */
static void a_dead_end_fails_its_request_alone(void **state) {
    ud_request doomed = matching("abc"), sound = matching("abc{30}");
    struct reply reply = {0};
    doomed.stop_token_ids = &(int32_t){'b'};
    doomed.stop_token_count = 1;
    ud_generation *generation = tiny_generate(engine_of(state), &doomed);
    assert_reply(engine_of(state), &sound, "abcccccccccccccccccccccccccccccc", UD_FINISH_STOP_TOKEN);
    replies_finish(&reply, generation);
    assert_int_equal(reply.finish, UD_FINISH_ERROR);
    assert_non_null(strstr(reply.ending.data, "regex could not be followed: no token"));
    replies_free(&reply, 1);
    assert_pool_whole(engine_of(state));
}

static void bad_requests_are_refused_by_field(void **state) {
    static char long_marker[MAX_PHRASE_BYTES + 1];
    ud_request request = matching("(");
    assert_refused(engine_of(state), &request, "regex: ");
    request.ebnf = TEXT("root ::= \"a\"");
    assert_refused(engine_of(state), &request, "regex and ebnf are both given");
    request = matching("a");
    request.reasoning_end = (ud_text){long_marker, sizeof long_marker};
    assert_refused(engine_of(state), &request, "reasoning_end has 257 bytes");
}

static void an_older_caller_has_no_constraint(void **state) {
    ud_request request = matching("(");
    request.size = ROUND_UP(offsetof(ud_request, routed_dp_rank) + sizeof(int32_t), sizeof(void *));
    request.max_new_tokens = 0;
    assert_reply(engine_of(state), &request, "", UD_FINISH_LENGTH);
}

static uint64_t compiles(ud_engine *engine) {
    const struct grammar_totals totals = engine_grammar_totals(engine);
    uint64_t count = 0;
    for (size_t i = 0; i < COUNT_OF(totals.compile_latency.counts); i++)
        count += totals.compile_latency.counts[i];
    return count;
}

static void *ask_for_both(void *engine) {
    const ud_request good = matching("[a-z]{3}-[0-9]+"), bad = matching("[");
    ud_error error;
    ud_generation *generation = ud_generate(engine, &good, &error);
    const bool as_expected = generation && !ud_generate(engine, &bad, &error);
    ud_generation_free(generation);
    return as_expected ? engine : NULL;
}

static void many_askers_compile_once(void **state) {
    ud_engine *engine = engine_of(state);
    pthread_t threads[8];
    const uint64_t before = compiles(engine);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, ask_for_both, engine), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    assert_int_equal(compiles(engine), before + 2);

    const ud_request again = matching("[");
    assert_false(engine_would_compile(engine, &again));
    assert_pool_whole(engine);
    assert_true(engine_would_compile(engine, &again));
}

static void the_least_recently_used_grammar_goes(void **state) {
    ud_error error;
    const struct grammar_settings settings = {0};
    struct grammars *grammars =
        grammars_new(&settings, engine_tokenizer(engine_of(state), &error), TINY_VOCAB, &error);
    const ud_request kept = matching("kept"), first = matching("0");
    for (int i = 0; i < MAX_CACHED_GRAMMARS; i++) {
        char regex[16];
        snprintf(regex, sizeof regex, "%d", i);
        const ud_request request = matching(regex);
        grammar_release(grammars_get(grammars, &kept, &error));
        grammar_release(grammars_get(grammars, &request, &error));
        assert_false(grammars_would_compile(grammars, &request));
    }
    assert_int_equal(grammars_totals(grammars).cache_hits, MAX_CACHED_GRAMMARS - 1);
    assert_true(grammars_would_compile(grammars, &first));
    grammars_free(grammars);
}

static int open_engine(void **state) {
    static struct fixture fixture;
    fixture.folder = tiny_model_new(TINY_LLAMA);
    fixture.engine = tiny_engine_open(fixture.folder, "threads=1 audit-kv-pool=true");
    *state = &fixture;
    return 0;
}

static int close_engine(void **state) {
    struct fixture *fixture = *state;
    ud_engine_close(fixture->engine);
    scratch_free(fixture->folder);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_bias_or_penalty_escapes_the_grammar),
        cmocka_unit_test(an_ending_is_put_off_only_while_the_grammar_can_go_on),
        cmocka_unit_test(the_no_repeat_rule_gives_way),
        cmocka_unit_test(forced_text_still_meets_stops_and_the_length),
        cmocka_unit_test(logprobs_come_after_the_mask),
        cmocka_unit_test(forced_text_costs_one_pass),
        cmocka_unit_test(forbidden_guesses_take_no_rows),
        cmocka_unit_test(a_constraint_waits_for_the_reasoning),
        cmocka_unit_test(a_phrase_is_found_after_false_starts),
        cmocka_unit_test(a_dead_end_fails_its_request_alone),
        cmocka_unit_test(bad_requests_are_refused_by_field),
        cmocka_unit_test(an_older_caller_has_no_constraint),
        cmocka_unit_test(many_askers_compile_once),
        cmocka_unit_test(the_least_recently_used_grammar_goes),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
