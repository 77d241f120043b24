#pragma once

#include "text/tokenizer/pipeline.h"

/* Appends the steps of the description's "pre_tokenizer", which cut a text into words. */
bool pre_tokenizer_read(struct pipeline *pipeline, const json_t *description, ud_error *error);

enum prepend_scheme { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER };

/* The settings that the Metaspace pre-tokenizer and decoder share. */
struct metaspace {
    ud_text replacement;
    enum prepend_scheme scheme;
    bool split;
};

bool metaspace_read(struct metaspace *metaspace, const json_t *json, ud_error *error);
