// The cards, and which of them each thread is on. A card's address serves as its default context.
#pragma once

#include "runtime/api.h"

struct card {
    int id;
    int references; // aclrtSetDevice less aclrtResetDevice
    int64_t memory_used;
    int stream_count, event_count;
    struct stream *streams, *default_stream;
    bool consistent;   // a matmul row's result does not depend on its position
    enum status fault; // stays until the last reference goes
    char fault_message[512];
};

bool cards_initialized(void);
struct card *card_at(int id);
// The calling thread's card, which it must have.
struct card *card_current(void);
// Whether CANN_DOUBLE_FAULT is for the card that this process last set.
bool card_takes_faults(void);
// Keeps the first fault.
void card_set_fault(struct card *card, enum status status, const char *message);
