#include "fuzz/mutate.h"

#include "base/file.h"
#include "base/random.h"
#include "fuzz/fuzz.h"

enum { GROWTH = 256, KEPT_MEMBERS = 1024, MAX_KEPT_BYTES = 1024 };

static const char edges[] =
    "[null, true, false, 0, 1, -1, 2, 3, 7, 8, 16, 31, 32, 33, 64, 127, 128, 255, 256, 257, 1024, 4096, "
    "65535,"
    " 65536, 1048576, 16777216, 2147483647, 2147483648, -2147483648, -2147483649, 4294967295, 4294967296,"
    " 9007199254740993, 4611686018427387904, 9223372036854775807, -9223372036854775808, 0.0, -0.0, 0.1, 0.5,"
    " 1.0, -1.5, 1e-7, 1e-30, 1e-46, 5e-324, 1e10, 1e19, 3.4e38, 1e39, 1.7e308, -1.7e308, \"\", \"\\u0000\","
    " \"a\\u0000b\", \" \", \"\\n\", \"\\u00e9\", \"\\ud83d\\ude00\", \"%s%n\", [], {}, [[]], [{}], [null], "
    "[0],"
    " [\"\"], {\"\": null}]";

static json_t *edge_values, *words;
static uint64_t draws;

/* Members of earlier inputs, as the text of [KEY, VALUE], so that what one input has can reach another. */
static char *members[KEPT_MEMBERS];

static size_t below(size_t bound) {
    return (size_t)((draws = random_at(draws, 1)) >> 8) % bound;
}

static json_t *any_of(const json_t *array) {
    return json_array_get(array, below(json_array_size(array)));
}

void mutate_load_words(const char *path) {
    struct buffer text = {0};
    ud_error error;
    CHECK(file_read_text(path, 1 << 20, &text, &error));
    edge_values = json_loads(edges, JSON_ALLOW_NUL, NULL);
    words = json_array();
    for (char *rest = text.data; rest;) json_array_append_new(words, json_string(strsep(&rest, "\n")));
    CHECK(edge_values && json_array_size(words));
    buffer_free(&text);
}

/* ---- Bytes ---- */

static void splice(struct buffer *text, size_t at, size_t removed, ud_text added, size_t times) {
    struct buffer spliced = {0};
    buffer_append(&spliced, buffer_string(text), at);
    while (times-- > 0) buffer_append(&spliced, added.data, added.length);
    buffer_append(&spliced, buffer_string(text) + at + removed, text->length - at - removed);
    buffer_free(text);
    *text = spliced;
}

/* Repeating a piece finds what is too deep for the stack, and what takes more than linear time. */
static void mutate_bytes(struct buffer *text) {
    const size_t at = below(text->length + 1), span = below(MIN(text->length - at, 12) + 1);
    const json_t *word = any_of(words);
    const size_t way = below(32);
    if (way < 6) {
        splice(text, at, way % 2 * span, (ud_text){json_string_value(word), json_string_length(word)}, 1);
    } else if (way == 6) {
        splice(text, at, 0, (ud_text){buffer_string(text) + at, span}, (size_t)1 << below(11));
    } else {
        CHECK(buffer_reserve(text, GROWTH));
        buffer_resize(text, LLVMFuzzerMutate((uint8_t *)text->data, text->length, text->length + GROWTH));
    }
}

/* ---- JSON ---- */

/* A member of an object, or with no key an item of an array. */
struct place {
    json_t *parent, *value;
    const char *key;
    size_t index;
};

/* Each member of the tree is as likely as any other. */
static void draw_place(json_t *parent, struct place *drawn, size_t *seen) {
    const char *key;
    size_t index;
    json_t *value;
    json_object_foreach(parent, key, value) {
        if (below(++*seen) == 0) *drawn = (struct place){parent, value, key, 0};
        draw_place(value, drawn, seen);
    }
    json_array_foreach(parent, index, value) {
        if (below(++*seen) == 0) *drawn = (struct place){parent, value, NULL, index};
        draw_place(value, drawn, seen);
    }
}

