"""The threads on which this process's kernels run."""

import os
import threading
import weakref
from ctypes import c_void_p

from .. import _abi
from .._library import Fallible, Function, integer
from ..errors import InvalidArgumentError, OutOfMemoryError

_open = Fallible("ud_compute_open", c_void_p, c_void_p)
_close = Function("ud_compute_close", None, c_void_p)


def _close_in(process: int, handle: int) -> None:
    # A forked process has none of the threads that closing waits for.
    if os.getpid() == process:
        _close(handle)


class Compute:
    """Whoever uses `handle` holds on to this."""

    def __init__(self, settings: dict[str, str]) -> None:
        options = _abi.options_new()
        if not options:
            raise OutOfMemoryError("out of memory for the options")
        try:
            for name, value in settings.items():
                _abi.options_set(options, name.encode(), value.encode())
            self.handle: int = _open(options)
        finally:
            _abi.options_free(options)
        weakref.finalize(self, _close_in, os.getpid(), self.handle).atexit = False


_settings: dict[str, str] = {}
_current: Compute | None = None
_lock = threading.Lock()


def current() -> Compute:
    global _current
    with _lock:
        if _current is None:
            _current = Compute(_settings)
        return _current


def configure(threads: int | None = None, cpu_level: str | None = None) -> None:
    """Sets what --threads and --cpu-level set, for later calls. None is the default.

    Packed experts keep working on any number of threads, but only at the level that they were packed for.
    """
    global _current, _settings
    settings = {}
    if threads is not None:
        settings["threads"] = str(integer("threads", threads))
    if cpu_level is not None:
        if not isinstance(cpu_level, str):
            raise TypeError(f"cpu_level must be a string, not {type(cpu_level).__name__}")
        if "\0" in cpu_level:
            raise InvalidArgumentError("cpu_level holds a NUL")
        settings["cpu-level"] = cpu_level
    compute = Compute(settings)
    with _lock:
        _current, _settings = compute, settings


def _forget_threads() -> None:
    global _current, _lock
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_threads)
