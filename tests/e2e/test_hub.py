"""Downloads from a mock hub. huggingface_hub is the oracle for the cache's layout."""

import contextlib
import json
import os
import pathlib
import pty
import random
import shutil
import ssl
import subprocess
import threading
import time

import huggingface_hub
import pytest
from harness import tool
from huggingface_hub.utils import WeakFileLock
from mock_hub import Hub, blob_hash, dead_endpoint, running

MODEL, FOLDER = "some-org/Tiny_1.5", "models--some-org--Tiny_1.5"
TOKEN = "hf_madeUpForTheseTests"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DATA = random.Random(0).randbytes(300_000)
HASH = blob_hash(WEIGHTS, DATA)

CONFIG = {"config.json": b'{"a": 1}', "generation_config.json": b'{"b": 2}'}
TOKENIZER = {
    "tokenizer.json": b'{"c": 3}',
    "tokenizer_config.json": b"{}",
    "special_tokens_map.json": b"{}",  # one blob under two names
    "chat_template.jinja": b"",
    "additional_chat_templates/outil é #1?.jinja": b"{{ tools }}",
}
NEEDED = CONFIG | TOKENIZER | {WEIGHTS: DATA}
SPARE = {
    "README.md": b"read me",
    "pytorch_model.bin": b"pickle",
    "consolidated.safetensors": b"the same weights again",
    "onnx/config.json": b"{ }",
}
WANT_CONFIG, WANT_TOKENIZER, WANT_WEIGHTS = 1, 2, 4
INVALID, UNSUPPORTED, NOT_FOUND, CORRUPT, IO = range(1, 6)
LOG_WARNING, LOG_SILENT = 2, 4


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)


@pytest.fixture
def hub():
    with running(Hub(MODEL)) as hub:
        hub.publish(NEEDED | SPARE)
        yield hub


class User:
    """Runs hub_locate, or huggingface_hub, on one cache."""

    def __init__(self, hub, cache):
        self.cache, self.repo = cache, cache / FOLDER
        self.partial = self.repo / "blobs" / f"{HASH}.incomplete"
        self.settings = {"endpoint": hub.url, "cache_dir": cache}
        self.oracle = {"endpoint": hub.url, "cache_dir": cache, "token": False}

    def start(self, model=MODEL, stderr=subprocess.PIPE, prefix=(), **settings):
        words = [f"{name}={value}" for name, value in (self.settings | settings).items() if value is not None]
        command = [*prefix, tool("hub_locate"), model, *words]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, encoding="utf-8")

    def finish(self, process, code=0):
        try:
            output, self.log = process.communicate(timeout=120)
        finally:
            process.kill()
        assert process.returncode == code, (output, self.log)
        assert all(line.startswith("[") for line in (self.log or "").splitlines()), self.log
        assert TOKEN not in output + (self.log or "")
        (line,) = output.splitlines()
        return line

    def locate(self, *arguments, **settings):
        return pathlib.Path(self.finish(self.start(*arguments, **settings)))

    def fails(self, status, *parts, **settings):
        line = self.finish(self.start(**settings), 1)
        assert line.startswith(f"{status} ") and all(part in line for part in parts), line
        return line


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path / "caché with spaces" / "hub")


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()
    }


def layout(cache):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return json.loads(path.read_text()) if path.parent.name == "trees" else path.read_bytes()

    return {
        path.relative_to(cache): describe(path) for path in (cache / FOLDER).rglob("*") if not path.is_dir()
    }


def sharded(*names):
    index = json.dumps({"weight_map": {f"tensor.{i}": name for i, name in enumerate(names * 2)}}).encode()
    return {INDEX: index} | {name: name.encode() for name in names}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def answer(status, body=b"", **headers):
    return lambda handler: handler.reply(status, body, {k.replace("_", "-"): v for k, v in headers.items()})


def cut_after(count):
    return lambda handler: handler.reply_file(DATA, cut=count)


def redirect_to(base):
    return lambda handler: handler.reply(
        302, b"moved", {"Location": f"{base}{handler.path}?signature=private"}
    )


# ---- Folders and names ----


def test_a_folder_is_used_as_it_is(hub, user, tmp_path, monkeypatch):
    (tmp_path / MODEL).mkdir(parents=True)
    (tmp_path / "link").symlink_to(MODEL)
    monkeypatch.chdir(tmp_path)
    for name in (MODEL, "link", str(tmp_path / MODEL)):
        assert str(user.locate(name, cache_dir=None)) == name
    assert hub.requests == []


