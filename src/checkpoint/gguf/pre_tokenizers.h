/* A GGUF file holds a byte-level tokenizer's vocabulary and merges, but only a name for the rest. */
#pragma once

#include <jansson.h>

#include "base/error.h"

enum { MAX_SPLITS = 5 };

enum pre_tokenizer_traits {
    PRE_COMPOSES = 1,     /* text is normalized to NFC first */
    PRE_DIGITS = 2,       /* after the splits, each digit stands alone */
    PRE_GPT2_WORDS = 4,   /* and then GPT-2's pattern cuts the pieces */
    PRE_WHOLE_WORDS = 8,  /* a word that is a token is not merged up to it */
    PRE_STARTS_TEXT = 16, /* with the start token, unless the file says otherwise */
};

struct named_pre_tokenizer {
    const char *names; /* each between spaces */
    unsigned traits;
    const char *splits[MAX_SPLITS];
};

/* The one that a file's tokenizer.ggml.pre names, or NULL if it is not known. */
const struct named_pre_tokenizer *pre_tokenizer_named(const json_t *metadata);
