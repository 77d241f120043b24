"""Updraft from Python."""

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

__all__ = [
    "BusyError",
    "CorruptFileError",
    "DeviceError",
    "EngineClosedError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OutOfMemoryError",
    "TransferError",
    "UnsupportedError",
    "UpdraftError",
]
