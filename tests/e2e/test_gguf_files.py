"""GGUF's block types against the `gguf` package's dequantizer, and files that are damaged or lie."""

import random
import re
import struct
import subprocess

import gguf
import numpy as np
import pytest
from gguf_kit import File, Type, permute, stored, tokenizer_keys
from harness import tool
from tokenizer_kit import CORRUPT, INVALID, NOT_FOUND, UNSUPPORTED

# Where each type keeps the scales and minimums that are floats.
SCALES = {
    Type.Q8_0: [0],
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
    Type.IQ4_XS: [0],
    Type.MXFP4: [0],
}
PLAIN = [Type.F32, Type.F16, Type.BF16]
ROWS, COLUMNS, HEADS = 24, 768, 2
NAME = "blk.0.attn_q.weight"

VOCABULARY = {"model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}, "added_tokens": []}
SMALL = File(
    "llama",
    {
        "*.block_count": 1,
        "*.context_length": 64,
        "*.embedding_length": 24,
        "*.attention.head_count": HEADS,
        "*.attention.layer_norm_rms_epsilon": 1e-5,
        "general.tags": [["a"], ["b", "c"]],
        **tokenizer_keys(VOCABULARY, "gpt-2"),
    },
    {"output_norm.weight": stored(np.ones(24)), NAME: stored(np.arange(48).reshape(24, 2))},
)


def read(*paths, columns=2):
    command = [tool("gguf_read"), "model.layers.0.self_attn.q_proj.weight", str(ROWS), str(columns), *paths]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def refused(line, status, *parts):
    assert line.startswith(f"{status} ") and all(part in line for part in parts), line[:1000]


def random_blocks(kind, columns=COLUMNS):
    """Any bytes at all, but for scales that overflow."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(kind).integers(0, 256, (ROWS * columns // size, block_bytes), np.uint8)
    for at in SCALES.get(kind, []):
        if kind == Type.MXFP4:
            blocks[:, at] = np.arange(len(blocks)) % 253
        else:
            blocks[blocks[:, at + 1] & 0x7C == 0x7C, at + 1] &= 0x83
    return blocks.reshape(ROWS, -1)


def with_blocks(path, data, kind):
    return SMALL.changed(tensors={NAME: (data, kind)}).write(path)


@pytest.mark.parametrize("kind", [*PLAIN, *SCALES], ids=lambda kind: kind.name)
def test_type_decodes_bit_for_bit(tmp_path, kind):
    normal = np.random.default_rng(0).normal(size=(ROWS, COLUMNS))
    data = stored(normal, kind)[0] if kind in PLAIN else random_blocks(kind)
    (line,) = read(with_blocks(tmp_path / "m.gguf", permute(data, HEADS), kind), columns=COLUMNS)
    is_same = line == gguf.dequantize(data, kind).astype(">f4").tobytes().hex()
    assert is_same, line[:200]


def test_rows_longer_than_the_scratch(tmp_path):
    data = random_blocks(Type.Q8_0, 20480)
    (line,) = read(with_blocks(tmp_path / "m.gguf", permute(data, HEADS), Type.Q8_0), columns=20480)
    is_same = line == gguf.dequantize(data, Type.Q8_0).astype(">f4").tobytes().hex()
    assert is_same


@pytest.mark.parametrize("kind", SCALES, ids=lambda kind: kind.name)
def test_scale_that_is_not_finite(tmp_path, kind):
    paths = []
    for at in SCALES[kind]:
        for bad in [[255]] if kind == Type.MXFP4 else [[0, 0x7E], [0, 0xFC]]:
            data = random_blocks(kind)
            data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])[-1, at : at + len(bad)] = bad
            paths.append(with_blocks(tmp_path / f"{len(paths)}.gguf", data, kind))
    for line, path in zip(read(*paths, columns=COLUMNS), paths, strict=True):
        refused(line, CORRUPT, str(path), NAME, f"{kind.name} scale that is NaN or infinite")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return SMALL.write(tmp_path_factory.mktemp("small") / "m.gguf").read_bytes()


def read_contents(folder, *contents):
    paths = [folder / f"{i}.gguf" for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return read(*paths)


def patched(content, after, skip, form, *values):
    at = content.index(after.encode()) + len(after) + skip
    return content[:at] + struct.pack(form, *values) + content[at + struct.calcsize(form) :]


def test_other_types_are_refused_by_name(tmp_path, small):
    names = {kind: kind.name for kind in Type if kind not in [*PLAIN, *SCALES]} | {9999: "unknown"}
    lines = read_contents(tmp_path, *(patched(small, NAME, 20, "<I", number) for number in names))
    for line, (number, name) in zip(lines, names.items(), strict=True):
        refused(line, UNSUPPORTED, f"tensor {NAME}: its type is {name} (number {number})", "Q4_K")


HUGE = 1 << 60
LIES = {
    "version 1": (("GGUF", 0, "<I", 1), UNSUPPORTED, "version 1 is not supported"),
    "version 4": (("GGUF", 0, "<I", 4), UNSUPPORTED, "version 4 is not supported"),
    "GGML": (("", 0, "4s", b"tjgg"), CORRUPT, "before GGUF"),
    "LFS": (("", 0, "8s", b"version "), CORRUPT, "git lfs pull"),
    "web page": (("", 0, "6s", b"<html>"), CORRUPT, "not a GGUF file"),
    "tensor count": (("GGUF", 4, "<Q", HUGE), CORRUPT, f"list of tensors: a length of {HUGE}"),
    "key count": (("GGUF", 12, "<Q", HUGE), CORRUPT, f"list of keys: a length of {HUGE}"),
    "key length": (("GGUF", 20, "<Q", 2**64 - 1), CORRUPT, "past the end"),
    "value type": (("block_count", 0, "<I", 13), CORRUPT, "key llama.block_count: 13 is not a type"),
    "string length": (("general.architecture", 4, "<Q", HUGE), CORRUPT, "key general.architecture: a length"),
    "token count": (("ggml.tokens", 8, "<Q", HUGE), CORRUPT, "key tokenizer.ggml.tokens: a length"),
    "token length": (("ggml.tokens", 16, "<Q", HUGE), CORRUPT, "key tokenizer.ggml.tokens: a length"),
    "type of tokens": (("ggml.tokens", 4, "<I", 4), CORRUPT, "must be a list of strings"),
    "rank": ((NAME, 0, "<I", 5), CORRUPT, NAME + ": it has 5 dimensions"),
    "shape": ((NAME, 4, "<Q", 1 << 40), CORRUPT, "does not end within the file"),
    "shape that wraps": ((NAME, 4, "<QQ", 1 << 32, 1 << 32), CORRUPT, "larger than any file"),
    "part of a block": ((NAME, 20, "<I", Type.Q4_0), CORRUPT, "not whole Q4_0 blocks of 32"),
    "offset that wraps": ((NAME, 24, "<Q", 2**64 - 32), CORRUPT, "does not end within the file"),
    "overlap": ((NAME, 24, "<Q", 64), CORRUPT, f"output_norm.weight and {NAME} overlap"),
}


def test_header_that_lies(tmp_path, small):
    lines = read_contents(tmp_path, *(patched(small, *patch) for patch, _, _ in LIES.values()))
    for line, (_, status, part) in zip(lines, LIES.values(), strict=True):
        refused(line, status, str(tmp_path), part)


def test_lie_within_a_large_file_is_not_read(tmp_path, small):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(patched(small, "general.architecture", 4, "<Q", 1 << 32))
        file.truncate(1 << 33)
    refused(*read(tmp_path / "m.gguf"), UNSUPPORTED, "past the limit for a header")


def test_names_that_occur_twice(tmp_path):
    twins = SMALL.changed({"*.block_counT": 1}, {NAME.replace("q", "Q"): stored(np.ones(2))})
    content = twins.write(tmp_path / "m.gguf").read_bytes()
    key, tensor = read_contents(
        tmp_path, content.replace(b"counT", b"count"), content.replace(b"_Q.", b"_q.")
    )
    refused(key, CORRUPT, "llama.block_count: it occurs twice")
    refused(tensor, CORRUPT, f"{NAME} occurs twice")


def test_deeply_nested_list(tmp_path):
    file = SMALL.changed({"general.tags": [[[[[[[[[[["a"]]]]]]]]]]]})
    refused(*read(file.write(tmp_path / "m.gguf")), UNSUPPORTED, "nested over 8 deep")


def test_big_endian(tmp_path):
    refused(*read(SMALL.write(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)), UNSUPPORTED, "big-endian")


def test_version_2_other_alignments_and_odd_metadata(tmp_path, small):
    odd = {"general.alignment": 4096, "general.name": b"\xff\0", "general.many": list(range(70000))}
    other = SMALL.changed(odd).write(tmp_path / "m.gguf").read_bytes()
    usual, *others = read_contents(tmp_path, small, patched(small, "GGUF", 0, "<I", 2), other)
    assert len(usual) == 8 * 48 and others == [usual, usual]
    refused(*read_contents(tmp_path, patched(other, "alignment", 4, "<I", 48)), CORRUPT, "power of two")


def test_every_truncation(tmp_path, small):
    for line in read_contents(tmp_path, *(small[:length] for length in range(len(small)))):
        refused(line, CORRUPT, "download it again")


def test_damage_gives_an_answer_or_an_error(tmp_path, small):
    rng, contents = random.Random(0), []
    for at in range(small.index(NAME.encode()) + len(NAME) + 32):
        contents.append(small[:at] + bytes([rng.choice([0, 1, 2, 9, 0x7F, 0x80, 0xFF])]) + small[at + 1 :])
    lines = read_contents(tmp_path, *contents)
    assert len(lines) == len(contents)
    assert all(re.fullmatch(r"[0-9a-f]{384}|[1-4] .*\.gguf.*", line) for line in lines)


# ---- Splits ----


@pytest.fixture
def splits(tmp_path):
    file = SMALL.changed(tensors={"blk.0.attn_norm.weight": stored(np.ones(24))})
    file.write(tmp_path / "é m.gguf", split_max_tensors=1, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_any_split_stands_for_the_set(tmp_path, small, splits):
    (tmp_path / "elsewhere").mkdir()
    links = [tmp_path / "link", tmp_path / "elsewhere" / splits[0].name]
    for link in links:
        link.symlink_to(splits[0])
    assert len(splits) == 4 and read(*splits, *links) == read_contents(tmp_path, small) * 6


def test_splits_that_do_not_make_a_set(tmp_path, splits):
    first, second, third, last = splits
    refused(*read_contents(tmp_path, first.read_bytes()), INVALID, "split 1 of 4", "NAME-00001-of-00004.gguf")
    first.write_bytes(patched(first.read_bytes(), "split.tensors.count", 4, "<i", 5))
    refused(*read(first), CORRUPT, "5 tensors, but they hold 3")
    last.unlink()
    refused(*read(first), NOT_FOUND, "split 4 of 4", last.name)
    third.replace(second)
    refused(*read(first), INVALID, f"{second} is split 3 of 4")
