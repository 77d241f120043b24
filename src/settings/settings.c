#include "settings/settings.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_text.h"
#include "base/utf8.h"
#include "settings/parallel.h"
#include "settings/speculation.h"

const struct settings_variable settings_variables[] = {
    {"HF_ENDPOINT", offsetof(struct settings, hub.endpoint)},
    {"HF_TOKEN", offsetof(struct settings, hub.token)},
    {"SSL_CERT_FILE", offsetof(struct settings, hub.ca_file)},
    {"SSL_CERT_DIR", offsetof(struct settings, hub.ca_dir)},
    {"ASCEND_HOME_PATH", offsetof(struct settings, ascend_home)},
    {NULL, 0},
};

static struct flag_set flags_to_read(const struct settings *settings) {
    return settings_flags((struct settings *)settings);
}

bool settings_init(struct settings *settings, ud_error *error) {
    *settings = (struct settings){.hub.endpoint = strdup("https://huggingface.co"),
                                  .given = json_object(),
                                  .inert_variables = json_array()};
    if (!settings->hub.endpoint || !settings->given || !settings->inert_variables)
        return FAIL_MEMORY(error, "the settings");
    struct flag_set set = settings_flags(settings);
    return flags_init(&set, error);
}

/* These two replace a borrowed pointer with an owned one, or on failure with NULL. */
static bool own_string(char **string) {
    if (!*string) return true;
    *string = strdup(*string);
    return *string;
}

static bool own_json(json_t **json) {
    if (!*json) return true;
    *json = json_deep_copy(*json);
    return *json;
}

bool settings_copy(struct settings *copy, const struct settings *settings, ud_error *error) {
    *copy = *settings;
    bool owned = own_json(&copy->given);
    owned &= own_json(&copy->inert_variables);
    for (const struct settings_variable *at = settings_variables; at->name; at++)
        owned &= own_string(settings_variable_in(copy, at));

    struct flag_set set = settings_flags(copy);
    for (const struct flag *flag = set.flags; flag < set.flags + set.count; flag++) {
        if (flag->use != FLAG_APPLIED) continue;
        void *field = (char *)copy + flag->offset;
        if (flag_holds_string(flag)) owned &= own_string(field);
        if (flag_holds_json(flag)) owned &= own_json(field);
    }
    return owned || FAIL_MEMORY(error, "the settings");
}

void settings_free(struct settings *settings) {
    struct flag_set set = settings_flags(settings);
    flags_free(&set);
    for (const struct settings_variable *at = settings_variables; at->name; at++)
        free(*settings_variable_in(settings, at));
    json_decref(settings->given);
    json_decref(settings->inert_variables);
    *settings = (struct settings){0};
}

/* NULL unless the text is a JSON array of strings, none of them empty. */
static json_t *parse_items(const char *text, json_error_t *problem) {
    json_t *list = json_parse_string(text, 0, problem);
    size_t count = 0;
    while (json_string_length(json_array_get(list, count))) count++;
    if (count && count == json_array_size(list)) return list;
    json_decref(list);
    return NULL;
}

bool settings_set(struct settings *settings, const char *name, const char *value, ud_error *error) {
    if (!name || !value) return FAIL(error, UD_ERR_INVALID, "an option needs a name and a value, not NULL");
    if (strncmp(name, "--", 2) == 0) name += 2;
    struct flag_set set = settings_flags(settings);
    struct flag_match match;
    if (!flag_find(&set, 1, name, strlen(name), &match, error)) return false;
    json_error_t problem = {0};
    json_t *items = flag_is_list(match.flag) ? parse_items(value, &problem) : NULL;
    if (!items && json_lacked_memory(&problem)) return FAIL_MEMORY(error, name);
    const bool assigned = items ? flag_assign(match, items, error) : flag_assign_text(match, value, error);
    json_decref(items);
    return assigned;
}

/* A key travels in a header, so one that no client could send would lock everybody out. */
static bool check_key(const char *name, const char *key, ud_error *error) {
    for (const char *at = key; at && *at; at++)
        if ((unsigned char)*at < ' ' || (*at == ' ' && (at == key || !at[1])))
            return FAIL(error, UD_ERR_INVALID,
                        "--%s holds a control character, or begins or ends with a space; remove it", name);
    return true;
}

bool settings_check(const struct settings *settings, ud_error *error) {
    if (!settings->model_path)
        return FAIL(error, UD_ERR_INVALID, "--model-path is required: give a folder or a hub id");
    if (settings->enable_priority_scheduling && strcmp(settings->schedule_policy, "lpm") == 0)
        return FAIL(error, UD_ERR_INVALID,
                    "--enable-priority-scheduling and --schedule-policy lpm are two policies; give one");
    return speculation_check(settings, error) && parallel_check(settings, error) &&
           check_key("api-key", settings->api_key, error) &&
           check_key("admin-api-key", settings->admin_api_key, error);
}

const char *settings_schedule_policy(const struct settings *settings) {
    return settings->enable_priority_scheduling ? "priority" : settings->schedule_policy;
}

struct logger settings_logger(const struct settings *settings) {
    static const char *const names[] = {[LOG_DEBUG] = "debug",
                                        [LOG_INFO] = "info",
                                        [LOG_WARNING] = "warning",
                                        [LOG_ERROR] = "error",
                                        [LOG_SILENT] = "critical"};
    for (size_t level = 0; settings->log_level && level < COUNT_OF(names); level++)
        if (strcmp(settings->log_level, names[level]) == 0) return (struct logger){level};
    return (struct logger){LOG_INFO};
}

void settings_log_inert(const struct settings *settings) {
    struct logger logger = settings_logger(settings);
    struct flag_set set = flags_to_read(settings);
    for (const struct flag *flag = set.flags; flag < set.flags + set.count; flag++) {
        json_t *value = json_object_get(set.given, flag->name);
        if (flag->use == FLAG_INERT && value && !json_is_false(value))
            log_line(&logger, LOG_INFO, "--%s has no effect (%s)", flag->name, flag->group);
    }
    for (size_t i = 0; i < json_array_size(settings->inert_variables); i++)
        log_line(&logger, LOG_INFO, "the variable %s has no effect",
                 json_string_value(json_array_get(settings->inert_variables, i)));
}

/* A path need not be UTF-8, but JSON must. */
static bool mend_string(json_t *value) {
    if (!json_is_string(value) || utf8_is_valid(json_string_value(value), json_string_length(value)))
        return true;
    char *text = strdup(json_string_value(value));
    if (text) utf8_make_printable(text);
    bool mended = json_string_set(value, text) == 0;
    free(text);
    return mended;
}

static bool add_value(json_t *object, const struct flag_set *set, const struct flag *flag) {
    char key[FLAG_MAX_NAME_LENGTH + 1] = {0};
    for (size_t i = 0; flag->name[i]; i++) key[i] = flag->name[i] == '-' ? '_' : flag->name[i];
    json_t *value = flag_value(set, flag);
    bool added = json_object_set_new(object, key, value) == 0 && mend_string(value);
    for (size_t i = 0; added && i < json_array_size(value); i++)
        added = mend_string(json_array_get(value, i));
    return added;
}

json_t *settings_to_json(const struct settings *settings) {
    struct flag_set set = flags_to_read(settings);
    json_t *object = json_object();
    for (size_t i = 0; object && i < set.count; i++) {
        if (set.flags[i].secret || add_value(object, &set, &set.flags[i])) continue;
        json_decref(object);
        return NULL;
    }
    return object;
}
