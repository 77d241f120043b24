#include "text/chat_files.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json_file.h"

enum { MAX_TEMPLATE_BYTES = 16 << 20 };

#define TEMPLATE_SUFFIX ".jinja"

static const struct {
    const char *name, *source;
} built_in_templates[] = {
    {"chatml", "{% for message in messages %}"
               "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
               "{% endfor %}"
               "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"},
    /* The model knows no roles. A message's images come first, unless its text says where they go. */
    {"deepseek-ocr", "{{ bos_token }}{% for message in messages %}"
                     "{% if message.content is string %}{{ message.content }}{% else %}"
                     "{% set text = message.content | selectattr('type', 'equalto', 'text')"
                     " | map(attribute='text') | join %}"
                     "{% set images = message.content | selectattr('type', 'equalto', 'image') | list %}"
                     "{% for image in images[text.split('<image>') | length - 1:] %}<image>\n{% endfor %}"
                     "{{ text }}{% endif %}{% endfor %}"},
};

static bool ends_with(const char *text, const char *suffix) {
    return strlen(text) >= strlen(suffix) && strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

/* Takes over `value`, which is NULL after a failed allocation. */
static bool put(json_t *object, const char *key, json_t *value, ud_error *error) {
    return json_object_set_new_nocheck(object, key, value) == 0 || FAIL_MEMORY(error, "a chat template");
}

static json_t *new_object(ud_error *error) {
    json_t *object = json_object();
    if (!object) error_set(error, UD_ERR_MEMORY, "out of memory for a chat template");
    return object;
}

static json_t *keep_if(bool ok, json_t *object) {
    if (ok) return object;
    json_decref(object);
    return NULL;
}

static char *path_in(const char *folder, const char *name, ud_error *error) {
    char *path = path_join(folder, name);
    if (!path) error_set(error, UD_ERR_MEMORY, "out of memory for a path");
    return path;
}

json_t *chat_files_read_json(const char *folder, const char *name, ud_error *error) {
    if (!folder) return new_object(error);
    char *path = path_in(folder, name, error);
    bool found;
    json_t *root = !path || !path_find(path, &found, error) ? NULL
                   : found                                  ? json_file_load(path, error)
                                                            : new_object(error);
    free(path);
    return root;
}

/* ---- Templates ---- */

static bool add_file(json_t *templates, const char *name, const char *path, ud_error *error) {
    struct buffer text = {0};
    bool ok = file_read_text(path, MAX_TEMPLATE_BYTES, &text, error) &&
              (text.length || strcmp(name, "default") != 0 ||
               FAIL(error, UD_ERR_INVALID, "%s is empty; put a Jinja template in it", path)) &&
              put(templates, name, json_stringn_nocheck(buffer_string(&text), text.length), error);
    buffer_free(&text);
    return ok;
}

static bool add_file_if_present(json_t *templates, const char *name, const char *folder, const char *file,
                                ud_error *error) {
    char *path = path_in(folder, file, error);
    bool found;
    const bool ok =
        path && path_find(path, &found, error) && (!found || add_file(templates, name, path, error));
    free(path);
    return ok;
}

struct named_files {
    json_t *templates;
    const char *folder;
};

static bool add_named_file(void *context, const char *file, ud_error *error) {
    const struct named_files *files = context;
    if (!ends_with(file, TEMPLATE_SUFFIX)) return true;
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%.*s", (int)(strlen(file) - strlen(TEMPLATE_SUFFIX)), file);
    return add_file_if_present(files->templates, name, files->folder, file, error);
}

static bool add_named_files(json_t *templates, const char *model_folder, ud_error *error) {
    char *folder = path_in(model_folder, "additional_chat_templates", error);
    const enum path_kind kind = folder ? path_examine(folder, error) : PATH_UNKNOWN;
    const bool ok = kind == PATH_FOLDER ? folder_visit(folder, add_named_file,
                                                       &(struct named_files){templates, folder}, error)
                                        : kind != PATH_UNKNOWN;
    free(folder);
    return ok;
}

static bool add_source(json_t *templates, const char *name, json_t *source, const char *file,
                       ud_error *error) {
    if (name && json_is_string(source)) return put(templates, name, json_incref(source), error);
    return FAIL(
        error, UD_ERR_CORRUPT,
        "\"chat_template\" in %s must be a string, or a list of objects with a \"name\" and a \"template\"",
        file);
}

/* The "chat_template" of a JSON file: one template, or several with names. */
static bool add_field(json_t *templates, const json_t *root, const char *file, ud_error *error) {
    json_t *field = json_object_get(root, "chat_template"), *entry;
    if (!field || json_is_null(field)) return true;
    if (!json_is_array(field) && !json_is_object(field))
        return add_source(templates, "default", field, file, error);
    const char *name;
    json_object_foreach(field, name, entry) {
        if (!add_source(templates, name, entry, file, error)) return false;
    }
    for (size_t i = 0; (entry = json_array_get(field, i)); i++) {
        name = json_string_value(json_object_get(entry, "name"));
        if (!add_source(templates, name, json_object_get(entry, "template"), file, error)) return false;
    }
    return true;
}

/* The first of three places that has any template supplies them all. */
static bool add_model_templates(json_t *templates, const char *folder, const json_t *config,
                                ud_error *error) {
    if (folder &&
        (!add_file_if_present(templates, "default", folder, "chat_template" TEMPLATE_SUFFIX, error) ||
         !add_named_files(templates, folder, error)))
        return false;
    if (!json_object_size(templates) && !add_field(templates, config, "tokenizer_config.json", error))
        return false;
    if (json_object_size(templates)) return true;
    json_t *root = chat_files_read_json(folder, "chat_template.json", error);
    bool ok = root && add_field(templates, root, "chat_template.json", error);
    json_decref(root);
    return ok;
}

static bool add_chosen_file(json_t *templates, const char *path, ud_error *error) {
    const char *extension = strrchr(path, '.');
    if (!extension || strcasecmp(extension, ".json") != 0) return add_file(templates, "default", path, error);
    json_t *root = json_file_load(path, error);
    bool ok = root && add_field(templates, root, path, error);
    json_decref(root);
    return ok && (json_object_get(templates, "default") ||
                  FAIL(error, UD_ERR_INVALID,
                       "%s has no default \"chat_template\"; give a Jinja template instead", path));
}

static bool fail_choice(json_t *templates, const char *choice, ud_error *error) {
    struct buffer names = {0};
    for (void *at = json_object_iter(templates); at; at = json_object_iter_next(templates, at))
        buffer_printf(&names, ", %s", json_object_iter_key(at));
    for (size_t i = 0; i < COUNT_OF(built_in_templates); i++)
        buffer_printf(&names, ", %s", built_in_templates[i].name);
    const char *list = names.failed ? "" : names.data + strlen(", ");
    if (choice)
        error_set(error, UD_ERR_INVALID, "--chat-template %s is neither a file nor one of these names: %s",
                  choice, list);
    else
        error_set(error, UD_ERR_NOT_FOUND,
                  "the model has no %schat template; give --chat-template a file or one of these names: %s",
                  json_object_size(templates) ? "default " : "", list);
    buffer_free(&names);
    return false;
}

/* Leaves the chosen template as the only one. */
static bool choose_by_name(json_t *templates, const char *choice, ud_error *error) {
    json_t *source = json_incref(json_object_get(templates, choice));
    size_t i = 0;
    while (i < COUNT_OF(built_in_templates) && strcmp(choice, built_in_templates[i].name) != 0) i++;
    if (!source && i == COUNT_OF(built_in_templates)) return fail_choice(templates, choice, error);
    json_object_clear(templates);
    return put(templates, "default", source ? source : json_string(built_in_templates[i].source), error);
}

json_t *chat_files_read_templates(const char *folder, const json_t *config, const char *choice,
                                  ud_error *error) {
    json_t *templates = new_object(error);
    if (!templates) return NULL;
    const enum path_kind kind = choice ? path_examine(choice, error) : PATH_ABSENT;
    if (kind == PATH_UNKNOWN) return keep_if(false, templates);
    if (kind == PATH_FILE) return keep_if(add_chosen_file(templates, choice, error), templates);
    if (!add_model_templates(templates, folder, config, error)) return keep_if(false, templates);
    if (choice) return keep_if(choose_by_name(templates, choice, error), templates);
    return keep_if(json_object_get(templates, "default") || fail_choice(templates, NULL, error), templates);
}

/* ---- Special tokens ---- */

/* A token is a string, or an object with its "content". A null takes an earlier one away. */
static bool add_tokens(json_t *tokens, const json_t *source, const char *suffix, ud_error *error) {
    const char *name;
    json_t *token;
    json_object_foreach((json_t *)source, name, token) {
        if (!ends_with(name, suffix)) continue;
        if (json_is_object(token)) token = json_object_get(token, "content");
        if (json_is_null(token)) json_object_del(tokens, name);
        if (json_is_string(token) && !put(tokens, name, json_incref(token), error)) return false;
    }
    return true;
}

static bool add_file_tokens(json_t *tokens, const json_t *root, ud_error *error) {
    return root && add_tokens(tokens, root, "_token", error) &&
           add_tokens(tokens, json_object_get(root, "extra_special_tokens"), "", error);
}

json_t *chat_files_read_tokens(const char *folder, const json_t *config, ud_error *error) {
    json_t *tokens = new_object(error);
    bool ok = tokens && add_file_tokens(tokens, config, error);
    /* transformers takes a config that lists its added tokens to be complete, and otherwise prefers the map.
     */
    if (ok && !json_object_get(config, "added_tokens_decoder")) {
        json_t *map = chat_files_read_json(folder, "special_tokens_map.json", error);
        ok = add_file_tokens(tokens, map, error);
        json_decref(map);
    }
    return keep_if(ok, tokens);
}
