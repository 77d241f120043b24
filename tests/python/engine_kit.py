"""What the tests of updraft.Engine share."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap

import updraft
from harness import BUILD, ROOT, serve
from serving import wait_until

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
SMALL = {"load_format": "dummy", "threads": 1}


@contextlib.contextmanager
def engine_and_server(folder, **flags):
    """Both with the same flags."""
    words = []
    for name, value in flags.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    with serve(folder, *words) as server, updraft.Engine(model_path=folder, **flags) as engine:
        yield engine, server


def as_body(arguments):
    return {"rid": "same"} | {
        "text" if name == "prompt" else name: value for name, value in arguments.items()
    }


def comparable(replies):
    """As JSON would carry them, and without the time that they took."""
    replies = json.loads(json.dumps(replies))
    for reply in replies if isinstance(replies, list) else [replies]:
        if reply["meta_info"]["finish_reason"]:
            assert reply["meta_info"].pop("e2e_latency") > 0
    return replies


def flush(engine, server):
    assert engine.flush_cache(60)
    server.call("/flush_cache?timeout=60")


def assert_same(pair, body=None, **arguments):
    """Returns the reply. `body` has the fields that the server takes in another form."""
    engine, server = pair
    reply = comparable(engine.generate(**{"rid": "same"} | arguments))
    assert reply == comparable(server.call("/generate", as_body(arguments) | (body or {})))
    return reply


def wait_for_load(engine, running, waiting=0):
    def reached():
        load = engine.get_loads()[0]
        return (load["num_running_reqs"], load["num_waiting_reqs"]) == (running, waiting)

    wait_until(reached)


@contextlib.contextmanager
def script(code, *arguments, env=None, **options):
    """A Python of its own, with `updraft` and this kit on its path."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("python", "tests/python", "tests/e2e"))
    process = subprocess.Popen(
        [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths, "UPDRAFT_BUILD": str(BUILD)} | (env or {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    """Of a script that must end well and in silence."""
    output, complaints = process.communicate(timeout=300)
    assert (process.returncode, complaints) == (0, ""), output
    return output.split()
