/* GGUF's tensor types. A row is a run of blocks, each of which holds its own scales. */
#pragma once

#include "checkpoint/quant/format.h"

enum { NO_FIELD = -1 };

struct block_type {
    struct quant_format format; /* of a plain type, only the name and a block of 1 */
    size_t bytes;               /* of a block; 0 if the type is not supported */

    /* Fills in a row's codes and its groups' scales and minimums. NULL for a plain type. */
    void (*decode)(const uint8_t *blocks, size_t count, struct quant_row row);
    int scale_at, minimum_at; /* within a block */
    enum dtype dtype;
    bool adds_minimum; /* where the description subtracts it */
};

/* By its number in a file. Refuses one that is not supported, by name. */
const struct block_type *block_type_find(uint32_t number, ud_error *error);

/* False if a scale is not finite. */
bool block_type_decode(const struct block_type *type, const uint8_t *blocks, size_t columns,
                       struct quant_row row);
