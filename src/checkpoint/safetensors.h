/* The safetensors format: the length of a header in 8 little-endian bytes, the header, which is a JSON object
 * of NAME: {dtype, shape, data_offsets}, and then the tensors' bytes, with no gap and no overlap. */
#pragma once

#include "checkpoint/catalog.h"

/* Checks the whole header, and adds the file's tensors to the catalog. */
bool safetensors_read_header(const struct weight_file *file, struct catalog *catalog, ud_error *error);
