/* Finds a model on disk, downloading it into Hugging Face's cache layout if it is named by hub id. */
#pragma once

#include "settings/settings.h"

enum hub_files { HUB_CONFIG = 1, HUB_TOKENIZER = 2, HUB_WEIGHTS = 4 };

/* Returns the folder that holds the `wanted` groups of files, as a new string. `model` is a folder or an id.
 * A complete copy in the cache is used without asking the hub. A model need not have any tokenizer files. */
char *hub_locate(const char *model, unsigned wanted, const struct hub_settings *hub,
                 const struct logger *logger, ud_error *error);
