/* Filters of one value: conversions, text and numbers. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/builtin.h"
#include "text/jinja/string_ops.h"

static struct value with_default(const struct call *call) {
    bool missing =
        call->self.kind == VALUE_UNDEFINED || (jinja_truth(call->arg[1]) && !jinja_truth(call->self));
    return missing ? jinja_or(call->arg[0], jinja_ascii("")) : call->self;
}

/* ---- Text ---- */

static struct value to_string(const struct call *call) {
    return jinja_str(call->run, call->self);
}

static struct value plain_string(struct run *run, struct value value) {
    value = jinja_str(run, value);
    value.markup = false;
    return value;
}

static struct value mark_safe(const struct call *call) {
    struct value string = to_string(call);
    string.markup = true;
    return string;
}

static struct value escape(const struct call *call) {
    return jinja_escape(call->run, call->variant ? plain_string(call->run, call->self) : call->self);
}

/* A string as it is, or a number of spaces. */
static struct value indentation(struct run *run, struct value width) {
    if (width.kind == VALUE_STRING) return width;
    return jinja_operate(run, OP_MULTIPLY, jinja_ascii(" "), jinja_int(jinja_integer_of(run, width)));
}

static struct value to_json(const struct call *call) {
    struct run *run = call->run;
    bool indented = !jinja_is(call->arg[1], KINDS_NOTHING);
    struct json_style style = {
        .ensure_ascii = jinja_truth(call->arg[0]),
        .indent = indented ? indentation(run, call->arg[1]) : JINJA_ABSENT,
        .item_separator = jinja_ascii(indented ? "," : ", "),
        .key_separator = jinja_ascii(": "),
        .sort_keys = jinja_truth(call->arg[3]),
    };
    if (!jinja_is(call->arg[2], KINDS_NOTHING)) {
        struct value separators = jinja_iterate(run, call->arg[2]);
        if (separators.count != 2) jinja_fail(run, "'tojson' needs two separators, not %u", separators.count);
        style.item_separator = jinja_string_of(run, jinja_at(separators, 0));
        style.key_separator = jinja_string_of(run, jinja_at(separators, 1));
    }
    size_t begin = jinja_begin_text(run);
    jinja_write_json(run, call->self, &style);
    return jinja_end_text(run, begin);
}

static struct value trim(const struct call *call) {
    return jinja_strip(call->run, to_string(call), call->arg[0], SIDE_BOTH);
}

static struct value change_case(const struct call *call) {
    return jinja_change_case(call->run, to_string(call), call->variant);
}

static bool parts_words(int32_t code) {
    return jinja_is_space(code) || code == '-' || code == '(' || code == '{' || code == '[' || code == '<';
}

/* Unlike str.title, this leaves the letter after an apostrophe or a digit small. */
static struct value title(const struct call *call) {
    struct run *run = call->run;
    struct value string = to_string(call);
    size_t begin = jinja_begin_text(run);
    for (size_t first = 0, end; first < string.size; first = end) {
        size_t rest = first;
        bool is_gap = parts_words(jinja_next_code(string, &rest));
        end = rest;
        for (size_t at = end; at < string.size && parts_words(jinja_next_code(string, &at)) == is_gap;)
            end = at;
        jinja_write_str(run, jinja_change_case(run, jinja_cut(run, string, first, rest), CASING_UPPER));
        jinja_write_str(run, jinja_change_case(run, jinja_cut(run, string, rest, end), CASING_LOWER));
    }
    return jinja_end_text(run, begin);
}

static struct value replace(const struct call *call) {
    struct run *run = call->run;
    return jinja_replace(run, plain_string(run, call->self), jinja_str(run, call->arg[0]),
                         jinja_str(run, call->arg[1]), jinja_integer_argument(call, 2, -1));
}

static struct value indent(const struct call *call) {
    struct run *run = call->run;
    struct value margin = indentation(run, jinja_or(call->arg[0], jinja_int(4)));
    struct value lines = jinja_split_lines(
        run, jinja_concatenate(run, jinja_string_of(run, call->self), jinja_ascii("\n")), false);
    size_t begin = jinja_begin_text(run);
    for (size_t i = 0; i < lines.count; i++) {
        if (i) jinja_write_string(run, "\n");
        if (i ? lines.items[i].size || jinja_truth(call->arg[2]) : jinja_truth(call->arg[1]))
            jinja_write_str(run, margin);
        jinja_write_str(run, lines.items[i]);
    }
    struct value indented = jinja_end_text(run, begin);
    indented.markup = call->self.markup;
    return indented;
}

