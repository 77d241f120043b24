"""What is measured on one model. The servers stay up and take turns, since a shared machine drifts."""

import contextlib
import json
import pathlib
import random
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from servers import Reply, Server, serve

UPDRAFT = "Updraft"
WORDS = (
    "river stone garden window morning letter market winter engine bridge forest kitchen harbor teacher "
    "carries opens follows builds watches finds the a of and to in with under before quiet green heavy early"
)
PROMPT_TOKENS, REPLY_TOKENS, LONG_TOKENS = 512, 64, 8000
USERS, USER_PROMPT_TOKENS = 16, 128
CROWD, CROWD_PROMPT_TOKENS = 256, 16
PREFIX_TOKENS, QUESTION_TOKENS = 2000, 16
VERIFIED_TOKENS = (1, 2, 4, 8, 16)
COMPUTE_THREADS = ("runner", "compute")

# For each figure and server, a value from every round.
Figures = dict[str, dict[str, list[float]]]


@dataclass
class Trial:
    model: pathlib.Path
    build: pathlib.Path
    peers: Mapping[str, list[str]]  # the start of each one's command
    threads: int
    rounds: int = 1
    figures: Figures = field(default_factory=dict)
    word_tokens: list[int] = field(default_factory=list)
    words: random.Random = field(default_factory=lambda: random.Random(0))

    def record(self, figure: str, server: str, value: float) -> None:
        self.figures.setdefault(figure, {}).setdefault(server, []).append(value)

    def prompt(self, length: int) -> list[int]:
        """Fresh random words, so that no server's cache helps."""
        return self.words.choices(self.word_tokens, k=length)

    def probe(self, prompt_tokens: int) -> Any:
        """Has `updraft bench` measure the machine's limits, and count the work of a prefill and a decode."""
        flags = f"--json --runs 1 --output-len 2 --input-len {prompt_tokens} --threads {self.threads}"
        return json.loads(self.output_of("updraft", "bench", str(self.model), *flags.split()))

    def output_of(self, program: str, *arguments: str) -> str:
        result = subprocess.run([self.build / program, *arguments], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{program} failed:\n{result.stderr}")
        return result.stdout

    @contextlib.contextmanager
    def start(self, name: str, users: int = 1, context: int = 1024) -> Iterator[Server]:
        if name == UPDRAFT:
            command = [str(self.build / "updraft"), "serve", str(self.model)]
        else:
            command = [
                *self.peers[name],
                "-m",
                str(self.model),
                "-np",
                str(users),
                "-c",
                str(context * users),
            ]
        with serve([*command, "--threads", str(self.threads)]) as server:
            if not self.word_tokens:
                self.word_tokens = json.loads(server.call("/tokenize", {"prompt": " " + WORDS}))["tokens"]
            yield server

    @contextlib.contextmanager
    def start_all(self, users: int = 1, context: int = 1024) -> Iterator[dict[str, Server]]:
        with contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(self.start(name, users, context)) for name in self.order(0)}
            for server in servers.values():
                server.complete(self.prompt(16), 4)
            yield servers

    def order(self, round_number: int) -> list[str]:
        names = [UPDRAFT, *self.peers]
        first = round_number % len(names)
        return names[first:] + names[:first]


def one_user(trial: Trial) -> None:
    work = trial.probe(PROMPT_TOKENS)
    decode_bytes = work["decode"]["bytes"] + work["kv_bytes_per_token"] * REPLY_TOKENS / 2
    with trial.start_all() as servers:
        for number in range(trial.rounds):
            for name in trial.order(number):
                limits = trial.probe(1) if name == UPDRAFT else None
                reply = servers[name].complete(trial.prompt(PROMPT_TOKENS), REPLY_TOKENS)
                seconds = reply.first_token_seconds
                trial.record("prefill", name, PROMPT_TOKENS / seconds)
                trial.record("decode", name, reply.decode_rate)
                if limits:
                    operations, reading = work["prefill"]["flops"] / seconds, decode_bytes * reply.decode_rate
                    trial.record("prefill share", name, 100 * operations / limits["flops"])
                    trial.record("decode share", name, 100 * reading / limits["bytes_per_second"])
                    trial.record(
                        "sustained share", name, 100 * reading / limits["sustained_bytes_per_second"]
                    )
                    for figure in ("flops", "bytes_per_second", "sustained_bytes_per_second"):
                        trial.record(figure, name, limits[figure] / 1e9)


