"""Many kinds of traffic at once, up to and through shutdown. `make test-races` runs it under
ThreadSanitizer, which ends the server at the first race."""

import concurrent.futures
import contextlib
import http.client
import os
import random
import threading

import pytest
from harness import serve
from requests_kit import IMAGE_REQUESTS, REPORTS, TEXT_REQUESTS, ask, send
from samples import MODELS, flags

CLIENTS = 8
ROUNDS = int(os.environ.get("RACE_ROUNDS", 8))
TIGHT = {"threads": 3, "max-total-tokens": 1024, "max-running-requests": 6, "chunked-prefill-size": 64}
LONG = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 400, "ignore_eos": True, "n": 2}}
PLAIN = {name: TEXT_REQUESTS[name] for name in ["generate-stream", "ebnf", "completion", "tokenize"]}
TEXT = {
    name: request for name, request in TEXT_REQUESTS.items() if name != "generate"
}  # whose ids would clash

CASES = {
    "chat": (MODELS["dense"], TEXT, {}),
    "ngram": (MODELS["dense"], TEXT, {"speculative-algorithm": "NGRAM", "schedule-policy": "lpm"}),
    "eagle3": (MODELS["eagle3"], PLAIN, {}),
    "images": (MODELS["qwen3_vl"], PLAIN | IMAGE_REQUESTS, {}),
}


class Client:
    def __init__(self, port, answers, number):
        self.port, self.answers, self.number, self.dice = port, answers, number, random.Random(number)

    def ask(self):
        request, answer = self.dice.choice(self.answers)
        assert ask(self.port, *request) == answer

    def hang_up_at_once(self):
        send(self.port, *self.dice.choice(self.answers)[0]).close()

    def hang_up_in_mid_stream(self):
        connection = send(self.port, "/generate", LONG | {"stream": True})
        with contextlib.closing(connection), connection.getresponse() as response:
            assert response.status == 200 and response.readline()

    def abort(self):
        rid = f"client{self.number}-{self.dice.random()}"
        with contextlib.closing(send(self.port, "/generate", LONG | {"rid": rid})) as connection:
            assert ask(self.port, "/abort_request", {"rid": rid}).status == 200
            with connection.getresponse() as response:
                assert response.status == 200

    def compile(self):
        regex = f"[a-f]{{{self.dice.randrange(1, 50)}}}x{self.dice.randrange(3)}"
        body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 4, "regex": regex}}
        assert ask(self.port, "/generate", body).status == 200

    def flush(self):
        assert ask(self.port, "/flush_cache").status in (200, 400)

    def look(self):
        assert ask(self.port, self.dice.choice(REPORTS)).status == 200

    def act(self):
        rare = [self.hang_up_at_once, self.hang_up_in_mid_stream, self.abort, self.compile, self.flush]
        self.dice.choice([self.ask] * 4 + [self.look] * 2 + rare)()


@pytest.mark.parametrize("case", CASES)
def test_mixed_traffic(tmp_path, case):
    write, requests, more = CASES[case]
    options = write(tmp_path) | TIGHT | more | {"cpu-level": "portable"}
    words = (options.pop("model-path"), *flags(options), "--enable-metrics", "--log-requests")
    stopping = threading.Event()

    def work(client):
        for _ in range(ROUNDS):
            client.act()

    def work_to_the_end(client):
        with contextlib.suppress(AssertionError, OSError, http.client.HTTPException):
            while True:
                client.act()
                stopping.set()
        stopping.set()

    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool, serve(*words) as server:
        answers = [(request, ask(server.port, *request)) for request in requests.values()]
        assert [answer.error for _, answer in answers if answer.error] == []
        clients = [Client(server.port, answers, number) for number in range(CLIENTS)]
        try:
            list(pool.map(work, clients))
        finally:
            print(server.log()[-6000:])
        pool.map(work_to_the_end, clients)
        stopping.wait()
