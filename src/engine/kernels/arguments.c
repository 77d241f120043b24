#include "engine/kernels/arguments.h"

static bool overlap(const struct array *a, const struct array *b) {
    const uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    return MAX(a_start, b_start) < MIN(a_start + a->bytes, b_start + b->bytes);
}

bool check_arrays(const struct array *arrays, size_t count, ud_error *error) {
    for (const struct array *array = arrays; array < arrays + count; array++) {
        if (!array->data && array->bytes > 0) return FAIL(error, UD_ERR_INVALID, "%s is NULL", array->name);
        for (const struct array *other = arrays; other < array; other++)
            if ((array->written || other->written) && overlap(array, other))
                return FAIL(error, UD_ERR_INVALID, "%s overlaps %s, but an output needs memory of its own",
                            array->name, other->name);
    }
    return true;
}
