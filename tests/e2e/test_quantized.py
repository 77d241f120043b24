"""Quantized safetensors, against what each format's own library stores and reads, which
tools/quantized_references.py has recorded. `pytest -rP` shows each model's gap."""

import dataclasses
import json
import math
import os
import re
import subprocess

import numpy as np
import pytest
from harness import ROOT, failure, run, serve, tool
from mock_hub import Hub, running
from tiny_quantized import MODELS, digest, stored, weights_digest

REFERENCE = json.loads((ROOT / "tests/reference/tiny_quantized.json").read_text())

# On the mean gap in logprobs. Where a scheme says how inputs are rounded, the reference does the same.
BOUND = 0.02

Q_PROJ = "model.layers.0.self_attn.q_proj"


def read(folder, shapes):
    """The values of these tensors, and the words that describe their formats."""
    arguments = [word for name, shape in shapes.items() for word in (name, *(0, 0, *shape)[-3:])]
    command = [tool("quantized_read"), folder, folder / "values", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = np.split(np.fromfile(folder / "values", np.float32), ends[:-1])
    values = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    return values, dict(zip(shapes, map(str.split, result.stdout.splitlines()), strict=True))


def read_layers(folder, name):
    return read(folder, {key: layer.codes.shape for key, layer in MODELS[name].layers.items()})


def gap(folder, name):
    with serve(folder, "--dtype", "float32", "--kv-cache-dtype", "float32") as server:
        reply = server.generate(MODELS[name].prompt(), {"logprob_start_len": 0}, max_new_tokens=0)
    logprobs = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    result = np.abs(np.subtract(logprobs, REFERENCE[name]["logprobs"])).mean()
    print(f"mean gap {result:.6f}")
    return result


def write(folder, name, tensors=None, keys=None):
    """Each of `tensors` is a new one, None to drop one, or a function of the old array. A key may be a path
    through the config, with slashes."""
    model, everything = MODELS[name], MODELS[name].tensors()
    for key, change in (tensors or {}).items():
        everything[key] = (everything[key][0], change(everything[key][1])) if callable(change) else change
    quantization = json.loads(json.dumps(model.quantization))
    for path, value in (keys or {}).items():
        *parents, key = path.split("/")
        holder = quantization
        for parent in parents:
            holder = holder[parent]
        holder[key] = value
    everything = {key: value for key, value in everything.items() if value}
    return dataclasses.replace(model, quantization=quantization).write(folder, everything)


def generate(folder, *flags):
    return run("generate", "--model-path", folder, "--prompt", "a", "--max-new-tokens", 1, *flags)


def assert_refused(folder, *parts, flags=()):
    line = failure(generate(folder, *flags))
    for part in parts:
        assert part in line


def put(value, place=-1):
    def change(array):
        array = array.copy()
        array.flat[place] = value
        return array

    return change


# ---- What is read ----


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_those_that_the_formats_library_reads(tmp_path, name):
    model = MODELS[name]
    assert digest(model.packed()) == REFERENCE[name]["packed"], "run tools/quantized_references.py"
    weights, formats = read_layers(model.write(tmp_path), name)
    assert weights_digest(weights) == REFERENCE[name]["weights"]
    for key, layer in model.layers.items():
        scheme = layer.scheme
        _, zero_points, ordered, inputs, scale, zero = formats[key]
        assert int(zero_points) == scheme.asymmetric
        assert int(ordered) == scheme.act_order
        assert inputs == ("any" if scheme.inputs in ("", "fp8") else scheme.inputs)
        if inputs == "static":
            assert [float(scale), float(zero)] == np.concatenate(layer.static_input()).tolist()


@pytest.mark.parametrize("name", MODELS)
def test_tiny_model(tmp_path, name):
    assert gap(MODELS[name].write(tmp_path), name) <= BOUND


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("modelslim-w8a8-smoothed", "input_layernorm.bias"),
        ("modelslim-w8a8-smoothed", "post_attention_layernorm.bias"),
        ("modelslim-w8a8-smoothed", "model.norm.bias"),
        ("modelslim-w8a8-smoothed", "v_proj.bias"),
        ("modelslim-w8a8-smoothed", "down_proj.bias"),
        ("modelslim-w4a8", "q_a_layernorm.bias"),
        ("gptq-act-order", "o_proj.bias"),
    ],
)
def test_dropped_bias_exceeds_the_bound(tmp_path, name, ending):
    dropped = {key: None for key in MODELS[name].floats if key.endswith(ending)}
    assert gap(write(tmp_path, name, dropped), name) > BOUND


