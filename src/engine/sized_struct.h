/* Public structs that grow from release to release. */
#pragma once

#include "base/error.h"

/* Its first field is its size as the caller was compiled. So a new field must not lie in the padding at its
 * end; tests/python/test_abi.py has the sizes so far. */
struct sized_struct {
    const char *name, *initializer;
    size_t first_release_size, size;
};

/* Lays the caller's struct over `defaults`, so that fields added since its release keep theirs. */
bool sized_struct_read(const struct sized_struct *kind, void *defaults, const void *given, ud_error *error);
