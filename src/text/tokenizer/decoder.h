/* Token ids to text, a token at a time. A decoder's components must come in this order:
 *
 *     Replace, Metaspace, Strip     change each token alone, and are applied to the whole vocabulary at load
 *     ByteLevel or ByteFallback     turn tokens into bytes, and those into characters
 *     Fuse                          (ByteLevel implies it)
 *     Strip                         trims the start of the whole text
 */
#pragma once

#include <jansson.h>

#include "text/tokenizer.h"
#include "text/tokenizer/text_list.h"

enum token_kind {
    TOKEN_PRESENT = 1,
    TOKEN_SPECIAL = 2,
    TOKEN_FALLBACK = 4, /* one byte, spelt <0xNN> */
};

struct decoder {
    size_t count;
    uint8_t *kinds;               /* by id: bits of token_kind */
    struct text_list bytes;       /* by id */
    struct text_list first_bytes; /* as the first token of a text; empty if that makes no difference */
    struct buffer strip;          /* a character, dropped from the start of a text */
    size_t strip_count;           /* up to this many times */
};

/* Starts from {0} with `count` and `kinds` set; `tokens` is by id. Free it whether or not this succeeds. */
bool decoder_build(struct decoder *decoder, const json_t *description, const ud_text *tokens,
                   ud_error *error);
void decoder_free(struct decoder *decoder);

const struct decoder *tokenizer_decoder(const struct tokenizer *tokenizer);

/* The state of one text. It needs no freeing. */
struct decoding {
    const struct decoder *decoder;
    bool skip_special_tokens, has_started;
    size_t strip_count;
    char partial[4]; /* the start of a character */
    size_t partial_length;

    /* One bad byte makes a whole run of fallback tokens U+FFFD, one for each. Until the run ends, its
     * characters are written but unsure. */
    size_t run_tokens, unsure_length;
    bool run_is_broken;
};

/* The text continues these tokens, if there are any, and so loses no leading space. */
struct decoding decoding_begin(const struct decoder *decoder, bool skip_special_tokens, const int32_t *before,
                               size_t before_count);

/* Each appends whole characters to the same buffer, and returns true if it first took back the unsure ones.
 */
bool decoding_push(struct decoding *decoding, int32_t id, struct buffer *text);
bool decoding_finish(struct decoding *decoding, struct buffer *text);
