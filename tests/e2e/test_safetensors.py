"""Reads checkpoints. The safetensors package writes the good files and must also refuse the bad ones."""

import json
import math
import os
import random
import struct
import subprocess

import numpy as np
import pytest
import safetensors
from harness import tool

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
INVALID, UNSUPPORTED, NOT_FOUND, CORRUPT = range(1, 5)
SIZES = {
    1: "bool int8 uint8 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2",
    2: "bfloat16 float16 int16 uint16",
    4: "float32 int32 uint32",
    8: "float64 int64 uint64 complex64",
}
SIZE_OF = {dtype: size for size, dtypes in SIZES.items() for dtype in dtypes.split()}


def save(path, tensors):
    """Writes {name: (dtype, shape)} with random bytes, and returns {name: (dtype, bytes)}."""
    made, specs = {}, {}
    for name, (dtype, shape) in tensors.items():
        data = random.Random(path.name + name).randbytes(math.prod(shape) * SIZE_OF[dtype])
        made[name] = dtype, data
        address = np.frombuffer(data, np.uint8).ctypes.data
        specs[name] = safetensors.TensorSpec(dtype=dtype, shape=shape, data_ptr=address, data_len=len(data))
    path.parent.mkdir(exist_ok=True)
    safetensors.serialize_file(specs, path, {"format": "pt"})
    return made


def save_vector(path, name):
    return save(path, {name: ("float32", [3])})


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}))


def run(folder, shapes, code):
    words = [str(word) for name, shape in shapes.items() for word in [name, *["-", *shape][-2:]]]
    command = [tool("checkpoint_read"), folder, *words]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert (result.returncode, result.stderr) == (code, ""), result
    return result.stdout.splitlines()


def read(folder, shapes=None):
    """The tensors that were asked for, as `save` returns them, and the names of the others."""
    lines = [line.split(" ") for line in run(folder, shapes or {}, 0)]
    tensors = {line[0]: (line[1], bytes.fromhex(line[2])) for line in lines if line[0] != "unused"}
    return tensors, [line[1] for line in lines if line[0] == "unused"]


def fails(folder, status, *parts, shapes=None):
    (line,) = run(folder, shapes or {}, 1)
    assert line.startswith(f"{status} ") and all(str(part) in line for part in parts), line
    assert "; " in line, f"no remedy in {line}"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_rows_are_read_as_stored(tmp_path, dtype):
    shapes = {
        "one": [1, 1],
        "tall": [67, 3],
        "wide": [2, 1001],
        "vector": [37],
        'é"\\': [16, 5],
        "none": [0, 4],
    }
    expected = save(tmp_path / SINGLE, {name: (dtype, shape) for name, shape in shapes.items()})
    assert read(tmp_path, shapes) == (expected, [])


def test_other_types_and_ranks_are_only_unused(tmp_path):
    others = {dtype: (dtype, [2, 3]) for dtype in SIZE_OF} | {
        "scalar": ("int64", []),
        "deep": ("float32", [2] * 9),
    }
    expected = save(tmp_path / SINGLE, others | {"w": ("bfloat16", [3, 5])})
    assert read(tmp_path, {"w": [3, 5]}) == ({"w": expected["w"]}, sorted(others))


def test_the_real_model(smollm2):
    theirs = dict(safetensors.deserialize((smollm2 / SINGLE).read_bytes()))
    names = ["model.norm.weight", "model.layers.29.self_attn.k_proj.weight"]
    tensors, unused = read(smollm2, {name: theirs[name]["shape"] for name in names})
    assert tensors == {name: ("bfloat16", theirs[name]["data"]) for name in names}
    assert unused == sorted(theirs.keys() - names)


