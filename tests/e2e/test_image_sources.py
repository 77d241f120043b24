"""Where a client may have the server take an image from. Every address here is a mock on the loopback."""

import base64
import concurrent.futures
import contextlib
import http.server
import os
import ssl
import subprocess
import threading
import urllib.parse

import pytest
from harness import failure, run, serve
from image_kit import QWEN_IMAGE, answer, data_uri, encode, image_request, noise, write_model
from serving import SHORT, post, refusal, wait_until

IMAGE = noise(64, 64)
FILE = encode(IMAGE)
MAX_BYTES = 20_000


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        action, _, rest = self.path[1:].partition("/")
        if action == "stall":
            self.connection.recv(1)  # until the server hangs up
            self.server.left.append(self.path)
            return
        if action == "late":
            self.server.go_on.wait(60)
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(action, 200))
        if action in ("to", "loop"):
            self.send_header("Location", urllib.parse.unquote(rest) or self.path)
        if action in ("large", "short"):
            self.send_header("Content-Length", str(MAX_BYTES + (action == "large")))
        if action == "whole":
            self.send_header("Content-Length", str(len(FILE)))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"<html>" if action in ("to", "page") else FILE)
            while action == "endless":
                self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_host(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        host.asked, host.left, host.go_on = [], [], threading.Event()
        host.url = f"{'https' if tls else 'http'}://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def allowed():
    with mock_host() as host:
        yield host


@pytest.fixture
def forbidden():
    with mock_host() as host:
        yield host
    assert host.asked == []


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model("qwen3_vl", tmp_path_factory)


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    root = tmp_path_factory.mktemp("disk")
    for name in ["open/dépôt 1/a b.png", "open-not/a.png", "closed/a.png"]:
        (root / name).parent.mkdir(parents=True)
        (root / name).write_bytes(FILE)
    (root / "open/large.png").write_bytes(FILE * 2)
    (root / "open/inner.png").symlink_to("dépôt 1/a b.png")
    (root / "open/outer.png").symlink_to("../closed/a.png")
    (root / "open/door").symlink_to(root / "closed")
    (root / "alias").symlink_to("open")
    os.mkfifo(root / "open/pipe.png")
    return root


@pytest.fixture(scope="module")
def server(model, allowed, disk):
    hosts = [f"{name}:{allowed.server_port}" for name in ["127.0.0.1", "LocalHost", "images.localhost"]]
    flags = ["--allowed-local-media-path", disk / "alias", "--media-max-bytes", MAX_BYTES]
    with serve(model, "--allowed-media-domains", *hosts, *flags) as server:
        yield server


def request(source):
    return image_request(QWEN_IMAGE, source)


def refused(server, source):
    message = refusal(server, "/generate", request(source))
    assert message.startswith("image_data: ")
    return message


def redirect(host, target):
    return f"{host.url}/to/{urllib.parse.quote(target, safe='')}"


def test_every_source_gives_the_same_answer(server, allowed, disk):
    expected = answer(server, request(data_uri(FILE)))
    assert answer(server, request(data_uri(noise(64, 64, seed=1)))) != expected
    for source in [
        base64.b64encode(FILE).decode(),
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(FILE + b"x").decode().rstrip("="),
        "DATA:image/jpeg;charset=utf-8;BASE64," + base64.b64encode(FILE).decode(),
        [{"url": data_uri(FILE)}],
        f"{allowed.url}/a.png?token=1",
        f"HTTP://localhost:{allowed.server_port}/a.png",
        redirect(allowed, redirect(allowed, "/a.png")),
        f"{disk}/open/dépôt 1/a b.png",
        f"{disk}/closed/../alias/inner.png",
        (disk / "open/dépôt 1/a b.png").as_uri(),
        (disk / "open/dépôt 1/a b.png").as_uri().replace("file://", "file:"),  # as Java writes it
    ]:
        assert answer(server, request(source)) == expected


def test_a_jpeg_in_bare_base64_is_no_path(server):
    file = encode(IMAGE, "JPEG")
    assert answer(server, request(base64.b64encode(file).decode())) == answer(server, request(data_uri(file)))


def test_nothing_is_allowed_without_the_flags(model, forbidden, disk):
    with serve(model) as server:
        assert "--allowed-media-domains" in refused(server, f"{forbidden.url}/a.png")
        assert "--allowed-local-media-path" in refused(server, f"{disk}/open/inner.png")
        assert "--allowed-local-media-path" in refused(server, f"file://{disk}/open/inner.png")


def test_another_host_is_never_asked(server, allowed, forbidden):
    other = f"127.0.0.1:{forbidden.server_port}"
    for url in [f"http://{other}/a.png?key=secret", f"http://127.0.0.1:{allowed.server_port}@{other}/a.png"]:
        for source in [url, redirect(allowed, url)]:
            message = refused(server, source)
            assert f"{other} is not in the server's --allowed-media-domains" in message
            assert "secret" not in message


def test_only_http_is_followed(server, allowed, forbidden, disk):
    assert "HTTP or HTTPS" in refused(server, f"ftp://127.0.0.1:{forbidden.server_port}/a.png")
    assert "after a redirect" in refused(server, redirect(allowed, f"file://{disk}/open/inner.png"))


def test_an_allowed_name_may_not_lead_to_this_machine(server, allowed):
    """libcurl itself takes any name under localhost to be the loopback."""
    assert "loopback" in refused(server, f"http://images.localhost:{allowed.server_port}/by-name.png")
    assert "/by-name.png" not in allowed.asked


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("missing", "status 404"),
        ("loop", "redirects more than 5 times"),
        ("large", "--media-max-bytes"),
        ("endless", "--media-max-bytes"),
        ("short", "cannot download"),
        ("page", "not a PNG, JPEG or WebP file"),
    ],
)
def test_a_bad_download(server, allowed, path, complaint):
    assert complaint in refused(server, f"{allowed.url}/{path}")


