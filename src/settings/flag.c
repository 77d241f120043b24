#include "settings/flag.h"

#include <stdlib.h>
#include <string.h>

static void *field_of(const struct flag_set *set, const struct flag *flag) {
    return (char *)set->fields + flag->offset;
}

static void clear_field(const struct flag *flag, void *field) {
    if (flag_holds_string(flag)) {
        free(*(char **)field);
        *(char **)field = NULL;
    } else if (flag_holds_json(flag)) {
        json_decref(*(json_t **)field);
        *(json_t **)field = NULL;
    }
}

static bool store_field(const struct flag *flag, void *field, json_t *value, ud_error *error) {
    clear_field(flag, field);
    switch (flag->type) {
    case FLAG_SWITCH: *(bool *)field = json_is_true(value); break;
    case FLAG_INTEGER: *(int64_t *)field = json_integer_value(value); break;
    case FLAG_REAL: *(double *)field = json_real_value(value); break;
    case FLAG_TEXT:
    case FLAG_CHOICE:
        *(char **)field = strdup(json_string_value(value));
        if (!*(char **)field) return FAIL_MEMORY(error, flag->name);
        break;
    default: *(json_t **)field = json_incref(value);
    }
    return true;
}

static json_t *load_field(const struct flag *flag, const void *field) {
    switch (flag->type) {
    case FLAG_SWITCH: return json_boolean(*(const bool *)field);
    case FLAG_INTEGER: return json_integer(*(const int64_t *)field);
    case FLAG_REAL: return json_real(*(const double *)field);
    case FLAG_TEXT:
    case FLAG_CHOICE: return *(char *const *)field ? json_string_nocheck(*(char *const *)field) : json_null();
    default: return *(json_t *const *)field ? json_deep_copy(*(json_t *const *)field) : json_null();
    }
}

static json_t *default_value(const struct flag *flag, ud_error *error) {
    if (flag->initial) return flag_parse(flag, flag->initial, error);
    return flag->type == FLAG_SWITCH ? json_false() : json_null();
}

bool flags_init(const struct flag_set *set, ud_error *error) {
    for (size_t i = 0; i < set->count; i++) {
        const struct flag *flag = &set->flags[i];
        if (flag->use != FLAG_APPLIED || !flag->initial) continue;
        json_t *value = default_value(flag, error);
        bool stored = value && store_field(flag, field_of(set, flag), value, error);
        json_decref(value);
        if (!stored) return false;
    }
    return true;
}

void flags_free(const struct flag_set *set) {
    for (size_t i = 0; i < set->count; i++)
        if (set->flags[i].use == FLAG_APPLIED) clear_field(&set->flags[i], field_of(set, &set->flags[i]));
}

static bool require_default(const struct flag *flag, const json_t *value, ud_error *error) {
    json_t *initial = default_value(flag, error);
    if (!initial) return false;
    bool same = json_equal(value, initial);
    json_decref(initial);
    if (same) return true;
    return FAIL(error, UD_ERR_UNSUPPORTED,
                "--%s is refused: Updraft does not support %s; leave the flag out%s%s", flag->name,
                flag->group, flag->initial ? " or set it to " : "", flag->initial ? flag->initial : "");
}

bool flag_assign(struct flag_match match, json_t *value, ud_error *error) {
    const struct flag *flag = match.flag;
    if (flag->use == FLAG_REFUSED) return require_default(flag, value, error);
    if (match.set->given && !flag->secret && json_object_set(match.set->given, flag->name, value) != 0)
        return FAIL_MEMORY(error, flag->name);
    return flag->use == FLAG_INERT || store_field(flag, field_of(match.set, flag), value, error);
}

bool flag_assign_text(struct flag_match match, const char *text, ud_error *error) {
    json_t *value = flag_parse(match.flag, text, error);
    bool assigned = value && flag_assign(match, value, error);
    json_decref(value);
    return assigned;
}

json_t *flag_value(const struct flag_set *set, const struct flag *flag) {
    json_t *given = json_object_get(set->given, flag->name);
    if (flag->use != FLAG_APPLIED) return given ? json_deep_copy(given) : default_value(flag, &(ud_error){0});

    json_t *value = load_field(flag, field_of(set, flag));
    if (json_is_number(value) && json_number_value(value) == 0 && !flag->initial && !given) {
        json_decref(value);
        return json_null();
    }
    return value;
}
