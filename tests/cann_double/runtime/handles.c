#include "runtime/handles.h"

// A handle is a serial number above the index of a slot.
enum { SLOT_BITS = 24 };

static const struct {
    const char *noun, *leak_name;
    enum status status;
} kinds[HANDLE_KINDS] = {
    [HANDLE_DEVICE_MEMORY] = {"device allocation", "device_memory", RT_BAD_PARAMETER},
    [HANDLE_HOST_MEMORY] = {"host allocation", "host_memory", RT_BAD_PARAMETER},
    [HANDLE_TENSOR] = {"tensor", "tensors", NN_INVALID},
    [HANDLE_ARRAY] = {"array", "arrays", NN_INVALID},
    [HANDLE_SCALAR] = {"scalar", "scalars", NN_INVALID},
    [HANDLE_LIST] = {"tensor list", "lists", NN_INVALID},
    [HANDLE_EXECUTOR] = {"executor", "executors", NN_INTERNAL},
    [HANDLE_STREAM] = {"stream", "streams", RT_BAD_PARAMETER},
    [HANDLE_EVENT] = {"event", "events", RT_BAD_PARAMETER},
    [HANDLE_GRAPH] = {"graph", "graphs", RT_BAD_PARAMETER},
    [HANDLE_TASK_GROUP] = {"task group", NULL, RT_BAD_PARAMETER},
    [HANDLE_COMMUNICATOR] = {"communicator", "communicators", HCCL_BAD_PARAMETER},
};

struct slot {
    const void *handle; // NULL while the slot is free
    enum handle_kind kind;
    void *object;
    size_t next_free;
};

static struct slot *slots;
static size_t slot_count, slot_capacity, first_free = SIZE_MAX;
static uintptr_t serial;
static int64_t open_count[HANDLE_KINDS];

static size_t index_of(const void *handle) {
    return (uintptr_t)handle & ((1U << SLOT_BITS) - 1);
}

const void *handle_open(enum handle_kind kind, void *object) {
    size_t index = first_free;
    if (index == SIZE_MAX) {
        if (slot_count >> SLOT_BITS) give_up("%zu objects were created and not destroyed", slot_count);
        slots = grow(slots, slot_count, &slot_capacity, sizeof *slots);
        index = slot_count++;
    } else {
        first_free = slots[index].next_free;
    }
    slots[index] =
        (struct slot){.handle = (void *)(++serial << SLOT_BITS | index), .kind = kind, .object = object};
    open_count[kind]++;
    return slots[index].handle;
}

void handle_close(const void *handle) {
    size_t index = index_of(handle);
    open_count[slots[index].kind]--;
    slots[index] = (struct slot){.next_free = first_free};
    first_free = index;
}

bool handle_is_open(const void *handle) {
    return handle && index_of(handle) < slot_count && slots[index_of(handle)].handle == handle;
}

void *handle_object(enum handle_kind kind, const void *handle, const char *name) {
    require(handle_is_open(handle) && slots[index_of(handle)].kind == kind, kinds[kind].status,
            "%s is not a live %s: it was %s", name, kinds[kind].noun,
            handle ? "destroyed, used up or never created" : "NULL");
    return slots[index_of(handle)].object;
}

int64_t handle_count(enum handle_kind kind) {
    return open_count[kind];
}

const char *handle_leak_name(enum handle_kind kind) {
    return kinds[kind].leak_name;
}
