/* Python's values, as far as a template can tell them apart. They are passed by copy and never change, so
 * slices share the storage of their source. Only a namespace, a generator and a loop have state. */
#pragma once

#include <string.h>

#include "text/jinja/run.h"

enum value_kind {
    VALUE_ABSENT, /* an argument that was not given, or a key that was not found; never seen by a template */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_KEYS, /* the three views of a dict */
    VALUE_VALUES,
    VALUE_ITEMS,
    VALUE_GENERATOR,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
};

/* Sets of kinds. */
#define KIND(name) (1 << VALUE_##name)
enum {
    KINDS_INTEGER = KIND(BOOL) | KIND(INT),
    KINDS_NUMBER = KINDS_INTEGER | KIND(FLOAT),
    KINDS_ARRAY = KIND(LIST) | KIND(TUPLE),
    KINDS_INDEXED = KINDS_ARRAY | KIND(STRING) | KIND(RANGE),
    KINDS_VIEW = KIND(KEYS) | KIND(VALUES) | KIND(ITEMS),
    KINDS_SIZED = KINDS_INDEXED | KINDS_VIEW | KIND(DICT) | KIND(UNDEFINED),
    KINDS_UNHASHABLE = KIND(LIST) | KIND(DICT) | KIND(KEYS) | KIND(ITEMS),
    KINDS_NOTHING = KIND(ABSENT) | KIND(NONE),
};

struct value {
    enum value_kind kind;
    bool markup;    /* a string from `safe` or `escape`, which escapes what is added to it */
    uint32_t count; /* Python's len: characters, items or keys */
    uint32_t size;  /* bytes of `text` */
    union {
        int64_t integer; /* a bool's too */
        double real;
        const char *text; /* UTF-8 with no NUL after it; for an undefined value, the name that was missing */
        const struct value *items;
        const struct range *range;
        struct value *rest; /* a generator's: the list that it has yet to yield */
        struct dict *dict;
        struct loop *loop;
        const struct macro *macro;
        const struct builtin *builtin;
    };
    union {
        struct room *room;        /* where a string or list can grow, or NULL: see jinja_concatenate */
        const struct value *self; /* a method's */
    };
};

struct range {
    int64_t start, stop, step;
};

/* A list under construction; {0} is an empty one. */
struct list {
    struct value *items;
    size_t count, capacity;
};

/* Keeps its keys in order of insertion; {0} is an empty one. */
struct dict {
    struct dict_entry {
        struct value key, value;
    } * entries;
    uint32_t *slots; /* a hash table of entry numbers plus one; a small dict has none */
    uint32_t count, capacity;
};

#define JINJA_ABSENT ((struct value){.kind = VALUE_ABSENT})
#define JINJA_NONE ((struct value){.kind = VALUE_NONE})

/* The arguments of a "%.*s" that quotes a string in a message. */
#define JINJA_QUOTE(value) (int)MIN((value).size, 200u), (value).text

static inline bool jinja_is(struct value value, int kinds) {
    return kinds >> value.kind & 1;
}

static inline struct value jinja_bool(bool truth) {
    return (struct value){.kind = VALUE_BOOL, .integer = truth};
}

static inline struct value jinja_int(int64_t integer) {
    return (struct value){.kind = VALUE_INT, .integer = integer};
}

static inline struct value jinja_float(double real) {
    return (struct value){.kind = VALUE_FLOAT, .real = real};
}

static inline struct value jinja_ascii(const char *word) {
    size_t size = strlen(word);
    return (struct value){.kind = VALUE_STRING, .count = size, .size = size, .text = word};
}

/* `name` is what was looked for. */
static inline struct value jinja_undefined(struct value name) {
    if (name.kind != VALUE_STRING) name = jinja_ascii("item");
    return (struct value){.kind = VALUE_UNDEFINED, .size = name.size, .text = name.text};
}

static inline struct value jinja_list(enum value_kind kind, struct list list) {
    return (struct value){.kind = kind, .count = list.count, .items = list.items};
}

static inline struct value jinja_dict(struct dict *dict) {
    return (struct value){.kind = VALUE_DICT, .count = dict->count, .dict = dict};
}

/* Whether a string is this word. */
static inline bool jinja_spells(struct value string, const char *word) {
    return string.size == strlen(word) && memcmp(string.text, word, string.size) == 0;
}

static inline struct value jinja_or(struct value value, struct value fallback) {
    return value.kind == VALUE_ABSENT ? fallback : value;
}

/* ---- value.c ---- */

