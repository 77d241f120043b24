/* Checks on the sizes, types and arrays that callers hand to the public kernels. */
#pragma once

#include "base/dtype.h"
#include "base/error.h"
#include "updraft/experts.h"

_Static_assert((int)UD_FLOAT32 == DTYPE_F32 && (int)UD_FLOAT16 == DTYPE_F16 && (int)UD_BFLOAT16 == DTYPE_BF16,
               "a ud_dtype is cast to a dtype");

struct array {
    const char *name;
    const void *data;
    size_t bytes;
    bool written;
};

static inline bool check_count(const char *name, size_t value, size_t least, size_t most, ud_error *error) {
    return (value >= least && value <= most) ||
           FAIL(error, UD_ERR_INVALID, "%s is %zd, but must be from %zu to %zu", name, (ptrdiff_t)value,
                least, most);
}

static inline bool check_choice(const char *name, int value, const char *type, size_t count,
                                ud_error *error) {
    return (size_t)value < count ||
           FAIL(error, UD_ERR_INVALID, "%s is %d, which is not a %s", name, value, type);
}

static inline bool check_dtype(const char *name, ud_dtype dtype, ud_error *error) {
    return check_choice(name, (int)dtype, "ud_dtype", DTYPE_COUNT, error);
}

/* Only an empty one may be NULL. One that is written may overlap no other, or it could undo the checks on it.
 */
bool check_arrays(const struct array *arrays, size_t count, ud_error *error);
