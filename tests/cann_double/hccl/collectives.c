// The rules of each collective, and who sends what to whom. A count of 0 succeeds and queues nothing, so the
// peers never hear of it.
#include "hccl/exchange.h"

enum { REDUCE_SUM = 0 };

static enum type type_from(int code) {
    static const enum type types[] = {I8, I16, I32, F16, F32, I64, U64, U8, U16, U32, F64, BF16};
    require(code >= 0 && code < (int)COUNT_OF(types), HCCL_UNSUPPORTED, "there is no HcclDataType %d", code);
    return types[code];
}

static struct span elements(const void *buffer, uint64_t first, uint64_t count, enum type type,
                            const char *name) {
    size_t size = type_bits(type) / 8;
    if (!count) return (struct span){0};
    require(buffer, HCCL_NULL, "%s is NULL", name);
    require((uintptr_t)buffer % size == 0, HCCL_BAD_PARAMETER, "%s is not aligned to its type", name);
    return memory_on_device((const char *)buffer + first * size, count * size, HCCL_BAD_PARAMETER, name);
}

static void require_apart(const struct exchange *exchange, uint32_t ranks) {
    for (uint32_t to = 0; to < ranks; to++)
        for (uint32_t other = 0; other < ranks; other++) {
            const struct span *received = &exchange->parcels[to].received;
            require(!spans_overlap(received, &exchange->parcels[other].sent), HCCL_BAD_PARAMETER,
                    "recvBuf overlaps sendBuf");
            require(other == to || !spans_overlap(received, &exchange->parcels[other].received),
                    HCCL_BAD_PARAMETER, "what ranks %u and %u send overlaps in recvBuf", to, other);
        }
}

static struct exchange *begin_counted(const char *name, const void *comm, uint64_t count, enum type type) {
    return exchange_begin(name, comm, "%s of %" PRIu64 " %s", name, count, type_name(type));
}

API(HcclAllReduce, ON_A_CARD,
    (void *from, void *to, uint64_t count, int type_code, int operation, const void *comm,
     const void *stream),
    (from, to, count, type_code, operation, comm, stream), .refusal = HCCL_INTERNAL) {
    enum type type = type_from(type_code);
    require(type_in(type, FLOATS | ONLY(I8) | ONLY(I16) | ONLY(I32)), HCCL_UNSUPPORTED,
            "not every mode can reduce %s", type_name(type));
    require(operation == REDUCE_SUM, HCCL_UNSUPPORTED, "the double models only HCCL_REDUCE_SUM");
    struct exchange *exchange = begin_counted("HcclAllReduce", comm, count, type);
    struct parcel parcel = {true, elements(from, 0, count, type, "sendBuf"),
                            elements(to, 0, count, type, "recvBuf")};
    require(from == to || !spans_overlap(&parcel.sent, &parcel.received), HCCL_BAD_PARAMETER,
            "recvBuf overlaps sendBuf, and is not the same");
    for (uint32_t rank = 0; rank < communicator_from(comm)->ranks; rank++) exchange->parcels[rank] = parcel;
    exchange->sums = true;
    exchange->type = type;
    if (count) exchange_submit(exchange, stream);
}

// Rank r's share of `from` starts at r * `step`.
static void exchange_evenly(const char *name, const void *from, uint64_t step, const void *to, uint64_t count,
                            enum type type, const void *comm, const void *stream) {
    struct exchange *exchange = begin_counted(name, comm, count, type);
    uint32_t ranks = communicator_from(comm)->ranks;
    for (uint32_t rank = 0; rank < ranks; rank++)
        exchange->parcels[rank] = (struct parcel){true, elements(from, rank * step, count, type, "sendBuf"),
                                                  elements(to, rank * count, count, type, "recvBuf")};
    require_apart(exchange, ranks);
    if (count) exchange_submit(exchange, stream);
}

API(HcclAllGather, ON_A_CARD,
    (void *from, void *to, uint64_t count, int type, const void *comm, const void *stream),
    (from, to, count, type, comm, stream), .refusal = HCCL_INTERNAL) {
    exchange_evenly("HcclAllGather", from, 0, to, count, type_from(type), comm, stream);
}