def test_https_needs_a_trusted_certificate(model, tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out certificate -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    flags, trust = (
        ["--allowed-media-domains", "127.0.0.1", "localhost"],
        {"SSL_CERT_FILE": str(tmp_path / "certificate")},
    )
    with mock_host(tls) as host, serve(model, *flags, env=trust) as server:
        assert answer(server, request(f"{host.url}/whole")) == answer(server, request(data_uri(FILE)))
        assert "certificate" in refused(server, f"https://localhost:{host.server_port}/whole")


def test_a_silent_host_times_out(model, allowed):
    with serve(model, "--allowed-media-domains", "127.0.0.1", "--media-timeout", 0.1) as server:
        assert "--media-timeout" in refused(server, f"{allowed.url}/stall")


def test_slow_hosts_hold_up_no_text_and_are_left_with_their_clients(model):
    flags = ["--allowed-media-domains", "127.0.0.1", "--media-timeout", 3600]
    with mock_host() as host, serve(model, *flags) as server:
        clients = [post(server, "/generate", request(f"{host.url}/stall")) for _ in range(6)]
        wait_until(lambda: len(host.asked) == 4)
        assert len(server.call("/generate", SHORT)["output_ids"]) == 3
        for client in clients:
            client.close()
        wait_until(lambda: len(host.left) >= 4)


def test_many_downloads_at_once(server, allowed):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda i: answer(server, request(f"{allowed.url}/{i}.png")), range(8)))
    assert answers == answers[:1] * 8


@pytest.mark.parametrize(
    "path",
    [
        "closed/a.png",
        "closed/missing.png",
        "open/missing.png",
        "open-not/a.png",
        "open/../closed/a.png",
        "open/outer.png",
        "open/door/a.png",
        "open/pipe.png",
        "open/dépôt 1",
    ],
)
def test_paths_that_are_not_allowed_all_get_one_answer(server, disk, path):
    for source in [f"{disk}/{path}", (disk / path).as_uri()]:
        assert refused(server, source) == (
            f"image_data: '{disk}/{path}' is not a file in the server's --allowed-local-media-path; "
            "send the image as a data URI"
        )


def test_malformed_sources(server, disk):
    assert "limit of 20000 bytes" in refused(server, f"{disk}/open/large.png")
    assert "not a file in" in refused(server, f"file://{disk}/open/inner.png%00.txt")
    assert "NUL" in refused(server, f"{disk}/open/inner.png\0.txt")
    assert "must begin like" in refused(server, "data:image/png,abc")
    assert "stray character at position 2" in refused(server, "data:image/png;base64,ab*d")
    assert "these 0 bytes" in refused(server, "data:image/png;base64,")
    assert "must be a string" in refused(server, 7)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--allowed-media-domains", "https://example.com"),
        ("--allowed-media-domains", "*.example.com"),
        ("--allowed-local-media-path", "no such folder"),
    ],
)
def test_a_rule_that_could_never_match_stops_the_start(model, flag, value):
    message = failure(run("serve", model, "--port", 0, flag, value))
    assert flag in message and value in message
