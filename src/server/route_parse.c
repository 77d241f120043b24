/* /parse_function_call and /separate_reasoning, which take apart a text that the client already has. */
#include <string.h>

#include "server/bodies.h"
#include "server/conversation.h"
#include "server/emit.h"
#include "server/routes.h"
#include "text/reply/parser.h"

struct given {
    json_t *text, *tools, *parser;
    bool return_blocks;
};

static const struct field call_fields[] = {
    FIELD(struct given, "text", FIELD_STRING, text),
    FIELD(struct given, "tools", FIELD_LIST, tools),
    FIELD(struct given, "tool_call_parser", FIELD_STRING, parser),
    {0},
};

static const struct field thought_fields[] = {
    FIELD(struct given, "text", FIELD_STRING, text),
    FIELD(struct given, "reasoning_parser", FIELD_STRING, parser),
    FIELD(struct given, "return_blocks", FIELD_BOOL, return_blocks),
    {0},
};

const struct field *const parse_function_call_tables[] = {call_fields, NULL};
const struct field *const separate_reasoning_tables[] = {thought_fields, NULL};

/* The canonical name of the parser that the request names, or else the server's flag. */
static json_t *read_given(struct call *call, const struct field *fields, const struct flag *flag,
                          const char *fallback, struct given *given, ud_error *error) {
    if (!fields_read(fields, call->body, given, NULL, error)) return NULL;
    if (!given->text) {
        field_mismatch("text", "a string", NULL, error);
        return NULL;
    }
    json_t *name = flag_parse(flag, given->parser ? json_string_value(given->parser) : fallback, error);
    if (!name && strncmp(error->message, "--", 2) == 0)
        error_set(error, error->status, "%s", error->message + 2);
    return name;
}

/* Those of no model, if it has no template. */
static const struct chat_habits *habits_of(const struct call *call) {
    static const struct chat_habits none;
    ud_error ignored;
    const struct chat_habits *habits = conversation_habits(call, &ignored);
    return habits ? habits : &none;
}

static bool answer(struct call *call, const struct reply_syntax *syntax, const json_t *text,
                   void (*write)(const struct reply_parts *parts, struct buffer *out), ud_error *error) {
    struct reply_parser *parser = reply_parser_new(syntax);
    const bool ok = parser && reply_parser_push(parser, text_of_json(text), true);
    if (ok) write(reply_parser_parts(parser), &call->reply);
    reply_parser_free(parser);
    return ok || FAIL_MEMORY(error, "the reply");
}

static void write_member(const char *before, const struct buffer *text, struct buffer *out) {
    emit(out, before);
    emit_string(out, text->data, text->length);
}

static void write_calls(const struct reply_parts *parts, struct buffer *out) {
    write_member("{\"normal_text\":", &parts->text, out);
    emit(out, ",\"calls\":[");
    for (size_t i = 0; i < parts->call_count; i++) {
        buffer_printf(out, "%s{\"tool_index\":%zu", i ? "," : "", i);
        write_member(",\"name\":", &parts->calls[i].name, out);
        write_member(",\"parameters\":", &parts->calls[i].arguments, out);
        emit(out, "}");
    }
    emit(out, "]}");
}

static void open_thought(const struct reply_parts *parts, struct buffer *out) {
    write_member("{\"reasoning_text\":", &parts->thought, out);
    write_member(",\"text\":", &parts->text, out);
}

static void write_thought(const struct reply_parts *parts, struct buffer *out) {
    open_thought(parts, out);
    emit(out, "}");
}

static void write_blocks(const struct reply_parts *parts, struct buffer *out) {
    open_thought(parts, out);
    emit(out, ",\"reasoning_blocks\":[");
    if (parts->thought.length) write_member("", &parts->thought, out);
    write_member("],\"text_blocks\":[", &parts->text, out);
    emit(out, "],\"blocks\":[");
    if (parts->thought.length) {
        write_member("{\"type\":\"reasoning\",\"text\":", &parts->thought, out);
        emit(out, "},");
    }
    write_member("{\"type\":\"text\",\"text\":", &parts->text, out);
    emit(out, "}]}");
}

bool route_parse_function_call(struct call *call, ud_error *error) {
    static const struct flag flag = {"tool_call_parser", .type = FLAG_CHOICE, .choices = TOOL_CALL_PARSERS};
    struct given given = {0};
    json_t *name =
        read_given(call, call_fields, &flag, call->service->settings->tool_call_parser, &given, error);
    json_t *tools = name ? tool_set_new(given.tools, error) : NULL;
    struct reply_syntax syntax = {.tools = tools};
    if (tools) syntax.calls = chat_habits_calls(habits_of(call), json_string_value(name));
    const bool ok = tools &&
                    (syntax.calls || FAIL(error, UD_ERR_INVALID, "tool_call_parser must name a parser")) &&
                    answer(call, &syntax, given.text, write_calls, error);
    json_decref(tools);
    json_decref(name);
    return ok;
}

bool route_separate_reasoning(struct call *call, ud_error *error) {
    static const struct flag flag = {"reasoning_parser", .type = FLAG_CHOICE, .choices = REASONING_PARSERS};
    struct given given = {0};
    json_t *name =
        read_given(call, thought_fields, &flag, call->service->settings->reasoning_parser, &given, error);
    if (!name) return false;
    const struct thought_form *form = chat_habits_thoughts(habits_of(call), json_string_value(name));
    json_decref(name);
    if (!form) return FAIL(error, UD_ERR_INVALID, "reasoning_parser must name a parser");
    const struct reply_syntax syntax = {.thoughts = form,
                                        .start = form->starts_open ? REPLY_THINKS : REPLY_MAY_THINK};
    return answer(call, &syntax, given.text, given.return_blocks ? write_blocks : write_thought, error);
}
