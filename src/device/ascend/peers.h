/* Ranks on other cards, reached through HCCL.
 *
 * A card waits in a collective until every peer has queued it, and HCCL gives up only after half an hour. So
 * a rank that has to leave one out ends the world, and a rank that waits for its card watches the world. */
#pragma once

#include "comm/comm.h"
#include "device/ascend/parcels.h"

struct device_peers {
    struct device_peers *next;
    struct comm_group *group;
    int rank, size;
    HcclComm communicator;
    struct block *awaited_blocks; /* a copy of those that a deferred exchange receives */
    uint64_t spans[];             /* room for the four arrays of an all-to-all */
};

/* Where a deferred exchange runs, beside the work that follows it. */
struct side_lane {
    aclrtStream stream;
    aclrtEvent packed, arrived;
    struct parcels awaited; /* with no blocks if none is under way */
};

/* A stream or an event. */
struct awaitable {
    void *handle;
    const char *call;
    aclError (*synchronize)(void *handle, int32_t milliseconds);
    aclError (*query)(void *handle, int *status);
    int busy_status, timeout_code;
};

/* peers.c */
struct device_peers *npu_join(struct device *device, struct comm_group *group, ud_error *error);
/* Once the main stream is gone. */
void peers_leave_all(struct npu *npu);

/* A collective on the host: whether every rank gives the same value. True without peers. */
bool peers_agree(struct npu *npu, struct device_peers *peers, int64_t value);
/* If there is a failure, makes it final for this rank and all others. */
void peers_abandon_if_failed(struct npu *npu);
/* Returns the code of the last sync, or breaks the card if the world fails first. */
aclError peers_await(struct npu *npu, const struct awaitable *work);

/* exchange.c */
void npu_exchange(struct device *device, struct device_peers *peers, const struct exchange_op *op);
void npu_finish_exchange(struct device *device, struct device_peers *peers);
