#include "base/random.h"
#include "text/jinja/value.h"

enum { MAX_UNINDEXED = 8, SLOTS_PER_ENTRY = 2 };

/* Equal values hash alike: 1, 1.0 and true among them. */
static uint64_t hash_of(struct run *run, struct value key) {
    uint64_t hash = 0;
    jinja_enter(run);
    if (key.kind == VALUE_STRING) {
        jinja_charge_bytes(run, key.size);
        for (size_t i = 0; i < key.size; i++) hash = (hash ^ (uint8_t)key.text[i]) * 0x100000001B3u;
    } else if (jinja_is(key, KINDS_NUMBER)) {
        double real = jinja_real_of(run, key) + 0.0; /* drops the sign of a zero */
        memcpy(&hash, &real, sizeof hash);
    } else if (key.kind == VALUE_TUPLE) {
        for (size_t i = 0; i < key.count; i++) hash = random_at(hash, hash_of(run, key.items[i]));
    }
    jinja_leave(run);
    return random_at(hash, 0);
}

static bool same_key(struct run *run, const struct value *a, const struct value *b) {
    if (a->kind != VALUE_STRING || b->kind != VALUE_STRING) return jinja_equal(run, *a, *b);
    if (a->size != b->size) return false;
    jinja_charge_bytes(run, a->size);
    return memcmp(a->text, b->text, a->size) == 0;
}

/* The slot that holds the key, or the empty one that would. */
static uint32_t *find_slot(struct run *run, const struct dict *dict, struct value key) {
    size_t mask = (size_t)dict->capacity * SLOTS_PER_ENTRY - 1;
    for (size_t at = hash_of(run, key);; at++) {
        uint32_t *slot = &dict->slots[at & mask];
        jinja_charge(run, 1);
        if (!*slot || same_key(run, &dict->entries[*slot - 1].key, &key)) return slot;
    }
}

void jinja_require_hashable(struct run *run, struct value key) {
    if (jinja_is(key, KINDS_UNHASHABLE)) jinja_fail(run, "a %s cannot be a key", jinja_type_name(key));
}

struct value *jinja_dict_find(struct run *run, const struct dict *dict, struct value key) {
    jinja_require_hashable(run, key);
    if (dict->slots) {
        uint32_t number = *find_slot(run, dict, key);
        return number ? &dict->entries[number - 1].value : NULL;
    }
    for (size_t i = 0; i < dict->count; i++)
        if (same_key(run, &dict->entries[i].key, &key)) return &dict->entries[i].value;
    return NULL;
}

static void grow(struct run *run, struct dict *dict) {
    dict->capacity = MAX(2 * dict->capacity, 2u);
    struct dict_entry *entries = jinja_allocate(run, dict->capacity, sizeof *entries);
    if (dict->entries) memcpy(entries, dict->entries, dict->count * sizeof *entries);
    dict->entries = entries;
    if (dict->capacity <= MAX_UNINDEXED) return;

    size_t size = sizeof *dict->slots * SLOTS_PER_ENTRY * dict->capacity;
    dict->slots = memset(jinja_allocate(run, size, 1), 0, size);
    for (uint32_t i = 0; i < dict->count; i++) *find_slot(run, dict, entries[i].key) = i + 1;
}

void jinja_dict_set(struct run *run, struct dict *dict, struct value key, struct value value) {
    struct value *old = jinja_dict_find(run, dict, key);
    if (old) {
        *old = value;
        return;
    }
    if (!dict->entries || dict->count == dict->capacity) grow(run, dict);
    dict->entries[dict->count++] = (struct dict_entry){key, value};
    if (dict->slots) *find_slot(run, dict, key) = dict->count;
}

struct value jinja_dict_view(struct run *run, const struct dict *dict, enum value_kind kind) {
    struct list list = {.items = jinja_allocate(run, dict->count, sizeof *list.items), .count = dict->count};
    jinja_charge(run, list.count);
    for (size_t i = 0; i < list.count; i++) {
        const struct dict_entry *entry = &dict->entries[i];
        list.items[i] = kind == VALUE_KEYS     ? entry->key
                        : kind == VALUE_VALUES ? entry->value
                                               : jinja_pair(run, entry->key, entry->value);
    }
    return jinja_list(kind, list);
}
