/* What front ends write a grammar with: regular expressions that may refer to rules.
 *
 * There is no lexer to think about. An expression means exactly the set of texts that it denotes, however
 * ambiguous it is, and nothing is greedy. Expressions are numbers, and equal ones are stored once, so use one
 * in as many places as you like. Rules are needed only for recursion, which may be on the left.
 *
 * The first failure sticks, and from then on every call returns GRAMMAR_NOTHING at once. So a front end need
 * not check each call, but its loops and its recursion should stop on grammar_failed. */
#pragma once

#include "base/error.h"

struct grammar_builder;
typedef uint32_t grammar_expr;

/* An expression without rules that matches nothing always equals GRAMMAR_NOTHING. */
enum { GRAMMAR_NOTHING, GRAMMAR_EMPTY /* matches "" */ };

#define GRAMMAR_UNBOUNDED UINT32_MAX

/* Returns the expression that the whole output must match. See grammar_compile. */
typedef grammar_expr grammar_front_end(struct grammar_builder *builder, ud_text source);

/* What grammar_compile was given. */
const void *grammar_context(const struct grammar_builder *builder);

/* ---- Failure ---- */

/* Returns GRAMMAR_NOTHING. */
grammar_expr grammar_fail(struct grammar_builder *builder, ud_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);
bool grammar_failed(const struct grammar_builder *builder);

/* Its status is UD_OK until something fails. Setting it is a failure, so it can be handed to any function
 * that takes an error, or to error_prefix. */
ud_error *grammar_error(struct grammar_builder *builder);

/* Counts a front end's own work, in units of some 50 ns, against the limit. False after any failure. */
bool grammar_spend(struct grammar_builder *builder, size_t work);

/* ---- Text ---- */

struct code_range {
    int32_t first, last;
};

/* These bytes, which no special token can stand for. */
grammar_expr grammar_text(struct grammar_builder *builder, ud_text text);
grammar_expr grammar_string(struct grammar_builder *builder, const char *string);

/* One character, in UTF-8. The ranges may overlap and come in any order. Surrogates are left out. */
grammar_expr grammar_class(struct grammar_builder *builder, const struct code_range *ranges, size_t count,
                           bool negated);
grammar_expr grammar_range(struct grammar_builder *builder, int32_t first, int32_t last);

/* Like grammar_text, but where the text spells a special token, that token must come. Added tokens that are
 * not special are text like any other. */
grammar_expr grammar_marker(struct grammar_builder *builder, ud_text text);

/* Any characters and special tokens, so long as none of `stops` occurs among them, as a marker or as text.
 * This and grammar_marker are the only expressions that admit special tokens. */
grammar_expr grammar_free_text(struct grammar_builder *builder, const ud_text *stops, size_t count);

/* Digits, then perhaps a point and more digits, whose value is a multiple of modulus / 10^places. Either run
 * may be empty, so take it together with a number's syntax. There can be up to 18 places. */
grammar_expr grammar_multiple(struct grammar_builder *builder, uint32_t modulus, uint32_t places);

/* ---- Operators ---- */

grammar_expr grammar_sequence(struct grammar_builder *builder, const grammar_expr *parts, size_t count);
grammar_expr grammar_choice(struct grammar_builder *builder, const grammar_expr *options, size_t count);

/* The order in which C evaluates these arguments does not change what the result matches. Join a long list
 * in one call, or from its end: GRAMMAR_SEQUENCE(b, so_far, next) in a loop nests deeper each time. */
#define GRAMMAR_SEQUENCE(builder, ...) grammar_sequence(builder, GRAMMAR_LIST(__VA_ARGS__))
#define GRAMMAR_CHOICE(builder, ...) grammar_choice(builder, GRAMMAR_LIST(__VA_ARGS__))
#define GRAMMAR_LIST(...)                                                                                    \
    (const grammar_expr[]){__VA_ARGS__}, sizeof((const grammar_expr[]){__VA_ARGS__}) / sizeof(grammar_expr)

/* Costs the same whatever the counts, for rules too. Matches nothing if min > max. */
grammar_expr grammar_repeat(struct grammar_builder *builder, grammar_expr body, uint32_t min, uint32_t max);
grammar_expr grammar_optional(struct grammar_builder *builder, grammar_expr body);

/* What both match, and what `kept` matches but `removed` does not. The operands must be regular. */
grammar_expr grammar_both(struct grammar_builder *builder, grammar_expr a, grammar_expr b);
grammar_expr grammar_except(struct grammar_builder *builder, grammar_expr kept, grammar_expr removed);

/* From `min` to `max` texts of `item`, and at least one, of which no two are the same. Both expressions must
 * be regular. Masks rely on this being JSON: an item ends with a quote, a letter or a digit, and a separator
 * starts with a comma. */
grammar_expr grammar_distinct_scalars(struct grammar_builder *builder, grammar_expr item,
                                      grammar_expr separator, uint32_t min, uint32_t max);

/* Whether it refers to no rule. */
bool grammar_is_regular(const struct grammar_builder *builder, grammar_expr expr);

/* Whether a regular expression matches the whole of `text`. */
bool grammar_matches(struct grammar_builder *builder, grammar_expr expr, ud_text text);

/* ---- Rules ---- */

/* A reference to a new rule, which matches nothing until it is defined. */
grammar_expr grammar_rule(struct grammar_builder *builder);
void grammar_define(struct grammar_builder *builder, grammar_expr rule, grammar_expr body);

/* ---- Grammars as text ---- */

/* These also serve for a part of another front end's grammar. */
grammar_front_end grammar_from_regex, grammar_from_ebnf;

struct regex_options {
    /* As JSON Schema's `pattern`: it may match anywhere in the text, unless it is anchored. */
    bool search;

    /* How one character of a set is written, such as with JSON's escapes; NULL for plain UTF-8. The ranges
     * are sorted, apart and free of surrogates. No spelling may be the start of another. */
    grammar_expr (*spell)(struct grammar_builder *builder, const struct code_range *ranges, size_t count);
};

/* The result is regular. docs/grammars.md has the syntax. */
grammar_expr grammar_regex(struct grammar_builder *builder, ud_text pattern, struct regex_options options);
