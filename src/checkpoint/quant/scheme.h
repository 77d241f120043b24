/* Finds how a folder's safetensors are quantized, and gives their layers as quantized tensors. */
#pragma once

#include <jansson.h>

#include "checkpoint/catalog.h"

/* A checkpoint over `stored`, which holds the catalog's tensors as they are; or `stored` itself, if the
 * folder declares no quantization. `present` is the set of its files. Takes over `stored`, even on failure.
 */
struct checkpoint *scheme_open(struct checkpoint *stored, const struct catalog *catalog, const char *folder,
                               json_t *present, ud_error *error);
