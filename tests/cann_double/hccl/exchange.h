// What every collective comes to: a rank sends a letter to each peer that takes part, and its stream goes on
// once it has one from each. So a call that differs between two ranks is seen by both.
#pragma once

#include "hccl/communicators.h"
#include "nnopbase/numbers.h"

// With one rank, which may be the caller's own. Either span may be empty.
struct parcel {
    bool takes_part;
    struct span sent, received;
};

struct exchange {
    struct kernel kernel;
    char call[CALL_TEXT_BYTES];
    struct parcel *parcels; // by rank
    bool sums;              // what it receives, in the order of the ranks
    enum type type;
};

// It lasts until the call ends, unless it is submitted.
struct exchange *exchange_begin(const char *name, const void *communicator, const char *call_format, ...)
    PRINTF_LIKE(3);
void exchange_submit(struct exchange *exchange, const void *stream);
