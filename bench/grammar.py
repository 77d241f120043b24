#!/usr/bin/env python3
"""Measures constrained against plain decoding over HTTP, with a vocabulary of about 150,000 tokens.

The model is a small real one, since how often forced text is accepted depends on real behaviour. Its
vocabulary is filled up from a large one, so masks walk real tokens and the head and the sampler run at full
width. A small model is the hard case: it leaves the mask the least time to hide in.

"masked" has no forced drafts, so it shows the mask's whole cost. "drafted" is the default, and must give the
same replies. The three take turns, since speed on a shared machine drifts. Prompts are cached and the grammar
is compiled beforehand.
"""

import argparse
import json
import pathlib
import shlex
import shutil
import statistics
import struct
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from servers import Server, serve

TOKEN_TABLES = ("model.embed_tokens.weight", "lm_head.weight")
COUNTRIES = (
    "France Japan Brazil Canada Egypt India Italy Kenya Mexico Norway Peru Poland Spain Sweden Turkey Vietnam"
)
CITY = {
    "type": "object",
    "properties": {
        "city_name": {"type": "string"},
        "population": {"type": "integer"},
        "is_capital": {"type": "boolean"},
        "climate": {"enum": ["tropical", "temperate", "continental", "polar"]},
        "description": {"type": "string", "maxLength": 200},
    },
    "required": ["city_name", "population", "is_capital", "climate", "description"],
    "additionalProperties": False,
}
# Too long to finish, so that every reply has the same number of tokens.
SCHEMA = {"type": "array", "items": CITY, "minItems": 100}
QUESTION = "List cities of {} in JSON, with city_name, population, is_capital, climate and description."


def widen_tokenizer(source: pathlib.Path, target: pathlib.Path, large: pathlib.Path) -> int:
    """No merge leads to the new tokens, so text is tokenized as before. Returns the new size."""
    tokenizer = json.loads(source.read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    fields = gguf.GGUFReader(large).fields
    tokens, kinds = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type"))
    for token, kind in zip(tokens, kinds, strict=True):
        if kind == gguf.TokenType.NORMAL and len(vocab) < len(tokens):
            vocab.setdefault(token, len(vocab))
    target.write_text(json.dumps(tokenizer), encoding="utf-8")
    return len(vocab)


def widen_weights(source: pathlib.Path, target: pathlib.Path, size: int) -> None:
    """Each new token gets the mean of the old ones' rows, which makes it unlikely."""
    data = memoryview(source.read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(bytes(data[8:start]))
    header.pop("__metadata__", None)
    body = bytearray()
    for name, tensor in header.items():
        first, end = tensor["data_offsets"]
        offset = len(body)
        body += data[start + first : start + end]
        if name in TOKEN_TABLES:
            if tensor["dtype"] != "BF16":
                raise SystemExit(f"{name} is {tensor['dtype']}, but must be BF16")
            rows = np.frombuffer(data[start + first : start + end], "<u2").reshape(tensor["shape"])
            mean = (rows.astype("<u4") << 16).view("<f4").mean(axis=0)
            body += (mean.view("<u4") >> 16).astype("<u2").tobytes() * (size - len(rows))
            tensor["shape"][0] = size
        tensor["data_offsets"] = [offset, len(body)]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    target.write_bytes(struct.pack("<Q", len(text)) + text + body)


def widen(model: pathlib.Path, large: pathlib.Path, folder: pathlib.Path) -> int:
    size = widen_tokenizer(model / "tokenizer.json", folder / "tokenizer.json", large)
    widen_weights(model / "model.safetensors", folder / "model.safetensors", size)
    config = json.loads((model / "config.json").read_text()) | {"vocab_size": size}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(model / "tokenizer_config.json", folder)
    return size


@dataclass(frozen=True)
class Run:
    seconds: float
    replies: list[list[int]]
    rounds: int


def run(server: Server, prompts: list[list[int]], sampling: dict[str, Any]) -> Run:
    start = time.perf_counter()
    replies = json.loads(server.call("/generate", {"input_ids": prompts, "sampling_params": sampling}))
    seconds = time.perf_counter() - start
    if any(len(reply["output_ids"]) != sampling["max_new_tokens"] for reply in replies):
        raise SystemExit("a reply ended early")
    rounds = sum(reply["meta_info"].get("spec_verify_ct", 0) for reply in replies)
    return Run(seconds, [reply["output_ids"] for reply in replies], rounds)


def compare(
    masking: Server, drafting: Server, users: int, temperature: float, tokens: int, repeats: int
) -> None:
    chats = [[{"role": "user", "content": QUESTION.format(name)}] for name in COUNTRIES.split()]
    prompts = [json.loads(masking.call("/tokenize", {"messages": chat}))["tokens"] for chat in chats]
    prompts = (prompts * users)[:users]
    constrained = {"json_schema": json.dumps(SCHEMA)}
    for server in (masking, drafting):
        run(server, prompts, constrained | {"max_new_tokens": 1})

    rows = []
    for seed in range(repeats):
        sampling = {"temperature": temperature, "sampling_seed": seed, "max_new_tokens": tokens}
        plain = run(masking, prompts, sampling | {"ignore_eos": True})
        masked = run(masking, prompts, sampling | constrained)
        drafted = run(drafting, prompts, sampling | constrained)
        if drafted.replies != masked.replies:
            raise SystemExit("forced drafts changed a reply")
        speeds = (plain.seconds / masked.seconds, plain.seconds / drafted.seconds)
        rows.append((users * tokens / plain.seconds, *speeds, users * (tokens - 1) / drafted.rounds))
    rate, masked_speed, drafted_speed, per_pass = map(statistics.median, zip(*rows, strict=True))
    figures = f"{rate:.1f} | {masked_speed:.1%} | {drafted_speed:.1%} | {per_pass:.2f}"
    print(f"| {users} | {temperature:g} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=pathlib.Path, help="a folder with SmolLM2, or a model like it")
    parser.add_argument("vocabulary", type=pathlib.Path, help="a GGUF file with a byte-level vocabulary")
    parser.add_argument("--updraft", default="build/updraft")
    parser.add_argument("--flags", default="", help="for both servers")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        size = widen(options.model, options.vocabulary, pathlib.Path(folder))
        command = [
            options.updraft,
            "serve",
            folder,
            "--max-total-tokens",
            "16384",
            *shlex.split(options.flags),
        ]
        with serve([*command, "--disable-jump-forward"]) as masking, serve(command) as drafting:
            print(f"{size} tokens in the vocabulary; medians of {options.repeats}\n")
            print("| Users | Temperature | Plain, tokens/s | Masked | Drafted | Tokens a pass, drafted |")
            print("| --- | --- | --- | --- | --- | --- |")
            for users in options.users:
                for temperature in options.temperatures:
                    compare(masking, drafting, users, temperature, options.tokens, options.repeats)


if __name__ == "__main__":
    main()
