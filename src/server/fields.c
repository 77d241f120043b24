#include "server/fields.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/json_text.h"

json_t *field_get(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

bool field_equals(const json_t *value, const char *text) {
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

void field_mismatch(const char *name, const char *expected, const json_t *value, ud_error *error) {
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list", [JSON_STRING] = "a string",
        [JSON_TRUE] = "true",        [JSON_FALSE] = "false",  [JSON_NULL] = "null"};
    if (!value) {
        error_set(error, UD_ERR_INVALID, "%s is required: give %s", name, expected);
        return;
    }
    char number[32];
    if (json_is_number(value)) snprintf(number, sizeof number, "%.15g", json_number_value(value));
    error_set(error, UD_ERR_INVALID, "%s must be %s, not %s", name, expected,
              json_is_number(value) ? number : kinds[json_typeof(value)]);
}

void field_store_free(struct field_store *store) {
    for (size_t i = 0; i < store->count; i++) free(store->blocks[i]);
    free((void *)store->blocks);
    *store = (struct field_store){0};
}

/* ---- Numbers ---- */

/* Some JSON writers give every number a fraction, so 16.0 counts. */
static bool as_integer(const json_t *value, int64_t least, int64_t most, int64_t *result) {
    double real = json_real_value(value);
    if (json_is_integer(value))
        *result = json_integer_value(value);
    else if (json_is_real(value) && real == trunc(real) && fabs(real) <= 0x1p53)
        *result = (int64_t)real;
    else
        return false;
    return *result >= least && *result <= most;
}

static bool read_int32(const char *name, const json_t *value, int32_t least, int32_t *target,
                       ud_error *error) {
    int64_t integer;
    if (!as_integer(value, least, INT32_MAX, &integer))
        return FAIL_FIELD(name, least == 0 ? "a 32-bit integer, 0 or more" : "a 32-bit integer", value,
                          error);
    *target = (int32_t)integer;
    return true;
}

static bool read_float(const char *name, const json_t *value, float *target, ud_error *error) {
    if (!json_is_number(value)) return FAIL_FIELD(name, "a number", value, error);
    if (fabs(json_number_value(value)) > FLT_MAX) return FAIL_FIELD(name, "a 32-bit float", value, error);
    *target = (float)json_number_value(value);
    return true;
}

/* ---- Lists ---- */

static void *new_list(struct field_store *store, size_t count, size_t item_size, ud_error *error) {
    void *items = NULL;
    if (ARRAY_RESERVE(store->blocks, store->capacity, store->count + 1)) items = calloc(count + 1, item_size);
    if (items)
        store->blocks[store->count++] = items;
    else
        error_set_memory(error, "the request");
    return items;
}

bool field_store_json(struct field_store *store, const json_t *value, ud_text *text, ud_error *error) {
    char *json = ARRAY_RESERVE(store->blocks, store->capacity, store->count + 1)
                     ? json_print(value, JSON_COMPACT | JSON_ENCODE_ANY)
                     : NULL;
    if (!json) return FAIL_MEMORY(error, "the request");
    store->blocks[store->count++] = json;
    *text = (ud_text){json, strlen(json)};
    return true;
}

bool field_read_ids(const char *name, const json_t *list, int32_t *ids, ud_error *error) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        int64_t id;
        if (!as_integer(json_array_get(list, i), 0, INT32_MAX, &id)) {
            char item[96];
            snprintf(item, sizeof item, "%s[%zu]", name, i);
            return FAIL_FIELD(item, "a token id", json_array_get(list, i), error);
        }
        ids[i] = (int32_t)id;
    }
    return true;
}

static bool read_tokens(const char *name, const json_t *value, const int32_t **target, size_t *count,
                        struct field_store *store, ud_error *error) {
    if (!json_is_array(value)) return FAIL_FIELD(name, "a list of token ids", value, error);
    *count = json_array_size(value);
    int32_t *ids = new_list(store, *count, sizeof *ids, error);
    *target = ids;
    return ids && field_read_ids(name, value, ids, error);
}

