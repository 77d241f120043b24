/* JSON Schema and structural tags, as front ends of the grammar engine. See docs/json-schemas.md. */
#pragma once

#include "base/buffer.h"
#include "sample/grammar/builder.h"

/* What may stand between JSON's tokens; {0} is the default. */
struct schema_options {
    const char *whitespace_pattern; /* a regular expression; NULL or "" for the default */
    bool disable_any_whitespace;
    int max_whitespace_count; /* the longest run; 0 for the default */
};

/* Appends the source that the front ends below take: `json`, with the options in front of it, so that they
 * are part of the cache's key. */
void schema_source_append(struct buffer *source, const struct schema_options *options, ud_text json);

/* A source that is plain JSON has the default options. */
grammar_front_end grammar_from_json_schema, grammar_from_structural_tag;
