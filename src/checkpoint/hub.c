#include "checkpoint/hub.h"

#include <string.h>

#include "base/file.h"

char *hub_locate(const char *model, unsigned wanted, const struct hub_settings *hub,
                 const struct logger *logger, ud_error *error) {
    (void)wanted, (void)hub, (void)logger;
    if (!folder_exists(model)) {
        error_set(error, UD_ERR_NOT_FOUND, "the folder %s does not exist; check the path", model);
        return NULL;
    }
    char *folder = strdup(model);
    if (!folder) error_set(error, UD_ERR_MEMORY, "out of memory for a path");
    return folder;
}
