"""Runs the built programs for the tests. UPDRAFT_BUILD names the build folder."""

import contextlib
import json
import os
import pathlib
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request

ROOT = pathlib.Path(__file__).resolve().parents[2]
BUILD = pathlib.Path(os.environ.get("UPDRAFT_BUILD", ROOT / "build")).resolve()
UPDRAFT = BUILD / "updraft"
SANITIZED = UPDRAFT.exists() and b"__asan_init" in UPDRAFT.read_bytes()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Loopback traffic must not go through a proxy that the environment names.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tool(name):
    """A program built from tests/tools/."""
    return BUILD / "tests" / name


def ask_tool(name, requests):
    """The replies of a tool that answers each line of JSON with another."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run(tool(name), input=lines.encode(), capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(replies) == len(requests)
    return replies


def run(*arguments, env=None, **options):
    """Runs `updraft ARGUMENTS` to its end. `env` adds to the environment."""
    return subprocess.run(
        [UPDRAFT, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        env=os.environ | (env or {}),
        **options,
    )


def failure(result):
    """The one line with which a run must have failed."""
    assert result.returncode in (1, 2), result
    assert result.stdout == ""
    lines = [line for line in result.stderr.splitlines() if not re.match(r"\[\d{4}-", line)]
    assert len(lines) == 1, result.stderr
    return lines[0]


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self.log_path = log_path
        deadline = time.monotonic() + 300
        while not (ready := re.search(r"ready on (http://\S+:(\d+))", self.log())):
            assert process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.01)
        self.url, self.port = ready[1], int(ready[2])

    def log(self):
        return self.log_path.read_text(errors="replace")

    def open(self, path, body=None, headers=None, method=None):
        """The response, whatever its status. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        try:
            return _opener.open(
                urllib.request.Request(self.url + path, data, headers, method=method), None, 300
            )
        except urllib.error.HTTPError as response:
            return response

    def call(self, path, body=None, status=200, **options):
        """The JSON reply, which must have this status."""
        with self.open(path, body, **options) as response:
            text = response.read()
            assert response.status == status, text
        return json.loads(text) if text else None

    def generate(self, prompt, logprobs=None, **sampling):
        """/generate for a text or a list of ids. `logprobs` holds further top-level fields."""
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}
        if logprobs is not None:
            body |= {"return_logprob": True, **logprobs}
        return self.call("/generate", body)


@contextlib.contextmanager
def serve(model, *flags, env=None, status=0):
    """A server on a free port, which must have exited with `status` once it is told to stop."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        command = [UPDRAFT, "serve", "--model-path", model, "--port", "0", *map(str, flags)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            server = Server(process, pathlib.Path(log.name))
            yield server
            process.terminate()
            assert process.wait(60) == status, server.log()
        finally:
            process.kill()
            process.wait()
