#include "text/chat_template.h"

#include <stdlib.h>
#include <string.h>

#include "text/chat_files.h"
#include "text/jinja/jinja.h"
#include "text/reply/habits.h"

/* Appended to the final message, to find its end in the prompt. Templates can see it, so it is spelled as
 * in transformers. The space shows whether the template trims the message. */
#define END_MARK "CONTINUE_FINAL_MESSAGE_TAG"
#define SPACED_END_MARK END_MARK " "

struct chat_template {
    struct jinja_template *plain;
    struct jinja_template *with_tools; /* NULL unless the model has a template named "tool_use" */
    json_t *tokens;
    bool takes_parts;
    struct chat_habits habits;
};

/* ---- The template's variables ----
 *
 * They are deep copies, since even a reference count must not be touched in what other threads read. */

static bool put(json_t *object, const char *key, json_t *value, ud_error *error) {
    return json_object_set_new_nocheck(object, key, value) == 0 || FAIL_MEMORY(error, "a conversation");
}

static bool put_copies(json_t *object, const json_t *source, bool skip_nulls, ud_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)source, key, value) {
        if (!(skip_nulls && json_is_null(value)) && !put(object, key, json_deep_copy(value), error))
            return false;
    }
    return true;
}

static const json_t *reasoning_of(const json_t *message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const json_t *reasoning = json_object_get(message, names[i]);
        if (reasoning && !json_is_null(reasoning)) return reasoning;
    }
    return NULL;
}

/* As transformers does, drops null fields and offers reasoning under both names that templates read. */
static bool add_message(json_t *messages, const json_t *message, ud_error *error) {
    json_t *copy = json_object();
    if (json_array_append_new(messages, copy) != 0) return FAIL_MEMORY(error, "a conversation");
    const json_t *reasoning = reasoning_of(message);
    return (!reasoning || put(copy, "thinking", json_deep_copy(reasoning), error)) &&
           put_copies(copy, message, true, error) &&
           (!reasoning || put(copy, "reasoning_content", json_deep_copy(reasoning), error));
}

static bool add_variables(json_t *variables, const struct chat_template *template,
                          const struct chat_input *input, ud_error *error) {
    if (!put_copies(variables, template->tokens, false, error) ||
        !put(variables, "documents", json_null(), error) ||
        !put_copies(variables, input->variables, false, error) ||
        !put(variables, "tools", input->tools ? json_deep_copy(input->tools) : json_null(), error) ||
        !put(variables, "add_generation_prompt", json_boolean(input->add_generation_prompt), error) ||
        !put(variables, "messages", json_array(), error))
        return false;
    json_t *messages = json_object_get(variables, "messages");
    for (size_t i = 0; i < json_array_size(input->messages); i++)
        if (!add_message(messages, json_array_get(input->messages, i), error)) return false;
    return true;
}

static bool check_objects(const json_t *list, const char *name, ud_error *error) {
    if (!list || json_is_null(list)) return true;
    if (!json_is_array(list)) return FAIL(error, UD_ERR_INVALID, "%s must be a list", name);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!json_is_object(json_array_get(list, i)))
            return FAIL(error, UD_ERR_INVALID, "%s[%zu] must be an object", name, i);
    return true;
}

static bool check_input(const struct chat_input *input, ud_error *error) {
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt",
                                           "continue_final_message", "chat_template"};
    if (input->variables && !json_is_object(input->variables))
        return FAIL(error, UD_ERR_INVALID, "chat_template_kwargs must be an object");
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (json_object_get(input->variables, reserved[i]))
            return FAIL(error, UD_ERR_INVALID, "chat_template_kwargs cannot set \"%s\"", reserved[i]);
    if (!check_objects(input->messages, "messages", error) || !check_objects(input->tools, "tools", error) ||
        !check_objects(json_object_get(input->variables, "documents"), "documents", error))
        return false;
    if (json_array_size(input->messages) == 0)
        return FAIL(error, UD_ERR_INVALID, "messages must not be empty");
    if (input->continue_final_message && input->add_generation_prompt)
        return FAIL(error, UD_ERR_INVALID,
                    "continue_final_message and add_generation_prompt exclude each other");
    return true;
}

/* ---- Continuing the final message ---- */

json_t *chat_final_text(const json_t *messages) {
    json_t *text = json_object_get(json_array_get(messages, json_array_size(messages) - 1), "content");
    const json_t *parts = text;
    for (size_t i = json_array_size(parts); i-- > 0;)
        if ((text = json_object_get(json_array_get(parts, i), "text"))) break;
    return json_is_string(text) ? text : NULL;
}

static bool mark_end(json_t *text, ud_error *error) {
    if (!text)
        return FAIL(error, UD_ERR_INVALID, "continue_final_message needs text in the last message's content");
    struct buffer marked = {0};
    buffer_append(&marked, json_string_value(text), json_string_length(text));
    buffer_append_string(&marked, SPACED_END_MARK);
    bool ok = !marked.failed && json_string_setn_nocheck(text, marked.data, marked.length) == 0;
    buffer_free(&marked);
    return ok || FAIL_MEMORY(error, "a conversation");
}

