#include "runtime/memory.h"

#include "runtime/handles.h"
#include "runtime/queue.h"
#include "runtime/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MIB = 1 << 20, POISON_FILE_BYTES = 4 * MIB };
enum policy { HUGE_FIRST, HUGE_ONLY, NORMAL_ONLY };

struct allocation {
    uintptr_t address;
    size_t bytes;
    char *data;
    struct card *card; // NULL for pinned memory
    size_t charged;
    const void *handle;
};

static struct allocation *allocations; // sorted by address
static size_t allocation_count, allocation_capacity;

static size_t round_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit * unit;
}

static size_t count_up_to(uintptr_t address) {
    size_t low = 0, high = allocation_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (allocations[middle].address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct allocation *allocation_at(const void *address) {
    size_t count = count_up_to((uintptr_t)address);
    if (!count) return NULL;
    struct allocation *found = &allocations[count - 1];
    return (uintptr_t)address - found->address < found->bytes ? found : NULL;
}

static void insert(struct allocation allocation) {
    allocation.handle = handle_open(allocation.card ? HANDLE_DEVICE_MEMORY : HANDLE_HOST_MEMORY, NULL);
    allocations = grow(allocations, allocation_count, &allocation_capacity, sizeof allocation);
    size_t at = count_up_to(allocation.address);
    memmove(&allocations[at + 1], &allocations[at], (allocation_count++ - at) * sizeof allocation);
    allocations[at] = allocation;
}

static struct span span_in(const struct allocation *allocation, const void *address, size_t bytes,
                           enum status status, const char *name) {
    size_t offset = (uintptr_t)address - allocation->address;
    require(bytes <= allocation->bytes - offset, status,
            "%s takes %zu bytes from offset %zu, past the end of an allocation of %zu", name, bytes, offset,
            allocation->bytes);
    return (struct span){.address = (uintptr_t)address,
                         .bytes = bytes,
                         .data = allocation->data + offset,
                         .allocation = allocation->handle,
                         .on_device = allocation->card != NULL};
}

struct span memory_on_device(const void *address, size_t bytes, enum status status, const char *name) {
    const struct allocation *allocation = allocation_at(address);
    require(allocation && allocation->card, status, "%s, at %p, is not in device memory", name, address);
    require(allocation->card == card_current(), status, "%s is on device %d, and this thread on device %d",
            name, allocation->card->id, card_current()->id);
    return span_in(allocation, address, bytes, status, name);
}

struct span memory_on_host(const void *address, size_t bytes, const char *name) {
    require(address, ACL_BAD_PARAMETER, "%s is NULL", name);
    const struct allocation *allocation = allocation_at(address);
    if (!allocation)
        return (struct span){.address = (uintptr_t)address, .bytes = bytes, .data = (char *)address};
    require(!allocation->card, RT_BAD_PARAMETER, "%s is in device memory, not on the host", name);
    return span_in(allocation, address, bytes, RT_BAD_PARAMETER, name);
}

struct span memory_anywhere(const void *address, size_t bytes, const char *name) {
    const struct allocation *allocation = allocation_at(address);
    if (allocation && !allocation->card) return memory_on_host(address, bytes, name);
    return memory_on_device(address, bytes, RT_BAD_PARAMETER, name);
}

bool spans_overlap(const struct span *a, const struct span *b) {
    return a->bytes && b->bytes && a->address < b->address + b->bytes && b->address < a->address + a->bytes;
}

static char *map(void *at, size_t bytes, int protection, int file) {
    int flags = MAP_PRIVATE | MAP_NORESERVE | (at ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS : 0);
    void *mapped = mmap(at, bytes, protection, flags, file, 0);
    if (mapped == MAP_FAILED) give_up("cannot map %zu bytes: %s", bytes, strerror(errno));
    return mapped;
}

void poison(void *data, size_t bytes) {
    unsigned char *at = data;
    for (size_t i = 0; i < bytes && i < 2; i++) at[i] = (uintptr_t)(at + i) % 2 ? 0x7F : 0xFF;
    for (size_t done = 2; done < bytes; done *= 2)
        memcpy(at + done, at, done < bytes - done ? done : bytes - done);
}

static int poison_file(void) {
    static int file = -1;
    if (file >= 0) return file;
    char *contents = allocate(POISON_FILE_BYTES);
    poison(contents, POISON_FILE_BYTES);
    file = memfd_create("poison", MFD_CLOEXEC);
    if (file < 0 || write(file, contents, POISON_FILE_BYTES) != POISON_FILE_BYTES)
        give_up("cannot make a file in memory: %s", strerror(errno));
    free(contents);
    return file;
}

// One small file, mapped copy-on-write again and again: a page costs nothing until it is written.
static char *map_poisoned(size_t bytes) {
    char *data = map(NULL, bytes, PROT_READ | PROT_WRITE, -1);
    for (size_t at = 0; at < bytes; at += POISON_FILE_BYTES)
        map(data + at, bytes - at < POISON_FILE_BYTES ? bytes - at : POISON_FILE_BYTES,
            PROT_READ | PROT_WRITE, poison_file());
    return data;
}

void span_fill(const struct span *span, int value) {
    if (value || !span->on_device || span->bytes < MIB) {
        memset(span->data, value, span->bytes);
        return;
    }
    size_t page = sysconf(_SC_PAGESIZE);
    size_t head = round_up((uintptr_t)span->data, page) - (uintptr_t)span->data;
    size_t middle = (span->bytes - head) / page * page;
    memset(span->data, 0, head);
    map(span->data + head, middle, PROT_READ | PROT_WRITE, -1);
    memset(span->data + head + middle, 0, span->bytes - head - middle);
}

static size_t charge_for(size_t bytes, enum policy policy) {
    size_t padded = round_up(bytes, 32) + (on_950() ? 0 : 32);
    bool huge = policy == HUGE_ONLY || (policy == HUGE_FIRST && bytes > MIB);
    return round_up(padded, huge ? 2 * MIB : 512);
}

API(aclrtMalloc, ON_A_CARD, (void **address, size_t bytes, int policy), (address, bytes, policy),
    .refusal = RT_OUT_OF_MEMORY) {
    require(address, ACL_BAD_PARAMETER, "devPtr is NULL");
    require(bytes, ACL_BAD_PARAMETER, "size is 0");
    require(policy >= HUGE_FIRST && policy <= NORMAL_ONLY, ACL_BAD_PARAMETER, "policy is %d, not 0, 1 or 2",
            policy);
    struct card *card = card_current();
    size_t left = settings.memory - card->memory_used;
    if (bytes > left || charge_for(bytes, policy) > left)
        fail(RT_OUT_OF_MEMORY, "out of memory: %zu bytes were asked for, and device %d has %zu left", bytes,
             card->id, left);
    size_t charged = charge_for(bytes, policy);
    card->memory_used += (int64_t)charged;
    *address = map(NULL, bytes + 1, PROT_NONE, -1); // so that its end is not the start of another
    insert((struct allocation){(uintptr_t)*address, bytes, map_poisoned(bytes), card, charged, NULL});
}

API(aclrtMallocHost, ON_A_CARD, (void **address, size_t bytes), (address, bytes),
    .refusal = RT_OUT_OF_MEMORY) {
    require(address, ACL_BAD_PARAMETER, "hostPtr is NULL");
    require(bytes, ACL_BAD_PARAMETER, "size is 0");
    if (posix_memalign(address, 64, bytes))
        fail(RT_OUT_OF_MEMORY, "the host has no room for %zu bytes", bytes);
    poison(*address, bytes);
    insert((struct allocation){.address = (uintptr_t)*address, .bytes = bytes, .data = *address});
}

static struct allocation take_out(const void *address, bool on_device) {
    struct allocation *found = allocation_at(address);
    require(found && found->address == (uintptr_t)address && (found->card != NULL) == on_device,
            ACL_BAD_PARAMETER, "%p is not the start of a live %s allocation", address,
            on_device ? "device" : "pinned");
    struct allocation taken = *found;
    queue_require_unused(&(struct span){.address = taken.address, .bytes = taken.bytes, .written = true},
                         "the memory");
    handle_close(taken.handle);
    memmove(found, found + 1, (&allocations[--allocation_count] - found) * sizeof *found);
    return taken;
}

API(aclrtFree, ON_A_CARD, (void *address), (address)) {
    struct allocation allocation = take_out(address, true);
    allocation.card->memory_used -= (int64_t)allocation.charged;
    munmap(address, allocation.bytes + 1);
    munmap(allocation.data, allocation.bytes);
}

API(aclrtFreeHost, ON_A_CARD, (void *address), (address)) {
    free(take_out(address, false).data);
}

API(aclrtGetMemInfo, ON_A_CARD, (int kind, size_t *available, size_t *total), (kind, available, total)) {
    enum { HBM = 1 };
    require(available && total, ACL_BAD_PARAMETER, "free and total must not be NULL");
    require(kind == HBM, ACL_BAD_PARAMETER, "attr is %d, but this card's memory is ACL_HBM_MEM (1)", kind);
    *total = settings.memory;
    *available = settings.memory - card_current()->memory_used;
}