static void keep_member(struct place place) {
    json_t *pair = json_pack("[sO]", place.key ? place.key : "", place.value);
    char *text = json_dumps(pair, JSON_COMPACT), **slot = &members[below(KEPT_MEMBERS)];
    json_decref(pair);
    const bool fits = text && strlen(text) < MAX_KEPT_BYTES;
    free(fits ? *slot : text);
    if (fits) *slot = text;
}

static json_t *near_value(const json_t *value) {
    if (json_is_real(value)) return json_real(json_real_value(value) * ((double)below(9) - 2) / 2);
    if (json_is_integer(value)) {
        const uint64_t number = (uint64_t)json_integer_value(value);
        return json_integer((json_int_t)(below(2) ? number + below(5) - 2 : number * below(5) / 2));
    }
    if (!json_is_string(value)) return json_boolean(!json_is_true(value));
    struct buffer text = {0};
    buffer_append(&text, json_string_value(value), json_string_length(value));
    mutate_bytes(&text);
    json_t *string = json_stringn(buffer_string(&text), text.length);
    buffer_free(&text);
    return string;
}

/* NULL leaves the tree as it is. */
static json_t *new_value(struct place place, const json_t *kept) {
    switch (below(10)) {
    case 0:
    case 1:
    case 2: return json_deep_copy(any_of(edge_values));
    case 3: return json_deep_copy(any_of(words));
    case 4: return json_deep_copy(kept);
    case 5: return json_deep_copy(place.parent);
    case 6: return json_pack("[o]", json_deep_copy(place.value));
    default: return near_value(place.value);
    }
}

static void mutate_place(struct place place) {
    const char *text = members[below(KEPT_MEMBERS)];
    json_t *pair = text ? json_loads(text, JSON_ALLOW_NUL, NULL) : NULL, *kept = json_array_get(pair, 1);
    json_t *object = json_is_object(place.value) && below(2) ? place.value : place.parent;
    const size_t way = below(10);
    if (way == 0 && place.key)
        json_object_del(place.parent, place.key);
    else if (way == 0)
        json_array_remove(place.parent, place.index);
    else if (way < 4 && json_is_array(object))
        json_array_insert_new(object, place.index, json_deep_copy(way == 1 ? kept : place.value));
    else if (way < 3)
        json_object_set(object, json_string_value(json_array_get(pair, 0)), kept);
    else if (way == 3)
        json_object_set_new(object, json_string_value(any_of(words)), new_value(place, kept));
    else if (place.key)
        json_object_set_new(place.parent, place.key, new_value(place, kept));
    else
        json_array_set_new(place.parent, place.index, new_value(place, kept));
    json_decref(pair);
}

static bool mutate_json(struct buffer *text) {
    json_t *root = json_loadb(buffer_string(text), text->length, JSON_ALLOW_NUL, NULL);
    struct place place = {0};
    size_t seen = 0;
    draw_place(root, &place, &seen);
    if (place.value) {
        keep_member(place);
        mutate_place(place);
    }
    char *dumped = seen ? json_dumps(root, JSON_COMPACT) : NULL;
    if (dumped) splice(text, 0, text->length, (ud_text){dumped, strlen(dumped)}, 1);
    const bool mutated = dumped != NULL;
    free(dumped);
    json_decref(root);
    return mutated;
}

size_t mutate_input(uint8_t *bytes, size_t size, size_t capacity, unsigned seed) {
    draws = seed;
    struct input input;
    input_split(&input, bytes, size);
    struct buffer whole = {0};
    const size_t changed = input.count ? below(input.count) : 0;
    for (size_t i = 0; i < input.count; i++) {
        struct buffer body = {0};
        buffer_append(&body, input.parts[i].body.data, input.parts[i].body.length);
        if (i == changed && (below(8) == 0 || !mutate_json(&body))) mutate_bytes(&body);
        buffer_printf(&whole, "-- %s --\n", input.parts[i].name.data);
        buffer_append(&whole, buffer_string(&body), body.length);
        buffer_append_byte(&whole, '\n');
        buffer_free(&body);
    }
    const size_t length = whole.length <= capacity ? whole.length : 0;
    memcpy(bytes, buffer_string(&whole), length);
    buffer_free(&whole);
    input_free(&input);
    return length;
}
