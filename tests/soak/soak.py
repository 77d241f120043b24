"""Keeps a server under mixed traffic, and checks its answers, its memory and its pool. See docs/limits.md.

    make soak [ARGS='--minutes 5 --cores 0.5 --page-size 32']

Flags that are not listed here go to the server.
"""

import argparse
import contextlib
import copy
import dataclasses
import pathlib
import re
import statistics
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import tiny_vision
from harness import serve
from serving import descriptor_count, processor_seconds, status_of
from soak_cases import GENERATE, Case, cache_filler, samples_of
from soak_clients import PATIENCE, Client, Crowd

CLIENTS = 64
POOL_TOKENS = 1024  # about four requests' worth
MEMORY_SLACK_KIB = 2048
FILLERS = 1300  # the server keeps 1,024 grammars and as many pictures, and some fillers are alike

MODEL = copy.deepcopy(tiny_vision.MODELS["qwen3_vl"])
MODEL.config["text_config"] |= {"num_hidden_layers": 2, "intermediate_size": 32, "num_attention_heads": 2}
MODEL.config["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": [0]}

PLAIN = ["--threads", 1, "--disable-radix-cache", "--chunked-prefill-size", -1, "--disable-overlap-schedule"]
CROWDED = [
    *("--threads", 1, "--max-total-tokens", POOL_TOKENS, "--chunked-prefill-size", 96, "--audit-kv-pool"),
    *("--client-timeout", 10 * PATIENCE, "--client-min-rate", 1),
    *("--speculative-algorithm", "STANDALONE", "--speculative-fixed-tree", "--speculative-num-steps", 2),
    *("--speculative-eagle-topk", 2, "--speculative-num-draft-tokens", 4),
]

# A run in which one of these never happened has not tested it, and fails.
EVENTS = [
    *(f"{kind} replies" for kind in ("chat", "text", "image", "grammar", "image and grammar", "long")),
    "tokens compared",
    "streams",
    "replies with accepted drafts",
    "replies from a cached prefix",
    "replies after an eviction",
    "replies that were retracted",
    "slow readers that fell behind",
    "samples aborted part-way",
    *(f"disconnects while {stage}" for stage in ("sending", "waiting", "reading")),
    "bad requests",
    "broken HTTP",
]


@dataclasses.dataclass
class Report:
    seen: dict = dataclasses.field(default_factory=dict)
    memory_kib: list = dataclasses.field(default_factory=list)  # at even intervals
    faults: list = dataclasses.field(default_factory=list)


def unseen(seen):
    return [event for event in EVENTS if not seen.get(event)]


