/* ud_tokenize_chat. The messages reach the template as they are, as in transformers. */
#include <errno.h>
#include <stdlib.h>

#include "base/json_text.h"
#include "engine/engine.h"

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
