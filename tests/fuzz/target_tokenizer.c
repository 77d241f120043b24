/* tokenizer.json and the text that it is given, with stops. Without one, the harness's tokenizer is used. */
#include "base/utf8.h"
#include "fuzz/model_checks.h"
#include "text/text_stream.h"

static enum text_status stream_tokens(const struct text_stream_options *options,
                                      const struct token_list *tokens, struct buffer *text, ud_error *error) {
    struct text_stream *stream = text_stream_new(options);
    enum text_status status = TEXT_MORE;
    CHECK(stream);
    for (size_t i = 0; i < tokens->count && status == TEXT_MORE; i++) {
        const size_t sent = text->length;
        status = text_stream_push(stream, tokens->ids[i], text, error);
        CHECK(utf8_is_valid(buffer_string(text) + sent, text->length - sent));
    }
    text_stream_finish(stream, text);
    text_stream_free(stream);
    return status;
}

/* Tokens give the same text one by one as all at once. */
static void check_decoding(const struct tokenizer *tokenizer, const struct token_list *tokens, bool skip) {
    struct buffer whole = {0}, streamed = {0};
    ud_error error;
    tokenizer_decode(tokenizer, tokens->ids, tokens->count, skip, &whole);
    const struct text_stream_options options = {.tokenizer = tokenizer, .skip_special_tokens = skip};
    CHECK(stream_tokens(&options, tokens, &streamed, &error) == TEXT_MORE);
    CHECK(utf8_is_valid(buffer_string(&whole), whole.length) && buffers_equal(&whole, &streamed));
    buffer_free(&whole);
    buffer_free(&streamed);
}

bool check_tokenizer(const struct tokenizer *tokenizer, ud_text text, ud_error *error) {
    const int32_t size = tokenizer_vocab_size(tokenizer);
    struct token_list tokens = {0};
    const bool ok = checked(tokenizer_encode(tokenizer, text.data, text.length, true, &tokens, error), error);
    CHECK(tokenizer_eos_id(tokenizer) < size && (ok || tokens.count == 0));
    for (size_t i = 0; i < tokens.count; i++) CHECK(tokens.ids[i] >= 0 && tokens.ids[i] < size);
    check_decoding(tokenizer, &tokens, false);

    /* A model may draw tokens in any order, and some that the tokenizer lacks. */
    tokens.count = 0;
    for (size_t i = 0; i < MIN(text.length, 64); i++)
        CHECK(token_list_append(&tokens, (int32_t)(((uint8_t)text.data[i] + i * i) % (size + 2))));
    check_decoding(tokenizer, &tokens, true);
    free(tokens.ids);
    return ok;
}

/* The harness's tokenizer loses no byte, so a reply is the text up to its first stop. */
static bool check_stops(const struct input *input, ud_text text, ud_error *error) {
    const ud_text string = input_part(input, "stop"), pattern = input_part(input, "stop_regex");
    struct stop_set *stops =
        stop_set_new(&string, string.data != NULL, &pattern, pattern.data != NULL, error);
    if (!checked(stops, error)) return false;
    const struct text_stream_options options = {.tokenizer = harness_tokenizer(), .stops = stops};
    struct token_list tokens = {0};
    struct buffer reply = {0};
    CHECK(tokenizer_encode(options.tokenizer, text.data, text.length, false, &tokens, error));
    const enum text_status status = stream_tokens(&options, &tokens, &reply, error);
    CHECK(reply.length <= text.length && memcmp(buffer_string(&reply), text.data, reply.length) == 0);
    CHECK(status != TEXT_MORE || reply.length == text.length);
    const char *first = string.data ? memmem(text.data, text.length, string.data, string.length) : NULL;
    CHECK(pattern.data || reply.length == (first ? (size_t)(first - text.data) : text.length));
    buffer_free(&reply);
    free(tokens.ids);
    stop_set_free(stops);
    return checked(status != TEXT_FAILED, error);
}

bool fuzz_tokenizer(const struct input *input, ud_error *error) {
    ud_text text = input_part(input, "text");
    if (!text.data) text.data = "";
    if (!input_part(input, "tokenizer.json").data) {
        const bool encoded = check_tokenizer(harness_tokenizer(), text, error);
        CHECK(encoded == utf8_is_valid(text.data, text.length));
        return encoded && check_stops(input, text, error);
    }
    scratch_write_parts(input, (const char *const[]){"tokenizer.json", "tokenizer_config.json",
                                                     "special_tokens_map.json", NULL});
    struct tokenizer *tokenizer = tokenizer_load(scratch_folder(), error);
    const bool ok = checked(tokenizer, error) && check_tokenizer(tokenizer, text, error);
    tokenizer_free(tokenizer);
    return ok;
}
