/* A map from text to token id. */
#pragma once

#include "text/tokenizer/text_list.h"

struct vocabulary {
    struct text_list texts; /* each once */
    int32_t *ids;           /* of each text */
    uint32_t *slots;        /* open addressing: one more than the index of a text, or 0 */
    size_t mask;
};

/* Both fail only when out of memory. Setting a text again replaces its id. */
bool vocabulary_init(struct vocabulary *vocabulary, size_t capacity);
bool vocabulary_set(struct vocabulary *vocabulary, ud_text text, int32_t id);

/* -1 if it is not there. */
int32_t vocabulary_find(const struct vocabulary *vocabulary, ud_text text);

void vocabulary_free(struct vocabulary *vocabulary);

/* One less than the size of a hash table for `count` items: a power of two, at most half full. */
size_t table_mask(size_t count);