@pytest.mark.parametrize(
    ("name", "ending"), [("modelslim-w8a8", "bias"), ("modelslim-w8a8-smoothed", "extra_bias")]
)
def test_static_bias_comes_from_quant_bias(tmp_path, name, ending):
    layer = MODELS[name].layers[f"{Q_PROJ}.weight"]
    values, _ = read(
        write(tmp_path, name, {f"{Q_PROJ}.bias": None}),
        {layer.name: layer.codes.shape, f"{Q_PROJ}.{ending}": layer.bias.shape},
    )
    step = layer.static_input()[0] * layer.scales[:, 0]
    assert (np.abs(values[f"{Q_PROJ}.{ending}"] - layer.bias) <= step * 0.51).all()


def test_start_up_names_the_formats_and_counts_packed_bytes(tmp_path):
    model = MODELS["ct-w4a8"]
    base = dataclasses.replace(model.base, config=model.base.config | {"moe_intermediate_size": 1024})
    folder = dataclasses.replace(model, base=base).write(tmp_path)
    assert 1.5e6 < (folder / "model.safetensors").stat().st_size < 2.5e6
    assert "(2 MB of W4A8 and bfloat16)" in generate(folder, "--log-level", "info").stderr


def test_experts_of_different_formats_are_expanded(tmp_path):
    name, key = "modelslim-w8a8-dynamic", "model.layers.1.mlp.experts.2.up_proj.weight"
    floats = stored(MODELS[name].layers[key].weights(), "float32")
    folder = write(tmp_path, name, {key: floats, f"{key}_scale": None, f"{key}_offset": None})
    assert re.search(f"{key} are not quantized alike.*expanded", generate(folder).stderr)
    assert gap(folder, name) <= BOUND


def unpacked_zero_points():
    layer = MODELS["ct-w4a16-act-order"].layers[f"{Q_PROJ}.weight"]
    return {f"{layer.name}_zero_point": stored(layer.zeros, "I8")}


ONE, ZEROS = stored(np.ones(1), "float32"), stored(np.zeros(32), "float16")
GROUP = "config_groups/group_0"

# fmt: off
HARMLESS = {
    "unpacked zero points": ("ct-w4a16-act-order", unpacked_zero_points(), {}),
    "format at the top only": ("ct-w8a8", {}, {f"{GROUP}/format": None, "format": "naive-quantized"}),
    "strategy implied": ("ct-w4a8", {}, {f"{GROUP}/weights/strategy": None, "quant_method": None}),
    "dense sparsity": ("ct-w8a8", {}, {"sparsity_config": {"format": "dense"}, "transform_config": {}}),
    "cache scales": ("ct-w8a8", {"model.layers.0.self_attn.k_scale": ONE},
                     {"kv_cache_scheme": {"num_bits": 8}}),
    "needless zeros": ("ct-w8a8", {f"{Q_PROJ}.weight_zero_point": stored(np.zeros((126, 1)), "I8")}, {}),
    "scales without an axis": ("ct-w8a8", {f"{Q_PROJ}.weight_scale": np.ravel}, {}),
    "no g_idx": ("gptq", {f"{Q_PROJ}.g_idx": None}, {"use_exllama": True, "meta": {"a": 1}}),
    "sym is wrong": ("gptq-act-order", {}, {"sym": True}),
    "size of another layer's groups": ("modelslim-w4a8-groups", {}, {"group_size": 32}),
    "int8 cache": ("modelslim-w8a8", {"model.layers.0.self_attn.k_proj.kv_cache_scale": ONE},
                   {"kv_cache_type": "C8"}),
    "idle norm tensors": ("modelslim-w8a8-smoothed", {"model.layers.0.self_attn.q_norm.bias": ZEROS,
                                                      "model.norm.module.weight": ONE}, {}),
}
# fmt: on


