/* Ranks as the threads of one process, on a transport that copies between their buffers.
 *
 * It is as strict as MPI may be: only a small send is done before it is received. A body must not use
 * cmocka's assertions, which work on the test's own thread alone. */
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "comm/transport.h"

enum { MAX_THREAD_RANKS = 16, THREAD_RANKS_EAGER_BYTES = 2048 };

/* It calls comm_ready, or has an engine do so. The world is closed when it returns. */
typedef void thread_rank_body(struct comm_world *world, void *context);

/* A send or a receive. */
struct thread_parcel {
    struct thread_parcel *next;
    int from, to, tag;
    bool sends, matched, done, truncated, tested;
    void *data;
    size_t bytes;
    char copy[];
};

struct thread_ranks {
    pthread_mutex_t mutex;
    struct thread_parcel *parcels; /* oldest first */
    struct bell bell_storage[MAX_THREAD_RANKS][BELLS_PER_RANK];
    struct bell *bells[MAX_THREAD_RANKS];
    const struct settings *settings;
    thread_rank_body *body;
    void *context;
};

struct thread_rank {
    struct transport transport;
    struct thread_ranks *all;
    struct comm_world *world;
    pthread_t thread;
};

static inline void thread_parcels_sweep(struct thread_ranks *all) {
    for (struct thread_parcel **link = &all->parcels, *parcel; (parcel = *link);) {
        if (parcel->matched && parcel->tested) {
            *link = parcel->next;
            free(parcel);
        } else {
            link = &parcel->next;
        }
    }
}

static inline void thread_parcels_match(struct thread_parcel *send, struct thread_parcel *receive) {
    receive->truncated = send->bytes > receive->bytes;
    memcpy(receive->data, send->data, MIN(send->bytes, receive->bytes));
    send->matched = send->done = receive->matched = receive->done = true;
}

static inline bool thread_parcel_add(struct transport *transport, const struct thread_parcel *given,
                                     transport_handle *handle, ud_error *error) {
    struct thread_ranks *all = ((struct thread_rank *)transport)->all;
    const bool eager = given->sends && given->bytes <= THREAD_RANKS_EAGER_BYTES;
    struct thread_parcel *parcel =
        allocate_zeroed(1, sizeof *parcel + (eager ? given->bytes : 0), "a parcel", error);
    if (!parcel) return false;
    *parcel = *given;
    if (eager) parcel->data = memcpy(parcel->copy, given->data, given->bytes);
    parcel->done = eager;
    *handle = (transport_handle)parcel;

    pthread_mutex_lock(&all->mutex);
    struct thread_parcel **link = &all->parcels;
    for (struct thread_parcel *other; (other = *link); link = &other->next)
        if (!parcel->matched && !other->matched && other->sends != given->sends &&
            other->from == given->from && other->to == given->to && other->tag == given->tag)
            thread_parcels_match(given->sends ? parcel : other, given->sends ? other : parcel);
    *link = parcel;
    pthread_mutex_unlock(&all->mutex);
    return true;
}

static inline bool thread_rank_send(struct transport *self, int peer, int tag, const void *data, size_t bytes,
                                    transport_handle *handle, ud_error *error) {
    const struct thread_parcel parcel = {
        .from = self->rank, .to = peer, .tag = tag, .sends = true, .data = (void *)data, .bytes = bytes};
    return thread_parcel_add(self, &parcel, handle, error);
}

static inline bool thread_rank_receive(struct transport *self, int peer, int tag, void *data, size_t capacity,
                                       transport_handle *handle, ud_error *error) {
    const struct thread_parcel parcel = {
        .from = peer, .to = self->rank, .tag = tag, .data = data, .bytes = capacity};
    return thread_parcel_add(self, &parcel, handle, error);
}

static inline bool thread_rank_test(struct transport *self, transport_handle handle, bool *done,
                                    ud_error *error) {
    struct thread_ranks *all = ((struct thread_rank *)self)->all;
    pthread_mutex_lock(&all->mutex);
    struct thread_parcel *parcel = all->parcels;
    while (parcel && (transport_handle)parcel != handle) parcel = parcel->next;
    const bool fine = parcel && !parcel->truncated;
    *done = fine && parcel->done;
    if (*done) parcel->tested = true;
    thread_parcels_sweep(all);
    pthread_mutex_unlock(&all->mutex);
    return fine || FAIL(error, UD_ERR_INTERNAL, "a message is longer than its receiver expects");
}

/* Its buffers are about to be freed, so nothing may match them any more. */
static inline void thread_rank_abandon(struct transport *self) {
    struct thread_ranks *all = ((struct thread_rank *)self)->all;
    pthread_mutex_lock(&all->mutex);
    for (struct thread_parcel *parcel = all->parcels; parcel; parcel = parcel->next)
        if ((parcel->sends ? parcel->from : parcel->to) == self->rank && !parcel->done)
            parcel->matched = true;
    pthread_mutex_unlock(&all->mutex);
}

static inline void *thread_rank_main(void *argument) {
    struct thread_rank *rank = argument;
    rank->all->body(rank->world, rank->all->context);
    comm_close(rank->world);
    return NULL;
}

static inline void thread_rank_open(struct thread_rank *rank, struct thread_ranks *all, int index, int size) {
    const struct settings *settings = all->settings;
    const struct host_share share = {.index = index,
                                     .ranks = size,
                                     .threads = (int)MAX(settings->threads, 1),
                                     .card =
                                         (int)(settings->base_gpu_id + index * settings->parallel.card_step),
                                     .memory = 1.0 / size,
                                     .crowded = true};
    all->bells[index] = all->bell_storage[index];
    *rank = (struct thread_rank){.transport = {index, size, all->bells, thread_rank_send, thread_rank_receive,
                                               thread_rank_test, thread_rank_abandon},
                                 .all = all};
    rank->world = comm_open_on(size > 1 ? &rank->transport : NULL, settings, &share, &(ud_error){0});
    if (!rank->world) abort();
}

/* Runs the body on as many ranks as the settings ask for, with rank 0 on the calling thread. */
static inline void thread_ranks_run(const struct settings *settings, thread_rank_body *body, void *context) {
    const int size = parallel_world_size(settings);
    struct thread_ranks all = {
        .mutex = PTHREAD_MUTEX_INITIALIZER, .settings = settings, .body = body, .context = context};
    struct thread_rank ranks[MAX_THREAD_RANKS];
    if (size < 1 || size > MAX_THREAD_RANKS) abort();
    for (int i = 0; i < size; i++) thread_rank_open(&ranks[i], &all, i, size);
    for (int i = 1; i < size; i++)
        if (pthread_create(&ranks[i].thread, NULL, thread_rank_main, &ranks[i]) != 0) abort();
    thread_rank_main(&ranks[0]);
    for (int i = 1; i < size; i++) pthread_join(ranks[i].thread, NULL);
    for (struct thread_parcel *parcel; (parcel = all.parcels); free(parcel)) all.parcels = parcel->next;
}
