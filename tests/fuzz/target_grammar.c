/* Compiles a grammar, follows the part "text" as far as it is allowed, and then draws tokens from the masks.
 * In the harness's vocabulary, a byte's id is its value. */
#include "base/random.h"
#include "base/utf8.h"
#include "fuzz/fuzz.h"
#include "sample/grammar/grammar.h"
#include "sample/grammar/schema/schema.h"

enum { MAX_VOCABULARY = 512, MAX_FOLLOWED = 256, MAX_DRAWN = 24, MAX_FORCED = 16 };

static const struct language {
    const char *part;
    grammar_front_end *front_end;
} languages[] = {{"regex", grammar_from_regex},
                 {"ebnf", grammar_from_ebnf},
                 {"schema", grammar_from_json_schema},
                 {"structural_tag", grammar_from_structural_tag}};

struct walk {
    const struct tokenizer *tokenizer;
    int32_t vocab_size, end_token;
    struct grammar_matcher *matcher;
    grammar_state state;
    struct buffer text;
    uint32_t mask[MAX_VOCABULARY / 32];
    ud_error *error;
};

static bool allows(const struct walk *walk, int32_t token) {
    return walk->mask[token / 32] >> token % 32 & 1;
}

static bool take(struct walk *walk, int32_t token, bool *taken) {
    grammar_state next;
    if (!grammar_advance(walk->matcher, walk->state, token, &next, walk->error)) return false;
    if (!(*taken = next != GRAMMAR_REJECTED)) return true;
    const ud_text bytes = tokenizer_token_bytes(walk->tokenizer, token);
    buffer_append(&walk->text, bytes.data, bytes.length);
    walk->state = next;
    return grammar_keep_only(walk->matcher, &walk->state, walk->error);
}

/* The mask, a step by the token and steps by its bytes all agree. */
static bool check_mask(struct walk *walk) {
    for (int32_t token = 0; token < walk->vocab_size; token++) {
        grammar_state next, spelled = walk->state;
        if (!grammar_advance(walk->matcher, walk->state, token, &next, walk->error)) return false;
        CHECK(allows(walk, token) == (next != GRAMMAR_REJECTED));
        if (token < 256 || tokenizer_is_special(walk->tokenizer, token)) continue;
        const ud_text bytes = tokenizer_token_bytes(walk->tokenizer, token);
        for (size_t i = 0; i < bytes.length; i++)
            if (!grammar_advance(walk->matcher, spelled, (uint8_t)bytes.data[i], &spelled, walk->error))
                return false;
        CHECK(allows(walk, token) == (spelled != GRAMMAR_REJECTED));
    }
    return true;
}

static bool check_forced(struct walk *walk) {
    struct token_list tokens = {0};
    bool ok = grammar_forced_tokens(walk->matcher, walk->state, MAX_FORCED, &tokens, walk->error);
    grammar_state state = walk->state;
    CHECK(!ok || tokens.count == 0 || !grammar_may_end(walk->matcher, state));
    for (size_t i = 0; ok && i < tokens.count; i++) {
        ok = grammar_advance(walk->matcher, state, tokens.ids[i], &state, walk->error);
        CHECK(!ok || state != GRAMMAR_REJECTED);
    }
    free(tokens.ids);
    return ok;
}

/* Any allowed token but the end, or -1. Half the time it is one that closes something. */
static int32_t draw(const struct walk *walk, uint64_t dice) {
    for (const char *closer = "\"}]"; *closer && dice >> 63; closer++)
        if (allows(walk, *closer)) return *closer;
    for (int32_t i = 0; i < walk->vocab_size; i++) {
        const int32_t token = (int32_t)((dice % MAX_VOCABULARY + i) % walk->vocab_size);
        if (token != walk->end_token && allows(walk, token)) return token;
    }
    return -1;
}

/* A whole match is UTF-8, and a schema's is JSON, though jansson may find it too large. */
static void check_match(const struct walk *walk, const struct language *language) {
    CHECK(utf8_is_valid(buffer_string(&walk->text), walk->text.length));
    if (language->front_end != grammar_from_json_schema) return;
    json_error_t problem;
    json_t *value = json_loadb(buffer_string(&walk->text), walk->text.length,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
    CHECK(value || json_error_code(&problem) == json_error_numeric_overflow ||
          json_error_code(&problem) == json_error_null_byte_in_key);
    json_decref(value);
}

static bool follow(struct walk *walk, const struct language *language, const struct input *input) {
    const ud_text text = input_part(input, "text");
    bool taken = true;
    for (size_t i = 0; taken && i < MIN(text.length, MAX_FOLLOWED); i++)
        if (!take(walk, (uint8_t)text.data[i], &taken)) return false;

    for (int step = 0; step < MAX_DRAWN; step++) {
        if (!grammar_mask(walk->matcher, walk->state, walk->mask, walk->error) ||
            (step % 8 == 0 && !(check_mask(walk) && check_forced(walk))))
            return false;
        const bool may_end = grammar_may_end(walk->matcher, walk->state);
        if (may_end) check_match(walk, language);
        CHECK(!may_end || allows(walk, walk->end_token));
        const int32_t token = draw(walk, random_at(input->hash, step));
        CHECK(token < 0 || !grammar_must_end(walk->matcher, walk->state));
        if (token < 0) break;
        if (!take(walk, token, &taken)) return false;
        CHECK(taken);
    }
    /* There is no dead end. */
    if (!grammar_mask(walk->matcher, walk->state, walk->mask, walk->error)) return false;
    CHECK(allows(walk, walk->end_token) || draw(walk, 0) >= 0);
    return true;
}

bool fuzz_grammar(const struct input *input, ud_error *error) {
    static struct grammar_vocabulary *vocabulary;
    const struct tokenizer *tokenizer = harness_tokenizer();
    struct walk walk = {tokenizer, tokenizer_vocab_size(tokenizer), tokenizer_eos_id(tokenizer),
                        .error = error};
    CHECK(walk.vocab_size <= MAX_VOCABULARY && walk.end_token >= 0);
    CHECK(vocabulary || (vocabulary = grammar_vocabulary_new(tokenizer, walk.vocab_size, error)));

    const struct language *language = languages;
    while (!input_part(input, language->part).data)
        if (++language == languages + COUNT_OF(languages)) return false;
    struct grammar *grammar =
        grammar_compile(vocabulary, language->front_end, input_part(input, language->part), NULL, error);
    if (!checked(grammar, error)) return false;
    const struct grammar_matcher_options options = {&walk.end_token, 1, false};
    walk.matcher = grammar_matcher_new(grammar, options, &walk.state, error);
    const bool ok = checked(walk.matcher && follow(&walk, language, input), error);
    grammar_matcher_free(walk.matcher);
    grammar_release(grammar);
    buffer_free(&walk.text);
    return ok;
}
