/* Puts the parts together. Text is cut at added tokens, normalized, cut at normalized added tokens, cut into
 * words, and merged. */
#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"

struct tokenizer {
    struct added_tokens added;
    struct pipeline normalizer, pre_tokenizer;
    struct bpe model;
    struct post_processor post_processor;
    struct decoder decoder;
    int32_t eos_id;
};

/* ---- Building ---- */

static size_t count_ids(const struct vocabulary *vocabulary) {
    size_t count = 0;
    for (size_t i = 0; i < vocabulary->texts.count; i++) count = MAX(count, (size_t)vocabulary->ids[i] + 1);
    return count;
}

/* As in the reference, a token is special by its text, which a normalizer may have changed. */
static void list_token(struct tokenizer *tokenizer, ud_text *tokens, int32_t id, ud_text text) {
    tokens[id] = text;
    bool is_special = vocabulary_find(&tokenizer->added.specials, text) >= 0;
    tokenizer->decoder.kinds[id] = TOKEN_PRESENT | (is_special ? TOKEN_SPECIAL : 0);
}

static bool build_decoder(struct tokenizer *tokenizer, const json_t *description, ud_error *error) {
    const struct vocabulary *vocabulary = &tokenizer->model.vocabulary;
    const struct added_tokens *added = &tokenizer->added;
    struct decoder *decoder = &tokenizer->decoder;
    decoder->count = MAX(count_ids(vocabulary), count_ids(&added->contents));
    decoder->kinds = calloc(decoder->count + 1, sizeof *decoder->kinds);
    ud_text *tokens = calloc(decoder->count + 1, sizeof *tokens);
    bool ok = (decoder->kinds && tokens) || FAIL_MEMORY(error, "the decoder");
    for (size_t i = 0; ok && i < vocabulary->texts.count; i++)
        list_token(tokenizer, tokens, vocabulary->ids[i], text_list_get(&vocabulary->texts, i));
    for (size_t i = 0; ok && i < added->count; i++)
        list_token(tokenizer, tokens, added->tokens[i].id, added->tokens[i].text);
    ok = ok && decoder_build(decoder, description, tokens, error);
    free(tokens);
    return ok;
}

static int32_t find_token(const struct tokenizer *tokenizer, ud_text text) {
    if (text.length == 0) return -1;
    int32_t id = vocabulary_find(&tokenizer->added.contents, text);
    return id >= 0 ? id : vocabulary_find(&tokenizer->model.vocabulary, text);
}

struct tokenizer *tokenizer_build(const struct tokenizer_source *source, ud_error *error) {
    const json_t *json = source->description;
    struct tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    bool ok = (tokenizer || FAIL_MEMORY(error, "the tokenizer")) &&
              bpe_build(&tokenizer->model, source, error) &&
              normalizer_read(&tokenizer->normalizer, json, error) &&
              pre_tokenizer_read(&tokenizer->pre_tokenizer, json, error) &&
              added_tokens_read(&tokenizer->added, json, &tokenizer->model.vocabulary, &tokenizer->normalizer,
                                error) &&
              build_decoder(tokenizer, json, error) &&
              post_processor_read(&tokenizer->post_processor, json, tokenizer_vocab_size(tokenizer), error);
    if (!ok) {
        tokenizer_free(tokenizer);
        return NULL;
    }
    tokenizer->eos_id = find_token(tokenizer, source->eos_token);
    return tokenizer;
}

void tokenizer_free(struct tokenizer *tokenizer) {
    if (!tokenizer) return;
    added_tokens_free(&tokenizer->added);
    pipeline_free(&tokenizer->normalizer);
    pipeline_free(&tokenizer->pre_tokenizer);
    bpe_free(&tokenizer->model);
    post_processor_free(&tokenizer->post_processor);
    decoder_free(&tokenizer->decoder);
    free(tokenizer);
}

/* ---- Encoding ---- */

struct encoder {
    const struct tokenizer *tokenizer;
    struct flow normalizer, pre_tokenizer;
    struct bpe_scratch scratch;
    struct token_list *tokens;
    ud_error *error;
};

