"""Models on the Ascend back end, through the double: their answers, and the operators that gave them.

`pytest -rP` shows each gap.
"""

import dataclasses
import re

import pytest
from ascend_kit import API, OPERATORS, Case, on_npu
from card_kit import BOUND, COARSE_BOUND, TINY, assert_all_on_the_device, gap, greedy, on_cpu, score
from harness import SANITIZED
from tiny_shapes import expert_count

BF16, FP16 = ("--dtype", "bfloat16"), ("--dtype", "float16")
PAGE = 128


def has(operators, stem):
    return any(name.startswith(f"aclnn{stem}") for name in operators)


def check_answers(case, server):
    """Returns the operators that ran."""
    assert case.prefill_gap(server, 60) <= case.bound
    prompt = case.model.prompt()[:5]
    assert greedy(server, prompt, 4) == greedy(server, prompt, 4, {})
    return server.trace.operators()


@pytest.mark.parametrize(("number", "name"), list(enumerate(TINY)))
def test_tiny_model(tmp_path, number, name):
    case = Case(name, ["A2", "A3", "950"][number % 3], FP16 if number % 2 else BF16)
    with case.serve(tmp_path, old_layout=number % 4 < 2) as server:
        assert_all_on_the_device(server)
        assert case.prefill_gap(server) <= BOUND
        assert case.decode_gap(server, PAGE - 20, PAGE + 20) <= BOUND
        trace = server.trace.read()
    operators = {line[1] for line in trace if line[0] == "launch"}
    for stem in ["FusedInferAttentionScore", "RotaryPositionEmbedding", "InplaceAddRmsNorm", "Matmul"]:
        assert has(operators, stem)
    for stem in ["MoeInitRouting", "GroupedMatmul", "MoeTokenUnpermute"]:
        assert has(operators, stem) == bool(expert_count(case.model.config))
    assert sum(line[0] == "replay" for line in trace) >= 38


def test_smollm2_answers_a_chat(smollm2):
    if SANITIZED:
        pytest.skip("a real model is too slow on the double under AddressSanitizer")
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    with on_npu(smollm2) as server:
        assert_all_on_the_device(server)
        reply = server.call("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 8})
    assert "Paris" in reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("case", "detour"),
    [
        (Case("llama-linear-head80", "A2", BF16), None),
        (Case("qwen3-tied", "A2"), None),
        (Case("qwen3-yarn-window", "950"), None),
        (Case("llama-biases-head6", "A2"), "heads of 6 are padded to 16"),
        (Case("gpt_oss-sinks", "A3"), "sinks are applied after"),
        (Case("deepseek_v3-fused-wide", "A2", BF16), None),
        (Case("sqrtsoftplus-noaux", "950"), "softplus is composed"),
    ],
    ids=str,
)
def test_shape_stays_on_the_fused_attention(tmp_path, case, detour):
    with case.serve(tmp_path) as server:
        assert_all_on_the_device(server)
        operators, log = check_answers(case, server), server.log()
    assert has(operators, "FusedInferAttentionScore") and "aclnnSoftmax" not in operators
    assert detour in log if detour else "attention is composed" not in log and "padded" not in log


