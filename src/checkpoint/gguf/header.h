/* The front of one GGUF file: typed metadata, and then each tensor's name, shape, type and place. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "checkpoint/catalog.h"
#include "checkpoint/gguf/block_types.h"

enum { GGUF_MAX_RANK = 4, GGUF_MAX_NAME = 128 };

struct gguf_tensor {
    char name[GGUF_MAX_NAME];
    const struct weight_file *file;
    const struct block_type *type;
    uint64_t shape[GGUF_MAX_RANK]; /* columns first; those that the rank lacks are 1 */
    uint64_t offset, size;         /* in bytes, within the file */
    bool used;
};

struct gguf_tensors {
    struct gguf_tensor *items;
    size_t count, capacity;
};

/* The tokenizer's lists stay as they are stored, since JSON would take ten times the memory and the time. */
enum gguf_list_name { LIST_TOKENS, LIST_MERGES, LIST_TOKEN_TYPES, LIST_SCORES, LIST_COUNT };

struct gguf_list {
    size_t offset, count; /* of its items among the header's bytes */
};

struct gguf_header {
    struct buffer bytes;
    json_t *metadata; /* strings may be any bytes; what JSON cannot hold is a string that describes it */
    struct gguf_list lists[LIST_COUNT];
};

/* Starts from {0}, and appends the file's tensors, which it has checked to lie apart and within the file.
 * Memory grows with what has been read, never with what the file claims. Free the header either way. */
bool gguf_header_read(struct gguf_header *header, const struct weight_file *file,
                      struct gguf_tensors *tensors, ud_error *error);
void gguf_header_free(struct gguf_header *header);

/* The string at `*offset` in a list of tokens or merges. Moves on to the next. */
ud_text gguf_next_string(const struct gguf_header *header, size_t *offset);

enum gguf_token_type {
    GGUF_TOKEN_NORMAL = 1,
    GGUF_TOKEN_UNKNOWN,
    GGUF_TOKEN_CONTROL,
    GGUF_TOKEN_USER_DEFINED,
    GGUF_TOKEN_UNUSED,
    GGUF_TOKEN_BYTE,
};

/* Beyond their lists, tokens are normal and score 0. */
int32_t gguf_token_type(const struct gguf_header *header, size_t id);
float gguf_token_score(const struct gguf_header *header, size_t id);
