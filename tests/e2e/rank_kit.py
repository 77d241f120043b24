"""Starts Updraft over ranks, and finds every process that comes of it."""

import contextlib
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid

import pytest
from harness import BUILD, UPDRAFT, Server
from serving import wait_until

MPIEXEC = shutil.which("mpiexec.hydra")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and (BUILD / "libupdraft_mpi.so").exists()), reason="MPICH was not found by the build"
)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def environment_of(pid):
    """Empty once the process has ended."""
    try:
        entries = pathlib.Path(f"/proc/{pid}/environ").read_bytes().decode(errors="replace").split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


class Launch:
    """Commands whose descendants all carry one mark in their environment."""

    def __init__(self, folder):
        self.folder = pathlib.Path(folder)
        self.mark = uuid.uuid4().hex
        self.started = []

    def start(self, *arguments, prefix=(), env=None, program=UPDRAFT, stdin=subprocess.DEVNULL):
        """The process, in a group of its own as a shell would put it, with the paths `out` and `log`."""
        out, log = (self.folder / f"{len(self.started)}.{name}" for name in ["out", "log"])
        variables = os.environ | {"UPDRAFT_TEST_MARK": self.mark, "UCX_NET_DEVICES": "lo"} | (env or {})
        with out.open("w") as stdout, log.open("w") as stderr:
            process = subprocess.Popen(
                [*map(str, prefix), program, *map(str, arguments)],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=variables,
                start_new_session=True,
            )
        process.out, process.log = out, log
        self.started.append(process)
        return process

    def serve(self, *arguments, **options):
        process = self.start("serve", "--port", 0, *arguments, **options)
        return Server(process, process.log)

    def processes(self):
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [pid for pid in pids if environment_of(pid).get("UPDRAFT_TEST_MARK") == self.mark]

    def rank(self, number):
        """The process that Hydra started for a rank."""
        (pid,) = (pid for pid in self.processes() if environment_of(pid).get("PMI_RANK") == str(number))
        return pid

    def await_end(self):
        wait_until(lambda: not self.processes())


@contextlib.contextmanager
def launching():
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(folder)
        try:
            yield launch
        finally:
            for pid in launch.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for process in launch.started:
                process.wait()


def ending(process):
    """The exit status, and the lines that report a failure."""
    status, log = process.wait(120), process.log.read_text()
    assert "Sanitizer" not in log, log
    return status, [line for line in log.splitlines() if line.startswith("updraft: ")]


def output(process):
    assert ending(process) == (0, []), process.log.read_text()
    return process.out.read_text()
