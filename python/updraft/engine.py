"""SGLang's offline engine, on Updraft's library."""

import asyncio
import collections
import contextlib
import ctypes
import os
import queue
import re
import time
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, Unpack, cast, overload

from . import _abi as abi
from . import _values as values
from ._driver import POLL_SECONDS, Delivery, Driver, Job, describe
from ._options import Options
from ._progress import Progress, is_watched
from ._prompts import ARGUMENTS, Batch
from ._replies import Accumulator
from .errors import InvalidArgumentError, UnsupportedError
from .types import FlushResult, GenerateOptions, OneSample, Reply, SamplingParams

_Params = SamplingParams | Sequence[SamplingParams | None] | None

# These would otherwise pass as variables of the template, and do nothing.
_TRANSFORMERS_KEYWORDS = {
    "tokenize",
    "chat_template",
    "return_dict",
    "return_tensors",
    "truncation",
    "padding",
}

# The rest of SGLang's Engine, by patterns for the methods' names.
_MISSING = {
    "(async_)?encode|rerank": "Updraft does not run embedding or reranking models",
    "(async_)?score": "use generate with max_new_tokens=1, return_logprob and token_ids_logprob",
    "(open|close)_session": "send the whole conversation, and the prefix cache will spare what is repeated",
    ".*load_lora_adapter.*": "Updraft does not support LoRA; merge the adapter into the model",
    ".*weights?_update.*|update_weights_from_.*": "weights are fixed at load; make another Engine",
    "(release|resume)_memory_occupation": "shut the Engine down, and make another later",
    "get_weights_by_name|save_(remote|sharded)_model": "weights are kept packed; read the checkpoint",
    "(start|stop)_profile|.*_expert_distribution_record": "Updraft has no such recorder",
    "collective_rpc|attach_tokenizer_worker|get_all_child_pids|freeze_gc": "the scheduler is not in Python",
}


class _Reader:
    """Puts a job's deliveries together, for a thread or a task to return."""

    def __init__(self, batch: Delivery, cumulative: bool = False) -> None:
        if isinstance(batch, Exception):
            raise batch
        assert isinstance(batch, Batch)
        self._batch, self._cumulative = batch, cumulative
        self.open_samples = batch.samples
        self._replies: dict[int, Reply] = {}
        self._accumulators: dict[int, Accumulator] = collections.defaultdict(Accumulator)

    def _open(self, delivery: Delivery) -> tuple[int, Reply]:
        if isinstance(delivery, Exception):
            raise delivery
        assert isinstance(delivery, tuple)
        self.open_samples -= delivery[1]["meta_info"]["finish_reason"] is not None
        return delivery

    def event(self, delivery: Delivery) -> Reply:
        index, event = self._open(delivery)
        if self._cumulative:
            self._accumulators[index].complete(event)
            if event["meta_info"]["finish_reason"]:
                del self._accumulators[index]
        if self._batch.has_many_replies:
            event["index"] = index
        return event

    def keep(self, delivery: Delivery) -> Reply:
        index, reply = self._open(delivery)
        self._replies[index] = reply
        return reply

    def result(self) -> Reply | list[Reply]:
        replies = [self._replies[index] for index in range(self._batch.samples)]
        return replies if self._batch.has_many_replies else replies[0]


