/* The bytes are pairs of a name and a value, each ended by a NUL. A value is JSON, unless it is text, which
 * need not be UTF-8. */
#include "settings/packing.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_text.h"

static const char version_name[] = "updraft", offline_name[] = "HF_HUB_OFFLINE";

static void append_pair(struct buffer *bytes, const char *name, const char *value) {
    if (!value) return;
    buffer_append(bytes, name, strlen(name) + 1);
    buffer_append(bytes, value, strlen(value) + 1);
}

static bool append_flag(struct buffer *bytes, const struct flag_set *set, const struct flag *flag) {
    json_t *value = flag_value(set, flag);
    const bool as_it_is = json_is_null(value) || flag_holds_string(flag);
    char *text = as_it_is ? NULL : json_print(value, JSON_ENCODE_ANY);
    append_pair(bytes, flag->name, as_it_is ? json_string_value(value) : text);
    const bool appended = value && (as_it_is || text);
    free(text);
    json_decref(value);
    return appended;
}

bool settings_pack(const struct settings *settings, bool with_environment, struct buffer *bytes,
                   ud_error *error) {
    const struct flag_set set = settings_flags((struct settings *)settings);
    append_pair(bytes, version_name, UPDRAFT_VERSION);
    for (const struct flag *flag = set.flags; flag < set.flags + set.count; flag++)
        if (flag->use == FLAG_APPLIED && !flag->secret && !append_flag(bytes, &set, flag))
            return FAIL(error, UD_ERR_INVALID, "cannot pass --%s to the other ranks; write it in UTF-8",
                        flag->name);
    for (const struct settings_variable *at = settings_variables; with_environment && at->name; at++)
        append_pair(bytes, at->name, *settings_variable_in(settings, at));
    if (with_environment && settings->hub.offline) append_pair(bytes, offline_name, "1");
    return !bytes->failed || FAIL_MEMORY(error, "the settings");
}

static bool unpack_flag(struct settings *settings, const char *name, const char *text, ud_error *error) {
    const struct flag_set set = settings_flags(settings);
    struct flag_match match;
    if (!flag_find(&set, 1, name, strlen(name), &match, error)) return false;
    json_t *value = flag_holds_string(match.flag) ? json_string_nocheck(text)
                                                  : json_parse_string(text, JSON_DECODE_ANY, NULL);
    const bool assigned = value ? flag_assign(match, value, error) : FAIL_MEMORY(error, name);
    json_decref(value);
    return assigned;
}

static bool unpack_pair(struct settings *settings, const char *name, const char *value, ud_error *error) {
    if (strcmp(name, version_name) == 0)
        return strcmp(value, UPDRAFT_VERSION) == 0 ||
               FAIL(error, UD_ERR_INVALID,
                    "this is Updraft " UPDRAFT_VERSION ", but rank 0 is %.20s; use one version", value);
    if (strcmp(name, offline_name) == 0) return settings->hub.offline = true;
    for (const struct settings_variable *at = settings_variables; at->name; at++) {
        if (strcmp(name, at->name) != 0) continue;
        char **field = settings_variable_in(settings, at);
        free(*field);
        return (*field = strdup(value)) || FAIL_MEMORY(error, name);
    }
    return unpack_flag(settings, name, value, error);
}

bool settings_unpack(struct settings *settings, const struct buffer *bytes, ud_error *error) {
    const char *name = buffer_string(bytes), *end = name + bytes->length;
    while (name < end) {
        const char *value = name + strlen(name) + 1;
        if (value >= end) return FAIL(error, UD_ERR_CORRUPT, "the settings from rank 0 are cut short");
        if (!unpack_pair(settings, name, value, error)) return false;
        name = value + strlen(value) + 1;
    }
    return true;
}
