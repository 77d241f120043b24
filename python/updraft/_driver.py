"""The threads behind an Engine.

A caller's thread can be interrupted at any line, its task cancelled, or its stream collected on some other
thread. So it owns nothing of the library's, takes no lock, and only waits for a queue:

    caller    starts a Job, reads what is delivered, and ends the Job
    workers   check its arguments, read its images, tokenize and submit its prompts
    owner     opens the engine, turns outputs into replies, frees generations, and closes the engine

No Python runs on the engine's own threads, which would stall every step whenever the GIL is busy. Their
on_ready is the C library's sem_post.
"""

import collections
import ctypes
import dataclasses
import itertools
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from . import _abi as abi
from . import _media as media
from ._options import Options
from ._prompts import Batch, Prompt, read_batch
from ._replies import read_output
from .errors import BusyError, EngineClosedError
from .types import Reply

T = TypeVar("T")

# A job is given its Batch once its prompts are submitted or must wait, and then what is new in each sample,
# with its index. An exception may come at any point, and is the end.
Delivery = Batch | tuple[int, Reply] | Exception

_WORKERS = 4
_RETRY_SECONDS = 0.02
_SECONDS_TO_CANCEL = 5

# The semaphore does not say which generation is ready, so all are asked. Resting for each of them keeps that
# to a twentieth of a core.
_REST_SECONDS_EACH = 20e-6
_MIN_REST_SECONDS, _MAX_REST_SECONDS = 1e-3, 1.0

# Not every interrupt wakes a thread that waits: _thread.interrupt_main does not.
POLL_SECONDS = 0.1


class _Bell:
    """A POSIX semaphore. Ringing it is safe in a finalizer or a signal handler."""

    def __init__(self) -> None:
        self._libc, self._libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
        self._semaphore = (ctypes.c_int64 * 16)()  # larger than any sem_t
        self._libc_with_gil.sem_init(self._semaphore, 0, 0)
        self.request_fields = {
            "on_ready": ctypes.cast(self._libc.sem_post, ctypes.c_void_p),
            "context": ctypes.addressof(self._semaphore),
        }

    def ring(self) -> None:
        self._libc_with_gil.sem_post(self._semaphore)

    def wait(self) -> None:
        self._libc.sem_wait(self._semaphore)
        while self._libc_with_gil.sem_trywait(self._semaphore) == 0:
            pass


@dataclasses.dataclass(eq=False)
class Job:
    """One call of generate."""

    arguments: Mapping[str, Any]
    stream: bool
    deliver: Callable[[Delivery], object]  # from any thread
    start_time: float = dataclasses.field(default_factory=time.monotonic)
    batch: Batch | None = None  # once it has been delivered
    aborted_ids: set[str | None] = dataclasses.field(default_factory=set)  # None stands for all
    ended: bool = False

    def send(self, delivery: Delivery) -> None:
        if isinstance(delivery, Exception):
            self.ended = True
        try:
            self.deliver(delivery)
        except RuntimeError:  # its event loop is closed
            self.ended = True


@dataclasses.dataclass(eq=False, slots=True)
class _Generation:
    address: int
    job: Job
    prompt: Prompt
    open_samples: int


class _JobEndedError(Exception):
    pass


def describe(engine: int) -> Any:
    return json.loads(abi.take_bytes(abi.engine_describe(engine)))


