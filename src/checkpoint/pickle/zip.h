/* The directory of a zip archive whose records are not compressed, as PyTorch's are. */
#pragma once

#include <jansson.h>

#include "checkpoint/catalog.h"

#define DAMAGED "the file is damaged, so download it again"

/* {0} is an empty one. */
struct zip {
    const struct weight_file *file;
    unsigned char *directory;
    json_t *entries; /* each one's offset in the directory, by its name within the archive's one folder */
};

struct extent {
    uint64_t offset, size; /* in the file */
};

/* zip_close is safe either way. */
bool zip_open(struct zip *zip, const struct weight_file *file, ud_error *error);
void zip_close(struct zip *zip);

bool zip_has(const struct zip *zip, const char *name);
bool zip_find(const struct zip *zip, const char *name, struct extent *data, ud_error *error);

static inline uint64_t little_endian(const unsigned char *bytes, size_t count) {
    uint64_t value = 0;
    for (size_t i = 0; i < count; i++) value |= (uint64_t)bytes[i] << (8 * i);
    return value;
}
