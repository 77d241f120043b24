/* Finds a model's chat templates and special tokens in the files where transformers keeps them. A NULL
 * folder has no files. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* An object from templates' names to their source, for `choice` as chat_template_load takes it. It always has
 * a "default". The caller owns the reference. */
json_t *chat_files_read_templates(const char *folder, const json_t *config, const char *choice,
                                  ud_error *error);

/* An object from variables' names, such as "bos_token", to tokens' text. */
json_t *chat_files_read_tokens(const char *folder, const json_t *config, ud_error *error);

/* A JSON file of the folder, or an empty object if there is no such file. */
json_t *chat_files_read_json(const char *folder, const char *name, ud_error *error);
