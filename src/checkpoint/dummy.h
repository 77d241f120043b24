/* Made-up tensors, for running a model of which there is only a config. */
#pragma once

#include "checkpoint/checkpoint.h"

struct dummy_tensor;

/* Puts a new tensor at the head of `*list`, which owns it. A vector has rank 1 and one row. */
const struct tensor *dummy_tensor_add(struct dummy_tensor **list, const char *name, enum dtype dtype,
                                      size_t rank, size_t rows, size_t columns, ud_error *error);

void dummy_tensors_free(struct dummy_tensor *list);
