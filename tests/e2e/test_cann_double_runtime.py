"""Each kind of rule of the CANN double's runtime really trips, and its variables do what its README says."""

import concurrent.futures
import ctypes
import dataclasses
import os
import resource

import numpy as np
from cann_kit import (
    BF16,
    E4M3,
    F32,
    HOME,
    I32,
    I64,
    LIBRARIES,
    ON_DEVICE,
    TO_DEVICE,
    TO_HOST,
    Scalar,
    find,
    on_card,
    refused,
    run_apart,
)

SYNC, TIME_LINE, EXTERNAL = 0x1, 0x8, 0x20


def double(card, x, out, factor=2.0, stream=None):
    card.launch("Muls", x, Scalar(factor), out, stream=stream)


def on_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


@on_card(opened=False)
def test_each_library_exports_only_its_own(card):
    names = ["aclInit", "aclCreateTensor", "aclnnAdd", "aclnnMatmul", "aclnnGroupedMatmulV5", "HcclSend"]
    assert [[bool(find(library, name)) for name in names] for library in card.libraries] == np.eye(
        len(LIBRARIES)
    ).tolist()
    old = [
        ctypes.CDLL(HOME / "old/lib64" / f"lib{name}.so")
        for name in ("ascendcl", "nnopbase", "opapi", "hccl")
    ]
    assert [[name for name in names if find(library, name)] for library in old] == [
        names[:1],
        names[1:2],
        names[2:5],
        names[5:],
    ]


@on_card(hide="aclnnSwiGlu,aclnnAddGetWorkspaceSize,aclrtMemset,starred")
def test_hiding(card):
    def exists(name):
        return any(find(library, name) for library in card.libraries)

    assert not any(
        map(exists, ["aclnnSwiGlu", "aclnnSwiGluGetWorkspaceSize", "aclnnAddGetWorkspaceSize", "aclrtMemset"])
    )
    assert not any(map(exists, ["aclsysGetVersionStr", "aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize"]))
    assert all(
        map(
            exists, ["aclnnAdd", "aclnnGroupedMatmulV4", "aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize"]
        )
    )
    with refused(100000, "no option 2"):
        card.aclrtCtxSetSysParamOpt(2, 1)
    with refused(None, "this release has no FLOAT8_E4M3FN"):
        card.describe(card.empty(E4M3, 32))


def do_nothing(card):
    pass


def test_a_bad_variable_ends_the_process():
    for name, value in [
        ("chip", "A4"),
        ("cards", "many"),
        ("memory", "2G"),
        ("hide", "aclnnSwiglu"),
        ("fault", "aclnnAdd:break"),
        ("fault", "aclrtMalloc:wrong"),
        ("fault", "aclnnAdd:fault:0"),
        ("skip_math", "yes"),
        ("chips", "A2"),
    ]:
        status, errors = run_apart(do_nothing, **{name: value})
        assert status == os.EX_CONFIG and f"CANN_DOUBLE_{name.upper()}" in errors


@on_card("A2", "A3", "950", "Ascend910B", "Ascend310P3")
def test_chips(card, chip):
    name = card.invoke(ctypes.c_char_p, "aclrtGetSocName").decode()
    assert name.startswith({"A2": "Ascend910B3", "A3": "Ascend910_93", "950": "Ascend950"}.get(chip, chip))
    x = card.normal(F32, 8)
    if name == chip:
        with refused(561003, f"no kernel for {chip}"):
            double(card, x, x)
    else:
        double(card, x, x)
        card.expect(x, 2 * x.values)


