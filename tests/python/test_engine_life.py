"""Threads, tasks, queues, interrupts, forks and exits."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import fcntl
import gc
import itertools
import os
import signal
import subprocess
import threading

import mock_hub
import pytest
import updraft
from engine_kit import GREEDY, SMALL, output_of, script, wait_for_load
from rank_kit import needs_mpi
from serving import ENDLESS, tiny_model, wait_until
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from updraft import _abi, _options

LONG = {"input_ids": [5], "sampling_params": ENDLESS}
PROMPTS = [f"No. {i}" for i in range(40)]


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    """A token for each byte makes loads and steps quick."""
    folder = tiny_model(tmp_path_factory.mktemp("bytes"), None, vocab_size=256)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def shared_engine(tiny_folder):
    with updraft.Engine(tiny_folder, **SMALL) as engine:
        yield engine


@pytest.fixture(scope="module")
def answers(shared_engine):
    return [shared_engine.generate(prompt, GREEDY)["output_ids"] for prompt in PROMPTS]


@pytest.fixture
def engine(shared_engine, answers):
    """Every test must leave it idle and in working order."""
    yield shared_engine
    wait_for_load(shared_engine, 0)
    assert shared_engine.generate(PROMPTS[0], GREEDY)["output_ids"] == answers[0]


def ids_of(replies):
    return [reply["output_ids"] for reply in replies]


def test_threads_and_tasks_get_their_own_answers(engine, answers):
    async def gather():
        return await asyncio.gather(*(engine.async_generate(prompt, GREEDY) for prompt in PROMPTS * 5))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        loops = [pool.submit(asyncio.run, gather()) for _ in range(2)]
        streams = pool.map(lambda prompt: list(engine.generate(prompt, GREEDY, stream=True))[-1], PROMPTS)
        assert ids_of(pool.map(lambda prompt: engine.generate(prompt, GREEDY), PROMPTS)) == answers
        assert ids_of(streams) == answers
        assert [ids_of(loop.result()) for loop in loops] == [answers * 5] * 2


def test_a_batch_beyond_the_servers_limits(engine, answers):
    replies = engine.generate(PROMPTS * 30, GREEDY | {"max_new_tokens": 1})
    assert ids_of(replies) == [ids[:1] for ids in answers] * 30


def test_a_batch_larger_than_the_queue(tiny_folder, answers):
    with updraft.Engine(tiny_folder, **SMALL, max_running_requests=2, max_queued_requests=0) as engine:
        assert ids_of(engine.generate(PROMPTS, GREEDY)) == answers
        assert ids_of(engine.generate(PROMPTS[:3], GREEDY | {"n": 3}))[::3] == answers[:3]
        events = engine.generate(input_ids=[[5]] * 9, sampling_params=ENDLESS, stream=True)
        next(events)
        events.close()
        assert ids_of(engine.generate(PROMPTS[:3], GREEDY)) == answers[:3]


def test_the_engine_runs_while_python_holds_the_gil(engine):
    events = engine.generate(input_ids=[5], sampling_params=GREEDY | {"max_new_tokens": 200}, stream=True)
    library = ctypes.PyDLL(_abi.load()._name)
    library.ud_engine_flush_cache.restype = ctypes.c_bool
    # This line never lets go of the GIL, and a flush succeeds only when the request has ended.
    assert any(map(library.ud_engine_flush_cache, itertools.repeat(ctypes.c_void_p(engine._driver._engine))))
    assert len(list(events)[-1]["output_ids"]) == 200


# ---- Cancelling ----


@pytest.mark.parametrize("read_first", [False, True])
def test_a_dropped_stream_is_cancelled(engine, read_first):
    events = engine.generate(**LONG, stream=True)
    if read_first:
        next(events)
    wait_for_load(engine, 1)
    assert not engine.flush_cache(0.02)
    del events


def test_cancelled_tasks_and_dropped_async_streams(engine):
    async def load(running):
        await asyncio.to_thread(wait_for_load, engine, running)

    async def read_all():
        async for _ in await engine.async_generate(**LONG, stream=True):
            pass

    async def main():
        tasks = [asyncio.create_task(engine.async_generate(**LONG)), asyncio.create_task(read_all())]
        dropped = await engine.async_generate(**LONG, stream=True)
        await load(3)
        for task in tasks:
            task.cancel()
        await load(1)
        assert all(task.cancelled() for task in tasks)
        del dropped
        await load(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.async_generate(**LONG), 0.001)

    asyncio.run(main())


def test_a_stream_whose_loop_was_closed_is_cancelled(engine):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        events = loop.run_until_complete(engine.async_generate(**LONG, stream=True))
    wait_for_load(engine, 0)
    asyncio.run(events.aclose())


def test_preparing_a_request_holds_up_neither_the_loop_nor_other_calls(engine):
    reached, released = threading.Event(), threading.Event()

    class Slow:
        def tolist(self):
            reached.set()
            assert released.wait(60)
            return [5]

    async def main():
        slow = asyncio.create_task(engine.async_generate(input_ids=Slow(), sampling_params=GREEDY))
        await asyncio.to_thread(reached.wait)
        quick = await engine.async_generate(input_ids=[5], sampling_params=GREEDY)
        released.set()
        assert (await slow)["output_ids"] == quick["output_ids"]

    asyncio.run(main())


def test_abort_request(engine):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        batch = pool.submit(engine.generate, input_ids=[[5], [6]], sampling_params=ENDLESS, rid="a")
        single = pool.submit(engine.generate, **LONG)
        try:
            wait_for_load(engine, 3)
            engine.abort_request("a_1")
            wait_for_load(engine, 2)
            engine.abort_request("a")
            wait_for_load(engine, 1)
        finally:
            engine.abort_request(abort_all=True)
    for reply in [*batch.result(), single.result()]:
        reason = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        assert reply["meta_info"]["finish_reason"] == reason


@contextlib.contextmanager
def ctrl_c_after(wait):
    def press():
        wait()
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=press)
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        yield
    thread.join()


def test_ctrl_c_stops_a_call_and_leaves_the_engine_usable(engine):
    calls = [
        lambda: engine.generate(input_ids=[[5]], sampling_params=ENDLESS),
        lambda: list(engine.generate(**LONG, stream=True)),
        lambda: asyncio.run(engine.async_generate(**LONG)),
    ]
    for call in calls:
        with ctrl_c_after(lambda: wait_for_load(engine, 1)):
            call()
        wait_for_load(engine, 0)


@pytest.mark.parametrize("obstacle", ["stall", "retry", "lock"])
def test_ctrl_c_ends_a_download(tmp_path, monkeypatch, obstacle):
    config = (tiny_model(tmp_path, None, vocab_size=256) / "config.json").read_bytes()
    lock_path = (
        tmp_path / "hub/.locks/models--org--model" / f"{mock_hub.blob_hash('config.json', config)}.lock"
    )
    lock_path.parent.mkdir(parents=True)
    released = threading.Event()
    with mock_hub.running(mock_hub.Hub("org/model")) as hub, lock_path.open("w") as lock:
        hub.publish({"config.json": config})
        hub.faults["config.json"] = {
            "stall": [lambda handler: handler.reply_file(config, cut=10, pause=released.wait)],
            "retry": [lambda handler: handler.reply(503, headers={"Retry-After": 60})],
            "lock": [],
        }[obstacle]
        if obstacle == "lock":
            fcntl.flock(lock, fcntl.LOCK_EX)
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "no_proxy": "*",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "x",
        }.items():
            monkeypatch.setenv(name, value)
        flags = {"model_path": "org/model", "download_dir": tmp_path / "hub", **SMALL}
        before = set(threading.enumerate())
        last = "/tree/" if obstacle == "lock" else "config.json"
        try:
            with ctrl_c_after(lambda: wait_until(lambda: any(last in asked.path for asked in hub.requests))):
                updraft.Engine(**flags)
            wait_until(
                lambda: all(thread.name != "updraft" for thread in set(threading.enumerate()) - before)
            )
            assert not list(tmp_path.glob("hub/models--*/snapshots/*/config.json"))
        finally:
            released.set()
        fcntl.flock(lock, fcntl.LOCK_UN)
        updraft.Engine(**flags).shutdown()


def test_a_cancelled_load_stops_at_the_weights(tiny_folder):
    options = _options.Options({"model_path": tiny_folder, **SMALL})
    _abi.options_cancel(options.address)
    with pytest.raises(updraft.BusyError, match="loading was cancelled"):
        _abi.engine_open(options.address)


# ---- Ending ----


def test_shutdown_ends_what_is_under_way_and_refuses_the_rest(tiny_folder):
    engine = updraft.Engine(tiny_folder, **SMALL, max_running_requests=2, max_queued_requests=0)
    events = engine.generate(**LONG, stream=True)

    def tokenize_for_ever():
        while True:
            engine.tokenize("a b " * 1000)

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        calls = [pool.submit(engine.generate, **LONG) for _ in range(8)]
        calls += [pool.submit(asyncio.run, engine.async_generate(**LONG)), pool.submit(tokenize_for_ever)]
        wait_for_load(engine, 2)
        list(pool.map(lambda _: engine.shutdown(), range(2)))
    later = [lambda: list(events), lambda: engine.generate("a"), engine.flush_cache, engine.get_server_info]
    for call in [*(future.result for future in calls), *later, lambda: engine.abort_request("a")]:
        with pytest.raises(updraft.EngineClosedError, match="has been shut down"):
            call()


def test_a_dropped_engine_lives_as_long_as_its_stream(tiny_folder):
    gc.collect()
    before = set(os.listdir("/proc/self/task"))
    events = updraft.Engine(tiny_folder, **SMALL).generate("a", GREEDY, stream=True)
    gc.collect()
    assert len(list(events)[-1]["output_ids"]) == GREEDY["max_new_tokens"]
    wait_until(lambda: set(os.listdir("/proc/self/task")) <= before)


def test_exit_and_fork_with_requests_under_way(tiny_folder):
    code = """
        import os, sys, threading, warnings
        import updraft
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
        flags = {"model_path": sys.argv[1], "load_format": "dummy", "threads": 1}
        endless = {"max_new_tokens": 200000, "ignore_eos": True}
        engine = updraft.Engine(**flags)
        events = engine.generate("a", endless, stream=True)
        next(events)
        if os.fork() == 0:
            for call in (lambda: engine.generate("a"), lambda: next(events), lambda: engine.tokenize("a")):
                try:
                    call()
                except updraft.EngineClosedError as error:
                    print("fork" in str(error))
            engine.shutdown()
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]), next(events)["meta_info"]["finish_reason"])

        def run_for_ever():
            try:
                engine.generate("b", endless)
            except updraft.EngineClosedError:
                pass

        def outlast_main():
            threading.main_thread().join()
            print(len(engine.generate("c", endless | {"max_new_tokens": 2})["output_ids"]))

        threading.Thread(target=run_for_ever, daemon=True).start()
        threading.Thread(target=outlast_main).start()
    """
    with script(code, tiny_folder) as process:
        assert output_of(process) == ["True", "True", "True", "3", "None", "2"]


def test_shutdown_from_a_signal_handler_inside_a_call(tiny_folder):
    engine = updraft.Engine(tiny_folder, **SMALL)
    previous = signal.signal(signal.SIGUSR1, lambda *_: engine.shutdown())
    try:
        engine._driver.call(lambda _: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(updraft.EngineClosedError):
        engine.tokenize("a")


@needs_mpi
def test_ranks_give_the_same_answer_and_outlive_ctrl_c(tiny_folder, answers):
    code = """
        import sys, updraft
        flags = {"model_path": sys.argv[1], "load_format": "dummy", "threads": 1, "tp_size": 2}
        with updraft.Engine(**flags) as engine:
            try:
                print(len(engine.get_server_info()["rank_weight_bytes"]))
                engine.generate("a", {"max_new_tokens": 200000, "ignore_eos": True})
            except KeyboardInterrupt:
                sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
                print(*engine.generate(sys.argv[2], sampling)["output_ids"])
        try:
            updraft.Engine(**flags)
        except updraft.UpdraftError as error:
            print("once" in str(error))
    """
    with script(code, tiny_folder, PROMPTS[0], process_group=0, stdin=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == "2\n", process.communicate()
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert output_of(process) == [*map(str, answers[0]), "True"]