@pytest.mark.parametrize("case", HARMLESS)
def test_variant_gives_the_same_weights(tmp_path, case):
    name, tensors, keys = HARMLESS[case]
    weights, _ = read_layers(write(tmp_path, name, tensors, keys), name)
    assert weights_digest(weights) == REFERENCE[name]["weights"]
    assert generate(tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("name", "key"), [("ct-w8a8", "compression_config"), ("modelslim-w8a8", "quantization_config")]
)
def test_config_in_its_other_place(tmp_path, name, key):
    model = MODELS[name]
    (model.write(tmp_path) / model.config_file).unlink()
    (tmp_path / "config.json").write_text(json.dumps(model.base.config | {key: model.description()}))
    assert weights_digest(read_layers(tmp_path, name)[0]) == REFERENCE[name]["weights"]


def test_modelslim_files_come_before_a_leftover_index(tmp_path):
    folder = MODELS["modelslim-w4a8"].write(tmp_path)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "gone.safetensors"}})
    )
    assert generate(folder).returncode == 0


@pytest.mark.parametrize(
    "name", ["modelslim-w4a8", "modelslim-w8a8-smoothed", "gptq-act-order", "awq-experts"]
)
def test_download_has_the_config(tmp_path, name):
    files = {path.name: path.read_bytes() for path in MODELS[name].write(tmp_path / "model").iterdir()}
    with running(Hub("org/tiny")) as hub:
        hub.publish(files)
        command = [tool("hub_locate"), "org/tiny", f"endpoint={hub.url}", f"cache_dir={tmp_path / 'cache'}"]
        folder = subprocess.check_output(command, text=True, env=os.environ | {"no_proxy": "127.0.0.1"})
    assert sorted(os.listdir(folder.strip())) == sorted(files)


def test_float_conversion_that_kept_its_quantization_config(tmp_path):
    model = MODELS["fp8-block"]
    assert generate(dataclasses.replace(model.base, config=model.config).write(tmp_path)).returncode == 0


# ---- What is refused ----

MXFP4_DOWN = "model.layers.1.mlp.experts.down_proj"
DOWN = "model.layers.0.mlp.down_proj"
BF16_NAN, F16_INFINITY = 0x7FC0, 0x7C00

