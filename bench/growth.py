#!/usr/bin/env python3
"""Measures how a server's processor time and peak memory grow with each size that a client controls.

The models are tiny and random, so that the server's own work shows. The text model has the real tokenizer and
template of --tokenizer, and a sliding window, which makes its arithmetic linear too. Each figure is the least
of --rounds, each on a fresh server after one small request of the same kind.
"""

import argparse
import base64
import contextlib
import copy
import http.client
import io
import json
import pathlib
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from servers import HOST, TIMEOUT, Server, serve

sys.path.append(str(pathlib.Path(__file__).resolve().parents[1] / "tools"))
import tiny_vision

Body = dict[str, Any]
CONTEXT = 1 << 18
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SENTENCE = "a warm wind rises over the dry field and the hawk turns on it without one beat of its wings"


def write_text_model(folder: pathlib.Path, tokenizer: pathlib.Path) -> None:
    real = json.loads((tokenizer / "config.json").read_text())
    config = {
        "architectures": ["MistralForCausalLM"],
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "sliding_window": 128,
        "max_position_embeddings": CONTEXT,
    } | {key: real[key] for key in ("vocab_size", "eos_token_id")}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(tokenizer.resolve() / name)


def write_vision_model(folder: pathlib.Path) -> None:
    model = copy.deepcopy(tiny_vision.MODELS["qwen3_vl"])
    model.config["text_config"] |= {"num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    model.config["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": []}
    model.write_configs(folder)


def words(count: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=count))


