#!/usr/bin/env python3
"""Measures ranks against one rank with as many threads as they have together, over HTTP.

All the servers are up at once and take turns at each request, since speed on a shared machine drifts. Each
figure is the median of the turns, and every reply must be the same.
"""

import argparse
import contextlib
import json
import pathlib
import random
import shlex
import statistics
from collections.abc import Callable, Iterator

from servers import Reply, Server, serve

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
USERS = 8


def prefill_rate(length: int) -> Callable[[list[Reply]], float]:
    return lambda replies: length / replies[0].first_token_seconds


def decode_rate(replies: list[Reply]) -> float:
    return replies[0].decode_rate


def overall_rate(replies: list[Reply]) -> float:
    seconds = max(reply.last for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.tokens for reply in replies) / seconds


def family(pid: int) -> Iterator[int]:
    yield pid
    for children in pathlib.Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(int(child))


def largest_resident_bytes(server: Server) -> int:
    statuses = (pathlib.Path(f"/proc/{pid}/status").read_text() for pid in family(server.process.pid))
    return max(1024 * int(status.split("VmRSS:")[1].split()[0]) for status in statuses)


def largest_weight_bytes(server: Server) -> float:
    return float(max(json.loads(server.call("/server_info"))["rank_weight_bytes"]))


def take_turns(
    servers: list[Server], users: int, length: int, tokens: int, runs: int
) -> Iterator[list[list[Reply]]]:
    for run in range(runs):
        dice = random.Random(run)
        prompts = [[dice.randrange(100, 10000) for _ in range(length)] for _ in range(users)]
        replies: list[list[Reply]] = [[] for _ in servers]
        for turn in range(len(servers)):
            index = (turn + run) % len(servers)
            servers[index].call("/flush_cache?timeout=60")
            replies[index] = servers[index].complete_together(prompts, tokens)
        if len({tuple(reply.text for reply in own) for own in replies}) != 1:
            raise SystemExit("the servers' replies differ")
        yield replies


def print_row(name: str, turns: list[list[float]]) -> None:
    """Each turn has a figure for each server. Those after the first are also given as a share of its."""
    cells = [f"{statistics.median(turn[0] for turn in turns):.1f}"]
    for index in range(1, len(turns[0])):
        shares = [100 * turn[index] / turn[0] for turn in turns]
        spread = f"; {min(shares):.0f} to {max(shares):.0f}" if len(turns) > 1 else ""
        median = statistics.median(turn[index] for turn in turns)
        cells.append(f"{median:.1f} ({statistics.median(shares):.0f}%{spread})")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def measure(servers: list[Server], runs: int) -> None:
    workloads = [
        ("Prefill of 512 tokens, tokens/s", (1, 512, 1), prefill_rate(512)),
        ("Decode, tokens/s", (1, 16, 48), decode_rate),
        (f"{USERS} users, tokens/s", (USERS, 16, 24), overall_rate),
    ]
    list(take_turns(servers, 1, 64, 4, runs=1))
    for name, sizes, rate in workloads:
        print_row(name, [[rate(own) for own in turn] for turn in take_turns(servers, *sizes, runs)])
    print_row("Weights of the largest rank, MB", [[largest_weight_bytes(server) / 1e6 for server in servers]])
    print_row("Its resident memory, MB", [[largest_resident_bytes(server) / 1e6 for server in servers]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--updraft", default=pathlib.Path(__file__).parents[1] / "build" / "updraft")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--mode", action="append", help="flags in place of --tp-size RANKS; may be repeated")
    parser.add_argument("--flags", default="", help="for every server")
    options = parser.parse_args()

    alone = f"--threads {options.ranks * options.threads}"
    modes = [f"{mode} --threads {options.threads}" for mode in options.mode or [f"--tp-size {options.ranks}"]]
    command = [options.updraft, "serve", options.model, "--max-total-tokens", "4096"]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(serve([*command, *shlex.split(f"{flags} {options.flags}")]))
            for flags in [alone, *modes]
        ]
        print(f"| | {' | '.join(f'`{flags}`' for flags in [alone, *modes])} |")
        print("| --- |" + " ---: |" * len(servers))
        measure(servers, options.runs)


if __name__ == "__main__":
    main()
