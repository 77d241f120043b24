"""Runs programs as a user would: with nothing in the environment that leads back to the checkout."""

import os
import re
import shutil
import subprocess

import pytest
from harness import BUILD, ROOT

VERSION = re.search(r"project\(updraft VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
PROMPT, TOKENS = "Hello", 32
GREEDY = ("--temperature", "0", "--max-new-tokens", str(TOKENS), "--device", "cpu")
HAS_MPI = (BUILD / "libupdraft_mpi.so").exists() and bool(shutil.which("mpiexec.hydra"))

_HIDDEN = ("UPDRAFT_BUILD", "PYTHONPATH", "LD_LIBRARY_PATH", "MAKEFLAGS", "MAKELEVEL", "PREFIX", "DESTDIR")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in _HIDDEN}

needs_mpi = pytest.mark.skipif(not HAS_MPI, reason="MPICH was not found by the build")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def attempt(*command, env=None, **options):
    environment = ENVIRONMENT | {name: str(value) for name, value in (env or {}).items()}
    result = subprocess.run(list(map(str, command)), capture_output=True, env=environment, **options)
    # Not text mode, which would change a model's carriage returns.
    result.stdout, result.stderr = os.fsdecode(result.stdout), os.fsdecode(result.stderr)
    return result


def call(*command, **options):
    """The output of a command that must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
