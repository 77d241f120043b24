#!/usr/bin/env python3
"""Measures Updraft and llama.cpp's server over HTTP, taking turns, and prints the ratios.

Speed on a shared machine drifts, so each ratio is taken within a round, and the median of those is reported.
Build llama.cpp natively (-DGGML_NATIVE=ON), and give it the same weights as a GGUF file. If --model is
such a file, both servers get it.
"""

import argparse
import contextlib
import json
import pathlib
import random
import shlex
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from servers import Reply, Server, serve

UPDRAFT, PEER = "Updraft", "llama.cpp"
WORDS = (
    "river stone garden window morning letter market winter engine bridge forest kitchen harbor teacher "
    "carries opens follows builds watches finds the a of and to in with under before quiet green heavy early"
)
PROMPT_TOKENS, REPLY_TOKENS = 512, 64
USERS, USER_PROMPT_TOKENS = 16, 128
CROWD, CROWD_PROMPT_TOKENS = 256, 16
PREFIX_TOKENS, QUESTION_TOKENS = 2000, 16
CONTEXTS = (512, 2048, 8000)
COMPUTE_THREADS = ("runner", "compute")
# These figures are recorded as rates, and become shares once the limits are known.
OF_ARITHMETIC, OF_BANDWIDTH = "% of the arithmetic limit", "% of the bandwidth limit"


