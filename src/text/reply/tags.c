/* Turns <parameter=KEY>VALUE</parameter> into the members of a JSON object. A string is written bare there,
 * so only the tool's schema can tell "1" from 1. */
#include <stdio.h>
#include <string.h>

#include "base/json_text.h"
#include "text/jinja/jinja.h"
#include "text/reply/state.h"

#define VALUE_END "</parameter>"

static reply_step read_value_start, read_value;

static void add(struct reply_parser *parser, const char *json) {
    reply_add_arguments(parser, json, strlen(json));
}

static void add_escaped(struct reply_parser *parser, ud_text text) {
    static const char *const escapes['\\' + 1] = {
        ['"'] = "\\\"", ['\\'] = "\\\\", ['\n'] = "\\n", ['\r'] = "\\r", ['\t'] = "\\t"};
    for (size_t i = 0; i < text.length; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        char code[8];
        if (byte < COUNT_OF(escapes) && escapes[byte])
            add(parser, escapes[byte]);
        else if (byte < ' ')
            reply_add_arguments(parser, code, (size_t)snprintf(code, sizeof code, "\\u%04x", byte));
        else
            reply_add_arguments(parser, text.data + i, 1);
    }
}

bool reply_read_parameters(struct reply_parser *parser) {
    struct call_state *call = &parser->call;
    struct marker_match match;
    if (!reply_skip_spaces(parser)) return false;
    enum marker_verdict verdict = reply_match(parser, "<parameter=" MARK_ANY ">", &match);
    if (verdict == MARKER_YES) {
        add(parser, call->is_announced ? ", \"" : "{\"");
        add_escaped(parser, match.capture);
        add(parser, "\": ");
        call->kinds = tool_parameter_kinds(call->tool, match.capture);
        parser->at += match.length;
        parser->step = read_value_start;
        return true;
    }
    if (verdict == MARKER_NO)
        verdict = reply_match_any(parser, (const char *[]){"</function>", call->form->end, NULL}, &match);
    /* The object of a call that is broken off stays open, so that no client takes it for complete. */
    if (verdict != MARKER_YES) return verdict == MARKER_NO && reply_give_up_call(parser);
    add(parser, call->is_announced ? "}" : "{}");
    parser->at += match.length;
    return reply_end_call(parser);
}

/* ---- Values ---- */

/* What JSON, or Python, could mean by a value that starts with this byte. */
static unsigned kinds_starting_with(char byte) {
    if (marker_is_space(byte)) return PARAMETER_ANY;
    if (byte == '-' || (byte >= '0' && byte <= '9')) return PARAMETER_INTEGER | PARAMETER_FRACTION;
    if (byte == 't' || byte == 'T' || byte == 'f' || byte == 'F') return PARAMETER_BOOLEAN;
    if (byte == 'n' || byte == 'N') return PARAMETER_NULL;
    return byte == '[' ? PARAMETER_ARRAY : byte == '{' ? PARAMETER_OBJECT : 0;
}

/* The templates print these three as Python does. */
static ud_text translate_word(ud_text value) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (value.length == strlen(words[i][0]) && memcmp(value.data, words[i][0], value.length) == 0)
            return (ud_text){words[i][1], value.length};
    return value;
}

/* Where a string is not allowed either, JSON of the wrong type stays JSON. */
static bool is_json(struct reply_parser *parser, ud_text value) {
    json_error_t problem;
    json_t *parsed = json_parse(value.data, value.length,
                                JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
    parser->failed |= !parsed && json_lacked_memory(&problem);
    if (!parsed) return false;
    unsigned kinds = kinds_starting_with(*value.data);
    if (json_is_number(parsed))
        kinds = strspn(value.data, "-0123456789") >= value.length ? PARAMETER_INTEGER : PARAMETER_FRACTION;
    json_decref(parsed);
    return (parser->call.kinds & kinds) || !(parser->call.kinds & PARAMETER_STRING);
}

static void open_string(struct reply_parser *parser) {
    parser->call.kinds = PARAMETER_STRING;
    parser->call.scan.in_string = true;
    add(parser, "\"");
}

/* One line break after the tag is layout. */
static bool read_value_start(struct reply_parser *parser) {
    struct call_state *call = &parser->call;
    const size_t start = parser->at + (parser->input.data[parser->at] == '\n');
    if (start == parser->input.length && !parser->has_ended) return false;
    call->value_start = parser->at = start;
    const unsigned others = call->kinds & kinds_starting_with(parser->input.data[start]) & ~PARAMETER_STRING;
    if ((call->kinds & PARAMETER_STRING) && !others) open_string(parser);
    parser->step = read_value;
    return true;
}

/* The closing tag ends a value only before another tag of the call, so that a string may hold it. It takes
 * one line break with it. `*length` is what the end takes up. */
static enum marker_verdict match_value_end(const struct reply_parser *parser, size_t *length) {
    static const char *const ends[] = {VALUE_END " <parameter=", VALUE_END " </function>",
                                       VALUE_END " </tool_call>", "</function> </tool_call>"};
    const size_t skipped = parser->input.data[parser->at] == '\n';
    const ud_text rest = {parser->input.data + parser->at + skipped,
                          parser->input.length - parser->at - skipped};
    const bool has_tag = strncmp(rest.data, VALUE_END, strlen(VALUE_END)) == 0;
    *length = skipped + (has_tag ? strlen(VALUE_END) : 0);
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        struct marker_match match;
        const enum marker_verdict verdict = marker_match(ends[i], rest, &match);
        if (verdict == MARKER_YES || (verdict == MARKER_MAYBE && parser->has_ended && has_tag))
            return MARKER_YES;
        if (verdict == MARKER_MAYBE && !parser->has_ended) return MARKER_MAYBE;
    }
    return MARKER_NO;
}

static bool read_value(struct reply_parser *parser) {
    struct call_state *call = &parser->call;
    enum marker_verdict end = MARKER_NO;
    size_t end_length = 0;
    while (parser->at < parser->input.length && (end = match_value_end(parser, &end_length)) == MARKER_NO)
        parser->at++;
    const bool is_over = end == MARKER_YES || parser->has_ended;
    const ud_text value = {parser->input.data + call->value_start, parser->at - call->value_start};

    if (is_over && !call->scan.in_string) {
        const ud_text json = translate_word(jinja_trim(value, true, true));
        if (end == MARKER_YES && is_json(parser, json))
            reply_add_arguments(parser, json.data, json.length);
        else
            open_string(parser);
    }
    if (call->scan.in_string) {
        add_escaped(parser, value);
        call->value_start = parser->at;
    }
    if (!is_over) return false;

    if (end == MARKER_YES && call->scan.in_string) add(parser, "\"");
    if (end == MARKER_YES) parser->at += end_length;
    call->scan.in_string = false;
    call->start = parser->at;
    parser->step = reply_read_parameters;
    return true;
}
