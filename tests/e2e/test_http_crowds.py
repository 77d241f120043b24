"""A good client among many that hold connections and ask nothing.

No client times out here, so one that is served was not served by waiting for that.
"""

import contextlib
import json
import pathlib
import resource
import signal
import threading

import pytest
from harness import serve
from image_kit import QWEN_IMAGE, answer, data_uri, encode, image_request, noise, write_model
from serving import (
    DUMMY,
    LONG,
    SHORT,
    connect,
    descriptor_count,
    post,
    read_response,
    request_bytes,
    tiny_model,
    wait_for_load,
    wait_until,
)

CROWD = 1000
PATIENT = ["--client-timeout", 86400, "--threads", 1]
UPLOAD = b"POST /generate HTTP/1.1\r\nContent-Length: 30000000\r\n\r\n"
OPENINGS = [b"", b"GET /health HTTP/1.1\r\nCookie: ", UPLOAD, request_bytes("/health")]


@pytest.fixture(scope="module", autouse=True)
def room_for_the_crowd():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * CROWD:
        pytest.skip(f"the hard limit on open files is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * CROWD), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), None, vocab_size=256)


def limit_files(server, count):
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (count, count))


def is_open(client):
    client.setblocking(False)
    try:
        while client.recv(4096):
            pass
    except BlockingIOError:
        return True
    except ConnectionError:
        pass
    return False


@contextlib.contextmanager
def crowd(server):
    """Clients that are silent, dribble their headers, dribble a body, or sit on after one request."""
    done = threading.Event()

    def dribble(clients):
        while not done.wait(0.1):
            for client in clients:
                with contextlib.suppress(OSError):
                    client.send(b"a")

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(server)) for _ in range(CROWD)]
        for i, client in enumerate(clients):
            with contextlib.suppress(ConnectionError):
                client.sendall(OPENINGS[i % 4])
        dribbler = threading.Thread(target=dribble, args=(clients[1::4] + clients[2::4],))
        dribbler.start()
        stack.callback(dribbler.join)
        stack.callback(done.set)
        yield clients


def output_of(client):
    return json.load(read_response(client))["output_ids"]


@pytest.mark.parametrize("files", [2 * CROWD, 1024, 256])
def test_a_crowd_starves_nobody(model, files):
    with serve(model, *DUMMY, *PATIENT) as server:
        at_rest = descriptor_count(server)
        expected = server.call("/generate", SHORT)["output_ids"]
        limit_files(server, files)
        with post(server, "/generate", LONG) as earlier:
            wait_for_load(server, running=1)
            with crowd(server) as clients, post(server, "/generate", SHORT) as later:
                assert output_of(later) == expected
                assert is_open(earlier)
                closed = sum(not is_open(client) for client in clients)
        assert (closed > 0) == (files <= 1024) == (server.log().count("ulimit -n") > 0)
        assert "cannot accept" not in server.log()
        wait_until(lambda: descriptor_count(server) == at_rest)


def test_a_crowd_leaves_descriptors_for_image_files(tmp_path, tmp_path_factory):
    image = encode(noise(64, 64))
    (tmp_path / "a.png").write_bytes(image)
    with serve(
        write_model("qwen3_vl", tmp_path_factory), *PATIENT, "--allowed-local-media-path", tmp_path
    ) as server:
        expected = answer(server, image_request(QWEN_IMAGE, data_uri(image)))
        limit_files(server, 512)
        with crowd(server):
            assert answer(server, image_request(QWEN_IMAGE, str(tmp_path / "a.png"))) == expected


def test_good_clients_beyond_the_limit_wait_their_turn(model):
    with (
        serve(model, *DUMMY, *PATIENT, "--max-running-requests", 1) as server,
        contextlib.ExitStack() as stack,
    ):
        limit_files(server, 64)
        with post(server, "/generate", LONG):
            wait_for_load(server, running=1)
            # While it is stopped, every request arrives in full, however slow this test is.
            server.process.send_signal(signal.SIGSTOP)
            clients = [stack.enter_context(post(server, "/generate", SHORT)) for _ in range(100)]
            server.process.send_signal(signal.SIGCONT)
            wait_until(lambda: "ulimit -n" in server.log())
        assert [len(output_of(client)) for client in clients] == [3] * 100


def unread_bytes(server):
    """What the kernel holds on the way to the server or from it."""
    rows = [line.split() for line in pathlib.Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ours = [row for row in rows if f"0100007F:{server.port:04X}" in row[1:3] and row[3] == "01"]
    return sum(int(queue, 16) for row in ours for queue in row[4].split(":"))


def test_stalled_uploads_give_way_to_one_that_moves(model):
    piece = 1 << 20
    with (
        serve(model, *DUMMY, *PATIENT, "--client-max-memory", 8 * piece) as server,
        contextlib.ExitStack() as stack,
    ):
        small = stack.enter_context(connect(server))
        small.sendall(request_bytes("/generate", SHORT)[:-1])
        stalled = [stack.enter_context(connect(server)) for _ in range(40)]
        for client in stalled:
            with contextlib.suppress(ConnectionError):
                client.sendall(UPLOAD + bytes(piece))
        wait_until(lambda: unread_bytes(server) == 0)
        wait_until(lambda: sum(map(is_open, stalled)) < 8)
        for _ in range(3):
            server.call("/generate", SHORT | {"padding": "a" * 6 * piece})
        assert sum(map(is_open, stalled)) <= 1
        small.sendall(b"}")
        assert len(output_of(small)) == 3
        assert "--client-max-memory" in server.log()
