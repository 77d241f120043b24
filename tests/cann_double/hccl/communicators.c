#include "hccl/communicators.h"

#include "runtime/handles.h"
#include "runtime/settings.h"
#include "runtime/threads.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROOT_INFO_BYTES = 4108 };

static const char NAME_PREFIX[] = "cann-double-";

struct communicator *communicator_from(const void *handle) {
    struct communicator *communicator = handle_object(HANDLE_COMMUNICATOR, handle, "comm");
    require(communicator->card == card_current(), HCCL_BAD_PARAMETER,
            "comm is device %d's, and this thread is on device %d", communicator->card->id,
            card_current()->id);
    return communicator;
}

// A real card works while its host does something else, and its peers count on that.
static void *serve_peers(void *unused) {
    static struct symbol background = {.name = "the card"};
    for (uint64_t seen = 0; links_await_news(&seen, INFINITY); api_leave()) {
        api_enter(&background);
        if (setjmp(api_escape) == 0)
            for (int id = 0; id < settings.cards; id++) queue_serve_peers(card_at(id));
    }
    return unused;
}

// The end repeats the start, which shows that all of it was passed on.
API(HcclGetRootInfo, ON_A_CARD, (char *info), (info), .refusal = HCCL_INTERNAL) {
    require(info, HCCL_NULL, "rootInfo is NULL");
    memset(info, 0, ROOT_INFO_BYTES);
    snprintf(info, ROOT_INFO_BYTES, "%s%d-%f", NAME_PREFIX, getpid(), now_ms());
    info[ROOT_INFO_BYTES - 1] = info[0];
}

static void free_communicator(struct communicator *communicator) {
    for (uint32_t rank = 0; rank < communicator->ranks; rank++) link_close(communicator->links[rank]);
    free(communicator);
}

static struct communicator *meet(const char *name, struct introduction self) {
    struct introduction *peers = scratch(self.ranks, sizeof *peers);
    struct communicator *communicator = allocate(sizeof *communicator);
    *communicator = (struct communicator){.card = card_current(), .rank = self.rank, .ranks = self.ranks};
    int problem = links_open(name, self, settings.connect_seconds, communicator->links, peers);
    if (problem) free(communicator);
    require(problem != EADDRINUSE, HCCL_BAD_PARAMETER, "two processes have the same rank");
    require(problem != EINVAL, HCCL_BAD_PARAMETER, "nRanks is %u here, and differs on a peer", self.ranks);
    if (problem) fail(HCCL_TIMEOUT, "not all of %u ranks came within HCCL_CONNECT_TIMEOUT", self.ranks);

    peers[self.rank] = self;
    for (uint32_t rank = 0; rank < self.ranks; rank++)
        for (uint32_t other = 0; other < rank; other++)
            if (peers[other].card == peers[rank].card) {
                free_communicator(communicator);
                violate(HCCL_BAD_PARAMETER, "ranks %u and %u are both on card %d", other, rank,
                        peers[rank].card);
            }
    return communicator;
}

API(HcclCommInitRootInfo, ON_A_CARD, (uint32_t ranks, const char *info, uint32_t rank, const void **handle),
    (ranks, info, rank, handle), .refusal = HCCL_INTERNAL) {
    static bool serving;
    struct card *card = card_current();
    require(info && handle, HCCL_NULL, "rootInfo and comm must not be NULL");
    require(strncmp(info, NAME_PREFIX, strlen(NAME_PREFIX)) == 0 && info[ROOT_INFO_BYTES - 1] == info[0],
            HCCL_BAD_PARAMETER, "rootInfo is not the %d bytes that HcclGetRootInfo gave", ROOT_INFO_BYTES);
    require(rank < ranks && ranks <= MAX_RANKS, HCCL_BAD_PARAMETER, "rank is %u, and nRanks %u", rank, ranks);
    if (settings.communicator_bytes > settings.memory - card->memory_used)
        fail(HCCL_NO_MEMORY, "device %d has no room for twice HCCL_BUFFSIZE", card->id);
    struct introduction self = {rank, ranks, settings.physical_cards[card->id]};
    *handle = handle_open(HANDLE_COMMUNICATOR, meet(info, self));
    card->memory_used += settings.communicator_bytes;
    if (!serving) pthread_detach(thread_start(serve_peers, NULL));
    serving = true;
}

API(HcclCommDestroy, ON_A_CARD, (const void *handle), (handle), .refusal = HCCL_INTERNAL) {
    struct communicator *communicator = communicator_from(handle);
    struct card *card = communicator->card;
    if (card->fault) queue_drop_all(card);
    require(!queue_uses_communicator(card, handle), HCCL_IN_USE,
            "a collective of comm is still queued: synchronize first");
    card->memory_used -= settings.communicator_bytes;
    handle_close(handle);
    free_communicator(communicator);
}
