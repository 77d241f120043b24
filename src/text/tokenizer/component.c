#include "text/tokenizer/component.h"

#include <string.h>

#include "base/buffer.h"
#include "base/utf8.h"

enum { MAX_SEQUENCE_DEPTH = 8 };

static bool refuse_type(const struct component_family *family, ud_text type, ud_error *error) {
    struct buffer names = {0};
    for (size_t i = 0; i < family->type_count; i++) buffer_printf(&names, "%s, ", family->types[i].name);
    error_set(error, UD_ERR_UNSUPPORTED, "type \"%.*s\" is not supported (only %sSequence)", QUOTED(type),
              buffer_string(&names));
    buffer_free(&names);
    return false;
}

static bool add_component(const struct component_family *family, const json_t *json, int depth, void *target,
                          ud_error *error) {
    ud_text name;
    if (!field_text(json, "type", &name, error)) return false;
    for (const struct component_type *type = family->types; type < family->types + family->type_count; type++)
        if (strcmp(name.data, type->name) == 0)
            return !type->add || type->add(target, json, error) || FAIL_IN(error, "%s", type->name);
    if (strcmp(name.data, "Sequence") != 0) return refuse_type(family, name, error);

    const json_t *members = json_object_get(json, family->sequence_key);
    if (!json_is_array(members))
        return FAIL(error, UD_ERR_CORRUPT, "Sequence: \"%s\" must be a list", family->sequence_key);
    if (depth == MAX_SEQUENCE_DEPTH)
        return FAIL(error, UD_ERR_UNSUPPORTED, "sequences nest deeper than the limit of %d",
                    MAX_SEQUENCE_DEPTH);
    for (size_t i = 0; i < json_array_size(members); i++)
        if (!add_component(family, json_array_get(members, i), depth + 1, target, error)) return false;
    return true;
}

bool components_add(const struct component_family *family, const json_t *description, void *target,
                    ud_error *error) {
    return !field_is_set(description, family->key) ||
           add_component(family, json_object_get(description, family->key), 0, target, error) ||
           FAIL_IN(error, "%s", family->key);
}

bool field_is_set(const json_t *json, const char *key) {
    const json_t *value = json_object_get(json, key);
    return value && !json_is_null(value);
}

bool field_text(const json_t *json, const char *key, ud_text *text, ud_error *error) {
    const json_t *value = json_object_get(json, key);
    if (!json_is_string(value)) return FAIL(error, UD_ERR_CORRUPT, "\"%s\" must be a string", key);
    *text = (ud_text){json_string_value(value), json_string_length(value)};
    return true;
}

bool field_character(const json_t *json, const char *key, ud_text *text, ud_error *error) {
    if (!field_text(json, key, text, error)) return false;
    int32_t code;
    return (text->length > 0 && utf8_decode(text->data, text->length, &code) == text->length) ||
           FAIL(error, UD_ERR_CORRUPT, "\"%s\" must be one character, not \"%.*s\"", key, QUOTED(*text));
}

bool field_count(const json_t *json, const char *key, size_t *count, ud_error *error) {
    const json_t *value = json_object_get(json, key);
    if (!json_is_integer(value) || json_integer_value(value) < 0)
        return FAIL(error, UD_ERR_CORRUPT, "\"%s\" must be an integer, 0 or more", key);
    *count = (size_t)json_integer_value(value);
    return true;
}

bool field_flag(const json_t *json, const char *key, bool *flag, ud_error *error) {
    if (!field_is_set(json, key)) return true;
    const json_t *value = json_object_get(json, key);
    *flag = json_is_true(value);
    return json_is_boolean(value) || FAIL(error, UD_ERR_CORRUPT, "\"%s\" must be true or false", key);
}

bool field_choice(const json_t *json, const char *key, const char *const *names, int *choice,
                  ud_error *error) {
    if (!field_is_set(json, key)) return true;
    ud_text name;
    if (!field_text(json, key, &name, error)) return false;
    for (*choice = 0; names[*choice]; ++*choice)
        if (strcmp(name.data, names[*choice]) == 0) return true;
    return FAIL(error, UD_ERR_UNSUPPORTED, "%s \"%.*s\" is not supported", key, QUOTED(name));
}
