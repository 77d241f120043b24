"""The shapes of the Engine's arguments and replies, for type checkers. Replies are plain dicts."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

SamplingParams = Mapping[str, Any]

# The logprob, the token, and its text, which is always None. The first logprob of a prompt is None too.
Logprob = tuple[float | None, int, None]


class OneSample(TypedDict, total=False):
    """Sampling parameters that are known to give one Reply for a prompt, and not a list."""

    n: Literal[1]
    max_new_tokens: int | None
    min_new_tokens: int
    sampling_seed: int | None
    stream_interval: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[Any, float] | None
    stop: str | Collection[str] | None
    stop_regex: str | Collection[str] | None
    stop_token_ids: Collection[int] | None
    ignore_eos: bool
    no_stop_trim: bool
    skip_special_tokens: bool
    no_repeat_ngram_size: int
    no_repeat_window_size: int
    no_repeat_whitelist_token_ids: Collection[int] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    ebnf: str | None
    structural_tag: str | Mapping[str, Any] | None


class GenerateOptions(TypedDict, total=False):
    """The keywords of Engine.generate. A list has a value for each prompt."""

    video_data: Any
    images_config: Mapping[str, Any] | None
    return_logprob: bool | Sequence[bool] | None
    logprob_start_len: int | Sequence[int] | None
    top_logprobs_num: int | Sequence[int] | None
    token_ids_logprob: Sequence[int] | Sequence[Sequence[int] | None] | None
    custom_logit_processor: str | Sequence[str | None] | None
    require_reasoning: bool | None
    rid: str | Sequence[str] | None
    cache_salt: str | Sequence[str | None] | None
    priority: int | None
    routed_dp_rank: int | None
    data_parallel_rank: int | None


class FinishReason(TypedDict):
    type: Literal["stop", "length", "abort"]
    matched: NotRequired[int | str]
    length: NotRequired[int]
    message: NotRequired[str]
    status_code: NotRequired[None]
    err_type: NotRequired[None]


class MetaInfo(TypedDict):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    num_retractions: int
    weight_version: str
    e2e_latency: NotRequired[float]

    input_token_logprobs: NotRequired[list[Logprob]]
    output_token_logprobs: NotRequired[list[Logprob]]
    output_token_logprobs_length: NotRequired[int]
    input_top_logprobs: NotRequired[list[list[Logprob] | None]]
    output_top_logprobs: NotRequired[list[list[Logprob]]]
    input_token_ids_logprobs: NotRequired[list[list[Logprob] | None]]
    output_token_ids_logprobs: NotRequired[list[list[Logprob]]]

    spec_verify_ct: NotRequired[int]
    spec_num_proposed_drafts: NotRequired[int]
    spec_num_correct_drafts: NotRequired[int]
    spec_accept_length: NotRequired[float]
    spec_accept_rate: NotRequired[float]
    spec_correct_drafts_histogram: NotRequired[list[int]]


class Reply(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]  # in a stream of more than one sample


@dataclasses.dataclass(frozen=True)
class FlushResult:
    success: bool
    message: str = ""

    def __bool__(self) -> bool:
        return self.success
