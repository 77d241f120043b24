/* What the Python tests cannot reach: building without files, and text that is not UTF-8. */
#include <stdlib.h>

#include "text/text_stream.h"
#include "text/tokenizer/component.h"
#include "text/tokenizer/source.h"
#include "unit/unit.h"

enum { SPACE, LETTER, WORD, LEAD_BYTE, END = 5 };

static int build(void **state) {
    struct source_token tokens[] = {{LITERAL_TEXT("_"), SPACE},
                                    {LITERAL_TEXT("a"), LETTER},
                                    {LITERAL_TEXT("_a"), WORD},
                                    {LITERAL_TEXT("<0xE4>"), LEAD_BYTE},
                                    {LITERAL_TEXT("</s>"), END}};
    struct source_merge merge = {LITERAL_TEXT("_"), LITERAL_TEXT("a")};
    json_t *description =
        json_pack("{s{s{}s[]} s{ssss} s{sss[{ssss}{ss}]} s[{sssb}]}", "model", "vocab", "merges",
                  "pre_tokenizer", "type", "Metaspace", "replacement", "_", "decoder", "type", "Sequence",
                  "decoders", "type", "Metaspace", "replacement", "_", "type", "ByteFallback", "added_tokens",
                  "content", "</s>", "special", true);
    struct tokenizer_source source = {description, tokens, COUNT_OF(tokens), &merge, 1, LITERAL_TEXT("</s>")};
    ud_error error;
    *state = tokenizer_build(&source, &error);
    json_decref(description);
    return *state ? 0 : -1;
}

static int release(void **state) {
    tokenizer_free(*state);
    return 0;
}

static void assert_bytes(const struct tokenizer *tokenizer, int32_t id, const char *expected) {
    ud_text bytes = tokenizer_token_bytes(tokenizer, id);
    assert_int_equal(bytes.length, strlen(expected));
    assert_memory_equal(bytes.data, expected, bytes.length);
}

static void describes_its_tokens(void **state) {
    assert_int_equal(tokenizer_vocab_size(*state), END + 1);
    assert_int_equal(tokenizer_eos_id(*state), END);
    assert_bytes(*state, WORD, " a");
    assert_bytes(*state, LEAD_BYTE, "\xE4");
    assert_bytes(*state, END, "</s>");
    assert_true(tokenizer_is_special(*state, END));
    assert_false(tokenizer_is_special(*state, WORD));

    static const int32_t absent[] = {-1, END - 1, END + 1, INT32_MAX};
    for (size_t i = 0; i < COUNT_OF(absent); i++) {
        assert_bytes(*state, absent[i], "");
        assert_false(tokenizer_is_special(*state, absent[i]));
    }
}

static void encoding_appends_or_changes_nothing(void **state) {
    struct token_list tokens = {0};
    ud_error error;
    assert_true(tokenizer_encode(*state, NULL, 0, true, &tokens, &error));
    assert_true(tokenizer_encode(*state, "aa", 2, true, &tokens, &error));
    assert_false(tokenizer_encode(*state, "a\xE4", 2, true, &tokens, &error));
    assert_int_equal(error.status, UD_ERR_INVALID);
    assert_contains(error.message, "UTF-8");
    assert_true(tokenizer_encode(*state, "</s>", 4, true, &tokens, &error));

    static const int32_t expected[] = {WORD, LETTER, END};
    assert_int_equal(tokens.count, COUNT_OF(expected));
    assert_memory_equal(tokens.ids, expected, sizeof expected);
    free(tokens.ids);
}

static void stops_must_be_utf8(void **state) {
    (void)state;
    ud_error error;
    assert_null(stop_set_new(&LITERAL_TEXT("\xE4"), 1, NULL, 0, &error));
    assert_contains(error.message, "stop[0]: it is not valid UTF-8");
    assert_null(stop_set_new(NULL, 0, &LITERAL_TEXT("\xE4"), 1, &error));
    assert_contains(error.message, "stop_regex[0]: it is not valid UTF-8");
}

static void stream_needs_no_stops(void **state) {
    struct text_stream *stream = text_stream_new(&(struct text_stream_options){.tokenizer = *state});
    struct buffer text = {0};
    ud_error error;
    assert_int_equal(text_stream_push(stream, WORD, &text, &error), TEXT_MORE);
    assert_int_equal(text_stream_push(stream, LEAD_BYTE, &text, &error), TEXT_MORE);
    assert_string_equal(buffer_string(&text), "a");
    text_stream_finish(stream, &text);
    assert_string_equal(buffer_string(&text), "a\xEF\xBF\xBD");
    buffer_free(&text);
    text_stream_free(stream);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(describes_its_tokens),
        cmocka_unit_test(encoding_appends_or_changes_nothing),
        cmocka_unit_test(stops_must_be_utf8),
        cmocka_unit_test(stream_needs_no_stops),
    };
    return cmocka_run_group_tests(tests, build, release);
}
