"""These tests load the library into Python itself, so a sanitized build needs its runtime preloaded."""

import ctypes
import pathlib
import runpy
import sys

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "python"), str(ROOT / "tests" / "e2e")]

_shared = runpy.run_path(str(ROOT / "tests" / "e2e" / "conftest.py"))
hub_folder, smollm2 = _shared["hub_folder"], _shared["smollm2"]


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, smollm2):
    """For load_format="dummy", with SmolLM2's tokenizer and template."""
    from serving import tiny_model

    return tiny_model(tmp_path_factory.mktemp("tiny"), smollm2)


def pytest_configure():
    from updraft._library import native_folder

    library = native_folder() / "libupdraft.so"
    sanitized = library.exists() and b"__asan_init" in library.read_bytes()
    if sanitized and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise pytest.UsageError(f"{library} needs AddressSanitizer in LD_PRELOAD, as make sanitize has it")