@dataclass
class Bench:
    options: argparse.Namespace
    probes: list[dict[str, Any]] = field(default_factory=list)
    word_tokens: list[int] = field(default_factory=list)
    words: random.Random = field(default_factory=lambda: random.Random(0))
    # For each figure and server, a value from every round.
    figures: dict[str, dict[str, list[float]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )

    def record(self, figure: str, server: str, value: float) -> None:
        self.figures[figure][server].append(value)

    def prompt(self, length: int) -> list[int]:
        """Fresh random words, so that neither server's cache helps."""
        return self.words.choices(self.word_tokens, k=length)

    def probe(self) -> None:
        """Has `updraft bench` measure the machine's limits, and count the work of a prefill and a decode."""
        options = self.options
        command = [options.updraft, "bench", options.model, "--json", "--runs", "1", "--output-len", "2"]
        command += ["--input-len", str(PROMPT_TOKENS), "--threads", str(options.threads)]
        command += shlex.split(options.updraft_args)
        self.probes.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    def limit(self, key: str) -> float:
        """The best that was ever measured, since a busy moment only ever lowers a reading."""
        return float(max(probe[key] for probe in self.probes))

    def bytes_per_second(self, reply: Reply, prompt_tokens: int) -> float:
        work = self.probes[0]
        more_tokens = prompt_tokens + reply.tokens / 2 - PROMPT_TOKENS
        return float(reply.decode_rate * (work["decode"]["bytes"] + more_tokens * work["kv_bytes_per_token"]))

    @contextlib.contextmanager
    def start(self, name: str, users: int = 1) -> Iterator[Server]:
        options = self.options
        if name == UPDRAFT:
            command = [options.updraft, "serve", options.model, *shlex.split(options.updraft_args)]
        else:
            command = [options.llama_server, "-m", options.gguf, "-np", str(users), "-c", str(1024 * users)]
            command += shlex.split(options.llama_args)
        with serve([*command, "--threads", str(options.threads)]) as server:
            if not self.word_tokens:
                self.word_tokens = json.loads(server.call("/tokenize", {"prompt": " " + WORDS}))["tokens"]
            server.complete(self.prompt(16), 4)
            yield server

    def turns(self) -> Iterator[list[str]]:
        """For each round, the servers in their order."""
        names = [UPDRAFT, PEER] if self.options.llama_server else [UPDRAFT]
        for number in range(self.options.rounds):
            yield names[::-1] if number % 2 else names


def one_user(bench: Bench) -> None:
    for names in bench.turns():
        bench.probe()
        for name in names:
            with bench.start(name) as server:
                reply = server.complete(bench.prompt(PROMPT_TOKENS), REPLY_TOKENS)
                seconds = reply.first_token_seconds
                bench.record(f"Prefill of {PROMPT_TOKENS}, tokens/s", name, PROMPT_TOKENS / seconds)
                bench.record(f"  {OF_ARITHMETIC}", name, bench.probes[0]["prefill"]["flops"] / seconds)
                bench.record("Decode after it, tokens/s", name, reply.decode_rate)
                bench.record(f"  {OF_BANDWIDTH}", name, bench.bytes_per_second(reply, PROMPT_TOKENS))
                bench.record("Launch to ready, s", name, server.start_seconds)
                bench.record("Peak resident memory, MB", name, server.peak_resident_bytes() / 1e6)
                time.sleep(0.2)
                before = sum(server.cpu_seconds().values())
                time.sleep(1)
                bench.record(
                    "Processor time when idle, ms/s",
                    name,
                    1e3 * (sum(server.cpu_seconds().values()) - before),
                )


def total_rate(replies: list[Reply]) -> float:
    seconds = max(reply.last for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.tokens for reply in replies) / seconds


def many_users(bench: Bench) -> None:
    for number, names in enumerate(bench.turns()):
        for name in names:
            with bench.start(name, USERS) as server:
                prompts = [bench.prompt(USER_PROMPT_TOKENS) for _ in range(USERS)]
                replies = server.complete_together(prompts, REPLY_TOKENS)
            bench.record(f"{USERS} users, total tokens/s", name, total_rate(replies))
            if number == 0:
                with bench.start(name, USERS) as server:
                    alone = [server.complete(prompt, REPLY_TOKENS) for prompt in prompts]
                changed = sum(solo.text != reply.text for solo, reply in zip(alone, replies, strict=True))
                bench.record("  replies changed by the others", name, changed)


def cached_prefix(bench: Bench) -> None:
    with bench.start(UPDRAFT) as server:
        for _ in range(bench.options.rounds):
            prefix = bench.prompt(PREFIX_TOKENS)
            cold, warm = (server.complete(prefix + bench.prompt(QUESTION_TOKENS), 1) for _ in range(2))
            bench.record(
                f"First token after {PREFIX_TOKENS} + {QUESTION_TOKENS}, ms",
                UPDRAFT,
                1e3 * cold.first_token_seconds,
            )
            bench.record(f"  with the {PREFIX_TOKENS} cached, ms", UPDRAFT, 1e3 * warm.first_token_seconds)
            bench.record("  times sooner", UPDRAFT, cold.first_token_seconds / warm.first_token_seconds)


def crowd(bench: Bench) -> None:
    """All threads but the compute pool's count as scheduling or HTTP, against one core's wall clock."""
    with bench.start(UPDRAFT) as server:
        for _ in range(min(bench.options.rounds, 3)):
            prompts = [bench.prompt(CROWD_PROMPT_TOKENS) for _ in range(CROWD)]
            before, start = server.cpu_seconds(), time.perf_counter()
            replies = server.complete_together(prompts, REPLY_TOKENS)
            after, seconds = server.cpu_seconds(), time.perf_counter() - start
            overhead = sum(after[name] - before.get(name, 0) for name in after if name not in COMPUTE_THREADS)
            bench.record(f"{CROWD} users, total tokens/s", UPDRAFT, total_rate(replies))
            bench.record("  % of the time in scheduling and HTTP", UPDRAFT, 100 * overhead / seconds)


def long_contexts(bench: Bench) -> None:
    with bench.start(UPDRAFT) as server:
        text = bench.prompt(max(CONTEXTS))
        server.complete(text, 1)
        for _ in range(bench.options.rounds):
            bench.probe()
            for context in CONTEXTS:
                reply = server.complete(text[:context], REPLY_TOKENS)
                bench.record(f"Decode at {context}, tokens/s", UPDRAFT, reply.decode_rate)
                bench.record(
                    f"  {OF_BANDWIDTH} at {context}", UPDRAFT, bench.bytes_per_second(reply, context)
                )


SCENARIOS: dict[str, Callable[[Bench], None]] = {
    "one": one_user,
    "users": many_users,
    "prefix": cached_prefix,
    "crowd": crowd,
    "context": long_contexts,
}


def summary(values: list[float]) -> str:
    if not values:
        return ""
    median = statistics.median(values)
    digits = (
        0 if median >= 100 or all(value == round(value) for value in values) else 1 if median >= 10 else 2
    )
    spread = f" ({min(values):.{digits}f}-{max(values):.{digits}f})" if len(set(values)) > 1 else ""
    return f"{median:.{digits}f}{spread}"


def report(bench: Bench) -> None:
    if bench.probes:
        bandwidth, arithmetic = bench.limit("bytes_per_second"), bench.limit("flops")
        print(f"{bench.probes[0]['device']}: {bandwidth / 1e9:.1f} GB/s, {arithmetic / 1e9:.0f} GOP/s")
        for figure, values in bench.figures.items():
            if limit := bandwidth if OF_BANDWIDTH in figure else arithmetic if OF_ARITHMETIC in figure else 0:
                values.update(
                    {name: [100 * rate / limit for rate in rates] for name, rates in values.items()}
                )
    print(f"\n| Median (range) | {UPDRAFT} | {PEER} | Ratio |\n| --- | --- | --- | --- |")
    for figure, values in bench.figures.items():
        pairs = zip(values[UPDRAFT], values[PEER], strict=False)
        ratios = [ours / theirs for ours, theirs in pairs] if figure.endswith("tokens/s") else []
        print(f"| {figure} | {summary(values[UPDRAFT])} | {summary(values[PEER])} | {summary(ratios)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, a GGUF file or a hub id"
    )
    parser.add_argument("--updraft", default=pathlib.Path(__file__).parents[1] / "build" / "updraft")
    parser.add_argument("--llama-server", help="the program; without it, Updraft is measured alone")
    parser.add_argument("--gguf", help="the same model for llama.cpp, if --model is not a GGUF file")
    parser.add_argument("--threads", type=int, default=2, help="for both servers (default 2)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--updraft-args", default="", help="more flags, as one string")
    parser.add_argument("--llama-args", default="", help="more flags, as one string")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    options = parser.parse_args()
    if options.llama_server and not options.gguf and pathlib.Path(options.model).is_file():
        options.gguf = options.model
    if bool(options.llama_server) != bool(options.gguf):
        parser.error("--llama-server and --gguf go together, unless --model is a GGUF file")

    bench = Bench(options)
    for name in options.only:
        SCENARIOS[name](bench)
    report(bench)


if __name__ == "__main__":
    main()
