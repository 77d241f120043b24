"""Quantized models on the Ascend back end, through the double. `pytest -rP` shows each gap."""

import dataclasses
import re

import pytest
from ascend_kit import Case, on_npu
from card_kit import (
    BOUND,
    COARSE_BOUND,
    QUANTIZED,
    REFERENCE,
    TINY,
    assert_all_on_the_device,
    gap,
    on_cpu,
    score,
)
from gguf_kit import Type, convert

DYNAMIC = {"aclnnDynamicQuant", "aclnnQuantMatmulV5"}
STATIC = {"aclnnAscendQuantV3", "aclnnQuantMatmulV5"}
WEIGHTS = {"aclnnWeightQuantBatchMatmulV2"}
MX = {"aclnnDynamicMxQuant", "aclnnQuantMatmulV5"}
NONE = set()


def coarse(name, chip):
    return Case(name, chip, bound=COARSE_BOUND)


# The quantized operators that each launches, and why some of its weights grow.
NO_FP8, OTHER_FORMAT = "this chip has no FP8 or FP4", "no operator here takes their format"
CASES = {
    coarse("modelslim-w8a8", "A2"): (STATIC, None),
    Case("modelslim-w8a8-dynamic", "A2"): (DYNAMIC | WEIGHTS, None),
    Case("modelslim-w8a8-dynamic", "950"): (DYNAMIC | WEIGHTS, None),
    Case("modelslim-w8a8-smoothed", "A3"): (DYNAMIC, "it is fused with floats"),
    coarse("modelslim-w4a8", "950"): (STATIC | DYNAMIC, None),
    Case("modelslim-w4a8-groups", "A2"): (DYNAMIC, None),
    Case("modelslim-w4a8-unpacked", "950"): (WEIGHTS, None),
    coarse("modelslim-mxfp8", "A3"): (NONE, NO_FP8),
    coarse("modelslim-mxfp8", "950"): (MX, None),
    coarse("modelslim-w4a8-mxfp", "A2"): (NONE, NO_FP8),
    coarse("modelslim-w4a8-mxfp", "950"): (MX, "FP4 experts are widened to FP8"),
    Case("ct-w8a8", "950"): (DYNAMIC, None),
    coarse("ct-w8a8-static", "A2"): (STATIC | DYNAMIC, None),
    Case("ct-w4a8", "A2"): (WEIGHTS, None),
    Case("ct-w4a16-act-order", "950"): (NONE, "its columns are reordered"),
    coarse("ct-mxfp4", "A2"): (NONE, NO_FP8),
    coarse("ct-mxfp4", "950"): (MX, None),
    coarse("ct-mxfp8", "950"): (MX, None),
    Case("ct-mixed", "A2"): (WEIGHTS, "rows are looked up in it"),
    Case("ct-fused", "950"): (NONE, OTHER_FORMAT),
    Case("fp8-block", "A2"): (NONE, NO_FP8),
    Case("fp8-fused", "950"): (NONE, OTHER_FORMAT),
    Case("fp8-tensor", "A3"): (NONE, NO_FP8),
    Case("gpt-oss-mxfp4", "A2"): (NONE, NO_FP8),
    coarse("gpt-oss-mxfp4", "950"): ({"aclnnDynamicMxQuant"}, "rows are rounded to MXFP8"),
    Case("awq", "A2"): (WEIGHTS, None),
    Case("awq-experts", "950"): (WEIGHTS, None),
    Case("gptq", "950"): (WEIGHTS, OTHER_FORMAT),
    Case("gptq-act-order", "A2"): (NONE, "its columns are reordered"),
    Case("gptq-v1-mixed", "A2"): (WEIGHTS, OTHER_FORMAT),
    Case("gptq-v2-experts", "A3"): (WEIGHTS, OTHER_FORMAT),
}


def quantized_operators(server):
    return server.trace.operators() & (DYNAMIC | STATIC | WEIGHTS | MX)


def growth(server):
    """The megabytes before and after expansion, or None."""
    sizes = re.search(
        r"([\d.]+) MB of quantized weights are expanded at load, and take ([\d.]+) MB", server.log()
    )
    return sizes and (float(sizes[1]), float(sizes[2]))


