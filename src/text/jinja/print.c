/* Python's str and repr. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/string_ops.h"

enum { REAL_BYTES = 32 };

/* Whether some numeral with this many decimals, put in `text`, reads back as the number. */
static bool spell_real(char text[REAL_BYTES], double real, int decimals) {
    snprintf(text, REAL_BYTES, "%.*e", decimals, real);
    if (strtod(text, NULL) == real) return true;
    /* Above a power of two the gap is twice as wide, so the next numeral may do where the nearest does not.
     */
    char *last = strchr(text, 'e') - 1;
    if (*last == '9') return false;
    ++*last;
    return strtod(text, NULL) == real;
}

/* The fewest digits that read back as the same number, with an exponent only outside [1e-4, 1e16). */
static void write_real(struct run *run, double real) {
    enum { STEPS_PER_TRY = 30 };
    if (!isfinite(real)) {
        jinja_write_string(run, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    char text[REAL_BYTES];
    int decimals = 0;
    for (; !spell_real(text, real, decimals); decimals++) jinja_charge(run, STEPS_PER_TRY);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        jinja_write_string(run, text);
    else
        jinja_printf(run, "%.*f", MAX(decimals - exponent, 1), real);
}

void jinja_write_code_escape(struct run *run, int32_t code) {
    jinja_printf(run, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", (unsigned)code);
}

static void write_quoted(struct run *run, struct value string) {
    char quote =
        memchr(string.text, '\'', string.size) && !memchr(string.text, '"', string.size) ? '"' : '\'';
    if (string.markup) jinja_write_string(run, "Markup(");
    jinja_write(run, &quote, 1);
    for (size_t at = 0; at < string.size;) {
        int32_t code = jinja_next_code(string, &at);
        if (code == quote || code == '\\')
            jinja_write(run, (char[]){'\\', (char)code}, 2);
        else if (code == '\n' || code == '\r' || code == '\t')
            jinja_write_string(run, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
        else if (jinja_classes_of(code) & CLASS_PRINTABLE)
            jinja_write_code(run, code);
        else
            jinja_write_code_escape(run, code);
    }
    jinja_write(run, &quote, 1);
    if (string.markup) jinja_write_string(run, ")");
}

static void write_items(struct run *run, const char *open, struct value sequence, const char *close) {
    jinja_write_string(run, open);
    for (size_t i = 0; i < sequence.count; i++) {
        if (i) jinja_write_string(run, ", ");
        jinja_write_repr(run, sequence.items[i]);
    }
    jinja_write_string(run, close);
}

static void write_entries(struct run *run, const char *open, const struct dict *dict, const char *close) {
    jinja_write_string(run, open);
    for (size_t i = 0; i < dict->count; i++) {
        if (i) jinja_write_string(run, ", ");
        jinja_write_repr(run, dict->entries[i].key);
        jinja_write_string(run, ": ");
        jinja_write_repr(run, dict->entries[i].value);
    }
    jinja_write_string(run, close);
}

static void write_range(struct run *run, const struct range *range) {
    jinja_printf(run, "range(%" PRId64 ", %" PRId64, range->start, range->stop);
    if (range->step != 1) jinja_printf(run, ", %" PRId64, range->step);
    jinja_write_string(run, ")");
}

void jinja_write_repr(struct run *run, struct value value) {
    jinja_enter(run);
    switch (value.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: jinja_write_string(run, jinja_type_name(value)); break;
    case VALUE_BOOL: jinja_write_string(run, value.integer ? "True" : "False"); break;
    case VALUE_INT: jinja_printf(run, "%" PRId64, value.integer); break;
    case VALUE_FLOAT: write_real(run, value.real); break;
    case VALUE_STRING: write_quoted(run, value); break;
    case VALUE_LIST: write_items(run, "[", value, "]"); break;
    case VALUE_TUPLE: write_items(run, "(", value, value.count == 1 ? ",)" : ")"); break;
    case VALUE_RANGE: write_range(run, value.range); break;
    case VALUE_KEYS:
    case VALUE_VALUES:
    case VALUE_ITEMS:
        jinja_write_string(run, jinja_type_name(value));
        write_items(run, "([", value, "])");
        break;
    case VALUE_DICT: write_entries(run, "{", value.dict, "}"); break;
    case VALUE_NAMESPACE: write_entries(run, "<Namespace {", value.dict, "}>"); break;
    default: jinja_printf(run, "<%s>", jinja_type_name(value)); /* Python would add an address */
    }
    jinja_leave(run);
}

void jinja_write_str(struct run *run, struct value value) {
    if (value.kind == VALUE_STRING)
        jinja_write(run, value.text, value.size);
    else if (value.kind != VALUE_UNDEFINED)
        jinja_write_repr(run, value);
}

struct value jinja_str(struct run *run, struct value value) {
    if (value.kind == VALUE_STRING) return value;
    size_t begin = jinja_begin_text(run);
    jinja_write_str(run, value);
    return jinja_end_text(run, begin);
}

struct value jinja_escape(struct run *run, struct value value) {
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    if (value.markup) return value;
    value = jinja_str(run, value);
    for (size_t i = 0; i < COUNT_OF(entities); i++)
        value = jinja_replace(run, value, jinja_ascii(entities[i][0]), jinja_ascii(entities[i][1]), -1);
    value.markup = true;
    return value;
}
