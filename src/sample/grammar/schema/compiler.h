/* From nodes to a grammar. The unit of work is a conjunction: all the nodes that one value must meet.
 *
 * A choice among them is multiplied out, one option at a time. What is left is merged type by type, and the
 * value of each property or item is a conjunction again. There are only so many, so recursion ends when one
 * comes round a second time, and that is where a rule is made.
 *
 * The grammar may leave out valid texts, such as those with keys in another order, but admits no others. */
#pragma once

#include "base/buffer.h"
#include "sample/grammar/schema/document.h"

/* Its nodes all assert something, and have had their `all` added. {0} admits any value. */
struct conjunction {
    struct schema_node **nodes;
    size_t count, capacity;
};

/* Where a value stands, which decides how it is written. */
enum position {
    AS_JSON,
    AS_KEY,
    AS_ARGUMENTS, /* the object that a parameter style writes as tags */
    AS_PARAMETER_KEY,
    AS_PARAMETER,
};

struct schema_compiler {
    struct grammar_builder *builder;
    struct schema_document document;
    grammar_expr whitespace, comma, colon; /* the last two with the whitespace after them */
    const struct parameter_style *style;

    struct known_value {
        struct conjunction conjunction; /* kept only while it is deferred */
        enum position position;
        grammar_expr expr; /* while it is unfinished, GRAMMAR_NOTHING or the rule that stands for it */
        bool finished, deferred;
    } * values;
    size_t value_count, value_capacity;
    json_t *value_indexes; /* by position and nodes */
    json_t *regexes;       /* expressions, by options and text */
    grammar_expr escaped_character;
    int depth; /* of the recursion that compiles values and choices */
    uint64_t stamp;
};

struct expr_list {
    grammar_expr *exprs;
    size_t count, capacity;
};

/* Failures stick in the builder, so the functions that return nothing need no check. */
void schema_out_of_memory(struct schema_compiler *compiler);
void expr_list_push(struct schema_compiler *compiler, struct expr_list *list, grammar_expr expr);

/* Frees the list. */
grammar_expr expr_list_choice(struct schema_compiler *compiler, struct expr_list *list);

/* ---- conjunction.c ---- */

/* Adds the node, which may be NULL, and all that it implies. */
void conjunction_add(struct schema_compiler *compiler, struct conjunction *all, struct schema_node *node);
struct conjunction conjunction_copy(struct schema_compiler *compiler, const struct conjunction *all,
                                    const struct schema_node *left_out);
void conjunction_free(struct conjunction *all);

/* The first node that is a choice, or NULL. The functions below pass over choices. */
struct schema_node *conjunction_choice(const struct conjunction *all);

struct schema_limits conjunction_limits(const struct conjunction *all);

/* The shortest list of values that a node gives, or NULL. */
json_t *conjunction_values(const struct conjunction *all);

/* Whether a scalar, which has this text, meets all but multipleOf and what strings are asked. */
bool conjunction_lists(const struct conjunction *all, const struct schema_limits *limits, ud_text text,
                       const json_t *scalar);

/* What a property's value or an item must meet. */
struct conjunction conjunction_property(struct schema_compiler *compiler, const struct conjunction *all,
                                        ud_text name);
struct conjunction conjunction_item(struct schema_compiler *compiler, const struct conjunction *all,
                                    size_t index);

/* ---- value.c ---- */

/* Frees the conjunction. */
grammar_expr schema_value(struct schema_compiler *compiler, struct conjunction all, enum position position);

/* Brackets around `members`, or around nothing if that may be. */
grammar_expr schema_enclose(struct schema_compiler *compiler, const char brackets[2], grammar_expr members,
                            bool may_be_empty);

/* ---- one_of.c ---- */

/* For each option of a oneOf, what a value must meet so that it meets that option and no other, given `rest`.
 * The caller frees the array. NULL on failure. */
struct schema_node **schema_separate_options(struct schema_compiler *compiler, const struct conjunction *rest,
                                             const struct schema_node *choice);

/* ---- The types. Each takes a conjunction with no choice, and the limits merged from it. ---- */

grammar_expr schema_object(struct schema_compiler *compiler, const struct conjunction *all,
                           const struct schema_limits *limits, enum position position);
grammar_expr schema_array(struct schema_compiler *compiler, const struct conjunction *all,
                          const struct schema_limits *limits);
grammar_expr schema_numbers(struct schema_compiler *compiler, const struct conjunction *all,
                            const struct schema_limits *limits);

/* Whether a number's text meets every multipleOf. */
bool schema_is_multiple(struct schema_compiler *compiler, const struct conjunction *all, ud_text text);

/* Strings come with their quotes and escapes, unless they are `bare`. */
grammar_expr schema_strings(struct schema_compiler *compiler, const struct conjunction *all,
                            const struct schema_limits *limits, bool bare);

/* The strings in which a pattern of `node` is found. */
grammar_expr schema_pattern(struct schema_compiler *compiler, const struct schema_node *node,
                            const char *keyword, ud_text pattern, bool bare);

/* A string in its usual spelling, and in every spelling that the functions above admit. */
grammar_expr schema_string_literal(struct schema_compiler *compiler, ud_text string, bool bare);
grammar_expr schema_string_spellings(struct schema_compiler *compiler, ud_text string, bool bare);

static inline bool position_is_bare(enum position position) {
    return position == AS_PARAMETER_KEY || position == AS_PARAMETER;
}