def total_rate(replies: list[Reply]) -> float:
    seconds = max(reply.last for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.tokens for reply in replies) / seconds


def many_users(trial: Trial) -> None:
    with trial.start_all(USERS) as servers:
        for number in range(trial.rounds):
            for name in trial.order(number):
                prompts = [trial.prompt(USER_PROMPT_TOKENS) for _ in range(USERS)]
                trial.record(
                    "users", name, total_rate(servers[name].complete_together(prompts, REPLY_TOKENS))
                )


def long_context(trial: Trial) -> None:
    with trial.start_all(context=8192) as servers:
        for number in range(trial.rounds):
            for name in trial.order(number):
                reply = servers[name].complete(trial.prompt(LONG_TOKENS), REPLY_TOKENS)
                trial.record("long prefill", name, LONG_TOKENS / reply.first_token_seconds)
                trial.record("long decode", name, reply.decode_rate)


def start_up(trial: Trial) -> None:
    for number in range(trial.rounds):
        for name in trial.order(number):
            with trial.start(name) as server:
                reply = server.complete(trial.prompt(16), 1)
                trial.record("start", name, server.start_seconds + reply.first_token_seconds)
                server.complete(trial.prompt(128), 8)
                trial.record("memory", name, server.peak_resident_bytes() / 1e6)


def verifying(trial: Trial) -> None:
    for _ in range(trial.rounds):
        lines = trial.output_of("bench_steps", *map(str, [trial.model, PROMPT_TOKENS, 9, *VERIFIED_TOKENS]))
        one, *more = (json.loads(line) for line in lines.splitlines())
        for step in more:
            trial.record(f"verify {step['tokens']}", UPDRAFT, step["ms"] / one["ms"])


def alone(trial: Trial) -> None:
    """A cached prefix, a crowd and rest. Any thread outside the compute pool counts as scheduling or HTTP."""
    with trial.start(UPDRAFT) as server:
        for _ in range(trial.rounds):
            prefix = trial.prompt(PREFIX_TOKENS)
            for figure in ("cold", "cached"):
                reply = server.complete(prefix + trial.prompt(QUESTION_TOKENS), 1)
                trial.record(figure, UPDRAFT, 1e3 * reply.first_token_seconds)

            prompts = [trial.prompt(CROWD_PROMPT_TOKENS) for _ in range(CROWD)]
            before, start = server.cpu_seconds(), time.perf_counter()
            trial.record("crowd", UPDRAFT, total_rate(server.complete_together(prompts, REPLY_TOKENS)))
            after, seconds = server.cpu_seconds(), time.perf_counter() - start
            overhead = sum(after[name] - before.get(name, 0) for name in after if name not in COMPUTE_THREADS)
            trial.record("overhead", UPDRAFT, 100 * overhead / seconds)

            time.sleep(0.2)
            rested = sum(server.cpu_seconds().values())
            time.sleep(1)
            trial.record("idle", UPDRAFT, 1e3 * (sum(server.cpu_seconds().values()) - rested))


@dataclass(frozen=True)
class Scenario:
    run: Callable[[Trial], None]
    rounds: int


SCENARIOS = {
    "one": Scenario(one_user, 5),
    "users": Scenario(many_users, 3),
    "long": Scenario(long_context, 2),
    "start": Scenario(start_up, 5),
    "verify": Scenario(verifying, 3),
    "alone": Scenario(alone, 3),
}
