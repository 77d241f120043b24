/* The heap blocks that the program and its listed libraries hold. Those of others, such as the C library's
 * own buffers, are no leak of ours. */
#include <pthread.h>
#include <stdlib.h>

#include "injector.h"

enum { SLOTS = 1 << 16 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const void *slots[SLOTS];

static size_t home(const void *block) {
    return ((uintptr_t)block * 0x9E3779B97F4A7C15 >> 40) % SLOTS;
}

static size_t find(const void *block) {
    size_t at = home(block);
    while (slots[at] && slots[at] != block) at = (at + 1) % SLOTS;
    return at;
}

void blocks_add(const void *block) {
    pthread_mutex_lock(&lock);
    const size_t at = find(block);
    if (!slots[at] && ++control->blocks == SLOTS) abort();
    slots[at] = block;
    pthread_mutex_unlock(&lock);
}

void blocks_remove(const void *block) {
    pthread_mutex_lock(&lock);
    size_t at = find(block);
    if (slots[at]) {
        control->blocks--;
        slots[at] = NULL;
        /* Those that follow may have been placed past this one. */
        for (const void *later; (later = slots[at = (at + 1) % SLOTS]);) {
            slots[at] = NULL;
            slots[find(later)] = later;
        }
    }
    pthread_mutex_unlock(&lock);
}
