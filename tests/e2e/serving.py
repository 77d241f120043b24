"""Tiny models and raw clients for the tests of the HTTP server."""

import http.client
import itertools
import json
import os
import pathlib
import re
import socket
import time

import numpy as np
import safetensors.numpy

VOCAB_SIZE = 49152
END_TOKEN = 2
CONTEXT = 1 << 18
WIDTH = 32

# Would run for many minutes, so a test that sees it end has ended it.
ENDLESS = {"max_new_tokens": CONTEXT - 100, "ignore_eos": True}

DUMMY = ["--load-format", "dummy"]
SHORT = {"input_ids": [5], "sampling_params": {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}}
LONG = {"input_ids": [5], "sampling_params": ENDLESS}


def tiny_model(folder, smollm2, **config):
    """A one-layer Llama for --load-format dummy, with SmolLM2's tokenizer unless `smollm2` is None."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "eos_token_id": END_TOKEN,
    } | config
    (folder / "config.json").write_text(json.dumps(config))
    for name in ["tokenizer.json", "tokenizer_config.json"] if smollm2 else []:
        (folder / name).symlink_to(smollm2 / name)
    return folder


def write_head_only(folder, embedding, head):
    """The weights of a tiny_model whose layer adds nothing."""
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(WIDTH, np.float32)}
    for name in ["input_layernorm", "post_attention_layernorm"]:
        weights[f"model.layers.0.{name}"] = np.ones(WIDTH, np.float32)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH), np.float32)
    safetensors.numpy.save_file({f"{k}.weight": v for k, v in weights.items()}, folder / "model.safetensors")


def scripted_model(folder, smollm2, scripts, poison=()):
    """A real checkpoint that follows each token of a script with the next one.

    A token's embedding is a random code, and so is the head's row for its successor.
    The logits after a token of `poison` overflow.
    """
    steps = [step for script in scripts for step in itertools.pairwise(script)]
    assert len({token for token, _ in steps}) == len(steps), "a token can have only one successor"
    codes = np.random.default_rng(0).choice([-1.0, 1.0], (len(steps), WIDTH))
    embedding, head = np.zeros((2, VOCAB_SIZE, WIDTH), np.float32)
    for code, (token, successor) in zip(codes, steps, strict=True):
        embedding[token] = code
        head[successor] += code
    assert all((head @ embedding[token]).argmax() == successor for token, successor in steps)
    if poison:
        embedding[:, -1], head[:, -1] = 0, 3e38
        embedding[list(poison)] = np.eye(WIDTH)[-1]

    write_head_only(folder, embedding, head)
    return tiny_model(folder, smollm2)


def parse_events(text):
    """The objects of a whole stream, which must be nothing but one-line events and a last [DONE]."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and len(event.splitlines()) == 1 for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def stream(server, path, body):
    with server.open(path, body | {"stream": True}) as response:
        text = response.read().decode()
        assert response.status == 200, text
        assert response.headers.get_content_type() == "text/event-stream"
    return parse_events(text)


def refusal(server, path, body=None, status=400, **options):
    """The message of an error reply, which must suit both SGLang's clients and OpenAI's."""
    reply = server.call(path, body, status, **options)
    assert reply["object"] == "error" and reply["code"] == status
    assert reply["error"]["message"] == reply["message"]
    return reply["message"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def load_of(server):
    return server.call("/v1/loads")["loads"][0]


def wait_for_load(server, running, waiting=0):
    def reached():
        load = load_of(server)
        return (load["num_running_reqs"], load["num_waiting_reqs"]) == (running, waiting)

    wait_until(reached)


def status_of(server, name):
    """A figure of /proc/PID/status, where sizes are in KiB."""
    status = pathlib.Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"^{name}:\s+(\d+)", status, re.MULTILINE)[1])


def processor_seconds(server):
    fields = pathlib.Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def descriptor_count(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), 60)


def request_bytes(path, body=None, version="1.1", headers=""):
    """A body that is not bytes is sent as JSON."""
    method, body = ("GET", b"") if body is None else ("POST", body)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{method} {path} HTTP/{version}\r\nHost: test\r\nContent-Length: {len(data)}\r\n{headers}\r\n"
    return head.encode() + data


def post(server, path, body):
    """Sends a request, and returns the socket without reading from it."""
    client = connect(server)
    client.sendall(request_bytes(path, body))
    return client


def read_to_end(client):
    with client.makefile("rb") as file:
        return file.read()


def read_response(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response
