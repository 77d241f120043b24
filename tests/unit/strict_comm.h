/* Takes the place of the parts of comm.h that a model uses, with threads for ranks. It is stricter than MPI:
 * every member must join each collective, and a part must have exactly the size that its receiver expects. */
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "comm/comm.h"

enum { MAX_THREAD_RANKS = 12, PATIENCE_SECONDS = 120 };
enum letter_kind { LETTER_MESSAGE, LETTER_ALL_TO_ALL, LETTER_ALL_GATHER };

struct letter {
    struct letter *next;
    const void *channel;
    int from;
    enum letter_kind kind;
    size_t bytes;
    char data[];
};

struct comm_request {
    struct comm_group *group;
    enum letter_kind kind;
    char *to;
    struct comm_span awaited[MAX_THREAD_RANKS];
    bool awaits[MAX_THREAD_RANKS];
};

struct comm_group {
    const void *channel; /* any address that only its members use */
    int rank, size;
    int first, stride; /* of its members, among the threads */
    struct comm_request request;
    struct comm_group *child; /* room for what comm_split makes */
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t arrival;
    struct letter *boxes[MAX_THREAD_RANKS];
} post = {.lock = PTHREAD_MUTEX_INITIALIZER, .arrival = PTHREAD_COND_INITIALIZER};

/* cmocka cannot fail a test from another thread. */
static inline void insist(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    abort();
}

static struct letter **box_of(const struct comm_group *group, int member) {
    return &post.boxes[group->first + member * group->stride];
}

static void post_letter(const struct comm_group *group, int peer, enum letter_kind kind, const char *data,
                        struct comm_span span) {
    struct letter *letter = malloc(sizeof *letter + span.bytes);
    *letter = (struct letter){NULL, group->channel, group->rank, kind, span.bytes};
    if (span.bytes) memcpy(letter->data, data + span.offset, span.bytes);
    pthread_mutex_lock(&post.lock);
    struct letter **end = box_of(group, peer);
    while (*end) end = &(*end)->next;
    *end = letter;
    pthread_cond_broadcast(&post.arrival);
    pthread_mutex_unlock(&post.lock);
}

static void take_letter(const struct comm_group *group, int peer, enum letter_kind kind, char *data,
                        struct comm_span span) {
    const struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_SECONDS};
    pthread_mutex_lock(&post.lock);
    struct letter **at = box_of(group, group->rank);
    while (!*at || (*at)->channel != group->channel || (*at)->from != peer)
        if (*at)
            at = &(*at)->next;
        else
            insist(pthread_cond_timedwait(&post.arrival, &post.lock, &deadline) == 0, "a rank never came");
    struct letter *letter = *at;
    *at = letter->next;
    pthread_mutex_unlock(&post.lock);
    insist(letter->kind == kind && letter->bytes == span.bytes, "two ranks disagree about an exchange");
    if (span.bytes) memcpy(data + span.offset, letter->data, span.bytes);
    free(letter);
}

int comm_rank(const struct comm_group *group) {
    return group->rank;
}

int comm_size(const struct comm_group *group) {
    return group->size;
}

struct comm_request *comm_request_new(struct comm_group *group, ud_error *error) {
    (void)error;
    group->request.group = group;
    return &group->request;
}

void comm_start_all_to_all(struct comm_request *request, const void *from, const struct comm_span *sent,
                           void *to, const struct comm_span *received) {
    *request = (struct comm_request){request->group, LETTER_ALL_TO_ALL, .to = to};
    for (int peer = 0; peer < request->group->size; peer++) {
        post_letter(request->group, peer, LETTER_ALL_TO_ALL, from, sent[peer]);
        request->awaited[peer] = received[peer];
        request->awaits[peer] = true;
    }
}

void comm_start_send(struct comm_request *request, int peer, const void *data, size_t bytes) {
    post_letter(request->group, peer, LETTER_MESSAGE, data, (struct comm_span){0, bytes});
}

void comm_start_receive(struct comm_request *request, int peer, void *data, size_t bytes) {
    *request = (struct comm_request){request->group, LETTER_MESSAGE, .to = data};
    request->awaited[peer].bytes = bytes;
    request->awaits[peer] = true;
}

bool comm_finish(struct comm_request *request, enum comm_patience patience, ud_error *error) {
    (void)patience, (void)error;
    for (int peer = 0; peer < request->group->size; peer++)
        if (request->awaits[peer])
            take_letter(request->group, peer, request->kind, request->to, request->awaited[peer]);
    *request = (struct comm_request){.group = request->group};
    return true;
}

/* It may overtake an all-to-all that is under way, so it has a channel apart. */
bool comm_all_gather(struct comm_group *group, const void *mine, void *all, const struct comm_span *parts,
                     ud_error *error) {
    (void)error;
    struct comm_group apart = *group;
    apart.channel = (const char *)group->channel + 1;
    for (int peer = 0; peer < group->size; peer++)
        post_letter(&apart, peer, LETTER_ALL_GATHER, mine, (struct comm_span){0, parts[group->rank].bytes});
    for (int peer = 0; peer < group->size; peer++)
        take_letter(&apart, peer, LETTER_ALL_GATHER, all, parts[peer]);
    return true;
}

/* Returns every member's values, which the caller frees. */
static int64_t *gather_values(struct comm_group *group, const int64_t *values, size_t count) {
    struct comm_span parts[MAX_THREAD_RANKS] = {0};
    const size_t bytes = count * sizeof *values;
    int64_t *all = calloc(MAX_THREAD_RANKS, bytes);
    for (int peer = 0; peer < group->size; peer++) parts[peer] = (struct comm_span){peer * bytes, bytes};
    comm_all_gather(group, values, all, parts, NULL);
    return all;
}

bool comm_minimum(struct comm_group *group, int64_t *values, size_t count, ud_error *error) {
    (void)error;
    int64_t *all = gather_values(group, values, count);
    for (size_t i = 0; i < count * group->size; i++) values[i % count] = MIN(values[i % count], all[i]);
    free(all);
    return true;
}

/* Of consecutive members. */
struct comm_group *comm_split(struct comm_group *parent, int colour, ud_error *error) {
    (void)error;
    int64_t *colours = gather_values(parent, &(int64_t){colour}, 1);
    int first = 0, size = 0;
    for (int peer = parent->size - 1; peer >= 0; peer--)
        if (colours[peer] == colour) first = peer, size++;
    free(colours);
    *parent->child = (struct comm_group){(const char *)parent->channel + 2, parent->rank - first, size,
                                         parent->first + first * parent->stride, .stride = parent->stride};
    return parent->child;
}
