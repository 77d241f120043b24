/* Files that torch.save wrote, such as pytorch_model.bin. A pickle is a program; this reader runs none of it.
 * It follows the instructions that build plain data, recognises the few calls that describe a tensor, and
 * refuses any other by name. */
#pragma once

#include "checkpoint/catalog.h"

/* Adds the file's tensors to the catalog, each checked to lie within its storage and the file. */
bool pickle_read_header(const struct weight_file *file, struct catalog *catalog, ud_error *error);