@pytest.mark.parametrize(
    "name", ["./a", "../a", "/no/such", "~/a", "a/b/c", "a/b/", "a b", "a--b", "é", "a/-b", ""]
)
def test_a_missing_path_is_not_sent_to_the_hub(hub, user, name):
    user.fails(NOT_FOUND, f'the folder "{name}" does not exist', model=name)
    assert hub.requests == []


def test_other_things_given_as_the_model(hub, user, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path(WEIGHTS).touch()
    user.fails(NOT_FOUND, 'the file "models/m.gguf" does not exist', model="models/m.gguf")
    user.fails(INVALID, f"{WEIGHTS} is a file", model=WEIGHTS)
    user.fails(INVALID, "web address", "ORG/NAME", model=f"{hub.url}/{MODEL}")
    assert hub.requests == []


def test_bad_settings(hub, user):
    user.fails(INVALID, "--revision", revision="../../elsewhere")
    user.fails(INVALID, "--download-dir", cache_dir=None)
    user.fails(INVALID, "longer than", cache_dir=user.cache / ("x" * 5000))
    user.fails(INVALID, "HF_ENDPOINT", endpoint=hub.url.removeprefix("http://"))
    user.fails(INVALID, "HF_TOKEN", token=f"{TOKEN}\r\nX-Other: 1")
    assert hub.requests == []


def test_an_id_without_an_organization(hub, user):
    hub.model = "gpt2"
    assert user.locate("gpt2", endpoint=hub.url + "/").parents[1].name == "models--gpt2"


# ---- What is downloaded ----


@pytest.mark.parametrize(
    "wanted, files",
    [(7, NEEDED), (WANT_CONFIG, CONFIG), (WANT_TOKENIZER, TOKENIZER), (WANT_WEIGHTS, {WEIGHTS: DATA})],
)
def test_only_the_wanted_files(hub, user, wanted, files):
    assert contents(user.locate(wanted=wanted)) == files
    assert len(hub.downloads()) == len({data for data in files.values() if data})


def test_groups_are_added_to_a_snapshot(hub, user):
    user.locate(wanted=WANT_CONFIG | WANT_TOKENIZER)
    hub.requests.clear()
    assert contents(user.locate()) == NEEDED
    assert hub.downloads() == [WEIGHTS]


def test_only_the_shards_in_the_index(hub, user):
    shards = sharded("a.safetensors", "more/deep/b.safetensors")
    hub.publish(CONFIG | SPARE | shards)
    assert contents(user.locate()) == CONFIG | shards
    hub.requests.clear()
    user.locate()
    assert hub.requests == []


@pytest.mark.parametrize(
    "weights",
    [
        {"pytorch_model.bin": b"pickle"},
        {"pytorch_model.bin.index.json": b'{"weight_map": {"w": "part.bin"}}', "part.bin": b"pickle"},
    ],
)
def test_pickles_when_there_is_nothing_else(hub, user, weights):
    hub.publish(CONFIG | weights | {"training_args.bin": b"another pickle"})
    assert contents(user.locate()) == CONFIG | weights


def test_a_model_need_not_have_a_tokenizer(hub, user):
    hub.publish(CONFIG)
    assert contents(user.locate(wanted=WANT_TOKENIZER)) == {}
    assert user.locate(wanted=WANT_TOKENIZER, offline=1).is_dir()


@pytest.mark.parametrize(
    "files, status, part",
    [
        (CONFIG | {"model.pt": b"x"}, UNSUPPORTED, "model.pt is a PyTorch pickle"),
        (CONFIG, NOT_FOUND, "--load-format dummy"),
        ({WEIGHTS: DATA}, NOT_FOUND, "no config.json"),
        (CONFIG | {INDEX: sharded("gone.safetensors")[INDEX]}, NOT_FOUND, "no gone.safetensors"),
        (CONFIG | {INDEX: sharded("../up.safetensors")[INDEX]}, CORRUPT, "inside the model's folder"),
    ],
)
def test_a_model_that_cannot_load_is_not_downloaded(hub, user, files, status, part):
    hub.publish(files)
    user.fails(status, MODEL, part)
    assert set(hub.downloads()) <= {INDEX}


def test_pages_of_the_listing_come_from_the_endpoint(hub, user):
    with running(Hub(MODEL)) as original:
        hub.page_size, hub.link_base = 3, original.url
        assert contents(user.locate()) == NEEDED
        assert original.requests == []


def test_revisions(hub, user):
    changed = NEEDED | {"config.json": b"{  }"}
    commit = hub.publish(changed, "refs/pr/7")
    assert contents(user.locate(revision=commit)) == changed
    assert not (user.repo / "refs").exists()
    assert user.locate(revision="refs/pr/7").name == commit
    assert contents(user.locate()) == NEEDED
    assert contents(user.repo / "refs") == {"refs/pr/7": commit.encode(), "main": hub.refs["main"].encode()}
    assert hub.downloads().count(WEIGHTS) == 1


# ---- The cache ----


def test_the_layout_is_that_of_huggingface_hub(hub, user, tmp_path):
    folder = user.locate()
    theirs = tmp_path / "theirs"
    huggingface_hub.snapshot_download(
        MODEL, ignore_patterns=list(SPARE), **user.oracle | {"cache_dir": theirs}
    )
    assert layout(user.cache) == layout(theirs)

    scan = huggingface_hub.scan_cache_dir(user.cache)
    assert scan.warnings == [] and [set(repo.refs) for repo in scan.repos] == [{"main"}]
    hub.requests.clear()
    for offline in (True, False):
        found = huggingface_hub.snapshot_download(
            MODEL, ignore_patterns=list(SPARE), local_files_only=offline, **user.oracle
        )
        assert found == str(folder)
    assert hub.downloads() == []


def test_a_snapshot_of_huggingface_hub_costs_no_request(hub, user):
    folder = huggingface_hub.snapshot_download(MODEL, **user.oracle)
    hub.requests.clear()
    assert str(user.locate()) == folder
    assert hub.requests == [] and user.log == ""


def test_files_fetched_one_by_one_cost_one_request_once(hub, user):
    for name in NEEDED:
        huggingface_hub.hf_hub_download(MODEL, name, **user.oracle)
    assert not (user.repo / "trees").exists()
    hub.requests.clear()
    for _ in range(2):
        assert contents(user.locate()) == NEEDED
    assert len(hub.requests) == 1


def test_a_snapshot_without_a_listing(hub, user):
    folder = user.locate()
    shutil.rmtree(user.repo / "trees")
    (folder / "generation_config.json").unlink()
    for silent in (False, True):
        with dead_endpoint(silent) as endpoint:
            assert user.locate(endpoint=endpoint) == folder
            assert "without knowing that it is complete" in user.log
    assert user.locate(offline=1) == folder
    assert contents(user.locate()) == NEEDED

    shutil.rmtree(user.repo / "trees")
    (user.repo / "blobs" / HASH).unlink()
    user.fails(NOT_FOUND, f"lacks {WEIGHTS}", offline=1)


def test_a_cached_model_changes_only_when_updated(hub, user):
    old = user.locate()
    changed = NEEDED | {"config.json": b"{  }"}
    hub.publish(changed)
    hub.requests.clear()
    assert user.locate() == old and hub.requests == []

    (user.repo / "refs" / "main").unlink()
    assert contents(user.locate()) == changed
    assert hub.downloads() == ["config.json"]

    commit = hub.publish(NEEDED | {"config.json": b"{   }"})
    huggingface_hub.snapshot_download(MODEL, **user.oracle)
    assert user.locate().name == commit


def test_a_failed_download_leaves_the_old_snapshot_in_use(hub, user):
    old = user.locate(wanted=WANT_CONFIG)
    hub.publish(NEEDED)
    hub.faults[WEIGHTS] = [answer(403)]
    user.fails(NOT_FOUND)
    assert user.locate(wanted=WANT_CONFIG, offline=1) == old


def test_offline(hub, user):
    user.fails(NOT_FOUND, MODEL, "HF_HUB_OFFLINE", "no copy of revision main", offline=1)
    assert hub.requests == [] and not user.cache.exists()
    folder = user.locate(wanted=WANT_CONFIG | WANT_TOKENIZER)
    hub.requests.clear()
    assert user.locate(wanted=WANT_CONFIG, offline=1) == folder
    user.fails(NOT_FOUND, "HF_HUB_OFFLINE", f"lacks {WEIGHTS}", offline=1)
    assert hub.requests == []


def test_damage_is_repaired_and_edits_are_kept(user):
    folder = user.locate()
    (folder / "config.json").write_bytes(b'{"edited": true}')
    os.truncate(folder / WEIGHTS, 1000)
    (folder / "tokenizer.json").resolve().unlink()
    assert contents(user.locate()) == NEEDED | {"config.json": b'{"edited": true}'}

    (user.repo / "refs" / "main").write_text("../../..")
    (user.repo / "trees" / f"{folder.name}.json").write_text('{"format_version": 1, "files": {"a": 1}}')
    assert user.locate() == folder


# ---- Bad connections ----


def test_cut_connections_resume(hub, user):
    hub.faults["/tree/"] = [lambda handler: handler.reply(200, b"[" * 9000, cut=5000)]
    hub.faults[WEIGHTS] = [cut_after(1000)] * 8  # more than the retries allowed without progress
    assert contents(user.locate()) == NEEDED
    assert hub.ranges(WEIGHTS) == [None] + [f"bytes={n}000-" for n in range(1, 9)]


@pytest.mark.parametrize(
    "fault",
    [
        lambda handler: handler.reply(200, DATA),
        lambda handler: handler.reply(200, DATA, cut=500),
        lambda handler: handler.reply(200, DATA[:5000], {"Content-Length": None}),
        lambda handler: handler.reply(206, DATA[10:], {"Content-Range": "bytes 10-299999/300000"}),
        lambda handler: handler.reply(206, DATA[1000:2000], {"Content-Range": "bytes 1000-1999/300000"}),
    ],
    ids=["ignored", "ignored and cut", "no length", "earlier start", "short range"],
)
def test_servers_that_treat_ranges_their_own_way(hub, user, fault):
    hub.faults[WEIGHTS] = [cut_after(1000), fault]
    assert contents(user.locate()) == NEEDED
    assert "damaged" not in user.log


@pytest.mark.parametrize(
    "left, ranges",
    [
        (DATA[:777], ["bytes=777-"]),
        (DATA, []),
        (b"wrong", ["bytes=5-", None]),
        (DATA + b"!", [None]),
    ],
    ids=["start", "all", "wrong", "too long"],
)
def test_what_an_earlier_run_left(hub, user, left, ranges):
    user.partial.parent.mkdir(parents=True)
    user.partial.write_bytes(left)
    assert contents(user.locate()) == NEEDED
    assert hub.ranges(WEIGHTS) == ranges and not user.partial.exists()


def test_a_killed_download_resumes(hub, user):
    killed = threading.Event()
    hub.faults[WEIGHTS] = [lambda handler: handler.reply_file(DATA, cut=4096, pause=lambda: killed.wait(60))]
    with user.start() as process:
        try:
            wait_until(lambda: user.partial.exists() and user.partial.stat().st_size == 4096)
        finally:
            process.kill()
    killed.set()
    assert contents(user.locate()) == NEEDED
    assert hub.ranges(WEIGHTS) == [None, "bytes=4096-"]


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_wrong_hash_never_gets_the_name(hub, user, name):
    hub.faults[name] = [answer(200, NEEDED[name][::-1])] * 2
    user.fails(CORRUPT, name, blob_hash(name, NEEDED[name]))
    assert list(user.repo.glob(f"blobs/{blob_hash(name, NEEDED[name])}*")) == []
    assert contents(user.locate()) == NEEDED


@pytest.mark.parametrize(
    "fault, part",
    [
        (answer(200, b"<html>Sign in</html>"), "offers 20 bytes"),
        (answer(206, DATA[2000:], Content_Range="bytes 2000-299999/300000"), "not asked for"),
    ],
    ids=["other page", "later start"],
)
def test_a_wrong_reply_spares_the_partial_file(hub, user, fault, part):
    hub.faults[WEIGHTS] = [cut_after(1000), fault]
    user.fails(IO, WEIGHTS, part)
    assert user.partial.read_bytes() == DATA[:1000]


def test_a_body_longer_than_the_file(hub, user):
    hub.faults[WEIGHTS] = [answer(200, DATA + b"!", Content_Length=None)] * 2
    user.fails(CORRUPT, "more than 300000 bytes")


def test_a_busy_hub_is_tried_again_but_not_for_ever(hub, user):
    hub.faults["/revision/"] = [answer(429, Retry_After=0)] * 100
    user.fails(IO, "429", "HF_TOKEN")
    assert len(hub.requests) == 7
    hub.faults = {"/revision/": [answer(503)], WEIGHTS: [answer(500, b"oops"), answer(429, Retry_After=0)]}
    assert contents(user.locate()) == NEEDED


def test_unreachable(user):
    with dead_endpoint() as endpoint:
        with_password = endpoint.replace("//", f"//me:{TOKEN}@")
        user.fails(IO, MODEL, f"cannot reach {endpoint}", "HF_ENDPOINT", endpoint=with_password)


# ---- Refusals and lies ----


def test_unknown_model_and_revision(hub, user):
    user.fails(NOT_FOUND, "some-org/typo", "no such folder", "HF_TOKEN", model="some-org/typo")
    user.fails(NOT_FOUND, '"v9"', "--revision", revision="v9")
    user.fails(NOT_FOUND, "--revision", revision="0" * 40)
    assert len(hub.requests) == 3 and not user.cache.exists()


def test_gated_and_unauthorized(hub, user):
    hub.faults["/revision/"] = [answer(401, TOKEN.encode(), X_Error_Message=f"bad token {TOKEN}")]
    user.fails(NOT_FOUND, "refuses access", "HF_TOKEN", token=TOKEN)
    hub.listed_as[WEIGHTS] = {"lfs": {"oid": "*" * 64, "size": len(DATA)}}
    user.fails(NOT_FOUND, "gated", f"{hub.url}/{MODEL}", "HF_TOKEN")
    hub.listed_as.clear()
    hub.faults["/resolve/"] = [answer(403, X_Error_Code="GatedRepo")]
    user.fails(NOT_FOUND, "gated", "HF_TOKEN", token=TOKEN)
    assert contents(user.locate(token=TOKEN)) == NEEDED


def test_the_token_goes_only_to_the_endpoint(hub, user):
    with running(Hub(MODEL)) as storage:
        storage.publish(NEEDED | SPARE)
        storage.faults[WEIGHTS] = [cut_after(1000), answer(403)]
        hub.faults = {"/revision/": [redirect_to("")], WEIGHTS: [redirect_to(storage.url)] * 3}
        assert "signature" not in user.fails(IO, f"{storage.url} answered with HTTP status 403", token=TOKEN)
        assert contents(user.locate(token=TOKEN)) == NEEDED
    assert {request.headers["Authorization"] for request in hub.requests} == {f"Bearer {TOKEN}"}
    assert [request.headers["Range"] for request in storage.requests] == [None, "bytes=1000-", "bytes=1000-"]
    assert not any(TOKEN in str(request.headers) for request in storage.requests)


def test_bad_redirects(hub, user, tmp_path):
    hub.faults["/revision/"] = [redirect_to("")] * 11
    user.fails(IO, "redirects more than 10 times")
    (tmp_path / "local").write_bytes(DATA)
    hub.faults[WEIGHTS] = [answer(302, Location=(tmp_path / "local").as_uri())]
    user.fails(IO, "not HTTP or HTTPS")


@pytest.mark.parametrize(
    "fields",
    [
        {"path": "additional_chat_templates/../../../../../out.jinja"},
        {"path": "/out.safetensors"},
        {"path": "a//b"},
        {"path": None},
        {"lfs": {"oid": "../../../out"}},
        {"lfs": None, "oid": "../" * 13 + "x"},
        {"lfs": None, "oid": None},
        {"size": -1},
        {"size": "1"},
    ],
    ids=str,
)
def test_a_bad_listing_writes_nothing(hub, user, tmp_path, fields):
    hub.listed_as[WEIGHTS] = fields
    user.fails(CORRUPT, "HF_ENDPOINT")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "route, body",
    [("/revision/", b"<html>"), ("/revision/", b""), ("/revision/", b'{"sha": "../.."}'), ("/tree/", b"{}")],
)
def test_an_endpoint_that_is_no_hub(hub, user, tmp_path, route, body):
    hub.faults[route] = [answer(200, body)]
    user.fails(CORRUPT, "HF_ENDPOINT")
    assert list(tmp_path.iterdir()) == []


