/* Filters of many values. Where jinja2 gives a generator these do too, though they fill it at once: a
 * template can tell, because a generator has no length, is always true and can be read only once. */
#include "text/jinja/builtin.h"
#include "text/jinja/evaluate.h"
#include "text/jinja/string_ops.h"

static struct value path_step(struct value part) {
    enum { MAX_DIGITS = 18 };
    int64_t index = 0;
    if (part.size == 0 || part.size > MAX_DIGITS) return part;
    for (size_t i = 0; i < part.size; i++) {
        if (part.text[i] < '0' || part.text[i] > '9') return part;
        index = index * 10 + part.text[i] - '0';
    }
    return jinja_int(index);
}

/* The keys that an `attribute` argument such as "function.name" or "0" stands for. */
static struct list path_of(struct run *run, struct value attribute) {
    struct list path = {0};
    if (attribute.kind == VALUE_STRING) {
        struct value parts = jinja_split(run, attribute, jinja_ascii("."), -1, SIDE_START);
        for (size_t i = 0; i < parts.count; i++) jinja_push(run, &path, path_step(parts.items[i]));
    } else if (!jinja_is(attribute, KINDS_NOTHING)) {
        jinja_push(run, &path, attribute);
    }
    return path;
}

/* Replaces each item with its attribute. */
static struct list pluck(struct run *run, struct list items, struct value attribute, struct value fallback) {
    struct list path = path_of(run, attribute);
    jinja_charge(run, items.count * path.count);
    for (size_t i = 0; i < items.count; i++) {
        for (size_t step = 0; step < path.count; step++) {
            items.items[i] = jinja_get_item(run, items.items[i], path.items[step]);
            if (items.items[i].kind == VALUE_UNDEFINED && !jinja_is(fallback, KINDS_NOTHING))
                items.items[i] = fallback;
        }
    }
    return items;
}

/* What the items are compared by. */
static struct list keys_of(struct run *run, struct list items, struct value attribute,
                           struct value case_sensitive) {
    struct list keys = pluck(run, jinja_collect(run, jinja_list(VALUE_LIST, items)), attribute, JINJA_NONE);
    for (size_t i = 0; i < keys.count && !jinja_truth(case_sensitive); i++)
        if (keys.items[i].kind == VALUE_STRING)
            keys.items[i] = jinja_change_case(run, keys.items[i], CASING_LOWER);
    return keys;
}

static struct value length(const struct call *call) {
    if (call->self.kind == VALUE_LOOP)
        return jinja_loop_attribute(call->run, call->self.loop, jinja_ascii("length"));
    return jinja_int(jinja_expect(call->run, call->self, KINDS_SIZED, "something with a length").count);
}

static struct value to_list(const struct call *call) {
    if (call->self.kind == VALUE_LIST) return call->self;
    return jinja_list(VALUE_LIST, jinja_collect(call->run, call->self));
}

static struct value item_at_side(const struct call *call) {
    struct value source = call->self;
    bool first = call->variant == SIDE_START;
    if (source.kind == VALUE_STRING) return jinja_get_item(call->run, source, jinja_int(first ? 0 : -1));
    if (!first) jinja_expect(call->run, source, KINDS_SIZED, "something with a last item");
    struct value sequence = jinja_iterate(call->run, source);
    if (sequence.count == 0) return jinja_undefined(jinja_ascii(first ? "first" : "last"));
    if (source.kind == VALUE_GENERATOR)
        *source.rest = jinja_slice(call->run, sequence, jinja_int(1), JINJA_NONE, JINJA_NONE);
    return jinja_at(sequence, first ? 0 : sequence.count - 1);
}

static struct value reverse(const struct call *call) {
    struct value source = call->self.kind == VALUE_STRING ? call->self : to_list(call);
    struct value reversed = jinja_slice(call->run, source, JINJA_NONE, JINJA_NONE, jinja_int(-1));
    if (jinja_is(call->self, KIND(STRING) | KIND(GENERATOR))) return reversed;
    return jinja_generator(call->run, jinja_collect(call->run, reversed));
}

static struct value join(const struct call *call) {
    struct run *run = call->run;
    struct list items = pluck(run, jinja_collect(run, call->self), call->arg[1], JINJA_NONE);
    size_t begin = jinja_begin_text(run);
    for (size_t i = 0; i < items.count; i++) {
        if (i) jinja_write_str(run, jinja_or(call->arg[0], jinja_ascii("")));
        jinja_write_str(run, items.items[i]);
    }
    return jinja_end_text(run, begin);
}