static bool read_texts(const char *name, const json_t *value, const ud_text **target, size_t *count,
                       struct field_store *store, ud_error *error) {
    size_t given = json_is_array(value) ? json_array_size(value) : 1;
    ud_text *texts = new_list(store, given, sizeof *texts, error);
    if (!texts) return false;
    *target = texts;
    *count = 0;
    for (size_t i = 0; i < given; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_string(item)) return FAIL_FIELD(name, "a string or a list of strings", item, error);
        /* Forms and command-line clients send "" for none. */
        if (json_string_length(item))
            texts[(*count)++] = (ud_text){json_string_value(item), json_string_length(item)};
    }
    return true;
}

static bool read_biases(const char *name, json_t *value, const ud_logit_bias **target, size_t *count,
                        struct field_store *store, ud_error *error) {
    if (!json_is_object(value)) return FAIL_FIELD(name, "an object of token ids and biases", value, error);
    *count = json_object_size(value);
    ud_logit_bias *entry = new_list(store, *count, sizeof *entry, error);
    if (!entry) return false;
    *target = entry;
    const char *key;
    json_t *bias;
    json_object_foreach(value, key, bias) {
        size_t digits = strspn(key, "0123456789");
        if (digits == 0 || digits > 9 || key[digits])
            return FAIL(error, UD_ERR_INVALID, "%s has the key '%.40s', which is not a token id", name, key);
        entry->token = (int32_t)strtol(key, NULL, 10);
        if (!read_float(name, bias, &entry->bias, error)) return false;
        entry++;
    }
    return true;
}

/* ---- Rows ---- */

static bool keep_json(const char *name, json_t *value, bool fits, const char *expected, json_t **target,
                      ud_error *error) {
    if (!fits) return FAIL_FIELD(name, expected, value, error);
    *target = value;
    return true;
}

static bool read_text(const char *name, const json_t *value, const char *expected, ud_text *target,
                      ud_error *error) {
    *target = (ud_text){json_string_value(value), json_string_length(value)};
    return json_is_string(value) || field_is_empty(value) || FAIL_FIELD(name, expected, value, error);
}

bool field_is_empty(const json_t *value) {
    return !value || json_is_false(value) || field_equals(value, "") ||
           (json_is_array(value) && !json_array_size(value));
}

bool field_read(const struct field *field, json_t *value, void *target, struct field_store *store,
                ud_error *error) {
    if (!value || json_is_null(value)) return true;
    const char *name = field->name;
    void *first = (char *)target + field->offset, *second = (char *)target + field->second_offset;
    switch (field->type) {
    case FIELD_BOOL:
        *(bool *)first = json_is_true(value);
        return json_is_boolean(value) || FAIL_FIELD(name, "true or false", value, error);
    case FIELD_INTEGER: return read_int32(name, value, INT32_MIN, first, error);
    case FIELD_COUNT: return read_int32(name, value, 0, first, error);
    case FIELD_FLOAT: return read_float(name, value, first, error);
    case FIELD_SEED:
        *(bool *)second = true;
        return as_integer(value, INT64_MIN, INT64_MAX, first) || FAIL_FIELD(name, "an integer", value, error);
    case FIELD_TEXT: return read_text(name, value, "a string", first, error);
    case FIELD_JSON:
        return json_is_object(value) ? field_store_json(store, value, first, error)
                                     : read_text(name, value, "an object, or a string of JSON", first, error);
    case FIELD_TEXTS: return read_texts(name, value, first, second, store, error);
    case FIELD_TOKENS: return read_tokens(name, value, first, second, store, error);
    case FIELD_BIASES: return read_biases(name, value, first, second, store, error);
    case FIELD_STRING: return keep_json(name, value, json_is_string(value), "a string", first, error);
    case FIELD_LIST: return keep_json(name, value, json_is_array(value), "a list", first, error);
    case FIELD_OBJECT: return keep_json(name, value, json_is_object(value), "an object", first, error);
    case FIELD_ANY: *(json_t **)first = value; break;
    case FIELD_INERT: break;
    case FIELD_REFUSED: return field_is_empty(value) || FAIL_REFUSED(name, field->feature, error);
    }
    return true;
}

bool fields_read(const struct field *table, const json_t *object, void *target, struct field_store *store,
                 ud_error *error) {
    for (const struct field *field = table; field->name; field++)
        if (!field_read(field, json_object_get(object, field->name), target, store, error)) return false;
    return true;
}

bool fields_include(const struct field *table, const char *name) {
    while (table->name && strcmp(table->name, name) != 0) table++;
    return table->name != NULL;
}