static bool take_token(void *context, int32_t id) {
    struct encoder *encoder = context;
    return token_list_append(encoder->tokens, id) || FAIL_MEMORY(encoder->error, "tokenizing");
}

static bool take_tokens(struct encoder *encoder, const struct token_list *list) {
    for (size_t i = 0; i < list->count; i++)
        if (!take_token(encoder, list->ids[i])) return false;
    return true;
}

static bool take_normalized(void *context, struct piece piece) {
    struct encoder *encoder = context;
    return added_set_split(&encoder->tokenizer->added.normalized, piece, take_token, &encoder->pre_tokenizer);
}

static bool take_word(void *context, struct piece word) {
    struct encoder *encoder = context;
    return bpe_encode(&encoder->tokenizer->model, word.text, &encoder->scratch, encoder->tokens,
                      encoder->error);
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length,
                      bool add_special_tokens, struct token_list *tokens, ud_error *error) {
    if (!utf8_is_valid(text, length))
        return FAIL(error, UD_ERR_INVALID, "the text to tokenize is not valid UTF-8");
    int32_t code;
    struct piece whole = length ? (struct piece){{text, length}, utf8_decode(text, length, &code)}
                                : (struct piece){.text = {"", 0}};
    struct encoder encoder = {
        .tokenizer = tokenizer,
        .normalizer = {.pipeline = &tokenizer->normalizer,
                       .sink = take_normalized,
                       .context = &encoder,
                       .error = error},
        .pre_tokenizer = {.pipeline = &tokenizer->pre_tokenizer,
                          .sink = take_word,
                          .context = &encoder,
                          .error = error},
        .tokens = tokens,
        .error = error,
    };
    size_t count = tokens->count;
    bool ok = (!add_special_tokens || take_tokens(&encoder, &tokenizer->post_processor.before)) &&
              added_set_split(&tokenizer->added.raw, whole, take_token, &encoder.normalizer) &&
              (!add_special_tokens || take_tokens(&encoder, &tokenizer->post_processor.after));
    if (!ok) tokens->count = count;
    flow_free(&encoder.normalizer);
    flow_free(&encoder.pre_tokenizer);
    bpe_scratch_free(&encoder.scratch);
    return ok;
}

/* ---- Decoding and look-ups ---- */

void tokenizer_decode(const struct tokenizer *tokenizer, const int32_t *ids, size_t count,
                      bool skip_special_tokens, struct buffer *text) {
    struct decoding decoding = decoding_begin(&tokenizer->decoder, skip_special_tokens, NULL, 0);
    for (size_t i = 0; i < count; i++) decoding_push(&decoding, ids[i], text);
    decoding_finish(&decoding, text);
}

const struct decoder *tokenizer_decoder(const struct tokenizer *tokenizer) {
    return &tokenizer->decoder;
}

int32_t tokenizer_vocab_size(const struct tokenizer *tokenizer) {
    return (int32_t)tokenizer->decoder.count;
}

int32_t tokenizer_eos_id(const struct tokenizer *tokenizer) {
    return tokenizer->eos_id;
}

ud_text tokenizer_token_bytes(const struct tokenizer *tokenizer, int32_t id) {
    if (id < 0 || id >= tokenizer_vocab_size(tokenizer)) return (ud_text){"", 0};
    return text_list_get(&tokenizer->decoder.bytes, (size_t)id);
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id) {
    return id >= 0 && id < tokenizer_vocab_size(tokenizer) && tokenizer->decoder.kinds[id] & TOKEN_SPECIAL;
}

int32_t tokenizer_single_token(const struct tokenizer *tokenizer, const char *text) {
    struct token_list tokens = {0};
    ud_error error;
    const bool single =
        tokenizer_encode(tokenizer, text, strlen(text), false, &tokens, &error) && tokens.count == 1;
    const int32_t id = single ? tokens.ids[0] : -1;
    free(tokens.ids);
    return id;
}
