// Device and pinned allocations. A device address lies in a range that the host can neither read nor write;
// the bytes are in a second mapping.
#pragma once

#include "runtime/cards.h"

// A range of bytes that some work reads or writes.
struct span {
    uintptr_t address;
    size_t bytes;
    char *data;             // where the double finds them
    const void *allocation; // a handle; NULL for ordinary host memory
    bool on_device;
    bool written;
};

// The range must lie within one allocation of the current card.
struct span memory_on_device(const void *address, size_t bytes, enum status status, const char *name);
// The range must lie within one pinned allocation, or be ordinary host memory.
struct span memory_on_host(const void *address, size_t bytes, const char *name);
// Whichever of the two the address is.
struct span memory_anywhere(const void *address, size_t bytes, const char *name);

bool spans_overlap(const struct span *a, const struct span *b);
void span_fill(const struct span *span, int value);
// Fills with what reads as NaN in every float type, and as an index far out of range.
void poison(void *data, size_t bytes);
