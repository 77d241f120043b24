"""Connections, keys, limits, start-up and shutdown."""

import contextlib
import json
import os
import pathlib
import re
import resource
import signal
import socket
import struct
import time

import pytest
from harness import SANITIZED, failure, run, serve
from serving import (
    CONTEXT,
    DUMMY,
    ENDLESS,
    LONG,
    SHORT,
    connect,
    descriptor_count,
    parse_events,
    post,
    read_response,
    read_to_end,
    refusal,
    request_bytes,
    tiny_model,
    wait_for_load,
    wait_until,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), None, vocab_size=256)


@pytest.fixture(scope="module")
def server(model):
    with serve(
        model, *DUMMY, "--log-requests", "--max-running-requests", 1, "--max-queued-requests", 1
    ) as server:
        yield server


# ---- Disconnects ----


def reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def pipeline(client):
    client.sendall(request_bytes("/health"))


def pipeline_much(client):
    client.sendall(request_bytes("/generate", {"text": "a" * 500_000}))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("before_closing", [None, reset, pipeline, pipeline_much])
def test_a_disconnect_ends_the_request(server, streamed, before_closing):
    with post(server, "/generate", LONG | {"stream": streamed}) as client:
        wait_for_load(server, running=1)
        if streamed:
            client.recv(1)
        if before_closing:
            before_closing(client)
        wait_for_load(server, running=1)
    wait_for_load(server, running=0)
    wait_until(lambda: server.call("/get_load")[0]["num_tokens"] == 0)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_disconnect_leaves_the_queue(server, streamed):
    with post(server, "/generate", LONG):
        wait_for_load(server, running=1)
        with post(server, "/generate", LONG | {"stream": streamed}):
            wait_for_load(server, running=1, waiting=1)
            assert "queue" in refusal(server, "/generate", SHORT, 503)
        wait_for_load(server, running=1)
    wait_for_load(server, running=0)


def test_the_queue_takes_all_of_a_batch_or_none(model):
    def batch(count):
        return SHORT | {"input_ids": [[5, 6, 7]] * count, "rid": "again"}

    with serve(model, *DUMMY, "--max-running-requests", 1, "--max-queued-requests", 1) as server:
        assert "room for 2 of the batch's 3 prompts" in refusal(server, "/generate", batch(3), 503)
        assert [reply["meta_info"]["cached_tokens"] for reply in server.call("/generate", batch(2))] == [0, 2]


def test_a_disconnect_while_a_worker_has_the_request(model):
    with serve(model, *DUMMY, "--log-requests") as server:
        for _ in range(8):
            post(server, "/generate", LONG | {"padding": [0] * 20_000}).close()
        wait_until(lambda: server.log().count("disconnected") == 8)
        wait_for_load(server, running=0)


def test_endless_input_during_a_request_drops_the_connection(server):
    with post(server, "/generate", LONG) as client:
        wait_for_load(server, running=1)
        with pytest.raises(ConnectionError):
            client.sendall(bytes(128 << 20))
        wait_for_load(server, running=0)


# ---- HTTP ----


def test_pipelined_requests_are_answered_in_order(server):
    with connect(server) as client:
        requests = [request_bytes("/generate", SHORT | {"stream": True}), request_bytes("/generate", SHORT)]
        client.sendall(b"".join(requests) + request_bytes("/nowhere", headers="Connection: close\r\n"))
        replies = read_to_end(client)
    assert re.findall(rb"HTTP/1.1 (\d+)|(DONE)", replies) == [
        (b"200", b""),
        (b"", b"DONE"),
        (b"200", b""),
        (b"404", b""),
    ]


def test_a_stream_to_an_http_10_client_ends_by_closing(server):
    with connect(server) as client:
        client.sendall(
            request_bytes("/generate", SHORT | {"stream": True}, "1.0", "Connection: keep-alive\r\n")
        )
        head, body = read_to_end(client).decode().split("\r\n\r\n")
    assert "Content-Length" not in head and len(parse_events(body)[-1]["output_ids"]) == 3


def test_a_chunked_upload_after_100_continue(server):
    data = json.dumps(SHORT).encode()
    with connect(server) as client:
        client.sendall(
            b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
        )
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        client.sendall(b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [data[:9], data[9:], b""]))
        assert len(json.load(read_response(client))["output_ids"]) == 3