def _gather(
    prompt: Any, sampling_params: Any, input_ids: Any, image_data: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    if unknown := options.keys() - ARGUMENTS:
        raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
    return {
        "prompt": prompt,
        "sampling_params": sampling_params,
        "input_ids": input_ids,
        "image_data": image_data,
        **options,
    }


def _job_for_task(arguments: dict[str, Any], stream: bool) -> tuple[Job, asyncio.Queue[Delivery]]:
    inbox: asyncio.Queue[Delivery] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    return Job(arguments, stream, lambda item: loop.call_soon_threadsafe(inbox.put_nowait, item)), inbox


class Engine:
    """A model, loaded in this process. Any number of threads and tasks may use it, and are batched together.

    Every flag of `updraft serve` is a keyword, with underscores for its dashes.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        self._driver = Driver(Options({"model_path": model_path, **flags}))
        self._driver.open()
        weakref.finalize(self, self._driver.close)

    def shutdown(self) -> None:
        """Frees the model. Calls that are under way raise EngineClosedError, as later ones do."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Engine cannot be copied or pickled; share it among threads, or make one in each process"
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            remedy = next((text for pattern, text in _MISSING.items() if re.fullmatch(pattern, name)), None)
            if not remedy:
                raise AttributeError(f"'Engine' object has no attribute {name!r}", name=name, obj=self)

            def refuse(*arguments, **keywords):
                raise UnsupportedError(f"Engine.{name} is not supported: {remedy}")

            return refuse

    # ---- Generating ----

    @overload
    def generate(
        self,
        prompt: str | None = None,
        sampling_params: OneSample | None = None,
        input_ids: list[int] | None = None,
        image_data: Any = None,
        *,
        stream: Literal[False] = False,
        progress: bool | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Reply: ...

    @overload
    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: Literal[True],
        progress: bool | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Reply, None, None]: ...

    @overload
    def generate(
        self,
        prompt: list[str] | tuple[str, ...],
        sampling_params: _Params = None,
        input_ids: None = None,
        image_data: Any = None,
        *,
        stream: Literal[False] = False,
        progress: bool | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Reply]: ...

    @overload
    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: bool = False,
        progress: bool | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Any: ...

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: bool = False,
        progress: bool | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """Continues a prompt or a list of them. The arguments and the reply are those of /generate.

        Returns a Reply, or a list of them for a batch or an `n` above 1. With `stream` it returns a generator
        of events, which cancels the request if it is closed or dropped. A batch shows its progress if stderr
        is a terminal, unless `progress` says otherwise.
        """
        arguments = _gather(prompt, sampling_params, input_ids, image_data, options)
        if progress is not None:
            progress = values.boolean("progress", progress)
        if not values.boolean("stream", stream):
            return self._collect(arguments, progress)
        events = self._stream(arguments)
        next(events)
        return events

    @overload
    async def async_generate(
        self,
        prompt: str | None = None,
        sampling_params: OneSample | None = None,
        input_ids: list[int] | None = None,
        image_data: Any = None,
        *,
        stream: Literal[False] = False,
        **options: Unpack[GenerateOptions],
    ) -> Reply: ...

    @overload
    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: Literal[True],
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[Reply, None]: ...

    @overload
    async def async_generate(
        self,
        prompt: list[str] | tuple[str, ...],
        sampling_params: _Params = None,
        input_ids: None = None,
        image_data: Any = None,
        *,
        stream: Literal[False] = False,
        **options: Unpack[GenerateOptions],
    ) -> list[Reply]: ...

    @overload
    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Any: ...

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: _Params = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """As `generate`, without blocking the event loop. Cancelling the task cancels the request."""
        arguments = _gather(prompt, sampling_params, input_ids, image_data, options)
        if not values.boolean("stream", stream):
            return await self._collect_async(arguments)
        events = self._stream_async(arguments)
        await anext(events)
        return events

    def _receive(self, inbox: queue.SimpleQueue[Delivery], progress: Progress | None = None) -> Delivery:
        while True:
            self._driver.check_process()
            if progress:
                progress.update()
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=POLL_SECONDS)

    def _collect(self, arguments: dict[str, Any], shown: bool | None) -> Reply | list[Reply]:
        inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        job, progress = Job(arguments, False, inbox.put), None
        try:
            self._driver.start(job)
            reader = _Reader(self._receive(inbox))
            progress = Progress(
                reader.open_samples, reader.open_samples > 1 and is_watched() if shown is None else shown
            )
            while reader.open_samples:
                progress.add_reply(
                    reader.keep(self._receive(inbox, progress))["meta_info"]["completion_tokens"]
                )
            return reader.result()
        finally:
            self._driver.end(job)
            if progress:
                progress.close()

    def _stream(self, arguments: dict[str, Any]) -> Generator[Reply | None, None, None]:
        """The first step submits the prompts. From then on, dropping the generator ends them."""
        inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        job = Job(arguments, True, inbox.put)
        try:
            self._driver.start(job)
            reader = _Reader(self._receive(inbox), not self._driver.is_incremental)
            yield None
            while reader.open_samples:
                yield reader.event(self._receive(inbox))
        finally:
            self._driver.end(job)

    async def _receive_async(self, inbox: asyncio.Queue[Delivery]) -> Delivery:
        self._driver.check_process()
        if not inbox.empty():
            await asyncio.sleep(0)  # or a backlog would keep the loop from its other tasks
        return await inbox.get()

    async def _collect_async(self, arguments: dict[str, Any]) -> Reply | list[Reply]:
        job, inbox = _job_for_task(arguments, False)
        try:
            self._driver.start(job)
            reader = _Reader(await self._receive_async(inbox))
            while reader.open_samples:
                reader.keep(await self._receive_async(inbox))
            return reader.result()
        finally:
            self._driver.end(job)

    async def _stream_async(self, arguments: dict[str, Any]) -> AsyncGenerator[Reply | None, None]:
        job, inbox = _job_for_task(arguments, True)
        try:
            self._driver.start(job)
            reader = _Reader(await self._receive_async(inbox), not self._driver.is_incremental)
            yield None
            while reader.open_samples:
                yield reader.event(await self._receive_async(inbox))
        finally:
            self._driver.end(job)

    def abort_request(self, rid: str | None = None, *, abort_all: bool = False) -> None:
        """Ends the requests that have this id, or all. Their callers get what was generated so far."""
        if values.boolean("abort_all", abort_all):
            rid = None
        elif not isinstance(rid, str):
            raise values.wrong_type("rid", "a string unless abort_all is set", rid)
        self._driver.abort(rid)

    # ---- Text ----

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        data, special = values.utf8("text", text), values.boolean("add_special_tokens", add_special_tokens)
        return self._driver.call(
            lambda engine: abi.take_tokens(abi.tokenize, engine, data, len(data), special)
        )[:]

    def detokenize(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        ids, skip = (
            values.token_ids("tokens", tokens),
            values.boolean("skip_special_tokens", skip_special_tokens),
        )
        length = ctypes.c_size_t()
        address = self._driver.call(lambda engine: abi.detokenize(engine, ids, len(ids), skip, length))
        return abi.take_bytes(address, length.value).decode(errors="replace")

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The `input_ids` for a conversation. Other keywords, such as enable_thinking, go to the template."""
        if refused := variables.keys() & _TRANSFORMERS_KEYWORDS:
            raise InvalidArgumentError(
                f"{min(refused)} is not taken: this always gives a list of ids, by the Engine's template"
            )
        conversation = {
            "messages": messages,
            "tools": [] if tools is None else tools,
            "chat_template_kwargs": variables,
            "add_generation_prompt": values.boolean("add_generation_prompt", add_generation_prompt),
            "continue_final_message": values.boolean("continue_final_message", continue_final_message),
        }
        data = values.json_text("the conversation", conversation)
        return self._driver.call(lambda engine: abi.take_tokens(abi.tokenize_chat, engine, data, len(data)))[
            :
        ]

    # ---- State ----

    def flush_cache(self, timeout: float = 0) -> FlushResult:
        """Empties the prefix cache, unless requests still run after `timeout` seconds."""
        deadline = time.monotonic() + values.real("timeout", timeout)
        while not self._driver.call(abi.engine_flush_cache):
            if time.monotonic() >= deadline:
                return FlushResult(False, "the cache cannot be flushed while requests are running")
            time.sleep(0.01)
        return FlushResult(True)

    def get_server_info(self) -> dict[str, Any]:
        """What /server_info gives: every flag, with the engine's choices filled in."""
        return cast(dict[str, Any], self._driver.call(describe)["server_info"])

    def get_model_info(self) -> dict[str, Any]:
        """What /model_info gives."""
        return cast(dict[str, Any], self._driver.call(describe)["model_info"])

    def get_loads(self) -> list[dict[str, Any]]:
        """Running and waiting requests and KV cache use, for each dp rank, as /v1/loads lists them."""
        return cast(list[dict[str, Any]], self._driver.call(describe)["loads"])
