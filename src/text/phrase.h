/* Finds the first place where a run of tokens spells some text, however they divide it. */
#pragma once

#include "text/tokenizer.h"

enum { MAX_PHRASE_BYTES = 256 };

/* An empty phrase counts as found. A copy goes on by itself. */
struct phrase {
    const struct tokenizer *tokenizer;
    ud_text text;
    size_t matched; /* the bytes so far end in this many of it */
};

static inline bool phrase_is_found(const struct phrase *phrase) {
    return phrase->matched == phrase->text.length;
}

/* Takes the next token, and returns how many of its bytes lie beyond the phrase's end. */
size_t phrase_read(struct phrase *phrase, int32_t token);
