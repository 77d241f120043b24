#include "base/dtype.h"

const char *dtype_name(enum dtype dtype) {
    static const char *const names[DTYPE_COUNT] = {"float32", "float16", "bfloat16"};
    return names[dtype];
}

void dtype_convert(void *out, enum dtype to, const void *in, enum dtype from, size_t count) {
    if (to == from) {
        memcpy(out, in, count * dtype_size(to));
        return;
    }
    for (size_t i = 0; i < count; i++) dtype_set(to, out, i, dtype_get(from, in, i));
}