static struct value sum(const struct call *call) {
    struct list items = pluck(call->run, jinja_collect(call->run, call->self), call->arg[0], JINJA_NONE);
    struct value total = jinja_or(call->arg[1], jinja_int(0));
    if (total.kind == VALUE_STRING) jinja_fail(call->run, "'sum' does not add strings; use 'join'");
    for (size_t i = 0; i < items.count; i++) total = jinja_operate(call->run, OP_ADD, total, items.items[i]);
    return total;
}

static struct list pairs_of(const struct call *call) {
    const struct dict *dict = jinja_expect(call->run, call->self, KIND(DICT), "a dict").dict;
    return jinja_collect(call->run, jinja_dict_view(call->run, dict, VALUE_ITEMS));
}

static struct value dict_items(const struct call *call) {
    return jinja_generator(call->run, call->self.kind == VALUE_UNDEFINED ? (struct list){0} : pairs_of(call));
}

static struct value sort_dict(const struct call *call) {
    struct run *run = call->run;
    struct value by = jinja_string_of(run, jinja_or(call->arg[1], jinja_ascii("key")));
    if (!jinja_spells(by, "key") && !jinja_spells(by, "value"))
        jinja_fail(run, "'dictsort' sorts by key or by value");
    struct list pairs = pairs_of(call),
                keys = keys_of(run, pairs, jinja_int(jinja_spells(by, "value")), call->arg[0]);
    return jinja_list(VALUE_LIST, jinja_sort(run, pairs, keys.items, jinja_truth(call->arg[2])));
}

/* An item's key is a list, with one entry for each attribute in "a,b". */
static struct value sort(const struct call *call) {
    struct run *run = call->run;
    struct value attributes = {.kind = VALUE_LIST, .count = 1, .items = &call->arg[2]};
    if (call->arg[2].kind == VALUE_STRING)
        attributes = jinja_split(run, call->arg[2], jinja_ascii(","), -1, SIDE_START);
    struct list items = jinja_collect(run, call->self), keys = {0};
    size_t width = attributes.count;
    struct value *table = jinja_allocate(run, items.count * width, sizeof *table);
    for (size_t column = 0; column < width; column++) {
        struct list cells = keys_of(run, items, attributes.items[column], call->arg[1]);
        for (size_t i = 0; i < items.count; i++) table[i * width + column] = cells.items[i];
    }
    for (size_t i = 0; i < items.count; i++)
        jinja_push(run, &keys,
                   jinja_list(VALUE_LIST, (struct list){.items = table + i * width, .count = width}));
    return jinja_list(VALUE_LIST, jinja_sort(run, items, keys.items, jinja_truth(call->arg[0])));
}

static struct value unique(const struct call *call) {
    struct run *run = call->run;
    struct list items = jinja_collect(run, call->self),
                keys = keys_of(run, items, call->arg[1], call->arg[0]), kept = {0};
    struct dict seen = {0};
    for (size_t i = 0; i < items.count; i++) {
        jinja_dict_set(run, &seen, keys.items[i], JINJA_NONE);
        if (seen.count > kept.count) jinja_push(run, &kept, items.items[i]);
    }
    return jinja_generator(run, kept);
}

static struct value extreme(const struct call *call) {
    struct run *run = call->run;
    struct list items = jinja_collect(run, call->self),
                keys = keys_of(run, items, call->arg[1], call->arg[0]);
    if (items.count == 0) return jinja_undefined(jinja_ascii(call->variant == ORDER_LESS ? "min" : "max"));
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++)
        if (jinja_order(run, keys.items[i], keys.items[best]) == call->variant) best = i;
    return items.items[best];
}

static struct value batch(const struct call *call) {
    struct run *run = call->run;
    int64_t size = jinja_integer_of(run, call->arg[0]);
    if (size < 1) jinja_fail(run, "the size of a batch must be positive");
    struct value sequence = jinja_iterate(run, call->self);
    struct list rows = {0};
    for (size_t at = 0; at < sequence.count;) {
        struct list row = {0};
        while (row.count < (size_t)size && (at < sequence.count || !jinja_is(call->arg[1], KINDS_NOTHING)))
            jinja_push(run, &row, at < sequence.count ? jinja_at(sequence, at++) : call->arg[1]);
        jinja_push(run, &rows, jinja_list(VALUE_LIST, row));
    }
    return jinja_generator(run, rows);
}

