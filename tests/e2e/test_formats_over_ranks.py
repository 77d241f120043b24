"""Every architecture, stored layout and weight format gives the bits of one rank when its matrices are cut at
rows that suit neither its words nor its blocks."""

import dataclasses
import json
import subprocess

import numpy as np
import pytest
import tiny_models
import tiny_quantized
from gguf_kit import Type, convert, lost_keys
from harness import tool

MODES = [
    ("tp-size", 3),
    ("tp-size", 5),
    ("tp-size", 2, "moe-a2a-backend", "deepep", "deepep-mode", "normal"),
]


def logits(path, *flags):
    command = [tool("logits_over_ranks"), "model-path", path, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def assert_same(path, *flags):
    expected = logits(path, *flags)
    values = np.frombuffer(expected, np.float32)
    assert np.isfinite(values).all() and values.std() > 0
    for mode in MODES:
        assert logits(path, *flags, *mode) == expected, mode


def assert_same_as_gguf(folder, model, file):
    assert_same(file.write(folder / "m.gguf"), "json-model-override-args", json.dumps(lost_keys(model)))


def resized(name, **sizes):
    model = tiny_models.MODELS[name]
    return dataclasses.replace(model, config=model.config | sizes)


@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_architecture(tmp_path, name):
    assert_same(tiny_models.MODELS[name].write(tmp_path))


def test_portable_kernels(tmp_path):
    assert_same(tiny_models.MODELS["gpt_oss-sinks"].write(tmp_path), "cpu-level", "portable")


@pytest.mark.parametrize("name", tiny_quantized.MODELS)
def test_quantized_safetensors(tmp_path, name):
    assert_same(tiny_quantized.MODELS[name].write(tmp_path))


@pytest.mark.parametrize(
    "name, kind",
    [("llama-tied", Type.Q5_1), ("gpt_oss-sinks", Type.MXFP4), ("deepseek_v2-lite-yarn", Type.Q8_0)],
)
def test_gguf_blocks(tmp_path, name, kind):
    sizes = {"moe_intermediate_size": 32} if "deepseek" in name else {}
    model = resized(name, hidden_size=64, intermediate_size=96, **sizes)
    assert_same_as_gguf(tmp_path, model, convert(model, kind))


@pytest.mark.parametrize("kind, size, scales", [(Type.Q4_K, 144, [0, 1]), (Type.Q6_K, 210, [104])])
def test_gguf_experts_of_one_block_a_row(tmp_path, kind, size, scales):
    """No rank's share of the activation is a whole block. The codes are random, under small scales."""
    model = resized("granitemoe-renamed", hidden_size=768, intermediate_size=256)
    file, random, changes = convert(model), np.random.default_rng(0), {}
    for name, (data, _) in file.tensors.items():
        if "_exps" in name:
            blocks = random.integers(0, 256, (*data.shape[:-1], data.shape[-1] // 256, size), np.uint8)
            blocks.view(np.float16)[..., scales] = 1e-4
            changes[name] = blocks.reshape(*data.shape[:-1], -1), kind
    assert changes
    assert_same_as_gguf(tmp_path, model, file.changed(tensors=changes))
