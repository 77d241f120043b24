/* Functions here return false only when out of memory. */
#include "text/reply/tool_history.h"

#include <string.h>

#include "base/json_build.h"
#include "base/random.h"
#include "text/jinja/jinja.h"
#include "text/reply/tool_set.h"

static bool has_role(const json_t *message, const char *role) {
    return strcmp(text_of_json(json_object_get(message, "role")).data, role) == 0;
}

static json_t *string_of(const struct buffer *text) {
    return text->failed ? NULL : json_stringn_nocheck(buffer_string(text), text->length);
}

static void append_text(struct buffer *out, const json_t *string) {
    buffer_append(out, text_of_json(string).data, json_string_length(string));
}

/* A string as it is, or the texts of a list of parts. */
static void append_content(struct buffer *out, const json_t *content) {
    append_text(out, content);
    for (size_t i = 0; i < json_array_size(content); i++)
        append_text(out, json_object_get(json_array_get(content, i), "text"));
}

/* Puts a text before or after a message's content, and frees it. */
static bool add_content(json_t *message, struct buffer *text, bool is_before) {
    json_t *content = json_object_get(message, "content");
    struct buffer joined = {0};
    bool ok;
    if (json_is_array(content)) {
        ok = json_array_insert_new(content, is_before ? 0 : json_array_size(content),
                                   json_pack("{ss so}", "type", "text", "text", string_of(text))) == 0;
    } else {
        if (!is_before) append_text(&joined, content);
        buffer_append(&joined, buffer_string(text), text->length);
        if (is_before) append_text(&joined, content);
        ok = !text->failed && json_object_set_new(message, "content", string_of(&joined)) == 0;
    }
    buffer_free(&joined);
    buffer_free(text);
    return ok;
}

/* ---- Writing tools and calls ---- */

/* With Python's spacing and numbers, which are what models have seen. */
static void write_json(json_t *value, struct buffer *out) {
    static const char source[] = "{{ value | tojson }}";
    ud_error error;
    struct jinja_template *template = jinja_compile(source, strlen(source), &error);
    json_t *variables = json_pack("{sO}", "value", value);
    if (!template || !variables || !jinja_render(template, variables, JINJA_LIMITS, out, &error))
        out->failed = true;
    json_decref(variables);
    jinja_free(template);
}

static void write_parameters(json_t *arguments, struct buffer *out) {
    const char *key;
    json_t *value;
    json_object_foreach(arguments, key, value) {
        buffer_printf(out, "<parameter=%s>\n", key);
        if (json_is_string(value))
            append_text(out, value);
        else
            write_json(value, out);
        buffer_append_string(out, "\n</parameter>\n");
    }
}

static void write_calls(const struct call_form *form, const json_t *calls, struct buffer *out) {
    if (form->lead) buffer_append_string(out, form->lead);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const ud_text name = text_of_json(tool_field(json_array_get(calls, i), "name"));
        json_t *arguments = tool_field(json_array_get(calls, i), "arguments");
        marker_write(i ? form->next : form->opens[0], name, out);
        marker_write(form->heads[0], name, out);
        if (form->body == BODY_TAGS)
            write_parameters(arguments, out);
        else if (arguments)
            write_json(arguments, out);
        else
            buffer_append_string(out, "{}");
        buffer_append_string(out, call_form_body_end(form));
        marker_write(form->end, name, out);
    }
    marker_write(form->close, (ud_text){0}, out);
}

/* Into the first message, since a system message of our own would displace the template's. */
static bool describe_tools(json_t *message, const json_t *tools, const struct call_form *form) {
    const bool is_before = !has_role(message, "system");
    struct buffer text = {0};
    buffer_printf(&text, "%sYou can call these tools:\n", is_before ? "" : "\n\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        write_json(json_object_get(json_array_get(tools, i), "function"), &text);
        buffer_append_byte(&text, '\n');
    }
    buffer_append_string(&text, "\nTo call one, reply in this form, with its name and its arguments:\n");
    json_t *example = json_pack("[{s{ss s{ss}}}]", "function", "name", "NAME", "arguments", "KEY", "VALUE");
    write_calls(form, example, &text);
    text.failed |= !example;
    json_decref(example);
    if (is_before) buffer_append_string(&text, "\n\n");
    return add_content(message, &text, is_before);
}

