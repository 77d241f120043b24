/* What a schema and a structural tag share: a source to parse, and places in it for messages to name. */
#pragma once

#include <jansson.h>
#include <string.h>

#include "sample/grammar/builder.h"

/* What the options in the builder's context allow between JSON's tokens, which includes "". */
grammar_expr schema_whitespace(struct grammar_builder *builder);

/* The caller releases the result. NULL on failure. */
json_t *schema_parse(struct grammar_builder *builder, ud_text text);

/* A run of JSON's whitespace. */
grammar_expr schema_blanks(struct grammar_builder *builder, uint32_t max);

/* The last step of a JSON pointer. The root is NULL. */
struct json_place {
    const struct json_place *parent;
    const char *key; /* NULL in an array */
    size_t index;
};

/* Puts `KIND "NAME" at #/POINTER` before the message of the builder's error. */
void schema_blame(struct grammar_builder *builder, const struct json_place *place, const char *kind,
                  const char *name);

/* Fails with such a message, unless the builder has failed already. Returns false. */
bool schema_reject(struct grammar_builder *builder, ud_status status, const struct json_place *place,
                   const char *kind, const char *name, const char *reason);

static inline ud_text schema_text(const json_t *string) {
    return (ud_text){json_string_value(string), json_string_length(string)};
}

static inline ud_text schema_c_text(const char *string) {
    return (ud_text){string, strlen(string)};
}

/* Reads a whole number that is not negative. One too large for a repeat becomes the largest that fits. */
bool schema_count(const json_t *value, uint32_t *count);

/* A way of writing a tool's arguments: each is a tag, whose strings are bare and other values JSON. */
struct parameter_style {
    const char *name;
    const char *before_key, *after_key;
    const char *before_value, *after_value; /* whitespace may come before `before_value`, if there is one */
    const char *terminator;                 /* what a parser takes for the end, so no string may hold it */
};

/* The language of one schema, which is its own root for `$ref`. `style` is NULL for JSON. */
grammar_expr schema_compile(struct grammar_builder *builder, json_t *schema, const struct json_place *place,
                            grammar_expr whitespace, const struct parameter_style *style);
