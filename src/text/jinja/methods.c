/* Python's methods. Those that we lack are listed too, because a method hides a key of its name. */
#include "text/jinja/builtin.h"
#include "text/jinja/evaluate.h"
#include "text/jinja/string_ops.h"

/* ---- Strings ---- */

static struct value strip(const struct call *call) {
    return jinja_strip(call->run, call->self, call->arg[0], call->variant);
}

static struct value split(const struct call *call) {
    return jinja_split(call->run, call->self, call->arg[0], jinja_integer_argument(call, 1, -1),
                       call->variant);
}

static struct value split_lines(const struct call *call) {
    return jinja_split_lines(call->run, call->self, jinja_truth(call->arg[0]));
}

static struct value partition(const struct call *call) {
    struct run *run = call->run;
    struct value separator = jinja_string_of(run, call->arg[0]), nothing = jinja_cut(run, call->self, 0, 0);
    struct value halves = jinja_split(run, call->self, separator, 1, call->variant);
    bool found = halves.count == 2;
    struct list parts = {0};
    jinja_push(run, &parts, found || call->variant == SIDE_START ? halves.items[0] : nothing);
    jinja_push(run, &parts, found ? separator : nothing);
    jinja_push(run, &parts, found || call->variant == SIDE_END ? halves.items[found] : nothing);
    return jinja_list(VALUE_TUPLE, parts);
}

static struct value replace(const struct call *call) {
    return jinja_replace(call->run, call->self, call->arg[0], call->arg[1],
                         jinja_integer_argument(call, 2, -1));
}

static struct value join(const struct call *call) {
    return jinja_join(call->run, call->self, call->arg[0]);
}

static struct value format(const struct call *call) {
    return jinja_format_braces(call->run, call->self, call->given);
}

static struct value change_case(const struct call *call) {
    return jinja_change_case(call->run, call->self, call->variant);
}

static struct value pad(const struct call *call) {
    return jinja_pad(call->run, call->self, jinja_integer_of(call->run, call->arg[0]),
                     jinja_or(call->arg[1], jinja_ascii(" ")), call->variant);
}

static struct value zero_fill(const struct call *call) {
    struct run *run = call->run;
    struct value string = call->self;
    size_t sign = string.size && (*string.text == '+' || *string.text == '-');
    int64_t width = jinja_integer_of(run, call->arg[0]);
    if (width <= string.count) return string;
    struct value digits = jinja_cut(run, string, sign, string.size);
    return jinja_operate(run, OP_ADD, jinja_cut(run, string, 0, sign),
                         jinja_pad(run, digits, width - (int64_t)sign, jinja_ascii("0"), SIDE_START));
}

/* The part between the optional second and third arguments, and its first index. False if it is past the end.
 */
static bool find_window(const struct call *call, struct value *window, int64_t *first) {
    int64_t count = call->self.count, start = jinja_integer_argument(call, 1, 0);
    int64_t end = jinja_integer_argument(call, 2, count);
    *first = start < 0 ? MAX(start + count, 0) : start;
    *window = jinja_slice(call->run, call->self, call->arg[1], call->arg[2], JINJA_NONE);
    return *first <= (end < 0 ? MAX(end + count, 0) : MIN(end, count));
}

static bool has_affix(struct run *run, struct value string, struct value affix, int side) {
    jinja_charge_bytes(run, jinja_string_of(run, affix).size);
    return affix.size <= string.size &&
           memcmp(string.text + (side == SIDE_END ? string.size - affix.size : 0), affix.text, affix.size) ==
               0;
}

static struct value has_any_affix(const struct call *call) {
    struct value window, choices = call->arg[0];
    int64_t first;
    bool inside = find_window(call, &window, &first);
    if (choices.kind != VALUE_TUPLE)
        choices = (struct value){.kind = VALUE_TUPLE, .count = 1, .items = call->arg};
    for (size_t i = 0; i < choices.count; i++)
        if (has_affix(call->run, window, choices.items[i], call->variant) && inside) return jinja_bool(true);
    return jinja_bool(false);
}

