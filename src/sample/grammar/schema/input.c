#include "sample/grammar/schema/input.h"

#include <math.h>

#include "base/buffer.h"
#include "base/json_text.h"
#include "sample/grammar/schema/schema.h"

enum {
    MAX_SOURCE_BYTES = 2 << 20,
    MAX_PATTERN_WHITESPACE = 128, /* cuts off a pattern such as \s* */
    MAX_POINTER_STEPS = 24,       /* in a message */
    MAX_NAME_BYTES = 64,          /* in a message */
};

/* One space, or a new line and its indentation: every usual layout, and little room to ramble. */
static const char DEFAULT_WHITESPACE[] = " ?|(\\r?\\n){1,2}[ \\t]{0,64}";

grammar_expr schema_blanks(struct grammar_builder *builder, uint32_t max) {
    static const struct code_range blanks[] = {{'\t', '\n'}, {'\r', '\r'}, {' ', ' '}};
    return grammar_repeat(builder, grammar_class(builder, blanks, COUNT_OF(blanks), false), 0, max);
}

grammar_expr schema_whitespace(struct grammar_builder *builder) {
    const struct schema_options *given = grammar_context(builder);
    const struct schema_options options = given ? *given : (struct schema_options){0};
    const char *pattern = options.whitespace_pattern;
    bool counted = options.max_whitespace_count > 0;
    uint32_t longest = counted ? (uint32_t)options.max_whitespace_count : MAX_PATTERN_WHITESPACE;
    if (options.disable_any_whitespace) return GRAMMAR_EMPTY;
    if ((!pattern || !*pattern) && counted) return schema_blanks(builder, longest);
    if (!pattern || !*pattern)
        return grammar_regex(builder, schema_c_text(DEFAULT_WHITESPACE), (struct regex_options){0});

    grammar_expr wanted = grammar_regex(builder, schema_c_text(pattern), (struct regex_options){0});
    grammar_expr blanks = schema_blanks(builder, GRAMMAR_UNBOUNDED);
    /* \s is wider than JSON's whitespace, so a pattern is cut down to that, and refused if none is left. */
    if (grammar_both(builder, wanted, blanks) == GRAMMAR_NOTHING && !grammar_failed(builder))
        grammar_fail(builder, UD_ERR_INVALID, "it matches no run of spaces, tabs and line breaks");
    if (grammar_failed(builder)) {
        error_prefix(grammar_error(builder), "the whitespace pattern");
        return GRAMMAR_NOTHING;
    }
    return grammar_optional(builder, grammar_both(builder, wanted, schema_blanks(builder, longest)));
}

json_t *schema_parse(struct grammar_builder *builder, ud_text text) {
    if (grammar_failed(builder)) return NULL;
    if (text.length > MAX_SOURCE_BYTES) {
        grammar_fail(builder, UD_ERR_INVALID, "it has %zu bytes, and the limit is %d", text.length,
                     MAX_SOURCE_BYTES);
        return NULL;
    }
    if (text.length >= 3 && memcmp(text.data, "\xEF\xBB\xBF", 3) == 0) text.data += 3, text.length -= 3;
    json_error_t problem;
    json_t *json =
        json_parse(text.length ? text.data : "", text.length, JSON_ALLOW_NUL | JSON_DECODE_ANY, &problem);
    if (!json && json_lacked_memory(&problem))
        error_set_memory(grammar_error(builder), "a schema");
    else if (!json && json_error_code(&problem) == json_error_numeric_overflow)
        grammar_fail(builder, UD_ERR_INVALID,
                     "the number at byte %d is out of range: an integer must fit 64 bits with a sign, and "
                     "any other number a double",
                     problem.position);
    else if (!json)
        grammar_fail(builder, UD_ERR_INVALID, "not valid JSON at byte %d: %s", problem.position,
                     problem.text);
    return json;
}

bool schema_count(const json_t *value, uint32_t *count) {
    double number = json_number_value(value);
    if (!json_is_number(value) || number < 0 || number != floor(number)) return false;
    *count = (uint32_t)MIN(number, (double)(GRAMMAR_UNBOUNDED - 1));
    return true;
}

/* ---- Messages ---- */

static void write_pointer(struct buffer *pointer, const struct json_place *place, int steps) {
    if (!place || steps == 0) {
        buffer_append_string(pointer, place ? "#/..." : "#");
        return;
    }
    write_pointer(pointer, place->parent, steps - 1);
    if (!place->key) {
        buffer_printf(pointer, "/%zu", place->index);
        return;
    }
    buffer_append_byte(pointer, '/');
    for (size_t i = 0; place->key[i] && i < MAX_NAME_BYTES; i++) {
        if (place->key[i] == '~' || place->key[i] == '/')
            buffer_append_string(pointer, place->key[i] == '~' ? "~0" : "~1");
        else
            buffer_append_byte(pointer, place->key[i]);
    }
}

void schema_blame(struct grammar_builder *builder, const struct json_place *place, const char *kind,
                  const char *name) {
    struct buffer pointer = {0};
    write_pointer(&pointer, place, MAX_POINTER_STEPS);
    error_prefix(grammar_error(builder), "%s \"%.*s\" at %.600s", kind, MAX_NAME_BYTES, name,
                 buffer_string(&pointer));
    buffer_free(&pointer);
}

bool schema_reject(struct grammar_builder *builder, ud_status status, const struct json_place *place,
                   const char *kind, const char *name, const char *reason) {
    if (grammar_failed(builder)) return false;
    grammar_fail(builder, status, "%s", reason);
    schema_blame(builder, place, kind, name);
    return false;
}
