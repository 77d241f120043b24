"""Idle and slow clients. The sleeps set a client's pace; nothing here asserts on elapsed time."""

import contextlib
import json
import select
import socket
import time

import pytest
from harness import serve
from serving import (
    DUMMY,
    ENDLESS,
    LONG,
    SHORT,
    connect,
    parse_events,
    post,
    read_response,
    request_bytes,
    tiny_model,
    wait_for_load,
    wait_until,
)

TIMEOUT = 2  # longer than a busy machine keeps a steady client waiting
BEAT = TIMEOUT / 25

# About 16 MB, which is more than the sockets' buffers hold.
BIG = {"input_ids": [5] * 1500, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
BIG_WHOLE = BIG | {"sampling_params": {"max_new_tokens": 1, "n": 4}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), None, vocab_size=256)


@pytest.fixture(scope="module")
def server(model):
    flags = ["--client-timeout", TIMEOUT, "--max-running-requests", 1, "--threads", 1]
    with serve(model, *DUMMY, *flags) as server:
        yield server


def is_closed(client):
    with contextlib.suppress(ConnectionError):
        return client.recv(1) == b""
    return True


def send_in_pieces(client, data, size):
    """Sends a piece at each beat, until the server answers or closes."""
    with contextlib.suppress(ConnectionError):
        for start in range(0, len(data), size):
            client.sendall(data[start : start + size])
            if select.select([client], [], [], BEAT)[0]:
                return


def read_steadily(client):
    """Reads up to 256 KiB at each beat. Returns how many bytes of the reply never came."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)
    response = read_response(client)
    with contextlib.suppress(ConnectionError):
        while response.read(256 << 10):
            time.sleep(BEAT)
    return response.length


def test_silent_clients_are_closed(server):
    with connect(server) as new, connect(server) as inside, connect(server) as between:
        inside.sendall(request_bytes("/generate", SHORT)[:-1])
        between.sendall(request_bytes("/generate", SHORT))
        assert len(json.load(read_response(between))["output_ids"]) == 3
        assert is_closed(new) and is_closed(inside) and is_closed(between)


@pytest.mark.parametrize("at_once", [0, 500_000], ids=["headers", "after a fast start"])
def test_a_trickled_request_is_closed(server, at_once):
    data = request_bytes("/generate", SHORT | {"padding": "a" * at_once})
    with connect(server) as client:
        client.sendall(data[:at_once])
        send_in_pieces(client, data[at_once:], 1)
        assert is_closed(client)


def test_a_steady_upload_may_outlast_the_timeout(server):
    with connect(server) as client:
        send_in_pieces(client, request_bytes("/generate", SHORT | {"padding": "a" * 50_000}), 1000)
        assert read_response(client).status == 200


def test_each_request_of_a_connection_starts_afresh(server):
    with connect(server) as client:
        for _ in range(50):
            client.sendall(request_bytes("/health"))
            assert read_response(client).read() == b""
            time.sleep(BEAT)


def test_a_stream_that_is_not_read_is_dropped(server):
    with post(
        server, "/generate", BIG | {"sampling_params": ENDLESS | {"max_new_tokens": None}, "stream": True}
    ) as client:
        client.recv(1)
        wait_for_load(server, running=0)


def test_a_steady_reader_may_outlast_the_timeout(server):
    with post(server, "/generate", BIG_WHOLE) as client:
        assert read_steadily(client) == 0


def test_a_reader_below_the_least_rate_is_dropped(model):
    flags = ["--client-timeout", TIMEOUT, "--client-min-rate", "1G", "--log-requests"]
    with serve(model, *DUMMY, *flags) as server, post(server, "/generate", BIG_WHOLE) as client:
        assert read_steadily(client) > 0
        wait_until(lambda: "/generate: disconnected" in server.log())


def test_waiting_for_the_engine_has_no_limit(server):
    # One client waits for a whole reply, one for a stream's first event, and one between two events.
    sampling = [SHORT["sampling_params"], ENDLESS | {"stream_interval": 1 << 30}]
    paused = {"input_ids": [[5], [6]], "sampling_params": sampling, "stream": True}
    with contextlib.ExitStack() as stack:
        between = stack.enter_context(post(server, "/generate", paused))
        between.recv(1, socket.MSG_PEEK)
        whole = stack.enter_context(post(server, "/generate", LONG))
        first = stack.enter_context(post(server, "/generate", LONG | {"stream": True}))
        wait_for_load(server, running=1, waiting=2)
        time.sleep(2.5 * TIMEOUT)
        server.call("/abort_request", {"abort_all": True})
        responses = [read_response(client).read().decode() for client in (whole, first, between)]
    replies = [json.loads(responses[0]), *(parse_events(text)[-1] for text in responses[1:])]
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies] == ["abort"] * 3
