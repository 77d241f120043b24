#include "checkpoint/hub.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/hub/snapshot.h"

#define WHAT_TO_GIVE "give a model's folder, a GGUF file, or a hub id such as ORG/NAME"

/* For a model that is no folder and no GGUF file, and cannot be an id. */
static bool explain_bad_model(const char *model, enum path_kind kind, ud_error *error) {
    if (strstr(model, "://"))
        return FAIL(error, UD_ERR_INVALID, "the model is given as a web address; " WHAT_TO_GIVE);
    if (kind == PATH_FILE) return FAIL(error, UD_ERR_INVALID, "%s is a file; " WHAT_TO_GIVE, model);
    return FAIL(error, UD_ERR_NOT_FOUND, "the %s \"%s\" does not exist%s; " WHAT_TO_GIVE,
                gguf_has_extension(model) ? "file" : "folder", model,
                *model == '~' ? " (only a shell expands ~)" : "");
}

/* Takes a new string, which is NULL after a failed allocation. */
static char *checked(char *path, ud_error *error) {
    if (!path) error_set_memory(error, "a path");
    return path;
}

static char *locate_in_folder(const char *folder, const struct wanted *wanted, const struct logger *logger,
                              ud_error *error) {
    /* A folder that may not be listed may still have the files that are opened by name. */
    json_t *present = gguf_list_folder(folder, error);
    if (!present && access(folder, R_OK) == 0) return NULL;
    if (!wanted_is_gguf(wanted, present)) {
        json_decref(present);
        return checked(strdup(folder), error);
    }
    json_t *files = present ? gguf_choose(folder, present, wanted->tag, NULL, error) : NULL;
    char *path =
        files ? checked(path_join(folder, json_object_iter_key(json_object_iter(files))), error) : NULL;
    if (path) log_line(logger, LOG_INFO, "using %s", path);
    json_decref(files);
    json_decref(present);
    return path;
}

static char *locate_by_id(const char *id, const struct wanted *wanted, const struct hub_settings *hub,
                          const struct logger *logger, ud_error *error) {
    struct repo repo;
    char path[PATH_MAX];
    if (!repo_init(&repo, id, hub, logger, error) || !snapshot_obtain(&repo, wanted, path, error))
        return NULL;
    return checked(strdup(path), error);
}

/* A missing file is not taken for an id, although ORG/NAME.gguf can be one: such a model has a tag too. */
static bool is_id(const char *name, const struct wanted *wanted) {
    return repo_id_is_valid(name) && (wanted->tag || !gguf_has_extension(name));
}

char *hub_locate(const char *model, unsigned wanted, const struct hub_settings *hub,
                 const struct logger *logger, ud_error *error) {
    /* What is out of reach is not taken for an id, which would name another model. */
    enum path_kind kind = path_examine(model, error);
    if (kind == PATH_UNKNOWN) return NULL;
    const char *colon = kind == PATH_ABSENT ? strrchr(model, ':') : NULL;
    const struct wanted request = {wanted, colon && colon[1] && !strstr(model, "://") ? colon + 1 : NULL};
    const bool is_gguf_file = kind == PATH_FILE && gguf_is_file(model);
    if ((is_gguf_file || request.tag) && (wanted & HUB_NO_GGUF)) {
        error_set(error, UD_ERR_INVALID, "%s names a GGUF model; leave out --load-format safetensors", model);
        return NULL;
    }
    char *name = checked(strndup(model, request.tag ? (size_t)(colon - model) : strlen(model)), error);
    if (!name || is_gguf_file) return name;
    char *path = NULL;
    if (request.tag) kind = path_examine(name, error);
    if (kind == PATH_FOLDER)
        path = locate_in_folder(name, &request, logger, error);
    else if (kind == PATH_ABSENT && is_id(name, &request))
        path = locate_by_id(name, &request, hub, logger, error);
    else if (kind != PATH_UNKNOWN)
        explain_bad_model(model, request.tag ? PATH_ABSENT : kind, error);
    free(name);
    return path;
}
