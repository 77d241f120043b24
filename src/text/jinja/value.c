#include "text/jinja/value.h"

#include <math.h>

struct value jinja_string(struct run *run, const char *text, size_t size) {
    jinja_check_text_size(run, size);
    jinja_charge_bytes(run, size);
    uint32_t count = 0;
    for (size_t i = 0; i < size; i++) count += (text[i] & 0xC0) != 0x80;
    return (struct value){.kind = VALUE_STRING, .count = count, .size = size, .text = text};
}

struct value jinja_end_text(struct run *run, size_t begin) {
    size_t size = run->text->length - begin;
    const char *text = jinja_duplicate(run, buffer_string(run->text) + begin, size);
    buffer_truncate(run->text, begin);
    return jinja_string(run, text, size);
}

void jinja_push(struct run *run, struct list *list, struct value item) {
    jinja_charge(run, 1);
    if (list->count == list->capacity) {
        list->capacity = MAX(2 * list->capacity, (size_t)2);
        struct value *items = jinja_allocate(run, list->capacity, sizeof *items);
        if (list->count) memcpy(items, list->items, list->count * sizeof *items);
        list->items = items;
    }
    list->items[list->count++] = item;
}

struct value jinja_pair(struct run *run, struct value first, struct value second) {
    struct list pair = {0};
    jinja_push(run, &pair, first);
    jinja_push(run, &pair, second);
    return jinja_list(VALUE_TUPLE, pair);
}

struct value jinja_generator(struct run *run, struct list list) {
    struct value rest = jinja_list(VALUE_LIST, list);
    return (struct value){.kind = VALUE_GENERATOR, .rest = jinja_duplicate(run, &rest, sizeof rest)};
}

/* A sum is stored with spare room on both sides:
 *
 *     floor      begin           end        ceiling
 *       |  spare   |    in use    |   spare   |
 *
 * A value that touches the spare room grows into it, which the values that share its bytes cannot see. So a
 * template that builds its prompt with `ns.text = ns.text + piece` takes linear time and memory. */
struct room {
    char *floor, *begin, *end, *ceiling;
};

static ud_text storage_of(struct value value) {
    if (value.kind == VALUE_STRING) return (ud_text){value.text, value.size};
    return (ud_text){(const char *)value.items, value.count * sizeof *value.items};
}

static void room_append(struct run *run, struct room *room, ud_text bytes) {
    jinja_charge_bytes(run, bytes.length);
    room->end = mempcpy(room->end, bytes.data, bytes.length);
}

static struct room *room_new(struct run *run, size_t size) {
    size_t spare = ROUND_UP(size / 2, sizeof(struct value));
    char *floor = jinja_allocate(run, size + 2 * spare, 1);
    return JINJA_NEW(run, struct room, floor, floor + spare, floor + spare, floor + size + 2 * spare);
}

struct value jinja_concatenate(struct run *run, struct value left, struct value right) {
    if (left.count == 0) return right;
    if (right.count == 0) return left;
    ud_text head = storage_of(left), tail = storage_of(right);
    if (left.kind == VALUE_STRING) jinja_check_text_size(run, head.length + tail.length);

    struct value sum = {.kind = left.kind, .count = left.count + right.count, .size = left.size + right.size};
    const char *start;
    if (left.room && left.room->end == head.data + head.length &&
        tail.length <= (size_t)(left.room->ceiling - left.room->end)) {
        sum.room = left.room;
        start = head.data;
        room_append(run, sum.room, tail);
    } else if (right.room && right.room->begin == tail.data &&
               head.length <= (size_t)(right.room->begin - right.room->floor)) {
        sum.room = right.room;
        sum.room->begin -= head.length;
        jinja_charge_bytes(run, head.length);
        start = memcpy(sum.room->begin, head.data, head.length);
    } else {
        sum.room = room_new(run, head.length + tail.length);
        start = sum.room->begin;
        room_append(run, sum.room, head);
        room_append(run, sum.room, tail);
    }
    if (sum.kind == VALUE_STRING)
        sum.text = start;
    else
        sum.items = (const void *)start;
    return sum;
}

static struct value list_from_json(struct run *run, const json_t *array) {
    struct list list = {.count = json_array_size(array)};
    list.items = jinja_allocate(run, list.count, sizeof *list.items);
    for (size_t i = 0; i < list.count; i++) list.items[i] = jinja_from_json(run, json_array_get(array, i));
    return jinja_list(VALUE_LIST, list);
}

static struct value dict_from_json(struct run *run, const json_t *json) {
    struct dict *dict = JINJA_NEW(run, struct dict, 0);
    json_t *object = (json_t *)json; /* jansson's iterators only read, but are not declared so */
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        struct value key = jinja_string(run, json_object_iter_key(at), json_object_iter_key_len(at));
        jinja_dict_set(run, dict, key, jinja_from_json(run, json_object_iter_value(at)));
    }
    return jinja_dict(dict);
}

