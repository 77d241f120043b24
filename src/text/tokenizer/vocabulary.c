#include "text/tokenizer/vocabulary.h"

#include <string.h>

size_t table_mask(size_t count) {
    size_t size = 2;
    while (size < 2 * count) size *= 2;
    return size - 1;
}

bool vocabulary_init(struct vocabulary *vocabulary, size_t capacity) {
    vocabulary->mask = table_mask(capacity);
    vocabulary->slots = calloc(vocabulary->mask + 1, sizeof *vocabulary->slots);
    vocabulary->ids = calloc(capacity + 1, sizeof *vocabulary->ids);
    return text_list_init(&vocabulary->texts, capacity) && vocabulary->slots && vocabulary->ids;
}

/* FNV-1a. */
static size_t hash_text(ud_text text) {
    uint64_t hash = 0xCBF29CE484222325u;
    for (size_t i = 0; i < text.length; i++) hash = (hash ^ (uint8_t)text.data[i]) * 0x100000001B3u;
    return (size_t)(hash ^ hash >> 32);
}

/* The slot that holds the text, or the empty one where it belongs. */
static uint32_t *find_slot(const struct vocabulary *vocabulary, ud_text text) {
    for (size_t at = hash_text(text);; at++) {
        uint32_t *slot = &vocabulary->slots[at & vocabulary->mask];
        if (*slot == 0) return slot;
        ud_text held = text_list_get(&vocabulary->texts, *slot - 1);
        if (held.length == text.length && memcmp(held.data, text.data, text.length) == 0) return slot;
    }
}

bool vocabulary_set(struct vocabulary *vocabulary, ud_text text, int32_t id) {
    uint32_t *slot = find_slot(vocabulary, text);
    if (*slot == 0) {
        buffer_append(&vocabulary->texts.bytes, text.data, text.length);
        if (!text_list_close(&vocabulary->texts)) return false;
        *slot = (uint32_t)vocabulary->texts.count;
    }
    vocabulary->ids[*slot - 1] = id;
    return true;
}

int32_t vocabulary_find(const struct vocabulary *vocabulary, ud_text text) {
    uint32_t slot = *find_slot(vocabulary, text);
    return slot ? vocabulary->ids[slot - 1] : -1;
}

void vocabulary_free(struct vocabulary *vocabulary) {
    text_list_free(&vocabulary->texts);
    free(vocabulary->ids);
    free(vocabulary->slots);
}
