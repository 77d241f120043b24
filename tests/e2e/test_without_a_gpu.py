"""What --device cuda says on a machine that cannot serve it. tests/cuda holds the checks that need a card."""

import ctypes
import shutil
import subprocess

import pytest
from harness import BUILD, UPDRAFT, failure, run

MODULE = BUILD / "libupdraft_cuda.so"


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@pytest.fixture
def hollow_driver(tmp_path):
    """An environment whose libcuda.so.1 loads, and has no function."""
    command = ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=b"", check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def test_the_program_links_nothing_of_cuda():
    libraries = subprocess.run(["ldd", UPDRAFT], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in libraries and "libcuda" not in libraries and "libcublas" not in libraries


@pytest.mark.skipif(has_driver(), reason="this machine has an NVIDIA driver")
def test_no_driver(tmp_path):
    assert "there is no NVIDIA driver" in failure(run("serve", tmp_path, "--device", "cuda"))
    assert "cuda:\n  there is no NVIDIA driver" in run("doctor").stdout
    assert "cuda" not in run("serve", tmp_path).stderr


def test_a_driver_and_no_module(tmp_path, hollow_driver):
    program = shutil.copy(UPDRAFT, tmp_path)
    asked, detected = (
        subprocess.run(
            [program, "serve", tmp_path, *flags], env=hollow_driver, capture_output=True, text=True
        )
        for flags in (["--device", "cuda"], [])
    )
    assert "was built without CUDA" in failure(asked)
    assert "not using --device cuda: this Updraft was built without CUDA" in detected.stderr


@pytest.mark.skipif(not MODULE.exists(), reason="this build has no CUDA module")
def test_a_driver_that_does_not_work(tmp_path, hollow_driver):
    assert "the NVIDIA driver" in failure(run("serve", tmp_path, "--device", "cuda", env=hollow_driver))
    assert "CUDA: built with" in run("doctor", env=hollow_driver).stdout
