/* Builds a tokenizer from its description, wherever that was stored. */
#pragma once

#include <jansson.h>

#include "text/tokenizer.h"

enum { MAX_TOKEN_IDS = 1 << 22 };

struct source_token {
    ud_text text;
    int32_t id; /* below MAX_TOKEN_IDS */
};

struct source_merge {
    ud_text left, right;
};

/* All text is UTF-8. The two long lists stand outside the JSON, where they would take ten times the memory
 * and the time. */
struct tokenizer_source {
    json_t *description; /* as tokenizer.json; model.vocab and model.merges are not read */
    struct source_token *tokens;
    size_t token_count;
    struct source_merge *merges; /* the first applies first */
    size_t merge_count;
    ud_text eos_token; /* may be empty */
};

/* The tokenizer keeps no pointer into the source. */
struct tokenizer *tokenizer_build(const struct tokenizer_source *source, ud_error *error);

/* Fills an empty source from the text of a tokenizer.json, which it overwrites and then points into. Free the
 * source whether or not this succeeds. */
bool tokenizer_source_parse(struct tokenizer_source *source, struct buffer *json, ud_error *error);
void tokenizer_source_free(struct tokenizer_source *source);
