"""include/updraft/updraft.h, for ctypes. tests/python/test_abi.py compares the two."""

import ctypes
import enum
import functools
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_float, c_int, c_int32, c_size_t, c_void_p
from typing import Any

from ._library import Error, Fallible, Function, load


class Text(ctypes.Structure):
    """ud_text."""

    _fields_ = (("data", POINTER(c_char)), ("length", c_size_t))

    @classmethod
    def of(cls, data: bytes) -> "Text":
        return cls(ctypes.create_string_buffer(data), len(data))

    def decode(self) -> str:
        return ctypes.string_at(self.data, self.length).decode(errors="replace") if self.length else ""


class File(ctypes.Structure):
    """ud_file."""

    _fields_ = (("data", c_char_p), ("size", c_size_t))


class ImageOptions(ctypes.Structure):
    """ud_image_options."""

    _fields_ = (
        ("size", c_size_t),
        ("image_mode", c_char_p),
        ("max_tiles", c_int32),
        ("min_pixels", c_int32),
        ("max_pixels", c_int32),
        ("fps", c_double),
    )


class LogitBias(ctypes.Structure):
    """ud_logit_bias."""

    _fields_ = (("token", c_int32), ("bias", c_float))


class Request(ctypes.Structure):
    """ud_request."""

    __slots__ = ()  # or a misspelt field would be taken as a new attribute
    _fields_ = (
        ("size", c_size_t),
        ("prompt", POINTER(c_int32)),
        ("prompt_length", c_size_t),
        ("n", c_int32),
        ("max_new_tokens", c_int32),
        ("min_new_tokens", c_int32),
        ("top_k", c_int32),
        ("temperature", c_float),
        ("top_p", c_float),
        ("min_p", c_float),
        ("frequency_penalty", c_float),
        ("presence_penalty", c_float),
        ("repetition_penalty", c_float),
        ("logit_bias", POINTER(LogitBias)),
        ("logit_bias_count", c_size_t),
        ("sampling_seed", ctypes.c_int64),
        ("has_sampling_seed", c_bool),
        ("ignore_eos", c_bool),
        ("no_stop_trim", c_bool),
        ("skip_special_tokens", c_bool),
        ("stream_interval", c_int32),
        ("stop", POINTER(Text)),
        ("stop_count", c_size_t),
        ("stop_regex", POINTER(Text)),
        ("stop_regex_count", c_size_t),
        ("stop_token_ids", POINTER(c_int32)),
        ("stop_token_count", c_size_t),
        ("token_ids_logprob", POINTER(c_int32)),
        ("token_ids_logprob_count", c_size_t),
        ("logprob_start_len", c_int32),
        ("top_logprobs_num", c_int32),
        ("return_logprob", c_bool),
        ("priority", c_int32),
        ("cache_salt", Text),
        ("on_ready", c_void_p),
        ("context", c_void_p),
        ("media", c_void_p),
        ("no_repeat_ngram_size", c_int32),
        ("no_repeat_window_size", c_int32),
        ("no_repeat_whitelist", POINTER(c_int32)),
        ("no_repeat_whitelist_count", c_size_t),
        ("routed_dp_rank", c_int32),
        ("json_schema", Text),
        ("regex", Text),
        ("ebnf", Text),
        ("structural_tag", Text),
        ("reasoning_end", Text),
    )


REQUEST_INIT: dict[str, Any] = {
    "size": ctypes.sizeof(Request),
    "n": 1,
    "max_new_tokens": 128,
    "top_k": -1,
    "temperature": 1,
    "top_p": 1,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
    "logprob_start_len": -1,
    "no_repeat_ngram_size": -1,
    "no_repeat_window_size": -1,
    "routed_dp_rank": -1,
}


class Scores(ctypes.Structure):
    """ud_scores."""

    _fields_ = (
        ("count", c_size_t),
        ("tokens", POINTER(c_int32)),
        ("logprobs", POINTER(c_float)),
        ("top_count", c_size_t),
        ("top_tokens", POINTER(c_int32)),
        ("top_logprobs", POINTER(c_float)),
        ("listed_count", c_size_t),
        ("listed_logprobs", POINTER(c_float)),
    )


