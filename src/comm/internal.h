#pragma once

#include <pthread.h>

#include "comm/transport.h"

/* A group has two tags: its own for collectives, and the next for messages. */
enum { TAG_VERDICT, TAG_READY, FIRST_GROUP_TAG, TAGS_PER_GROUP = 2 };

/* One send or receive. */
struct transfer {
    transport_handle handle;
    int peer, tag; /* the peer's rank in the world */
    size_t bytes;
    bool sends, pending;
};

/* Rank 0 and each other rank tell one another once how the world ends: with UD_OK, or with a reason. */
struct verdict_line {
    ud_error heard;
    struct transfer in, out;
};

/* Whatever started the ranks, which comm_close hands back. */
struct world_owner {
    void (*ready)(struct world_owner *owner);
    void (*leaving)(struct world_owner *owner); /* other ranks may end from now on */
    void (*close)(struct world_owner *owner, bool orderly);
};

struct comm_world {
    struct transport *transport; /* NULL for one rank */
    struct world_owner *owner;   /* or NULL */
    struct rank_place place;
    struct host_share share;
    double watchdog_seconds;
    bool launched;
    atomic_bool ready, failed;
    struct comm_group *along[AXIS_COUNT];
    _Atomic uint64_t collectives, collective_bytes, messages, message_bytes;

    pthread_mutex_t mutex; /* guards the transport and what follows */
    ud_error reason;
    struct verdict_line *lines; /* rank 0 has one to each other rank, and they have one to it */
    int line_count;
    bool verdict_sent;
    struct comm_group *groups;
    int next_tag;

    pthread_mutex_t watch_mutex; /* guards what follows */
    struct comm_watcher *watchers;
    ud_error told; /* UD_OK until they have been */
};

struct comm_request {
    struct comm_group *group;
    struct comm_request *next;
    uint64_t length; /* of a message */
    int count, capacity;
    struct transfer transfers[];
};

struct comm_group {
    struct comm_world *world;
    struct comm_group *next;
    int rank, size, tag;
    struct comm_request *own; /* for the collectives that wait */
    struct comm_request *requests;
    int members[];
};

static inline int world_rank_of(const struct comm_world *world) {
    return world->place.along[AXIS_WORLD].index;
}

/* ---- world.c ---- */

/* Every rank reports to rank 0, which then answers them all. It has no time limit, and counts as nothing. */
bool world_meet(struct comm_world *world, ud_error *error);

/* Fails the world with the reason as it is, unless another rank has sent one, which then explains more. */
void world_fail(struct comm_world *world, const ud_error *reason);

/* The same when Hydra is killing the other ranks. They are not told, since a send to the dead may crash MPI.
 */
void world_lose(struct comm_world *world, const ud_error *reason);

/* Fails the world if another rank has sent a reason to. */
void world_listen(struct comm_world *world);

/* ---- group.c ---- */

bool groups_make_axes(struct comm_world *world, ud_error *error);
void groups_free(struct comm_world *world);

/* ---- transfer.c ---- */

/* These two need the world's mutex. */
bool transfer_start_locked(struct comm_world *world, struct transfer *transfer, const void *data,
                           ud_error *error);
bool transfer_test_locked(struct comm_world *world, struct transfer *transfer, ud_error *error);

/* A failure shows at the wait. */
void transfer_start(struct comm_world *world, struct transfer *transfer, const void *data);

/* `limit` is in seconds, and 0 for none. */
bool transfers_await(struct comm_world *world, struct transfer *transfers, int count, double limit,
                     ud_error *error);

/* Wakes every thread of a rank that is on this host. */
void rank_wake(struct comm_world *world, int rank);
