/* Which files hold a GGUF model. A repository usually has one model for each quantization, told apart by a
 * tag in the name, and a large one is split as NAME-00001-of-0000N.gguf. Sets of names are as in shards.h. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* In any case. */
bool gguf_has_extension(const char *name);

/* Whether a file has the extension, or else starts as a GGUF file does. */
bool gguf_is_file(const char *path);

/* How many splits the name says that there are; 1 if it is not a split's. */
int gguf_split_count(const char *name);

/* Overwrites the name of a split with that of another, counted from 1. */
void gguf_name_split(char *name, int number);

/* The names in a folder and in its subfolders, one deep, as a new set. */
json_t *gguf_list_folder(const char *folder, ud_error *error);

bool gguf_any_model(json_t *present);

/* The files of one model, in order, as a new set, from among those `present` in `model`, a folder or a hub
 * id. With no `tag`, the model must be the only one, or else have the `usual` tag, if there is one. */
json_t *gguf_choose(const char *model, json_t *present, const char *tag, const char *usual, ud_error *error);
