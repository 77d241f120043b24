// What callers hold in place of pointers. A handle is never given out twice, so one that was destroyed, or is
// of another kind, is always caught.
#pragma once

#include "runtime/api.h"

enum handle_kind {
    HANDLE_DEVICE_MEMORY,
    HANDLE_HOST_MEMORY,
    HANDLE_TENSOR,
    HANDLE_ARRAY,
    HANDLE_SCALAR,
    HANDLE_LIST,
    HANDLE_EXECUTOR,
    HANDLE_STREAM,
    HANDLE_EVENT,
    HANDLE_GRAPH,
    HANDLE_TASK_GROUP,
    HANDLE_COMMUNICATOR,
    HANDLE_KINDS
};

const void *handle_open(enum handle_kind kind, void *object);
void handle_close(const void *handle);
bool handle_is_open(const void *handle);
// The object behind a handle, which must be open and of this kind. `name` is the parameter that held it.
void *handle_object(enum handle_kind kind, const void *handle, const char *name);

int64_t handle_count(enum handle_kind kind);
// NULL for a kind that callers do not destroy.
const char *handle_leak_name(enum handle_kind kind);
