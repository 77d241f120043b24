/* A conversation to a prompt, and the defaults of chat. All of it runs on the caller's thread. */
#include <errno.h>
#include <stdlib.h>

#include "base/json_text.h"
#include "engine/internal.h"
#include "text/reply/habits.h"

const struct chat_template *engine_chat_template(const ud_engine *engine, ud_error *error) {
    if (!engine->text.template) error_set(error, UD_ERR_INVALID, "%s", engine->text.template_error.message);
    return engine->text.template;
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

/* ---- ud_tokenize_chat. The messages reach the template as they are, as in transformers. ---- */

static bool check_messages(const json_t *messages, bool takes_parts, ud_error *error) {
    if (json_array_size(messages) == 0)
        return FAIL(error, UD_ERR_INVALID, "messages must be a list of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        if (!json_is_string(json_object_get(message, "role")))
            return FAIL(error, UD_ERR_INVALID, "messages[%zu] must be an object with a role", i);
        if (!takes_parts && json_is_array(json_object_get(message, "content")))
            return FAIL(error, UD_ERR_INVALID,
                        "messages[%zu].content must be a string, since this model's template reads no parts",
                        i);
    }
    return true;
}

static bool read_input(json_t *root, struct chat_input *input, ud_error *error) {
    int add_prompt = true, continue_final = false;
    json_error_t problem;
    errno = 0; /* when memory runs out, jansson blames a field */
    if (json_unpack_ex(root, &problem, JSON_STRICT, "{so s?o s?o s?b s?b}", "messages", &input->messages,
                       "tools", &input->tools, "chat_template_kwargs", &input->variables,
                       "add_generation_prompt", &add_prompt, "continue_final_message", &continue_final) != 0)
        return errno == ENOMEM
                   ? FAIL_MEMORY(error, "the conversation")
                   : FAIL(error, UD_ERR_INVALID, "the conversation has a wrong field: %s", problem.text);
    if (input->tools && !json_is_array(input->tools))
        return FAIL(error, UD_ERR_INVALID, "tools must be a list");
    if (input->variables && !json_is_object(input->variables))
        return FAIL(error, UD_ERR_INVALID, "chat_template_kwargs must be an object");
    if (json_array_size(input->tools) == 0) input->tools = NULL;
    input->continue_final_message = continue_final;
    input->add_generation_prompt = add_prompt && !continue_final;
    return true;
}

int32_t *ud_tokenize_chat(const ud_engine *engine, const char *json, size_t length, size_t *count,
                          ud_error *error) {
    *count = 0;
    const struct chat_template *template = engine_chat_template(engine, error);
    if (!template) return NULL;
    json_error_t problem;
    json_t *root = json_parse(json, length, JSON_ALLOW_NUL, &problem);
    struct chat_input input = {0};
    struct token_list tokens = {0};
    const bool encoded = (root || FAIL(error, json_lacked_memory(&problem) ? UD_ERR_MEMORY : UD_ERR_INVALID,
                                       "the conversation cannot be read as JSON: %s", problem.text)) &&
                         read_input(root, &input, error) &&
                         check_messages(input.messages, chat_template_takes_parts(template), error) &&
                         engine_encode_chat(engine, &input, &tokens, error);
    json_decref(root);
    if (!encoded) {
        free(tokens.ids);
        return NULL;
    }
    *count = tokens.count;
    return tokens.ids ? tokens.ids : allocate_zeroed(0, sizeof *tokens.ids, "tokens", error);
}
