"""These tests load the library into Python itself, so a sanitized build needs its runtime preloaded."""

import ctypes
import pathlib
import signal
import sys

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "python"), str(ROOT / "tests" / "e2e")]

# A shell's background job ignores Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure():
    from updraft._library import native_folder

    library = native_folder() / "libupdraft.so"
    sanitized = library.exists() and b"__asan_init" in library.read_bytes()
    if sanitized and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise pytest.UsageError(f"{library} needs AddressSanitizer in LD_PRELOAD, as make sanitize has it")
