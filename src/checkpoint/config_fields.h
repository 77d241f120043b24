/* Reads the keys of one object in a config file, with their types and ranges checked, and keeps track of
 * those that nothing has read. A key that is absent or null leaves the caller's default in place. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

/* Beyond this, a float cannot tell neighbouring positions apart. */
enum { MAX_CONTEXT_LENGTH = 1 << 24 };

struct config_fields {
    json_t *object;          /* borrowed */
    json_t *unread;          /* the members of `object` that nothing has asked for */
    const char *name;        /* of the key that holds the object, or NULL at the top of a file */
    const json_t *overrides; /* those that were merged into `object`, or NULL */
};

/* A key for mathematics that Updraft does not have. Null, an empty list or object, and `neutral` (with false
 * as 0 and true as 1) switch the feature off, and are let through. */
struct refused_key {
    const char *key, *feature;
    double neutral;
};

/* `object` may be NULL, for one with no keys. config_fields_close is safe either way. */
bool config_fields_open(struct config_fields *fields, json_t *object, const char *name, ud_error *error);
void config_fields_close(struct config_fields *fields);

/* Marks the key as read. NULL if it is absent or null. */
json_t *config_value(struct config_fields *fields, const char *key);

bool config_bool(struct config_fields *fields, const char *key, bool *value, ud_error *error);
bool config_int(struct config_fields *fields, const char *key, int min, int max, int *value, ud_error *error);
bool config_real(struct config_fields *fields, const char *key, double min, double max, double *value,
                 ud_error *error);

/* Sets `index` to the position of the key's string among `names`. */
bool config_choice(struct config_fields *fields, const char *key, const char *const *names, size_t count,
                   int *index, ud_error *error);

/* As for a refused key. `value` may be NULL. */
bool config_is_switched_off(const json_t *value, double neutral);

/* A key that has been read already is let through. */
bool config_refuse(struct config_fields *fields, const struct refused_key *keys, size_t count,
                   ud_error *error);

/* Whether the key is written out as null, which for some keys differs from leaving it out. */
bool config_is_null(const struct config_fields *fields, const char *key);

bool config_is_overridden(const struct config_fields *fields, const char *key);

/* Whether `key` is still the file's, while `selector`, which gave it its meaning, has been overridden. */
bool config_is_outdated(const struct config_fields *fields, const char *key, const char *selector);

/* For a number whose default must not stand in for a null, which is also how NaN and Infinity are read. */
bool config_not_null(const struct config_fields *fields, const char *key, ud_error *error);

/* Whether `value` is this string. */
bool config_is_word(const json_t *value, const char *word);

/* Whether `value` is a whole number in the range. Some writers spell one as 4096.0. */
bool config_is_int(const json_t *value, int min, int max);

/* Appends the keys that nothing has read to a comma-separated list. */
void config_list_unread(const struct config_fields *fields, struct buffer *list);

/* Sets the error to "KEY is VALUE, but RULE". */
void config_reject(const struct config_fields *fields, const char *key, ud_error *error, ud_status status,
                   const char *rule, ...) PRINTF_LIKE(5, 6);
#define FAIL_KEY(...) (config_reject(__VA_ARGS__), false)
