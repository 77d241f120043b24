/* What a tokenizer's Split and Replace look for: a fixed string, or a regular expression. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <jansson.h>
#include <pcre2.h>

#include "base/buffer.h"
#include "base/error.h"

/* {0} is an unset one. */
struct pattern {
    struct buffer literal;
    pcre2_code *code;
    pcre2_code *recent_code; /* if set, for text with characters of unicode_recent */
};

bool pattern_set_literal(struct pattern *pattern, ud_text literal, ud_error *error);

/* In Oniguruma's dialect, with a NUL after it. */
bool pattern_set_regex(struct pattern *pattern, ud_text regex, ud_error *error);

/* From a component's "pattern" field. */
bool pattern_read(struct pattern *pattern, const json_t *component, ud_error *error);
void pattern_free(struct pattern *pattern);

/* One thread's working memory, for any number of searches at a time. {0} is a new one. */
struct matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    size_t stack_bytes;
};

void matcher_free(struct matcher *matcher);

/* Walks over the matches in a text. */
struct search {
    const struct pattern *pattern;
    const pcre2_code *code;
    ud_text text;
    size_t start, end; /* of the last match */
    bool has_matched;
};

enum search_result { SEARCH_FOUND, SEARCH_DONE, SEARCH_FAILED };

struct search search_begin(const struct pattern *pattern, ud_text text);
enum search_result search_next(struct search *search, struct matcher *matcher, ud_error *error);
