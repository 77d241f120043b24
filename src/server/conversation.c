#include "server/conversation.h"

#include <stdio.h>

#include "server/bodies.h"
#include "server/fields.h"
#include "server/json_input.h"
#include "text/reply/tool_history.h"

struct conversation {
    struct chat_input input;
    json_t *reasoning_effort;
};

static const struct field conversation_fields[] = {
    FIELD(struct conversation, "messages", FIELD_LIST, input.messages),
    FIELD(struct conversation, "chat_template_kwargs", FIELD_OBJECT, input.variables),
    FIELD(struct conversation, "add_generation_prompt", FIELD_BOOL, input.add_generation_prompt),
    FIELD(struct conversation, "continue_final_message", FIELD_BOOL, input.continue_final_message),
    FIELD(struct conversation, "reasoning_effort", FIELD_ANY, reasoning_effort),
    REFUSED("chat_template", "a template of its own"),
    {0},
};

const struct field *const conversation_tables[] = {conversation_fields, tool_fields, NULL};

/* Takes the reference to `value`, which may be NULL from a failed allocation. */
static bool set_member(json_t *object, const char *key, json_t *value, ud_error *error) {
    return json_object_set_new(object, key, value) == 0 || FAIL_MEMORY(error, "the conversation");
}

/* Clients send messages and parts with their nulls, which templates would take as defined. */
static void drop_nulls(json_t *object) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        if (json_is_null(value)) json_object_del(object, key);
    }
}

/* ---- One message. Errors begin with a path inside it. ---- */

static bool prepare_role(json_t *message, ud_error *error) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    const json_t *role = field_get(message, "role");
    /* OpenAI's newer name for system. A template that does not know a role may drop its message. */
    if (field_equals(role, "developer")) return set_member(message, "role", json_string("system"), error);
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (field_equals(role, roles[i])) return true;
    return FAIL(error, UD_ERR_INVALID, "role must be system, developer, user, assistant or tool");
}

static bool check_part(const json_t *part, size_t index, ud_error *error) {
    const json_t *type = field_get(part, "type");
    if (!json_is_string(type))
        return FAIL(error, UD_ERR_INVALID, "content[%zu] must be an object with a type", index);
    if (!field_equals(type, "text"))
        return FAIL(
            error, UD_ERR_UNSUPPORTED,
            "content[%zu] has the type %.40s, and Updraft supports text, image_url, video and video_url",
            index, json_string_value(type));
    return json_is_string(field_get(part, "text")) ||
           FAIL(error, UD_ERR_INVALID, "content[%zu].text must be a string", index);
}

/* Templates are written for {"type": "image"}, and have no use for the file. */
static bool take_attachment(struct call *call, json_t *parts, size_t index, enum media_kind kind,
                            ud_error *error) {
    char name[32];
    snprintf(name, sizeof name, "content[%zu]", index);
    return attachments_add_part(&call->attachments, call->body, json_array_get(parts, index), name, error) &&
           (json_array_set_new(parts, index, json_pack("{ss}", "type", media_kind_names[kind])) == 0 ||
            FAIL_MEMORY(error, "the conversation"));
}

static json_t *join_parts(const ud_engine *engine, const json_t *parts) {
    struct buffer joined = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i), *text = field_get(part, "text");
        if (i && text && field_get(json_array_get(parts, i - 1), "text")) buffer_append_byte(&joined, ' ');
        if (text)
            buffer_append(&joined, json_string_value(text), json_string_length(text));
        else
            media_write_placeholder(engine, attachments_kind_of(part), &joined);
    }
    json_t *content = joined.failed ? NULL : json_stringn_nocheck(buffer_string(&joined), joined.length);
    buffer_free(&joined);
    return content;
}

static bool prepare_content(struct call *call, json_t *message, bool keep_parts, ud_error *error) {
    json_t *content = field_get(message, "content");
    if (json_is_string(content)) return true;
    if (!content && field_equals(field_get(message, "role"), "assistant"))
        return set_member(message, "content", json_string(""), error);
    if (!json_is_array(content)) return FAIL_FIELD("content", "a string or a list of parts", content, error);
    for (size_t i = 0; i < json_array_size(content); i++) {
        drop_nulls(json_array_get(content, i));
        const enum media_kind kind = attachments_kind_of(json_array_get(content, i));
        if (!(kind == MEDIA_KINDS ? check_part(json_array_get(content, i), i, error)
                                  : take_attachment(call, content, i, kind, error)))
            return false;
    }
    return keep_parts || set_member(message, "content", join_parts(call->service->engine, content), error);
}

