"""The double's HCCL moves what it should between processes, and each of its rules really trips."""

import contextlib
import ctypes
import os
import traceback

import numpy as np
from cann_kit import BF16, F32, I32, on_card, refused, rounded

HCCL_I32, HCCL_F32, HCCL_BF16, SUM = 2, 4, 11, 0
FAULT, STREAM_TIMEOUT, PEER_TIMEOUT, NOT_READY = 507015, 507046, 507048, 1


def root_info(card):
    info = ctypes.create_string_buffer(4108)
    card.HcclGetRootInfo(info)
    return info


def join(card, size, info, rank):
    return card.make("HcclCommInitRootInfo", before=(size, info, rank))


@contextlib.contextmanager
def processes(card, size, cards=None, **environment):
    """Runs its block in `size` processes, each on its own card, and gives each its rank."""
    os.environ.update(environment)
    card.open()
    card.roots, children, rank = [root_info(card), root_info(card)], [], 0
    while rank == 0 and len(children) < size - 1:
        children.append(os.fork())
        rank = 0 if children[-1] else len(children)
    try:
        card.aclrtSetDevice(cards[rank] if cards else rank)
        card.stream = card.make("aclrtCreateStream")
        yield rank
    except Exception:
        traceback.print_exc()
        os._exit(1)
    if rank:
        os._exit(0)
    assert not any(os.waitpid(child, 0)[1] for child in children)


@contextlib.contextmanager
def ranks(card, size, **environment):
    with processes(card, size, **environment) as rank:
        yield rank, join(card, size, card.roots[0], rank)


def words(values):
    return (ctypes.c_uint64 * len(values))(*values)


def gather(card, comm, count=4, dtype=HCCL_F32, stream=None):
    mine, both = card.tensor(F32, np.ones(count)), card.empty(F32, 2 * count)
    card.HcclAllGather(mine.address, both.address, count, dtype, comm, stream or card.stream)
    return both


def captured(card, comm):
    card.aclmdlRICaptureBegin(card.stream, 2)
    both = gather(card, comm)
    return card.make("aclmdlRICaptureEnd", before=(card.stream,)), both


@on_card(opened=False)
def test_gather_sum_and_broadcast(card):
    with ranks(card, 3) as (rank, comm):
        everyones = rounded(card.random.normal(size=(3, 50)), BF16)
        mine, gathered = card.tensor(BF16, everyones[rank]), card.empty(BF16, 3, 50)
        copy = card.tensor(BF16, everyones[rank])
        card.HcclAllGather(mine.address, gathered.address, 50, HCCL_BF16, comm, card.stream)
        card.HcclAllReduce(mine.address, mine.address, 50, HCCL_BF16, SUM, comm, card.stream)
        card.HcclBroadcast(copy.address, 50, HCCL_BF16, 1, comm, card.stream)
        assert (card.read(gathered) == everyones).all()
        assert (card.read(mine) == rounded(rounded(everyones[:2].sum(0), BF16) + everyones[2], BF16)).all()
        assert (card.read(copy) == everyones[1]).all()


@on_card(opened=False)
def test_all_to_all(card):
    with ranks(card, 3) as (rank, comm):
        counts = np.array([[1, 0, 3], [0, 0, 0], [2, 0, 1]])  # [from][to]; rank 1 is idle
        mine = card.tensor(I32, 100 * rank + np.arange(9))
        even, uneven = card.empty(I32, 3, 3), card.tensor(I32, np.full((3, 3), -1))
        card.HcclAlltoAll(mine.address, 3, HCCL_I32, even.address, 3, HCCL_I32, comm, card.stream)
        sent, received, starts = words(counts[rank]), words(counts[:, rank]), words([0, 3, 6])
        card.HcclAlltoAllV(
            mine.address,
            sent,
            starts,
            HCCL_I32,
            uneven.address,
            received,
            starts,
            HCCL_I32,
            comm,
            card.stream,
        )
        sent[0] = received[0] = 99  # they were read during the call
        wanted = 100 * np.arange(3)[:, None] + 3 * rank + np.arange(3)
        assert (card.read(even) == wanted).all()
        assert (card.read(uneven) == np.where(np.arange(3) < counts[:, rank, None], wanted, -1)).all()


@on_card(opened=False)
def test_a_card_serves_its_peer_without_a_sync_of_its_own(card):
    with ranks(card, 2) as (rank, comm):
        x, y = card.tensor(F32, [1, 2, 3]), card.empty(F32, 3)
        if rank == 0:
            card.launch("Mul", x, x, y)
            card.HcclSend(y.address, 3, HCCL_F32, 1, comm, card.stream)
        else:
            card.HcclRecv(y.address, 3, HCCL_F32, 0, comm, card.stream)
            card.expect(y, [1, 4, 9])


@on_card(
    ({"count": 5}, "HcclAllGather of [45] FLOAT, and rank . runs HcclAllGather of [45] FLOAT"),
    ({"dtype": HCCL_I32}, "HcclAllGather of 4 INT32"),
    opened=False,
)
def test_both_ranks_see_a_mismatch(card, case):
    with ranks(card, 2) as (rank, comm):
        gather(card, comm, **case[0] if rank else {})
        with refused(FAULT, case[1]):
            card.sync()