/* Replaces each item with the result of the filter or test that the argument at `index` names. */
static struct list apply_named(const struct call *call, struct list items, enum builtin_family family,
                               size_t index) {
    struct arguments rest = *call->given;
    if (index >= rest.positional.count) jinja_fail(call->run, "'map' needs a filter's name or an attribute");
    struct value name = rest.positional.items[index];
    rest.positional.items += index + 1;
    rest.positional.count -= index + 1;
    const struct builtin *builtin = items.count ? jinja_require_builtin(call->run, family, name) : NULL;
    for (size_t i = 0; i < items.count; i++)
        items.items[i] = jinja_call_builtin(call->run, builtin, items.items[i], &rest);
    return items;
}

static struct value map(const struct call *call) {
    struct run *run = call->run;
    if (!jinja_truth(call->self)) return jinja_generator(run, (struct list){0});
    struct list items = jinja_collect(run, call->self);
    const struct dict *keywords = &call->given->keywords;
    const struct value *attribute = jinja_dict_find(run, keywords, jinja_ascii("attribute"));
    if (!attribute || call->given->positional.count)
        return jinja_generator(run, apply_named(call, items, FAMILY_FILTER, 0));
    const struct value *fallback = jinja_dict_find(run, keywords, jinja_ascii("default"));
    if (keywords->count > (fallback ? 2u : 1u))
        jinja_fail(run, "'map' takes only 'default' beside 'attribute'");
    return jinja_generator(run, pluck(run, items, *attribute, fallback ? *fallback : JINJA_NONE));
}

enum { KEEP_FAILING = 0, KEEP_PASSING = 1, BY_ATTRIBUTE = 2 };

static struct value choose(const struct call *call) {
    struct run *run = call->run;
    struct list kept = {0}, given = call->given->positional;
    if (!jinja_truth(call->self)) return jinja_generator(run, kept);
    struct value sequence = jinja_iterate(run, call->self);
    struct list verdicts = jinja_collect(run, sequence);
    size_t test_index = 0;
    if (call->variant & BY_ATTRIBUTE) {
        if (given.count == 0) jinja_fail(run, "the attribute to select by is missing");
        verdicts = pluck(run, verdicts, given.items[test_index++], JINJA_NONE);
    }
    if (test_index < given.count) verdicts = apply_named(call, verdicts, FAMILY_TEST, test_index);
    for (size_t i = 0; i < verdicts.count; i++)
        if (jinja_truth(verdicts.items[i]) == (call->variant & KEEP_PASSING))
            jinja_push(run, &kept, jinja_at(sequence, i));
    return jinja_generator(run, kept);
}

const struct builtin jinja_sequence_filters[] = {
    {"length", length, .required = 0},
    {"count", length, .required = 0},
    {"list", to_list, .required = 0},
    {"first", item_at_side, .variant = SIDE_START},
    {"last", item_at_side, .variant = SIDE_END},
    {"reverse", reverse, .required = 0},
    {"join", join, {"d", "attribute"}, .required = 0},
    {"sum", sum, {"attribute", "start"}, .required = 0},
    {"items", dict_items, .required = 0},
    {"dictsort", sort_dict, {"case_sensitive", "by", "reverse"}, .required = 0},
    {"sort", sort, {"reverse", "case_sensitive", "attribute"}, .required = 0},
    {"unique", unique, {"case_sensitive", "attribute"}, .required = 0},
    {"min", extreme, {"case_sensitive", "attribute"}, .variant = ORDER_LESS},
    {"max", extreme, {"case_sensitive", "attribute"}, .variant = ORDER_GREATER},
    {"batch", batch, {"linecount", "fill_with"}, .required = 1},
    {"map", map, .flags = BUILTIN_VARIADIC},
    {"select", choose, .variant = KEEP_PASSING, .flags = BUILTIN_VARIADIC},
    {"reject", choose, .variant = KEEP_FAILING, .flags = BUILTIN_VARIADIC},
    {"selectattr", choose, .variant = KEEP_PASSING | BY_ATTRIBUTE, .flags = BUILTIN_VARIADIC},
    {"rejectattr", choose, .variant = KEEP_FAILING | BY_ATTRIBUTE, .flags = BUILTIN_VARIADIC},
    {.name = "groupby"},
    {.name = "random"},
    {.name = "slice"},
    {0},
};
