// One process's end of a communicator.
#pragma once

#include "hccl/links.h"
#include "runtime/queue.h"

enum { MAX_RANKS = 256 };

struct communicator {
    struct card *card;
    uint32_t rank, ranks;
    struct link *links[MAX_RANKS]; // none for its own rank
    int64_t last_capture;          // the card's number for the last capture that used it
    int captures;                  // how many have
};

// It must be the current card's.
struct communicator *communicator_from(const void *handle);
