/* What is asked of a folder or a repository, and which format answers it. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct wanted {
    unsigned files;  /* of enum hub_files */
    const char *tag; /* of a GGUF model, or NULL */
};

/* `present` is the set of the names there. */
bool wanted_is_gguf(const struct wanted *wanted, json_t *present);
