/* What carries a world's bytes: MPI, or in tests the threads of one process.
 *
 * Every exchange is made of sends and receives that do not block. MPI's collectives spin without limit and
 * cannot say whom they wait for, and a direct exchange is one round where theirs are several. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "comm/comm.h"

/* A rank sleeps on a bell, in memory that the ranks of a host share. It has many, so that a message wakes
 * only the thread that waits for it. */
enum { BELLS_PER_RANK = 61 };
struct bell {
    alignas(CACHE_LINE) _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
};

typedef uintptr_t transport_handle;

/* It is called by one thread at a time. Ranks are the world's. */
struct transport {
    int rank, size;
    struct bell **bells; /* each rank's first; NULL for a rank on another host */

    bool (*send)(struct transport *self, int peer, int tag, const void *data, size_t bytes,
                 transport_handle *handle, ud_error *error);
    bool (*receive)(struct transport *self, int peer, int tag, void *data, size_t capacity,
                    transport_handle *handle, ud_error *error);

    /* Moves every transfer along, and says whether this one is done, which uses up its handle. */
    bool (*test)(struct transport *self, transport_handle handle, bool *done, ud_error *error);

    /* The last call after a failure: the buffers of what is still pending are about to be freed. */
    void (*abandon)(struct transport *self);
};

/* The least that MPI allows. */
enum { MAX_TAG = 32767 };

/* A world on a transport that is open, and that stays the caller's. It is NULL for one rank. */
struct comm_world *comm_open_on(struct transport *transport, const struct settings *settings,
                                const struct host_share *share, ud_error *error);
