"""--quantization at load, and `updraft quantize`, on tiny random models of odd widths."""

import dataclasses
import json
import resource
import signal
import subprocess

import numpy as np
import pytest
import safetensors
from harness import UPDRAFT, failure, run
from tiny_models import MODELS

SCHEMES = ["w8a8_int8", "w4a8_int8", "mxfp8", "mxfp4"]
TEXT = "It was late when the last of the guests went home, and nobody felt like clearing the table. " * 2
DENSE = MODELS["llama-tied"]


def succeed(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def quantize(model, scheme, output, *flags):
    succeed("quantize", model, "--quantization", scheme, "--output", output, *flags)
    return output


def compare(model, reference, *flags):
    return json.loads(
        succeed("perplexity", model, "--reference", reference, "--json", *flags, input=TEXT).stdout
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored(folder):
    """Every tensor of a folder, as the safetensors package reads it."""
    return {
        name: t
        for path in folder.glob("*.safetensors")
        for name, t in safetensors.deserialize(path.read_bytes())
    }


def with_outliers(model):
    """The same function, but with a few inputs of each matrix 30 times as large, as in real models."""
    tensors = model.tensors()
    for name, values in tensors.items():
        if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            values[::16] *= 30
        elif name.endswith(
            ("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")
        ):
            values[:, ::16] /= 30
        if name.endswith("up_proj.weight"):
            values[::16] *= 30
        elif name.endswith("down_proj.weight"):
            values[:, ::16] /= 30
    return tensors


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return DENSE.write(tmp_path_factory.mktemp("dense"))


# Each layout of experts, of attention and of biases, with each scheme at least twice.
CASES = [
    *(("llama-tied", scheme) for scheme in SCHEMES),
    ("llama-biases-head6", "w4a8_int8"),
    ("mistral-layer-types", "mxfp4"),
    ("granitemoe-tied", "w4a8_int8"),
    ("mixtral-sharded", "mxfp4"),
    ("qwen2_moe-fused-window", "w8a8_int8"),
    ("gpt_oss-sinks", "mxfp4"),
    ("deepseek_v2-fused-groups", "mxfp8"),
    ("deepseek_v3-yarn", "w4a8_int8"),
]


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_the_written_model_equals_the_one_made_at_load(tmp_path, name, scheme):
    model = MODELS[name].write(tmp_path / "model")
    output = quantize(model, scheme, tmp_path / "output", "--threads", 3, "--max-shard-size", "40k")
    flags = ("--quantization", scheme, "--reference-quantization", scheme, "--threads", 1)
    scores = compare(output, model, *flags)
    assert (scores["added_loss"], scores["added_loss_error"], scores["kl_divergence"]) == (0, 0, 0)


@pytest.mark.parametrize(
    "name", sorted({name for name, _ in CASES} | {"qwen2_moe-shared", "qwen3-yarn-window"})
)
def test_moving_factors_keeps_the_function(tmp_path, name):
    """Uneven rows make the factors differ. One that is applied on only one side gives 0.02 or more."""
    noise = np.random.default_rng(0)
    tensors = MODELS[name].tensors()
    for key, values in tensors.items():
        if key.endswith(("layernorm.weight", "v_proj.weight", "up_proj.weight", "w3.weight")):
            values *= noise.choice([0.2, 1.4], (len(values),) + (1,) * (values.ndim - 1)).astype("f4")
    model = MODELS[name].write(tmp_path, tensors)
    divergence = compare(model, model, "--quantization", "w8a8_int8")["kl_divergence"]
    assert 0 < divergence < 0.005


def test_outliers_cost_int8_little(tmp_path):
    model = DENSE.write(tmp_path, with_outliers(DENSE))
    divergence = compare(model, model, "--quantization", "w8a8_int8")["kl_divergence"]
    assert 0 < divergence < 0.005


def round_to_nearest(values):
    """In groups of 32, with the largest weight of each at -8."""
    groups = np.pad(values, [(0, 0), (0, -values.shape[1] % 32)]).reshape(len(values), -1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(2, keepdims=True), 2) / -8
    return (np.rint(groups / scales).clip(-8, 7) * scales).reshape(len(values), -1)[:, : values.shape[1]]


@pytest.mark.parametrize("scheme", ["w4a8_int8", "mxfp4"])
def test_four_bits_beat_rounding_to_nearest(tmp_path, scheme):
    """As in trained models, the weights are bell-shaped and the inputs share a mean."""
    noise = np.random.default_rng(0)
    tensors = {
        name: (v if v.ndim == 1 else noise.normal(0, v.std(), v.shape)).astype("f4")
        for name, v in DENSE.tensors().items()
    }
    tensors["model.embed_tokens.weight"] += 2 * tensors["model.embed_tokens.weight"][0]
    model = DENSE.write(tmp_path / "model", tensors)
    rounded = {name: round_to_nearest(v) if "_proj" in name else v for name, v in tensors.items()}
    baseline = compare(DENSE.write(tmp_path / "rounded", rounded), model)["kl_divergence"]
    divergence = compare(model, model, "--quantization", scheme)["kl_divergence"]
    assert 0 < divergence < 0.8 * baseline


def test_transposed_experts_are_written_one_by_one(tmp_path):
    model = MODELS["gpt_oss-sinks"]
    tensors = stored(quantize(model.write(tmp_path / "model"), "mxfp8", tmp_path / "output"))
    fused = model.stored_tensors()["model.layers.1.mlp.experts.gate_up_proj"]
    name = "model.layers.1.mlp.experts.7.up_proj.weight"
    codes, scales = (
        np.frombuffer(tensors[key]["data"], "u1").reshape(tensors[key]["shape"]).astype(int)
        for key in (name, name + "_scale")
    )
    exponents, fractions = codes >> 3 & 15, (codes & 7) / 8
    values = np.where(exponents, (1 + fractions) * 2.0 ** (exponents - 7), fractions / 64) * (-1) ** (
        codes >> 7
    )
    weights = values * np.repeat(2.0 ** (scales - 127), 32, 1)[:, : codes.shape[1]]
    np.testing.assert_allclose(weights, fused[7, :, 1::2].T, rtol=1 / 16, atol=1e-6)
    floats = {
        key.split(".")[-2] for key, t in tensors.items() if t["dtype"] == "BF16" and len(t["shape"]) == 2
    }
    assert floats == {"embed_tokens", "router", "lm_head"}


@pytest.mark.parametrize("name", ["gpt_oss-sinks", "deepseek_v3-yarn"])
def test_dummy_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name].config))
    flags = ("--load-format", "dummy", "--tokenizer-path", DENSE.write(tmp_path / "text"))
    result = succeed(
        "generate", tmp_path, *flags, "--quantization", "mxfp4", "--log-level", "info", input="a"
    )
    assert "MB of mxfp4 and " in result.stderr