class Finish(enum.IntEnum):
    """ud_finish."""

    NONE = 0
    STOP_TOKEN = 1
    STOP_STRING = 2
    LENGTH = 3
    ABORT = 4
    ERROR = 5


class Speculation(ctypes.Structure):
    """ud_speculation."""

    _fields_ = (
        ("rounds", c_size_t),
        ("proposed", c_size_t),
        ("accepted", c_size_t),
        ("histogram", POINTER(c_size_t)),
        ("histogram_length", c_size_t),
    )


class Output(ctypes.Structure):
    """ud_output."""

    _fields_ = (
        ("sample", c_int32),
        ("text", Text),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("scores", POINTER(Scores)),
        ("prompt_scores", POINTER(Scores)),
        ("prompt_tokens", c_size_t),
        ("completion_tokens", c_size_t),
        ("cached_tokens", c_size_t),
        ("retractions", c_size_t),
        ("finish", c_int),
        ("matched_token", c_int32),
        ("matched_text", Text),
        ("error", POINTER(Error)),
        ("speculation", POINTER(Speculation)),
        ("reasoning_tokens", c_size_t),
        ("unscored_token", c_int32),
    )


class Instant(Function):
    """One that never waits, and so keeps the GIL: getting it back from a busy thread would take 5 ms."""

    @functools.cached_property
    def _bound(self) -> Callable[..., Any]:
        return ctypes.PYFUNCTYPE(self.result, *self.parameters)((self.name, load()))


_size = POINTER(c_size_t)

version = Instant("ud_version", c_char_p)
free = Instant("ud_free", None, c_void_p)

options_new = Instant("ud_options_new", c_void_p)
options_free = Instant("ud_options_free", None, c_void_p)
options_set = Fallible("ud_options_set", c_bool, c_void_p, c_char_p, c_char_p)
options_read_environment = Fallible("ud_options_read_environment", c_bool, c_void_p, POINTER(c_char_p))
options_cancel = Instant("ud_options_cancel", None, c_void_p)

engine_open = Fallible("ud_engine_open", c_void_p, c_void_p)
engine_close = Function("ud_engine_close", None, c_void_p)
engine_describe = Fallible("ud_engine_describe", c_void_p, c_void_p)
engine_flush_cache = Function("ud_engine_flush_cache", c_bool, c_void_p)

tokenize = Fallible("ud_tokenize", c_void_p, c_void_p, c_char_p, c_size_t, c_bool, _size)
tokenize_chat = Fallible("ud_tokenize_chat", c_void_p, c_void_p, c_char_p, c_size_t, _size)
detokenize = Fallible("ud_detokenize", c_void_p, c_void_p, POINTER(c_int32), c_size_t, c_bool, _size)

media_new = Fallible("ud_media_new", c_void_p, c_void_p)
media_free = Function("ud_media_free", None, c_void_p)
media_add_image = Fallible("ud_media_add_image", c_bool, c_void_p, File, POINTER(ImageOptions))
media_add_video = Fallible(
    "ud_media_add_video", c_bool, c_void_p, POINTER(File), c_size_t, POINTER(ImageOptions)
)

generate = Fallible("ud_generate", c_void_p, c_void_p, POINTER(Request))
generation_next = Instant("ud_generation_next", POINTER(Output), c_void_p, c_int)  # with a timeout of 0
generation_abort = Instant("ud_generation_abort", None, c_void_p)
generation_free = Instant("ud_generation_free", None, c_void_p)


def take_bytes(address: int, size: int = -1) -> bytes:
    """Copies and frees what the library has handed over. Without a size, it ends at a NUL."""
    try:
        return ctypes.string_at(address, size)
    finally:
        free(address)


def take_tokens(function: Fallible, *arguments: Any) -> "ctypes.Array[c_int32]":
    """Calls a function that returns ids, and whose last parameter receives their count."""
    count = c_size_t()
    data = take_bytes(function(*arguments, count), count.value * ctypes.sizeof(c_int32))
    return (c_int32 * count.value).from_buffer_copy(data)