struct value jinja_from_json(struct run *run, const json_t *json) {
    struct value value = JINJA_NONE;
    jinja_enter(run);
    switch (json ? json_typeof(json) : JSON_NULL) {
    case JSON_OBJECT: value = dict_from_json(run, json); break;
    case JSON_ARRAY: value = list_from_json(run, json); break;
    case JSON_STRING: value = jinja_string(run, json_string_value(json), json_string_length(json)); break;
    case JSON_INTEGER: value = jinja_int(json_integer_value(json)); break;
    case JSON_REAL: value = jinja_float(json_real_value(json)); break;
    case JSON_TRUE: value = jinja_bool(true); break;
    case JSON_FALSE: value = jinja_bool(false); break;
    case JSON_NULL: break;
    }
    jinja_leave(run);
    return value;
}

const char *jinja_type_name(struct value value) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",   [VALUE_UNDEFINED] = "Undefined",
        [VALUE_NONE] = "None",        [VALUE_BOOL] = "bool",
        [VALUE_INT] = "int",          [VALUE_FLOAT] = "float",
        [VALUE_STRING] = "str",       [VALUE_LIST] = "list",
        [VALUE_TUPLE] = "tuple",      [VALUE_RANGE] = "range",
        [VALUE_KEYS] = "dict_keys",   [VALUE_VALUES] = "dict_values",
        [VALUE_ITEMS] = "dict_items", [VALUE_GENERATOR] = "generator",
        [VALUE_DICT] = "dict",        [VALUE_NAMESPACE] = "Namespace",
        [VALUE_LOOP] = "LoopContext", [VALUE_MACRO] = "Macro",
        [VALUE_BUILTIN] = "function",
    };
    return names[value.kind];
}

bool jinja_truth(struct value value) {
    if (jinja_is(value, KINDS_INTEGER)) return value.integer != 0;
    if (jinja_is(value, KINDS_SIZED)) return value.count != 0;
    if (value.kind == VALUE_FLOAT) return value.real != 0;
    return !jinja_is(value, KINDS_NOTHING);
}

void jinja_require_defined(struct run *run, struct value value) {
    if (value.kind == VALUE_UNDEFINED) jinja_fail(run, "'%.*s' is undefined", JINJA_QUOTE(value));
}

struct value jinja_expect(struct run *run, struct value value, int kinds, const char *wanted) {
    if (jinja_is(value, kinds)) return value;
    jinja_require_defined(run, value);
    jinja_fail(run, "expected %s, not %s", wanted, jinja_type_name(value));
}

int64_t jinja_integer_of(struct run *run, struct value value) {
    return jinja_expect(run, value, KINDS_INTEGER, "an integer").integer;
}

double jinja_real_of(struct run *run, struct value value) {
    jinja_expect(run, value, KINDS_NUMBER, "a number");
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

struct value jinja_truncate_real(struct run *run, double real) {
    if (!(fabs(real) < 0x1p63)) jinja_fail(run, "%g does not fit in a 64-bit integer", real);
    return jinja_int((int64_t)real);
}

static struct value characters_of(struct run *run, struct value string) {
    struct list list = {.items = jinja_allocate(run, string.count, sizeof *list.items)};
    for (size_t at = 0, end; list.count < string.count; at = end) {
        for (end = at + 1; end < string.size && (string.text[end] & 0xC0) == 0x80;) end++;
        list.items[list.count++] = jinja_string(run, string.text + at, end - at);
    }
    return jinja_list(VALUE_LIST, list);
}

struct value jinja_iterate(struct run *run, struct value value) {
    jinja_expect(run, value, KINDS_SIZED | KIND(GENERATOR), "something to iterate over");
    switch (value.kind) {
    case VALUE_UNDEFINED: return characters_of(run, jinja_ascii(""));
    case VALUE_STRING: return characters_of(run, value);
    case VALUE_DICT: return jinja_dict_view(run, value.dict, VALUE_KEYS);
    case VALUE_GENERATOR: {
        struct value rest = *value.rest;
        value.rest->count = 0;
        return rest;
    }
    default: return value;
    }
}

struct list jinja_collect(struct run *run, struct value iterable) {
    struct value sequence = jinja_iterate(run, iterable);
    struct list list = {jinja_allocate(run, sequence.count, sizeof *list.items), sequence.count,
                        sequence.count};
    jinja_charge(run, list.count);
    for (size_t i = 0; i < list.count; i++) list.items[i] = jinja_at(sequence, i);
    return list;
}
