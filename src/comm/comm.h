/* Ranks, and what they exchange in host memory.
 *
 * A world is this process's seat among the ranks. A group is some of its ranks, with a channel of its own.
 * Every member starts a group's collectives in the same order, and messages from one member to another
 * arrive in the order of sending, apart from the collectives. One thread at a time uses a group's
 * collectives, and one at a time sends to or receives from a given member; all else may happen at once.
 * Nothing allocates once groups, requests and buffers exist.
 *
 * Failure is for good and for all. When a rank ends, calls comm_fail or keeps another waiting for longer than
 * --watchdog-timeout, every wait on every rank returns false with the reason. So a caller may pass over one
 * failure and report the next, and may free its buffers after either. */
#pragma once

#include "settings/parallel.h"

struct comm_world;
struct comm_group;
struct comm_request;

/* ---- A rank's life (start.c, world.c) ---- */

/* What a rank has of its host. */
struct host_share {
    int index, ranks; /* among the ranks on this host */
    int threads;      /* --threads, or its share of the cores */
    int card;
    double memory; /* its share of the host's free memory, up to 1 */
    bool crowded;  /* the host's ranks have more threads than it has cores, so waits hardly spin */
};

/* Starts this host's other ranks, unless a launcher has, and joins them all. A world of one rank needs no
 * MPI, and a process can open only one larger world. The calling thread, and so those that it starts, is
 * bound to the rank's cores. The settings must outlive the world. */
struct comm_world *comm_open(const struct settings *settings, ud_error *error);

/* Every rank calls this when it has loaded, and it returns when all have. Until then no wait has a time
 * limit. On rank 0 it frees the calling thread from the binding. */
bool comm_ready(struct comm_world *world, ud_error *error);

/* Every rank calls this when its threads have left the world; rank 0 first tells the others to. It frees the
 * groups and their requests. On rank 0 it fails a world that never became ready. NULL is allowed. */
void comm_close(struct comm_world *world);

const struct rank_place *comm_place(const struct comm_world *world);
const struct host_share *comm_host_share(const struct comm_world *world);

/* For a rank that cannot go on, at load or later. The first reason is kept, after "rank N: " unless N is
 * 0, and rank 0 reports it. A NULL world is allowed. */
void comm_fail(struct comm_world *world, const ud_error *reason);

/* False, with the reason, once the world has failed. From any thread. */
bool comm_is_sound(struct comm_world *world, ud_error *error);

/* The same for a rank that waits somewhere else: it first looks for news, and moves transfers along. */
bool comm_poll(struct comm_world *world, ud_error *error);

/* How many seconds a prompt wait may last now. 0: no limit. */
double comm_time_limit(struct comm_world *world);

/* Has `notice` called once if the world fails, even while no thread waits on it. It runs on any thread, must
 * not call into the world, and is not called after comm_unwatch has returned. The watcher is borrowed. */
struct comm_watcher {
    void (*notice)(void *context, const ud_error *reason);
    void *context;
    struct comm_watcher *next;
};
void comm_watch(struct comm_world *world, struct comm_watcher *watcher);
void comm_unwatch(struct comm_world *world, struct comm_watcher *watcher);

/* ---- Groups (group.c) ---- */

/* This rank and its neighbours along an axis, in the axis's order. The same group every time. */
struct comm_group *comm_along(struct comm_world *world, enum rank_axis axis);

/* A collective. Members that give the same colour form a new group, in the parent's order. With one colour it
 * makes a second channel, for another thread. Ranks split from one thread at a time. */
struct comm_group *comm_split(struct comm_group *parent, int colour, ud_error *error);

struct comm_world *comm_world_of(const struct comm_group *group);
int comm_rank(const struct comm_group *group);
int comm_size(const struct comm_group *group);
int comm_world_rank(const struct comm_group *group, int member);

/* What this rank has started. What it keeps for itself, as in a group of one, does not count. */
struct comm_counters {
    uint64_t collectives, collective_bytes; /* bytes are those sent, to each receiver */
    uint64_t messages, message_bytes;       /* sends outside collectives */
};

/* From any thread. */
struct comm_counters comm_world_counters(struct comm_world *world);

/* ---- Exchanges (exchange.c). Ranks are the group's. ---- */

/* One member's part of a buffer. The size of a part that is received is a capacity: less may arrive. A part
 * of no bytes is not sent, so both sides must know that it is empty. */
struct comm_span {
    size_t offset, bytes;
};

bool comm_broadcast(struct comm_group *group, int root, void *data, size_t bytes, ud_error *error);

/* Puts member m's `mine` at parts[m] of everyone's `all`. `mine` may be in its place already. */
bool comm_all_gather(struct comm_group *group, const void *mine, void *all, const struct comm_span *parts,
                     ud_error *error);

/* The same for parts of one size, which lie end to end. */
bool comm_all_gather_even(struct comm_group *group, const void *mine, void *all, size_t bytes_each,
                          ud_error *error);

/* Replaces each value with the least that any member has for it. For start-up: it allocates. */
bool comm_minimum(struct comm_group *group, int64_t *values, size_t count, ud_error *error);

/* A send may wait until the peer receives. */
bool comm_send(struct comm_group *group, int peer, const void *data, size_t bytes, ud_error *error);
bool comm_receive(struct comm_group *group, int peer, void *data, size_t bytes, ud_error *error);

/* An idle wait has no time limit, and sleeps. It is for a rank that awaits its next command. */
enum comm_patience { COMM_PROMPT, COMM_IDLE };

/* For bytes whose length only the sender knows. They replace `message`, which grows if it must. */
bool comm_send_message(struct comm_group *group, int peer, const void *data, size_t bytes, ud_error *error);
bool comm_receive_message(struct comm_group *group, int peer, struct buffer *message,
                          enum comm_patience patience, ud_error *error);

/* ---- Exchanges that go on meanwhile ----
 *
 * A request holds one exchange at a time, from comm_start_* to comm_finish, and a group may have any number
 * under way. The data is borrowed until then; the spans are not. Small parts leave at once. Large ones
 * move while both ranks are in any wait, or in comm_poll. */

/* It lasts as long as the world. */
struct comm_request *comm_request_new(struct comm_group *group, ud_error *error);

/* Sends sent[m] of `from` to member m, and puts what m sends at received[m] of `to`. */
void comm_start_all_to_all(struct comm_request *request, const void *from, const struct comm_span *sent,
                           void *to, const struct comm_span *received);

/* A request may hold one send to and one receive from each member. */
void comm_start_send(struct comm_request *request, int peer, const void *data, size_t bytes);
void comm_start_receive(struct comm_request *request, int peer, void *data, size_t bytes);

/* Pairs with comm_receive_message. */
void comm_start_send_message(struct comm_request *request, int peer, const void *data, size_t bytes);

/* A request with nothing under way is finished already. */
bool comm_finish(struct comm_request *request, enum comm_patience patience, ud_error *error);
