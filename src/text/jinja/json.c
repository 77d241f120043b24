/* Python's json.dumps, byte for byte: models were trained on its spacing and its numbers. */
#include <math.h>

#include "text/jinja/string_ops.h"

static void write_value(struct run *run, struct value value, const struct json_style *style, int level);

static void write_escape(struct run *run, int32_t code) {
    static const char letters['\\' + 1] = {
        ['"'] = '"', ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    if (code >= 0 && code <= '\\' && letters[code])
        jinja_write(run, (char[]){'\\', letters[code]}, 2);
    else if (code < 0x10000)
        jinja_printf(run, "\\u%04x", (unsigned)code);
    else
        jinja_printf(run, "\\u%04x\\u%04x", 0xD7C0u + (code >> 10), 0xDC00u + (code & 0x3FF));
}

static void write_string(struct run *run, struct value string, bool ensure_ascii) {
    jinja_write_string(run, "\"");
    size_t copied = 0;
    for (size_t at = 0; at < string.size;) {
        uint8_t byte = (uint8_t)string.text[at];
        if (byte >= ' ' && byte != '"' && byte != '\\' && (byte <= '~' || !ensure_ascii)) {
            at++;
            continue;
        }
        jinja_write(run, string.text + copied, at - copied);
        write_escape(run, jinja_next_code(string, &at));
        copied = at;
    }
    jinja_write(run, string.text + copied, string.size - copied);
    jinja_write_string(run, "\"");
}

static void write_scalar(struct run *run, struct value value) {
    jinja_expect(run, value, KINDS_NUMBER | KIND(NONE), "a value that JSON can hold");
    if (value.kind == VALUE_NONE)
        jinja_write_string(run, "null");
    else if (value.kind == VALUE_BOOL)
        jinja_write_string(run, value.integer ? "true" : "false");
    else if (value.kind == VALUE_FLOAT && !isfinite(value.real))
        jinja_write_string(run, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
    else
        jinja_write_repr(run, value);
}

static void write_key(struct run *run, struct value key, const struct json_style *style) {
    if (key.kind == VALUE_STRING) {
        write_string(run, key, style->ensure_ascii);
    } else {
        jinja_write_string(run, "\"");
        write_scalar(run, key);
        jinja_write_string(run, "\"");
    }
    jinja_write_str(run, style->key_separator);
}

static void start_line(struct run *run, const struct json_style *style, int level) {
    if (style->indent.kind == VALUE_ABSENT) return;
    jinja_write_string(run, "\n");
    jinja_write_repeated(run, style->indent.text, style->indent.size, level);
}

static void write_container(struct run *run, struct value container, const struct json_style *style,
                            int level) {
    bool is_object = container.kind == VALUE_DICT;
    struct value members = jinja_iterate(run, container);
    if (is_object && style->sort_keys)
        members = jinja_list(VALUE_LIST, jinja_sort(run, jinja_collect(run, members), members.items, false));

    jinja_write_string(run, is_object ? "{" : "[");
    for (size_t i = 0; i < members.count; i++) {
        struct value member = members.items[i];
        if (i) jinja_write_str(run, style->item_separator);
        start_line(run, style, level + 1);
        if (is_object) write_key(run, member, style);
        write_value(run, is_object ? jinja_get_item(run, container, member) : member, style, level + 1);
    }
    if (members.count) start_line(run, style, level);
    jinja_write_string(run, is_object ? "}" : "]");
}

static void write_value(struct run *run, struct value value, const struct json_style *style, int level) {
    jinja_enter(run);
    if (value.kind == VALUE_STRING)
        write_string(run, value, style->ensure_ascii);
    else if (jinja_is(value, KINDS_ARRAY | KIND(DICT)))
        write_container(run, value, style, level);
    else
        write_scalar(run, value);
    jinja_leave(run);
}

void jinja_write_json(struct run *run, struct value value, const struct json_style *style) {
    write_value(run, value, style, 0);
}
