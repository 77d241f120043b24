#include "engine/sized_struct.h"

#include <string.h>

bool sized_struct_read(const struct sized_struct *kind, void *defaults, const void *given, ud_error *error) {
    const size_t size = *(const size_t *)given;
    if (size < kind->first_release_size || size > kind->size)
        return FAIL(error, UD_ERR_INVALID,
                    "size is %zu, but this library's %s has %zu bytes; start from %s, and run with a library "
                    "at least as new as the header",
                    size, kind->name, kind->size, kind->initializer);
    memcpy(defaults, given, size);
    return true;
}
