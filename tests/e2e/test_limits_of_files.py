"""The limits on templates, models' files, the hub and commands are as docs/limits.md has them.

Each is met just beyond it and far beyond it, by a process whose memory and processor time the kernel caps.
Large files are sparse. test_limits.py has the limits on requests.
"""

import dataclasses
import json
import math
import os
import pathlib
import re
import resource
import shutil
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Callable

import gguf_kit
import pytest
import tiny_models
import tiny_pickle
import tiny_quantized
import tiny_vision
from harness import ROOT, SANITIZED, UPDRAFT, tool
from image_kit import pdf_file
from mock_hub import Hub, running
from tokenizer_kit import added, replace, sequence, split

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
CAP_SECONDS = 20
UNLOADED, LOADED = 48 * MIB, 160 * MIB  # caps for a process that has no model, and one that has
LLAMA = tiny_models.MODELS["llama-tied"]
SMALL = ["--threads", 1, "--max-total-tokens", 256, "--max-running-requests", 1]


@dataclasses.dataclass
class Limit:
    row: str  # how its row in the table begins
    stated: str  # in that row
    most: int
    far: int
    attempt: Callable  # of a Place and a size; it gives what was said
    message: str = "{}"  # with `most` for the braces
    cap: int = UNLOADED


@dataclasses.dataclass
class Place:
    """A folder, and a way to run programs in it under the caps."""

    folder: pathlib.Path
    cap: int

    def set_caps(self):
        if not SANITIZED:  # which takes many times as much of both
            resource.setrlimit(resource.RLIMIT_DATA, (self.cap, self.cap))
            resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))

    def run(self, *command, statuses=(1, 2), env=None, **options):
        result = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            timeout=300,
            cwd=self.folder,
            env=os.environ | {"no_proxy": "127.0.0.1"} | (env or {}),
            preexec_fn=self.set_caps,
            **options,
        )
        assert result.returncode in statuses, result
        return (result.stdout + result.stderr).decode(errors="replace")

    def ask(self, name, *requests):
        """The error with which a tool answers the last request."""
        lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
        return json.loads(self.run(tool(name), input=lines, statuses=[0]).splitlines()[-1])["error"]

    def generate(self, *flags, model=".", **options):
        return self.run(UPDRAFT, "generate", model, "--prompt", "a", *SMALL, *flags, **options)

    def sparse(self, name, size, start=b"", end=b""):
        with (self.folder / name).open("wb") as file:
            file.write(start)
            file.truncate(size)
            file.seek(size - len(end))
            file.write(end)
        return name

    def edit(self, name, change):
        path = self.folder / name
        path.write_text(json.dumps(change(json.loads(path.read_text()))))


# ---- Templates and tokenizing ----


def rendering(source):
    return lambda place, n: place.ask("render_template", {"source": source(n), "variables": {}})


def searches(steps):
    """Each of a text of 1 MiB, which is 65,536 steps that take little time."""
    loops = f"{{% for a in range({steps >> 32 or 1}) %}}{{% for b in range({min(steps >> 16, 65535) + 1}) %}}"
    return "{% set s = 'a' * 1048576 %}" + loops + "{% if 'b' in s %}{% endif %}{% endfor %}{% endfor %}"


def tokenizing(parts, text=lambda n: "a"):
    def attempt(place, n):
        model = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
        (place.folder / "tokenizer.json").write_text(json.dumps({"model": model} | parts(n)))
        load, encode = {"do": "load", "folder": "."}, {"do": "encode", "text": text and text(n)}
        return place.ask("tokenizer", load, *([encode] if text else []))

    return attempt


def loading(parts):
    return tokenizing(parts, None)


def splitting(pattern):
    return loading(lambda n: {"pre_tokenizer": split(pattern(n))})


def nested(depth):
    return sequence("normalizers", nested(depth - 1)) if depth else {"type": "NFC"}