@on_card(opened=False, cards=2)
def test_initialization_and_contexts(card):
    with refused(100001, "aclInit must come first"):
        card.aclrtSetDevice(0)
    card.open()
    assert card.make("aclrtGetDeviceCount") == 2
    with refused(100002, "called before"):
        card.aclInit(None)
    assert card.message() == ""
    with refused(107001, "no device 2"):
        card.aclrtSetDevice(2)
    with refused(107002, "no context"):
        on_another_thread(card.sync)
    context = card.make("aclrtGetCurrentContext")
    on_another_thread(lambda: (card.aclrtSetCurrentContext(context), card.sync()))
    x = card.normal(F32, 8)
    card.aclrtSetDevice(1)
    with refused(107003, "device 0's"):
        card.sync()
    with refused(161002, "self is on device 0"):
        double(card, x, x)
    card.aclrtResetDevice(1)
    with refused(107002, "no context"):
        card.malloc(8)


def touch_device_memory(card):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    address = card.malloc(64)
    print("touching", flush=True)
    ctypes.string_at(address, 1)


def test_the_host_cannot_read_device_memory():
    status, errors = run_apart(touch_device_memory)
    assert "touching" in errors and (status == -11 or "SEGV" in errors)


@on_card()
def test_memory(card):
    assert np.isnan(card.read(card.empty(BF16, 3))).all() and np.isnan(card.read(card.empty(F32, 3))).all()
    assert (card.read(card.empty(I32, 3)) > 2**30).all()
    size = 3 << 29
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pool = card.malloc(size)
    card.aclrtMemset(pool + 4, size - 8, 0, size - 8)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # KB
    edge = card.empty(F32, 2)
    for offset, wanted in [(0, [np.nan, 0]), (size // 2, [0, 0]), (size - 8, [0, np.nan])]:
        card.expect(dataclasses.replace(edge, address=pool + offset), wanted)
    with refused(207001, "out of memory"):
        card.malloc(size)
    card.aclrtFree(pool)
    card.aclrtFree(card.malloc(size))
    for address in [None, pool, edge.address + 4, card.pinned(1)[0]]:
        with refused(100000, "not the start of a live device allocation"):
            card.aclrtFree(address)
    with refused(100000, "size is 0"):
        card.malloc(0)


@on_card()
def test_copies(card):
    x, (address, host) = card.empty(F32, 32), card.pinned(32)
    for status, pattern, arguments in [
        (107000, "past the end", (x.address + 64, 128, address, 128, TO_DEVICE)),
        (107000, "size is given as 4", (x.address, 4, address, 8, TO_DEVICE)),
        (107000, "not aligned to 64", (x.address, 8, address + 32, 8, TO_DEVICE)),
        (107000, "dst is in device memory", (x.address, 8, address, 8, TO_HOST)),
        (107000, "overlap", (x.address, 8, x.address, 8, ON_DEVICE)),
        (207000, "host to host", (address, 8, address + 64, 8, 0)),
    ]:
        with refused(status, pattern):
            card.aclrtMemcpyAsync(*arguments, card.stream)
    host[:] = 1
    card.aclrtMemcpyAsync(x.address, 128, address, 128, TO_DEVICE, card.stream)
    for impatient in [
        lambda: card.peek(x),
        lambda: card.aclrtFree(x.address),
        lambda: card.aclrtFreeHost(address),
    ]:
        with refused(107000, "in use by a queued aclrtMemcpyAsync"):
            impatient()
    card.expect(x, np.ones(32))
    card.aclrtMemcpyAsync(x.address, 128, address, 128, TO_DEVICE, card.stream)
    host[31] = 2
    with refused(107000, "changed before the copy had run"):
        card.sync()


@on_card()
def test_an_event_sync_runs_no_further(card):
    x, events = card.tensor(F32, [1]), [card.make("aclrtCreateEvent") for _ in range(3)]
    buffers = [card.pinned(1), card.pinned(1)]
    for event, (address, _) in zip(events, [*buffers, buffers[1]], strict=True):
        double(card, x, x)
        card.aclrtMemcpyAsync(address, 4, x.address, 4, TO_HOST, card.stream)
        card.aclrtRecordEvent(event, card.stream)
    assert np.isnan(buffers[0][1])
    card.aclrtSynchronizeEvent(events[0])
    assert buffers[0][1] == 2 and np.isnan(buffers[1][1])
    card.aclrtSynchronizeEvent(events[1])
    assert np.isnan(buffers[1][1])  # the third step may have written it already
    with refused(107000, "end event has not been reached"):
        card.make("aclrtEventElapsedTime", events[0], events[2])
    assert [card.make("aclrtQueryEventStatus", before=[events[2]]) for _ in range(2)] == [0, 1]
    assert buffers[1][1] == 8


@on_card(False, True)
def test_streams_are_ordered_only_by_events(card, waits):
    x, y, z = card.tensor(F32, [1]), card.empty(F32, 1), card.empty(F32, 1)
    other, event = card.make("aclrtCreateStream"), card.make("aclrtCreateEventWithFlag", SYNC)
    double(card, x, y, stream=other)
    card.aclrtRecordEvent(event, other)
    if waits:
        card.aclrtStreamWaitEvent(card.stream, event)
    double(card, y, z)
    card.expect(z, [4 if waits else np.nan])


@on_card()
def test_event_rules(card):
    with refused(107000, "flag SYNC or EXTERNAL"):
        card.aclrtStreamWaitEvent(card.stream, card.make("aclrtCreateEventWithFlag", TIME_LINE))
    with refused(107000, "can be reset"):
        card.aclrtResetEvent(card.make("aclrtCreateEvent"), card.stream)
    with refused(107000, "EXTERNAL alone"):
        card.make("aclrtCreateEventWithFlag", EXTERNAL | SYNC)
    with refused(207000, "external event"):
        card.aclrtSynchronizeEvent(card.make("aclrtCreateEventWithFlag", EXTERNAL))
    card.aclrtStreamWaitEvent(card.stream, card.make("aclrtCreateEvent"))
    with refused(507046, "deadlock"):
        card.sync()


class Graph:
    """Multiplies x by a factor that each replay updates."""

    def __init__(self, card):
        self.card, self.x = card, card.tensor(F32, [1])
        self.updates, self.event = (
            card.make("aclrtCreateStream"),
            card.make("aclrtCreateEventWithFlag", EXTERNAL),
        )
        card.aclmdlRICaptureBegin(card.stream, 0)
        card.aclrtStreamWaitEvent(card.stream, self.event)
        card.aclrtResetEvent(self.event, card.stream)
        card.aclmdlRICaptureTaskGrpBegin(card.stream)
        double(card, self.x, self.x)
        self.group = card.make("aclmdlRICaptureTaskGrpEnd", before=[card.stream])
        self.handle = card.make("aclmdlRICaptureEnd", before=[card.stream])

    def replay(self, factor):
        card = self.card
        card.aclmdlRIExecuteAsync(self.handle, card.stream)
        card.aclmdlRICaptureTaskUpdateBegin(self.updates, self.group)
        double(card, self.x, self.x, factor, self.updates)
        card.aclmdlRICaptureTaskUpdateEnd(self.updates)
        card.aclrtRecordEvent(self.event, self.updates)


@on_card()
def test_two_replays_can_be_queued(card):
    graph, replayed = Graph(card), card.make("aclrtCreateEvent")
    card.expect(graph.x, [1])
    graph.replay(3.0)
    card.aclrtRecordEvent(replayed, card.stream)
    card.aclrtStreamWaitEvent(graph.updates, replayed)
    graph.replay(5.0)
    with refused(107000, "still queued"):
        card.aclmdlRIDestroy(graph.handle)
    card.expect(graph.x, [15])
    card.aclmdlRIDestroy(graph.handle)


@on_card("overtakes", "is missing", "uses freed memory")
def test_a_bad_replay(card, mistake):
    graph = Graph(card)
    if mistake == "overtakes":
        graph.replay(3.0)
        graph.replay(5.0)
        outcome = refused(507046, "recorded again before it was reset")
    elif mistake == "is missing":
        card.aclmdlRIExecuteAsync(graph.handle, card.stream)
        outcome = refused(507046, "deadlock")
    else:
        card.aclrtFree(graph.x.address)
        card.aclrtRecordEvent(graph.event, card.stream)
        card.aclmdlRIExecuteAsync(graph.handle, card.stream)
        outcome = refused(507015, "memory that was freed")
    with outcome:
        card.sync()


@on_card()
def test_an_update_must_match_its_group(card):
    graph = Graph(card)
    card.aclmdlRICaptureTaskUpdateBegin(graph.updates, graph.group)
    with refused(107033, "the group has aclnnMuls"):
        card.launch("Tanh", graph.x, graph.x, stream=graph.updates)
    with refused(107033, "has 0 tasks, and the group 1"):
        card.aclmdlRICaptureTaskUpdateEnd(graph.updates)


@on_card()
def test_what_a_capture_forbids(card):
    x, unpinned = card.normal(F32, 16), np.zeros(64, "f4")
    aligned = -(-unpinned.ctypes.data // 64) * 64
    for status, pattern, offence in [
        (107027, "synchronized", card.sync),
        (107027, "default stream", lambda: card.aclrtMemsetAsync(x.address, 4, 0, 4, None)),
        (107030, "blocking", lambda: card.peek(x)),
        (
            107000,
            "aclrtMallocHost",
            lambda: card.aclrtMemcpyAsync(x.address, 4, aligned, 4, TO_DEVICE, card.stream),
        ),
    ]:
        card.aclmdlRICaptureBegin(card.stream, 0)
        with refused(status, pattern):
            offence()
        with refused(507903, "invalidated"):
            card.make("aclmdlRICaptureEnd", before=[card.stream])


@on_card()
def test_descriptors(card):
    x = card.empty(F32, 4, 8)
    with refused(None, "not aligned to 32"):
        card.describe(dataclasses.replace(x, address=x.address + 16))
    with refused(None, "reaches 33 elements"):
        card.describe(x.view((4, 8), offset=1))
    with refused(None, r"stride\[0\] is -8"):
        card.describe(x.view((4, 8), (-8, 1), 24))
    with refused(161002, "past the end of an allocation of 128"):
        double(card, dataclasses.replace(x, address=x.address + 32), card.empty(F32, 4, 8))
    with refused(161002, "not in device memory"):
        double(card, dataclasses.replace(x, address=card.pinned(32)[0]), x)
    tensor, _ = card.describe(x)
    card.aclDestroyTensorList(card.create("aclCreateTensorList", ctypes.byref(ctypes.c_uint64(tensor)), 1))
    with refused(161002, "not a live tensor"):
        card.aclDestroyTensor(tensor)


@on_card()
def test_executors_and_workspaces(card):
    x, out = card.normal(F32, 64, 64), card.empty(F32, 64, 64)
    with card.planned("Softmax", x.view((1, 8)), -1, out.view((1, 8))) as (size, executor):
        workspace = card.tensor(F32, np.zeros(size // 4))
        for status, pattern, address, given in [
            (161002, "first phase asked for", workspace.address, size - 1),
            (161002, "not in device memory", None, size),
            (161002, "workspace overlaps self", x.address, size),
        ]:
            with refused(status, pattern):
                card.aclnnSoftmax(address, given, executor, card.stream)
        with refused(561000, "is aclnnSoftmax's"):
            card.aclnnTanh(workspace.address, size, executor, card.stream)
        with refused(561000, "another thread"):
            on_another_thread(
                lambda: (
                    card.aclrtSetDevice(0),
                    card.aclnnSoftmax(workspace.address, size, executor, card.stream),
                )
            )
        card.aclnnSoftmax(workspace.address, size, executor, card.stream)
        with refused(561000, "not a live executor"):
            card.aclnnSoftmax(workspace.address, size, executor, card.stream)
    assert np.isnan(card.read(workspace)).all()
    with card.planned("Muls", x, Scalar(2), x) as (_, executor):
        card.aclSetAclOpExecutorRepeatable(executor)
        for _ in range(2):
            card.aclnnMuls(None, 0, executor, card.stream)
    with refused(161002, "self was destroyed before the second phase"):
        card.aclnnMuls(None, 0, executor, card.stream)
    card.aclDestroyAclOpExecutor(executor)
    card.expect(x, 4 * x.values)


@on_card(
    fault="aclrtMalloc:refuse-once:2,aclnnTanh:refuse:2,aclnnMuls:fault:2,aclnnArgMax:wrong,aclnnSqrt:wrong"
)
def test_injected_faults(card):
    x = card.tensor(F32, [1, 4, 9, 16])
    with refused(207001, "aclrtMalloc: refused"):
        card.malloc(8)
    out, index = card.empty(F32, 4), card.empty(I64, 1)
    card.launch("Tanh", x, out)
    for _ in range(2):
        with refused(561002, "aclnnTanhGetWorkspaceSize: refused"):
            card.launch("Tanh", x, out)
    card.launch("Sqrt", x, out)
    card.launch("ArgMax", x, 0, True, index)
    assert (abs(card.read(out) - [1, 2, 3, 4]) > 1).all() and card.read(index)[0] in (0, 1, 2)
    double(card, x, out)
    card.sync()
    double(card, x, out)
    for _ in range(2):
        with refused(507015, "faulted in aclnnMuls"):
            card.sync()
    card.aclrtSetDevice(1)
    card.aclrtSynchronizeStream(None)


@on_card(skip_math=1)
def test_skipping_the_math(card):
    out = card.empty(F32, 2, 4)
    card.launch("Embedding", card.normal(F32, 3, 4), card.empty(I32, 2), out)
    card.expect(out, np.zeros((2, 4)))


def leave_traces(card):
    graph, event = Graph(card), card.make("aclrtCreateEvent")
    card.aclrtRecordEvent(event, card.stream)
    graph.replay(3.0)
    card.aclrtSynchronizeEvent(event)
    card.sync()
    graph.replay(3.0)
    card.read(graph.x)
    card.describe([graph.x])
    with refused(100000, "size is 0"):
        card.malloc(0)


def test_counts_and_trace(tmp_path):
    (tmp_path / "counts").write_text("earlier 1\n")
    assert run_apart(leave_traces, counts=tmp_path / "counts", trace=tmp_path / "trace") == (0, "")
    counts = {
        name: int(count) for name, count in map(str.split, (tmp_path / "counts").read_text().splitlines())
    }
    wanted = dict(
        earlier=1,
        aclnnMuls=3,
        aclnnMulsGetWorkspaceSize=3,
        launches=3,
        kernels=2,
        syncs=3,
        overlapped_syncs=1,
    )
    wanted |= dict(bytes_to_device=4, bytes_to_host=4, violations=1)
    leaks = dict(
        device_memory=1,
        host_memory=0,
        tensors=1,
        arrays=0,
        scalars=0,
        lists=1,
        executors=0,
        streams=2,
        events=2,
        graphs=1,
        communicators=0,
    )
    wanted |= {f"leaked_{name}": count for name, count in leaks.items()}
    assert {name: counts[name] for name in wanted} == wanted and "aclnnAdd" not in counts
    assert (tmp_path / "trace").read_text().splitlines() == [
        "copy to_device 4 blocking",
        "launch aclnnMuls captured",
        "replay 3",
        "launch aclnnMuls update",
        "sync event overlapped",
        "sync stream",
        "replay 3",
        "launch aclnnMuls update",
        "sync stream",
        "copy to_host 4 blocking",
        "violation E100000: aclrtMalloc: size is 0",
    ]
