/* Answers each line of JSON on stdin with one on stdout, as tests/e2e/grammar_kit.py expects. A line's "do"
 * picks a command below: "load" comes first, then "compile". A failure is answered with {"error", "status"}.
 */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "sample/grammar/grammar.h"
#include "sample/grammar/schema/schema.h"

static grammar_expr from_search(struct grammar_builder *builder, ud_text source) {
    return grammar_regex(builder, source, (struct regex_options){.search = true});
}

static const struct {
    const char *name;
    grammar_front_end *front_end;
    const void *context;
} languages[] = {
    {"search", from_search, NULL},
    {"regex", grammar_from_regex, NULL},
    {"ebnf", grammar_from_ebnf, NULL},
    {"schema", grammar_from_json_schema, NULL},
    {"schema without whitespace", grammar_from_json_schema,
     &(const struct schema_options){.disable_any_whitespace = true}},
    {"schema with runs of 3", grammar_from_json_schema,
     &(const struct schema_options){.max_whitespace_count = 3}},
    {"schema with any spaces", grammar_from_json_schema,
     &(const struct schema_options){.whitespace_pattern = " *"}},
    {"structural_tag", grammar_from_structural_tag, NULL},
};

struct driver {
    struct tokenizer *tokenizer;
    struct grammar_vocabulary *vocabulary;
    int32_t vocab_size;
    uint32_t *mask;
    struct grammar *grammar;
    struct grammar_matcher *matcher;
    grammar_state state;
    ud_error error;
};

static const char *string_of(const json_t *request, const char *key) {
    const char *string = json_string_value(json_object_get(request, key));
    return string ? string : "";
}

static int32_t number_of(const json_t *request, const char *key) {
    return (int32_t)json_integer_value(json_object_get(request, key));
}

static struct token_list ids_of(const json_t *request, const char *key) {
    const json_t *list = json_object_get(request, key);
    struct token_list tokens = {0};
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!token_list_append(&tokens, (int32_t)json_integer_value(json_array_get(list, i)))) abort();
    return tokens;
}

static json_t *hex_of(const void *bytes, size_t length) {
    struct buffer hex = {0};
    for (const uint8_t *byte = bytes; length-- > 0; byte++)
        buffer_append(&hex, (char[]){"0123456789abcdef"[*byte / 16], "0123456789abcdef"[*byte % 16]}, 2);
    json_t *string = json_string_nocheck(buffer_string(&hex));
    buffer_free(&hex);
    return string;
}

static void drop_grammar(struct driver *driver) {
    grammar_matcher_free(driver->matcher);
    grammar_release(driver->grammar);
    driver->matcher = NULL, driver->grammar = NULL;
}

static void drop_all(struct driver *driver) {
    drop_grammar(driver);
    grammar_vocabulary_free(driver->vocabulary);
    tokenizer_free(driver->tokenizer);
    free(driver->mask);
    *driver = (struct driver){0};
}

/* Answers with each token's bytes, and the special ones. */
static json_t *load(struct driver *driver, const json_t *request) {
    drop_all(driver);
    if (!(driver->tokenizer = tokenizer_load(string_of(request, "folder"), &driver->error))) return NULL;
    driver->vocab_size = tokenizer_vocab_size(driver->tokenizer) + number_of(request, "padding");
    driver->vocabulary = grammar_vocabulary_new(driver->tokenizer, driver->vocab_size, &driver->error);
    driver->mask =
        allocate_zeroed(grammar_mask_words(driver->vocab_size), sizeof(uint32_t), "a mask", &driver->error);
    if (!driver->vocabulary || !driver->mask) return NULL;
    json_t *tokens = json_array(), *specials = json_array();
    for (int32_t id = 0; id < driver->vocab_size; id++) {
        ud_text bytes = tokenizer_token_bytes(driver->tokenizer, id);
        json_array_append_new(tokens, hex_of(bytes.data, bytes.length));
        if (tokenizer_is_special(driver->tokenizer, id)) json_array_append_new(specials, json_integer(id));
    }
    return json_pack("{soso}", "tokens", tokens, "specials", specials);
}

static json_t *compile(struct driver *driver, const json_t *request) {
    drop_grammar(driver);
    const json_t *source = json_object_get(request, "source");
    double start = clock_seconds();
    for (size_t i = 0; i < COUNT_OF(languages); i++)
        if (strcmp(languages[i].name, string_of(request, "language")) == 0)
            driver->grammar =
                grammar_compile(driver->vocabulary, languages[i].front_end,
                                (ud_text){json_string_value(source), json_string_length(source)},
                                languages[i].context, &driver->error);
    if (!driver->grammar) return NULL;
    return json_pack("{sIsf}", "bytes", (json_int_t)grammar_bytes(driver->grammar), "seconds",
                     clock_seconds() - start);
}

static json_t *start_matcher(struct driver *driver, const json_t *request) {
    struct token_list ends = ids_of(request, "end_tokens");
    struct grammar_matcher_options options = {ends.ids, ends.count,
                                              json_is_true(json_object_get(request, "starts_text"))};
    grammar_matcher_free(driver->matcher);
    driver->matcher = grammar_matcher_new(driver->grammar, options, &driver->state, &driver->error);
    free(ends.ids);
    return driver->matcher ? json_object() : NULL;
}