/* The text is not copied. */
struct value jinja_string(struct run *run, const char *text, size_t size);

/* What is written between these two calls becomes a string instead of output. Such pairs nest. */
static inline size_t jinja_begin_text(const struct run *run) {
    return run->text->length;
}
struct value jinja_end_text(struct run *run, size_t begin);

void jinja_push(struct run *run, struct list *list, struct value item);
struct value jinja_pair(struct run *run, struct value first, struct value second);
struct value jinja_generator(struct run *run, struct list list);

/* Joins two strings, lists or tuples. */
struct value jinja_concatenate(struct run *run, struct value left, struct value right);

/* The result points into `json`. */
struct value jinja_from_json(struct run *run, const json_t *json);

const char *jinja_type_name(struct value value);
bool jinja_truth(struct value value);

/* Fails unless the value is of one of the kinds. `wanted` names them. */
struct value jinja_expect(struct run *run, struct value value, int kinds, const char *wanted);
void jinja_require_defined(struct run *run, struct value value);
int64_t jinja_integer_of(struct run *run, struct value value);
double jinja_real_of(struct run *run, struct value value);
struct value jinja_truncate_real(struct run *run, double real);

/* What a loop over the value would see, as a sequence for jinja_at. It uses up a generator. */
struct value jinja_iterate(struct run *run, struct value value);

static inline struct value jinja_at(struct value sequence, size_t index) {
    if (sequence.kind != VALUE_RANGE) return sequence.items[index];
    return jinja_int((int64_t)((uint64_t)sequence.range->start + index * (uint64_t)sequence.range->step));
}

/* The same items in a new list, which the caller may change. */
struct list jinja_collect(struct run *run, struct value iterable);

/* ---- dict.c ---- */

void jinja_require_hashable(struct run *run, struct value key);

/* NULL if the key is not there. */
struct value *jinja_dict_find(struct run *run, const struct dict *dict, struct value key);
void jinja_dict_set(struct run *run, struct dict *dict, struct value key, struct value value);

/* `kind` is VALUE_KEYS, VALUE_VALUES or VALUE_ITEMS. */
struct value jinja_dict_view(struct run *run, const struct dict *dict, enum value_kind kind);

/* ---- compare.c ---- */

enum order { ORDER_LESS = 1, ORDER_EQUAL = 2, ORDER_GREATER = 4 };

bool jinja_equal(struct run *run, struct value left, struct value right);

/* An enum order, or 0 for a NaN. Fails for values that have no order. */
int jinja_order(struct run *run, struct value left, struct value right);

bool jinja_contains(struct run *run, struct value container, struct value item);

/* A stable sort of `items` by the `keys` that match them. */
struct list jinja_sort(struct run *run, struct list items, const struct value *keys, bool reverse);

/* ---- operators.c ---- */

enum operation {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_JOIN,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
};

struct value jinja_operate(struct run *run, enum operation operation, struct value left, struct value right);
const char *jinja_operation_symbol(enum operation operation);

/* ---- access.c ---- */

/* `object.name` prefers a method to a key, and `object[key]` a key to a method. */
struct value jinja_get_attribute(struct run *run, struct value object, struct value name);
struct value jinja_get_item(struct run *run, struct value object, struct value key);

/* A bound may be absent or none. */
struct value jinja_slice(struct run *run, struct value object, struct value start, struct value stop,
                         struct value step);
struct value jinja_range(struct run *run, struct range range);

/* ---- print.c, json.c and format.c ---- */

/* Python's str and repr. */
void jinja_write_str(struct run *run, struct value value);
void jinja_write_repr(struct run *run, struct value value);
struct value jinja_str(struct run *run, struct value value);

/* As markupsafe's escape: the result is markup, and markup is left alone. */
struct value jinja_escape(struct run *run, struct value value);

/* A character as \xHH, \uHHHH or \UHHHHHHHH. */
void jinja_write_code_escape(struct run *run, int32_t code);

/* The options of Python's json.dumps. */
struct json_style {
    struct value indent; /* a string, or absent for one line */
    struct value item_separator, key_separator;
    bool ensure_ascii, sort_keys;
};
void jinja_write_json(struct run *run, struct value value, const struct json_style *style);

struct arguments {
    struct list positional;
    struct dict keywords;
};

/* `pattern % operand` and `pattern.format(...)`. */
struct value jinja_format_percent(struct run *run, struct value pattern, struct value operand);
struct value jinja_format_braces(struct run *run, struct value pattern, const struct arguments *arguments);
