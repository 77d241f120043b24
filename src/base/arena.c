#include "base/arena.h"

#include <linux/mempolicy.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

static const size_t HUGE_PAGE = (size_t)2 << 20, MAX_SHARED_CHUNK = (size_t)128 << 20;

struct arena_chunk {
    struct arena_chunk *previous;
    char *start, *next, *end;
};

/* Chunks grow with the arena, because each one leaves part of a huge page unused. */
static size_t chunk_size(const struct arena *arena, size_t needed) {
    return ROUND_UP(MAX(needed, MIN(arena->used, MAX_SHARED_CHUNK)), HUGE_PAGE) + HUGE_PAGE;
}

static bool add_chunk(struct arena *arena, size_t size) {
    struct arena_chunk *chunk = malloc(sizeof *chunk);
    char *start =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (!chunk || start == MAP_FAILED) {
        if (start != MAP_FAILED) munmap(start, size);
        free(chunk);
        return false;
    }
    madvise(start, size, arena->huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    /* Like the advice, this is only for speed: a full node gives way to another, and a refusal is no fault.
     */
    if (arena->nodes)
        syscall(SYS_mbind, start, size, MPOL_INTERLEAVE, &arena->nodes, 8 * sizeof arena->nodes + 1, 0);
    size_t misalignment = -(uintptr_t)start % HUGE_PAGE;
    *chunk = (struct arena_chunk){arena->chunk, start, start + misalignment, start + size};
    arena->chunk = chunk;
    return true;
}

void *arena_alloc(struct arena *arena, size_t count, size_t item_size, const char *what, ud_error *error) {
    size_t bytes;
    bool sane = !__builtin_mul_overflow(count, item_size, &bytes) && bytes < SIZE_MAX / 4;
    size_t span = ROUND_UP(bytes, CACHE_LINE) + CACHE_LINE; /* the spare line is ASan's tripwire */
    bool fits = sane && arena->chunk && span <= (size_t)(arena->chunk->end - arena->chunk->next);
    if (!fits && !(sane && add_chunk(arena, chunk_size(arena, span)))) {
        error_set(error, UD_ERR_MEMORY,
                  "out of memory: cannot map %.1f MB for %s; free some, or raise the limit",
                  (sane ? (double)chunk_size(arena, span) : (double)count * (double)item_size) / 1e6, what);
        return NULL;
    }
    char *memory = arena->chunk->next;
    arena->chunk->next += span;
    arena->used += span;
    ASAN_POISON_MEMORY_REGION(memory + bytes, span - bytes);
    return memory;
}

void arena_free(struct arena *arena) {
    for (struct arena_chunk *chunk; (chunk = arena->chunk); free(chunk)) {
        arena->chunk = chunk->previous;
        ASAN_UNPOISON_MEMORY_REGION(chunk->start, chunk->next - chunk->start);
        munmap(chunk->start, chunk->end - chunk->start);
    }
    arena->used = 0;
}