def test_a_tensor_that_does_not_fit(tmp_path):
    tensors = {
        "w": ("float32", [3, 5]),
        "row": ("float32", [1, 5]),
        "deep": ("float32", [1] * 9),
        "fp8": ("float8_e4m3fn", [3, 5]),
        "double": ("float64", [3, 5]),
        "nf4.weight": ("uint8", [8, 1]),
        "gptq.qweight": ("int32", [1, 3]),
    }
    save(tmp_path / SINGLE, tensors)
    fails(
        tmp_path, NOT_FOUND, "tensor lm_head.weight is missing", tmp_path, shapes={"lm_head.weight": [3, 5]}
    )
    fails(tmp_path, INVALID, "tensor w", SINGLE, "shape [3, 5]", "calls for [5, 3]", shapes={"w": [5, 3]})
    fails(tmp_path, INVALID, "shape [1, 5]", "calls for [5]", shapes={"row": [5]})
    fails(tmp_path, INVALID, "shape [1, 1, 1, 1, 1, 1, ...]", shapes={"deep": [1, 1]})
    fails(tmp_path, UNSUPPORTED, "quantized as F8_E4M3", shapes={"fp8": [3, 5]})
    fails(tmp_path, UNSUPPORTED, "stored as F64", shapes={"double": [3, 5]})
    fails(tmp_path, UNSUPPORTED, "quantized as U8", shapes={"nf4.weight": [4, 4]})
    fails(tmp_path, UNSUPPORTED, "gptq.qweight", "quantized", shapes={"gptq.weight": [3, 8]})


# ---- Which files ----


def test_shards_of_an_index(tmp_path):
    folder = tmp_path / "modèle 1"
    expected = save(folder / "first.safetensors", {"a": ("bfloat16", [20, 3]), "c": ("float16", [2])})
    expected |= save_vector(folder / "sub" / "second.safetensors", "b") | save_vector(tmp_path / "blob", "d")
    (folder / "third.safetensors").symlink_to("../blob")
    save_vector(folder / "consolidated.safetensors", "a")
    files = {"a": "first", "b": "sub/second", "c": "first", "d": "third"}
    write_index(folder, {name: f"{file}.safetensors" for name, file in files.items()})
    (folder / INDEX).write_bytes(b"\xef\xbb\xbf" + (folder / INDEX).read_bytes().replace(b", ", b",\r\n"))
    assert read(folder, {"a": [20, 3], "b": [3], "c": [2], "d": [3]}) == (expected, [])


def test_the_order_of_preference(tmp_path):
    for name in ("x", "y", "m-00001-of-00002", "m-00002-of-00002", "model", "adapter_model"):
        save_vector(tmp_path / f"{name}.safetensors", name)
    (tmp_path / "._x.safetensors").write_text("left by macOS")
    write_index(tmp_path, {"x": "x.safetensors"})
    assert read(tmp_path)[1] == ["model"]
    (tmp_path / SINGLE).unlink()
    assert read(tmp_path)[1] == ["x"]
    (tmp_path / INDEX).unlink()
    assert read(tmp_path)[1] == ["m-00001-of-00002", "m-00002-of-00002"]
    (tmp_path / "m-00002-of-00002.safetensors").unlink()
    fails(tmp_path, NOT_FOUND, "1 of the 2 shards")
    (tmp_path / "m-00001-of-00002.safetensors").unlink()
    assert read(tmp_path)[1] == ["x", "y"]


@pytest.mark.parametrize(
    "name, status, part",
    [
        ("config.json", NOT_FOUND, "--load-format dummy"),
        ("pytorch_model.bin", CORRUPT, "torch.save"),
        ("pytorch_model-00001-of-00002.bin", UNSUPPORTED, "pytorch_model.bin.index.json"),
        ("tiny.Q8_0.gguf", UNSUPPORTED, "GGUF"),
        ("adapter_model.safetensors", UNSUPPORTED, "LoRA"),
    ],
)
def test_a_folder_without_weights(tmp_path, name, status, part):
    (tmp_path / name).touch()
    fails(tmp_path, status, tmp_path, part)


def test_bad_shards(tmp_path):
    folder = tmp_path / "model"
    for path in (folder / "a", folder / "b", tmp_path / "outside"):
        save_vector(path, "w")
    for outside in ("../outside", "a/../../outside", str(tmp_path / "outside"), ""):
        write_index(folder, {"w": outside})
        fails(folder, CORRUPT, INDEX, "inside the model's folder")
    for weight_map in (None, {}, ["a"], {"w": 1}, {"w": "a\0b"}):
        write_index(folder, weight_map)
        fails(folder, CORRUPT, INDEX, "weight_map")
    write_index(folder, {"w": "a", "v": "gone"})
    fails(folder, NOT_FOUND, f"{folder}/gone is missing")
    write_index(folder, {"w": "a", "v": "b"})
    fails(folder, CORRUPT, "tensor w is in both", folder / "a", folder / "b")
    (folder / INDEX).write_text('{"weight_map": {')
    fails(folder, CORRUPT, INDEX, "not valid JSON")


