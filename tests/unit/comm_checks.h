/* What every transport must pass, on any number of ranks. It runs on threads and on MPI. */
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "comm/comm.h"

enum { CHECK_MOST_RANKS = 8, CHECK_LARGEST_PART = 70000, CHECK_ROOM = CHECK_MOST_RANKS * CHECK_LARGEST_PART };

struct comm_check {
    struct comm_group *group;
    unsigned char *out, *in; /* CHECK_ROOM each */
    ud_error *error;
};

/* Empty, small and large parts, as they fall. */
static inline size_t check_part_bytes(int from, int to) {
    static const size_t sizes[] = {5, 0, CHECK_LARGEST_PART, 3000, 1};
    return sizes[(size_t)(from + 2 * to) % COUNT_OF(sizes)];
}

static inline unsigned char check_byte(int from, int to, size_t index) {
    return (unsigned char)((size_t)(1 + 31 * from + 7 * to) + index * 13 % 251);
}

static inline void check_fill(unsigned char *data, size_t bytes, int from, int to) {
    for (size_t i = 0; i < bytes; i++) data[i] = check_byte(from, to, i);
}

static inline bool check_holds(const void *data, size_t bytes, int from, int to, const char *what,
                               ud_error *error) {
    for (size_t i = 0; i < bytes; i++)
        if (((const unsigned char *)data)[i] != check_byte(from, to, i))
            return FAIL(error, UD_ERR_INTERNAL, "%s: byte %zu from %d is wrong", what, i, from);
    return true;
}

static inline bool check_all_gather(const struct comm_check *check, bool in_place) {
    const int rank = comm_rank(check->group), size = comm_size(check->group);
    struct comm_span parts[CHECK_MOST_RANKS] = {0};
    for (int i = 0; i < size; i++)
        parts[i] = (struct comm_span){(size_t)(size - 1 - i) * CHECK_LARGEST_PART, check_part_bytes(i, 0)};
    memset(check->in, 0, CHECK_ROOM);
    unsigned char *mine = in_place ? check->in + parts[rank].offset : check->out;
    check_fill(mine, parts[rank].bytes, rank, 0);
    bool fine = comm_all_gather(check->group, mine, check->in, parts, check->error);
    for (int i = 0; fine && i < size; i++)
        fine = check_holds(check->in + parts[i].offset, parts[i].bytes, i, 0, "all-gather", check->error);
    return fine;
}

/* Each part arrives in a fixed capacity, and a broadcast passes while they travel. */
static inline bool check_all_to_all(const struct comm_check *check) {
    const int rank = comm_rank(check->group), size = comm_size(check->group);
    struct comm_span sent[CHECK_MOST_RANKS], received[CHECK_MOST_RANKS];
    for (int i = 0; i < size; i++) {
        sent[i] = (struct comm_span){(size_t)i * CHECK_LARGEST_PART, check_part_bytes(rank, i)};
        received[i] = (struct comm_span){sent[i].offset, check_part_bytes(i, rank) ? CHECK_LARGEST_PART : 0};
        check_fill(check->out + sent[i].offset, sent[i].bytes, rank, i);
    }
    struct comm_request *request = comm_request_new(check->group, check->error);
    if (!request) return false;
    unsigned char word[9];
    check_fill(word, sizeof word, rank, 0);
    comm_start_all_to_all(request, check->out, sent, check->in, received);
    bool fine = comm_broadcast(check->group, size - 1, word, sizeof word, check->error) &&
                comm_finish(request, COMM_PROMPT, check->error) &&
                check_holds(word, sizeof word, size - 1, 0, "broadcast", check->error);
    for (int i = 0; fine && i < size; i++)
        fine = check_holds(check->in + received[i].offset, check_part_bytes(i, rank), i, rank, "all-to-all",
                           check->error);
    return fine;
}

/* Around a ring, with a broadcast passing between a send and its receive. */
static inline bool check_messages(const struct comm_check *check) {
    static const size_t lengths[] = {CHECK_LARGEST_PART, 0, 17};
    const int rank = comm_rank(check->group), size = comm_size(check->group),
              before = (rank + size - 1) % size;
    struct comm_request *request = comm_request_new(check->group, check->error);
    struct buffer message = {0};
    bool fine = request;
    for (int i = 0; fine && i < (int)COUNT_OF(lengths); i++) {
        check_fill(check->out, lengths[i], rank, i);
        comm_start_send_message(request, (rank + 1) % size, check->out, lengths[i]);
        fine = comm_broadcast(check->group, 0, check->in, sizeof(uint64_t), check->error) &&
               comm_receive_message(check->group, before, &message, COMM_IDLE, check->error) &&
               comm_finish(request, COMM_PROMPT, check->error) &&
               (message.length == lengths[i] || FAIL(check->error, UD_ERR_INTERNAL, "a length is wrong")) &&
               check_holds(message.data, lengths[i], before, i, "message", check->error);
    }
    buffer_free(&message);
    return fine;
}

static inline bool check_barrier(struct comm_group *group, ud_error *error) {
    char all[CHECK_MOST_RANKS];
    return comm_all_gather_even(group, "", all, 1, error);
}

static inline bool check_minimum(const struct comm_check *check) {
    const int rank = comm_rank(check->group), size = comm_size(check->group);
    int64_t values[] = {10 + rank, -rank};
    return comm_minimum(check->group, values, COUNT_OF(values), check->error) &&
           ((values[0] == 10 && values[1] == 1 - size) ||
            FAIL(check->error, UD_ERR_INTERNAL, "the minimum is wrong"));
}

/* A failure fails the world. */
static inline void *check_group(void *group) {
    ud_error error;
    const struct comm_check check = {group, malloc(CHECK_ROOM), malloc(CHECK_ROOM), &error};
    if (!check.out || !check.in) abort();
    if (!check_all_gather(&check, false) || !check_all_gather(&check, true) || !check_all_to_all(&check) ||
        !check_minimum(&check) || (comm_size(group) > 1 && !check_messages(&check)))
        comm_fail(comm_world_of(group), &error);
    free(check.out);
    free(check.in);
    return NULL;
}

/* The whole world on one thread, and its odd and even ranks on another. */
static inline bool check_world(struct comm_world *world, ud_error *error) {
    struct comm_group *all = comm_along(world, AXIS_WORLD);
    const int rank = comm_rank(all);
    struct comm_group *half = comm_split(all, rank % 2, error);
    if (!half) return false;
    if (comm_rank(half) != rank / 2 || comm_world_rank(half, rank / 2) != rank)
        return FAIL(error, UD_ERR_INTERNAL, "the split is wrong");
    pthread_t thread;
    if (pthread_create(&thread, NULL, check_group, half) != 0) abort();
    check_group(all);
    pthread_join(thread, NULL);
    return check_barrier(all, error);
}
