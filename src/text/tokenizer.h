/* Text to token ids and back, as the `tokenizers` package does it for the same tokenizer.json.
 * A loaded tokenizer never changes, so any number of threads may use it at once. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

struct tokenizer;

/* A growable list; {0} is an empty one. Free `ids`. */
struct token_list {
    int32_t *ids;
    size_t count, capacity;
};

/* False when out of memory. */
static inline bool token_list_append(struct token_list *tokens, int32_t id) {
    if (tokens->count == tokens->capacity && !ARRAY_RESERVE(tokens->ids, tokens->capacity, tokens->count + 1))
        return false;
    tokens->ids[tokens->count++] = id;
    return true;
}

/* Reads tokenizer.json, and the end token from tokenizer_config.json or special_tokens_map.json. For
 * a tokenizer that is stored in another way, see tokenizer/source.h. */
struct tokenizer *tokenizer_load(const char *folder, ud_error *error);
void tokenizer_free(struct tokenizer *tokenizer);

/* One past the highest id. A model's vocabulary is often padded beyond it. */
int32_t tokenizer_vocab_size(const struct tokenizer *tokenizer);

/* -1 if the tokenizer names no end token. */
int32_t tokenizer_eos_id(const struct tokenizer *tokenizer);

/* Appends the ids of `text`. Text that is not UTF-8 is a UD_ERR_INVALID. A failure appends nothing. */
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length,
                      bool add_special_tokens, struct token_list *tokens, ud_error *error);

/* The id of a text that is exactly one token, or -1. */
int32_t tokenizer_single_token(const struct tokenizer *tokenizer, const char *text);

/* Appends the text of `ids`, always as valid UTF-8. Ids without a token give no text. */
void tokenizer_decode(const struct tokenizer *tokenizer, const int32_t *ids, size_t count,
                      bool skip_special_tokens, struct buffer *text);

/* What a token contributes in the middle of a text. It may hold part of a character. */
ud_text tokenizer_token_bytes(const struct tokenizer *tokenizer, int32_t id);

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id);
