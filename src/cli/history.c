#include "cli/history.h"

#include <string.h>

#include "base/utf8.h"

static bool add_message(json_t *messages, const char *role, ud_text text, ud_error *error) {
    const char *content = text.data ? text.data : "";
    if (!utf8_is_valid(content, text.length))
        return FAIL(error, UD_ERR_INVALID, "the %s message is not UTF-8", role);
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", content, text.length);
    return json_array_append_new(messages, message) == 0 || FAIL_MEMORY(error, "the conversation");
}

static bool gather_messages(const struct history *history, size_t first, ud_text text, json_t *messages,
                            ud_error *error) {
    const char *system = history->system;
    if (system && !add_message(messages, "system", (ud_text){system, strlen(system)}, error)) return false;
    for (size_t i = first; i < json_array_size(history->turns); i++)
        if (json_array_append(messages, json_array_get(history->turns, i)) != 0)
            return FAIL_MEMORY(error, "the conversation");
    return add_message(messages, "user", text, error);
}

bool history_encode(const struct history *history, size_t first, ud_text text, struct token_list *prompt,
                    ud_error *error) {
    struct chat_input input = {.messages = json_array(), .add_generation_prompt = true};
    prompt->count = 0;
    bool encoded = gather_messages(history, first, text, input.messages, error) &&
                   engine_encode_chat(history->engine, &input, prompt, error);
    json_decref(input.messages);
    return encoded;
}

bool history_advance(struct history *history, size_t first, ud_text question, ud_text answer,
                     ud_error *error) {
    if (!history->turns) history->turns = json_array();
    for (size_t i = 0; i < first; i++) json_array_remove(history->turns, 0);
    return add_message(history->turns, "user", question, error) &&
           add_message(history->turns, "assistant", answer, error);
}

void history_clear(struct history *history) {
    json_decref(history->turns);
    history->turns = NULL;
}
