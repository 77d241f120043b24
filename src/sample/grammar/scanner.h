/* What regular expressions and EBNF write alike: escapes, classes and counts. */
#pragma once

#include "sample/grammar/code_set.h"

enum { MAX_GROUP_NESTING = 200, SCANNER_END = -1 };

enum scanner_dialect { DIALECT_PYTHON, DIALECT_JAVASCRIPT, DIALECT_EBNF };

struct scanner {
    struct grammar_builder *builder;
    ud_text text; /* valid UTF-8 */
    size_t at;
    enum scanner_dialect dialect;
    int nesting;
};

/* Checks the text. */
bool scanner_start(struct scanner *scanner);

/* Puts the place of byte `at` before the message. Returns GRAMMAR_NOTHING. */
grammar_expr scanner_fail(struct scanner *scanner, size_t at, ud_status status, const char *format, ...)
    PRINTF_LIKE(4, 5);

/* The next byte. After a failure the text has ended. */
static inline int scanner_peek(const struct scanner *scanner) {
    bool has_more = scanner->at < scanner->text.length && !grammar_failed(scanner->builder);
    return has_more ? (uint8_t)scanner->text.data[scanner->at] : SCANNER_END;
}

/* Each moves past what it reads. */
bool scanner_take(struct scanner *scanner, const char *word);
int32_t scanner_character(struct scanner *scanner);
void scanner_skip_space(struct scanner *scanner); /* and comments, from # to the end of the line */

/* After a backslash. The character, or -1 on failure or if it is a class such as \d, which is added to `set`.
 * Without a set, such a class is an error. */
int32_t scanner_escape(struct scanner *scanner, struct code_set *set);

/* After a [. Adds the members as they are written, and returns whether the class is negated. */
bool scanner_class(struct scanner *scanner, struct code_set *set);

/* *, +, ?, {n}, {m,n}, {m,} or {,n}. If none of them comes, it reads nothing. */
bool scanner_quantifier(struct scanner *scanner, uint32_t *min, uint32_t *max);

/* Around a group's contents. `open` is where its parenthesis stands. */
bool scanner_enter_group(struct scanner *scanner, size_t open);
void scanner_leave_group(struct scanner *scanner, size_t open);