class Driver:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._process = os.getpid()
        self._engine = 0
        self._closing = False
        self._callers: dict[object, int] = {}  # the threads that are using the engine
        self._jobs: set[Job] = set()
        self._new_jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._arrivals: collections.deque[_Generation] = collections.deque()
        self._with_pictures: set[_Generation] = set()
        self._bell = _Bell()
        self._room_made = threading.Event()
        self._opened: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        # Python waits for other threads before it runs the exit handler that would stop them.
        self._owner = threading.Thread(target=self._own, name="updraft", daemon=True)
        self._workers = [
            threading.Thread(target=self._work, name="updraft-worker", daemon=True) for _ in range(_WORKERS)
        ]

    # ---- For callers ----

    def open(self) -> None:
        try:
            self._owner.start()
            while True:
                try:
                    failure = self._opened.get(timeout=POLL_SECONDS)
                    break
                except queue.Empty:
                    pass
            if failure:
                raise failure
        except BaseException:
            # A load that does not stop in this time is left to close the engine when it ends.
            self.close(_SECONDS_TO_CANCEL)
            raise

    def close(self, timeout: float | None = None) -> None:
        if os.getpid() != self._process:
            return
        self._closing = True
        abi.options_cancel(self._options.address)
        self._bell.ring()
        # The collector or a signal handler may be running on a thread for which the owner has to wait.
        is_awaited = threading.get_ident() in (
            *(thread.ident for thread in (self._owner, *self._workers)),
            *self._callers.copy().values(),
        )
        if self._owner.ident and not is_awaited:
            self._owner.join(timeout)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineClosedError(
                "an Engine does not survive a fork; make one in this process, or use threads instead"
            )

    def _check_open(self) -> None:
        self.check_process()
        if self._closing:
            raise EngineClosedError("the Engine has been shut down")

    def call(self, function: Callable[[int], T]) -> T:
        """Runs `function` on the ud_engine, which stays open meanwhile."""
        ticket = object()
        try:
            self._callers[ticket] = threading.get_ident()
            self._check_open()
            return function(self._engine)
        finally:
            self._callers.pop(ticket, None)

    def start(self, job: Job) -> None:
        """Whatever happens, `end` must follow."""
        self._jobs.add(job)
        self._check_open()
        self._new_jobs.put(job)

    def end(self, job: Job) -> None:
        job.ended = True
        self._jobs.discard(job)
        self._bell.ring()

    def abort(self, rid: str | None) -> None:
        self._check_open()
        for job in self._jobs.copy():
            job.aborted_ids.add(rid)
        self._bell.ring()

    # ---- Workers ----

    def _work(self) -> None:
        while job := self._new_jobs.get():
            try:
                self._submit_job(job)
            except _JobEndedError:
                pass
            except Exception as error:
                job.send(error)
            del job
            self._bell.ring()

    def _submit_job(self, job: Job) -> None:
        self._check_wanted(job)
        batch = read_batch(job.arguments, job.stream, self._reasoning_end)
        for _, group in itertools.groupby(batch.prompts, lambda prompt: id(prompt.pictures)):
            self._submit_group(job, batch, list(group))
        self._accept(job, batch)

    def _check_wanted(self, job: Job) -> None:
        self._check_open()
        if job.ended:
            raise _JobEndedError

    def _accept(self, job: Job, batch: Batch) -> None:
        if job.batch is None:
            job.send(batch)
            job.batch = batch
            self._bell.ring()

    def _wait_for_room(self, job: Job, batch: Batch) -> None:
        self._accept(job, batch)
        self._room_made.wait(_RETRY_SECONDS)
        self._room_made.clear()
        self._check_wanted(job)

    def _submit_group(self, job: Job, batch: Batch, prompts: list[Prompt]) -> None:
        """Prompts that have the same pictures, or none. Pixels are large, so they wait until they can run."""
        pictures = prompts[0].pictures
        while pictures and len(self._with_pictures) >= self._max_running:
            self._wait_for_room(job, batch)
        with batch.blaming(prompts[0].position):
            files = [[source.read(self._reading) for source in picture.sources] for picture in pictures]

        def submit(engine: int) -> None:
            with batch.blaming(prompts[0].position):
                decoded = media.decode(engine, pictures, files)
            try:
                for prompt in prompts:
                    self._check_wanted(job)
                    with batch.blaming(prompt.position):
                        self._submit_prompt(job, batch, prompt, decoded)
            finally:
                if decoded:
                    abi.media_free(decoded)

        self.call(submit)

    def _submit_prompt(self, job: Job, batch: Batch, prompt: Prompt, decoded: int | None) -> None:
        ids = prompt.content
        if isinstance(ids, bytes):
            ids = abi.take_tokens(abi.tokenize, self._engine, ids, len(ids), True)
        request = abi.Request(
            **prompt.fields, **self._bell.request_fields, prompt=ids, prompt_length=len(ids), media=decoded
        )
        while True:
            try:
                address = abi.generate(self._engine, request)
                break
            except BusyError:
                self._wait_for_room(job, batch)
        generation = _Generation(address, job, prompt, request.n)
        if decoded:
            self._with_pictures.add(generation)
        self._arrivals.append(generation)
        if job.batch:
            self._bell.ring()

    # ---- The owner ----

    def _own(self) -> None:
        """MPI must be ended by the thread that began it."""
        generations: list[_Generation] = []
        try:
            self._open_engine()
        except Exception as error:
            self._opened.put(error)
        else:
            self._opened.put(None)
            while not self._closing:
                self._bell.wait()
                self._sweep(generations)
        finally:
            self._close_engine(generations)

    def _open_engine(self) -> None:
        self._engine = abi.engine_open(self._options.address)
        description = describe(self._engine)
        flags = description["server_info"]
        self.is_incremental: bool = flags["incremental_streaming_output"]
        self._max_running: int = flags["max_running_requests"] * len(description["loads"])
        self._reasoning_end: str = description["reasoning_end"]
        self._reading = media.Reading(flags["media_max_bytes"], flags["media_timeout"])
        for worker in self._workers:
            worker.start()

    def _sweep(self, generations: list[_Generation]) -> None:
        while self._arrivals:
            generations.append(self._arrivals.popleft())
        finished = {generation for generation in generations if not self._tend(generation)}
        if finished:
            generations[:] = [generation for generation in generations if generation not in finished]
            for generation in finished:
                abi.generation_free(generation.address)
            self._with_pictures -= finished
            self._room_made.set()
        if (rest := len(generations) * _REST_SECONDS_EACH) >= _MIN_REST_SECONDS and not self._closing:
            time.sleep(min(rest, _MAX_REST_SECONDS))

    def _tend(self, generation: _Generation) -> bool:
        """Delivers what is new, and says whether more is to come."""
        job, prompt = generation.job, generation.prompt
        if job.ended or job.batch is None:
            return not job.ended
        if job.aborted_ids and (None in job.aborted_ids or {job.batch.id, prompt.id} & job.aborted_ids):
            abi.generation_abort(generation.address)
        # Once for each sample, so that a fast stream cannot keep the others waiting. What comes later rings.
        for _ in range(prompt.fields["n"]):
            if not (pointer := abi.generation_next(generation.address, 0)):
                break
            output = pointer[0]
            try:
                with job.batch.blaming(prompt.position):
                    reply = read_output(output, prompt, time.monotonic() - job.start_time)
            except Exception as error:
                job.send(error)
                self._bell.ring()
                return False
            generation.open_samples -= bool(output.finish)
            job.send((prompt.first_index + output.sample, reply))
        return generation.open_samples > 0

    def _close_engine(self, generations: list[_Generation]) -> None:
        self._closing = True
        for job in self._jobs.copy():
            job.send(EngineClosedError("the Engine has been shut down"))
        for _ in self._workers:
            self._new_jobs.put(None)
        while self._callers:
            time.sleep(0.001)
        for generation in (*generations, *self._arrivals):
            abi.generation_free(generation.address)
        abi.engine_close(self._engine)
        # One that is still downloading an image will find the engine closed.
        for worker in self._workers:
            if worker.ident:
                worker.join(POLL_SECONDS)
