/* Python's two ways to format: `'%5s' % x` and `'{:>5}'.format(x)`. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "text/jinja/string_ops.h"

enum { MAX_NUMBER_PRECISION = 100 };

/* How to lay out one field. */
struct layout {
    struct value fill;
    char align; /* '<', '>', '^', '=' for filling after the sign, or 0 */
    char sign;  /* what a positive number starts with, or 0 */
    char type;
    int64_t width, precision; /* -1 if not given */
};

struct scanner {
    struct run *run;
    struct value pattern;
    size_t at;
};

static bool next_is(const struct scanner *scanner, const char *choices) {
    const char *next = scanner->pattern.text + scanner->at;
    return scanner->at < scanner->pattern.size && *next && strchr(choices, *next);
}

/* Takes the next character if it is one of these, or gives 0. */
static char take(struct scanner *scanner, const char *choices) {
    return next_is(scanner, choices) ? scanner->pattern.text[scanner->at++] : 0;
}

static struct value take_until(struct scanner *scanner, const char *stops) {
    size_t begin = scanner->at;
    while (scanner->at < scanner->pattern.size && !next_is(scanner, stops)) scanner->at++;
    return jinja_string(scanner->run, scanner->pattern.text + begin, scanner->at - begin);
}

static int64_t take_number(struct scanner *scanner) {
    int64_t number = -1;
    for (char digit; (digit = take(scanner, "0123456789"));) {
        number = MAX(number, 0) * 10 + digit - '0';
        jinja_check_text_size(scanner->run, (size_t)number);
    }
    return number;
}

static void take_sizes(struct scanner *scanner, struct layout *layout) {
    layout->width = take_number(scanner);
    layout->precision = -1;
    if (!take(scanner, ".")) return;
    layout->precision = take_number(scanner);
    layout->precision = MAX(layout->precision, 0);
}

static _Noreturn void fail_pattern(const struct scanner *scanner) {
    jinja_fail(scanner->run, "the format '%.*s' is malformed or not supported",
               JINJA_QUOTE(scanner->pattern));
}

static void write_number(struct run *run, struct value number, const struct layout *layout) {
    if (layout->precision > MAX_NUMBER_PRECISION)
        jinja_fail(run, "a number's precision may be at most %d", MAX_NUMBER_PRECISION);
    double real = jinja_real_of(run, number);
    bool negative = signbit(real) && !isnan(real);
    if (negative || layout->sign) jinja_write(run, negative ? "-" : &layout->sign, 1);
    int precision = (int)layout->precision;
    if (!layout->type && number.kind == VALUE_FLOAT) {
        if (precision >= 0) jinja_fail(run, "a precision needs a type such as 'f' after it");
        jinja_write_repr(run, jinja_float(fabs(real)));
    } else if (!layout->type || strchr("dxXo", layout->type)) {
        uint64_t bits = (uint64_t)jinja_integer_of(run, number);
        char type = layout->type && layout->type != 'd' ? layout->type : 'u';
        jinja_printf(run, (char[]){'%', '.', '*', 'j', type, 0}, MAX(precision, 1),
                     (uintmax_t)(negative ? -bits : bits));
    } else {
        jinja_printf(run, (char[]){'%', '.', '*', layout->type, 0}, precision, fabs(real));
    }
}

static void write_field(struct run *run, struct value value, const struct layout *layout, bool escape) {
    bool is_text = layout->type == 's' || (!layout->type && !jinja_is(value, KINDS_NUMBER));
    struct value text = value;
    if (!is_text) {
        size_t begin = jinja_begin_text(run);
        write_number(run, value, layout);
        text = jinja_end_text(run, begin);
    } else if (layout->precision >= 0 && layout->precision < jinja_string_of(run, text).count) {
        text = jinja_substring(run, text, 0, layout->precision);
    }
    int64_t missing = layout->width - jinja_string_of(run, text).count;
    int align = layout->align ? layout->align : is_text ? '<' : '>';
    int64_t before = align == '<' ? 0 : align == '^' ? missing / 2 : missing;
    if (align == '=' && !is_text && !isalnum((unsigned char)text.text[0])) {
        jinja_write(run, text.text, 1);
        text = jinja_cut(run, text, 1, text.size);
    }
    jinja_write_repeated(run, layout->fill.text, layout->fill.size, before);
    jinja_write_str(run, escape ? jinja_escape(run, text) : text);
    jinja_write_repeated(run, layout->fill.text, layout->fill.size, missing - before);
}

/* `how` is 's' or 'r'. */
static struct value convert(struct run *run, struct value value, char how) {
    if (how == 's') return jinja_str(run, value);
    size_t begin = jinja_begin_text(run);
    jinja_write_repr(run, value);
    return jinja_end_text(run, begin);
}

static struct value finish(const struct scanner *scanner, size_t begin) {
    struct value result = jinja_end_text(scanner->run, begin);
    result.markup = scanner->pattern.markup;
    return result;
}

static void write_percent_field(struct scanner *scanner, struct value value) {
    struct run *run = scanner->run;
    struct layout layout = {.fill = jinja_ascii(" "), .align = '>'};
    bool zeros = false;
    for (char flag; (flag = take(scanner, "-+ 0"));) {
        if (flag == '-') layout.align = '<';
        if (flag == '+' || (flag == ' ' && !layout.sign)) layout.sign = flag;
        zeros = zeros || flag == '0';
    }
    take_sizes(scanner, &layout);
    char type = take(scanner, "srdixXoeEfFgG");
    if (!type) fail_pattern(scanner);
    layout.type = type == 'r' ? 's' : type == 'i' ? 'd' : type;
    if (layout.type == 's') {
        value = convert(run, value, type);
    } else if (zeros && layout.align == '>') {
        layout.align = '=';
        layout.fill = jinja_ascii("0");
    }
    if (layout.type == 'd' && value.kind == VALUE_FLOAT) value = jinja_truncate_real(run, value.real);
    write_field(run, value, &layout, scanner->pattern.markup);
}

