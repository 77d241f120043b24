/* What the parts of the GGUF reader share. */
#pragma once

#include "checkpoint/gguf/gguf.h"
#include "checkpoint/gguf/header.h"

struct gguf {
    const char *path;            /* of the first split */
    struct gguf_header header;   /* the first split's */
    struct gguf_tensors tensors; /* of all splits, by name */
    struct catalog files;
};

/* NULL if there is none. */
struct gguf_tensor *gguf_find(const struct gguf *gguf, const char *format, ...) PRINTF_LIKE(2, 3);

/* How the converter laid the tensors out. It is the file's alone: no override changes it. */
struct gguf_layout {
    int layer_count, spare_layers;
    int head_count, kv_head_count, head_size;
    int paired_rows; /* so many rows of each query and key head have their two halves interleaved */
};

bool gguf_read_layout(const struct gguf *gguf, struct gguf_layout *layout, ud_error *error);

/* The ids at which generation ends, as a new list; NULL when out of memory. */
json_t *gguf_end_tokens(const struct gguf *gguf);
