#include "checkpoint/hub.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "checkpoint/hub/snapshot.h"
#include "checkpoint/shards.h"

#define WHAT_TO_GIVE "give a model's folder, or a hub id such as ORG/NAME"

/* For a model that is no folder and cannot be an id. */
static bool explain_bad_model(const char *model, ud_error *error) {
    if (strstr(model, "://"))
        return FAIL(error, UD_ERR_INVALID, "the model is given as a web address; " WHAT_TO_GIVE);
    struct stat info;
    if (stat(model, &info) == 0)
        return FAIL(error, UD_ERR_INVALID, "%s is %s; " WHAT_TO_GIVE, model,
                    name_ends_with(model, ".gguf") ? "a GGUF file, which is not supported" : "a file");
    if (errno != ENOENT && errno != ENOTDIR)
        return FAIL_ERRNO(error, errno, "cannot open the folder %.500s", model);
    return FAIL(error, UD_ERR_NOT_FOUND, "the folder \"%s\" does not exist%s; " WHAT_TO_GIVE, model,
                *model == '~' ? " (only a shell expands ~)" : "");
}

static bool locate_by_id(const char *model, unsigned wanted, const struct hub_settings *hub,
                         const struct logger *logger, char folder[PATH_MAX], ud_error *error) {
    if (file_exists(model) || !repo_id_is_valid(model)) return explain_bad_model(model, error);
    struct repo repo;
    return repo_init(&repo, model, hub, logger, error) && snapshot_obtain(&repo, wanted, error) &&
           snapshot_path(&repo, folder, error);
}

char *hub_locate(const char *model, unsigned wanted, const struct hub_settings *hub,
                 const struct logger *logger, ud_error *error) {
    char snapshot[PATH_MAX];
    bool local = folder_exists(model);
    if (!local && !locate_by_id(model, wanted, hub, logger, snapshot, error)) return NULL;
    char *folder = strdup(local ? model : snapshot);
    if (!folder) error_set(error, UD_ERR_MEMORY, "out of memory for a path");
    return folder;
}
