#include "hccl/exchange.h"

#include "runtime/graphs.h"
#include "runtime/handles.h"
#include "runtime/ledger.h"
#include "runtime/settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct exchange *exchange_of(const struct kernel *kernel) {
    return (const struct exchange *)kernel;
}

static struct communicator *communicator_of(const struct kernel *kernel) {
    if (!handle_is_open(kernel->communicator))
        queue_violate(RT_KERNEL_FAULT, "%s uses a communicator that was destroyed", kernel->name);
    return handle_object(HANDLE_COMMUNICATOR, kernel->communicator, "comm");
}

// Of the peers that take part, how many have or have not yet reached it.
static int count_peers(const struct kernel *kernel, bool there) {
    const struct communicator *communicator = communicator_of(kernel);
    int count = 0;
    for (uint32_t rank = 0; rank < communicator->ranks; rank++)
        count += rank != communicator->rank && exchange_of(kernel)->parcels[rank].takes_part &&
                 link_has_letter(communicator->links[rank]) == there;
    return count;
}

static bool is_awaited(const struct kernel *kernel) {
    return count_peers(kernel, true) > 0;
}

static bool can_finish(const struct kernel *kernel) {
    return count_peers(kernel, false) == 0;
}

static void start(const struct kernel *kernel) {
    const struct exchange *exchange = exchange_of(kernel);
    const struct communicator *communicator = communicator_of(kernel);
    for (const struct stream *stream = communicator->card->streams; stream; stream = stream->next) {
        const struct kernel *other = stream->meeting;
        if (other && other->communicator == kernel->communicator)
            queue_violate(RT_KERNEL_FAULT, "%s and %s run at once on one communicator", other->name,
                          kernel->name);
        if (other && settings.vector_collectives)
            queue_violate(RT_KERNEL_FAULT,
                          "two communicators run at once, and HCCL_OP_EXPANSION_MODE is AIV");
    }
    for (uint32_t rank = 0; rank < communicator->ranks; rank++) {
        const struct parcel *parcel = &exchange->parcels[rank];
        if (rank == communicator->rank || !parcel->takes_part) continue;
        struct letter head = {.bytes = parcel->sent.bytes, .wanted_bytes = parcel->received.bytes};
        memcpy(head.call, exchange->call, sizeof head.call);
        link_send(communicator->links[rank], &head, parcel->sent.data);
        ledger_add(TOTAL_BYTES_TO_PEERS, (int64_t)head.bytes);
    }
}

// In scratch memory.
static const char *take_letter(const struct exchange *exchange, struct link *link, uint32_t rank) {
    const struct parcel *parcel = &exchange->parcels[rank];
    struct letter *taken = link_take(link);
    size_t bytes = sizeof *taken + taken->bytes;
    const struct letter *letter = memcpy(scratch(1, bytes), taken, bytes);
    free(taken);
    if (strcmp(letter->call, exchange->call) != 0)
        queue_violate(RT_KERNEL_FAULT, "this rank runs %s, and rank %u runs %s", exchange->call, rank,
                      letter->call);
    if (letter->bytes != parcel->received.bytes || letter->wanted_bytes != parcel->sent.bytes)
        queue_violate(
            RT_KERNEL_FAULT,
            "in %s, this rank sends %zu bytes and expects %zu, but rank %u expects %zu and sends %zu",
            exchange->call, parcel->sent.bytes, parcel->received.bytes, rank, letter->wanted_bytes,
            letter->bytes);
    return letter->data;
}

// Each partial sum is rounded to the type, as it travels in that.
static void add_into(enum type type, const struct span *sums, const void *terms) {
    for (int64_t i = 0; i < (int64_t)sums->bytes * 8 / type_bits(type); i++) {
        double sum = number_decode(type, bits_load(type, sums->data, i)) +
                     number_decode(type, bits_load(type, terms, i));
        bits_store(type, sums->data, i, number_encode(type, sum));
    }
}

static void finish(const struct kernel *kernel) {
    const struct exchange *exchange = exchange_of(kernel);
    const struct communicator *communicator = communicator_of(kernel);
    const struct span *own = &exchange->parcels[communicator->rank].sent;
    const char *kept = own->bytes ? memcpy(scratch(1, own->bytes), own->data, own->bytes) : "";
    for (uint32_t rank = 0; rank < communicator->ranks; rank++) {
        const struct span *to = &exchange->parcels[rank].received;
        if (!exchange->parcels[rank].takes_part) continue;
        const char *data =
            rank == communicator->rank ? kept : take_letter(exchange, communicator->links[rank], rank);
        if (exchange->sums && rank > 0)
            add_into(exchange->type, to, data);
        else if (to->bytes)
            memcpy(to->data, data, to->bytes);
    }
    ledger_add(TOTAL_COLLECTIVES, 1);
}

struct exchange *exchange_begin(const char *name, const void *communicator, const char *call_format, ...) {
    static const struct meeting_steps steps = {start, can_finish, is_awaited};
    struct exchange *exchange = scratch(1, sizeof *exchange);
    exchange->kernel =
        (struct kernel){.name = name, .run = finish, .communicator = communicator, .meeting = &steps};
    exchange->parcels = scratch(communicator_from(communicator)->ranks, sizeof *exchange->parcels);
    va_list arguments;
    va_start(arguments, call_format);
    vsnprintf(exchange->call, sizeof exchange->call, call_format, arguments);
    va_end(arguments);
    return exchange;
}

static void list_spans(struct exchange *exchange, uint32_t ranks) {
    struct span *spans = scratch(ranks, 2 * sizeof *spans);
    for (uint32_t rank = 0; rank < ranks; rank++) {
        spans[rank] = exchange->parcels[rank].sent;
        spans[ranks + rank] = exchange->parcels[rank].received;
        spans[ranks + rank].written = true;
    }
    exchange->kernel.spans = spans;
    exchange->kernel.span_count = 2 * (int)ranks;
}

// A replayed collective can meet only the replay of the same capture, so that is part of the call.
static void name_capture(struct exchange *exchange, struct communicator *communicator, int64_t capture) {
    communicator->captures += communicator->last_capture != capture;
    communicator->last_capture = capture;
    size_t used = strlen(exchange->call);
    snprintf(exchange->call + used, sizeof exchange->call - used, " from capture %d", communicator->captures);
}

void exchange_submit(struct exchange *exchange, const void *stream_handle) {
    struct communicator *communicator = communicator_from(exchange->kernel.communicator);
    require(stream_handle, HCCL_NULL, "stream is NULL");
    struct stream *stream = stream_from(stream_handle);
    require(!stream->update, RT_TASK_TYPE, "a task update may hold only operators");
    if (stream->capture) name_capture(exchange, communicator, capture_number(stream->capture));
    list_spans(exchange, communicator->ranks);
    stream_submit(stream, &(struct task){.kind = TASK_KERNEL, .kernel = &exchange->kernel});
    exchange->kernel.memory = scratch_take();
    ledger_trace("collective %s %s %s", exchange->kernel.name, stream->capture ? "captured" : "queued",
                 exchange->call);
}
