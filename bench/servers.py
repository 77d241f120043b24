"""Starts a server on loopback, sends it timed requests, and reads what its process uses."""

import contextlib
import http.client
import json
import os
import pathlib
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

HOST = "127.0.0.1"
TIMEOUT = 1800


@dataclass(frozen=True)
class Reply:
    """A streamed completion. Times are from time.perf_counter."""

    text: str
    tokens: int
    sent: float
    first: float
    last: float

    @property
    def first_token_seconds(self) -> float:
        return self.first - self.sent

    @property
    def decode_rate(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    start_seconds: float = 0

    @contextlib.contextmanager
    def _request(self, path: str, body: dict[str, Any] | None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, TIMEOUT)) as connection:
            payload = None if body is None else json.dumps(body)
            connection.request(
                "POST" if payload else "GET", path, payload, {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"{path} answered {response.status}: {response.read()!r}")
            yield response

    def call(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        with self._request(path, body) as response:
            return response.read()

    def complete(self, prompt: Sequence[int], tokens: int) -> Reply:
        """Generates exactly `tokens` greedily. Every server gets the same request."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        with self._request("/v1/completions", body) as response:
            lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
        events = [json.loads(line.removeprefix(b"data: ")) for _, line in lines]
        usage = events[-1].get("usage", {})
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), tokens):
            raise RuntimeError(f"asked for {len(prompt)} tokens in and {tokens} out, but got {events[-1]}")
        text = "".join(choice["text"] for event in events for choice in event["choices"])
        return Reply(text, tokens, sent, lines[0][0], lines[-1][0])

    def complete_together(self, prompts: Sequence[Sequence[int]], tokens: int) -> list[Reply]:
        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(lambda prompt: self.complete(prompt, tokens), prompts))

    def peak_resident_bytes(self) -> int:
        status = pathlib.Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])

    def cpu_seconds(self) -> dict[str, float]:
        """Processor time so far, by thread name."""
        seconds: dict[str, float] = {}
        for thread in pathlib.Path(f"/proc/{self.process.pid}/task").iterdir():
            name = (thread / "comm").read_text().strip()
            seconds[name] = seconds.get(name, 0) + int((thread / "schedstat").read_text().split()[0]) / 1e9
        return seconds


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serve(command: Sequence[str | os.PathLike[str]]) -> Iterator[Server]:
    """Runs a server that takes --host and --port, from when /health answers."""
    port = _free_port()
    with tempfile.TemporaryFile() as log:
        launched = time.perf_counter()
        process = subprocess.Popen([*command, "--host", HOST, "--port", str(port)], stdout=log, stderr=log)
        try:
            server = Server(process, port)
            while not server.start_seconds:
                try:
                    server.call("/health")
                    server.start_seconds = time.perf_counter() - launched
                except ConnectionError:
                    if process.poll() is not None or time.perf_counter() > launched + TIMEOUT:
                        log.seek(0)
                        raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()}") from None
                    time.sleep(0.01)
            yield server
        finally:
            process.kill()
            process.wait()
