"""Reads pytorch_model.bin. Python's own pickle and zipfile write the files."""

import json
import math
import os
import pickle
import random
import subprocess
import zipfile

import pytest
from harness import run, tool
from test_safetensors import CORRUPT, UNSUPPORTED, fails, read
from tiny_models import MODELS, encode_values
from tiny_pickle import Storage, View, archive_records, encode_archive, encode_legacy, encode_zip

FILE = "pytorch_model.bin"
KINDS = {"BFloat16": ("bfloat16", 2), "Half": ("float16", 2), "Float": ("float32", 4), "Long": ("", 8)}


def storage(kind, count):
    return Storage(kind, count, random.Random(count).randbytes(count * KINDS[kind][1]))


SHARED, SMALL = storage("Half", 70001), storage("Float", 6)
STATE = {
    "whole": View(storage("BFloat16", 15), (5, 3)),
    "front": View(SHARED, (40, 7)),
    "back": View(SHARED, (3, 11), 70001 - 33, parameter=True),
    "café": View(SMALL, (6,)),
    "column": View(SMALL, (4, 1), 2, strides=(1, 99)),
}
STATE["tied"] = STATE["whole"]
OTHERS = {"ids": View(storage("Long", 3), (3,)), "scalar": View(SMALL, ())}


def check(folder, state=STATE, unused=()):
    def expected(view):
        dtype, size = KINDS[view.storage.kind]
        return dtype, view.storage.data[view.offset * size :][: math.prod(view.shape) * size]

    shapes = {name: view.shape for name, view in state.items()}
    assert read(folder, shapes) == ({name: expected(view) for name, view in state.items()}, list(unused))


def refused(folder, data, status, *parts):
    (folder / FILE).write_bytes(data)
    fails(folder, status, folder / FILE, *parts)


def with_pickle(data):
    return encode_zip(archive_records(STATE) | {"data.pkl": data})


@pytest.mark.parametrize("protocol", [2, 3, 4, 5, "legacy"])
def test_views_of_shared_storages(tmp_path, protocol):
    state = OTHERS | STATE
    (tmp_path / FILE).write_bytes(
        encode_legacy(state) if protocol == "legacy" else encode_archive(state, protocol)
    )
    check(tmp_path, unused=OTHERS)


def test_zip64(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 20)
    data = bytearray(encode_archive(STATE))
    assert b"PK\6\6" in data
    data[-10:-2] = b"\xff" * 8  # as when the directory really lies beyond 4 GiB
    (tmp_path / FILE).write_bytes(data)
    check(tmp_path)


def test_many_tensors_in_shards(tmp_path):
    state = {f"w{i}": View(storage("Float", i + 1), (1,), i) for i in range(300)}
    files = {name: f"pytorch_model-0000{1 + (name == 'w7')}-of-00002.bin" for name in state}
    for file in set(files.values()):
        (tmp_path / file).write_bytes(
            encode_archive({name: state[name] for name in state if files[name] == file})
        )
    (tmp_path / f"{FILE}.index.json").write_text(json.dumps({"weight_map": files}))
    check(tmp_path, state)


def test_a_model_answers_as_from_safetensors_which_come_first(tmp_path):
    def answer():
        result = run(
            "generate",
            "--model-path",
            tmp_path,
            "--prompt",
            "abc",
            "--temperature",
            0,
            "--max-new-tokens",
            12,
        )
        assert result.returncode == 0 and result.stdout, result
        return result.stdout

    model = MODELS["llama-tied"]
    (model.write(tmp_path) / FILE).write_bytes(b"not read")
    expected = answer()
    state = {
        name: View(Storage("BFloat16", values.size, encode_values(values, "bfloat16")), values.shape)
        for name, values in model.tensors().items()
    }
    (tmp_path / FILE).write_bytes(
        encode_archive(state | {"lm_head.weight": state["model.embed_tokens.weight"]})
    )
    (tmp_path / "model.safetensors").unlink()
    assert answer() == expected


