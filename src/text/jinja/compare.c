#include "text/jinja/string_ops.h"

#define ORDER_OF(a, b) ((a) < (b) ? ORDER_LESS : (a) > (b) ? ORDER_GREATER : (a) == (b) ? ORDER_EQUAL : 0)

/* A long double holds any integer and any double exactly. */
static long double exact(struct value number) {
    return number.kind == VALUE_FLOAT ? (long double)number.real : (long double)number.integer;
}

static size_t common_prefix(struct run *run, struct value left, struct value right) {
    size_t count = 0;
    while (count < MIN(left.count, right.count) &&
           jinja_equal(run, jinja_at(left, count), jinja_at(right, count)))
        count++;
    return count;
}

static bool has_entries(struct run *run, const struct dict *dict, const struct dict *wanted) {
    for (size_t i = 0; i < wanted->count; i++) {
        const struct value *found = jinja_dict_find(run, dict, wanted->entries[i].key);
        if (!found || !jinja_equal(run, *found, wanted->entries[i].value)) return false;
    }
    return true;
}

static bool has_items(struct run *run, struct value view, struct value wanted) {
    for (size_t i = 0; i < wanted.count; i++)
        if (!jinja_contains(run, view, wanted.items[i])) return false;
    return true;
}

static bool equal_within_kind(struct run *run, struct value left, struct value right) {
    switch (left.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: return true;
    case VALUE_STRING: return left.size == right.size && jinja_order(run, left, right) == ORDER_EQUAL;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE: return common_prefix(run, left, right) == left.count;
    case VALUE_KEYS:
    case VALUE_ITEMS: return has_items(run, left, right);
    case VALUE_DICT: return left.dict == right.dict || has_entries(run, left.dict, right.dict);
    default: return left.text == right.text; /* whichever pointer it is: the same object */
    }
}

bool jinja_equal(struct run *run, struct value left, struct value right) {
    jinja_enter(run);
    bool equal =
        jinja_is(left, KINDS_NUMBER) && jinja_is(right, KINDS_NUMBER)
            ? exact(left) == exact(right)
            : left.kind == right.kind && left.count == right.count && equal_within_kind(run, left, right);
    jinja_leave(run);
    return equal;
}

int jinja_order(struct run *run, struct value left, struct value right) {
    if (jinja_is(left, KINDS_NUMBER) && jinja_is(right, KINDS_NUMBER))
        return ORDER_OF(exact(left), exact(right));
    if (left.kind == VALUE_STRING && right.kind == VALUE_STRING) {
        jinja_charge_bytes(run, MIN(left.size, right.size));
        int sign = memcmp(left.text, right.text, MIN(left.size, right.size)); /* UTF-8 sorts by code point */
        return sign ? ORDER_OF(sign, 0) : ORDER_OF(left.size, right.size);
    }
    if (left.kind == right.kind && jinja_is(left, KINDS_ARRAY)) {
        size_t at = common_prefix(run, left, right);
        if (at == MIN(left.count, right.count)) return ORDER_OF(left.count, right.count);
        jinja_enter(run);
        int order = jinja_order(run, left.items[at], right.items[at]);
        jinja_leave(run);
        return order;
    }
    jinja_require_defined(run, left);
    jinja_require_defined(run, right);
    jinja_fail(run, "cannot compare %s with %s", jinja_type_name(left), jinja_type_name(right));
}

bool jinja_contains(struct run *run, struct value container, struct value item) {
    if (container.kind == VALUE_STRING) return jinja_find(run, container, 0, item) != JINJA_NOT_FOUND;
    if (container.kind == VALUE_DICT) return jinja_dict_find(run, container.dict, item) != NULL;
    if (container.kind == VALUE_KEYS) jinja_require_hashable(run, item);
    struct value sequence = jinja_iterate(run, container);
    for (size_t i = 0; i < sequence.count; i++) {
        if (!jinja_equal(run, jinja_at(sequence, i), item)) continue;
        if (container.kind == VALUE_GENERATOR) { /* it stops where it found the item */
            container.rest->items += i + 1;
            container.rest->count = sequence.count - i - 1;
        }
        return true;
    }
    return false;
}

/* Merges from[begin, middle) and from[middle, end) into the same places of `to`. */
static void merge(struct run *run, const struct value *keys, int first, const uint32_t *from, uint32_t *to,
                  size_t begin, size_t middle, size_t end) {
    jinja_charge(run, end - begin);
    for (size_t left = begin, right = middle, out = begin; out < end; out++) {
        bool take_right =
            left == middle || (right < end && jinja_order(run, keys[from[right]], keys[from[left]]) == first);
        to[out] = from[take_right ? right++ : left++];
    }
}

/* Not qsort, which is not stable and could not be left by a failed comparison. */
struct list jinja_sort(struct run *run, struct list items, const struct value *keys, bool reverse) {
    size_t count = items.count;
    uint32_t *from = jinja_allocate(run, count, sizeof *from), *to = jinja_allocate(run, count, sizeof *to);
    for (size_t i = 0; i < count; i++) from[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t at = 0; at < count; at += 2 * width)
            merge(run, keys, reverse ? ORDER_GREATER : ORDER_LESS, from, to, at, MIN(at + width, count),
                  MIN(at + 2 * width, count));
        uint32_t *merged = to;
        to = from;
        from = merged;
    }
    struct list sorted = {0};
    for (size_t i = 0; i < count; i++) jinja_push(run, &sorted, items.items[from[i]]);
    return sorted;
}
