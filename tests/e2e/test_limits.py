"""The limits on a request are as docs/limits.md has them, and going far beyond one costs little.

The kernel caps the server's memory and processor time, and neither cap depends on how busy the machine is.
"""

import dataclasses
import json
import math
import resource
from collections.abc import Callable

import pytest
import tiny_vision
from harness import ROOT, SANITIZED, serve
from image_kit import QWEN_IMAGE, QWEN_VIDEO, data_uri, noise, png_file
from serving import SHORT, refusal, status_of

CAP_BYTES, CAP_SECONDS = 256 << 20, 20
CONTEXT = 4096
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
DOT = data_uri(noise(2, 2))


@dataclasses.dataclass
class Limit:
    row: str  # how its row in the table begins
    most: int
    far: int
    fields: Callable
    path: str = COMPLETE
    reachable: bool = True  # or another limit, or this test's time, comes first
    stated: str | None = None  # in the table, if not as a plain number
    message: str | None = None  # likewise in the refusal

    def body(self, size):
        fields = self.fields(size)
        base = {"messages": [{"role": "user", "content": "a"}]} if self.path == CHAT else {"prompt": [5]}
        return fields if isinstance(fields, bytes) else base | {"max_tokens": 1} | fields


def padded(value):
    return b'{"prompt": [5], "padding": %s}' % value


def schema(value):
    return {"json_schema": json.dumps(value)}


def tools(*names):
    return {"tools": [{"type": "function", "function": {"name": name}} for name in names]}


def reference_chain(length):
    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return schema({"$defs": links | {f"{length}": {}}, "$ref": "#/$defs/0"})


def blank_image(pixels):
    """Only its header is of that size."""
    side = math.isqrt(pixels) + 1
    return {"text": QWEN_IMAGE, "image_data": data_uri(png_file(side, side, 1, 0, [b""]))}


