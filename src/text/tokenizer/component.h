/* Reads the components of a tokenizer's description: JSON objects that are told apart by their "type". */
#pragma once

#include <jansson.h>

#include "base/error.h"

struct component_type {
    const char *name;
    bool (*add)(void *target, const json_t *json, ud_error *error); /* NULL if it has no effect */
};

struct component_family {
    const char *key;          /* in the description */
    const char *sequence_key; /* under which a Sequence lists its members */
    const struct component_type *types;
    size_t type_count;
};

/* Adds the description's components of one family to `target`, in order, with sequences flattened. */
bool components_add(const struct component_family *family, const json_t *description, void *target,
                    ud_error *error);

/* Whether a field is there and not null. */
bool field_is_set(const json_t *json, const char *key);

/* These require the field. The text lives as long as the JSON, and a NUL follows it. */
bool field_text(const json_t *json, const char *key, ud_text *text, ud_error *error);
bool field_character(const json_t *json, const char *key, ud_text *text, ud_error *error);
bool field_count(const json_t *json, const char *key, size_t *count, ud_error *error);

/* These leave the value alone if the field is not set. `names` ends in NULL. */
bool field_flag(const json_t *json, const char *key, bool *flag, ud_error *error);
bool field_choice(const json_t *json, const char *key, const char *const *names, int *choice,
                  ud_error *error);

/* A string literal as a ud_text. */
#define LITERAL_TEXT(string) ((ud_text){string, sizeof(string) - 1})

/* The arguments of "%.*s" that quote a text in a message. */
#define QUOTED(text) (int)MIN((text).length, (size_t)200), (text).data