static struct value center(const struct call *call) {
    return jinja_pad(call->run, to_string(call), jinja_integer_argument(call, 0, 80), jinja_ascii(" "),
                     SIDE_BOTH);
}

static struct value shorten(const struct call *call) {
    struct run *run = call->run;
    struct value end = jinja_string_of(run, jinja_or(call->arg[2], jinja_ascii("...")));
    int64_t length = jinja_integer_argument(call, 0, 255), leeway = jinja_integer_argument(call, 3, 5);
    if (length < end.count || leeway < 0)
        jinja_fail(run, "'truncate' needs room for its ending, and no negative leeway");
    if (jinja_expect(run, call->self, KINDS_SIZED, "a string").count - length <= leeway) return call->self;
    struct value kept = jinja_substring(run, jinja_string_of(run, call->self), 0, length - end.count);
    if (!jinja_truth(call->arg[1])) kept = jinja_split(run, kept, jinja_ascii(" "), 1, SIDE_END).items[0];
    return jinja_operate(run, OP_ADD, kept, end);
}

static struct value count_words(const struct call *call) {
    struct value string = to_string(call);
    int64_t count = 0;
    bool in_word = false;
    jinja_charge(call->run, string.count);
    for (size_t at = 0; at < string.size;) {
        int32_t code = jinja_next_code(string, &at);
        bool is_word = code == '_' || (jinja_classes_of(code) & CLASS_ALPHANUMERIC);
        count += is_word && !in_word;
        in_word = is_word;
    }
    return jinja_int(count);
}

static struct value format(const struct call *call) {
    const struct arguments *given = call->given;
    if (given->positional.count && given->keywords.count)
        jinja_fail(call->run, "'format' takes arguments by position or by name, not both");
    struct dict names = given->keywords;
    return jinja_format_percent(call->run, to_string(call),
                                names.count ? jinja_dict(&names)
                                            : jinja_list(VALUE_TUPLE, given->positional));
}

/* ---- Numbers ---- */

/* A numeral as a C string, without the white space around it and the underscores between its digits. */
static const char *numeral_of(struct run *run, struct value string) {
    string = jinja_strip(run, string, JINJA_NONE, SIDE_BOTH);
    if (memchr(string.text, '\0', string.size)) return "";
    size_t begin = jinja_begin_text(run);
    for (size_t i = 0; i < string.size; i++) {
        bool groups = string.text[i] == '_' && i > 0 && i + 1 < string.size &&
                      isxdigit((uint8_t)string.text[i - 1]) && isxdigit((uint8_t)string.text[i + 1]);
        if (!groups) jinja_write(run, &string.text[i], 1);
    }
    jinja_write(run, "", 1);
    return jinja_end_text(run, begin).text;
}

/* Absent if the value is not a number and does not spell one. */
static struct value read_real(struct run *run, struct value value) {
    jinja_require_defined(run, value);
    if (jinja_is(value, KINDS_NUMBER)) return jinja_float(jinja_real_of(run, value));
    if (value.kind != VALUE_STRING) return JINJA_ABSENT;
    const char *numeral = numeral_of(run, value);
    char *end;
    double real = strtod(numeral, &end);
    return *numeral && !*end && !strpbrk(numeral, "xX(") ? jinja_float(real) : JINJA_ABSENT;
}

static struct value read_integer(struct run *run, struct value string, int64_t base) {
    const char *numeral = numeral_of(run, string);
    int prefixed_base = jinja_base_of_prefix(numeral);
    if (base == 0) base = prefixed_base;
    if (base < 2 || base > 36) return JINJA_ABSENT;
    if (base == prefixed_base && base != 10) numeral += 2;
    char *end;
    errno = 0;
    long long integer = strtoll(numeral, &end, (int)base);
    if (!*numeral || *end) return JINJA_ABSENT;
    if (errno) jinja_fail(run, "%.*s does not fit in a 64-bit integer", JINJA_QUOTE(string));
    return jinja_int(integer);
}