API(HcclAlltoAll, ON_A_CARD,
    (const void *from, uint64_t count, int type, const void *to, uint64_t received_count, int received_type,
     const void *comm, const void *stream),
    (from, count, type, to, received_count, received_type, comm, stream), .refusal = HCCL_INTERNAL) {
    require(count == received_count && type == received_type, HCCL_BAD_PARAMETER,
            "sendCount and sendType must equal recvCount and recvType");
    exchange_evenly("HcclAlltoAll", from, count, to, count, type_from(type), comm, stream);
}

// The four arrays are on the host, and are read during the call.
API(HcclAlltoAllV, ON_A_CARD,
    (const void *from, const uint64_t *counts, const uint64_t *starts, int type_code, const void *to,
     const uint64_t *received_counts, const uint64_t *received_starts, int received_type, const void *comm,
     const void *stream),
    (from, counts, starts, type_code, to, received_counts, received_starts, received_type, comm, stream),
    .refusal = HCCL_INTERNAL) {
    require(counts && starts && received_counts && received_starts, HCCL_NULL,
            "the counts and displacements must not be NULL");
    require(type_code == received_type, HCCL_BAD_PARAMETER, "sendType and recvType differ");
    require(!from || from != to, HCCL_BAD_PARAMETER, "recvBuf is sendBuf");
    const struct communicator *own = communicator_from(comm);
    require(counts[own->rank] == received_counts[own->rank], HCCL_BAD_PARAMETER,
            "this rank sends itself another count than it expects");
    enum type type = type_from(type_code);
    struct exchange *exchange = exchange_begin("HcclAlltoAllV", comm, "HcclAlltoAllV of %s", type_name(type));
    for (uint32_t rank = 0; rank < own->ranks; rank++)
        exchange->parcels[rank] =
            (struct parcel){true, elements(from, starts[rank], counts[rank], type, "sendBuf"),
                            elements(to, received_starts[rank], received_counts[rank], type, "recvBuf")};
    require_apart(exchange, own->ranks);
    exchange_submit(exchange, stream);
}

API(HcclBroadcast, ON_A_CARD,
    (void *buffer, uint64_t count, int type_code, uint32_t root, const void *comm, const void *stream),
    (buffer, count, type_code, root, comm, stream), .refusal = HCCL_INTERNAL) {
    const struct communicator *own = communicator_from(comm);
    require(root < own->ranks, HCCL_BAD_PARAMETER, "root is %u, among %u ranks", root, own->ranks);
    enum type type = type_from(type_code);
    struct exchange *exchange = exchange_begin(
        "HcclBroadcast", comm, "HcclBroadcast of %" PRIu64 " %s from %u", count, type_name(type), root);
    struct span all = elements(buffer, 0, count, type, "buf");
    for (uint32_t rank = 0; rank < own->ranks; rank++) {
        struct parcel *parcel = &exchange->parcels[rank];
        parcel->takes_part = rank != own->rank;
        if (own->rank == root)
            parcel->sent = all;
        else if (rank == root)
            parcel->received = all;
    }
    if (count) exchange_submit(exchange, stream);
}

// Neither end goes on before the other has come.
static void transfer(bool sends, void *buffer, uint64_t count, enum type type, uint32_t peer,
                     const void *comm, const void *stream) {
    const struct communicator *own = communicator_from(comm);
    require(peer < own->ranks && peer != own->rank, HCCL_BAD_PARAMETER, "the peer is %u, for rank %u of %u",
            peer, own->rank, own->ranks);
    struct exchange *exchange =
        exchange_begin(sends ? "HcclSend" : "HcclRecv", comm, "a transfer of %" PRIu64 " %s from rank %u",
                       count, type_name(type), sends ? own->rank : peer);
    struct parcel *parcel = &exchange->parcels[peer];
    parcel->takes_part = true;
    *(sends ? &parcel->sent : &parcel->received) =
        elements(buffer, 0, count, type, sends ? "sendBuf" : "recvBuf");
    if (count) exchange_submit(exchange, stream);
}

API(HcclSend, ON_A_CARD,
    (void *buffer, uint64_t count, int type, uint32_t peer, const void *comm, const void *stream),
    (buffer, count, type, peer, comm, stream), .refusal = HCCL_INTERNAL) {
    transfer(true, buffer, count, type_from(type), peer, comm, stream);
}

API(HcclRecv, ON_A_CARD,
    (void *buffer, uint64_t count, int type, uint32_t peer, const void *comm, const void *stream),
    (buffer, count, type, peer, comm, stream), .refusal = HCCL_INTERNAL) {
    transfer(false, buffer, count, type_from(type), peer, comm, stream);
}
