/* The hub's variables, with the precedence and spellings of huggingface_hub, CANN's, and those of MPI's
 * launchers. An empty one counts as unset. */
#include "settings/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

enum { MAX_TOKEN_FILE_BYTES = 1 << 16 };

static const char *lookup(char *const *environment, ud_text name) {
    for (; *environment; environment++) {
        if (strncmp(*environment, name.data, name.length) != 0 || (*environment)[name.length] != '=')
            continue;
        const char *value = *environment + name.length + 1;
        return *value ? value : NULL;
    }
    return NULL;
}

/* The value of the first of these variables that is set. */
static const char *first_of(char *const *environment, const char *names) {
    const char *value = NULL;
    for (ud_text name; !value && (name = flag_next_word(&names, " ")).length;)
        value = lookup(environment, name);
    return value;
}

static bool is_true(const char *value) {
    bool truth;
    return value && (strcmp(value, "1") == 0 || (flag_parse_truth(value, &truth) && truth));
}

/* Appends a path with a leading ~, $NAME and ${NAME} replaced. What is not set stays as it is. */
static void expand_path(char *const *environment, const char *path, struct buffer *expanded) {
    const char *home = first_of(environment, "HOME");
    if (home && path[0] == '~' && (!path[1] || path[1] == '/')) {
        buffer_append_string(expanded, home);
        path++;
    }
    while (*path) {
        bool braced = path[0] == '$' && path[1] == '{';
        ud_text name = {path + 1 + braced, 0};
        while (*path == '$' &&
               (isalnum((unsigned char)name.data[name.length]) || name.data[name.length] == '_'))
            name.length++;
        const char *value = NULL;
        if (name.length && (!braced || name.data[name.length] == '}')) value = lookup(environment, name);
        if (value) {
            buffer_append_string(expanded, value);
            path = name.data + name.length + braced;
        } else {
            buffer_append_byte(expanded, *path++);
        }
    }
}

/* The path that one of `variables` gives, else `name` in Hugging Face's folder. Empty if there is no home. */
static struct buffer hub_path(char *const *environment, const char *variables, const char *name) {
    static const struct {
        const char *variable, *below;
    } homes[] = {{"HF_HOME", ""}, {"XDG_CACHE_HOME", "/huggingface"}, {"HOME", "/.cache/huggingface"}};
    struct buffer path = {0};
    const char *value = first_of(environment, variables);
    if (value) expand_path(environment, value, &path);
    for (size_t i = 0; !value && i < COUNT_OF(homes); i++) {
        value = first_of(environment, homes[i].variable);
        if (!value) continue;
        expand_path(environment, value, &path);
        buffer_printf(&path, "%s/%s", homes[i].below, name);
    }
    return path;
}

/* Moves the text into the field, unless it is empty. False when out of memory. */
static bool take(char **field, struct buffer *text) {
    bool failed = text->failed;
    if (text->length && !failed) {
        free(*field);
        *field = buffer_release(text);
    }
    buffer_free(text);
    return !failed;
}

/* Copies a value, which may be NULL, without any of `trailing` at its end. */
static bool take_trimmed(char **field, const char *value, const char *trailing) {
    size_t length = value ? strlen(value) : 0;
    while (length && strchr(trailing, value[length - 1])) length--;
    struct buffer text = {0};
    if (length) buffer_append(&text, value, length);
    return take(field, &text);
}

/* The token goes into a header, so no line break may stay in it. */
static void append_token(struct buffer *token, const char *text) {
    for (text += strspn(text, " \t\r\n"); *text; text++)
        if (*text != '\r' && *text != '\n') buffer_append_byte(token, *text);
    while (token->length && isspace((unsigned char)token->data[token->length - 1]))
        buffer_truncate(token, token->length - 1);
}

/* Most models need no token, so a file that cannot be read does not stop a start. */
static void read_token_file(const struct settings *settings, char *const *environment, struct buffer *token) {
    struct buffer path = hub_path(environment, "HF_TOKEN_PATH", "token"), text = {0};
    struct logger logger = settings_logger(settings);
    ud_error problem;
    if (path.failed) {
        token->failed = true;
    } else if (path.length && path_examine(path.data, &problem) != PATH_ABSENT) {
        if (file_read_text(path.data, MAX_TOKEN_FILE_BYTES, &text, &problem))
            append_token(token, buffer_string(&text));
        else
            log_line(&logger, LOG_WARNING, "going on without a hub token: %s", problem.message);
    }
    buffer_free(&path);
    buffer_free(&text);
}

