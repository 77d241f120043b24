/* The steps that read a call. Until its tool is known and its arguments begin, a call is held back, and may
 * turn out to be text. From then on its arguments pass through as they come. */
#include "text/reply/state.h"

#include "base/json_text.h"

static reply_step read_head, read_member, read_arguments, read_json, read_end, read_next;

bool reply_skip_spaces(struct reply_parser *parser) {
    while (parser->at < parser->input.length && marker_is_space(parser->input.data[parser->at])) parser->at++;
    return parser->at < parser->input.length || parser->has_ended;
}

static bool go_to(struct reply_parser *parser, reply_step *step) {
    parser->step = step;
    return true;
}

/* ---- The life of a call ---- */

static bool begin_call(struct reply_parser *parser, const struct call_form *form, size_t opening_length) {
    parser->call = (struct call_state){.form = form, .start = parser->at};
    parser->at += opening_length;
    return go_to(parser, form->body == BODY_OBJECT ? read_member : read_head);
}

enum marker_verdict reply_open_call(struct reply_parser *parser) {
    const bool is_first = !parser->has_text && !parser->parts.call_count;
    for (const struct call_form *form = parser->family; form && form < parser->family + parser->family_size;
         form++) {
        struct marker_match match;
        const enum marker_verdict verdict =
            reply_match_any(parser, form->opens + (form->is_bare && !is_first), &match);
        if (verdict == MARKER_YES) begin_call(parser, form, match.length);
        if (verdict != MARKER_NO) return verdict;
    }
    return MARKER_NO;
}

static bool name_call(struct reply_parser *parser, ud_text name) {
    parser->call.name_start = (size_t)(name.data - parser->input.data);
    parser->call.name_length = name.length;
    parser->call.tool = tool_set_find(parser->syntax.tools, name);
    return parser->call.tool != NULL;
}

static bool announce(struct reply_parser *parser) {
    struct reply_parts *parts = &parser->parts;
    if (!ARRAY_RESERVE(parts->calls, parts->call_capacity, parts->call_count + 1)) return false;
    struct reply_call *call = &parts->calls[parts->call_count++];
    *call = (struct reply_call){0};
    buffer_append(&call->name, parser->input.data + parser->call.name_start, parser->call.name_length);
    parser->call.is_announced = parser->follows_marker = true;
    return !call->name.failed;
}

void reply_add_arguments(struct reply_parser *parser, const char *bytes, size_t length) {
    if (!parser->call.is_announced && !announce(parser)) parser->failed = true;
    if (parser->failed) return;
    struct buffer *arguments = &parser->parts.calls[parser->parts.call_count - 1].arguments;
    buffer_append(arguments, bytes, length);
    parser->failed = arguments->failed;
}

bool reply_end_call(struct reply_parser *parser) {
    return go_to(parser, read_end);
}

bool reply_give_up_call(struct reply_parser *parser) {
    if (parser->call.is_announced) {
        parser->at = parser->call.start;
        return reply_end_call(parser);
    }
    parser->step = reply_read_text;
    reply_keep_text(parser, parser->call.start);
    return true;
}

/* A model may leave out any of the markers that follow the arguments. */
static bool read_end(struct reply_parser *parser) {
    struct marker_match match;
    if (!reply_skip_spaces(parser)) return false;
    const enum marker_verdict verdict = reply_match(parser, parser->call.form->end, &match);
    if (verdict == MARKER_YES) parser->at += match.length;
    return verdict != MARKER_MAYBE && go_to(parser, read_next);
}

static bool read_next(struct reply_parser *parser) {
    const struct call_form *form = parser->call.form;
    struct marker_match match;
    if (!reply_skip_spaces(parser)) return false;
    enum marker_verdict verdict = reply_match(parser, form->next, &match);
    if (verdict == MARKER_YES) return begin_call(parser, form, match.length);
    if (verdict == MARKER_NO) verdict = reply_match(parser, form->close, &match);
    if (verdict == MARKER_YES) parser->at += match.length;
    return verdict != MARKER_MAYBE && go_to(parser, reply_read_text);
}

/* ---- Arguments as JSON ---- */

/* Follows only strings and brackets. True once the value is complete. */
static bool scan_json(struct json_scan *scan, char byte) {
    if (scan->escaped)
        scan->escaped = false;
    else if (byte == '"')
        scan->in_string = !scan->in_string;
    else if (scan->in_string)
        scan->escaped = byte == '\\';
    else if (byte == '{' || byte == '[')
        scan->depth++;
    else if (byte == '}' || byte == ']')
        scan->depth--;
    return !scan->in_string && scan->depth == 0;
}

/* Outside a string, the marker that follows a call ends it even if a bracket is missing. */
static enum marker_verdict match_interruption(const struct reply_parser *parser) {
    const struct call_form *form = parser->call.form;
    struct marker_match match;
    if (parser->at == parser->input.length) return parser->has_ended ? MARKER_YES : MARKER_MAYBE;
    if (parser->call.scan.in_string || marker_is_space(parser->input.data[parser->at])) return MARKER_NO;
    return *form->end ? reply_match(parser, form->end, &match)
                      : reply_match_any(parser, form->opens + form->is_bare, &match);
}