static struct value to_float(const struct call *call) {
    return jinja_or(read_real(call->run, call->self), jinja_or(call->arg[0], jinja_float(0)));
}

static struct value to_int(const struct call *call) {
    if (jinja_is(call->self, KINDS_INTEGER)) return jinja_int(call->self.integer);
    if (call->self.kind == VALUE_STRING) {
        struct value integer = read_integer(call->run, call->self, jinja_integer_argument(call, 1, 10));
        if (integer.kind == VALUE_INT) return integer;
    }
    struct value real = read_real(call->run, call->self);
    if (real.kind == VALUE_ABSENT || !isfinite(real.real)) return jinja_or(call->arg[0], jinja_int(0));
    return jinja_truncate_real(call->run, real.real);
}

static struct value absolute(const struct call *call) {
    double real = jinja_real_of(call->run, call->self);
    return jinja_operate(call->run, OP_MULTIPLY, call->self, jinja_int(signbit(real) ? -1 : 1));
}

/* To the nearest, ties to even, judged on the exact value as printf does. */
static double round_to_places(double real, int64_t places) {
    enum { MAX_PLACES = 300 };
    if (places > MAX_PLACES || !isfinite(real)) return real;
    if (places < 0) {
        double unit = pow(10, (double)-MAX(places, -MAX_PLACES));
        return nearbyint(real / unit) * unit;
    }
    char text[2 * MAX_PLACES + 16];
    snprintf(text, sizeof text, "%.*f", (int)places, real);
    return strtod(text, NULL);
}

static struct value round_number(const struct call *call) {
    struct run *run = call->run;
    struct value method = jinja_string_of(run, jinja_or(call->arg[1], jinja_ascii("common")));
    double real = jinja_real_of(run, call->self);
    int64_t places = jinja_integer_argument(call, 0, 0);
    if (call->arg[0].kind == VALUE_NONE) return jinja_truncate_real(run, nearbyint(real));
    if (jinja_spells(method, "common")) {
        if (call->self.kind == VALUE_FLOAT) return jinja_float(round_to_places(real, places));
        return places < 0 ? jinja_truncate_real(run, round_to_places(real, places))
                          : jinja_int(call->self.integer);
    }
    bool up = jinja_spells(method, "ceil");
    if (!up && !jinja_spells(method, "floor"))
        jinja_fail(run, "the method of 'round' must be common, ceil or floor");
    double scale = pow(10, (double)places);
    return jinja_float(((up ? ceil(real * scale) : floor(real * scale)) + 0.0) / scale);
}

const struct builtin jinja_value_filters[] = {
    {"default", with_default, {"default_value", "boolean"}, .required = 0},
    {"d", with_default, {"default_value", "boolean"}, .required = 0},
    {"string", to_string, .required = 0},
    {"safe", mark_safe, .required = 0},
    {"escape", escape, .variant = false},
    {"e", escape, .variant = false},
    {"forceescape", escape, .variant = true},
    {"tojson", to_json, {"ensure_ascii", "indent", "separators", "sort_keys"}, .required = 0},
    {"trim", trim, {"chars"}, .required = 0},
    {"lower", change_case, .variant = CASING_LOWER},
    {"upper", change_case, .variant = CASING_UPPER},
    {"capitalize", change_case, .variant = CASING_CAPITALIZE},
    {"title", title, .required = 0},
    {"replace", replace, {"old", "new", "count"}, .required = 2},
    {"indent", indent, {"width", "first", "blank"}, .required = 0},
    {"center", center, {"width"}, .required = 0},
    {"truncate", shorten, {"length", "killwords", "end", "leeway"}, .required = 0},
    {"wordcount", count_words, .required = 0},
    {"format", format, .flags = BUILTIN_VARIADIC},
    {"int", to_int, {"default", "base"}, .required = 0},
    {"float", to_float, {"default"}, .required = 0},
    {"abs", absolute, .required = 0},
    {"round", round_number, {"precision", "method"}, .required = 0},
    {.name = "attr"},
    {.name = "filesizeformat"},
    {.name = "pprint"},
    {.name = "striptags"},
    {.name = "urlencode"},
    {.name = "urlize"},
    {.name = "wordwrap"},
    {.name = "xmlattr"},
    {0},
};
