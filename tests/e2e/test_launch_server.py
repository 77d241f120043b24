"""`python -m updraft` and `python -m updraft.launch_server`, from the checkout."""

import os
import pathlib
import re
import signal
import subprocess
import sys

import pytest
from harness import BUILD, ROOT, UPDRAFT, Server, run
from serving import DUMMY, SHORT, tiny_model

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "python"), "UPDRAFT_BUILD": str(BUILD)}


def module(*arguments, env=ENVIRONMENT):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, env=env)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--no-such-flag"], ["--model-path", "./no such 'modèl'"], []]
)
def test_the_output_and_the_status_are_the_programs(arguments):
    expected = run("serve", *arguments)
    for command in (["updraft", "serve"], ["updraft.launch_server"]):
        result = module(*command, *arguments)
        assert (result.returncode, result.stdout) == (expected.returncode, expected.stdout)
        assert result.stderr.splitlines()[-1:] == expected.stderr.splitlines()[-1:]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_process_becomes_the_server(tmp_path, number):
    flags = ["--model-path", tiny_model(tmp_path, None), *DUMMY, "--port", "0"]
    command = [sys.executable, "-m", "updraft.launch_server", *flags]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stderr=log, env=ENVIRONMENT) as process,
    ):
        try:
            assert len(Server(process, tmp_path / "log").call("/generate", SHORT)["output_ids"]) == 3
            assert pathlib.Path(f"/proc/{process.pid}/exe").samefile(UPDRAFT)
            process.send_signal(number)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_signals_that_python_ignores_are_restored(tmp_path):
    (tmp_path / "updraft").symlink_to("/bin/sh")
    status = module(
        "updraft", "-c", "cat /proc/$$/status", env=ENVIRONMENT | {"UPDRAFT_BUILD": str(tmp_path)}
    )
    ignored = int(re.search(r"SigIgn:\s+(\w+)", status.stdout)[1], 16)
    assert not ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


def test_a_missing_program_is_one_line(tmp_path):
    result = module("updraft", "--version", env=ENVIRONMENT | {"UPDRAFT_BUILD": str(tmp_path)})
    assert result.returncode == 1
    assert re.fullmatch(r"updraft: cannot run .*/updraft: No such file .*; install .*\n", result.stderr)