PROMPT_BYTES = (1 << 20) + 32 * CONTEXT
OF_PROMPTS = {"reachable": False, "stated": "1 MiB, plus 32 bytes"}
LIMITS = {
    "body": Limit(
        "Body", 32 << 20, 300 << 20, lambda n: padded(b"0").ljust(n), stated="32 MiB", message="32 MiB"
    ),
    "depth": Limit("JSON depth", 64, 10**7, lambda n: padded(b"[" * (n - 1) + b"]" * (n - 1))),
    "values": Limit(
        "JSON values", 4 << 20, 10**7, lambda n: padded(b"[" + b"{}," * n + b"0]"), reachable=False
    ),
    "rid": Limit("`rid`", 256, 10**7, lambda n: {"rid": "a" * n}),
    "model": Limit("`model`", 4096, 10**7, lambda n: {"model": "a" * n}),
    "salt": Limit("`model`, `cache_salt`", 4096, 10**7, lambda n: {"cache_salt": "a" * n}),
    "tokens": Limit(
        "Prompt and new",
        CONTEXT - 1,
        10**6,
        lambda n: {"prompt": [5] * n},
        reachable=False,
        stated="context length",
        message="context length of 4096",
    ),
    "new tokens": Limit(
        "Prompt and new",
        CONTEXT - 1,
        2**31 - 1,
        lambda n: {"max_tokens": n},
        reachable=False,
        stated="context length",
        message="context length of 4096",
    ),
    "text": Limit("A prompt's text", PROMPT_BYTES, 30 << 20, lambda n: {"prompt": "a" * n}, **OF_PROMPTS),
    "generate's text": Limit(
        "A prompt's text", PROMPT_BYTES, 30 << 20, lambda n: {"text": "a" * n}, "/generate", **OF_PROMPTS
    ),
    "a message's text": Limit(
        "A prompt's text",
        PROMPT_BYTES,
        30 << 20,
        lambda n: {"messages": [{"role": "user", "content": [{"type": "text", "text": "a" * n}]}]},
        CHAT,
        **OF_PROMPTS,
    ),
    "messages": Limit(
        "A prompt's text",
        PROMPT_BYTES // 32,
        200_000,
        lambda n: {"messages": [{"role": "user", "content": ""}] * n},
        CHAT,
        message=str(PROMPT_BYTES),
        **OF_PROMPTS,
    ),
    "batch": Limit("Prompts in a batch", 1024, 10**6, lambda n: {"prompt": ["a"] * n}),
    "n": Limit("Samples of a prompt", 128, 2**31 - 1, lambda n: {"n": n}),
    "samples": Limit(
        "Samples of a batch", 4096, 128 << 10, lambda n: {"prompt": [[5]] * -(-n // 128), "n": 128}
    ),
    "top logprobs": Limit("Top logprobs", 128, 2**31 - 1, lambda n: {"logprobs": n}),
    "listed tokens": Limit(
        "`token_ids_logprob`",
        1024,
        10**6,
        lambda n: SHORT | {"return_logprob": True, "token_ids_logprob": [5] * n},
        "/generate",
    ),
    "prompt logprobs": Limit(
        "Entries",
        16 << 20,
        64 << 20,
        lambda n: {"prompt": [5] * (n // 128 // 129 + 1), "n": 128, "echo": True, "logprobs": 128},
        reachable=False,
    ),
    "stops of a batch": Limit(
        "Entries", 16 << 20, 1 << 30, lambda n: {"prompt": [[5]] * -(-n // 2**20), "stop": ["a" * 4096] * 256}
    ),
    "stops": Limit("`stop`", 256, 10**6, lambda n: {"stop": ["a"] * n}),
    "a stop": Limit("`stop`", 4096, 10**7, lambda n: {"stop": "a" * n}),
    "stop patterns": Limit("`stop_regex`", 32, 10**6, lambda n: {"stop_regex": ["a"] * n}),
    "a stop pattern": Limit("`stop_regex`", 256, 10**7, lambda n: {"stop_regex": "a" * n}),
    "n-gram": Limit(
        "`no_repeat", 1024, 2**31 - 1, lambda n: {"no_repeat_ngram_size": n, "no_repeat_window_size": n}
    ),
    "whitelist": Limit("`no_repeat", 1024, 10**6, lambda n: {"no_repeat_whitelist_token_ids": [5] * n}),
    "tools": Limit(
        "Tools",
        4096,
        20_000,
        lambda n: tools(*map("f{}".format, range(n))),
        CHAT,
        reachable=False,
    ),
    "a tool's name": Limit("Tools", 256, 10**7, lambda n: tools("a" * n), CHAT),
    "pixels": Limit("Pixels in an image", 64 << 20, 8 << 30, blank_image, "/generate", reachable=False),
    "frames": Limit(
        "A video",
        4096,
        8000,
        lambda n: {"text": QWEN_VIDEO, "video_data": [DOT] * n},
        "/generate",
        reachable=False,
    ),
    "grammar": Limit(
        "A regex or EBNF", 8 << 20, 16 << 20, lambda n: {"ebnf": 'root ::= "a"'.ljust(n)}, stated="8 MiB"
    ),
    "groups": Limit("Groups inside", 200, 10**6, lambda n: {"regex": "(" * n + "a" + ")" * n}),
    "count": Limit("A count", 10**9, 10**30, lambda n: {"regex": f"a{{{n}}}"}),
    "work": Limit(
        "Work for compiling",
        7 << 20,
        8 << 20,
        lambda n: {"regex": "ab" * (n // 2)},
        reachable=False,
        stated="20,000,000",
        message="20000000 units",
    ),
    "schema": Limit(
        "A schema or", 2 << 20, 8 << 20, lambda n: {"json_schema": "{}".ljust(n)}, stated="2 MiB"
    ),
    "subschemas": Limit(
        "Subschemas", 100_000, 400_000, lambda n: schema({"prefixItems": [{}] * n}), reachable=False
    ),
    "references": Limit("References", 128, 40_000, reference_chain, reachable=False),
    "key patterns": Limit(
        "`patternProperties`",
        64,
        10_000,
        lambda n: schema({"patternProperties": {f"^{i}$": {} for i in range(n)}}),
        reachable=False,
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.write("qwen3_vl", tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", LIMITS)
def test_the_table_states_it(name):
    limit = LIMITS[name]
    rows = [line.split(" | ") for line in (ROOT / "docs/limits.md").read_text().splitlines()]
    figures = next(row[1] for row in rows if row[0].startswith(f"| {limit.row}"))
    assert (limit.stated or f"{limit.most:,}") in figures


@pytest.mark.parametrize("name", LIMITS)
def test_it_is_kept_cheaply(model, name):
    limit = LIMITS[name]
    with serve(model, "--threads", 1, "--tool-call-parser", "qwen", "--max-total-tokens", CONTEXT) as server:
        if not SANITIZED:  # which takes many times as much of both
            cap = 1024 * status_of(server, "VmData") + CAP_BYTES
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
            resource.prlimit(server.process.pid, resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
        for size in (limit.far, limit.most + 1):
            message = refusal(server, limit.path, limit.body(size), 413 if name == "body" else 400)
            assert (limit.message or str(limit.most)) in message
        server.call(*((limit.path, limit.body(limit.most)) if limit.reachable else ("/generate", SHORT)))