/* The API carries a call's arguments as a string of JSON, and templates expect the object. */
static bool prepare_tool_calls(json_t *message, size_t *values_left, ud_error *error) {
    const json_t *calls = field_get(message, "tool_calls");
    if (calls && !json_is_array(calls)) return FAIL_FIELD("tool_calls", "a list", calls, error);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = field_get(json_array_get(calls, i), "function");
        const json_t *text = field_get(function, "arguments");
        if (!json_is_object(function))
            return FAIL(error, UD_ERR_INVALID, "tool_calls[%zu].function must be an object", i);
        if (text && !json_is_string(text) && !json_is_object(text))
            return FAIL(error, UD_ERR_INVALID, "tool_calls[%zu].function.arguments must be a string of JSON",
                        i);
        if (!json_is_string(text)) continue;

        json_t *arguments = json_string_length(text) == 0
                                ? json_input_parse("{}", 2, "it", values_left, error)
                                : json_input_parse(json_string_value(text), json_string_length(text), "it",
                                                   values_left, error);
        if (!arguments) return FAIL_IN(error, "tool_calls[%zu].function.arguments", i);
        if (!set_member(function, "arguments", arguments, error)) return false;
    }
    return true;
}

/* ---- The conversation ---- */

static bool prepare_messages(struct call *call, json_t *messages, bool keep_parts, ud_error *error) {
    if (json_array_size(messages) == 0)
        return FAIL(error, UD_ERR_INVALID, "messages is required: give a list of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (!json_is_object(message))
            return FAIL(error, UD_ERR_INVALID, "messages[%zu] must be an object", i);
        drop_nulls(message);
        if (!prepare_role(message, error) || !prepare_content(call, message, keep_parts, error) ||
            !prepare_tool_calls(message, &call->values_left, error))
            return FAIL(error, error->status, "messages[%zu].%s", i, error->message);
    }
    return true;
}

/* Templates know the effort under three names. What chat_template_kwargs says wins. */
static bool apply_reasoning_effort(json_t *body, struct conversation *conversation, ud_error *error) {
    json_t *effort = conversation->reasoning_effort;
    if (!effort) return true;
    if (!json_is_string(effort) && !json_is_number(effort))
        return FAIL_FIELD("reasoning_effort", "a string such as \"low\", or a number", effort, error);
    bool thinks = !field_equals(effort, "none");
    json_t *given = conversation->input.variables;
    json_t *variables =
        json_pack("{sOsbsb}", "reasoning_effort", effort, "thinking", thinks, "enable_thinking", thinks);
    if (variables && given && json_object_update(variables, given) != 0) {
        json_decref(variables);
        variables = NULL;
    }
    conversation->input.variables = variables;
    return set_member(body, "chat_template_kwargs", variables, error);
}

const struct chat_habits *conversation_habits(const struct call *call, ud_error *error) {
    const struct chat_template *template = engine_chat_template(call->service->engine, error);
    if (!template) error_prefix(error, "messages");
    return template ? chat_template_habits(template) : NULL;
}

bool conversation_encode_for(struct call *call, const struct tool_choice *tools, struct token_list *tokens,
                             size_t *continued, ud_error *error) {
    const ud_engine *engine = call->service->engine;
    struct conversation conversation = {.input.add_generation_prompt = true};
    struct chat_input *input = &conversation.input;
    if (!fields_read(conversation_fields, call->body, &conversation, NULL, error)) return false;
    if (field_get(input->variables, "chat_template"))
        return FAIL_REFUSED("chat_template_kwargs.chat_template", "a template of its own", error);
    if (input->continue_final_message) input->add_generation_prompt = false;
    if (json_array_size(field_get(call->body, "tools"))) input->tools = field_get(call->body, "tools");

    const struct chat_template *template = engine_chat_template(engine, error);
    if (!template) return FAIL_IN(error, "messages");
    if (!prepare_messages(call, input->messages, chat_template_takes_parts(template), error) ||
        !apply_reasoning_effort(call->body, &conversation, error) ||
        !tool_history_adapt(input, chat_template_habits(template), tools->form, tools->set != NULL, error))
        return false;
    *continued = input->continue_final_message ? json_string_length(chat_final_text(input->messages)) : 0;
    return engine_encode_chat(engine, input, tokens, error) || FAIL_IN(error, "messages");
}

bool conversation_encode(struct call *call, struct token_list *tokens, ud_error *error) {
    struct tool_choice tools = {0};
    size_t continued;
    const struct chat_habits *habits = conversation_habits(call, error);
    const bool ok = habits && tool_choice_read(&tools, call->body, habits, call->service->settings, error) &&
                    conversation_encode_for(call, &tools, tokens, &continued, error);
    tool_choice_free(&tools);
    return ok;
}
