/* Attributes, items and slices. */
#include "text/jinja/builtin.h"
#include "text/jinja/evaluate.h"
#include "text/jinja/string_ops.h"

static struct value find_key(struct run *run, const struct dict *dict, struct value key) {
    const struct value *found = jinja_is(key, KINDS_UNHASHABLE) ? NULL : jinja_dict_find(run, dict, key);
    return found ? *found : JINJA_ABSENT;
}

static struct value find_attribute(struct run *run, struct value object, struct value name) {
    if (object.kind == VALUE_NAMESPACE) return find_key(run, object.dict, name);
    const struct builtin *method = jinja_find_method(object, name);
    if (!method)
        return object.kind == VALUE_LOOP ? jinja_loop_attribute(run, object.loop, name) : JINJA_ABSENT;
    if (method->flags & BUILTIN_MUTATES) return jinja_undefined(name);
    return (struct value){
        .kind = VALUE_BUILTIN, .builtin = method, .self = jinja_duplicate(run, &object, sizeof object)};
}

static struct value find_item(struct run *run, struct value object, struct value key) {
    if (object.kind == VALUE_DICT) return find_key(run, object.dict, key);
    if (!jinja_is(object, KINDS_INDEXED) || !jinja_is(key, KINDS_INTEGER)) return JINJA_ABSENT;
    int64_t index = key.integer < 0 ? key.integer + object.count : key.integer;
    if (index < 0 || index >= object.count) return JINJA_ABSENT;
    return object.kind == VALUE_STRING ? jinja_substring(run, object, index, 1) : jinja_at(object, index);
}

struct value jinja_get_attribute(struct run *run, struct value object, struct value name) {
    jinja_require_defined(run, object);
    struct value found = find_attribute(run, object, name);
    if (found.kind == VALUE_ABSENT) found = find_item(run, object, name);
    return jinja_or(found, jinja_undefined(name));
}

struct value jinja_get_item(struct run *run, struct value object, struct value key) {
    jinja_require_defined(run, object);
    struct value found = find_item(run, object, key);
    if (found.kind == VALUE_ABSENT && key.kind == VALUE_STRING) found = find_attribute(run, object, key);
    return jinja_or(found, jinja_undefined(key));
}

static uint64_t range_length(struct range range) {
    uint64_t start = range.start, stop = range.stop, step = range.step;
    if (range.step > 0) return range.start < range.stop ? (stop - start - 1) / step + 1 : 0;
    return range.start > range.stop ? (start - stop - 1) / -step + 1 : 0;
}

struct value jinja_range(struct run *run, struct range range) {
    enum { MAX_RANGE = 100000 }; /* as in jinja2's sandbox */
    if (range.step == 0) jinja_fail(run, "the step of a range cannot be zero");
    uint64_t count = range_length(range);
    if (count > MAX_RANGE) jinja_fail(run, "a range may hold at most %d numbers", MAX_RANGE);
    return (struct value){
        .kind = VALUE_RANGE, .count = count, .range = jinja_duplicate(run, &range, sizeof range)};
}

static int64_t slice_bound(struct run *run, struct value bound, int64_t count, bool backward, bool is_start) {
    int64_t lowest = backward ? -1 : 0, highest = count + lowest;
    if (jinja_is(bound, KINDS_NOTHING)) return is_start == backward ? highest : lowest;
    int64_t index = jinja_integer_of(run, bound);
    return index < 0 ? MAX(index + count, lowest) : MIN(index, highest);
}

static int64_t scale(struct run *run, int64_t base, int64_t index, int64_t step) {
    struct value offset = jinja_operate(run, OP_MULTIPLY, jinja_int(index), jinja_int(step));
    return jinja_operate(run, OP_ADD, jinja_int(base), offset).integer;
}

static struct value slice_with_step(struct run *run, struct value object, struct range places) {
    struct value sequence = jinja_iterate(run, object);
    struct list list = {0};
    for (int64_t i = 0, count = (int64_t)range_length(places); i < count; i++)
        jinja_push(run, &list, sequence.items[places.start + i * places.step]);
    if (object.kind != VALUE_STRING) return jinja_list(object.kind, list);
    struct value string = jinja_join(run, jinja_ascii(""), jinja_list(VALUE_LIST, list));
    string.markup = object.markup;
    return string;
}

struct value jinja_slice(struct run *run, struct value object, struct value start, struct value stop,
                         struct value step) {
    jinja_expect(run, object, KINDS_INDEXED, "a string or a list to slice");
    struct range places = {.step = jinja_is(step, KINDS_NOTHING) ? 1 : jinja_integer_of(run, step)};
    if (places.step == 0) jinja_fail(run, "the step of a slice cannot be zero");
    places.start = slice_bound(run, start, object.count, places.step < 0, true);
    places.stop = slice_bound(run, stop, object.count, places.step < 0, false);

    if (object.kind == VALUE_RANGE) {
        const struct range *whole = object.range;
        return jinja_range(run, (struct range){scale(run, whole->start, places.start, whole->step),
                                               scale(run, whole->start, places.stop, whole->step),
                                               scale(run, 0, places.step, whole->step)});
    }
    if (places.step != 1) return slice_with_step(run, object, places);
    if (object.kind == VALUE_STRING) return jinja_substring(run, object, places.start, range_length(places));
    if (places.start) object.items += places.start;
    object.count = range_length(places);
    return object;
}