@on_card(opened=False)
def test_counts_must_agree_pair_by_pair(card):
    with ranks(card, 2) as (rank, comm):
        x, y, starts = card.tensor(F32, np.ones(8)), card.empty(F32, 8), words([0, 4])
        sent, received = words([1, 1 + (rank == 0)]), words([1, 1])
        card.HcclAlltoAllV(
            x.address, sent, starts, HCCL_F32, y.address, received, starts, HCCL_F32, comm, card.stream
        )
        with refused(FAULT, "this rank sends . bytes and expects 4"):
            card.sync()


@on_card(opened=False)
def test_two_sends_do_not_pair(card):
    with ranks(card, 2) as (rank, comm):
        card.HcclSend(card.tensor(F32, [1]).address, 1, HCCL_F32, 1 - rank, comm, card.stream)
        with refused(FAULT, "a transfer of 1 FLOAT from rank 0"):
            card.sync()


@on_card("the same", "another", "none", opened=False)
def test_a_replay_meets_only_the_same_capture(card, peers_graph):
    with ranks(card, 2) as (rank, comm):
        (first, both), (second, _) = captured(card, comm), captured(card, comm)
        for _ in range(2):
            if rank and peers_graph == "none":
                gather(card, comm)
            else:
                card.aclmdlRIExecuteAsync(second if rank and peers_graph == "another" else first, card.stream)
        with contextlib.nullcontext() if peers_graph == "the same" else refused(FAULT, "from capture 1"):
            card.expect(both, np.ones(8))


@on_card(
    ("", 2, None),
    ("", 1, "at once on one communicator"),
    ("AIV", 2, "two communicators run at once"),
    opened=False,
)
def test_collectives_on_two_streams(card, case):
    mode, communicators, complaint = case
    with processes(card, 2, HCCL_OP_EXPANSION_MODE=mode) as rank:
        comms = [join(card, 2, root, rank) for root in card.roots[:communicators]]
        other = card.make("aclrtCreateStream")
        # Rank 1 stays away, unless all is well, so that rank 0 has queued both before either runs.
        if rank == 0 or not complaint:
            gather(card, comms[0])
            gather(card, comms[-1], stream=other)
            with refused(FAULT, complaint) if complaint else contextlib.nullcontext():
                card.aclrtSynchronizeDevice()


@on_card(opened=False)
def test_a_peer_that_has_ended_is_only_missed_at_a_timeout(card):
    with ranks(card, 2, HCCL_EXEC_TIMEOUT="1") as (rank, comm):
        if rank == 0:
            both = gather(card, comm)
            assert card.make("aclrtStreamQuery", before=(card.stream,)) == NOT_READY
            with refused(STREAM_TIMEOUT, "a collective still waits"):
                card.aclrtSynchronizeStreamWithTimeout(card.stream, 1)
            with refused(107000, "in use by a queued HcclAllGather"):
                card.aclrtFree(both.address)
            with refused(20, "still queued"):
                card.HcclCommDestroy(comm)
            with refused(PEER_TIMEOUT, "HCCL_EXEC_TIMEOUT"):
                card.sync()


@on_card(opened=False)
def test_two_ranks_cannot_share_a_card(card):
    with processes(card, 2, cards=[3, 3]) as rank, refused(1, "ranks 0 and 1 are both on card 3"):
        join(card, 2, card.roots[0], rank)


@on_card(memory=500 << 20)
def test_arguments_and_memory(card):
    info = root_info(card)
    with refused(1, "rootInfo is not"):
        join(card, 1, ctypes.create_string_buffer(info.raw[:128], 4108), 0)
    with refused(1, "rank is 1, and nRanks 1"):
        join(card, 1, info, 1)
    comm, x, stream = join(card, 1, info, 0), card.empty(F32, 8).address, card.stream
    with refused(3, "HCCL_BUFFSIZE"):
        join(card, 1, root_info(card), 0)
    for status, complaint, arguments in [
        (1, "recvBuf overlaps sendBuf", (x, x + 4, 2, HCCL_F32, comm, stream)),
        (1, "past the end", (x, x + 16, 5, HCCL_F32, comm, stream)),
        (1, "not aligned", (x + 2, x + 16, 1, HCCL_F32, comm, stream)),
        (1, "not in device memory", (card.pinned(1)[0], x, 1, HCCL_F32, comm, stream)),
        (5, "no HcclDataType 27", (x, x + 16, 1, BF16, comm, stream)),
        (2, "stream is NULL", (x, x + 16, 1, HCCL_F32, comm, None)),
    ]:
        with refused(status, complaint):
            card.HcclAllGather(*arguments)
    card.HcclCommDestroy(comm)
    with refused(1, "not a live communicator"):
        card.HcclAllGather(x, x + 16, 1, HCCL_F32, comm, stream)
    join(card, 1, root_info(card), 0)  # its memory came back