def chat(content: Any, tokens: int = 1, **fields: Any) -> list[Body]:
    messages = [{"role": "user", "content": content}]
    return [{"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0} | fields]


def conversation(count: int) -> list[Body]:
    roles = ("user", "assistant")
    return chat("", messages=[{"role": roles[i % 2], "content": words(50, i)} for i in range(count)])


def constrained(properties: Body) -> list[Body]:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return chat("Fill it in.", 32, json_schema=json.dumps(schema))


def fields(count: int) -> list[Body]:
    kinds = [{"type": "string", "maxLength": 40}, {"type": "integer", "minimum": 1}, {"enum": ["a", "b"]}]
    return constrained({f"{words(2, i)} {i}": kinds[i % 3] for i in range(count)})


def choices(count: int) -> list[Body]:
    return constrained({"one": {"enum": [f"{words(3, i)} {i}" for i in range(count)]}})


def stops(count: int) -> list[Body]:
    return chat("Go on.", 500, stop=[f"\n{words(2, i)} {i}:" for i in range(count)])


def long_reply(tokens: int) -> list[Body]:
    return chat("Go on.", tokens, stream=True, logprobs=True, frequency_penalty=0.1, stop="\nUser:")


def queue(count: int) -> list[Body]:
    return [
        {"prompt": words(4, i), "max_tokens": 16, "ignore_eos": True, "priority": i % 7} for i in range(count)
    ]


def batch(count: int) -> list[Body]:
    return [queue(1)[0] | {"prompt": [words(4, i) for i in range(count)]}]


def image_part(pixels: int, kind: str, seed: int = 0) -> Body:
    """Smooth enough to compress about as a photograph does."""
    coarse = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    height = round((pixels * 3 / 4) ** 0.5)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((pixels // height, height), Image.Resampling.BILINEAR).save(file, kind)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass(frozen=True)
class Job:
    name: str
    sizes: tuple[int, ...]
    bodies: Callable[[int], list[Body]]
    model: str = "text"
    flags: tuple[str, ...] = ()


EIGHT = ("--max-running-requests", "8")
JOBS = [
    Job("Words in a prompt", (2000, 20_000, 200_000), lambda count: chat(words(count))),
    Job("Messages", (20, 200, 2000), conversation),
    Job("Optional properties in a schema", (20, 200, 2000), fields),
    Job("Values in an `enum`", (100, 1000, 10_000), choices),
    Job("Stop strings, over 500 tokens", (4, 40, 256), stops),
    Job("Tokens in a streamed reply", (200, 2000, 20_000), long_reply),
    Job("Prompts in a batch", (10, 100, 1000), batch, "vision", EIGHT),
    *(
        Job(
            f"Queued requests, `{name}`",
            (80, 800, 8000),
            queue,
            "vision",
            (*EIGHT, "--schedule-policy", name),
        )
        for name in ("fcfs", "priority", "lpm")
    ),
    Job(
        "Pixels in a JPEG",
        (600_000, 6_000_000, 60_000_000),
        lambda n: chat([image_part(n, "JPEG")]),
        "vision",
    ),
    Job("Pixels in a PNG", (600_000, 6_000_000), lambda n: chat([image_part(n, "PNG")]), "vision"),
    Job(
        "Small images",
        (2, 20, 200),
        lambda n: chat([image_part(20_000, "PNG", i) for i in range(n)]),
        "vision",
    ),
]


@dataclass(frozen=True, order=True)
class Cost:
    own_seconds: float  # all but the runner's, which is the model's arithmetic and the sampler
    runner_seconds: float
    peak_bytes: int


def send_together(server: Server, bodies: list[Body]) -> None:
    with contextlib.ExitStack() as stack:
        connections = []
        for body in bodies:
            connections.append(http.client.HTTPConnection(HOST, server.port, TIMEOUT))
            stack.callback(connections[-1].close)
            connections[-1].request("POST", CHAT if "messages" in body else COMPLETE, json.dumps(body))
        for connection in connections:
            response = connection.getresponse()
            text = response.read()
            if response.status != 200 or b'"object":"error"' in text:
                raise RuntimeError(f"a request failed: {text[-500:]!r}")


def spent(server: Server) -> Cost:
    # As clock_getcpuclockid gives it. Unlike the threads' own counts, it includes those that have ended.
    total = time.clock_gettime(~server.process.pid << 3 | 2)
    runner = server.cpu_seconds()["runner"]
    return Cost(total - runner, runner, server.peak_resident_bytes())


def measure(command: list[str], warm_up: list[Body], bodies: list[Body]) -> Cost:
    with serve(command) as server:
        send_together(server, warm_up)
        pathlib.Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
        before = spent(server)
        send_together(server, bodies)
        after = spent(server)
    return Cost(
        after.own_seconds - before.own_seconds,
        after.runner_seconds - before.runner_seconds,
        max(after.peak_bytes - before.peak_bytes, 0),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--updraft", default="build/updraft")
    parser.add_argument("--tokenizer", type=pathlib.Path, required=True, help="a chat model's folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="how many sizes: 2 stops at ten times the usual")
    parser.add_argument("--only", default="", help="a part of the names of the rows to measure")
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print("| What | Sizes | Server, ms | Model, ms | Peak growth, MB |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as text, tempfile.TemporaryDirectory() as vision:
        write_text_model(pathlib.Path(text), options.tokenizer)
        write_vision_model(pathlib.Path(vision))
        for job in (job for job in JOBS if options.only in job.name):
            command = [options.updraft, "serve", {"text": text, "vision": vision}[job.model], *job.flags]
            command += ["--load-format", "dummy", "--threads", "1", "--max-total-tokens", str(CONTEXT)]
            sizes, costs = job.sizes[: options.steps], []
            for bodies in map(job.bodies, sizes):
                warm_up = job.bodies(max(sizes[0] // 10, 1))
                costs.append(min(measure(command, warm_up, bodies) for _ in range(options.rounds)))
            columns = [
                [f"{size:,}" for size in sizes],
                [f"{cost.own_seconds * 1e3:,.1f}" for cost in costs],
                [f"{cost.runner_seconds * 1e3:,.0f}" for cost in costs],
                [f"{cost.peak_bytes / 1e6:,.1f}" for cost in costs],
            ]
            print(f"| {job.name} | {' | '.join(map(' / '.join, columns))} |", flush=True)


if __name__ == "__main__":
    main()
