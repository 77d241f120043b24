#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "comm/internal.h"

static struct transfer *next_transfer(struct comm_request *request) {
    assert(request->count < request->capacity);
    return &request->transfers[request->count++];
}

static void begin_collective(struct comm_request *request) {
    assert(request->count == 0);
    if (request->group->size > 1) atomic_fetch_add(&request->group->world->collectives, 1);
}

static void add_part(struct comm_request *request, int member, const void *base, struct comm_span span,
                     bool sends) {
    struct comm_group *group = request->group;
    if (!span.bytes) return;
    struct transfer *transfer = next_transfer(request);
    *transfer = (struct transfer){
        .peer = group->members[member], .tag = group->tag, .bytes = span.bytes, .sends = sends};
    transfer_start(group->world, transfer, (const char *)base + span.offset);
    if (sends) atomic_fetch_add(&group->world->collective_bytes, span.bytes);
}

static void keep_part(void *to, size_t to_offset, const void *from, struct comm_span span) {
    if (span.bytes && (char *)to + to_offset != (const char *)from + span.offset)
        memcpy((char *)to + to_offset, (const char *)from + span.offset, span.bytes);
}

/* Each member starts with another peer, so that they do not all send to one at once. */
static int member_after(const struct comm_group *group, int distance) {
    return (group->rank + distance) % group->size;
}

static struct comm_span part_of(const struct comm_span *parts, size_t bytes_each, int member) {
    return parts ? parts[member] : (struct comm_span){member * bytes_each, bytes_each};
}

static void start_gather(struct comm_request *request, const void *mine, void *all,
                         const struct comm_span *parts, size_t bytes_each) {
    const struct comm_group *group = request->group;
    const struct comm_span place = part_of(parts, bytes_each, group->rank), own = {0, place.bytes};
    begin_collective(request);
    for (int i = 1; i < group->size; i++) add_part(request, member_after(group, i), mine, own, true);
    for (int i = group->size - 1; i > 0; i--) {
        const int member = member_after(group, i);
        add_part(request, member, all, part_of(parts, bytes_each, member), false);
    }
    keep_part(all, place.offset, mine, own);
}

void comm_start_all_to_all(struct comm_request *request, const void *from, const struct comm_span *sent,
                           void *to, const struct comm_span *received) {
    const struct comm_group *group = request->group;
    begin_collective(request);
    for (int i = 1; i < group->size; i++)
        add_part(request, member_after(group, i), from, sent[member_after(group, i)], true);
    for (int i = group->size - 1; i > 0; i--)
        add_part(request, member_after(group, i), to, received[member_after(group, i)], false);
    keep_part(to, received[group->rank].offset, from, sent[group->rank]);
}

static struct transfer message_transfer(const struct comm_group *group, int peer, size_t bytes, bool sends) {
    return (struct transfer){
        .peer = group->members[peer], .tag = group->tag + 1, .bytes = bytes, .sends = sends};
}

static void count_message(const struct comm_group *group, size_t bytes) {
    atomic_fetch_add(&group->world->messages, 1);
    atomic_fetch_add(&group->world->message_bytes, bytes);
}

static void add_message(struct comm_request *request, int peer, const void *data, size_t bytes, bool sends) {
    if (!bytes) return;
    struct transfer *transfer = next_transfer(request);
    *transfer = message_transfer(request->group, peer, bytes, sends);
    transfer_start(request->group->world, transfer, data);
}

void comm_start_send(struct comm_request *request, int peer, const void *data, size_t bytes) {
    count_message(request->group, bytes);
    add_message(request, peer, data, bytes, true);
}

void comm_start_receive(struct comm_request *request, int peer, void *data, size_t bytes) {
    add_message(request, peer, data, bytes, false);
}

void comm_start_send_message(struct comm_request *request, int peer, const void *data, size_t bytes) {
    assert(request->count == 0);
    request->length = bytes;
    count_message(request->group, sizeof request->length + bytes);
    add_message(request, peer, &request->length, sizeof request->length, true);
    add_message(request, peer, data, bytes, true);
}

static double limit_of(struct comm_world *world, enum comm_patience patience) {
    return patience == COMM_IDLE ? 0 : comm_time_limit(world);
}

bool comm_finish(struct comm_request *request, enum comm_patience patience, ud_error *error) {
    struct comm_world *world = request->group->world;
    const int count = request->count;
    request->count = 0;
    return transfers_await(world, request->transfers, count, limit_of(world, patience), error);
}

bool comm_broadcast(struct comm_group *group, int root, void *data, size_t bytes, ud_error *error) {
    const struct comm_span whole = {0, bytes};
    begin_collective(group->own);
    if (group->rank != root) add_part(group->own, root, data, whole, false);
    for (int i = 1; group->rank == root && i < group->size; i++)
        add_part(group->own, member_after(group, i), data, whole, true);
    return comm_finish(group->own, COMM_PROMPT, error);
}

bool comm_all_gather(struct comm_group *group, const void *mine, void *all, const struct comm_span *parts,
                     ud_error *error) {
    start_gather(group->own, mine, all, parts, 0);
    return comm_finish(group->own, COMM_PROMPT, error);
}

bool comm_all_gather_even(struct comm_group *group, const void *mine, void *all, size_t bytes_each,
                          ud_error *error) {
    start_gather(group->own, mine, all, NULL, bytes_each);
    return comm_finish(group->own, COMM_PROMPT, error);
}

bool comm_minimum(struct comm_group *group, int64_t *values, size_t count, ud_error *error) {
    int64_t *all = allocate_zeroed(group->size * count, sizeof *all, "the ranks' values", error);
    const bool gathered = all && comm_all_gather_even(group, values, all, count * sizeof *values, error);
    for (size_t i = 0; gathered && i < group->size * count; i++)
        values[i % count] = MIN(values[i % count], all[i]);
    free(all);
    return gathered;
}

/* It uses nothing of the group's, so threads may do this with different peers at once. */
static bool move(struct comm_group *group, int peer, const void *data, size_t bytes, bool sends,
                 enum comm_patience patience, ud_error *error) {
    struct transfer transfer = message_transfer(group, peer, bytes, sends);
    if (bytes) transfer_start(group->world, &transfer, data);
    return transfers_await(group->world, &transfer, 1, limit_of(group->world, patience), error);
}

bool comm_send(struct comm_group *group, int peer, const void *data, size_t bytes, ud_error *error) {
    count_message(group, bytes);
    return move(group, peer, data, bytes, true, COMM_PROMPT, error);
}

bool comm_receive(struct comm_group *group, int peer, void *data, size_t bytes, ud_error *error) {
    return move(group, peer, data, bytes, false, COMM_PROMPT, error);
}

bool comm_send_message(struct comm_group *group, int peer, const void *data, size_t bytes, ud_error *error) {
    const uint64_t length = bytes;
    count_message(group, sizeof length + bytes);
    return move(group, peer, &length, sizeof length, true, COMM_PROMPT, error) &&
           move(group, peer, data, bytes, true, COMM_PROMPT, error);
}

bool comm_receive_message(struct comm_group *group, int peer, struct buffer *message,
                          enum comm_patience patience, ud_error *error) {
    uint64_t length = 0;
    if (!move(group, peer, &length, sizeof length, false, patience, error)) return false;
    if (buffer_resize(message, length)) return comm_receive(group, peer, message->data, length, error);

    /* The rest is on its way, so this rank cannot go on. */
    error_set_memory(error, "a message from another rank");
    comm_fail(group->world, error);
    return false;
}