def test_tls(hub, user, tmp_path):
    def certify(name, *options):
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem"
        command = ["openssl", "req", "-x509", "-subj", f"/CN={name}", *key.split(), *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    certify("ca")
    certify("hub", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    (tmp_path / "trusted").mkdir()
    shutil.copy(tmp_path / "ca.pem", tmp_path / "trusted")
    subprocess.run(["openssl", "rehash", tmp_path / "trusted"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "hub.pem", tmp_path / "hub.key")

    with running(Hub(MODEL, context)) as secure:
        secure.publish(NEEDED | SPARE)
        user.settings["endpoint"] = secure.url
        user.fails(IO, "certificate", "SSL_CERT_FILE", token=TOKEN)
        user.fails(IO, "absent.pem", "SSL_CERT_FILE", ca_file=tmp_path / "absent.pem")
        assert secure.requests == []
        assert contents(user.locate(wanted=WANT_CONFIG, ca_dir=tmp_path / "trusted")) == CONFIG
        secure.faults[WEIGHTS] = [redirect_to(hub.url)]
        user.fails(IO, "not HTTPS", ca_file=tmp_path / "ca.pem")
        assert hub.requests == []
        assert contents(user.locate(ca_file=tmp_path / "ca.pem")) == NEEDED


# ---- The disk, and other processes ----


def test_too_little_space_is_found_before_downloading(hub, user):
    hub.listed_as[WEIGHTS] = {"size": 4 * 10**18}
    user.fails(IO, "needs 4.0 EB", "free some space", "--download-dir")
    assert hub.downloads() == []


def test_a_failed_write_keeps_what_was_written(hub, user):
    limit = ["bash", "-c", 'trap "" XFSZ; ulimit -f 100; exec "$@"', "bash"]
    user.fails(IO, f"cannot write {user.partial}", "--download-dir", prefix=limit)
    assert contents(user.locate()) == NEEDED
    assert hub.ranges(WEIGHTS) == [None, "bytes=102400-"]


def test_a_cache_that_cannot_be_created(user, tmp_path):
    (tmp_path / "file").touch()
    user.fails(IO, "cannot write", "--download-dir", cache_dir=tmp_path / "file" / "hub")


def start_and_see_it_wait(user, log_path):
    with log_path.open("w") as log:
        process = user.start(stderr=log)
    wait_until(lambda: f"waiting for another process to download {WEIGHTS}" in log_path.read_text())
    return process


def test_two_processes_download_once(hub, user, tmp_path):
    release = threading.Event()
    hub.faults[WEIGHTS] = [lambda handler: handler.reply_file(DATA, cut=4096, pause=lambda: release.wait(60))]
    first = user.start()
    wait_until(lambda: WEIGHTS in hub.downloads())
    second = start_and_see_it_wait(user, tmp_path / "log")
    release.set()
    folder = user.finish(first)
    assert user.finish(second) == folder and contents(pathlib.Path(folder)) == NEEDED
    assert hub.downloads().count(WEIGHTS) == 1


def test_two_processes_on_a_file_system_without_locks(hub, user):
    release = threading.Event()
    hub.faults[WEIGHTS] = [lambda handler: handler.reply_file(DATA, cut=4096, pause=lambda: release.wait(60))]
    first = user.start(locks=0)
    wait_until(lambda: user.partial.exists() and user.partial.stat().st_size == 4096)
    folder = user.locate(locks=0)
    release.set()
    assert user.finish(first) == str(folder) and contents(folder) == NEEDED
    assert hub.ranges(WEIGHTS) == [None, "bytes=4096-"]


def test_a_file_system_without_links(hub, user):
    folder = user.locate(links=0)
    assert contents(folder) == NEEDED and not (folder / WEIGHTS).is_symlink()
    assert user.locate(links=0, offline=1) == folder


def test_the_lock_of_huggingface_hub_is_respected(hub, user, tmp_path):
    lock = user.cache / ".locks" / FOLDER / f"{HASH}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        process = start_and_see_it_wait(user, tmp_path / "log")
        (user.repo / "blobs" / HASH).write_bytes(DATA)
    assert contents(pathlib.Path(user.finish(process))) == NEEDED
    assert WEIGHTS not in hub.downloads()


# ---- Progress ----


def test_progress_in_a_log(user, tmp_path):
    user.locate()
    assert f"downloading 300.0 kB of {MODEL}" in user.log
    user.locate(cache_dir=tmp_path / "second", log=LOG_WARNING)
    assert user.log == ""


def terminal_output(user, **settings):
    screen, terminal = pty.openpty()
    process = user.start(stderr=terminal, **settings)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as reader, contextlib.suppress(OSError):  # which is how a terminal ends
        while chunk := reader.read(4096):
            shown += chunk
    user.finish(process)
    return shown.decode()


def test_progress_on_a_terminal(hub, user, tmp_path):
    hub.publish(NEEDED | {"additional_chat_templates/\x1b[2J.jinja": b"clears the screen"})
    hub.faults[WEIGHTS] = [lambda handler: (time.sleep(0.15), handler.reply_file(DATA))]
    shown = terminal_output(user, log=LOG_WARNING)
    assert shown.count(f"\rdownloading {WEIGHTS}: ") >= 2 and "% of 300.0 kB, " in shown
    assert shown.endswith("\r\x1b[K") and "\n" not in shown and "\x1b[2J" not in shown
    assert terminal_output(user, cache_dir=tmp_path / "second", log=LOG_SILENT) == ""
