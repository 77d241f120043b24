"""From the arguments of Engine.generate to a request for each prompt, by the rules of /generate."""

import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from . import _media as media
from . import _values as values
from ._abi import REQUEST_INIT
from ._sampling import Fields, Reader, inert, items, read_processor, read_sampling, refused, scalar, text
from .errors import InvalidArgumentError, UpdraftError

# Each may be a list with a value for each prompt.
_OWN_READERS: dict[str, Reader] = {
    "return_logprob": scalar(values.boolean),
    "logprob_start_len": scalar(values.integer),
    "top_logprobs_num": scalar(values.count),
    "token_ids_logprob": items(values.token_ids, "token_ids_logprob", "token_ids_logprob_count"),
    "cache_salt": scalar(text),
    "lora_path": refused("a LoRA adapter"),
    "return_hidden_states": refused("hidden states"),
    "audio_data": refused("audio input"),
}

_SHARED_READERS: dict[str, Reader] = {
    "priority": scalar(values.integer),
    "data_parallel_rank": scalar(values.integer, "routed_dp_rank"),
    "routed_dp_rank": scalar(values.integer),
    "mm_hashes": inert,
    "mm_content_hashes": inert,
    "kv_hints": inert,
    "external_trace_header": inert,
    "routed_experts_start_len": inert,
    "return_routed_experts": refused("the routed experts"),
    "session_id": refused("a session"),
    "session_params": refused("a session"),
    "bootstrap_host": refused("disaggregated prefill"),
    "bootstrap_port": refused("disaggregated prefill"),
    "bootstrap_room": refused("disaggregated prefill"),
    "disagg_prefill_dp_rank": refused("disaggregated prefill"),
}

ARGUMENTS = {
    *("prompt", "sampling_params", "input_ids", "image_data", "video_data", "images_config"),
    *("custom_logit_processor", "require_reasoning", "rid", *_OWN_READERS, *_SHARED_READERS),
}


@dataclasses.dataclass(slots=True)
class Prompt:
    position: int  # in the batch
    id: str
    content: "bytes | ctypes.Array[ctypes.c_int32]"  # text or ids
    fields: Fields  # of its ud_request
    pictures: list[media.Picture]  # one object for the prompts that share them
    first_index: int  # of its samples, among the batch's


@dataclasses.dataclass
class Batch:
    is_list: bool
    id: str | None = None  # if it was named as a whole
    prompts: list[Prompt] = dataclasses.field(default_factory=list)
    samples: int = 0

    @property
    def has_many_replies(self) -> bool:
        return self.is_list or self.samples > 1

    @contextlib.contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        try:
            yield
        except (TypeError, UpdraftError) as error:
            if self.is_list:
                error.args = (f"{error} (at index {position} of the batch)",)
            raise


def _list_contents(arguments: Mapping[str, Any]) -> tuple[list[Any], bool]:
    """The texts or lists of ids, and whether they came as a batch."""
    prompt, ids = values.plain(arguments["prompt"]), values.plain(arguments["input_ids"])
    if (prompt is None) == (ids is None):
        raise InvalidArgumentError("give either prompt or input_ids")
    if prompt is not None:
        first = prompt[0] if values.is_list(prompt) and prompt else prompt
        if isinstance(first, Mapping):
            raise TypeError(
                "prompt must be text; for messages, give input_ids=engine.apply_chat_template(messages)"
            )
        if isinstance(first, int):
            raise TypeError("prompt must be text; give token ids as input_ids")
        return (list(prompt), True) if values.is_list(prompt) else ([prompt], False)
    return (list(ids), True) if _is_nested(ids) else ([ids], False)


def _is_nested(ids: Any) -> bool:
    return values.is_list(ids) and len(ids) > 0 and (ids[0] is None or values.is_list(values.plain(ids[0])))


def _split_own(arguments: Mapping[str, Any], count: int, is_batch: bool) -> dict[str, Any]:
    """The arguments that have a value for each prompt."""
    own = {}
    for name in ("sampling_params", "custom_logit_processor", "rid", *_OWN_READERS):
        value = values.plain(arguments.get(name))
        if _is_nested(value) if name == "token_ids_logprob" else values.is_list(value) and len(value) > 0:
            own[name] = value
    images, videos = arguments["image_data"], arguments.get("video_data")
    if is_batch and values.is_list(images) and len(images) > 0:
        own["image_data"] = images
    if is_batch and not media.is_one_video(videos) and videos:
        own["video_data"] = videos
    for name, value in own.items():
        if len(value) != count:
            raise InvalidArgumentError(
                f"{name} has {len(value)} items, but needs one for each of {count} prompts"
            )
    return own


def _read(readers: Mapping[str, Reader], arguments: Mapping[str, Any]) -> Fields:
    fields: Fields = {}
    for name, read in readers.items():
        if arguments.get(name) is not None:
            fields |= read(name, arguments[name])
    return fields


def _read_shared(shared: Mapping[str, Any], reasoning_end: str) -> Fields:
    fields = REQUEST_INIT | _read(_SHARED_READERS | _OWN_READERS, shared)
    reasons = shared.get("require_reasoning")
    if reasons is not None and values.boolean("require_reasoning", reasons):
        fields["reasoning_end"] = text("reasoning_end", reasoning_end)
    return fields | read_sampling(shared.get("sampling_params"))


def _read_id(rid: Any) -> str:
    if not isinstance(rid, str):
        raise values.wrong_type("rid", "a string, or one for each prompt", rid)
    return rid


def _name_prompt(batch: Batch, own_id: Any) -> str:
    """The next one of the batch."""
    if batch.id is None:
        return _read_id(own_id)
    return f"{batch.id}_{len(batch.prompts)}" if batch.is_list else batch.id


def read_batch(arguments: Mapping[str, Any], stream: bool, reasoning_end: str) -> Batch:
    contents, is_list = _list_contents(arguments)
    batch = Batch(is_list)
    if not contents:
        return batch
    own = _split_own(arguments, len(contents), is_list)
    shared = {name: value for name, value in arguments.items() if name not in own}
    if "rid" not in own:
        batch.id = os.urandom(16).hex() if shared.get("rid") is None else _read_id(shared["rid"])
    common = _read_shared(shared, reasoning_end)
    options = media.read_options(shared.get("images_config"))
    has_text = shared["prompt"] is not None

    for position, item in enumerate(contents):
        picked = {name: value[position] for name, value in own.items()}
        given = shared | picked
        with batch.blaming(position):
            rid = _name_prompt(batch, picked.get("rid"))
            content = values.utf8("prompt", item) if has_text else values.token_ids("input_ids", item)
            fields = common | _read(_OWN_READERS, picked) | read_sampling(picked.get("sampling_params"))
            fields |= read_processor(given.get("custom_logit_processor"), given["sampling_params"])
            if position == 0 or "image_data" in own or "video_data" in own:
                pictures = media.list_pictures(given["image_data"], given.get("video_data"), options)
        if not stream:
            fields["stream_interval"] = values.INT32_MAX
        batch.prompts.append(Prompt(position, rid, content, fields, pictures, batch.samples))
        batch.samples += fields["n"]
    return batch
