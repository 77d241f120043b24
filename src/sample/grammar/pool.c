#include "sample/grammar/pool.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

enum { FIRST_SLOT_COUNT = 64, KEPT_SLOT_COUNT = 256, FEW_RECORDS = 12 };

/* Grammars come from clients. An address differs with each run, so they cannot aim at one slot. */
static uint32_t hash_list(const uint32_t *list, size_t length) {
    uint64_t hash = (uintptr_t)pool_find + length;
    for (size_t i = 0; i < length; i++) {
        hash = (hash + list[i]) * 0x9E3779B97F4A7C15u;
        hash ^= hash >> 29;
    }
    return (uint32_t)(hash * 0xBF58476D1CE4E5B9u >> 32);
}

static int compare_words(const uint32_t *a, const uint32_t *b, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (a[i] != b[i]) return a[i] < b[i] ? -1 : 1;
    return 0;
}

static uint32_t find_hashed(const struct pool *pool, uint32_t hash, const uint32_t *list, size_t length) {
    for (; pool; pool = pool->base) {
        size_t mask = pool->slot_count - 1;
        for (size_t at = hash & mask; pool->slots && pool->slots[at]; at = (at + 1) & mask) {
            uint32_t id = (uint32_t)pool->slots[at] - 1;
            if (pool->slots[at] >> 32 == hash && pool_length(pool, id) == length &&
                compare_words(pool_list(pool, id), list, length) == 0)
                return id;
        }
    }
    return POOL_NONE;
}

uint32_t pool_find(const struct pool *pool, const uint32_t *list, size_t length) {
    return find_hashed(pool, hash_list(list, length), list, length);
}

static void place(uint64_t *slots, size_t slot_count, uint64_t entry) {
    size_t at = (entry >> 32) & (slot_count - 1);
    while (slots[at]) at = (at + 1) & (slot_count - 1);
    slots[at] = entry;
}

static bool grow_slots(struct pool *pool) {
    size_t count = MAX(pool->slot_count * 2, (size_t)FIRST_SLOT_COUNT);
    uint64_t *slots = calloc(count, sizeof *slots);
    if (!slots) return false;
    for (size_t i = 0; i < pool->slot_count; i++)
        if (pool->slots[i]) place(slots, count, pool->slots[i]);
    free(pool->slots);
    pool->slots = slots;
    pool->slot_count = count;
    return true;
}

uint32_t pool_add(struct pool *pool, const uint32_t *list, size_t length, bool *is_new) {
    uint32_t hash = hash_list(list, length), id = find_hashed(pool, hash, list, length);
    *is_new = false;
    if (id != POOL_NONE) return id;

    size_t count = pool->end - pool->first, start = count ? pool->starts[count] : 0;
    size_t end = start + pool->note_words + length;
    if (end >= UINT32_MAX || !ARRAY_RESERVE(pool->words, pool->word_capacity, end + 1) ||
        !ARRAY_RESERVE(pool->starts, pool->start_capacity, count + 2) ||
        (count * 2 >= pool->slot_count && !grow_slots(pool)))
        return POOL_NONE;
    for (size_t i = 0; i < pool->note_words; i++) pool->words[start + i] = 0;
    for (size_t i = 0; i < length; i++) pool->words[start + pool->note_words + i] = list[i];
    pool->starts[count] = (uint32_t)start;
    pool->starts[count + 1] = (uint32_t)end;
    place(pool->slots, pool->slot_count, (uint64_t)hash << 32 | (pool->end + 1));
    *is_new = true;
    return pool->end++;
}

void pool_clear(struct pool *pool) {
    if (pool->slot_count > KEPT_SLOT_COUNT)
        pool_free(pool);
    else if (pool->slots)
        memset(pool->slots, 0, pool->slot_count * sizeof *pool->slots);
    pool->end = pool->first;
}

void pool_free(struct pool *pool) {
    free(pool->words);
    free(pool->starts);
    free(pool->slots);
    *pool = (struct pool){
        .note_words = pool->note_words, .base = pool->base, .first = pool->first, .end = pool->first};
}

static int compare_records(const void *a, const void *b, void *width) {
    return compare_words(a, b, *(const size_t *)width);
}

static void sort_few(uint32_t *records, size_t count, size_t width) {
    for (size_t i = 1; i < count; i++)
        for (uint32_t *at = records + i * width; at > records && compare_words(at - width, at, width) > 0;
             at -= width)
            for (uint32_t *word = at; word < at + width; word++) {
                uint32_t later = *word;
                *word = *(word - width);
                *(word - width) = later;
            }
}

size_t sort_records(uint32_t *records, size_t count, size_t width) {
    if (count <= FEW_RECORDS)
        sort_few(records, count, width);
    else
        qsort_r(records, count, width * sizeof *records, compare_records, &width);
    size_t kept = MIN(count, (size_t)1);
    for (size_t i = 1; i < count; i++)
        if (compare_words(records + (kept - 1) * width, records + i * width, width) != 0)
            memmove(records + kept++ * width, records + i * width, width * sizeof *records);
    return kept;
}