static struct value named_value(struct run *run, const struct dict *dict, struct value name) {
    const struct value *found = jinja_dict_find(run, dict, name);
    if (!found) jinja_fail(run, "the format has no value for '%.*s'", JINJA_QUOTE(name));
    return *found;
}

static struct value numbered_value(struct run *run, const struct value *values, size_t count, size_t index) {
    if (index >= count) jinja_fail(run, "the format needs more than %zu values", count);
    return values[index];
}

struct value jinja_format_percent(struct run *run, struct value pattern, struct value operand) {
    struct scanner scanner = {run, pattern, 0};
    const struct value *values = operand.kind == VALUE_TUPLE ? operand.items : &operand;
    size_t count = operand.kind == VALUE_TUPLE ? operand.count : 1, used = 0, begin = jinja_begin_text(run);
    while (jinja_write_str(run, take_until(&scanner, "%")), take(&scanner, "%")) {
        if (take(&scanner, "%")) {
            jinja_write_string(run, "%");
        } else if (take(&scanner, "(")) {
            struct value name = take_until(&scanner, ")");
            if (!take(&scanner, ")")) fail_pattern(&scanner);
            jinja_expect(run, operand, KIND(DICT), "a dict of values to format");
            write_percent_field(&scanner, named_value(run, operand.dict, name));
        } else {
            write_percent_field(&scanner, numbered_value(run, values, count, used++));
        }
    }
    /* Python lets pass whatever might have been meant for names. */
    if (used < count && !jinja_is(operand, KIND(DICT) | KIND(LIST) | KIND(RANGE) | KIND(UNDEFINED)))
        jinja_fail(run, "the format uses only %zu of %zu values", used, count);
    return finish(&scanner, begin);
}

/* [[fill]align][sign][0][width][.precision][type] */
static struct layout read_layout(struct run *run, struct value spec, bool is_number) {
    struct scanner scanner = {run, spec, 0};
    jinja_next_code(spec, &scanner.at);
    struct layout layout = {.fill = jinja_string(run, spec.text, scanner.at)};
    layout.align = take(&scanner, "<>^=");
    bool has_fill = layout.align;
    if (!has_fill) {
        scanner.at = 0;
        layout.align = take(&scanner, "<>^=");
    }
    char sign = take(&scanner, "+- "), zeros = take(&scanner, "0");
    if (sign != '-') layout.sign = sign;
    if (!has_fill) layout.fill = jinja_ascii(zeros ? "0" : " ");
    if (zeros && is_number && !layout.align) layout.align = '=';
    take_sizes(&scanner, &layout);
    layout.type = take(&scanner, is_number ? "dxXoeEfFgG" : "s");
    if (scanner.at < spec.size) fail_pattern(&scanner);
    return layout;
}

/* A name or a number, then any .attributes and [items]. */
static struct value take_reference(struct scanner *scanner, const struct arguments *arguments, size_t *next) {
    struct run *run = scanner->run;
    int64_t index = take_number(scanner);
    struct value name = take_until(scanner, ".[!:}"), value;
    if (index >= 0 && name.size) fail_pattern(scanner);
    if (name.size)
        value = named_value(run, &arguments->keywords, name);
    else
        value = numbered_value(run, arguments->positional.items, arguments->positional.count,
                               index < 0 ? (*next)++ : (size_t)index);
    for (char opener; (opener = take(scanner, ".["));) {
        if (opener == '.') {
            value = jinja_get_attribute(run, value, take_until(scanner, ".[!:}"));
            continue;
        }
        index = take_number(scanner);
        value = jinja_get_item(run, value, index < 0 ? take_until(scanner, "]") : jinja_int(index));
        if (!take(scanner, "]")) fail_pattern(scanner);
    }
    return value;
}

static void write_brace_field(struct scanner *scanner, struct value value) {
    struct run *run = scanner->run;
    if (take(scanner, "!")) {
        char how = take(scanner, "sr");
        if (!how) fail_pattern(scanner);
        value = convert(run, value, how);
    }
    struct value spec = take(scanner, ":") ? take_until(scanner, "}") : jinja_ascii("");
    if (!take(scanner, "}")) fail_pattern(scanner);
    if (spec.size) {
        struct layout layout = read_layout(run, spec, jinja_is(value, KINDS_NUMBER));
        write_field(run, value, &layout, scanner->pattern.markup);
    } else {
        jinja_write_str(run, scanner->pattern.markup ? jinja_escape(run, value) : value);
    }
}

struct value jinja_format_braces(struct run *run, struct value pattern, const struct arguments *arguments) {
    struct scanner scanner = {run, pattern, 0};
    size_t next = 0, begin = jinja_begin_text(run);
    for (char brace; jinja_write_str(run, take_until(&scanner, "{}")), (brace = take(&scanner, "{}"));) {
        if (take(&scanner, brace == '{' ? "{" : "}"))
            jinja_write(run, &brace, 1);
        else if (brace == '{')
            write_brace_field(&scanner, take_reference(&scanner, arguments, &next));
        else
            fail_pattern(&scanner);
    }
    return finish(&scanner, begin);
}