@pytest.fixture
def confined_server(model):
    """A server that runs out of memory long before the machine does."""
    options = os.environ.get("ASAN_OPTIONS", "") + ":hard_rss_limit_mb=1536"
    with serve(model, *DUMMY, "--max-total-tokens", CONTEXT, env={"ASAN_OPTIONS": options}) as server:
        if not SANITIZED:
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        yield server


def test_outputs_merge_while_a_client_does_not_read(confined_server):
    server = confined_server
    # The prompt's logprobs make each event 4 MB, so the first few fill the sockets' buffers.
    body = {"input_ids": [5] * 1500, "sampling_params": ENDLESS | {"max_new_tokens": None}, "stream": True}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
    with post(server, "/generate", body) as client:
        client.recv(1, socket.MSG_PEEK)
        lengths = set()

        def has_grown_often():
            (load,) = server.call("/get_load")
            assert load["num_reqs"] == 1, server.log()
            lengths.add(load["num_tokens"])
            return len(lengths) > 12

        wait_until(has_grown_often)
        server.call("/abort_request", {"abort_all": True})
        wait_for_load(server, running=0)
        *events, _, _ = read_response(client).read().split(b"\n\n")
    assert len(events) < 8
    last = json.loads(events[-1].removeprefix(b"data: "))
    assert len(last["meta_info"]["output_top_logprobs"]) == last["meta_info"]["completion_tokens"] >= 12


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"BREW /health HTTP/1.1\r\n\r\n", 501),
        (b"POST /generate HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /generate HTTP/1.1\r\nContent-Length: 1\r\nExpect: more\r\n\r\n", 417),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 65536, 400),
    ],
    ids=["garbage", "http2", "method", "length", "expect", "headers"],
)
def test_broken_http_is_answered_in_json(server, data, status):
    with connect(server) as client:
        client.sendall(data)
        response = read_response(client)
        assert (response.status, response.headers["Content-Type"]) == (status, "application/json")
        assert json.load(response)["code"] == status
    server.call("/health")


def test_the_limit_on_a_body(server):
    assert "32 MiB" in refusal(server, "/generate", bytes((32 << 20) + 1), 413)
    server.call("/generate", json.dumps(SHORT).encode().ljust(32 << 20))