static bool read_json(struct reply_parser *parser) {
    struct call_state *call = &parser->call;
    const size_t start = parser->at;
    enum marker_verdict interruption = MARKER_NO;
    bool is_complete = false;
    while (!is_complete && (interruption = match_interruption(parser)) == MARKER_NO)
        is_complete = scan_json(&call->scan, parser->input.data[parser->at++]);

    if (call->is_announced) {
        reply_add_arguments(parser, parser->input.data + start, parser->at - start);
        call->start = parser->at;
    }
    if (!is_complete) return interruption == MARKER_YES && reply_give_up_call(parser);
    call->value_end = parser->at;
    return go_to(parser, call->form->body == BODY_OBJECT ? read_member : read_end);
}

/* Where the arguments should begin. Inside an object they may come before the name, or as a string. */
static bool read_arguments(struct reply_parser *parser) {
    struct call_state *call = &parser->call;
    const bool in_object = call->form->body == BODY_OBJECT;
    if (!reply_skip_spaces(parser)) return false;
    const char first = parser->input.data[parser->at];
    if (first == '{' || (first == '"' && in_object)) {
        if (first == '{' && call->tool) reply_add_arguments(parser, "", 0);
        call->value_start = parser->at;
        return go_to(parser, read_json);
    }

    struct marker_match match;
    const char *none = in_object ? "null" : call->form->end;
    const enum marker_verdict verdict = *none ? reply_match(parser, none, &match) : MARKER_NO;
    if (verdict != MARKER_YES) return verdict == MARKER_NO && reply_give_up_call(parser);
    parser->at += match.length;
    if (!in_object) reply_add_arguments(parser, "{}", 2);
    return go_to(parser, in_object ? read_member : read_next);
}

/* ---- A name, then the arguments ---- */

static bool read_head(struct reply_parser *parser) {
    const struct call_form *form = parser->call.form;
    struct marker_match match;
    if (!reply_skip_spaces(parser)) return false;
    const enum marker_verdict verdict = reply_match_any(parser, form->heads, &match);
    if (verdict == MARKER_MAYBE) return false;
    if (verdict == MARKER_NO || !name_call(parser, match.capture)) return reply_give_up_call(parser);
    parser->at += match.length;
    return go_to(parser, form->body == BODY_TAGS ? reply_read_parameters : read_arguments);
}

/* ---- An object that holds both ---- */

/* Announces a call whose arguments were held back, or left out. */
static bool release_arguments(struct reply_parser *parser) {
    const struct call_state *call = &parser->call;
    ud_text arguments = {parser->input.data + call->value_start, call->value_end - call->value_start};
    json_t *string = NULL;
    if (arguments.length && *arguments.data == '"') {
        json_error_t problem;
        string = json_parse(arguments.data, arguments.length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
        parser->failed = !string && json_lacked_memory(&problem);
        if (!string) return false;
        arguments = text_of_json(string);
    }
    if (!arguments.length) arguments = (ud_text){"{}", 2};
    reply_add_arguments(parser, arguments.data, arguments.length);
    json_decref(string);
    return true;
}

enum member { MEMBER_NAME, MEMBER_ARGUMENTS, MEMBER_IGNORED, MEMBER_COMMA, MEMBER_END };

#define KEY(key) "\"" key "\" : "

/* Any other key would be lost, so an object that has one is not a call. */
static const struct {
    const char *marker;
    enum member kind;
} members[] = {
    {KEY("name") "\"" MARK_NAME "\"", MEMBER_NAME},
    {KEY("arguments"), MEMBER_ARGUMENTS},
    {KEY("parameters"), MEMBER_ARGUMENTS},
    {KEY("type") "\"function\"", MEMBER_IGNORED},
    {KEY("id") "\"" MARK_ANY "\"", MEMBER_IGNORED},
    {",", MEMBER_COMMA},
    {"}", MEMBER_END},
};

static bool take_member(struct reply_parser *parser, enum member kind, const struct marker_match *match) {
    struct call_state *call = &parser->call;
    if ((kind == MEMBER_NAME && (call->tool || !name_call(parser, match->capture))) ||
        (kind == MEMBER_ARGUMENTS && call->has_arguments) || (kind == MEMBER_END && !call->tool))
        return reply_give_up_call(parser);

    const bool is_whole = kind == MEMBER_END || (kind == MEMBER_NAME && call->has_arguments);
    if (is_whole && !call->is_announced && !release_arguments(parser)) return reply_give_up_call(parser);
    parser->at += match->length;
    if (call->is_announced && kind != MEMBER_COMMA) call->start = parser->at;
    call->has_arguments |= kind == MEMBER_ARGUMENTS;
    return go_to(parser, kind == MEMBER_ARGUMENTS ? read_arguments
                         : kind == MEMBER_END     ? read_end
                                                  : read_member);
}

static bool read_member(struct reply_parser *parser) {
    if (!reply_skip_spaces(parser)) return false;
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        struct marker_match match;
        const enum marker_verdict verdict = reply_match(parser, members[i].marker, &match);
        if (verdict != MARKER_NO)
            return verdict == MARKER_YES && take_member(parser, members[i].kind, &match);
    }
    return reply_give_up_call(parser);
}
