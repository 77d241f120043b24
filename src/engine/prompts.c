/* Plain text to prompts and tokens to text, for callers. All of it runs on the caller's thread. */
#include <stdlib.h>

#include "engine/internal.h"

const struct tokenizer *engine_tokenizer(const ud_engine *engine, ud_error *error) {
    if (!engine->text.tokenizer)
        error_set(error, UD_ERR_INVALID,
                  "this model has no tokenizer; send token ids, or start with --tokenizer-path");
    return engine->text.tokenizer;
}

int32_t *ud_tokenize(const ud_engine *engine, const char *text, size_t length, bool add_special_tokens,
                     size_t *count, ud_error *error) {
    const struct tokenizer *tokenizer = engine_tokenizer(engine, error);
    struct token_list tokens = {0};
    *count = 0;
    if (!tokenizer || !tokenizer_encode(tokenizer, text, length, add_special_tokens, &tokens, error)) {
        free(tokens.ids);
        return NULL;
    }
    *count = tokens.count;
    return tokens.ids ? tokens.ids : allocate_zeroed(0, sizeof *tokens.ids, "tokens", error);
}

char *ud_detokenize(const ud_engine *engine, const int32_t *tokens, size_t count, bool skip_special_tokens,
                    size_t *length, ud_error *error) {
    const struct tokenizer *tokenizer = engine_tokenizer(engine, error);
    struct buffer text = {0};
    *length = 0;
    if (!tokenizer || !tokens_check("tokens", tokens, count,
                                    MAX(engine->info.vocab_size, tokenizer_vocab_size(tokenizer)), error))
        return NULL;
    tokenizer_decode(tokenizer, tokens, count, skip_special_tokens, &text);
    *length = text.failed ? 0 : text.length;
    char *result = buffer_release(&text);
    if (!result) error_set_memory(error, "text");
    return result;
}