def test_unknown_routes_and_methods(server):
    assert refusal(server, "/no%22where%ff?x=1", status=404).endswith('/no"where\ufffd')
    refusal(server, "/health%00x", status=404)
    assert server.call("/health?probe=1") is None
    with server.open("/generate") as response:
        assert (response.status, response.headers["Allow"]) == (405, "POST, PUT")
    assert "GET" in refusal(server, "/health", status=405, method="DELETE")
    with connect(server) as client:
        client.sendall(b"HEAD /v1/models HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert re.fullmatch(rb"HTTP/1.1 200 OK\r\n(.+\r\n)+\r\n", read_to_end(client))


def test_the_request_log_has_one_line_for_each_entry(server):
    server.call("/generate", SHORT | {"rid": "one\ntwo\x1b%s"})
    refusal(server, "/a%0Ab?token=hidden", status=404)
    wait_until(lambda: "127.0.0.1 GET /a?b: 404 in " in server.log())
    assert "request one?two?%s: 1 prompt tokens, 3 generated\n" in server.log()
    assert "hidden" not in server.log()


# ---- Keys and browsers ----


@pytest.mark.parametrize(
    ("flags", "user_key", "admin_key"),
    [
        (["--api-key", "user-secret"], "user-secret", "user-secret"),
        (["--admin-api-key", "admin-secret"], None, "admin-secret"),
        (["--api-key", "user-secret", "--admin-api-key", "admin-secret"], "user-secret", "admin-secret"),
    ],
)
def test_keys(model, flags, user_key, admin_key):
    routes = [("/server_info", None, user_key), ("/generate", SHORT, user_key)]
    routes += [("/abort_request", {"rid": "a"}, admin_key), ("/health", None, None), ("/ready", None, None)]
    with serve(model, *DUMMY, *flags, "--log-requests", "--log-level", "debug") as server:
        for path, body, needed in routes:
            for key in [None, "user-secret", "admin-secret", "user-secre", "user-secrets", "user-secreT"]:
                with server.open(path, body, {"Authorization": f"bearer {key}"} if key else {}) as response:
                    assert response.status == (200 if needed in (None, key) else 401)
                    assert response.headers["Access-Control-Allow-Origin"] == "*"
                    assert b"-secre" not in response.read()

        asked = {
            "Origin": "http://page.test",
            "Access-Control-Request-Headers": "authorization, content-type",
        }
        with server.open("/generate", headers=asked, method="OPTIONS") as response:
            assert response.status == 200 and "POST" in response.headers["Access-Control-Allow-Methods"]
            assert response.headers["Access-Control-Allow-Headers"] == "authorization, content-type"
        assert "-secre" not in server.log()


# ---- The process ----


def test_a_taken_port_is_one_line(server, model):
    line = failure(run("serve", "--model-path", model, *DUMMY, "--port", server.port))
    assert f"port {server.port}" in line and "--port" in line


def test_ipv6(model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serve(model, *DUMMY, "--host", "::1") as server:
        assert server.url == f"http://[::1]:{server.port}"
        server.call("/health")


def test_an_idle_server_never_wakes(server):
    def switches():
        tasks = pathlib.Path(f"/proc/{server.process.pid}/task").glob("*/status")
        statuses = [task.read_text() for task in tasks]
        return [re.findall(r"State:\s+(\w)|ctxt_switches:\s+(\d+)", status) for status in statuses]

    def stays_asleep():
        before = switches()
        time.sleep(1.1)
        return switches() == before and all(thread[0][0] == "S" for thread in before)

    server.call("/generate", SHORT)
    time.sleep(0.1)
    wait_until(stays_asleep)


def test_running_out_of_descriptors_pauses_accepting(model):
    with serve(model, *DUMMY) as server:
        # So few that they run out before the connections have had their half.
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (descriptor_count(server) + 2,) * 2)
        with contextlib.ExitStack() as stack:
            first, *_ = [stack.enter_context(connect(server)) for _ in range(4)]
            wait_until(lambda: "cannot accept" in server.log())
            # A loop that spun would try again, and say so, at each of these turns.
            for _ in range(200):
                first.sendall(request_bytes("/health"))
                assert read_response(first).read() == b""
            assert server.log().count("ulimit -n") < 100
        server.call("/health")


def test_a_drained_reply_is_whole(model):
    body = SHORT | {"sampling_params": SHORT["sampling_params"] | {"max_new_tokens": 200}}
    with serve(model, *DUMMY, "--max-running-requests", 1) as server:
        expected = server.call("/generate", body)["output_ids"]
        with post(server, "/generate", LONG) as blocker:
            wait_for_load(server, running=1)
            with post(server, "/generate", body) as client:
                wait_for_load(server, running=1, waiting=1)
                server.process.terminate()
                wait_until(lambda: "stopping after 2 open requests" in server.log())
                blocker.close()
                assert json.load(read_response(client))["output_ids"] == expected
        assert server.process.wait(60) == 0, server.log()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_requests_finish(model, number):
    with serve(model, *DUMMY) as server, connect(server), post(server, "/generate", LONG) as client:
        wait_for_load(server, running=1)
        server.process.send_signal(number)
        wait_until(lambda: "stopping after 1 open request" in server.log())
        for path, body in [("/generate", SHORT), ("/health", None), ("/ready", None)]:
            assert "shutting down" in refusal(server, path, body, 503)
        wait_for_load(server, running=1)

        server.call("/abort_request", {"abort_all": True})
        assert json.load(read_response(client))["meta_info"]["finish_reason"]["type"] == "abort"
        assert server.process.wait(60) == 0, server.log()


def test_a_second_signal_aborts(model):
    body = {"prompt": [5], "max_tokens": ENDLESS["max_new_tokens"], "ignore_eos": True, "stream": True}
    with serve(model, *DUMMY) as server, post(server, "/v1/completions", body) as client:
        wait_for_load(server, running=1)
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log())
        server.process.terminate()
        assert (
            parse_events(read_response(client).read().decode())[-1]["choices"][0]["finish_reason"] == "abort"
        )
        assert server.process.wait(60) == 0, server.log()
