#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { BYTE_SET_WORDS = 8 };

struct byte_set {
    uint32_t words[BYTE_SET_WORDS];
};

static inline bool byte_set_has(const struct byte_set *set, uint32_t byte) {
    return set->words[byte / 32] >> byte % 32 & 1;
}

static inline void byte_set_add(struct byte_set *set, uint32_t first, uint32_t last) {
    for (uint32_t byte = first; byte <= last; byte++) set->words[byte / 32] |= 1u << byte % 32;
}

static inline void byte_set_join(struct byte_set *set, const struct byte_set *other) {
    for (int i = 0; i < BYTE_SET_WORDS; i++) set->words[i] |= other->words[i];
}

static inline void byte_set_keep(struct byte_set *set, const struct byte_set *other) {
    for (int i = 0; i < BYTE_SET_WORDS; i++) set->words[i] &= other->words[i];
}

/* The lowest member from `byte` on, or 256. */
static inline uint32_t byte_set_next(const struct byte_set *set, uint32_t byte) {
    for (; byte < 256; byte = (byte | 31) + 1) {
        uint32_t rest = set->words[byte / 32] >> byte % 32;
        if (rest) return byte + (uint32_t)__builtin_ctz(rest);
    }
    return 256;
}

/* The highest member up to `byte`, or 0. */
static inline uint32_t byte_set_previous(const struct byte_set *set, uint32_t byte) {
    for (int at = (int)byte; at >= 0; at = (at & ~31) - 1) {
        uint32_t rest = set->words[at / 32] << (31 - at % 32);
        if (rest) return (uint32_t)(at - __builtin_clz(rest));
    }
    return 0;
}

/* How many members there are from 1 up to `byte`. */
static inline uint32_t byte_set_rank(const struct byte_set *set, uint32_t byte) {
    int count = __builtin_popcount(set->words[byte / 32] << (31 - byte % 32)) - (int)(set->words[0] & 1);
    for (uint32_t i = 0; i < byte / 32; i++) count += __builtin_popcount(set->words[i]);
    return (uint32_t)count;
}

/* The bytes at which a run of members starts, or has just ended. */
static inline struct byte_set byte_set_edges(const struct byte_set *set) {
    struct byte_set edges;
    for (int i = 0; i < BYTE_SET_WORDS; i++)
        edges.words[i] = set->words[i] ^ (set->words[i] << 1 | (i ? set->words[i - 1] >> 31 : 0));
    return edges;
}