# fmt: off
BAD_TENSORS = [
    ("ct-w8a8", f"{Q_PROJ}.weight_scale", lambda array: array[:-1], "calls for [126, 1]"),
    ("ct-w4a8", f"{Q_PROJ}.weight_scale", np.transpose, "[4, 128], but the config calls for [128, 4]"),
    ("awq", f"{Q_PROJ}.scales", lambda array: array[:1], "calls for [2, 128]"),
    ("awq", f"{Q_PROJ}.qzeros", lambda array: array[:, 1:], "calls for [2, 16]"),
    ("fp8-block", f"{DOWN}.weight_scale_inv", lambda array: array[:1], "calls for [8, 1]"),
    ("gpt-oss-mxfp4", f"{MXFP4_DOWN}_scales", lambda array: array[1:], "calls for [4, 128, 2]"),
    ("gpt-oss-mxfp4", f"{MXFP4_DOWN}_blocks", lambda array: array[..., 1:], "calls for [4, 128, 2, 16]"),
    ("modelslim-w8a8", f"{Q_PROJ}.quant_bias", lambda array: array[1:], "calls for [128]"),
    ("modelslim-w8a8", f"{Q_PROJ}.input_scale", lambda array: array.repeat(2), "calls for [1]"),
    ("gptq", f"{Q_PROJ}.g_idx", lambda array: array[1:], "calls for [128]"),
    ("ct-w4a8", f"{Q_PROJ}.weight_shape", put(127), "127, but the config calls for 128"),

    ("ct-w8a8", f"{Q_PROJ}.weight_scale", put(BF16_NAN), "NaN"),
    ("gptq", f"{Q_PROJ}.scales", put(F16_INFINITY), "infinity"),
    ("gpt-oss-mxfp4", f"{MXFP4_DOWN}_scales", put(255), "NaN"),
    ("modelslim-w8a8", f"{Q_PROJ}.deq_scale", put(np.nan), "NaN"),
    ("modelslim-w8a8", f"{Q_PROJ}.input_offset", put(np.nan), "NaN"),
    ("modelslim-w4a8-unpacked", f"{DOWN}.weight_scale_second", put(np.nan), "NaN"),
    ("ct-w8a8-static", f"{Q_PROJ}.input_scale", put(0), "must be above 0"),
    ("fp8-block", f"{DOWN}.weight", put(0xFF), "NaN"),
    ("modelslim-mxfp8", f"{DOWN}.weight", put(0x7F, 0), "NaN"),
    ("modelslim-w4a8-unpacked", f"{DOWN}.weight", put(8), "does not fit in 4 bits"),
    ("modelslim-w4a8-unpacked", f"{DOWN}.weight_offset", put(3), "holds 3"),
    ("modelslim-w8a8-smoothed", "model.layers.0.self_attn.k_norm.bias", ONE, "holds 1"),
    ("ct-w8a8", f"{Q_PROJ}.weight_zero_point", stored(np.ones((126, 1)), "I8"), "holds 1"),
    ("gptq-act-order", f"{Q_PROJ}.g_idx", put(2), "names group 2, but the groups are 0 to 1"),
    ("gptq-act-order", f"{Q_PROJ}.g_idx", np.zeros_like, "too many columns in group 0"),
    ("ct-w4a16-act-order", f"{Q_PROJ}.weight_g_idx", put(-1), "names group -1"),

    ("ct-w8a8", f"{Q_PROJ}.weight_scale", None, "is missing"),
    ("ct-w8a8-static", f"{Q_PROJ}.input_zero_point", None, "is missing"),
    ("awq", f"{Q_PROJ}.qzeros", None, "is missing"),
    ("ct-w8a8", f"{Q_PROJ}.weight", stored(np.ones((126, 77)), "bfloat16"), "BF16, but"),
    ("ct-mxfp4", f"{Q_PROJ}.weight_scale", stored(np.ones((128, 4)), "float32"), "must be E8M0"),
    ("ct-w8a8", f"{Q_PROJ}.weight_scale", stored(np.ones((126, 1)), "U8"), "must be floats"),
    ("ct-mxfp4", f"{Q_PROJ}.weight_global_scale", ONE, "no use"),
    ("ct-w8a8", "model.norm.bias", stored(np.ones(77), "float32"), "no use"),
    ("modelslim-w8a8", f"{Q_PROJ}.heads_rotation", ONE, "no use"),
]

