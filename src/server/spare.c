#include "server/spare.h"

#include <errno.h>
#include <event2/event.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

enum {
    UNIT = 64,
    UNITS = (2 << 20) / UNIT,
    BUFFER_BYTES = 1024, /* libevent's least */
    BUFFER_UNITS = UNITS / 4,
    LOW_UNITS = UNITS / 2,
};

static struct {
    _Alignas(UNIT) char units[UNITS][UNIT];
    uint16_t lengths[UNITS]; /* at each block's first unit, and 0 elsewhere */
    _Atomic size_t used;
} store;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* UNITS or more for a block of the heap. */
static size_t unit_of(const void *block) {
    return ((uintptr_t)block - (uintptr_t)store.units) / UNIT;
}

static void *take_first_fit(size_t length) {
    for (size_t start = 0, at = 0; at < UNITS;) {
        if (store.lengths[at]) {
            start = at += store.lengths[at];
        } else if (++at - start == length) {
            store.lengths[start] = (uint16_t)length;
            store.used += length;
            return store.units[start];
        }
    }
    return NULL;
}

static void *take(size_t size) {
    const size_t length = size / UNIT + 1;
    pthread_mutex_lock(&lock);
    void *block = size < BUFFER_BYTES || store.used + length <= BUFFER_UNITS ? take_first_fit(length) : NULL;
    pthread_mutex_unlock(&lock);
    errno = ENOMEM;
    return block;
}

void *spare_allocate(size_t size) {
    void *block = malloc(size);
    return block ? block : take(size);
}

void spare_free(void *block) {
    const size_t unit = unit_of(block);
    if (unit >= UNITS) {
        free(block);
        return;
    }
    pthread_mutex_lock(&lock);
    store.used -= store.lengths[unit];
    store.lengths[unit] = 0;
    pthread_mutex_unlock(&lock);
}

static void *spare_resize(void *block, size_t size) {
    const size_t unit = unit_of(block);
    const bool on_heap = unit >= UNITS;
    void *moved = on_heap ? realloc(block, MAX(size, (size_t)1)) : malloc(size);
    if (moved && on_heap) return moved;
    if (!moved && !(moved = take(size))) return NULL;
    const size_t old_size = on_heap ? malloc_usable_size(block) : (size_t)store.lengths[unit] * UNIT;
    if (block) memcpy(moved, block, MIN(size, old_size));
    spare_free(block);
    return moved;
}

void spare_back_libevent(void) {
    event_set_mem_functions(spare_allocate, spare_resize, spare_free);
}

bool spare_is_low(void) {
    return store.used > LOW_UNITS;
}
