/* Text to prompts and tokens to text, for callers. All of it runs on the caller's thread. */
#include <stdlib.h>

#include "engine/internal.h"
#include "text/reply/habits.h"

const struct tokenizer *engine_tokenizer(const ud_engine *engine, ud_error *error) {
    if (!engine->text.tokenizer)
        error_set(error, UD_ERR_INVALID,
                  "this model has no tokenizer; send token ids, or start with --tokenizer-path");
    return engine->text.tokenizer;
}

const struct chat_template *engine_chat_template(const ud_engine *engine, ud_error *error) {
    if (!engine->text.template) error_set(error, UD_ERR_INVALID, "%s", engine->text.template_error.message);
    return engine->text.template;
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

/* A new object: the defaults, overlaid with the request's own. */
static json_t *merge_variables(const json_t *defaults, json_t *own) {
    json_t *merged = json_deep_copy(defaults);
    if (merged && (!own || json_object_update(merged, own) == 0)) return merged;
    json_decref(merged);
    return NULL;
}

bool engine_encode_chat(const ud_engine *engine, const struct chat_input *input, struct token_list *tokens,
                        ud_error *error) {
    const struct tokenizer *tokenizer = engine_tokenizer(engine, error);
    const struct chat_template *template = tokenizer ? engine_chat_template(engine, error) : NULL;
    if (!template) return false;

    const json_t *defaults = engine->settings.default_chat_template_kwargs;
    struct chat_input full = *input;
    if (defaults && !(full.variables = merge_variables(defaults, input->variables)))
        return FAIL_MEMORY(error, "the template's variables");
    struct buffer prompt = {0};
    bool encoded = chat_template_render(template, &full, &prompt, error) &&
                   tokenizer_encode(tokenizer, buffer_string(&prompt), prompt.length, false, tokens, error);
    buffer_free(&prompt);
    if (defaults) json_decref(full.variables);
    return encoded;
}

const char *engine_reasoning_end(const ud_engine *engine) {
    static const struct chat_habits none = {0};
    const struct chat_template *template = engine->text.template;
    const struct thought_form *thoughts = chat_habits_thoughts(
        template ? chat_template_habits(template) : &none, engine->settings.reasoning_parser);
    return thoughts ? thoughts->close : "</think>";
}

ud_request engine_chat_request(const ud_engine *engine) {
    const struct sampling_defaults *model = &engine->info.sampling;
    ud_request request = UD_REQUEST_INIT;
    request.max_new_tokens = -1;
    if (strcmp(engine->settings.sampling_defaults, "model") != 0) return request;
    request.temperature = model->temperature;
    request.top_k = model->top_k;
    request.top_p = model->top_p;
    request.min_p = model->min_p;
    request.repetition_penalty = model->repetition_penalty;
    return request;
}
