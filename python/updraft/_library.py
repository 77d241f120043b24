"""Finds libupdraft, and holds what every binding to it needs.

ctypes releases the GIL during each call. It also cuts an integer down to the size of its C type without a
word, so every integer that comes from a caller goes through `integer` first.
"""

import ctypes
import functools
import operator
import os
import pathlib
import sys
from collections.abc import Callable
from typing import Any

from . import errors

_FILE_NAME = "libupdraft.so"

# In the order of ud_status, after UD_OK.
EXCEPTIONS: tuple[type[errors.UpdraftError], ...] = (
    errors.InvalidArgumentError,
    errors.UnsupportedError,
    errors.NotFoundError,
    errors.CorruptFileError,
    errors.TransferError,
    errors.OutOfMemoryError,
    errors.BusyError,
    errors.InternalError,
    errors.DeviceError,
)


class Error(ctypes.Structure):
    """ud_error."""

    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 1020))

    def exception(self) -> errors.UpdraftError:
        kind = EXCEPTIONS[self.status - 1] if 0 < self.status <= len(EXCEPTIONS) else errors.InternalError
        return kind(self.message.decode(errors="replace"))


def native_folder() -> pathlib.Path:
    """Where the library, the program and their modules are: in the package, or else in a checkout's build."""
    package = pathlib.Path(__file__).resolve().parent
    # An editable install has a second folder, in site-packages.
    for folder in sys.modules[__name__.rpartition(".")[0]].__path__:
        if (native := pathlib.Path(folder, "native").resolve()).joinpath(_FILE_NAME).exists():
            return native
    return pathlib.Path(os.environ.get("UPDRAFT_BUILD") or package.parents[1] / "build").resolve()


@functools.cache
def load() -> ctypes.CDLL:
    path = native_folder() / _FILE_NAME
    if not path.exists():
        raise errors.NotFoundError(
            f"there is no {path}: install the package with pip, or run make in the checkout"
        )
    return ctypes.CDLL(str(path))


class Function:
    """A function of the library, which is loaded at the first call."""

    def __init__(self, name: str, result: Any, *parameters: Any) -> None:
        self.name, self.result, self.parameters = name, result, parameters

    @functools.cached_property
    def _bound(self) -> Callable[..., Any]:
        function = load()[self.name]
        function.restype, function.argtypes = self.result, self.parameters
        return function

    def __call__(self, *arguments: Any) -> Any:
        return self._bound(*arguments)


class Fallible(Function):
    """One whose last parameter, left out here, is a ud_error. Raises if it returns NULL or false."""

    def __init__(self, name: str, result: Any, *parameters: Any) -> None:
        super().__init__(name, result, *parameters, ctypes.POINTER(Error))

    def __call__(self, *arguments: Any) -> Any:
        error = Error()
        result = self._bound(*arguments, error)
        if not result:
            raise error.exception()
        return result


def integer(name: str, value: Any, c_type: Any = ctypes.c_int32) -> int:
    """`value`, which must be an integer (NumPy's will do, a bool will not) that fits `c_type`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if c_type(number).value != number:
        bits, signed = 8 * ctypes.sizeof(c_type), c_type(-1).value < 0
        low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
        raise errors.InvalidArgumentError(f"{name} must be from {low} to {high}")
    return number
