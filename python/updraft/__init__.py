"""Updraft from Python: `Engine` runs a model, and `ops` has the kernels. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    BusyError,
    CorruptFileError,
    DeviceError,
    EngineClosedError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
    TransferError,
    UnsupportedError,
    UpdraftError,
)

if TYPE_CHECKING:
    from . import ops as ops
    from . import types as types
    from .engine import Engine

    __version__: str
else:
    # The `updraft` command imports this file at every start, and needs none of these.
    def __getattr__(name):
        if name == "Engine":
            return importlib.import_module(".engine", __name__).Engine
        if name == "__version__":
            return importlib.import_module("._abi", __name__).version().decode()
        if name in ("ops", "types"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*globals(), "Engine", "__version__"]


__all__ = [
    "BusyError",
    "CorruptFileError",
    "DeviceError",
    "Engine",
    "EngineClosedError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OutOfMemoryError",
    "TransferError",
    "UnsupportedError",
    "UpdraftError",
]
