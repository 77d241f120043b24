"""Checks a caller's values, and gives them the form that C takes. Each error names its argument.

Ranges are left to the library, except where a value would change on its way there.
"""

import array
import ctypes
import json
from collections.abc import Mapping, Sequence
from typing import Any

from . import _library
from .errors import InvalidArgumentError

INT32_MAX = (1 << 31) - 1
_FLOAT32_MAX = 3.4028234663852886e38


def wrong_type(name: str, expected: str, value: Any) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {'None' if value is None else type(value).__name__}")


def plain(value: Any) -> Any:
    """NumPy's and PyTorch's arrays and scalars as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def is_unset(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, str | list | tuple | dict) and not value)


def boolean(name: str, value: Any) -> bool:
    if isinstance(truth := plain(value), bool):
        return truth
    raise wrong_type(name, "True or False", value)


def integer(name: str, value: Any, c_type: Any = ctypes.c_int32) -> int:
    """As over HTTP, 16.0 counts."""
    value = plain(value)
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return _library.integer(name, int(value) if is_whole else value, c_type)


def count(name: str, value: Any, least: int = 0) -> int:
    if (number := integer(name, value)) < least:
        raise InvalidArgumentError(f"{name} is {number}, but must be {least} or more")
    return number


def real(name: str, value: Any) -> float:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise wrong_type(name, "a number", value)
    if not abs(value) <= _FLOAT32_MAX:
        raise InvalidArgumentError(f"{name} must be a finite 32-bit float")
    return float(value)


def utf8(name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{name} has a lone surrogate at position {error.start}") from None


def c_string(name: str, data: bytes) -> bytes:
    if b"\0" in data:
        raise InvalidArgumentError(f"{name} must have no NUL")
    return data


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def json_text(name: str, value: Any) -> bytes:
    try:
        return utf8(name, json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} cannot be written as JSON: {error}") from None


def token_ids(name: str, value: Any) -> "ctypes.Array[ctypes.c_int32]":
    ids = plain(value)
    if not is_list(ids):
        raise wrong_type(name, "a list of token ids", value)
    if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= INT32_MAX):
        ids = [count(f"{name}[{i}]", token) for i, token in enumerate(ids)]
    return (ctypes.c_int32 * len(ids)).from_buffer_copy(array.array("i", ids))