/* Takes tokens until one is rejected, and answers how many it took. */
static json_t *advance(struct driver *driver, const json_t *request) {
    const json_t *ids = json_object_get(request, "ids");
    size_t taken = 0;
    for (grammar_state next; taken < json_array_size(ids); taken++) {
        int32_t token = (int32_t)json_integer_value(json_array_get(ids, taken));
        if (!grammar_advance(driver->matcher, driver->state, token, &next, &driver->error)) return NULL;
        if (next == GRAMMAR_REJECTED) break;
        driver->state = next;
        if (!grammar_keep_only(driver->matcher, &driver->state, &driver->error)) return NULL;
    }
    return json_pack("{sIsbsb}", "taken", (json_int_t)taken, "may_end",
                     grammar_may_end(driver->matcher, driver->state), "must_end",
                     grammar_must_end(driver->matcher, driver->state));
}

/* With "check", it fails unless each token, tried alone, agrees with the mask. */
static json_t *fill_mask(struct driver *driver, const json_t *request) {
    double start = clock_seconds();
    if (!grammar_mask(driver->matcher, driver->state, driver->mask, &driver->error)) return NULL;
    double seconds = clock_seconds() - start;
    int32_t checked = json_is_true(json_object_get(request, "check")) ? driver->vocab_size : 0;
    for (int32_t token = 0; token < checked; token++) {
        grammar_state next;
        if (!grammar_advance(driver->matcher, driver->state, token, &next, &driver->error)) return NULL;
        if ((next != GRAMMAR_REJECTED) == (driver->mask[token / 32] >> token % 32 & 1)) continue;
        error_set(&driver->error, UD_ERR_INTERNAL, "the mask and a step disagree on token %d", token);
        return NULL;
    }
    size_t size = grammar_mask_words(driver->vocab_size) * sizeof(uint32_t);
    return json_pack("{sosf}", "mask", hex_of(driver->mask, size), "seconds", seconds);
}

static json_t *forced(struct driver *driver, const json_t *request) {
    size_t most = (size_t)number_of(request, "most");
    struct buffer text = {0};
    struct token_list tokens = {0};
    json_t *reply = NULL;
    if (grammar_forced_text(driver->matcher, driver->state, most, &text, &driver->error) &&
        grammar_forced_tokens(driver->matcher, driver->state, most, &tokens, &driver->error)) {
        json_t *ids = json_array();
        for (size_t i = 0; i < tokens.count; i++) json_array_append_new(ids, json_integer(tokens.ids[i]));
        reply = json_pack("{soso}", "text", hex_of(text.data, text.length), "ids", ids);
    }
    buffer_free(&text);
    free(tokens.ids);
    return reply;
}

static bool visit(struct driver *driver, grammar_state state, struct token_list tokens, int depth,
                  struct buffer *text, json_t *texts) {
    json_object_set_new(texts, buffer_string(text), json_boolean(grammar_may_end(driver->matcher, state)));
    for (size_t i = 0, length = text->length; i < tokens.count && depth > 0; i++) {
        grammar_state next;
        if (!grammar_advance(driver->matcher, state, tokens.ids[i], &next, &driver->error)) return false;
        if (next == GRAMMAR_REJECTED) continue;
        ud_text bytes = tokenizer_token_bytes(driver->tokenizer, tokens.ids[i]);
        buffer_append(text, bytes.data, bytes.length);
        if (!visit(driver, next, tokens, depth - 1, text, texts)) return false;
        buffer_truncate(text, length);
    }
    return true;
}

/* Walks the tree of all that some tokens can spell. */
static json_t *explore(struct driver *driver, const json_t *request) {
    struct token_list tokens = ids_of(request, "ids");
    struct buffer text = {0};
    json_t *texts = json_object();
    bool ok = visit(driver, driver->state, tokens, number_of(request, "length"), &text, texts);
    json_t *reply = ok ? json_pack("{sO}", "texts", texts) : NULL;
    json_decref(texts);
    buffer_free(&text);
    free(tokens.ids);
    return reply;
}

static json_t *answer(struct driver *driver, const json_t *request) {
    const struct {
        const char *name;
        json_t *(*run)(struct driver *driver, const json_t *request);
        const void *needs;
    } commands[] = {
        {"load", load, driver},
        {"explore", explore, driver->matcher},
        {"compile", compile, driver->vocabulary},
        {"start", start_matcher, driver->grammar},
        {"advance", advance, driver->matcher},
        {"mask", fill_mask, driver->matcher},
        {"forced", forced, driver->matcher},
    };
    json_t *reply = NULL;
    error_set(&driver->error, UD_ERR_INTERNAL, "no such command or language, or it comes too early");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(string_of(request, "do"), commands[i].name) == 0 && commands[i].needs)
            reply = commands[i].run(driver, request);
    return reply ? reply
                 : json_pack("{sssi}", "error", driver->error.message, "status", driver->error.status);
}

int main(void) {
    struct driver driver = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL), *reply = answer(&driver, request);
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(request);
        json_decref(reply);
    }
    free(line);
    drop_all(&driver);
    return 0;
}