static const char *find_in(ud_text text, const char *part, size_t length) {
    return memmem(text.data, text.length, part, length);
}

static bool cut_at_mark(struct buffer *prompt, size_t start, const json_t *final, ud_error *error) {
    ud_text text = {buffer_string(prompt) + start, prompt->length - start};
    ud_text words = jinja_trim((ud_text){json_string_value(final), json_string_length(final)}, true, true);
    const char *end = text.data + text.length, *mark = NULL;
    for (const char *at = text.data;
         (at = find_in((ud_text){at, (size_t)(end - at)}, END_MARK, strlen(END_MARK))); at++)
        mark = at;
    if (!mark || !find_in(text, words.data, words.length)) {
        buffer_truncate(prompt, start);
        return FAIL(error, UD_ERR_INVALID,
                    "continue_final_message cannot be used, because the chat template changes or drops the "
                    "last message");
    }
    text.length = (size_t)(mark - text.data);
    buffer_truncate(prompt, start + jinja_trim(text, false, mark[strlen(END_MARK)] != ' ').length);
    return true;
}

bool chat_template_render(const struct chat_template *template, const struct chat_input *input,
                          struct buffer *prompt, ud_error *error) {
    if (!check_input(input, error)) return false;
    const struct jinja_template *chosen =
        json_is_array(input->tools) && template->with_tools ? template->with_tools : template->plain;
    size_t start = prompt->length;
    json_t *variables = json_object();
    bool ok =
        (variables || FAIL_MEMORY(error, "a conversation")) &&
        add_variables(variables, template, input, error) &&
        (!input->continue_final_message ||
         mark_end(chat_final_text(json_object_get(variables, "messages")), error)) &&
        (jinja_render(chosen, variables, JINJA_LIMITS, prompt, error) || FAIL_IN(error, "chat template")) &&
        (!input->continue_final_message ||
         cut_at_mark(prompt, start, chat_final_text(input->messages), error));
    json_decref(variables);
    return ok;
}

/* ---- Loading ---- */

/* Tries a message of two parts. A template takes them if it writes both texts, and not the list around them.
 * Trying sees through macros and variables, which looking for a loop in the source would not. */
static bool find_whether_takes_parts(struct chat_template *template, ud_error *error) {
    static const char *const texts[] = {"first-part", "second-part"};
    struct chat_input input = {.messages = json_pack("[{ss s[{ss ss ss} {ss ss}]}]", "role", "user",
                                                     "content", "type", "text", "text", texts[0],
                                                     "unread-key", "", "type", "text", "text", texts[1])};
    if (!input.messages) return FAIL_MEMORY(error, "a chat template");
    struct buffer prompt = {0};
    bool rendered = chat_template_render(template, &input, &prompt, error);
    const char *text = buffer_string(&prompt);
    template->takes_parts = strstr(text, texts[0]) && strstr(text, texts[1]) && !strstr(text, "unread-key");
    buffer_free(&prompt);
    json_decref(input.messages);
    return rendered || error->status != UD_ERR_MEMORY;
}

static bool compile(const json_t *sources, const char *name, const char *choice,
                    struct jinja_template **compiled, ud_error *error) {
    const json_t *source = json_object_get(sources, name);
    if (!source) return true;
    *compiled = jinja_compile(json_string_value(source), json_string_length(source), error);
    if (*compiled) return true;
    return choice ? FAIL_IN(error, "--chat-template %s", choice)
                  : FAIL_IN(error, "cannot use the model's %s chat template (--chat-template gives another)",
                            name);
}

static struct chat_template *load(const char *folder, const json_t *config, const char *choice,
                                  ud_error *error) {
    struct chat_template *template = allocate_zeroed(1, sizeof *template, "a chat template", error);
    json_t *sources = template ? chat_files_read_templates(folder, config, choice, error) : NULL;
    if (sources) template->tokens = chat_files_read_tokens(folder, config, error);
    bool ok = sources && template->tokens && compile(sources, "default", choice, &template->plain, error) &&
              compile(sources, "tool_use", choice, &template->with_tools, error) &&
              find_whether_takes_parts(template, error) &&
              chat_habits_find(
                  template,
                  json_string_value(json_object_get(sources, template->with_tools ? "tool_use" : "default")),
                  &template->habits, error);
    json_decref(sources);
    if (ok) return template;
    chat_template_free(template);
    return NULL;
}

struct chat_template *chat_template_load(const char *folder, const char *choice, ud_error *error) {
    json_t *config = chat_files_read_json(folder, "tokenizer_config.json", error);
    struct chat_template *template = config ? load(folder, config, choice, error) : NULL;
    json_decref(config);
    return template;
}

struct chat_template *chat_template_build(const json_t *config, const char *choice, ud_error *error) {
    return load(NULL, config, choice, error);
}

void chat_template_free(struct chat_template *template) {
    if (!template) return;
    jinja_free(template->plain);
    jinja_free(template->with_tools);
    json_decref(template->tokens);
    free(template);
}

const struct chat_habits *chat_template_habits(const struct chat_template *template) {
    return &template->habits;
}

bool chat_template_takes_parts(const struct chat_template *template) {
    return template->takes_parts;
}
