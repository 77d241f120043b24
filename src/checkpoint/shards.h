/* Which files hold a model's weights. The loader and the download share these rules, so that exactly what
 * will be loaded is fetched. A set of names is a JSON object whose keys are the names. */
#pragma once

#include <jansson.h>

#include "base/error.h"

#define SHARDS_INDEX "model.safetensors.index.json"

/* The names in a folder, as a new set. */
json_t *shards_list_folder(const char *folder, ud_error *error);

/* The name of the index that shards_choose will read, or NULL. */
const char *shards_needed_index(const json_t *present);

/* The files to load, as a new set, from among those `present` in `model`, a folder or a hub id. In order of
 * preference they are ModelSlim's quant_model_weight*.safetensors, model.safetensors, the shards that the
 * index in `folder` names, a full run of NAME-00001-of-0000N.safetensors, every *.safetensors,
 * pytorch_model.bin, or the shards that its index names. */
json_t *shards_choose(const char *model, json_t *present, const char *folder, ud_error *error);

/* Whether FOLDER/NAME is below FOLDER, going by the name alone. */
bool name_stays_inside(const char *name);

bool name_ends_with(const char *name, const char *ending);
