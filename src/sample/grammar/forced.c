/* The text that must come next, and tokens for it. */
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "sample/grammar/matcher.h"

/* Enough text is read for tokens of this length. */
enum { LONG_TOKEN = 16, MAX_FORCED_TOKENS = 4096 };

/* The one byte that can come, or -1. */
static int only_byte(struct automaton *automaton, grammar_state state) {
    if (automaton_accepts(automaton, state)) return -1;
    int only = -1;
    for (uint32_t byte = 0, end; byte < 256; byte = end) {
        end = automaton_run_end(automaton, state, byte);
        if (automaton_step(automaton, state, (uint8_t)byte) == GRAMMAR_REJECTED) continue;
        if (only >= 0 || end - byte > 1) return -1;
        only = (int)byte;
    }
    return only;
}

bool grammar_forced_text(struct grammar_matcher *matcher, grammar_state state, size_t max_bytes,
                         struct buffer *text, ud_error *error) {
    struct automaton *automaton = &matcher->automaton;
    state = matcher_place(matcher, state);
    for (int byte; max_bytes > 0 && (byte = only_byte(automaton, state)) >= 0;) {
        state = automaton_step(automaton, state, (uint8_t)byte);
        if (byte == SPECIAL_OPEN || byte == SPECIAL_CLOSE) continue;
        buffer_append_byte(text, (char)byte);
        max_bytes--;
    }
    return matcher_check(matcher, error) && (!text->failed || FAIL_MEMORY(error, "the forced text"));
}

static size_t whole_characters(const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        int32_t code;
        size_t size = utf8_decode(text + at, length - at, &code);
        if (code < 0) return at;
        at += size;
    }
    return length;
}

/* Where the tokens start that spell the last `length` bytes, or `tokens->count` if none starts there. */
static size_t find_ending(const struct tokenizer *tokenizer, const struct token_list *tokens, size_t length) {
    size_t start = tokens->count, spelt = 0;
    while (start > 0 && spelt < length)
        spelt += tokenizer_token_bytes(tokenizer, tokens->ids[--start]).length;
    return spelt == length ? start : tokens->count;
}

/* Many tokenizers put a space before a text. Then `text` is encoded with its first byte, a control character
 * that takes the space and merges with nothing. */
static bool encode_in_place(const struct tokenizer *tokenizer, ud_text text, bool is_opening,
                            struct token_list *tokens, size_t *start, ud_error *error) {
    *start = 0;
    if (!tokenizer_encode(tokenizer, text.data + 1, text.length - 1, false, tokens, error)) return false;
    if (is_opening || find_ending(tokenizer, tokens, text.length - 1) == 0) return true;
    tokens->count = 0;
    if (!tokenizer_encode(tokenizer, text.data, text.length, false, tokens, error)) return false;
    *start = find_ending(tokenizer, tokens, text.length - 1);
    return true;
}

/* Appends the leading tokens that are allowed. A last one of one byte, such as a quote or a space, is left
 * out, since the model is likely to write it together with what follows. */
static bool append_allowed(struct grammar_matcher *matcher, grammar_state state, const int32_t *ids,
                           size_t count, size_t max_count, struct token_list *tokens, ud_error *error) {
    for (size_t i = 0; i < MIN(count, max_count); i++) {
        if (!grammar_advance(matcher, state, ids[i], &state, error)) return false;
        if (state == GRAMMAR_REJECTED) break;
        bool is_short = vocabulary_bytes(matcher->grammar->vocabulary, ids[i]).length == 1;
        if (i + 1 == count && is_short && !grammar_must_end(matcher, state)) break;
        if (!token_list_append(tokens, ids[i])) return FAIL_MEMORY(error, "the forced tokens");
    }
    return true;
}

bool grammar_forced_tokens(struct grammar_matcher *matcher, grammar_state state, size_t max_count,
                           struct token_list *tokens, ud_error *error) {
    if (max_count == 0 || only_byte(&matcher->automaton, matcher_place(matcher, state)) < 0)
        return matcher_check(matcher, error);
    const struct tokenizer *tokenizer = matcher->grammar->vocabulary->tokenizer;
    struct buffer text = {0};
    struct token_list spelling = {0};
    size_t start = 0;
    buffer_append_byte(&text, '\x02');
    bool ok = grammar_forced_text(matcher, state, (MIN(max_count, MAX_FORCED_TOKENS) + 2) * LONG_TOKEN, &text,
                                  error) &&
              encode_in_place(tokenizer, (ud_text){text.data, whole_characters(text.data, text.length)},
                              state == STATE_OPENING, &spelling, &start, error) &&
              (start == spelling.count || append_allowed(matcher, state, spelling.ids + start,
                                                         spelling.count - start, max_count, tokens, error));
    free(spelling.ids);
    buffer_free(&text);
    return ok;
}
