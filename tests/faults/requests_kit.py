"""Requests to the server, and their replies without what differs between two runs."""

import dataclasses
import http.client
import json

from image_kit import QWEN_IMAGE, data_uri
from samples import CONSTRAINTS, IMAGES, MESSAGES, SCHEMA, TOOLS

CHAT = "/v1/chat/completions"
SAMPLING = {"max_new_tokens": 6, "sampling_seed": 1, "stop": ["never said"], "stop_regex": "q{9}"}
OPENAI = {"model": "m", "max_tokens": 6, "seed": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CALL = OPENAI | {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required", "max_tokens": 90}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
SAID = '<think>Hm.</think><tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call>'

TEXT_REQUESTS = {
    "generate": (
        "/generate",
        {"text": ["Où est le café ?", "Là"], "sampling_params": SAMPLING, "rid": ["a", "b"]}
        | {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2},
    ),
    "generate-stream": ("/generate", {"input_ids": [5, 6, 7], "sampling_params": SAMPLING, "stream": True}),
    "ebnf": ("/generate", {"text": "a", "sampling_params": SAMPLING | {"ebnf": CONSTRAINTS["ebnf"]}}),
    "completion": ("/v1/completions", OPENAI | {"prompt": "abc", "n": 2, "echo": True, "logprobs": 1}),
    "chat": (CHAT, OPENAI | {"messages": MESSAGES[:1], "logprobs": True, "logit_bias": {"101": 1}}),
    "chat-stream": (CHAT, OPENAI | STREAM | {"messages": MESSAGES[:1], "response_format": FORMAT}),
    "call": (CHAT, CALL),
    "call-stream": (CHAT, CALL | STREAM),
    "tokenize": ("/tokenize", {"prompt": ["abc", "é"]}),
    "detokenize": ("/detokenize", {"tokens": [97, 98]}),
    "parse": ("/parse_function_call", {"text": SAID, "tool_call_parser": "qwen25", "tools": TOOLS}),
    "reasoning": ("/separate_reasoning", {"text": SAID, "reasoning_parser": "qwen3"}),
    "models": ("/v1/models", None),
    "model_info": ("/model_info", None),
    "openapi": ("/openapi.json", None),
}
PICTURE = {"type": "image_url", "image_url": {"url": data_uri(IMAGES["jpg"])}}
IMAGE_REQUESTS = {
    "image": (
        "/generate",
        {"text": QWEN_IMAGE, "image_data": data_uri(IMAGES["png"]), "sampling_params": SAMPLING},
    ),
    "image-chat": (CHAT, OPENAI | {"messages": [{"role": "user", "content": [PICTURE]}]}),
}
REPORTS = ["/server_info", "/v1/loads", "/metrics", "/stats", "/devices", "/health", "/health_generate"]


@dataclasses.dataclass(frozen=True)
class Reply:
    status: int
    body: object
    error: str | None = None


CUT = Reply(0, None, "it broke off")


def _is_passing(key):
    passing = ("id", "created", "cached_tokens", "prompt_tokens_details", "num_retractions")
    return key in passing or key.startswith("spec_") or key.endswith(("latency", "_time", "_ts"))


def _parse(text):
    return json.loads(
        text, object_hook=lambda fields: {k: v for k, v in fields.items() if not _is_passing(k)}
    )


def leaves(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, path)
    elif value is not None:
        yield path, str(value)


def _join(events):
    """Where a stream is cut into events depends on timing."""
    if "meta_info" in events[-1]:
        return events[-1]
    joined = {}
    for event in events:
        for path, text in leaves(event):
            is_piece = path.endswith(("content", "arguments"))
            joined[path] = joined.get(path, "") * is_piece + text
    return joined


def send(port, path, body, timeout=300):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body).encode())
    return connection


def ask(port, path, body=None, timeout=300):
    connection = send(port, path, body, timeout)
    try:
        response = connection.getresponse()
        text = response.read().decode()
    finally:
        connection.close()
    if response.status != 200:
        return Reply(response.status, None, text)
    if not text.startswith("data: "):
        return Reply(200, _parse(text) if text.startswith(("{", "[")) else text)
    *events, done, rest = text.split("\n\n")
    if (done, rest) != ("data: [DONE]", ""):
        return CUT
    events = [_parse(event.removeprefix("data: ")) for event in events]
    if "error" in events[-1]:
        return Reply(events[-1]["error"]["code"], None, events[-1]["error"]["message"])
    return Reply(200, _join(events))
