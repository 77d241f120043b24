/* Lists of words, each stored once and numbered in the order of arrival, so that equal lists have equal
 * numbers. A list may carry a few more words, its notes, which take no part in comparisons.
 *
 * A pool can continue another, which it only reads. That is how matchers share a compiled grammar. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/macros.h"

#define POOL_NONE UINT32_MAX

/* {.note_words = n} is an empty one. */
struct pool {
    uint32_t note_words;
    const struct pool *base; /* which has none itself */
    uint32_t first, end;     /* the numbers of the lists that are stored here */

    uint32_t *words, *starts; /* list i is at starts[i - first], notes first */
    size_t word_capacity, start_capacity;
    uint64_t *slots; /* open addressing: a hash, and below it one more than a number */
    size_t slot_count;
};

static inline struct pool pool_continue(const struct pool *base) {
    return (struct pool){.note_words = base->note_words, .base = base, .first = base->end, .end = base->end};
}

/* POOL_NONE if it is not there. */
uint32_t pool_find(const struct pool *pool, const uint32_t *list, size_t length);

/* A new list's notes are zero. POOL_NONE when out of memory. It moves the pool's lists. */
uint32_t pool_add(struct pool *pool, const uint32_t *list, size_t length, bool *is_new);

static inline uint32_t *pool_notes(const struct pool *pool, uint32_t id) {
    if (id < pool->first) pool = pool->base;
    return pool->words + pool->starts[id - pool->first];
}

static inline const uint32_t *pool_list(const struct pool *pool, uint32_t id) {
    return pool_notes(pool, id) + pool->note_words;
}

static inline uint32_t pool_length(const struct pool *pool, uint32_t id) {
    if (id < pool->first) pool = pool->base;
    const uint32_t *start = pool->starts + (id - pool->first);
    return start[1] - start[0] - pool->note_words;
}

/* Without the base's. */
static inline size_t pool_bytes(const struct pool *pool) {
    return (pool->word_capacity + pool->start_capacity) * sizeof(uint32_t) +
           pool->slot_count * sizeof(uint64_t);
}

/* Both leave it empty and fit for use. Clearing keeps a little memory. */
void pool_clear(struct pool *pool);
void pool_free(struct pool *pool);

/* Sorts `count` records of `width` words, drops the repeated ones and returns how many are left. */
size_t sort_records(uint32_t *records, size_t count, size_t width);