def test_other_files_are_carried_over(tmp_path):
    model = DENSE.write(tmp_path / "mon modèle")
    (model / "additional_chat_templates").mkdir()
    carried = {
        "chat_template.jinja": b"\xef\xbb\xbfa\r\n",
        "additional_chat_templates/tools.jinja": b"b",
        "LICENSE": b"c",
    }
    for name, content in (carried | {"pytorch_model.bin": b"d"}).items():
        (model / name).write_bytes(content)
    (tmp_path / "blob").write_text('{"top_k": 7}')
    (model / "generation_config.json").symlink_to(tmp_path / "blob")
    config = (model / "config.json").read_bytes()
    (model / "config.json").write_bytes(b"\xef\xbb\xbf" + config.replace(b"\n", b"\r\n"))

    output = tmp_path / "new" / "à 4 bits"
    result = succeed("quantize", model, "--quantization", "w4a8_int8", "--output", f"{output}/")
    assert "calibrating: " in result.stderr and "writing: 0% of " in result.stderr and result.stdout == ""
    assert "has 101 columns" in result.stderr
    files = contents(output)
    assert files.keys() == {
        *carried,
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "model.safetensors",
    }
    assert files.items() >= carried.items() and not (output / "generation_config.json").is_symlink()
    assert files["config.json"].startswith(config.removesuffix(b"\n}\n"))
    assert json.loads(files["config.json"]).keys() == {*DENSE.config, "quantization_config"}
    assert list(output.parent.iterdir()) == [output]


def test_shards_hold_the_same_tensors_within_their_size(dense, tmp_path):
    whole = quantize(dense, "w4a8_int8", tmp_path / "whole")
    output = quantize(dense, "w4a8_int8", tmp_path / "shards", "--max-shard-size", "60k")
    index = json.loads((output / "model.safetensors.index.json").read_text())
    tensors, sizes = stored(output), dict.fromkeys(index["weight_map"].values(), 0)
    for name, file in index["weight_map"].items():
        sizes[file] += len(tensors[name]["data"])
    assert tensors == stored(whole) and tensors.keys() == index["weight_map"].keys()
    assert (
        len(sizes) > 1
        and max(sizes.values()) <= 60_000
        and sum(sizes.values()) == index["metadata"]["total_size"]
    )