BAD_KEYS = [
    ("gptq", "quant_method", "bitsandbytes", "tensor model.layers.0."),
    ("modelslim-w8a8", f"{Q_PROJ}.weight", "W4A4_FLATQUANT_DYNAMIC", f"tensor {Q_PROJ}.weight"),
    ("modelslim-w8a8", f"{Q_PROJ}.weight", "FLOAT", f"tensor {Q_PROJ}.weight"),
    ("modelslim-w8a8", "metadata", {"quarot": {}}, "rotations"),
    ("modelslim-w8a8", "novelty", "x", "does not support that key"),
    ("ct-mxfp4", f"{GROUP}/format", "nvfp4-pack-quantized", f"tensor {Q_PROJ}.weight"),
    ("ct-w8a8", f"{GROUP}/format", "float-quantized", "does not hold symmetric integers of 8 bits"),
    ("ct-w8a8", f"{GROUP}/weights/strategy", "tensor_group", "must be one of"),
    ("ct-w8a8", f"{GROUP}/weights/num_bits", 16, "from 2 to 8"),
    ("ct-w8a8", f"{GROUP}/weights/sub_block_structure", [1, 2], "does not support that key"),
    ("ct-w8a8", f"{GROUP}/targets", [1], "list of names"),
    ("ct-w8a8", "config_groups", {"W8A8": ["Linear"]}, "must be an object"),
    ("ct-w8a8", "transform_config", {"config_groups": {}}, "rotations"),
    ("ct-w8a8", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse storage"),
    ("fp8-block", "fmt", "e5m2", "e4m3"),
    ("fp8-block", "weight_block_size", [0, 128], "two sizes"),
    ("fp8-block", "expert_dtype", "fp4", "does not support that key"),
    ("awq", "version", "gemv", "must be gemm"),
    ("awq", "backend", "llm-awq", "packing"),
    ("awq", "bits", 3, "must be 4"),
    ("gptq", "bits", 5, "2, 3, 4 or 8"),
    ("gptq", "checkpoint_format", "marlin", "gptq or gptq_v2"),
    ("gptq", "is_marlin_format", True, "does not support that key"),
    ("gptq", "rotation", "hadamard", "does not support that key"),
    ("gptq", "pack_dtype", "int16", "int32"),
]
# fmt: on


@pytest.mark.parametrize(
    ("name", "key", "change", "text"),
    BAD_TENSORS,
    ids=[f"{row[0]}: {row[1]}: {row[3]}" for row in BAD_TENSORS],
)
def test_bad_tensor_is_refused_by_name(tmp_path, name, key, change, text):
    assert_refused(write(tmp_path, name, {key: change}), key, text)


@pytest.mark.parametrize(("name", "key", "value", "text"), BAD_KEYS, ids=str)
def test_bad_key_is_refused_by_name(tmp_path, name, key, value, text):
    quoted = value if isinstance(value, str) else ""
    assert_refused(
        write(tmp_path, name, keys={key: value}), MODELS[name].config_file, key.split("/")[-1], quoted, text
    )


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"ignore": ["re:.*q_proj"]}, "ignore list"),
        ({f"{GROUP}/targets": ["re:self_attn"]}, "none of config_groups"),
        ({"ignore": ["re:(("]}, "is not valid"),
        ({"ignore": [r"re:(.*.*)*\d\d"]}, "steps to match"),
    ],
    ids=str,
)
def test_bad_targets(tmp_path, keys, text):
    assert_refused(write(tmp_path, "ct-w8a8", keys=keys), text)


def test_weights_without_their_description(tmp_path):
    (MODELS["modelslim-w8a8"].write(tmp_path) / "quant_model_description.json").unlink()
    assert_refused(tmp_path, f"{Q_PROJ}.weight", "no quantization config")


def test_two_descriptions(tmp_path):
    (MODELS["modelslim-w8a8-smoothed"].write(tmp_path) / "quant_model_description_w8a16.json").write_text(
        "{}"
    )
    assert_refused(tmp_path, "_w8a8.json", "_w8a16.json")


def test_override_of_the_quantization_config(tmp_path):
    flags = ("--json-model-override-args", json.dumps({"quantization_config": {"bits": 8}}))
    assert_refused(MODELS["gptq"].write(tmp_path), "an override cannot", flags=flags)


@pytest.mark.parametrize("name", ["gptq-act-order", "awq", "ct-w4a16-act-order", "modelslim-w8a8"])
def test_sizes_far_beyond_the_file_allocate_nothing(tmp_path, name):
    command = [tool("quantized_read"), MODELS[name].write(tmp_path), tmp_path / "values", f"{Q_PROJ}.weight"]
    result = subprocess.run([*command, "0", str(2**24), str(2**36)], capture_output=True, text=True)
    assert result.returncode == 1 and "but the config calls for" in result.stdout
