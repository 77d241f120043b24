/* Request fields as table rows. A row checks a value's JSON type and stores it in a struct; ranges are the
 * engine's to check. A field that is missing or null leaves its default. */
#pragma once

#include <jansson.h>

#include "base/error.h"

enum field_type {
    FIELD_BOOL,
    FIELD_INTEGER, /* int32_t */
    FIELD_COUNT,   /* int32_t, not negative */
    FIELD_FLOAT,
    FIELD_SEED,   /* int64_t, and a bool that says that it was given */
    FIELD_TEXT,   /* ud_text */
    FIELD_JSON,   /* a string of JSON, or the object itself: ud_text */
    FIELD_TEXTS,  /* a string or a list of them: ud_text items and their count */
    FIELD_TOKENS, /* int32_t items and their count */
    FIELD_BIASES, /* {"id": bias}: ud_logit_bias items and their count */
    FIELD_STRING, /* this and the next three store the json_t itself */
    FIELD_LIST,
    FIELD_OBJECT,
    FIELD_ANY,
    FIELD_INERT,   /* known, and without effect */
    FIELD_REFUSED, /* an error unless null, false, "" or [] */
};

/* A table ends with a row of zeros. */
struct field {
    const char *name;
    enum field_type type;
    size_t offset, second_offset;
    const char *feature; /* what a refused field asks for */
};

/* clang-format off */
#define FIELD(owner, name, type, member) {name, type, offsetof(owner, member), 0, NULL}
#define FIELD_PAIR(owner, name, type, member, second) \
    {name, type, offsetof(owner, member), offsetof(owner, second), NULL}
#define INERT(name) {name, FIELD_INERT, 0, 0, NULL}
#define REFUSED(name, feature) {name, FIELD_REFUSED, 0, 0, feature}
/* clang-format on */

/* Owns the lists that rows store; {0} is an empty one. Texts and json_t values point into the body. */
struct field_store {
    void **blocks;
    size_t count, capacity;
};

void field_store_free(struct field_store *store);

/* Writes a value as compact JSON, with its keys in their order, which the store then owns. */
bool field_store_json(struct field_store *store, const json_t *value, ud_text *text, ud_error *error);

/* `store` may be NULL if no row stores a list. */
bool field_read(const struct field *field, json_t *value, void *target, struct field_store *store,
                ud_error *error);

/* Reads the table's fields from an object, which may be NULL. Other keys are left alone. */
bool fields_read(const struct field *table, const json_t *object, void *target, struct field_store *store,
                 ud_error *error);

bool fields_include(const struct field *table, const char *name);

/* Fills `ids`, which has room for all of the list. */
bool field_read_ids(const char *name, const json_t *list, int32_t *ids, ud_error *error);

/* Sets "NAME must be EXPECTED, not VALUE". */
void field_mismatch(const char *name, const char *expected, const json_t *value, ud_error *error);
#define FAIL_FIELD(name, expected, value, error) (field_mismatch(name, expected, value, error), false)

#define FAIL_REFUSED(name, feature, error)                                                                   \
    FAIL(error, UD_ERR_UNSUPPORTED, "%s asks for %s, which Updraft does not support; leave it out", name,    \
         feature)

/* An object's member, or NULL if it is missing or null. */
json_t *field_get(const json_t *object, const char *name);

/* Whether it is missing, false, "" or [], which clients send for none. */
bool field_is_empty(const json_t *value);

/* Whether the value is this string. */
bool field_equals(const json_t *value, const char *text);
