#include "sample/grammar/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"
#include "sample/grammar/compile.h"

_Static_assert((int)GRAMMAR_NOTHING == (int)TERM_NOTHING && (int)GRAMMAR_EMPTY == (int)TERM_EMPTY,
               "an expression is a term");

enum { MAX_PLACES = 18 };

const void *grammar_context(const struct grammar_builder *builder) {
    return builder->context;
}

grammar_expr grammar_fail(struct grammar_builder *builder, ud_status status, const char *format, ...) {
    if (grammar_failed(builder)) return GRAMMAR_NOTHING;
    char message[sizeof builder->terms.error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(&builder->terms.error, status, "%s", message);
    return GRAMMAR_NOTHING;
}

bool grammar_failed(const struct grammar_builder *builder) {
    return terms_failed(&builder->terms);
}

ud_error *grammar_error(struct grammar_builder *builder) {
    return &builder->terms.error;
}

bool grammar_spend(struct grammar_builder *builder, size_t work) {
    return terms_spend(&builder->terms, MIN(work, (size_t)UINT32_MAX));
}

uint32_t builder_intern_name(struct grammar_builder *builder, struct pool *pool, ud_text name, bool *is_new) {
    struct terms *terms = &builder->terms;
    size_t height = terms->height;
    for (size_t i = 0; i < name.length; i++) terms_push(terms, (uint32_t[]){(uint8_t)name.data[i]}, 1);
    terms_push(terms, (uint32_t[]){0}, 1);
    uint32_t id = terms_intern(terms, pool, terms->stack + height, terms->height - height, is_new);
    terms->height = height;
    return id;
}

/* ---- Text ---- */

grammar_expr builder_bytes(struct grammar_builder *builder, struct byte_set set) {
    byte_set_keep(&set, &builder->vocabulary->in_use);
    return term_bytes(&builder->terms, &set);
}

static grammar_expr byte_range(struct grammar_builder *builder, uint8_t first, uint8_t last) {
    struct byte_set set = {0};
    byte_set_add(&set, first, last);
    return builder_bytes(builder, set);
}

static grammar_expr spell_bytes(struct grammar_builder *builder, ud_text bytes) {
    grammar_expr rest = GRAMMAR_EMPTY;
    for (size_t i = bytes.length; i-- > 0 && rest != GRAMMAR_NOTHING;)
        rest = term_sequence(&builder->terms, byte_range(builder, bytes.data[i], bytes.data[i]), rest);
    return grammar_failed(builder) ? GRAMMAR_NOTHING : rest;
}

static bool check_text(struct grammar_builder *builder, ud_text text) {
    if (!utf8_is_valid(text.data, text.length))
        grammar_fail(builder, UD_ERR_INVALID, "a text in the grammar is not valid UTF-8");
    return !grammar_failed(builder);
}

grammar_expr grammar_text(struct grammar_builder *builder, ud_text text) {
    return check_text(builder, text) ? spell_bytes(builder, text) : GRAMMAR_NOTHING;
}

grammar_expr grammar_string(struct grammar_builder *builder, const char *string) {
    return grammar_text(builder, (ud_text){string, strlen(string)});
}

/* The longest special token whose text starts here, as grammars see it; empty if there is none. */
static ud_text find_special(const struct grammar_vocabulary *vocabulary, const char *text, size_t length) {
    ud_text longest = {0};
    for (size_t i = 0; i < vocabulary->specials.count; i++) {
        ud_text special = vocabulary_bytes(vocabulary, vocabulary->specials.ids[i]);
        if (special.data[1] == text[0] && special.length > longest.length && special.length - 2 <= length &&
            memcmp(special.data + 1, text, special.length - 2) == 0)
            longest = special;
    }
    return longest;
}

/* With `or_text`, a special token may also be spelt by other tokens. */
static grammar_expr spell_marker(struct grammar_builder *builder, ud_text text, bool or_text) {
    const struct grammar_vocabulary *vocabulary = builder->vocabulary;
    if (!check_text(builder, text)) return GRAMMAR_NOTHING;
    struct terms *terms = &builder->terms;
    size_t height = terms->height;
    for (size_t at = 0; at < text.length && !grammar_failed(builder);) {
        ud_text special = {0};
        if (byte_set_has(&vocabulary->special_starts, (uint8_t)text.data[at]) &&
            grammar_spend(builder, vocabulary->specials.count / 8))
            special = find_special(vocabulary, text.data + at, text.length - at);
        ud_text plain = {text.data + at, special.length ? special.length - 2 : 1};
        grammar_expr part = spell_bytes(builder, special.length ? special : plain);
        if (or_text) part = term_either(terms, part, spell_bytes(builder, plain));
        terms_push(terms, &part, 1);
        at += plain.length;
    }
    return term_join(terms, height);
}

grammar_expr grammar_marker(struct grammar_builder *builder, ud_text text) {
    return spell_marker(builder, text, false);
}

grammar_expr grammar_free_text(struct grammar_builder *builder, const ud_text *stops, size_t count) {
    struct terms *terms = &builder->terms;
    size_t height = terms->height;
    for (size_t i = 0; i < count; i++)
        terms_push(terms, (uint32_t[]){spell_marker(builder, stops[i], true)}, 1);
    grammar_expr stop = term_choice(terms, height);
    grammar_expr name =
        grammar_repeat(builder, byte_range(builder, 0, SPECIAL_CLOSE - 1), 1, GRAMMAR_UNBOUNDED);
    grammar_expr special = GRAMMAR_SEQUENCE(builder, byte_range(builder, SPECIAL_OPEN, SPECIAL_OPEN), name,
                                            byte_range(builder, SPECIAL_CLOSE, SPECIAL_CLOSE));
    grammar_expr any = term_either(terms, grammar_class(builder, NULL, 0, true), special);
    return grammar_except(builder, grammar_repeat(builder, any, 0, GRAMMAR_UNBOUNDED),
                          GRAMMAR_SEQUENCE(builder, TERM_EVERYTHING, stop, TERM_EVERYTHING));
}

grammar_expr grammar_multiple(struct grammar_builder *builder, uint32_t modulus, uint32_t places) {
    if (modulus == 0 || places > MAX_PLACES)
        return grammar_fail(
            builder, UD_ERR_UNSUPPORTED,
            "a multiple of %u / 10^%u cannot be enforced: it must be positive, with at most %d places",
            modulus, places, MAX_PLACES);
    return term_multiple(&builder->terms, KIND_WHOLE, modulus, 0, places);
}

/* ---- Operators ---- */

grammar_expr grammar_sequence(struct grammar_builder *builder, const grammar_expr *parts, size_t count) {
    if (!grammar_spend(builder, 1 + count / 8)) return GRAMMAR_NOTHING;
    grammar_expr rest = GRAMMAR_EMPTY;
    while (count-- > 0) rest = term_sequence(&builder->terms, parts[count], rest);
    return rest;
}

grammar_expr grammar_choice(struct grammar_builder *builder, const grammar_expr *options, size_t count) {
    if (!grammar_spend(builder, 1)) return GRAMMAR_NOTHING;
    size_t height = builder->terms.height;
    terms_push(&builder->terms, options, count);
    return term_factored_choice(&builder->terms, height);
}

grammar_expr grammar_repeat(struct grammar_builder *builder, grammar_expr body, uint32_t min, uint32_t max) {
    return term_repeat(&builder->terms, body, min, max);
}

grammar_expr grammar_optional(struct grammar_builder *builder, grammar_expr body) {
    return grammar_repeat(builder, body, 0, 1);
}

bool grammar_is_regular(const struct grammar_builder *builder, grammar_expr expr) {
    return !(term_at(&builder->terms, expr)->flags & TERM_HAS_CALL);
}

static bool check_regular(struct grammar_builder *builder, grammar_expr expr) {
    if (!grammar_is_regular(builder, expr))
        grammar_fail(builder, UD_ERR_UNSUPPORTED,
                     "a condition on a recursive part of a grammar cannot be enforced");
    return grammar_spend(builder, 1);
}

static grammar_expr combine(struct grammar_builder *builder, enum term_kind kind, grammar_expr a,
                            grammar_expr b) {
    if (!check_regular(builder, a) || !check_regular(builder, b)) return GRAMMAR_NOTHING;
    return term_combine(&builder->terms, kind, a, b);
}

grammar_expr grammar_both(struct grammar_builder *builder, grammar_expr a, grammar_expr b) {
    return combine(builder, KIND_BOTH, a, b);
}

grammar_expr grammar_except(struct grammar_builder *builder, grammar_expr kept, grammar_expr removed) {
    return combine(builder, KIND_EXCEPT, kept, removed);
}

grammar_expr grammar_distinct_scalars(struct grammar_builder *builder, grammar_expr item,
                                      grammar_expr separator, uint32_t min, uint32_t max) {
    if (!check_regular(builder, item) || !check_regular(builder, separator)) return GRAMMAR_NOTHING;
    return term_distinct(&builder->terms, item, separator, min, max);
}

bool grammar_matches(struct grammar_builder *builder, grammar_expr expr, ud_text text) {
    if (!check_regular(builder, expr)) return false;
    for (size_t i = 0; i < text.length && expr != GRAMMAR_NOTHING; i++)
        expr = term_derive(&builder->terms, expr, (uint8_t)text.data[i]);
    return term_is_nullable(&builder->terms, expr);
}

/* ---- Rules ---- */

grammar_expr grammar_rule(struct grammar_builder *builder) {
    if (grammar_failed(builder)) return GRAMMAR_NOTHING;
    if (!ARRAY_RESERVE(builder->bodies, builder->body_capacity, builder->rule_count + 1))
        return terms_fail_memory(&builder->terms);
    builder->bodies[builder->rule_count] = GRAMMAR_NOTHING;
    return term_call(&builder->terms, (uint32_t)builder->rule_count++);
}

void grammar_define(struct grammar_builder *builder, grammar_expr rule, grammar_expr body) {
    const struct term *call = term_at(&builder->terms, rule);
    if (call->kind == KIND_CALL)
        builder->bodies[call->arguments[0]] = body;
    else
        grammar_fail(builder, UD_ERR_INTERNAL, "what is being defined is not a rule");
}
