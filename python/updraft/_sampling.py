"""From sampling_params to the fields of a ud_request."""

import ctypes
import difflib
import functools
import json
from collections.abc import Callable, Mapping, Set
from typing import Any

from . import _values as values
from ._abi import LogitBias, Text
from .errors import InvalidArgumentError, UnsupportedError

Fields = dict[str, Any]
Reader = Callable[[str, Any], Fields]

_PROCESSOR = ("sglang.srt.sampling.custom_logit_processor", "DeepseekOCRNoRepeatNGramLogitProcessor")


def scalar(convert: Callable[[str, Any], Any], field: str | None = None) -> Reader:
    return lambda name, value: {field or name: convert(name, value)}


def items(convert: Callable[[str, Any], Any], field: str, count_field: str) -> Reader:
    def read(name: str, value: Any) -> Fields:
        array = convert(name, value)
        return {field: array, count_field: len(array)}

    return read


def refused(feature: str) -> Reader:
    def read(name: str, value: Any) -> Fields:
        if values.is_unset(value):
            return {}
        raise UnsupportedError(f"{name} asks for {feature}, which Updraft does not support; leave it out")

    return read


def inert(name: str, value: Any) -> Fields:
    return {}


def text(name: str, value: Any) -> Text:
    return Text.of(values.utf8(name, value))


def _json(name: str, value: Any) -> Text:
    if isinstance(value, Mapping):
        return Text.of(values.json_text(name, value))
    if not isinstance(value, str):
        raise values.wrong_type(name, "a dict or a string of JSON", value)
    return text(name, value)


def _texts(name: str, value: Any) -> "ctypes.Array[Text]":
    if not (isinstance(value, str | Set) or values.is_list(value)):
        raise values.wrong_type(name, "a string or a list of strings", value)
    texts = [text(f"each {name}", item) for item in ([value] if isinstance(value, str) else value)]
    kept = [item for item in texts if item.length]
    return (Text * len(kept))(*kept)


def _biases(name: str, value: Any) -> "ctypes.Array[LogitBias]":
    if not isinstance(value, Mapping):
        raise values.wrong_type(name, "a dict of token ids and biases", value)
    biases = []
    for key, bias in value.items():
        if isinstance(key, str) and not (key.isascii() and key.isdigit() and len(key) <= 9):
            raise InvalidArgumentError(f"{name} has the key {key[:40]!r}, which is not a token id")
        token = values.count(f"a key of {name}", int(key) if isinstance(key, str) else key)
        biases.append(LogitBias(token, values.real(name, bias)))
    return (LogitBias * len(biases))(*biases)


def _seed(name: str, value: Any) -> Fields:
    return {name: values.integer(name, value, ctypes.c_int64), "has_sampling_seed": True}


def _token_set(name: str, value: Any) -> "ctypes.Array[ctypes.c_int32]":
    return values.token_ids(name, list(value) if isinstance(value, Set) else value)


_whitelist = items(_token_set, "no_repeat_whitelist", "no_repeat_whitelist_count")

READERS: dict[str, Reader] = {
    "max_new_tokens": scalar(values.count),
    "min_new_tokens": scalar(values.count),
    "sampling_seed": _seed,
    "stream_interval": scalar(values.count),
    "n": scalar(functools.partial(values.count, least=1)),
    "temperature": scalar(values.real),
    "top_k": scalar(values.integer),
    "top_p": scalar(values.real),
    "min_p": scalar(values.real),
    "frequency_penalty": scalar(values.real),
    "presence_penalty": scalar(values.real),
    "repetition_penalty": scalar(values.real),
    "logit_bias": items(_biases, "logit_bias", "logit_bias_count"),
    "stop": items(_texts, "stop", "stop_count"),
    "stop_regex": items(_texts, "stop_regex", "stop_regex_count"),
    "stop_token_ids": items(_token_set, "stop_token_ids", "stop_token_count"),
    "ignore_eos": scalar(values.boolean),
    "no_stop_trim": scalar(values.boolean),
    "skip_special_tokens": scalar(values.boolean),
    "no_repeat_ngram_size": scalar(values.count),
    "no_repeat_window_size": scalar(values.count),
    "no_repeat_whitelist_token_ids": _whitelist,
    "json_schema": scalar(_json),
    "regex": scalar(text),
    "ebnf": scalar(text),
    "structural_tag": scalar(_json),
    "spaces_between_special_tokens": inert,
    "custom_params": inert,  # without a custom_logit_processor
    "beam_width": refused("beam search"),
    "watermark": refused("watermarking"),
}

_PROCESSOR_READERS: dict[str, Reader] = {
    "ngram_size": scalar(values.count, "no_repeat_ngram_size"),
    "window_size": scalar(values.count, "no_repeat_window_size"),
    "whitelist_token_ids": _whitelist,
}

_OPENAI_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}


def _unknown_key(key: Any) -> InvalidArgumentError:
    near = (
        [_OPENAI_NAMES[key]] if key in _OPENAI_NAMES else difflib.get_close_matches(str(key), READERS, 1, 0.8)
    )
    return InvalidArgumentError(
        f"sampling_params has the unknown key {str(key)[:64]!r}" + (f"; use {near[0]}" if near else "")
    )


def read_sampling(params: Any) -> Fields:
    if params is None:
        return {}
    if not isinstance(params, Mapping):
        raise values.wrong_type("sampling_params", "a dict, or one for each prompt", params)
    fields: Fields = {}
    for key, value in params.items():
        if key not in READERS:
            raise _unknown_key(key)
        if value is not None:
            fields |= READERS[key](key, value)
        elif key == "max_new_tokens":
            fields[key] = -1
    return fields


def _names_the_processor(processor: str) -> bool:
    """The string holds a pickle, which is compared with that of the one class and never loaded."""
    names = b"".join(b"\x8c%c%s\x94" % (len(name), name.encode()) for name in _PROCESSOR) + b"\x93\x94."
    pickles = [b"\x80%c\x95%s%s" % (protocol, len(names).to_bytes(8, "little"), names) for protocol in (4, 5)]
    try:
        return bytes.fromhex(json.loads(processor)["callable"]) in pickles
    except (TypeError, ValueError, KeyError, RecursionError):
        return False


def read_processor(processor: Any, params: Mapping[str, Any] | None) -> Fields:
    """SGLang's way of asking for the no-repeat rule, in which nothing has a default."""
    if values.is_unset(processor):
        return {}
    if not isinstance(processor, str):
        raise values.wrong_type("custom_logit_processor", "a string", processor)
    if not _names_the_processor(processor):
        raise UnsupportedError(
            f"custom_logit_processor must be SGLang's {_PROCESSOR[1]}, since the sampler runs no Python"
        )
    custom = (params or {}).get("custom_params")
    if custom is not None and not isinstance(custom, Mapping):
        raise values.wrong_type("custom_params", "a dict", custom)
    fields = {"no_repeat_ngram_size": 0, "no_repeat_window_size": 0} | _whitelist("", [])
    for key, read in _PROCESSOR_READERS.items():
        if custom and custom.get(key) is not None:
            fields |= read(f"custom_params.{key}", custom[key])
    if fields["no_repeat_window_size"] < fields["no_repeat_ngram_size"]:
        fields["no_repeat_ngram_size"] = 0
    return fields
