/* Takes replies apart for the Python tests. Each line of stdin is a JSON request, and gets a line of stdout.
 *
 *     {"text": ..., "calls": PARSER, "tools": [...], "thoughts": PARSER, "thinks": ..., "keeps_thoughts":
 * ..., "cuts": [[OFFSET...]...], "unfinished": ...}
 *
 * The result is the parts of the whole text, with "differ": the lists of cuts that give other parts. With
 * {"template": FILE}, it is the names of the forms that the template is found to have. */
#include <stdio.h>
#include <stdlib.h>

#include "text/chat_template.h"
#include "text/reply/habits.h"
#include "text/reply/parser.h"

static json_t *string_of(const struct buffer *text) {
    return json_stringn_nocheck(buffer_string(text), text->length);
}

static json_t *parse(const struct reply_syntax *syntax, ud_text text, const json_t *cuts, bool is_last) {
    struct reply_parser *parser = reply_parser_new(syntax);
    if (!parser) return NULL;
    size_t at = 0;
    for (size_t i = 0; i < json_array_size(cuts); i++) {
        const size_t cut = (size_t)json_integer_value(json_array_get(cuts, i));
        reply_parser_push(parser, (ud_text){text.data + at, cut - at}, false);
        at = cut;
    }
    const bool ok = reply_parser_push(parser, (ud_text){text.data + at, text.length - at}, is_last);
    const struct reply_parts *parts = reply_parser_parts(parser);
    json_t *calls = json_array();
    for (size_t i = 0; i < parts->call_count; i++)
        json_array_append_new(calls, json_pack("[oo]", string_of(&parts->calls[i].name),
                                               string_of(&parts->calls[i].arguments)));
    json_t *result = json_pack("{so so so sb}", "thought", string_of(&parts->thought), "text",
                               string_of(&parts->text), "calls", calls, "ok", ok);
    reply_parser_free(parser);
    return result;
}

static json_t *parse_all(const json_t *request) {
    ud_error error;
    json_t *tools = tool_set_new(json_object_get(request, "tools"), &error);
    if (!tools) return json_pack("{ss}", "error", error.message);
    const struct reply_syntax syntax = {
        .thoughts = thought_form_named(text_of_json(json_object_get(request, "thoughts")).data),
        .start = json_is_true(json_object_get(request, "thinks")) ? REPLY_THINKS : REPLY_MAY_THINK,
        .keeps_thoughts = json_is_true(json_object_get(request, "keeps_thoughts")),
        .calls = call_form_named(text_of_json(json_object_get(request, "calls")).data, NULL),
        .tools = tools};
    const ud_text text = text_of_json(json_object_get(request, "text"));
    const bool is_last = !json_is_true(json_object_get(request, "unfinished"));
    json_t *whole = parse(&syntax, text, NULL, is_last), *differ = json_array(),
           *cuts = json_object_get(request, "cuts");
    for (size_t i = 0; i < json_array_size(cuts); i++) {
        json_t *parts = parse(&syntax, text, json_array_get(cuts, i), is_last);
        if (!json_equal(parts, whole)) json_array_append(differ, json_array_get(cuts, i));
        json_decref(parts);
    }
    json_object_set_new(whole, "differ", differ);
    json_decref(tools);
    return whole;
}

static json_t *find_forms(const char *path) {
    ud_error error;
    json_t *config = json_pack("{ss ss}", "bos_token", "<s>", "eos_token", "</s>");
    struct chat_template *template = chat_template_build(config, path, &error);
    json_decref(config);
    if (!template) return json_pack("{ss}", "error", error.message);
    const struct chat_habits *habits = chat_template_habits(template);
    json_t *forms = json_pack("{ss? ss?}", "calls", habits->calls ? habits->calls->parser : NULL, "thoughts",
                              habits->thoughts ? habits->thoughts->parser : NULL);
    chat_template_free(template);
    return forms;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    bool ok = true;
    while (ok && getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL);
        const char *path = json_string_value(json_object_get(request, "template"));
        json_t *reply = !request ? NULL : path ? find_forms(path) : parse_all(request);
        ok = reply && json_dumpf(reply, stdout, 0) == 0 && putchar('\n') != EOF;
        json_decref(reply);
        json_decref(request);
    }
    free(line);
    return ok ? 0 : 1;
}
