/* Finds a model on disk, downloading it into Hugging Face's cache layout if it is named by hub id. */
#pragma once

#include "settings/settings.h"

enum hub_files {
    HUB_CONFIG = 1,
    HUB_TOKENIZER = 2,
    HUB_WEIGHTS = 4,
    HUB_WEIGHTS_LATER = 8, /* they will be wanted, so choose a format that has them */
    HUB_ONLY_GGUF = 16,
    HUB_NO_GGUF = 32,
};

/* Returns the folder that holds the `wanted` groups of files, as a new string; or a GGUF file, if it is
 * asked for or there is no other way to have them. `model` is a GGUF file, or a folder or an id with an
 * optional :TAG. A complete copy in the cache is used without asking the hub. A model need not have any
 * tokenizer files. */
char *hub_locate(const char *model, unsigned wanted, const struct hub_settings *hub,
                 const struct logger *logger, ud_error *error);
