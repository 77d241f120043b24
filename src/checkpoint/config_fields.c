#include "checkpoint/config_fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MAX_QUOTED_BYTES = 100 };

bool config_fields_open(struct config_fields *fields, json_t *object, const char *name, ud_error *error) {
    *fields = (struct config_fields){.object = object, .unread = json_object(), .name = name};
    if (!fields->unread || (object && json_object_update(fields->unread, object) != 0))
        return FAIL_MEMORY(error, "the model's config");
    return true;
}

void config_fields_close(struct config_fields *fields) {
    json_decref(fields->unread);
    fields->unread = NULL;
}

json_t *config_value(struct config_fields *fields, const char *key) {
    json_object_del(fields->unread, key);
    json_t *value = json_object_get(fields->object, key);
    return json_is_null(value) ? NULL : value;
}

bool config_is_null(const struct config_fields *fields, const char *key) {
    const json_t *value = json_object_get(fields->object, key);
    return json_is_null(value);
}

bool config_is_overridden(const struct config_fields *fields, const char *key) {
    return json_object_get(fields->overrides, key) != NULL;
}

bool config_is_outdated(const struct config_fields *fields, const char *key, const char *selector) {
    return config_is_overridden(fields, selector) && !config_is_overridden(fields, key);
}

bool config_not_null(const struct config_fields *fields, const char *key, ud_error *error) {
    return !config_is_null(fields, key) ||
           FAIL_KEY(fields, key, error, UD_ERR_INVALID, "must be a finite number");
}

bool config_is_word(const json_t *value, const char *word) {
    return json_is_string(value) && json_string_length(value) == strlen(word) &&
           strcmp(json_string_value(value), word) == 0;
}

bool config_is_int(const json_t *value, int min, int max) {
    double number = json_number_value(value);
    return json_is_number(value) && number >= min && number <= max && number == floor(number);
}

bool config_bool(struct config_fields *fields, const char *key, bool *value, ud_error *error) {
    const json_t *given = config_value(fields, key);
    if (!given) return true;
    if (!json_is_boolean(given)) return FAIL_KEY(fields, key, error, UD_ERR_INVALID, "must be true or false");
    *value = json_is_true(given);
    return true;
}

bool config_int(struct config_fields *fields, const char *key, int min, int max, int *value,
                ud_error *error) {
    const json_t *given = config_value(fields, key);
    if (!given) return true;
    if (!config_is_int(given, min, max))
        return FAIL_KEY(fields, key, error, UD_ERR_INVALID, "must be a whole number from %d to %d", min, max);
    *value = (int)json_number_value(given);
    return true;
}

bool config_real(struct config_fields *fields, const char *key, double min, double max, double *value,
                 ud_error *error) {
    const json_t *given = config_value(fields, key);
    if (!given) return true;
    double number = json_number_value(given);
    if (!json_is_number(given) || number < min || number > max)
        return FAIL_KEY(fields, key, error, UD_ERR_INVALID, "must be a number from %g to %g", min, max);
    *value = number;
    return true;
}

bool config_choice(struct config_fields *fields, const char *key, const char *const *names, size_t count,
                   int *index, ud_error *error) {
    const json_t *given = config_value(fields, key);
    if (!given) return true;
    for (*index = 0; *index < (int)count; ++*index)
        if (config_is_word(given, names[*index])) return true;

    struct buffer list = {0};
    for (size_t i = 0; i < count; i++) buffer_printf(&list, "%s%s", i ? ", " : "", names[i]);
    config_reject(fields, key, error, UD_ERR_UNSUPPORTED, "must be one of %s", buffer_string(&list));
    buffer_free(&list);
    return false;
}

bool config_is_switched_off(const json_t *value, double neutral) {
    if (!value || json_is_null(value)) return true;
    if (json_is_boolean(value)) return json_is_true(value) == neutral;
    if (json_is_number(value)) return json_number_value(value) == neutral;
    return !json_is_string(value) && json_array_size(value) + json_object_size(value) == 0;
}

bool config_refuse(struct config_fields *fields, const struct refused_key *keys, size_t count,
                   ud_error *error) {
    for (size_t i = 0; i < count; i++)
        if (json_object_get(fields->unread, keys[i].key) &&
            !config_is_switched_off(config_value(fields, keys[i].key), keys[i].neutral))
            return FAIL_KEY(fields, keys[i].key, error, UD_ERR_UNSUPPORTED,
                            "Updraft does not support %s; use a model that does without", keys[i].feature);
    return true;
}

void config_list_unread(const struct config_fields *fields, struct buffer *list) {
    for (void *at = json_object_iter(fields->unread); at; at = json_object_iter_next(fields->unread, at)) {
        if (list->length) buffer_append_string(list, ", ");
        if (fields->name) buffer_printf(list, "%s.", fields->name);
        buffer_append_string(list, json_object_iter_key(at));
    }
}

/* Keeps the start of a value's text, and stops the encoder once there is enough. */
static int quote_piece(const char *piece, size_t length, void *quote_address) {
    struct buffer *quote = quote_address;
    size_t room = MAX_QUOTED_BYTES - quote->length;
    buffer_append(quote, piece, MIN(length, room));
    return length <= room ? 0 : -1;
}

void config_reject(const struct config_fields *fields, const char *key, ud_error *error, ud_status status,
                   const char *rule, ...) {
    char text[sizeof error->message];
    va_list arguments;
    va_start(arguments, rule);
    vsnprintf(text, sizeof text, rule, arguments);
    va_end(arguments);

    struct buffer quote = {0};
    const json_t *value = json_object_get(fields->object, key);
    if (!value)
        buffer_append_string(&quote, "missing");
    else if (json_dump_callback(value, quote_piece, &quote, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) != 0)
        buffer_append_string(&quote, "...");
    error_set(error, status, "%s%s%s is %s, but %s", fields->name ? fields->name : "",
              fields->name ? "." : "", key, buffer_string(&quote), text);
    buffer_free(&quote);
}