@pytest.mark.parametrize("encode", [encode_archive, encode_legacy, lambda state: encode_archive(state, 4)])
def test_another_global_is_refused_by_name_and_not_called(tmp_path, encode):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    refused(tmp_path, encode(STATE | {"extra": Folder()}), UNSUPPORTED, "posix.mkdir")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "value, status, part",
    [
        (View(SMALL, (2, 3), strides=(1, 2)), UNSUPPORTED, "not contiguous"),
        (View(SMALL, (2, 3), strides=(0, 1)), UNSUPPORTED, "not contiguous"),
        (View(SMALL, (2, 3), 1), CORRUPT, "6 elements from element 1 of a storage of 6"),
        (View(SMALL, (2,), -1), CORRUPT, "of a storage of 6"),
        (View(SMALL, (-1,)), CORRUPT, "shape"),
        (View(SMALL, (2**32, 2**32)), CORRUPT, "shape"),
        (View(SMALL, (1,) * 7), CORRUPT, "at most 6"),
        (View(Storage("Float", 2**40, b"1234"), (2**40,)), CORRUPT, f"{2**42} bytes, but has 4"),
        (View(Storage("Float", 2**62, b""), (1,)), CORRUPT, "storage"),
        ({"w": STATE["whole"]}, UNSUPPORTED, "not a tensor"),
        (1.5, UNSUPPORTED, "not a tensor"),
    ],
)
def test_bad_entries(tmp_path, value, status, part):
    refused(tmp_path, encode_archive(STATE | {"odd": value}), status, "odd", part)


BAD_FILES = {
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", CORRUPT, "git lfs pull"),
    "bare pickle": (pickle.dumps({}), CORRUPT, "torch.save"),
    "truncated": (encode_archive(STATE)[:-30], CORRUPT, "truncated"),
    "truncated legacy": (encode_legacy(STATE)[:-1], CORRUPT, "truncated"),
    "compressed": (encode_zip(archive_records(STATE), zipfile.ZIP_DEFLATED), UNSUPPORTED, "compressed"),
    "big-endian": (encode_zip(archive_records(STATE) | {"byteorder": b"big"}), UNSUPPORTED, '"big"'),
    "no storage": (encode_zip({"data.pkl": archive_records(STATE)["data.pkl"]}), CORRUPT, "no record data/0"),
    "huge directory": (encode_archive(STATE)[:-10] + b"\xfe" * 4 + bytes(6), CORRUPT, "zip directory of"),
    "huge text": (with_pickle(b"\x80\x02X\xff\xff\xff\xff."), CORRUPT, "malformed"),
    "huge memo": (with_pickle(b"\x80\x02}r\xff\xff\xff\xff."), CORRUPT, "malformed"),
    "deep": (with_pickle(b"\x80\x02N" + b"\x85" * 100_000 + b"."), UNSUPPORTED, "dict of tensors"),
    "endless": (with_pickle(b"N" * (2**22 + 1)), UNSUPPORTED, "more than 4194304 values"),
    "instance": (with_pickle(b"(ios\ngetcwd\n."), UNSUPPORTED, "instruction 0x69"),
    "long name": (encode_archive({"w" * 256: STATE["whole"]}), UNSUPPORTED, "under 256 bytes"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(tmp_path, name):
    refused(tmp_path, *BAD_FILES[name])


@pytest.mark.parametrize("encode", [encode_archive, encode_legacy])
def test_damage_is_an_error_or_harmless(tmp_path, encode):
    whole, dice = (
        encode({"a": View(SMALL, (2, 3)), "b": View(SMALL, (2,), 1, parameter=True)}),
        random.Random(1),
    )
    codes = set()
    for _ in range(40):
        data = bytearray(whole)
        for _ in range(dice.randint(1, 3)):
            data[dice.randrange(len(data))] = dice.choice([dice.randrange(256), dice.choice(whole)])
        (tmp_path / FILE).write_bytes(data)
        result = subprocess.run(
            [tool("checkpoint_read"), tmp_path, "a", "2", "3"], capture_output=True, timeout=60
        )
        assert result.returncode in (0, 1) and not result.stderr, bytes(data)
        codes.add(result.returncode)
    assert 1 in codes
