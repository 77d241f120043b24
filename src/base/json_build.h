/* Building JSON values so that a failed allocation gives NULL, and never a value with a part missing. */
#pragma once

#include <jansson.h>

/* Takes over both, either of which may be NULL, and returns the list with the item at its end. */
static inline json_t *json_appended(json_t *list, json_t *item) {
    if (json_array_append_new(list, item) == 0) return list;
    json_decref(list);
    return NULL;
}

/* A new object that shares the values. json_copy would skip a member that it has no memory for. */
static inline json_t *json_object_clone(json_t *object) {
    json_t *clone = json_object();
    if (json_object_update(clone, object) == 0) return clone;
    json_decref(clone);
    return NULL;
}