static bool complete_tools(const json_t *tools) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        json_t *function = json_object_get(tool, "function");
        if ((!tool_field(tool, "description") &&
             json_object_set_new(function, "description", json_string(""))) ||
            (!tool_field(tool, "parameters") &&
             json_object_set_new(function, "parameters",
                                 json_pack("{ss s{}}", "type", "object", "properties"))))
            return false;
    }
    return true;
}

/* ---- One message ---- */

static bool move_calls_into_content(json_t *message, const struct call_form *form) {
    struct buffer text = {0};
    write_calls(form, json_object_get(message, "tool_calls"), &text);
    json_object_del(message, "tool_calls");
    return add_content(message, &text, false);
}

/* Such a template writes the text beside a call as a thought anyway. */
static bool move_thought_into_content(json_t *message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    struct buffer text = {0};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (!text.length) append_text(&text, json_object_get(message, names[i]));
        json_object_del(message, names[i]);
    }
    if (text.length) buffer_append_string(&text, "\n\n");
    return add_content(message, &text, true);
}

/* Equal ids stay equal. */
static bool shorten_id(json_t *object, const char *key) {
    static const char alphabet[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    char digits[9];
    const ud_text id = text_of_json(json_object_get(object, key));
    if (id.length == sizeof digits && strspn(id.data, alphabet) == id.length) return true;
    uint64_t hash = 0;
    for (size_t i = 0; i < id.length; i++) hash = random_at(hash, (uint8_t)id.data[i]);
    for (size_t i = 0; i < sizeof digits; i++, hash /= strlen(alphabet))
        digits[i] = alphabet[hash % strlen(alphabet)];
    return json_object_set_new(object, key, json_stringn(digits, sizeof digits)) == 0;
}

static bool adapt_message(json_t *message, const struct chat_habits *habits, const struct call_form *form) {
    const json_t *calls = json_object_get(message, "tool_calls");
    if (habits->needs_short_ids && has_role(message, "tool")) return shorten_id(message, "tool_call_id");
    /* Some templates take an empty list for a turn of calls. */
    if (calls && !json_array_size(calls)) return json_object_del(message, "tool_calls") == 0;
    if (!calls) return true;
    if (!habits->shows_calls)
        return move_calls_into_content(message, form ? form : call_form_named("qwen", NULL));
    for (size_t i = 0; habits->needs_short_ids && i < json_array_size(calls); i++)
        if (!shorten_id(json_array_get(calls, i), "id")) return false;
    return habits->shows_thought_beside_text || !json_string_length(json_object_get(message, "content")) ||
           move_thought_into_content(message);
}

/* ---- Turns ---- */

/* Past the tool results that start at `at`. */
static size_t end_of_results(const json_t *messages, size_t at) {
    while (has_role(json_array_get(messages, at), "tool")) at++;
    return at;
}

/* An object from each call's id to the place of a result that answers it. */
static json_t *index_results(const json_t *messages, size_t first, size_t end) {
    json_t *places = json_object();
    for (size_t at = first; places && at < end; at++) {
        const ud_text id = text_of_json(json_object_get(json_array_get(messages, at), "tool_call_id"));
        if (json_object_setn_new(places, id.data, id.length, json_integer((json_int_t)at)) == 0) continue;
        json_decref(places);
        places = NULL;
    }
    return places;
}

/* Makes a turn of each call, followed by its result. Results that are placed become null in `messages`. */
static bool split_turn(json_t *messages, size_t at, json_t *out) {
    json_t *message = json_array_get(messages, at), *calls = json_object_get(message, "tool_calls");
    const size_t end = end_of_results(messages, at + 1);
    json_t *places = index_results(messages, at + 1, end);
    const bool by_id = json_object_size(places) == end - at - 1;
    bool ok = places != NULL;
    for (size_t i = 0; ok && i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        json_t *turn =
            i ? json_pack("{ss ss}", "role", "assistant", "content", "") : json_object_clone(message);
        ok = json_array_append_new(out, turn) == 0 &&
             json_object_set_new(turn, "tool_calls", json_pack("[O]", call)) == 0;

        const ud_text id = text_of_json(json_object_get(call, "id"));
        const size_t place =
            by_id ? (size_t)json_integer_value(json_object_getn(places, id.data, id.length)) : at + 1 + i;
        if (ok && place > at && place < end && json_is_object(json_array_get(messages, place)))
            ok = json_array_append(out, json_array_get(messages, place)) == 0 &&
                 json_array_set_new(messages, place, json_null()) == 0;
    }
    json_decref(places);
    return ok;
}

static bool split_turns(json_t *messages, json_t *out) {
    for (size_t at = 0; at < json_array_size(messages); at++) {
        json_t *message = json_array_get(messages, at);
        if (json_array_size(json_object_get(message, "tool_calls")) > 1
                ? !split_turn(messages, at, out)
                : json_is_object(message) && json_array_append(out, message) != 0)
            return false;
    }
    return true;
}

/* A run of results becomes one message of the user's, since templates may insist that roles alternate. Its
 * images follow the text. */
static json_t *join_results(const json_t *messages, size_t first, size_t end) {
    struct buffer text = {0};
    json_t *media = json_array();
    for (size_t at = first; at < end; at++) {
        const json_t *content = json_object_get(json_array_get(messages, at), "content");
        buffer_printf(&text, "%s<tool_response>\n", at > first ? "\n" : "");
        append_content(&text, content);
        buffer_append_string(&text, "\n</tool_response>");
        for (size_t i = 0; i < json_array_size(content); i++)
            if (!json_object_get(json_array_get(content, i), "text"))
                text.failed |= json_array_append(media, json_array_get(content, i)) != 0;
    }
    json_t *message = json_pack("{ss so}", "role", "user", "content",
                                json_array_size(media) ? json_incref(media) : json_string(""));
    json_decref(media);
    if (add_content(message, &text, true)) return message;
    json_decref(message);
    return NULL;
}

static bool give_results_to_user(json_t *messages, json_t *out) {
    for (size_t at = 0, end; at < json_array_size(messages); at = MAX(end, at + 1)) {
        end = end_of_results(messages, at);
        json_t *message =
            end > at ? join_results(messages, at, end) : json_incref(json_array_get(messages, at));
        if (json_array_append_new(out, message) != 0) return false;
    }
    return true;
}

static bool rebuild(json_t *messages, bool (*build)(json_t *messages, json_t *out)) {
    json_t *out = json_array();
    const bool ok = out && build(messages, out) && json_array_clear(messages) == 0 &&
                    json_array_extend(messages, out) == 0;
    json_decref(out);
    return ok;
}

bool tool_history_adapt(struct chat_input *input, const struct chat_habits *habits,
                        const struct call_form *form, bool may_call, ud_error *error) {
    json_t *messages = input->messages;
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(messages); i++)
        ok = adapt_message(json_array_get(messages, i), habits, form);
    ok =
        ok && (!habits->shows_calls || habits->shows_several_calls || rebuild(messages, split_turns)) &&
        (habits->shows_results || rebuild(messages, give_results_to_user)) &&
        (!may_call || !habits->needs_full_tools || complete_tools(input->tools)) &&
        (!may_call || habits->shows_tools || describe_tools(json_array_get(messages, 0), input->tools, form));
    if (may_call && !habits->shows_tools) input->tools = NULL;
    return ok || FAIL_MEMORY(error, "the conversation");
}
