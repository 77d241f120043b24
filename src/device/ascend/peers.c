#include "device/ascend/peers.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"

#define HCCL_HINT "see ~/ascend/log; between hosts, check HCCL_SOCKET_IFNAME and the cards' network"

static void break_card(struct npu *npu) {
    npu->notes.broken = true;
    npu->notes.failure.status = UD_ERR_DEVICE;
}

static bool all_have_hccl(struct npu *npu, struct comm_group *group, ud_error *error) {
    ud_error own_reason;
    const bool loaded = cann_load_hccl(&npu->cann, &own_reason);
    int64_t first_without = loaded ? INT32_MAX : comm_world_rank(group, comm_rank(group));
    if (!comm_minimum(group, &first_without, 1, error)) return false;
    if (!loaded) return FAIL(error, UD_ERR_UNSUPPORTED, "%s", own_reason.message);
    return first_without == INT32_MAX ||
           FAIL(error, UD_ERR_UNSUPPORTED, "rank %d cannot load HCCL", (int)first_without);
}

static void open_side_lane(struct npu *npu) {
    struct side_lane *side = npu->side = allocate_zeroed(1, sizeof *side, "a stream", &npu->notes.failure);
    if (!side) return;
    side->stream = npu_new_stream(npu);
    (void)CALL(npu, aclrtCreateEventWithFlag, &side->packed, ACL_EVENT_SYNC);
    (void)CALL(npu, aclrtCreateEventWithFlag, &side->arrived, ACL_EVENT_SYNC);
}

/* HCCL makes its links, and may take its memory, only for a first collective. */
static void call_the_roll(struct npu *npu, const struct device_peers *peers) {
    const float own = (float)peers->rank;
    npu_begin_operation(&npu->base);
    const struct view mine = npu_temporary(npu, ACL_FLOAT, SHAPE(1)),
                      all = npu_temporary(npu, ACL_FLOAT, SHAPE(peers->size));
    npu_upload(npu, mine, &own);
    (void)CALL(npu, HcclAllGather, mine.memory, all.memory, 1, HCCL_DATA_TYPE_FP32, peers->communicator,
               npu->stream);
    const float *ranks = npu_download(npu, all);
    for (int rank = 0; ranks && rank < peers->size; rank++)
        if (ranks[rank] != (float)rank) npu_check(npu, "comparing what a first HcclAllGather gave", -1);
}

/* After a failure here the caller ends the world, which ends the others' waits on the host. */
static bool open_communicator(struct npu *npu, struct device_peers *peers, ud_error *error) {
    HcclRootInfo root = {0};
    if (!npu->side) open_side_lane(npu);
    if (peers->rank == 0) (void)CALL(npu, HcclGetRootInfo, &root);
    if (!npu_failed(npu) && !comm_broadcast(peers->group, 0, &root, sizeof root, error)) return false;
    (void)CALL(npu, HcclCommInitRootInfo, peers->size, &root, peers->rank, &peers->communicator);
    call_the_roll(npu, peers);
    if (npu_take_failure(npu, error)) return true;
    return FAIL_IN(error, "card %d cannot join %d ranks (each needs a card of its own; " HCCL_HINT ")",
                   npu->card, peers->size);
}

struct device_peers *npu_join(struct device *device, struct comm_group *group, ud_error *error) {
    struct npu *npu = npu_of(device);
    const int size = comm_size(group);
    if (!all_have_hccl(npu, group, error)) return NULL;
    const size_t spans = (size_t)4 * size;
    struct device_peers *peers =
        allocate_zeroed(1, sizeof *peers + spans * sizeof *peers->spans + size * sizeof(struct block),
                        "a group of cards", error);
    if (!peers) return NULL;
    *peers =
        (struct device_peers){.next = npu->peers, .group = group, .rank = comm_rank(group), .size = size};
    peers->awaited_blocks = (struct block *)(peers->spans + spans);
    npu->peers = peers;
    size_t before = 0, after = 0, total;
    (void)CALL(npu, aclrtGetMemInfo, ACL_HBM_MEM, &before, &total);
    if (!open_communicator(npu, peers, error)) return NULL;
    (void)CALL(npu, aclrtGetMemInfo, ACL_HBM_MEM, &after, &total);
    device->free_memory -= MIN(before - MIN(after, before), device->free_memory);
    return npu_made(npu, peers, error);
}

void peers_leave_all(struct npu *npu) {
    struct side_lane *side = npu->side;
    if (side) npu_destroy_stream(npu, &side->stream);
    if (side && side->packed) npu->cann.aclrtDestroyEvent(side->packed);
    if (side && side->arrived) npu->cann.aclrtDestroyEvent(side->arrived);
    free(side);
    while (npu->peers) {
        struct device_peers *peers = npu->peers;
        npu->peers = peers->next;
        if (peers->communicator) npu->cann.HcclCommDestroy(peers->communicator);
        free(peers);
    }
}

bool peers_agree(struct npu *npu, struct device_peers *peers, int64_t value) {
    if (!peers) return true;
    int64_t *values = (int64_t *)peers->spans;
    ud_error reason;
    if (!comm_all_gather_even(peers->group, &value, values, sizeof value, &reason)) {
        if (!npu->notes.broken) npu->notes.failure = reason;
        break_card(npu);
        return false;
    }
    for (int rank = 0; rank < peers->size; rank++)
        if (values[rank] != value) return false;
    return true;
}

void peers_abandon_if_failed(struct npu *npu) {
    if (!npu_failed(npu)) return;
    if (!npu->notes.broken)
        error_prefix(&npu->notes.failure, "card %d has failed where other ranks wait for it", npu->card);
    break_card(npu);
    comm_fail(comm_world_of(npu->peers->group), &npu->notes.failure);
}

static bool peers_may_yet_come(struct npu *npu, double waited) {
    struct comm_world *world = comm_world_of(npu->peers->group);
    const double limit = comm_time_limit(world);
    ud_error reason;
    if (limit > 0 && waited > limit) {
        error_set(&reason, UD_ERR_DEVICE,
                  "card %d has waited for its step or for other ranks for longer than --watchdog-timeout",
                  npu->card);
        comm_fail(world, &reason);
    }
    if (comm_poll(world, &reason)) return true;
    npu->notes.failure = reason;
    break_card(npu);
    return false;
}

/* It polls, because the host's messages move only then, and a peer may have to pass one on before it can
 * reach the collective. Only a sync tells of a fault, but CANN logs each one that times out, so those are
 * rare. */
aclError peers_await(struct npu *npu, const struct awaitable *work) {
    enum { SYNC_MILLISECONDS = 10 };
    static const double SECONDS_BETWEEN_SYNCS = 5, NAP_SHARE = 1.0 / 64, LONGEST_NAP = 1e-3;
    const double start = clock_seconds();
    for (double waited = 0, synced = 0;; waited = clock_seconds() - start) {
        int status = 0;
        if (work->query(work->handle, &status) != 0 || status != work->busy_status ||
            waited - synced > SECONDS_BETWEEN_SYNCS) {
            const aclError code = work->synchronize(work->handle, SYNC_MILLISECONDS);
            if (code != work->timeout_code) return code;
            if (npu->cann.aclGetRecentErrMsg) npu->cann.aclGetRecentErrMsg(); /* reading clears it */
            synced = waited;
        }
        if (!peers_may_yet_come(npu, waited)) return work->timeout_code;
        usleep((useconds_t)(fmin(waited * NAP_SHARE, LONGEST_NAP) * 1e6));
    }
}