def test_real_latent_shape_at_its_real_head_count(tmp_path):
    base = TINY["deepseek_v3-fused-wide"]
    changes = {"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 1}
    model = dataclasses.replace(base, config=base.config | changes)
    prompt = model.prompt()[:40]
    with on_npu(model.write(tmp_path), *BF16, chip="A3") as server, on_cpu(tmp_path) as oracle:
        assert_all_on_the_device(server)
        assert gap(score(server, prompt), score(oracle, prompt)) <= BOUND
        assert "aclnnFusedInferAttentionScoreV4" in server.trace.operators()


@pytest.mark.parametrize(
    "name", ["qwen3_moe-normed", "gpt_oss-sinks", "deepseek_v3-fused-wide", "qwen3-tied"]
)
def test_an_old_release_keeps_attention_and_experts_on_the_device(tmp_path, name):
    case = Case(name, hide="starred")
    with case.serve(tmp_path, old_layout=True) as server:
        assert_all_on_the_device(server)
        assert "aclnnFusedInferAttentionScoreV4 is not in this CANN release" in server.log()
        assert case.decode_gap(server, PAGE - 8, PAGE + 8) <= BOUND
        operators = check_answers(case, server)
    assert "aclnnFusedInferAttentionScoreV3" in operators
    assert name == "qwen3-tied" or {"aclnnGroupedMatmulV4", "aclnnMoeInitRoutingV2"} <= operators


def test_composed_attention_decodes_without_graphs_and_says_so_once(tmp_path):
    case = Case("gpt_oss-sinks", flags=("--kv-cache-dtype", "float32"))
    with case.serve(tmp_path) as server:
        assert_all_on_the_device(server)
        assert case.decode_gap(server, PAGE - 8, PAGE + 8) <= BOUND
        assert "aclnnSoftmax" in server.trace.operators()
        assert server.log().count("npu: decode steps are launched without graphs: composed attention") == 1


# ---- Each symbol taken away ----

# A model that launches each operator.
USERS = {
    Case("qwen3_moe-normed"): """FusedInferAttentionScoreV4 ScatterPaKvCache RotaryPositionEmbedding SwiGlu
        MoeGatingTopKSoftmaxV2 MoeInitRoutingV3 MoeTokenUnpermute GroupedMatmulV5 InplaceAddRmsNorm RmsNorm
        Matmul IndexSelect ArgMax ReduceSum Cast InplaceCopy""",
    Case("qwen3_moe-normed", hide="starred"): """FusedInferAttentionScoreV3 MoeInitRoutingV2 GroupedMatmulV4
        ScatterNdUpdate""",
    Case("llama-interleaved", hide="aclnnIndexSelect"): "Embedding",
    Case("gpt_oss-sinks", "950"): "FusedInferAttentionScoreV5 ClippedSwiglu Addmm Sigmoid Mul Add",
    Case("deepseek_v3-yarn"): "MoeGatingTopK BatchMatMul",
    Case("sqrtsoftplus-groups"): "Softplus Sqrt Topk ScatterValue",
    Case("sqrtsoftplus-noaux", "950"): "Log1p Clamp Div Adds",
    Case("softmax-groups"): "Softmax",
    Case("situ-linear-up"): "Tanh Muls",
    Case("geglu-dense"): "GeGluV3",
    Case("geglu-dense", hide="aclnnGeGluV3"): "GeluV2",
    Case("ct-w8a8"): "QuantMatmulV5 DynamicQuant DequantSwigluQuant",
    Case("ct-w8a8", hide="starred"): "QuantMatmulV4",
    Case("modelslim-w8a8", bound=COARSE_BOUND): "AscendQuantV3",
    Case("gptq"): "WeightQuantBatchMatmulV2",
    Case("modelslim-mxfp8", "950", bound=COARSE_BOUND): "DynamicMxQuant",
}
USER_OF = {f"aclnn{name}": case for case, names in USERS.items() for name in names.split()}


@pytest.mark.parametrize("case", USERS, ids=str)
def test_operators_are_used_until_they_are_hidden(tmp_path, case):
    with case.serve(tmp_path) as server:
        assert_all_on_the_device(server)
        assert {f"aclnn{name}" for name in USERS[case].split()} <= check_answers(case, server)


@pytest.mark.parametrize("operator", [name for name in OPERATORS if name != "aclnnLayerNorm"])
def test_hidden_operator(tmp_path, operator):
    """The layer norm is for test_ascend_vision.py."""
    with USER_OF[operator].serve(tmp_path, hide=operator) as server:
        assert operator not in check_answers(USER_OF[operator], server)


@pytest.mark.parametrize(
    "name",
    [
        "FusedInferAttentionScoreV4",
        "GroupedMatmulV5",
        "MoeInitRoutingV3",
        "ArgMax",
        "RmsNorm",
        "DynamicQuant",
    ],
)
def test_wrong_operator(tmp_path, name):
    operator = f"aclnn{name}"
    with USER_OF[operator].serve(tmp_path, fault=f"{operator}:wrong") as server:
        assert operator not in check_answers(USER_OF[operator], server)
        assert re.search(f"{operator} is out of use|on the CPU: ", server.log())


@pytest.mark.parametrize(
    "symbols",
    [",".join(re.findall(r"X\(OPTIONAL, [^,]+, (\w+)", API)), "aclmdlRICaptureTaskUpdateBegin"],
    ids=["optional", "graphs"],
)
def test_hidden_runtime_function(tmp_path, symbols):
    case = Case("llama-tied", hide=symbols)
    with case.serve(tmp_path) as server:
        assert_all_on_the_device(server)
        check_answers(case, server)
        assert server.log().count(f"without graphs: {symbols} is not in") == symbols.startswith("aclmdlRI")
