/* What only the builder can say, and what only C can ask. The Python tests have the oracles. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "sample/grammar/grammar.h"
#include "sample/grammar/pool.h"
#include "text/tokenizer/source.h"
#include "unit/unit.h"

/* After the 256 bytes. */
enum { WORD = 256, CALL, STOP, THINK, TOOL, VOCAB_SIZE, MASK_WORDS = DIV_UP(VOCAB_SIZE, 32) };

#define TEXT(string) ((ud_text){string, strlen(string)})

struct fixture {
    struct tokenizer *tokenizer;
    struct grammar_vocabulary *vocabulary;
};

static int set_up(void **state) {
    static const char *const added[] = {"[CALL]", "<|stop|>", "<|think|>", "<tool>"};
    struct buffer json = {0};
    buffer_append_string(&json, "{\"decoder\":{\"type\":\"ByteFallback\"},\"added_tokens\":[");
    for (int id = CALL; id <= TOOL; id++)
        buffer_printf(&json,
                      "%s{\"id\":%d,\"content\":\"%s\",\"special\":%s,\"normalized\":false,"
                      "\"single_word\":false,\"lstrip\":false,\"rstrip\":false}",
                      id > CALL ? "," : "", id, added[id - CALL], id == TOOL ? "false" : "true");
    buffer_append_string(&json,
                         "],\"model\":{\"type\":\"BPE\",\"byte_fallback\":true,\"merges\":[],\"vocab\":{");
    for (int byte = 0; byte < 256; byte++) buffer_printf(&json, "\"<0x%02X>\":%d,", byte, byte);
    buffer_printf(&json, "\"word\":%d}}}", WORD);

    struct fixture *fixture = *state = calloc(1, sizeof *fixture);
    struct tokenizer_source source = {0};
    ud_error error;
    bool ok = fixture && tokenizer_source_parse(&source, &json, &error) &&
              (fixture->tokenizer = tokenizer_build(&source, &error)) &&
              (fixture->vocabulary = grammar_vocabulary_new(fixture->tokenizer, VOCAB_SIZE, &error));
    tokenizer_source_free(&source);
    buffer_free(&json);
    return ok ? 0 : -1;
}

static int tear_down(void **state) {
    struct fixture *fixture = *state;
    grammar_vocabulary_free(fixture->vocabulary);
    tokenizer_free(fixture->tokenizer);
    free(fixture);
    return 0;
}

static struct grammar *compile(void **state, grammar_front_end *front_end, const char *source,
                               const void *context) {
    ud_error error;
    struct grammar *grammar =
        grammar_compile(((struct fixture *)*state)->vocabulary, front_end, TEXT(source), context, &error);
    if (!grammar) fail_msg("%s", error.message);
    return grammar;
}

static struct grammar_matcher *start(struct grammar *grammar, grammar_state *at) {
    ud_error error;
    struct grammar_matcher_options options = {(int32_t[]){STOP}, 1, false};
    struct grammar_matcher *matcher = grammar_matcher_new(grammar, options, at, &error);
    assert_non_null(matcher);
    return matcher;
}

/* Also checks that the mask agrees. */
static grammar_state after(struct grammar_matcher *matcher, grammar_state at, int32_t token) {
    ud_error error;
    uint32_t mask[MASK_WORDS];
    grammar_state next = GRAMMAR_REJECTED;
    assert_true(grammar_mask(matcher, at, mask, &error) &&
                grammar_advance(matcher, at, token, &next, &error));
    assert_int_equal(mask[token / 32] >> token % 32 & 1, next != GRAMMAR_REJECTED);
    return next;
}

static grammar_state after_text(struct grammar_matcher *matcher, grammar_state at, const char *text) {
    for (; *text; text++) at = after(matcher, at, (uint8_t)*text);
    return at;
}

/* Free text, and calls that take a quoted string. */
static grammar_expr build_calls(struct grammar_builder *builder, ud_text marker) {
    grammar_expr inside = grammar_class(builder, &(struct code_range){'"', '"'}, 1, true);
    grammar_expr quote = grammar_string(builder, "\""), text = grammar_free_text(builder, &marker, 1);
    grammar_expr call = GRAMMAR_SEQUENCE(builder, grammar_marker(builder, marker), quote,
                                         grammar_repeat(builder, inside, 0, GRAMMAR_UNBOUNDED), quote, text);
    return GRAMMAR_SEQUENCE(builder, text, grammar_repeat(builder, call, 1, GRAMMAR_UNBOUNDED));
}