def growing(length):
    """Makes a text of 64 bytes about that long, and at least so."""
    first = min(-(-length // 64), 1000)
    steps = [replace("a", "a" * first)] + [replace("a", "a" * 1000)] * (length > 64_000) * 3
    return {"normalizer": sequence("normalizers", *steps)}


TEXT = {
    "steps": Limit("Steps", "400 million", 400_000_000, 1 << 48, rendering(searches), "over {} steps"),
    "memory": Limit(
        "Memory |", "1 GiB", GIB, 1 << 60, rendering(lambda n: f"{{{{ [1] * {n // 16 + 1} }}}}"), "{} bytes"
    ),
    "text": Limit("The prompt, or", "256 MiB", 256 * MIB, TIB, rendering(lambda n: f"{{{{ 'a' * {n} }}}}")),
    "nesting": Limit(
        "Nesting", "1,000", 1000, 50_000, rendering(lambda n: "{% if 1 %}" * n), "over {} levels"
    ),
    "recursion": Limit(
        "Nesting",
        "1,000",
        1000,
        TIB,
        rendering(lambda n: "{% macro m(n) %}{{ n and m(n - 1) }}{% endmacro %}{{ m(" + f"{n}) }}}}"),
        "over {} levels",
    ),
    "range": Limit("Numbers in", "100,000", 100_000, TIB, rendering(lambda n: f"{{{{ range({n}) }}}}")),
    "precision": Limit(
        "Numbers in", "; 100", 100, 10**8, rendering(lambda n: f"{{{{ '%.{n}f' % 1 }}}}"), "at most {}"
    ),
    "growth": Limit(
        "Growth", "64 times, plus 4,096", 8192, TIB, tokenizing(growing, lambda n: "a" * 64), "64 times"
    ),
    "match": Limit(
        "One match",
        "10 million",
        40,
        100_000,
        tokenizing(lambda n: {"pre_tokenizer": split("(?:a|aa)+[bc]")}, lambda n: "a" * n + " b"),
        "limit exceeded",
    ),
}


# ---- A model's files ----


def model_with(name):
    def attempt(place, size):
        LLAMA.write(place.folder)
        if name.endswith("index.json"):
            (place.folder / "model.safetensors").unlink()
        place.sparse(name, size)
        return place.generate("--chat")

    return attempt


def end_tokens(place, count):
    LLAMA.write(place.folder)
    place.edit("config.json", lambda config: config | {"eos_token_id": list(range(count))})
    return place.generate()


def weights(name, write):
    def attempt(place, size):
        LLAMA.write(place.folder)
        (place.folder / "model.safetensors").unlink()
        write(place, name, size)
        return place.generate()

    return attempt


def safetensors_header(place, name, size):
    place.sparse(name, 8 + size, struct.pack("<Q", size))


def json_values(count):
    """Commas and brackets in a string are not values."""
    return b'{"a\\"[,\\\\": [' + b"0," * (count - 2) + b"0]}"


def crowded(name):
    def attempt(place, count):
        LLAMA.write(place.folder)
        text = json_values(count)
        (place.folder / name).write_bytes(struct.pack("<Q", len(text)) * name.endswith(".safetensors") + text)
        return place.generate()

    return attempt


def zip_directory(place, name, size):
    place.sparse(name, size + 26, b"PK\3\4", b"PK\5\6" + struct.pack("<8xIIH", size, 4, 0))


def zipped_pickle(place, name, size):
    record = b"model/data.pkl"
    entry = b"PK\1\2" + struct.pack("<16xIIH12xI", size, size, len(record), 0) + record
    end = b"PK\5\6" + struct.pack("<8xIIH", len(entry), 30 + size, 0)
    place.sparse(name, 30 + size + len(entry + end), b"PK\3\4", entry + end)


def legacy_pickle(place, name, size):
    magic = tiny_pickle.encode_legacy({})[:15]
    place.sparse(name, size + 100, magic + b"X" + struct.pack("<I", size))


def pickled_values(place, name, count):
    (place.folder / name).write_bytes(tiny_pickle.encode_zip({"data.pkl": b"N" * count}))


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf(rest=lambda n: b"", tensors=lambda n: 0, keys=lambda n: 1):
    """A header that begins so, in a file that is large enough for anything that it claims."""

    def attempt(place, n):
        start = b"GGUF" + struct.pack("<IQQ", 3, tensors(n), keys(n)) + rest(n)
        return place.generate(model=place.sparse("m.gguf", TIB, start))

    return attempt


def name_of(length):
    return struct.pack("<Q", length) + b"k" * min(length, MIB)


def long_piece(place, length):
    vocabulary = {"model": {"vocab": {"a": 0, "b": 1, "c": 2, "a" * length: 3}, "merges": []}}
    keys = gguf_kit.tokenizer_keys(vocabulary | {"added_tokens": []})
    file = gguf_kit.File("llama", keys, {}).write(place.folder / "m.gguf")
    return place.ask("tokenizer", {"do": "load", "gguf": str(file)})


def quantized(keys):
    def attempt(place, n):
        tiny_quantized.MODELS["ct-w8a8"].write(place.folder)
        place.edit("config.json", lambda c: c | {"quantization_config": c["quantization_config"] | keys(n)})
        return place.generate()

    return attempt


JSON_FILES = ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors.index.json"]
PICKLE, BIN = "A pickle, without", "pytorch_model.bin"
VALUES = ("Values in one", "4,194,304", 4 << 20, 24 << 20)
FILES = {
    **{
        f"values of {name}": Limit(*VALUES, crowded(name), "more than {} JSON values", LOADED)
        for name in ("config.json", "tokenizer.json", "model.safetensors")
    },
    **{
        name: Limit("A JSON file", "256 MiB", 256 * MIB, TIB, model_with(name), cap=LOADED)
        for name in JSON_FILES
    },
    "template": Limit("A template's", "16 MiB", 16 * MIB, TIB, model_with("chat_template.jinja"), cap=LOADED),
    "ids": Limit(
        "A tokenizer's ids",
        "4,194,304",
        (4 << 20) - 1,
        10**30,
        loading(lambda n: {"model": {"vocab": {"a": n}, "merges": []}}),
    ),
    "added token": Limit(
        "A tokenizer's ids", "4,096", 4096, MIB, loading(lambda n: {"added_tokens": [added("a" * n)]})
    ),
    "pattern": Limit("A tokenizer's ids", "16,384", 16384, MIB, splitting(lambda n: "a" * n)),
    "nested groups": Limit(
        "A tokenizer's ids", "32 deep", 32, 8000, splitting(lambda n: "(" * n + "a" + ")" * n), "limit of {}"
    ),
    "nested classes": Limit(
        "A tokenizer's ids",
        "32 deep",
        32,
        8000,
        splitting(lambda n: "[" * (n + 1) + "a" + "]" * (n + 1)),
        "limit of {}",
    ),
    "sequence": Limit(
        "A tokenizer's `Sequence`",
        "32 steps",
        32,
        20_000,
        loading(lambda n: {"normalizer": sequence("normalizers", *[nested(0)] * n)}),
        "limit of {} steps",
    ),
    "nested sequences": Limit(
        "A tokenizer's `Sequence`",
        "8 deep",
        8,
        200,
        loading(lambda n: {"normalizer": nested(n)}),
        "limit of {}",
    ),
    "end tokens": Limit("End tokens", "32", 32, 100_000, end_tokens, "at most {} end tokens"),
    "safetensors": Limit(
        "A safetensors",
        "100,000,000",
        10**8,
        TIB,
        weights("model.safetensors", safetensors_header),
        "1 to {}",
    ),
    "GGUF header": Limit(
        "A GGUF header",
        "256 MiB",
        256 * MIB,
        64 * GIB,
        gguf(lambda n: string(b"k") + struct.pack("<IQ", 8, n)),
        "header, {} bytes",
    ),
    "GGUF keys": Limit("A GGUF header", "65,536 keys", 65536, 10**7, gguf(keys=int), "limit is {}"),
    "GGUF tensors": Limit("A GGUF header", "1,048,576", MIB, 10**7, gguf(tensors=int), "limit is {}"),
    "GGUF key": Limit(
        "A GGUF header",
        "65,536 bytes",
        65536,
        250 * MIB,
        gguf(name_of),
        "up to {} bytes",
    ),
    "GGUF tensor's name": Limit(
        "A GGUF header",
        "127 bytes",
        127,
        250 * MIB,
        gguf(name_of, lambda n: 1, lambda n: 0),
        "up to {} bytes",
    ),
    "GGUF lists": Limit(
        "A GGUF header",
        "8 deep",
        8,
        100_000,
        gguf(
            lambda n: (
                string(b"k")
                + struct.pack("<I", 9)
                + struct.pack("<IQ", 9, 1) * (n - 1)
                + struct.pack("<IQ", 8, 0)
            )
        ),
        "over {} deep",
    ),
    "piece": Limit("A SentencePiece", "256", 256, MIB, long_piece, "limit of {} bytes"),
    "pickle": Limit(PICKLE, "32 MiB", 32 * MIB, 3 * GIB, weights(BIN, zipped_pickle), "limit is {}"),
    "legacy pickle": Limit(PICKLE, "32 MiB", 32 * MIB, 3 * GIB, weights(BIN, legacy_pickle), cap=64 * MIB),
    "pickled values": Limit(
        PICKLE, "4,194,304", 4 << 20, 16 << 20, weights(BIN, pickled_values), cap=128 * MIB
    ),
    "zip directory": Limit(PICKLE, "64 MiB", 64 * MIB, 3 * GIB, weights(BIN, zip_directory), "limit is {}"),
    "groups": Limit(
        "A quantization",
        "65,536",
        65536,
        100_000,
        quantized(lambda n: {"config_groups": dict.fromkeys(map(str, range(n)))}),
        "at most {} are",
        cap=96 * MIB,
    ),
    "layers' patterns": Limit(
        "A quantization", "16,384", 16384, 100_000, quantized(lambda n: {"ignore": ["re:a"] * n})
    ),
    "a layer's match": Limit(
        "A quantization",
        "100,000",
        100_000,
        10**9,
        quantized(lambda n: {"ignore": ["re:" + "(.*)*" * (n // 10**8 + 1) + r"\d\d\d"]}),
        "over {} steps",
    ),
}


# ---- The hub ----


def downloading(fault, route="/tree/"):
    """`fault` answers every request for the route."""

    def attempt(place, n):
        with running(Hub("a/b")) as hub:
            hub.publish({"config.json": b"{}"})
            hub.faults[route] = [lambda handler: fault(handler, n)] * 1000
            return place.run(tool("hub_locate"), "a/b", f"endpoint={hub.url}", "cache_dir=cache")

    return attempt


def pour(handler, unit, size):
    """Ends early, with an error that the hub passes over, when the client hangs up."""
    for at in range(0, size, len(unit)):
        handler.wfile.write(unit[: size - at])


def page(status=200, announced=False):
    def fault(handler, size):
        handler.reply(status, headers={"Content-Length": size if announced else None, "Retry-After": 0})
        pour(handler, b" " * 65536, size)

    return fault


def packed_page(handler, size):
    packer = zlib.compressobj(wbits=31)
    start, more = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    handler.reply(200, start + more * (size // MIB), {"Content-Encoding": "gzip"})


def headers(handler, size):
    handler.close_connection = True
    handler.wfile.write(b"HTTP/1.1 200 OK\r\n")
    pour(handler, b"X-Padding: " + b"a" * 1011 + b"\r\n", size + KIB)


def pages(handler, count):
    following = int((re.findall(r"cursor=(\d+)", handler.path) or [0])[0]) + 1
    link = f'<{handler.server.url}/tree?cursor={following}>; rel="next"'
    handler.reply(200, b"[]", {"Link": link} if following < count else {})


def redirects(handler, count):
    done = int((re.findall(r"hop=(\d+)", handler.path) or [0])[0])
    handler.reply(*((302, b"", {"Location": f"/tree/?hop={done + 1}"}) if done < count else (200, b"[]")))


LIST = "A list of files"
HUB = {
    "redirects": Limit("Tries again", "; 10", 10, TIB, downloading(redirects), "more than {} times"),
    "pages": Limit(LIST, "500 pages", 500, TIB, downloading(pages), "more than {} pages"),
    "announced page": Limit(LIST, "64 MiB", 64 * MIB, TIB, downloading(page(announced=True))),
    "page": Limit(LIST, "64 MiB", 64 * MIB, TIB, downloading(page()), cap=192 * MIB),
    "packed page": Limit(LIST, "64 MiB", 64 * MIB, GIB, downloading(packed_page), cap=192 * MIB),
    "values of a page": Limit(
        *VALUES, downloading(lambda handler, n: handler.reply(200, json_values(n))), "{} JSON values", LOADED
    ),
    "headers": Limit("A response's headers", "256 KiB", 256 * KIB, TIB, downloading(headers)),
    "error page": Limit("A response's headers", "1 MiB", MIB, TIB, downloading(page(503)), "status 503"),
}


# ---- Commands ----


def with_model(arguments, **options):
    def attempt(place, n):
        LLAMA.write(place.folder)
        (place.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
        command, *flags = arguments(place, n)
        return place.run(UPDRAFT, command, ".", *SMALL, *flags, **options)

    return attempt


def flags(words):
    return with_model(lambda place, n: ["serve", "--port", 0, *words(n)])


def config(text):
    def arguments(place, n):
        (place.folder / "c.yaml").write_text(text(n))
        return ["generate", "--config", "c.yaml"]

    return with_model(arguments)


def aliases(size):
    """A text of 64 KiB, in lists of lists of as many as make that size."""
    width = size // (64 * KIB) + 1 if size < GIB else 1000
    first = f"a: &a {'a' * 64 * KIB}, b: &b [{'*a, ' * width}]"
    return "json-model-override-args: {" + first + (f", c: [{'*b, ' * width}]" if size >= GIB else "") + "}"


def reading(command, flag):
    return with_model(lambda place, n: [command, flag, place.sparse("input", n)])


def piping(command):
    def attempt(place, size):
        with subprocess.Popen(["head", "-c", str(size), "/dev/zero"], stdout=subprocess.PIPE) as source:
            return with_model(lambda *_: [command], stdin=source.stdout)(place, size)

    return attempt


def token_file(place, size):
    LLAMA.write(place.folder)
    environment = {
        "HF_TOKEN_PATH": place.sparse("token", size),
        "HF_TOKEN": "",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "",
    }
    return place.generate("--max-new-tokens", 1, env=environment, statuses=[0])


def ocr(place, name, *flags):
    tiny_vision.write("deepseek_ocr", place.folder / "model")
    return place.run(UPDRAFT, "ocr", "--model", "model", "--image-mode", "tiny", *SMALL, *flags, name)


def pdf(make):
    def attempt(place, n):
        if not shutil.which("pdftoppm"):
            pytest.skip("pdftoppm is not installed")
        (place.folder / "a.pdf").write_bytes(make(n))
        return ocr(place, "a.pdf", "--dpi", 72)

    return attempt


def square_page(pixels):
    return pdf_file(math.isqrt(pixels) + 1, math.isqrt(pixels) + 1)


CONFIG = "A `--config`"
COMMANDS = {
    "config": Limit(CONFIG, "1 MiB", MIB, TIB, reading("generate", "--config")),
    "config's items": Limit(CONFIG, "20,000", 20_000, 300_000, config(lambda n: "a: [" + "1, " * n + "]")),
    "config's levels": Limit(
        CONFIG, "32 levels", 32, 500_000, config(lambda n: "[" * n + "]" * n), "{} levels"
    ),
    "config's aliases": Limit(CONFIG, "8 MiB", 8 * MIB, 64 * GIB, config(aliases)),
    "token file": Limit("The hub's token", "64 KiB", 64 * KIB, TIB, token_file, cap=LOADED),
    "threads": Limit("Threads", "1,024;", 1024, 2**31 - 1, flags(lambda n: ["--threads", n]), "to {}"),
    "ranks": Limit("Threads", "; 1,024", 1024, 2**31 - 1, flags(lambda n: ["--dp-size", n]), "to {}"),
    "ranks in all": Limit(
        "Threads",
        "; 1,024",
        1024,
        1024**2,
        flags(lambda n: ["--dp-size", -(-n // 1024), "--pp-size", 1024]),
        "{} is the most",
    ),
    "nodes": Limit(
        "A draft's nodes",
        "128",
        128,
        2**31 - 1,
        flags(lambda n: ["--speculative-num-draft-tokens", n]),
        "to {}",
    ),
    "top-k": Limit(
        "A draft's nodes", "32", 32, 2**31 - 1, flags(lambda n: ["--speculative-eagle-topk", n]), "to {}"
    ),
    "prompt file": Limit("A prompt file", "64 MiB", 64 * MIB, TIB, reading("generate", "--prompt-file")),
    "piped prompt": Limit("A prompt file", "64 MiB", 64 * MIB, TIB, piping("generate"), cap=192 * MIB),
    "line of chat": Limit("A prompt file", "64 MiB", 64 * MIB, TIB, piping("chat"), cap=256 * MIB),
    "perplexity": Limit("The text of", "256 MiB", 256 * MIB, TIB, reading("perplexity", "--text-file")),
    "image file": Limit(
        "An image file",
        "1 GiB",
        GIB,
        TIB,
        lambda place, n: ocr(place, place.sparse("a.png", n, b"\x89PNG")),
        cap=LOADED,
    ),
    "pages of a PDF": Limit(
        "An image file", "100,000", 100_000, 300_000, pdf(lambda n: pdf_file(72, 72, n)), "1 to {}", LOADED
    ),
    "a PDF's page": Limit(
        "Pixels in an image", "67,108,864", 64 << 20, TIB, pdf(square_page), "most {} pixels", LOADED
    ),
    "grammar file": Limit(
        "A file of a grammar",
        "8 MiB",
        8 * MIB,
        TIB,
        with_model(lambda place, n: ["generate", "--prompt", "a", "--ebnf-file", place.sparse("input", n)]),
        cap=LOADED,
    ),
}

LIMITS = TEXT | FILES | HUB | COMMANDS


@pytest.mark.parametrize("name", LIMITS)
def test_the_table_states_it(name):
    rows = (ROOT / "docs/limits.md").read_text().splitlines()
    row = next(row for row in rows if row.startswith(f"| {LIMITS[name].row}"))
    assert LIMITS[name].stated in row.split(" | ")[1]


@pytest.mark.parametrize("name", LIMITS)
def test_it_is_kept_cheaply(name):
    limit = LIMITS[name]
    for size in (limit.most + 1, limit.far):
        with tempfile.TemporaryDirectory() as folder:  # pytest would keep the sparse terabytes
            said = limit.attempt(Place(pathlib.Path(folder), limit.cap), size)
        assert limit.message.format(limit.most) in said


def test_commas_in_a_string_are_not_values(tmp_path):
    place = Place(LLAMA.write(tmp_path), LOADED)
    place.edit("config.json", lambda config: {"_name_or_path": '"' + "," * (5 * MIB) + "\\"} | config)
    place.generate("--max-new-tokens", 1, statuses=[0])


def test_a_long_wait_that_the_hub_asks_for_is_cut(tmp_path):
    with running(Hub("a/b")) as hub:
        hub.faults["/revision/"] = [lambda handler: handler.reply(429, headers={"Retry-After": 86400})]
        command = [tool("hub_locate"), "a/b", f"endpoint={hub.url}", f"cache_dir={tmp_path}"]
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            try:
                line = next(line for line in process.stderr if "trying again" in line)
            finally:
                process.kill()
    assert "trying again in 60 s" in line
