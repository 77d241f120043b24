// The wires between the processes of a communicator. A thread reads each, so sending never waits for the
// peer's own work.
#pragma once

#include "runtime/api.h"

enum { CALL_TEXT_BYTES = 96 };

// What a rank sends to a peer on reaching a collective.
struct letter {
    char call[CALL_TEXT_BYTES]; // all that the two must agree on, in words
    size_t bytes, wanted_bytes; // that follow, and that it expects in return
    struct letter *next;
    char data[];
};

struct introduction {
    uint32_t rank, ranks;
    int card;
};

struct link;

// Fills a link and an introduction for every other rank that meets under this name. Returns 0 or an errno.
int links_open(const char *name, struct introduction self, int seconds, struct link **links,
               struct introduction *peers);
void link_close(struct link *link);

// What is sent to a process that has ended is lost without a word, as on a card.
void link_send(struct link *link, const struct letter *head, const void *data);
bool link_has_letter(struct link *link);
// The caller frees it.
struct letter *link_take(struct link *link);

// Waits until there is news since `*seen`: a letter, or an announcement. False once now_ms() is `end_ms`.
bool links_await_news(uint64_t *seen, double end_ms);
void links_announce(void);