static void a_special_marker_is_its_token_and_stays_out_of_strings(void **state) {
    struct grammar *grammar = compile(state, build_calls, "[CALL]", NULL);
    grammar_state at;
    struct grammar_matcher *matcher = start(grammar, &at);
    grammar_release(grammar); /* the matcher keeps it */

    assert_int_equal(after(matcher, at, STOP), GRAMMAR_REJECTED);
    at = after_text(matcher, after(matcher, at, THINK), "see [CALL");
    assert_int_equal(after(matcher, at, ']'), GRAMMAR_REJECTED);
    at = after(matcher, at, CALL);
    assert_int_equal(after(matcher, at, 'x'), GRAMMAR_REJECTED);
    at = after_text(matcher, after(matcher, after(matcher, at, '"'), TOOL), "[CALL]");
    for (int32_t special = CALL; special <= THINK; special++)
        assert_int_equal(after(matcher, at, special), GRAMMAR_REJECTED);
    assert_int_equal(after(matcher, at, 0xFF), GRAMMAR_REJECTED);
    assert_int_equal(after(matcher, after(matcher, at, '"'), STOP), GRAMMAR_ENDED);
    grammar_matcher_free(matcher);
}

static void an_added_marker_is_its_token_or_its_text(void **state) {
    struct grammar *grammar = compile(state, build_calls, "<tool>", NULL);
    grammar_state at;
    struct grammar_matcher *matcher = start(grammar, &at);
    grammar_state marked = after(matcher, at, TOOL);
    assert_int_equal(after_text(matcher, at, "<tool>"), marked);
    assert_int_equal(after(matcher, marked, WORD), GRAMMAR_REJECTED);
    assert_true(grammar_may_end(matcher, after_text(matcher, marked, "\"\"")));
    grammar_matcher_free(matcher);
    grammar_release(grammar);
}

static void an_end_token_may_be_the_last_marker(void **state) {
    struct grammar *grammar = compile(state, grammar_marker, "<tool>[CALL]a<|stop|>", NULL);
    grammar_state at;
    struct grammar_matcher *matcher = start(grammar, &at);
    struct token_list forced = {0};
    ud_error error;
    assert_true(grammar_forced_tokens(matcher, at, 10, &forced, &error));
    static const int32_t expected[] = {TOOL, CALL, 'a', STOP};
    assert_int_equal(forced.count, COUNT_OF(expected));
    assert_memory_equal(forced.ids, expected, sizeof expected);
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        assert_false(grammar_may_end(matcher, at));
        at = after(matcher, at, expected[i]);
    }
    assert_int_equal(at, GRAMMAR_ENDED);
    free(forced.ids);
    grammar_matcher_free(matcher);
    grammar_release(grammar);
}

static grammar_expr build_multiple(struct grammar_builder *builder, ud_text syntax) {
    const uint32_t *step = grammar_context(builder);
    return grammar_both(builder, grammar_from_regex(builder, syntax),
                        grammar_multiple(builder, step[0], step[1]));
}

static void multiples_match_and_start_as_arithmetic_says(void **state) {
    /* A modulus, its places, and the same in thousandths. */
    static const uint32_t steps[][3] = {{7, 0, 7000}, {25, 2, 250}, {1, 1, 100}, {4321, 3, 4321}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        struct grammar *grammar = compile(state, build_multiple, "\\d\\d\\.\\d{3}", steps[i]);
        grammar_state first;
        struct grammar_matcher *matcher = start(grammar, &first);
        for (uint32_t value = 0; value < 100000; value += 125) {
            char text[16];
            snprintf(text, sizeof text, "%02u.%03u", value / 1000, value % 1000);
            assert_int_equal(grammar_may_end(matcher, after_text(matcher, first, text)),
                             value % steps[i][2] == 0);
            text[4] = '\0';
            uint32_t low = value / 100 * 100;
            assert_int_equal(after_text(matcher, first, text) != GRAMMAR_REJECTED,
                             ROUND_UP(low, steps[i][2]) < low + 100);
        }
        grammar_matcher_free(matcher);
        grammar_release(grammar);
    }
}

