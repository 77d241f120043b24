"""The ways in which the soak's clients behave. Each checks what it gets, and counts what it saw happen."""

import collections
import contextlib
import itertools
import json
import random
import socket
import struct
import threading
import time

from serving import read_response, request_bytes
from soak_cases import BAD_REQUESTS, GENERATE, case, long_case, objects_of, samples_of

PATIENCE = 600  # seconds; a busy machine may stop everything for minutes
CASES_IN_USE = 48
USES_OF_A_CASE = 4
LONG_CASES = 4

SIGNS = {
    "replies that were retracted": "num_retractions",
    "replies with accepted drafts": "spec_num_correct_drafts",
    "replies from a cached prefix": "cached_tokens",
}


class Crowd:
    """What the clients share. The cases in use slide on, so every cache has both hits and new entries."""

    def __init__(self, server, solo, seed):
        self.server, self.solo = server, solo
        self.first_case = seed << 32
        self.seen = collections.Counter()
        self._turns = itertools.count()
        self._answers = {}
        self._lock, self._solo_lock = threading.Lock(), threading.Lock()

    def count(self, event, times=1):
        with self._lock:
            self.seen[event] += times

    def next_case(self, draw):
        return case(self.first_case + next(self._turns) // USES_OF_A_CASE + draw.randrange(CASES_IN_USE))

    def answer(self, case):
        """From the plain server, which is asked one thing at a time."""
        key = (case.number, case.body.get("top_logprobs_num"))
        if answer := self._answers.get(key):
            return answer
        with self._solo_lock:
            if key not in self._answers:
                with connect(self.solo) as connection:
                    connection.sendall(request_bytes(case.path, case.body))
                    self._answers[key] = samples_of(case.path, read_objects(connection, streamed=False))
            if len(self._answers) > 16 * CASES_IN_USE:
                del self._answers[next(iter(self._answers))]
            return self._answers[key]

    def check(self, case, objects):
        samples, alone = samples_of(case.path, objects), self.answer(case)
        assert samples == alone, f"case {case.number} differs from its solo answer:\n{samples}\n{alone}"
        self.count(f"{case.kind} replies")
        self.count("tokens compared", sum(len(sample["tokens"]) for sample in samples.values()))
        for event, field in SIGNS.items():
            self.count(event, any(item.get("meta_info", {}).get(field) for item in objects))


def connect(server, narrow=False):
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    if narrow:  # or the kernel's buffers would take all that the client leaves unread
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    connection.connect(("127.0.0.1", server.port))
    return connection


def read_objects(connection, streamed):
    with read_response(connection) as response:
        text = response.read()
    assert response.status == 200, text
    return objects_of(text, streamed)


class Client:
    def __init__(self, crowd, number):
        self.crowd = crowd
        self.draw = random.Random(crowd.first_case + number)
        self.kept = connect(crowd.server)
        self.first_act = number

    def send(self, connection, case, **fields):
        """A salt keeps a request from the cache, and must change nothing else."""
        salt = self.draw.choice([None, None, None, f"{self.draw.getrandbits(64)}"])
        connection.sendall(request_bytes(case.path, case.body | {"cache_salt": salt} | fields))

    def ask(self):
        case, streamed = self.crowd.next_case(self.draw), self.draw.random() < 0.4
        self.send(self.kept, case, stream=streamed)
        self.crowd.check(case, read_objects(self.kept, streamed))
        self.crowd.count("streams", streamed)

    def ask_again(self):
        """Only eviction can take from the cache what the first request left there."""
        case = self.crowd.next_case(self.draw)
        if case.path != GENERATE or case.body["logprob_start_len"] == 0:
            return
        for _ in range(2):
            self.send(self.kept, case, cache_salt=None)
            objects = read_objects(self.kept, streamed=False)
            self.crowd.check(case, objects)
        meta = objects[0]["meta_info"]
        self.crowd.count("replies after an eviction", meta["cached_tokens"] < meta["prompt_tokens"] - 1)

    def ask_for_more_than_the_pool(self):
        case = long_case(self.draw.randrange(LONG_CASES), tokens=280, samples=4, top_logprobs=0)
        self.send(self.kept, case)
        self.crowd.check(case, read_objects(self.kept, streamed=False))

    def read_slowly(self):
        """A stream that backs up in the server goes on with fewer, larger events."""
        case = long_case(self.draw.randrange(LONG_CASES), tokens=120, samples=1, top_logprobs=16)
        with connect(self.crowd.server, narrow=True) as connection:
            self.send(connection, case, stream=True)
            with read_response(connection) as response:
                text = response.read(100)
                self.ask()  # a pause that grows with the server's load
                for _ in range(4):
                    time.sleep(self.draw.uniform(0, 0.2))
                    text += response.read(2048)
                events = objects_of(text + response.read(), streamed=True)
        self.crowd.check(case, events)
        lengths = [len(event["output_ids"]) for event in events]
        self.crowd.count(
            "slow readers that fell behind", any(b - a > 32 for a, b in itertools.pairwise(lengths))
        )

    def leave(self):
        case = self.crowd.next_case(self.draw)
        stage = self.draw.choice(["while sending", "while waiting", "while reading"])
        data = request_bytes(case.path, case.body | {"stream": stage == "while reading"})
        with connect(self.crowd.server) as connection:
            if self.draw.random() < 0.5:  # by a reset
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(data[: self.draw.randrange(len(data))] if stage == "while sending" else data)
            if stage == "while reading":
                assert connection.recv(12) == b"HTTP/1.1 200"
            time.sleep(self.draw.choice([0, 0.001, 0.02, 0.3]))
        self.crowd.count(f"disconnects {stage}")

    def abort(self):
        """What came before the abort is the start of the solo answer."""
        case, rid = self.crowd.next_case(self.draw), f"{self.draw.getrandbits(64)}"
        with connect(self.crowd.server) as connection:
            self.send(connection, case, stream=True, rid=rid)
            if self.draw.random() < 0.7:
                connection.recv(1, socket.MSG_PEEK)
            self.kept.sendall(request_bytes("/abort_request", {"rid": rid}))
            with read_response(self.kept) as response:
                assert (response.status, response.read()) == (200, b"")
            samples = samples_of(case.path, read_objects(connection, streamed=True))
        for index, alone in self.crowd.answer(case).items():
            sample = samples[index]
            if sample != alone:
                assert "abort" in json.dumps(sample["finish"]), f"case {case.number}:\n{sample}\n{alone}"
                for name in {"tokens", "output_token_logprobs"} & sample.keys():
                    assert sample[name] == alone[name][: len(sample[name])], f"case {case.number}, aborted"
                self.crowd.count("samples aborted part-way", bool(sample["tokens"]))

    def ask_badly(self):
        path, body, status, cause = self.draw.choice(BAD_REQUESTS)
        self.kept.sendall(request_bytes(path, body))
        with read_response(self.kept) as response:
            reply = json.load(response)
        assert response.status == status and cause in reply["message"], (path, cause, reply)
        self.crowd.count("bad requests")

    def garble(self):
        with connect(self.crowd.server) as connection, contextlib.suppress(ConnectionResetError):
            connection.sendall(b"GET /health HTTP/1.1\r\nno colon here\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 400"
            self.crowd.count("broken HTTP")

    def act(self):
        shares = {
            self.ask: 50,
            self.ask_again: 15,
            self.leave: 12,
            self.ask_badly: 12,
            self.abort: 6,
            self.read_slowly: 3,
            self.ask_for_more_than_the_pool: 2,
            self.garble: 2,
        }
        # The first turns go round, so that a short run has every kind.
        acts, first, self.first_act = list(shares), self.first_act, None
        (self.draw.choices(acts, list(shares.values()))[0] if first is None else acts[first % len(acts)])()
