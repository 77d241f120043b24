/* Renders templates for the Python tests. Each line of stdin is a JSON request, and gets a line of stdout.
 *
 *     {"source": JINJA, "variables": {...}}                          the language alone
 *     {"folder": PATH, "choice": CHOICE, "inputs": [CHAT_INPUT...]}  a model's chat template
 *
 * A result is {"text": ...} or {"error": ..., "status": ...}. A chat template that loads gives
 * {"takes_parts": ..., "results": [...]}. */
#include <stdio.h>
#include <stdlib.h>

#include "text/chat_template.h"
#include "text/jinja/jinja.h"

static json_t *failure(const ud_error *error) {
    return json_pack("{ss si}", "error", error->message, "status", (int)error->status);
}

static json_t *result(bool ok, struct buffer *text, const ud_error *error) {
    json_t *reply = ok ? json_pack("{ss%}", "text", buffer_string(text), text->length) : failure(error);
    buffer_free(text);
    return reply;
}

static json_t *render_source(const json_t *source, const json_t *variables) {
    ud_error error;
    struct buffer text = {0};
    struct jinja_template *template =
        jinja_compile(json_string_value(source), json_string_length(source), &error);
    bool ok = template && jinja_render(template, variables, JINJA_LIMITS, &text, &error);
    jinja_free(template);
    return result(ok, &text, &error);
}

static json_t *render_chat(const struct chat_template *template, const json_t *fields) {
    struct chat_input input = {
        .messages = json_object_get(fields, "messages"),
        .tools = json_object_get(fields, "tools"),
        .variables = json_object_get(fields, "variables"),
        .add_generation_prompt = json_is_true(json_object_get(fields, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_object_get(fields, "continue_final_message")),
    };
    ud_error error;
    struct buffer prompt = {0};
    return result(chat_template_render(template, &input, &prompt, &error), &prompt, &error);
}

static json_t *render_chats(const json_t *request) {
    ud_error error;
    struct chat_template *template =
        chat_template_load(json_string_value(json_object_get(request, "folder")),
                           json_string_value(json_object_get(request, "choice")), &error);
    if (!template) return failure(&error);
    json_t *results = json_array(), *inputs = json_object_get(request, "inputs");
    for (size_t i = 0; i < json_array_size(inputs); i++)
        json_array_append_new(results, render_chat(template, json_array_get(inputs, i)));
    json_t *reply =
        json_pack("{sb so}", "takes_parts", chat_template_takes_parts(template), "results", results);
    chat_template_free(template);
    return reply;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    bool ok = true;
    while (ok && getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL),
               *source = json_object_get(request, "source");
        json_t *reply = !request ? NULL
                        : source ? render_source(source, json_object_get(request, "variables"))
                                 : render_chats(request);
        ok = reply && json_dumpf(reply, stdout, 0) == 0 && putchar('\n') != EOF;
        json_decref(reply);
        json_decref(request);
    }
    free(line);
    return ok ? 0 : 1;
}
