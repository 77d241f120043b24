"""Each allocation fails in turn while a server answers a request, and the same server is then asked again."""

import contextlib
import http.client
import re
import signal
import socket

import pytest
from harness import UPDRAFT
from injection import LIBRARIES, PATIENCE, Fault, Kind, Mode, Subject
from requests_kit import CUT, IMAGE_REQUESTS, REPORTS, TEXT_REQUESTS, Reply, ask, leaves
from samples import MODELS, SMALL, flags
from serving import wait_until


def server(folder, options):
    command = [UPDRAFT, "serve", "--port", 0, "--enable-metrics", *flags(SMALL | options)]
    return Subject(folder, command, libraries=[*LIBRARIES, "libevent_core", "libevent_extra"])


def await_port(subject):
    """None if it has ended instead."""
    wait_until(lambda: "ready on" in subject.log() or subject.has_ended())
    ready = re.search(r"ready on http://\S+:(\d+)", subject.log())
    return ready and int(ready[1])


def stop(subject):
    subject.signal(signal.SIGTERM)
    return subject.finish()


def try_to_ask(port, *request):
    try:
        return ask(port, *request, timeout=PATIENCE)
    except TimeoutError:
        return Reply(0, None, "no reply")
    except (OSError, http.client.HTTPException):
        return CUT


def is_refusal(reply):
    """There may be no memory for the message either."""
    return reply == CUT or (reply.status in (500, 503) and re.search("^$|memory|try again", reply.error))


def flush(port):
    wait_until(lambda: try_to_ask(port, "/flush_cache").status != 400)


def outline(reply):
    """Of a report, whose figures change."""
    if isinstance(reply.body, str):
        return reply.status, re.sub(r"(?m) \S+$", "", reply.body)
    return reply.status, {path for path, _ in leaves(reply.body)}


def sweep(subject, request, essence=lambda reply: reply):
    def is_right(reply):
        return essence(reply) == essence(clean)

    subject.start()
    port = await_port(subject)
    clean = ask(port, *request)
    assert clean.status == 200, clean
    flush(port)
    with subject.recording():
        assert is_right(ask(port, *request))

    for fault in subject.faults():
        flush(port)
        with subject.failing(fault):
            reply = try_to_ask(port, *request)
        if not is_right(again := try_to_ask(port, *request)):
            result = stop(subject)
            subject.report(
                fault, f"then answered {str(again)[:500]}, and ended with {result.status}", result.log
            )
            subject.start()
            port = await_port(subject)
        elif not is_right(reply) and not is_refusal(reply):
            subject.report(fault, f"answered {reply}"[:500])

    result = stop(subject)
    if result.status or result.held:
        subject.complain(f"after {request[0]}, ended with {result.status} and held {result.held}")


@pytest.mark.parametrize(("model", "requests"), [("dense", TEXT_REQUESTS), ("qwen3_vl", IMAGE_REQUESTS)])
def test_requests(tmp_path, model, requests):
    with server(tmp_path, MODELS[model](tmp_path)) as subject:
        for request in requests.values():
            sweep(subject, request)


def test_reports(tmp_path):
    with server(tmp_path, MODELS["ngram"](tmp_path)) as subject:
        for path in REPORTS:
            sweep(subject, (path, None), outline)


def test_a_crowd_comes_while_there_is_no_memory(tmp_path):
    """More clients than the spare memory can hold, some of them idle and some with many headers."""
    request = TEXT_REQUESTS["generate-stream"]
    openings = [b"", b"GET /health HTTP/1.1\r\n\r\n", b"GET / HTTP/1.1\r\n" + b"a: b\r\n c\r\n" * 300, b""]
    with server(tmp_path, MODELS["dense"](tmp_path)) as subject:
        subject.start()
        port = await_port(subject)
        with subject.recording():
            clean = ask(port, *request)
        with contextlib.ExitStack() as crowd, subject.failing(Fault(0, Kind.ALLOCATION, Mode.FAIL_ONWARD)):
            subject.signal(signal.SIGSTOP)  # so that they all come in one turn of its loop
            for opening in openings * 225:
                crowd.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE)).sendall(opening)
            subject.signal(signal.SIGCONT)
            assert is_refusal(try_to_ask(port, *request))
        assert "out of memory for connections" in subject.log()
        assert ask(port, *request) == clean
        result = stop(subject)
        assert (result.status, result.held) == (0, {})


def test_start(tmp_path):
    request = TEXT_REQUESTS["generate-stream"]
    config = tmp_path / "config.yaml"
    config.write_text(
        "served-model-name: m\njson-model-override-args: {rope_theta: 500, architectures: [LlamaForCausalLM]}"
    )
    with server(tmp_path, MODELS["dense"](tmp_path) | {"config": config}) as subject:
        with subject.recording():
            subject.start()
            port = await_port(subject)
        clean = ask(port, *request)
        stop(subject)
        for fault in subject.faults(outside="engine_open"):
            with subject.failing(fault):
                subject.start()
                port = await_port(subject)
            reply = port and try_to_ask(port, *request)
            result = stop(subject) if port else subject.finish()
            if not subject.check_ending(fault, result):
                continue
            if reply != clean if port else not fault.is_named_by(result.log.splitlines()[-1]):
                subject.report(fault, f"answered {reply}" if port else "gave another cause", result.log)