static bool read_token(struct settings *settings, char *const *environment) {
    if (is_true(first_of(environment, "HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return true;
    struct buffer token = {0};
    const char *value = first_of(environment, "HF_TOKEN HUGGING_FACE_HUB_TOKEN");
    if (value) append_token(&token, value);
    if (!token.length) read_token_file(settings, environment, &token);
    return take(&settings->hub.token, &token);
}

static bool read_cache_dir(struct settings *settings, char *const *environment) {
    struct buffer path = {0};
    if (json_object_get(settings->given, "download-dir") && settings->hub.cache_dir[0] == '~')
        expand_path(environment, settings->hub.cache_dir, &path);
    else if (!settings->hub.cache_dir)
        path = hub_path(environment, "HF_HUB_CACHE HUGGINGFACE_HUB_CACHE", "hub");
    return take(&settings->hub.cache_dir, &path);
}

static bool read_certificates(struct hub_settings *hub, char *const *environment) {
    const char *bundle = first_of(environment, "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE");
    return take_trimmed(&hub->ca_dir, first_of(environment, "SSL_CERT_DIR"), "") &&
           take_trimmed(bundle && folder_exists(bundle) ? &hub->ca_dir : &hub->ca_file, bundle, "");
}

/* 0 if the value is missing or is no count. */
static int count_in(const char *value) {
    const long count = value ? strtol(value, NULL, 10) : 0;
    return count > 0 && count <= INT32_MAX ? (int)count : 0;
}

/* Open MPI's and PMIx's are read so that a launch that MPICH cannot join is refused, and does not start a
 * server for each task. */
static void read_launcher(struct parallel_settings *parallel, char *const *environment) {
    parallel->launched_rank = count_in(first_of(environment, "PMI_RANK OMPI_COMM_WORLD_RANK PMIX_RANK"));
    parallel->launched_size = count_in(first_of(environment, "PMI_SIZE OMPI_COMM_WORLD_SIZE"));
    if (!parallel->launched_size && first_of(environment, "PMIX_RANK"))
        parallel->launched_size = count_in(first_of(environment, "SLURM_STEP_NUM_TASKS"));
}

#define CAPACITY_VARIABLE "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"

static bool read_capacity(struct settings *settings, char *const *environment, ud_error *error) {
    static const char flag[] = "deepep-max-dispatch-tokens";
    const char *value = first_of(environment, CAPACITY_VARIABLE);
    return !value || json_object_get(settings->given, flag) || settings_set(settings, flag, value, error) ||
           FAIL_IN(error, CAPACITY_VARIABLE);
}

#define AFFINITY_VARIABLE "SGLANG_SET_CPU_AFFINITY"

static void read_binding(struct settings *settings, char *const *environment) {
    const char *value = first_of(environment, AFFINITY_VARIABLE);
    if (value && !json_object_get(settings->given, "disable-cpu-binding"))
        settings->parallel.unbound = !is_true(value);
}

static bool is_inert(const char *variable) {
    static const char *const prefixes[] = {"SGLANG_", "STREAMS_PER_DEVICE=", "PYTORCH_NPU_ALLOC_CONF="};
    if (strncmp(variable, CAPACITY_VARIABLE "=", sizeof CAPACITY_VARIABLE) == 0 ||
        strncmp(variable, AFFINITY_VARIABLE "=", sizeof AFFINITY_VARIABLE) == 0)
        return false;
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(variable, prefixes[i], strlen(prefixes[i])) == 0) return true;
    return false;
}

/* Launch scripts for SGLang set these. */
static bool note_inert_variables(json_t *names, char *const *environment) {
    json_array_clear(names);
    for (; *environment; environment++)
        if (is_inert(*environment) &&
            json_array_append_new(names, json_stringn_nocheck(*environment, strcspn(*environment, "="))) != 0)
            return false;
    return true;
}

bool settings_read_environment(struct settings *settings, char *const *environment, ud_error *error) {
    if (!environment) return true;
    if (!read_capacity(settings, environment, error)) return false;
    read_binding(settings, environment);
    read_launcher(&settings->parallel, environment);
    struct hub_settings *hub = &settings->hub;
    hub->offline = is_true(first_of(environment, "HF_HUB_OFFLINE TRANSFORMERS_OFFLINE"));
    bool read = take_trimmed(&hub->endpoint, first_of(environment, "HF_ENDPOINT"), "/") &&
                read_cache_dir(settings, environment) && read_token(settings, environment) &&
                read_certificates(hub, environment) &&
                take_trimmed(&settings->ascend_home, first_of(environment, "ASCEND_HOME_PATH"), "") &&
                note_inert_variables(settings->inert_variables, environment);
    return read || FAIL_MEMORY(error, "the environment's settings");
}