def test_every_format_has_a_case():
    assert {case.name for case in CASES} == set(QUANTIZED)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_tiny_model(tmp_path, case):
    operators, reason = CASES[case]
    with case.serve(tmp_path) as server:
        assert_all_on_the_device(server)
        assert case.prefill_gap(server) <= case.bound
        assert quantized_operators(server) == operators
        assert bool(growth(server)) == bool(reason)
        assert not reason or reason in server.log()


def test_expansion_is_exact_and_the_coarse_bound_is_the_rounding_of_rows(tmp_path):
    case = Case("ct-mxfp4", "A2")
    model = case.model
    floats = model.floats | {name: layer.weights() for name, layer in model.layers.items()}
    with on_cpu(model.base.write(tmp_path / "floats", floats)) as oracle, case.serve(tmp_path) as server:
        unrounded = score(oracle, model.prompt())
        assert gap(score(server, model.prompt()), unrounded) <= BOUND
        assert growth(server) == (0.1, 0.5)
    assert COARSE_BOUND / 2 < gap(unrounded, REFERENCE[case.name]["logprobs"]) < COARSE_BOUND


def deepened(model):
    """With depths that the W4A8 operators take, and both dense layers and experts."""
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 512, "num_hidden_layers": 1}
    return dataclasses.replace(model, config=model.config | sizes)


def compare_with_the_cpu(path, *flags, chip, bound=BOUND):
    """Returns the quantized operators, and the log."""
    prompt = list(range(3, 250, 6))
    with on_npu(path, *flags, chip=chip) as server, on_cpu(path, *flags) as oracle:
        assert_all_on_the_device(server)
        assert gap(score(server, prompt), score(oracle, prompt)) <= bound
        return quantized_operators(server), server.log()


@pytest.mark.parametrize(("chip", "block"), [("A2", 0), ("A3", 256)])
def test_w4a8_runs_on_integers(tmp_path, chip, block):
    model = QUANTIZED["modelslim-w4a8-groups"]
    scheme = model.schemes[r"\.experts\."] if block else QUANTIZED["modelslim-w4a8"].schemes[r"\.experts\."]
    model = dataclasses.replace(
        model,
        base=deepened(model.base),
        schemes={r"_proj\.weight": dataclasses.replace(scheme, block=(1, block))},
        quantization=model.quantization | {"group_size": block},
    )
    operators, log = compare_with_the_cpu(model.write(tmp_path), chip=chip)
    assert operators == DYNAMIC
    assert "rows are not quantized" not in log and "expanded" not in log


@pytest.mark.parametrize(
    ("scheme", "chip", "expected"),
    [
        ("w8a8_int8", "A2", DYNAMIC),
        ("w4a8_int8", "950", WEIGHTS),
        ("mxfp8", "950", MX),
        ("mxfp4", "950", MX),
        ("mxfp4", "A2", NONE),
    ],
)
def test_quantizing_at_load(tmp_path, scheme, chip, expected):
    folder = QUANTIZED["ct-mxfp8"].base.write(tmp_path)
    bound = COARSE_BOUND if scheme.startswith("mx") else BOUND
    operators, log = compare_with_the_cpu(folder, "--quantization", scheme, chip=chip, bound=bound)
    assert operators == expected
    assert (NO_FP8 in log) == (expected == NONE)


@pytest.mark.parametrize(("kind", "chip"), [(Type.Q4_1, "A2"), (Type.Q8_0, "950")])
def test_gguf(tmp_path, kind, chip):
    path = convert(TINY["llama-tied"], kind).write(tmp_path / "m.gguf")
    assert compare_with_the_cpu(path, chip=chip)[0] == WEIGHTS


@pytest.mark.parametrize("chip", ["A2", "950"])
def test_fp8_cache(tmp_path, chip):
    """Only the 950 has the type. Elsewhere the cache and attention go to the CPU."""
    case = Case("qwen3_moe-normed", chip, ("--kv-cache-dtype", "fp8_e4m3"))
    prompt = case.model.prompt()[:140]
    with case.serve(tmp_path) as server, on_cpu(tmp_path, *case.flags) as oracle:
        assert gap(score(server, prompt), score(oracle, prompt)) <= BOUND
        assert ("on the CPU: the KV cache" in server.log()) == (chip == "A2")
        assert ("aclnnSoftmax" in server.trace.operators()) == (chip == "950")