static struct value remove_affix(const struct call *call) {
    struct value string = call->self;
    size_t size = has_affix(call->run, string, call->arg[0], call->variant) ? call->arg[0].size : 0;
    return call->variant == SIDE_START ? jinja_cut(call->run, string, size, string.size)
                                       : jinja_cut(call->run, string, 0, string.size - size);
}

static struct value find(const struct call *call) {
    struct value window;
    int64_t first;
    bool inside = find_window(call, &window, &first);
    size_t at = call->variant == SIDE_START ? jinja_find(call->run, window, 0, call->arg[0])
                                            : jinja_find_last(call->run, window, window.size, call->arg[0]);
    return jinja_int(!inside || at == JINJA_NOT_FOUND ? -1
                                                      : first + jinja_cut(call->run, window, 0, at).count);
}

static struct value find_or_fail(const struct call *call) {
    struct value index = find(call);
    if (index.integer < 0)
        jinja_fail(call->run, "the string does not contain '%.*s'", JINJA_QUOTE(call->arg[0]));
    return index;
}

static struct value count_parts(const struct call *call) {
    struct value window, part = jinja_string_of(call->run, call->arg[0]);
    int64_t first, count = 0;
    if (!find_window(call, &window, &first)) return jinja_int(0);
    if (part.size == 0) return jinja_int(window.count + 1);
    for (size_t at = 0; (at = jinja_find(call->run, window, at, part)) != JINJA_NOT_FOUND; at += part.size)
        count++;
    return jinja_int(count);
}

static struct value is_all(const struct call *call) {
    jinja_charge(call->run, call->self.count);
    for (size_t at = 0; at < call->self.size;)
        if (!(jinja_classes_of(jinja_next_code(call->self, &at)) & call->variant)) return jinja_bool(false);
    return jinja_bool(call->self.count || call->variant == CLASS_ASCII || call->variant == CLASS_PRINTABLE);
}

static struct value has_only_case(const struct call *call) {
    return jinja_bool(jinja_has_only_case(call->run, call->self, call->variant));
}

const struct builtin jinja_string_methods[] = {
    {"strip", strip, {"chars"}, .variant = SIDE_BOTH},
    {"lstrip", strip, {"chars"}, .variant = SIDE_START},
    {"rstrip", strip, {"chars"}, .variant = SIDE_END},
    {"split", split, {"sep", "maxsplit"}, .variant = SIDE_START},
    {"rsplit", split, {"sep", "maxsplit"}, .variant = SIDE_END},
    {"splitlines", split_lines, {"keepends"}, .required = 0},
    {"partition", partition, {"sep"}, 1, .variant = SIDE_START},
    {"rpartition", partition, {"sep"}, 1, .variant = SIDE_END},
    {"startswith", has_any_affix, {"prefix", "start", "end"}, 1, .variant = SIDE_START},
    {"endswith", has_any_affix, {"suffix", "start", "end"}, 1, .variant = SIDE_END},
    {"removeprefix", remove_affix, {"prefix"}, 1, .variant = SIDE_START},
    {"removesuffix", remove_affix, {"suffix"}, 1, .variant = SIDE_END},
    {"replace", replace, {"old", "new", "count"}, .required = 2},
    {"join", join, {"iterable"}, .required = 1},
    {"format", format, .flags = BUILTIN_VARIADIC},
    {"find", find, {"sub", "start", "end"}, 1, .variant = SIDE_START},
    {"rfind", find, {"sub", "start", "end"}, 1, .variant = SIDE_END},
    {"index", find_or_fail, {"sub", "start", "end"}, 1, .variant = SIDE_START},
    {"rindex", find_or_fail, {"sub", "start", "end"}, 1, .variant = SIDE_END},
    {"count", count_parts, {"sub", "start", "end"}, .required = 1},
    {"lower", change_case, .variant = CASING_LOWER},
    {"upper", change_case, .variant = CASING_UPPER},
    {"capitalize", change_case, .variant = CASING_CAPITALIZE},
    {"title", change_case, .variant = CASING_TITLE},
    {"center", pad, {"width", "fillchar"}, 1, .variant = SIDE_BOTH},
    {"ljust", pad, {"width", "fillchar"}, 1, .variant = SIDE_END},
    {"rjust", pad, {"width", "fillchar"}, 1, .variant = SIDE_START},
    {"zfill", zero_fill, {"width"}, .required = 1},
    {"isspace", is_all, .variant = CLASS_SPACE},
    {"isalpha", is_all, .variant = CLASS_LETTER},
    {"isalnum", is_all, .variant = CLASS_ALPHANUMERIC},
    {"isdecimal", is_all, .variant = CLASS_DIGIT},
    {"isdigit", is_all, .variant = CLASS_DIGIT},
    {"isascii", is_all, .variant = CLASS_ASCII},
    {"isprintable", is_all, .variant = CLASS_PRINTABLE},
    {"islower", has_only_case, .variant = CLASS_LOWER},
    {"isupper", has_only_case, .variant = CLASS_UPPER},
    {.name = "casefold"},
    {.name = "encode"},
    {.name = "expandtabs"},
    {.name = "format_map"},
    {.name = "isidentifier"},
    {.name = "isnumeric"},
    {.name = "istitle"},
    {.name = "maketrans"},
    {.name = "swapcase"},
    {.name = "translate"},
    {0},
};