static grammar_expr check_algebra(struct grammar_builder *builder, ud_text source) {
    grammar_expr even = grammar_from_regex(builder, TEXT("(aa)*")),
                 odd = grammar_from_regex(builder, TEXT("a(aa)*"));
    grammar_expr all = grammar_from_regex(builder, TEXT("a*"));
    assert_int_equal(grammar_both(builder, even, odd), GRAMMAR_NOTHING);
    assert_int_equal(grammar_except(builder, all, GRAMMAR_CHOICE(builder, even, odd)), GRAMMAR_NOTHING);
    assert_int_equal(grammar_repeat(builder, all, 3, 2), GRAMMAR_NOTHING);
    assert_int_equal(grammar_range(builder, 0xD800, 0xDFFF), GRAMMAR_NOTHING);
    assert_true(grammar_matches(builder, grammar_except(builder, all, even), TEXT("aaa")));
    assert_false(grammar_matches(builder, grammar_except(builder, all, even), TEXT("aa")));
    return grammar_both(builder, all, grammar_from_ebnf(builder, source));
}

static void conditions_are_decided_at_once_and_refused_on_rules(void **state) {
    ud_error error;
    assert_null(grammar_compile(((struct fixture *)*state)->vocabulary, check_algebra,
                                TEXT("root ::= \"a\" root?"), NULL, &error));
    assert_int_equal(error.status, UD_ERR_UNSUPPORTED);
    assert_contains(error.message, "recursive part");
}

static void broken_text_is_refused_with_its_place(void **state) {
    ud_error error;
    assert_null(grammar_compile(((struct fixture *)*state)->vocabulary, grammar_from_regex,
                                TEXT("\xC3\xA9z\xC3("), NULL, &error));
    assert_string_equal(error.message, "character 3 of the pattern: this is not valid UTF-8");
}

/* Returns the grammar if all went well. cmocka's checks are for its own thread. */
static void *nest_deeply(void *grammar) {
    enum { DEPTH = 20000 };
    ud_error error;
    grammar_state at;
    struct grammar_matcher *matcher =
        grammar_matcher_new(grammar, (struct grammar_matcher_options){0}, &at, &error);
    bool ok = matcher;
    for (int i = 0; ok && i < 2 * DEPTH; i++)
        ok = !grammar_may_end(matcher, at) &&
             grammar_advance(matcher, at, i < DEPTH ? '(' : ')', &at, &error) &&
             grammar_keep_only(matcher, &at, &error);
    ok = ok && grammar_must_end(matcher, at);
    grammar_matcher_free(matcher);
    return ok ? grammar : NULL;
}

static void threads_share_a_grammar_and_leave_it_as_it_was(void **state) {
    struct grammar *grammar = compile(state, grammar_from_ebnf, "root ::= \"(\" root? \")\"", NULL);
    size_t bytes = grammar_bytes(grammar);
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, nest_deeply, grammar), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_ptr_equal(result, grammar);
    }
    assert_int_equal(grammar_bytes(grammar), bytes);
    grammar_release(grammar);
}

static void a_pool_continues_another(void **state) {
    (void)state;
    struct pool base = {.note_words = 1};
    bool is_new;
    for (uint32_t i = 0; i < 1000; i++)
        *pool_notes(&base, pool_add(&base, (uint32_t[]){i, i}, 1 + i % 2, &is_new)) = 3 * i;
    struct pool pool = pool_continue(&base);
    for (uint32_t i = 0; i < 2000; i++) {
        assert_int_equal(pool_add(&pool, (uint32_t[]){i, i}, 1 + i % 2, &is_new), i);
        assert_int_equal(is_new, i >= 1000);
        assert_int_equal(*pool_notes(&pool, i), is_new ? 0 : 3 * i);
        assert_int_equal(pool_length(&pool, i), 1 + i % 2);
    }
    assert_int_equal(pool_find(&base, (uint32_t[]){1000}, 1), POOL_NONE);
    pool_free(&pool);
    pool_free(&base);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_special_marker_is_its_token_and_stays_out_of_strings),
        cmocka_unit_test(an_added_marker_is_its_token_or_its_text),
        cmocka_unit_test(an_end_token_may_be_the_last_marker),
        cmocka_unit_test(multiples_match_and_start_as_arithmetic_says),
        cmocka_unit_test(conditions_are_decided_at_once_and_refused_on_rules),
        cmocka_unit_test(broken_text_is_refused_with_its_place),
        cmocka_unit_test(threads_share_a_grammar_and_leave_it_as_it_was),
        cmocka_unit_test(a_pool_continues_another),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
