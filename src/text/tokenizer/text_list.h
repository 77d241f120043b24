/* Many short texts, stored end to end. */
#pragma once

#include <stdlib.h>

#include "base/buffer.h"
#include "updraft/updraft.h"

struct text_list {
    struct buffer bytes;
    uint32_t *offsets; /* [count + 1] */
    size_t count;
};

static inline bool text_list_init(struct text_list *list, size_t capacity) {
    *list = (struct text_list){.offsets = calloc(capacity + 1, sizeof *list->offsets)};
    return list->offsets && buffer_reserve(&list->bytes, 0);
}

/* Makes what was appended to `bytes` since the last call the next text. */
static inline bool text_list_close(struct text_list *list) {
    list->offsets[++list->count] = (uint32_t)list->bytes.length;
    return !list->bytes.failed && list->bytes.length <= UINT32_MAX;
}

static inline ud_text text_list_get(const struct text_list *list, size_t index) {
    return (ud_text){list->bytes.data + list->offsets[index],
                     list->offsets[index + 1] - list->offsets[index]};
}

static inline void text_list_free(struct text_list *list) {
    buffer_free(&list->bytes);
    free(list->offsets);
}
