/* Exchanges of blocks, as collectives of HCCL. */
#include "device/ascend/graphs.h"

/* An all-gather pads every block to the largest. Beyond this much waste, an all-to-all is sent instead. */
enum { MOST_PADDING_FACTOR = 2, NOT_GATHERED = -1 };

static HcclDataType hccl_type(aclDataType type) {
    return type == ACL_BF16      ? HCCL_DATA_TYPE_BFP16
           : type == ACL_FLOAT16 ? HCCL_DATA_TYPE_FP16
           : type == ACL_FLOAT   ? HCCL_DATA_TYPE_FP32
                                 : HCCL_DATA_TYPE_INT8;
}

/* The size to which an all-gather pads its blocks. All ranks find the same. */
static int64_t gathered_size(const struct device_peers *peers, const struct exchange_op *op) {
    int64_t largest = 0, total = 0;
    if (op->kind != EXCHANGE_GATHER) return NOT_GATHERED;
    for (int rank = 0; rank < peers->size; rank++) {
        largest = MAX(largest, block_size(op->received[rank]));
        total += block_size(op->received[rank]);
    }
    return largest * peers->size <= MOST_PADDING_FACTOR * total ? largest : NOT_GATHERED;
}

static void transfer_pair(struct npu *npu, const struct device_peers *peers, const struct parcels *parcels,
                          HcclResult (*transfer)(void *, uint64_t, HcclDataType, uint32_t, HcclComm,
                                                 aclrtStream),
                          const char *name) {
    for (int rank = 0; rank < peers->size; rank++) {
        const struct view memory = parcels->memory;
        if (parcels->sizes[rank] && npu_ready(npu))
            npu_check(npu, name,
                      transfer(view_address(memory) + type_bytes(memory.type, (int64_t)parcels->starts[rank]),
                               parcels->sizes[rank], hccl_type(memory.type), rank, peers->communicator,
                               npu->stream));
    }
}

static void send_and_receive(struct npu *npu, const struct device_peers *peers, enum exchange_kind kind,
                             const struct parcels *sent, const struct parcels *received) {
    const HcclDataType type = hccl_type(sent->memory.type);
    char *from = view_address(sent->memory), *to = view_address(received->memory);
    if (kind == EXCHANGE_GATHER) {
        (void)CALL(npu, HcclAllGather, from, to, sent->sizes[0], type, peers->communicator, npu->stream);
    } else if (kind == EXCHANGE_ANY) {
        (void)CALL(npu, HcclAlltoAllV, from, sent->sizes, sent->starts, type, to, received->sizes,
                   received->starts, type, peers->communicator, npu->stream);
    } else {
        transfer_pair(npu, peers, sent, npu->cann.HcclSend, "HcclSend");
        transfer_pair(npu, peers, received, npu->cann.HcclRecv, "HcclRecv");
    }
}

/* Makes the rest of one stream wait for what is now on another. */
static void follow(struct npu *npu, aclrtStream later, aclrtStream earlier, aclrtEvent event) {
    (void)CALL(npu, aclrtRecordEvent, event, earlier);
    (void)CALL(npu, aclrtStreamWaitEvent, later, event);
    (void)CALL(npu, aclrtResetEvent, event, later);
}

/* In a capture nothing has run, so the step can still be launched plainly. */
static void check_exchange(struct npu *npu) {
    if (!npu->capturing) peers_abandon_if_failed(npu);
}

void npu_finish_exchange(struct device *device, struct device_peers *peers) {
    struct npu *npu = npu_begin_operation(device);
    struct side_lane *side = npu->side;
    (void)peers;
    if (!side->awaited.blocks) return;
    follow(npu, npu->stream, side->stream, side->arrived);
    parcels_move(npu, &side->awaited, false);
    side->awaited.blocks = NULL;
    check_exchange(npu);
}

static struct parcels parcels_of(struct device_peers *peers, bool received,
                                 const struct device_buffer *buffer, const struct block *blocks) {
    uint64_t *spans = peers->spans + (size_t)2 * received * peers->size;
    return (struct parcels){.rows = buffer ? buffer->rows : (struct view){0},
                            .blocks = blocks,
                            .count = peers->size,
                            .sizes = spans,
                            .starts = spans + peers->size};
}

/* Only one collective runs at a time, as some of HCCL's modes allow no more. */
void npu_exchange(struct device *device, struct device_peers *peers, const struct exchange_op *op) {
    npu_finish_exchange(device, peers);
    struct npu *npu = npu_begin_operation(device);
    struct side_lane *side = npu->side;
    struct parcels sent = parcels_of(peers, false, op->in, op->sent),
                   received = parcels_of(peers, true, op->out, op->received);
    const aclDataType type = op->in ? op->in->rows.type : op->out ? op->out->rows.type : npu->type;
    const bool coded = op->int8 && npu_has(npu, OPERATOR_DynamicQuant);
    const int64_t padded = coded ? NOT_GATHERED : gathered_size(peers, op);
    if (padded == 0) return;
    npu->parcels.used = 0;
    graphs_note_peers(npu, peers);
    if (coded) {
        parcels_lay_out_coded(npu, &sent, op->in_width);
        parcels_lay_out_coded(npu, &received, op->out_width);
    } else if (padded != NOT_GATHERED) {
        sent.count = 1;
        parcels_lay_out_evenly(npu, &sent, type, padded);
        parcels_lay_out_evenly(npu, &received, type, padded);
    } else {
        parcels_lay_out_freely(npu, &sent, type);
        parcels_lay_out_freely(npu, &received, type);
    }
    parcels_move(npu, &sent, true);

    aclrtStream main_stream = npu->stream;
    const bool deferred = op->deferred && !npu->capturing;
    if (deferred) {
        follow(npu, side->stream, main_stream, side->packed);
        npu->stream = side->stream;
    }
    send_and_receive(npu, peers,
                     op->kind == EXCHANGE_GATHER && padded == NOT_GATHERED ? EXCHANGE_ANY : op->kind, &sent,
                     &received);
    npu->stream = main_stream;
    if (deferred) {
        side->awaited = received;
        side->awaited.blocks =
            memcpy(peers->awaited_blocks, op->received, peers->size * sizeof *op->received);
    } else {
        parcels_move(npu, &received, false);
    }
    check_exchange(npu);
}