def test_names_that_are_not_files(tmp_path):
    (tmp_path / SINGLE).symlink_to("nowhere")
    fails(tmp_path, NOT_FOUND, SINGLE, "link to nothing")
    os.mkfifo(tmp_path / "nowhere")
    fails(tmp_path, INVALID, SINGLE, "not a regular file")


# ---- Bad files ----


def forge(header, data_size):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_size)


def entry(begin=0, **fields):
    return {"dtype": "F32", "shape": [2, 2], "data_offsets": [begin, begin + 16]} | fields


def one(**fields):
    return forge({"w": entry(**fields)}, 16)


TWICE = b'{"w": %s, "w": %s}' % tuple(json.dumps(entry(begin)).encode() for begin in (0, 16))
BAD_FILES = {
    "empty": (b"", "truncated"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
    "web page": (b"<!DOCTYPE html><html></html>", "web page"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(30), "GGUF"),
    "zip": (b"PK\3\4\0\0\x08\x08" + bytes(30), "PyTorch"),
    "zeros": (bytes(100), "header of 0 bytes"),
    "huge header": (b"\xff" * 8 + b"{}", f"header of {2**64 - 1} bytes"),
    "header past the end": (struct.pack("<Q", 99_000_000) + b"{}", "truncated"),
    "not json": (forge(b'{"w": ', 16), "JSON"),
    "not utf-8": (forge(b'{"\xff": 1}', 0), "JSON"),
    "array": (forge([], 0), "JSON object"),
    "deep": (forge(b'{"w":' + b"[" * 100_000, 0), "JSON"),
    "same name": (forge(TWICE, 32), "duplicate"),
    "no entry": (forge({"w\n": 1}, 0), "tensor w? in"),
    "no dtype": (one(dtype=None), "dtype"),
    "no shape": (one(shape=4), "shape"),
    "negative shape": (one(shape=[-2, -2]), "shape"),
    "fractional shape": (one(shape=[2.0, 2]), "shape"),
    "shape that wraps": (one(shape=[2**62 + 1, 4]), "too large"),
    "half a byte": (one(dtype="F4", shape=[33]), "whole bytes"),
    "shape against offsets": (one(shape=[2, 3]), "span 16 bytes, but its shape and dtype need 24"),
    "one offset": (one(data_offsets=[16]), "data_offsets"),
    "descending": (one(data_offsets=[16, 0]), "data_offsets"),
    "negative offset": (one(begin=-16), "data_offsets"),
    "far offset": (one(begin=2**63 - 17), "gap"),
    "huge tensor": (one(shape=[2**40], data_offsets=[0, 2**42]), "truncated"),
    "overlap": (forge({"a": entry(), "b": entry(8)}, 24), "overlaps"),
    "gap": (forge({"a": entry(), "b": entry(20)}, 36), "gap"),
    "short": (one()[:-1], "truncated"),
    "long": (one() + b"\0", "too long"),
}


def test_the_forgery_is_sound_until_spoiled(tmp_path):
    (tmp_path / SINGLE).write_bytes(one())
    assert len(safetensors.deserialize(one())) == 1
    assert read(tmp_path, {"w": [2, 2]}) == ({"w": ("float32", bytes(16))}, [])
    (tmp_path / SINGLE).write_bytes(one(dtype="F33"))
    fails(tmp_path, UNSUPPORTED, "tensor w", "F33")


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file(tmp_path, case):
    data, part = BAD_FILES[case]
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    (tmp_path / SINGLE).write_bytes(data)
    (line,) = run(tmp_path, {}, 1)
    assert line.startswith(f"{CORRUPT} ") and str(tmp_path / SINGLE) in line
    assert part in line.replace(str(tmp_path), "")
