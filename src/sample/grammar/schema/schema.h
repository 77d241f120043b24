/* JSON Schema and structural tags, as front ends of the grammar engine. See docs/json-schemas.md. */
#pragma once

#include "sample/grammar/builder.h"

/* What may stand between JSON's tokens; {0} is the default. */
struct schema_options {
    const char *whitespace_pattern; /* a regular expression; NULL or "" for the default */
    bool disable_any_whitespace;
    int max_whitespace_count; /* the longest run; 0 for the default */
};

/* Their context is a `struct schema_options`, or NULL for the default. */
grammar_front_end grammar_from_json_schema, grammar_from_structural_tag;