/* ---- Lists and dicts ---- */

static struct value copy(const struct call *call) {
    return call->self;
}

static struct value count_items(const struct call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count; i++)
        count += jinja_equal(call->run, call->self.items[i], call->arg[0]);
    return jinja_int(count);
}

static struct value find_item(const struct call *call) {
    struct value window;
    int64_t first;
    find_window(call, &window, &first);
    for (uint32_t i = 0; i < window.count; i++)
        if (jinja_equal(call->run, window.items[i], call->arg[0])) return jinja_int(first + i);
    jinja_fail(call->run, "the list does not contain the item");
}

const struct builtin jinja_list_methods[] = {
    {"count", count_items, {"value"}, .required = 1},
    {"index", find_item, {"value", "start", "stop"}, .required = 1},
    {"copy", copy, .required = 0},
    {"append", .flags = BUILTIN_MUTATES},
    {"clear", .flags = BUILTIN_MUTATES},
    {"extend", .flags = BUILTIN_MUTATES},
    {"insert", .flags = BUILTIN_MUTATES},
    {"pop", .flags = BUILTIN_MUTATES},
    {"remove", .flags = BUILTIN_MUTATES},
    {"reverse", .flags = BUILTIN_MUTATES},
    {"sort", .flags = BUILTIN_MUTATES},
    {0},
};

static struct value get(const struct call *call) {
    const struct value *found = jinja_dict_find(call->run, call->self.dict, call->arg[0]);
    return found ? *found : jinja_or(call->arg[1], JINJA_NONE);
}

static struct value view(const struct call *call) {
    return jinja_dict_view(call->run, call->self.dict, call->variant);
}

const struct builtin jinja_dict_methods[] = {
    {"get", get, {"key", "default"}, .required = 1},
    {"items", view, .variant = VALUE_ITEMS},
    {"keys", view, .variant = VALUE_KEYS},
    {"values", view, .variant = VALUE_VALUES},
    {"copy", copy, .required = 0},
    {"clear", .flags = BUILTIN_MUTATES},
    {"pop", .flags = BUILTIN_MUTATES},
    {"popitem", .flags = BUILTIN_MUTATES},
    {"setdefault", .flags = BUILTIN_MUTATES},
    {"update", .flags = BUILTIN_MUTATES},
    {.name = "fromkeys"},
    {0},
};

/* ---- Loops ---- */

static struct value cycle(const struct call *call) {
    return jinja_loop_cycle(call->run, call->self.loop, call->given->positional);
}

static struct value changed(const struct call *call) {
    return jinja_bool(jinja_loop_changed(call->run, call->self.loop, call->given->positional));
}

const struct builtin jinja_loop_methods[] = {
    {"cycle", cycle, .flags = BUILTIN_VARIADIC},
    {"changed", changed, .flags = BUILTIN_VARIADIC},
    {0},
};
