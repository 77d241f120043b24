/* /tokenize and /detokenize. */
#include <stdlib.h>

#include "server/batch.h"
#include "server/conversation.h"
#include "server/emit.h"
#include "server/fields.h"

static bool read_switch(const json_t *body, const char *name, bool *value, ud_error *error) {
    return field_read(&(struct field){.name = name, .type = FIELD_BOOL}, field_get(body, name), value, NULL,
                      error);
}

static void add_tokens(const struct token_list *tokens, struct buffer *lists, struct buffer *counts) {
    emit(emit_item(lists), "[");
    for (size_t i = 0; i < tokens->count; i++) {
        if (i) emit(lists, ",");
        emit_integer(lists, tokens->ids[i]);
    }
    emit(lists, "]");
    emit_integer(emit_item(counts), (int64_t)tokens->count);
}

/* A member with a value for each item: a list if the batch was one. */
static void write_member(const struct batch *batch, const char *key, const struct buffer *items,
                         struct buffer *out) {
    emit(out, key);
    emit_piece(out, batch->is_list ? "[" : "", items, batch->is_list ? "]" : "");
}

bool route_tokenize(struct call *call, ud_error *error) {
    const ud_engine *engine = call->service->engine;
    bool is_chat = field_get(call->body, "messages"), add_special_tokens = true;
    struct batch batch = {.count = 1};
    if (is_chat && field_get(call->body, "prompt"))
        return FAIL(error, UD_ERR_INVALID, "prompt and messages are both given; give one");
    if (!read_switch(call->body, "add_special_tokens", &add_special_tokens, error) ||
        (!is_chat && !batch_open(&batch, call->body, "prompt", BATCH_TEXT, error)))
        return false;

    struct token_list tokens = {0};
    struct buffer lists = {0}, counts = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < batch.count; i++) {
        tokens.count = 0;
        ok = is_chat ? conversation_encode(call, &tokens, error) &&
                           attachments_expand(call->attachments.media, &tokens, error)
                     : batch_tokens(&batch, i, engine, add_special_tokens, &tokens, error);
        if (ok) add_tokens(&tokens, &lists, &counts);
    }
    write_member(&batch, "{\"tokens\":", &lists, &call->reply);
    write_member(&batch, ",\"count\":", &counts, &call->reply);
    buffer_printf(&call->reply, ",\"max_model_len\":%d}", engine_info(engine)->context_length);
    buffer_free(&lists);
    buffer_free(&counts);
    free(tokens.ids);
    return ok;
}

static bool check_vocabulary(const struct token_list *tokens, int32_t size, ud_error *error) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] >= size)
            return FAIL(error, UD_ERR_INVALID, "tokens holds %d, but the vocabulary ends at %d",
                        tokens->ids[i], size - 1);
    return true;
}

bool route_detokenize(struct call *call, ud_error *error) {
    const ud_engine *engine = call->service->engine;
    const struct tokenizer *tokenizer = engine_tokenizer(engine, error);
    bool skip_special_tokens = true;
    struct batch batch;
    if (!tokenizer || !read_switch(call->body, "skip_special_tokens", &skip_special_tokens, error) ||
        !batch_open(&batch, call->body, "tokens", BATCH_IDS, error))
        return false;

    int32_t vocab_size = MAX(engine_info(engine)->vocab_size, tokenizer_vocab_size(tokenizer));
    struct token_list tokens = {0};
    struct buffer text = {0}, texts = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < batch.count; i++) {
        tokens.count = 0;
        buffer_truncate(&text, 0);
        ok = batch_tokens(&batch, i, engine, false, &tokens, error) &&
             check_vocabulary(&tokens, vocab_size, error);
        if (ok) tokenizer_decode(tokenizer, tokens.ids, tokens.count, skip_special_tokens, &text);
        emit_string(emit_item(&texts), text.data, text.length);
    }
    texts.failed |= text.failed;
    write_member(&batch, "{\"text\":", &texts, &call->reply);
    emit(&call->reply, "}");
    buffer_free(&text);
    buffer_free(&texts);
    free(tokens.ids);
    return ok;
}