def memory_levels(memory_kib):
    """The medians of the middle and last thirds. The first is left for the heap to settle."""
    third = max(len(memory_kib) // 3, 1)
    return statistics.median(memory_kib[-2 * third :][:third]), statistics.median(memory_kib[-third:])


def memory_faults(memory_kib, slack_kib):
    before, after = memory_levels(memory_kib)
    return [f"memory grew from {before:.0f} KiB to {after:.0f} KiB"] if after - before > slack_kib else []


def pool_faults(crowd, patience=PATIENCE // 3):
    """Once the clients have gone, nothing holds a page, and one request can have them all."""
    server = crowd.server
    with server.open(f"/flush_cache?timeout={patience}") as response:
        stats = server.call("/stats")
        held = {name: stats[name] for name in ("running", "waiting", "kv_used_tokens", "kv_cached_tokens")}
        if response.status != 200 or any(held.values()):
            return [f"the pool is not whole: {held}"]
    fields = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    prompt = [i * i % 251 for i in range(POOL_TOKENS - 8)]
    case = Case(
        -1, "text", GENERATE, {"input_ids": prompt, "sampling_params": fields, "return_logprob": True}
    )
    same = samples_of(GENERATE, [server.call(GENERATE, case.body)]) == crowd.answer(case)
    return [] if same else ["a request that fills the pool differs from its solo answer"]


def handles(server):
    return {"descriptors": descriptor_count(server), "threads": status_of(server, "Threads")}


def handle_faults(server, at_rest, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while (now := handles(server)) != at_rest and time.monotonic() < deadline:
        time.sleep(0.01)
    return [] if now == at_rest else [f"the server began with {at_rest}, and has {now}"]


def fill_caches(server):
    """Or, on a slow machine, their filling would pass for a leak. So would their spreading over the
    allocator's arenas, if they were filled by one client."""

    def send(case):
        server.call(case.path, case.body | {"max_tokens": min(case.body["max_tokens"], 40)})

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(send, map(cache_filler, range(FILLERS))))


def keep_busy(crowd, number, may_act, done, faults):
    try:
        client = Client(crowd, number)
        with client.kept:
            while may_act.wait() and not done.is_set():
                client.act()
    except Exception:
        faults.append(traceback.format_exc())
        done.set()


def drive(crowd, report, seconds, overtime, cores, tell):
    """Runs the clients for `seconds`, and up to `overtime` more while some event has yet to happen."""
    may_act, done = threading.Event(), threading.Event()
    threads = [
        threading.Thread(target=keep_busy, args=(crowd, i, may_act, done, report.faults), daemon=True)
        for i in range(CLIENTS)
    ]

    def spent():
        return time.process_time() + processor_seconds(crowd.server) + processor_seconds(crowd.solo)

    start, spent_before, minutes_told = time.monotonic(), spent(), 0
    interval = min(1, seconds / 12)
    for thread in threads:
        thread.start()
    while not done.is_set() and (elapsed := time.monotonic() - start) < seconds + overtime:
        if elapsed >= seconds and not unseen(crowd.seen):
            break
        # The clients rest together and come back together, so that even a gentle run crowds the pool.
        (may_act.clear if cores and spent() - spent_before > cores * elapsed else may_act.set)()
        done.wait(interval)
        report.memory_kib.append(status_of(crowd.server, "RssAnon"))
        if elapsed // 60 > minutes_told:
            minutes_told = elapsed // 60
            tokens = crowd.seen["tokens compared"]
            tell(f"{minutes_told:3.0f} min: {tokens:,} tokens compared, {report.memory_kib[-1]:,} KiB")
    done.set()
    may_act.set()
    while any(thread.is_alive() for thread in threads):  # which may be most of a short run
        time.sleep(interval)
        report.memory_kib.append(status_of(crowd.server, "RssAnon"))


@contextlib.contextmanager
def crowd_of(seed=0, flags=()):
    """A crowded server whose draft is the model itself, and a plain one for the solo answers."""
    with tempfile.TemporaryDirectory() as folder:
        model = MODEL.write(pathlib.Path(folder))
        with (
            serve(model, *PLAIN) as solo,
            serve(model, *CROWDED, "--speculative-draft-model-path", model, *flags) as server,
        ):
            yield Crowd(server, solo, seed)


def soak(crowd, seconds, overtime=0, cores=None, slack_kib=MEMORY_SLACK_KIB, tell=lambda line: None):
    report, server = Report(seen=crowd.seen), crowd.server
    at_rest = handles(server)
    drive(crowd, report, seconds, overtime, cores, tell)
    report.faults += [f"there were no {event}" for event in unseen(report.seen)]
    report.faults += memory_faults(report.memory_kib, slack_kib)
    report.faults += pool_faults(crowd)
    report.faults += handle_faults(server, at_rest)
    report.faults += re.findall(r"\] ((?:warning|error): .*)", server.log())
    return report


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--cores", type=float, help="rest whenever the run has taken more than this share")
    parser.add_argument("--seed", type=int, default=0, help="fixes the requests, but not how they interleave")
    options, flags = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    with crowd_of(options.seed, flags) as crowd:
        fill_caches(crowd.server)
        report = soak(crowd, 60 * options.minutes, cores=options.cores, tell=print)
        for event in EVENTS:
            print(f"{report.seen[event]:12,} {event}")
        print(
            "Memory: {:,.0f} KiB in the middle third, {:,.0f} in the last".format(
                *memory_levels(report.memory_kib)
            )
        )
        print(
            "\n".join(report.faults)
            or "Every reply equals its solo answer, memory is flat, and the pool is whole"
        )
    return 1 if report.faults else 0


if __name__ == "__main__":
    sys.exit(main())
