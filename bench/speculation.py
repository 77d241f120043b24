#!/usr/bin/env python3
"""Measures drafts against plain decoding over HTTP, and checks that every reply is the same.

All the servers are up at once and take turns at each request, since speed on a shared machine drifts. Times
are of whole requests, prompts included, and the cache is flushed before each.
"""

import argparse
import contextlib
import json
import pathlib
import shlex
import time
from dataclasses import dataclass, field
from typing import Any

from servers import Server, serve

PLAIN = "plain"
USERS = 16
QUESTIONS = (
    "Why do rivers bend?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "How should I prepare for a long walk in winter?",
)
PASSAGE = (
    "The {0} ferry leaves the north pier at a quarter past six, before the bakeries open. Its crew of "
    "four checks the ropes, counts the bicycles and writes the wind in a green book. Halfway across, the "
    "captain slows for the mussel farms, where {0} fishermen have worked for three generations. "
    "Passengers who stay on deck can see the old salt works, a ruined chapel and, on clear days, the "
    "hills beyond the border. The crossing takes fifty minutes in summer and more than an hour in winter,"
    " when the current runs against the tide."
)
TOWNS = "Alder Birch Cedar Dover Elm Fern Grove Heath Ivy Juniper Kent Larch Maple Norton Oak Pine"

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    sampling: dict[str, Any]


@dataclass
class Tally:
    seconds: float = 0
    tokens: int = 0
    rounds: int = 0
    ratios: list[float] = field(default_factory=list)


def tokenize(server: Server, body: dict[str, Any]) -> list[int]:
    return list(json.loads(server.call("/tokenize", body))["tokens"])


def workloads(server: Server, chats: list[Messages], tokens: int) -> list[Workload]:
    prompts = [tokenize(server, {"messages": messages}) for messages in chats]
    copies = []
    for town in TOWNS.split():
        text = PASSAGE.format(town)
        request = [{"role": "user", "content": f"Repeat this text exactly.\n\n{text}"}]
        start = {"prompt": text[: text.index(" pier")], "add_special_tokens": False}
        copies.append(tokenize(server, {"messages": request}) + tokenize(server, start))
    return [
        Workload("chat", prompts, {"temperature": 0, "max_new_tokens": tokens}),
        Workload("sampled", prompts, {"temperature": 1, "sampling_seed": 1, "max_new_tokens": tokens}),
        Workload("copy", copies, {"temperature": 0, "max_new_tokens": tokens}),
    ]


def take_turns(
    servers: dict[str, Server], body: dict[str, Any], reverse: bool, tallies: dict[str, Tally]
) -> None:
    seconds, texts = {}, {}
    for name in reversed(servers) if reverse else servers:
        servers[name].call("/flush_cache", {"timeout": 60})
        start = time.perf_counter()
        replies = json.loads(servers[name].call("/generate", body))
        seconds[name] = time.perf_counter() - start
        texts[name] = [reply["output_ids"] for reply in replies]
        tallies[name].seconds += seconds[name]
        tallies[name].tokens += sum(len(ids) - 1 for ids in texts[name])
        tallies[name].rounds += sum(reply["meta_info"].get("spec_verify_ct", 0) for reply in replies)
    for name in servers:
        if texts[name] != texts[PLAIN]:
            raise RuntimeError(f"{name} changed a reply to {body}")
        tallies[name].ratios.append(seconds[PLAIN] / seconds[name])


def measure(servers: dict[str, Server], workload: Workload, users: int, requests: int) -> str:
    tallies = {name: Tally() for name in servers}
    for number in range(requests):
        prompts = [workload.prompts[(number * users + i) % len(workload.prompts)] for i in range(users)]
        take_turns(
            servers, {"input_ids": prompts, "sampling_params": workload.sampling}, number % 2 == 1, tallies
        )
    plain = tallies.pop(PLAIN)
    cells = [
        f"{plain.seconds / tally.seconds:.2f} ({min(tally.ratios):.2f}-{max(tally.ratios):.2f}); "
        f"{tally.tokens / max(tally.rounds, 1):.2f}"
        for tally in tallies.values()
    ]
    return f"| {workload.name}, {users} | {plain.tokens / plain.seconds:.0f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--draft",
        nargs=2,
        action="append",
        metavar=("NAME", "FLAGS"),
        help="may be repeated (default: NGRAM)",
    )
    parser.add_argument("--prompts", type=pathlib.Path, help='a {"messages": [...]} on each line')
    parser.add_argument("--updraft", default=pathlib.Path(__file__).parents[1] / "build" / "updraft")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=96, help="of each reply, at most (default 96)")
    parser.add_argument(
        "--requests", type=int, default=8, help=f"of one user; {USERS} users make half as many"
    )
    parser.add_argument("--users", type=int, nargs="+", default=[1, USERS])
    parser.add_argument("--only", nargs="+", choices=["chat", "sampled", "copy"])
    options = parser.parse_args()
    drafts = dict(options.draft or [("NGRAM", "--speculative-algorithm NGRAM")])
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    if options.prompts:
        lines = options.prompts.read_text(encoding="utf-8-sig").splitlines()
        chats = [json.loads(line)["messages"] for line in lines if line.strip()]

    command = [
        options.updraft,
        "serve",
        options.model,
        "--threads",
        str(options.threads),
        "--max-total-tokens",
        "16384",
    ]
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(serve([*command, *shlex.split(flags)]))
            for name, flags in ({PLAIN: ""} | drafts).items()
        }
        print("Each draft: speed over plain (range); tokens a round\n")
        print(
            f"| Workload, users | Plain, tokens/s | {' | '.join(drafts)} |\n|{' --- |' * (2 + len(drafts))}"
        )
        for users in options.users:
            for workload in workloads(servers[PLAIN], chats, options.tokens):
                if not options.only or workload.name in options.only:
                    requests = options.requests if users == 1 else max(options.requests // 2, 1)
                    print(measure(servers, workload, users, requests), flush=True)


if __name__ == "__main__":
    main()