def test_nothing_of_the_users_is_overwritten(dense, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "empty").mkdir()
    (tmp_path / "full" / ".notes").write_text("mine")
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "broken").symlink_to("nowhere")
    before = contents(tmp_path), contents(dense)
    for output, message in [
        (tmp_path / "full", "is not empty"),
        (dense, "is not empty"),
        (tmp_path / "full" / ".notes", "is not a folder"),
        (tmp_path / "broken", "is not a folder"),
        (tmp_path / "full" / ".notes" / "inside", "cannot make the folder"),
        (".", "the current folder"),
    ]:
        result = run("quantize", dense, "--quantization", "mxfp8", "--output", output, cwd=tmp_path / "empty")
        assert message in failure(result)
    assert (contents(tmp_path), contents(dense)) == before
    assert quantize(dense, "mxfp8", tmp_path / "link").is_symlink() and "config.json" in contents(
        tmp_path / "empty"
    )


@pytest.mark.parametrize("killed", [False, True])
def test_running_out_of_room_leaves_no_model(dense, tmp_path, killed):
    """A limit on the size of files fails a write or, by default, kills the process in the middle of one."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)

    flags = ("--quantization", "mxfp8", "--output", tmp_path / "output", "--threads", 1)
    result = run("quantize", dense, *flags, preexec_fn=limit)
    if killed:
        (draft,) = tmp_path.iterdir()
        assert result.returncode == -signal.SIGXFSZ and draft.name.startswith("output.partial-")
        assert "config.json is missing" in failure(run("generate", draft, "--prompt", "a"))
    else:
        assert "cannot write" in failure(result) and not any(tmp_path.iterdir())
    succeed("quantize", dense, *flags)


def test_an_interrupt_removes_the_draft(tmp_path):
    """The model is far too large to be finished first."""
    large = {"hidden_size": 1536, "intermediate_size": 2048, "num_hidden_layers": 500}
    model = DENSE.write(tmp_path / "model")
    (model / "config.json").write_text(json.dumps(DENSE.config | large))
    command = [
        UPDRAFT,
        "quantize",
        model,
        "--load-format",
        "dummy",
        "--quantization",
        "mxfp4",
        "--output",
        tmp_path / "output",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "writing: 0%" in process.stderr.readline()
        process.terminate()
        assert "interrupted" in process.stderr.read() and process.wait() == 1
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_extreme_weights(tmp_path, scheme):
    model = dataclasses.replace(DENSE, config=DENSE.config | {"num_hidden_layers": 1})
    tensors = model.tensors()
    tensors["model.layers.0.input_layernorm.weight"][:60] = 0
    tensors["model.layers.0.mlp.up_proj.weight"][:] = 0
    tensors["model.layers.0.self_attn.o_proj.weight"][:9] *= 1e-38
    folder = model.write(tmp_path / "model", tensors)
    assert compare(quantize(folder, scheme, tmp_path / "output"), folder)["kl_divergence"] < 0.1

    tensors["model.layers.0.mlp.down_proj.weight"][50, 3] = np.nan
    line = failure(
        run("quantize", model.write(folder, tensors), "--quantization", scheme, "--output", tmp_path / "bad")
    )
    assert "down_proj.weight holds a NaN" in line and {path.name for path in tmp_path.iterdir()} == {
        "model",
        "output",
    }


def test_the_flag_may_name_what_is_stored(dense, tmp_path):
    output = quantize(dense, "mxfp8", tmp_path / "output")
    succeed(
        "generate", output, "--prompt", "a", "--max-new-tokens", 1, "--quantization", "compressed-tensors"
    )
    for model, name, message in [
        (output, "awq_marlin", "is awq_marlin, but the checkpoint is already compressed-tensors"),
        (output, "w8a8_int8", "is w8a8_int8, but the checkpoint is already "),
        (dense, "gptq", "is gptq, but the weights are not quantized"),
        ("./no such folder", "bitsandbytes", "'bitsandbytes' is not supported; give w8a8_int8, "),
    ]:
        assert message in failure(run("generate", model, "--prompt", "a", "--quantization", name))
    line = failure(run("quantize", output, "--quantization", "mxfp8", "--output", tmp_path / "again"))
    assert "is already quantized, as compressed-tensors" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--output", "o"), "--quantization is required"),
        (("--quantization", "mxfp4"), "--output is required"),
        (("--output", "o", "--quantization", "awq"), "'awq' cannot be written"),
        (
            ("--output", "o", "--quantization", "mxfp4", "--json-model-override-args", '{"a": 1}'),
            "not be saved",
        ),
    ],
)
def test_usage(dense, tmp_path, flags, message):
    result = run("quantize", dense, *flags, cwd=tmp_path)
    assert message in failure(result) and result.returncode == 2 and not any(tmp_path.iterdir())
