"""Logprobs against those of transformers in fp32, which tools/make_references.py has recorded.

`pytest -rP tests/e2e/test_accuracy.py` shows each gap.
"""

import dataclasses
import json

import numpy as np
import pytest
from harness import ROOT, SANITIZED, failure, run, serve
from tiny_models import MODELS, OVERRIDDEN

TINY_REFERENCE = json.loads((ROOT / "tests/reference/tiny_models.json").read_text())
SMOLLM2_REFERENCE = json.loads((ROOT / "tests/reference/smollm2.json").read_text())
GRANITE_REFERENCE = json.loads((ROOT / "tests/reference/granite.json").read_text())
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EVERY_MODEL = MODELS | OVERRIDDEN

# On the mean gap over a prompt.
TINY_BOUND, SMOLLM2_BOUND, GRANITE_BOUND = 0.02, 0.04, 0.05
# On the largest gap when nothing is stored in 16 bits, so that only the order of fp32 sums differs.
FP32_BOUND = 0.0001
FP32 = ("--dtype", "float32", "--kv-cache-dtype", "float32")


@pytest.fixture(scope="module", params=["portable", "avx2", "avx512", "avx512-bf16", "neon"])
def level(request, tmp_path_factory):
    """The flag for each instruction level that this processor has."""
    flag = ("--cpu-level", request.param)
    folder = MODELS["llama-tied"].write(tmp_path_factory.mktemp("probe"))
    result = run("generate", "--model-path", folder, "--prompt", "a", "--max-new-tokens", 1, *flag)
    if result.returncode:
        line = failure(result)
        assert request.param != "portable" and request.param in line and "processor" in line, line
        pytest.skip(line)
    return flag


def gaps(folder, prompt, expected, *flags):
    with serve(folder, *flags) as server:
        reply = server.generate(prompt, {"logprob_start_len": 0}, max_new_tokens=0)
    logprobs, tokens, _ = zip(*reply["meta_info"]["input_token_logprobs"], strict=True)
    assert list(tokens) == prompt
    result = np.abs(np.subtract(logprobs[1:], expected))
    print(f"mean gap {result.mean():.6f}, largest {result.max():.6f}")
    return result


def tiny_gaps(folder, name, *flags, tensors=None, overrides=None):
    model = EVERY_MODEL[name]
    if overrides := model.overrides | (overrides or {}):
        flags += ("--json-model-override-args", json.dumps(overrides))
    return gaps(model.write(folder, tensors), model.prompt(), TINY_REFERENCE[name]["logprobs"], *flags)


def test_references_belong_to_these_models():
    recorded = {name: entry["fingerprint"] for name, entry in TINY_REFERENCE.items() if name != "made_with"}
    assert recorded == {name: model.fingerprint() for name, model in EVERY_MODEL.items()}, (
        "run tools/make_references.py"
    )


def test_smollm2(smollm2, level):
    if "portable" in level and SANITIZED:
        pytest.skip("the portable kernels are too slow for a real model under AddressSanitizer")
    assert (
        gaps(smollm2, SMOLLM2_REFERENCE["prompt"], SMOLLM2_REFERENCE["logprobs"], *level).mean()
        <= SMOLLM2_BOUND
    )


def test_granite(hub_folder):
    """At the processor's best level."""
    if SANITIZED:
        pytest.skip("a model of this size is too slow under AddressSanitizer")
    folder = hub_folder(GRANITE, "*config.json", "tokenizer.json", "model.safetensors")
    assert gaps(folder, GRANITE_REFERENCE["prompt"], GRANITE_REFERENCE["logprobs"]).mean() <= GRANITE_BOUND


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_tiny_model(tmp_path, level, name):
    assert tiny_gaps(tmp_path, name, *level).mean() <= TINY_BOUND


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_tiny_model_in_fp32(tmp_path, level, name):
    assert tiny_gaps(tmp_path, name, *level, *FP32).max() <= FP32_BOUND


@pytest.mark.parametrize(
    "flags",
    [
        ("--dtype", "bfloat16"),
        ("--dtype", "float16"),
        ("--dtype", "float32", "--kv-cache-dtype", "bfloat16"),
        ("--dtype", "float32", "--kv-cache-dtype", "float16"),
    ],
    ids=" ".join,
)
def test_narrower_type_is_applied_and_stays_close(tmp_path, level, flags):
    result = tiny_gaps(tmp_path, "qwen2-yarn", *level, *flags)
    assert result.mean() <= TINY_BOUND
    assert result.max() > FP32_BOUND


def test_fp32_cache_is_applied(tmp_path, level):
    assert tiny_gaps(tmp_path, "qwen2-yarn", *level, "--kv-cache-dtype", "float32").max() <= FP32_BOUND


def test_stored_head_is_used_although_the_config_says_tied(tmp_path):
    assert tiny_gaps(tmp_path, "mistral-window", overrides={"tie_word_embeddings": True}).mean() <= TINY_BOUND


def test_overridden_routing_sets_a_stored_selection_bias_aside(tmp_path):
    stored = dataclasses.replace(OVERRIDDEN["sqrtsoftplus-groups"], overrides={}).tensors()
    assert any("e_score" in name for name in stored)
    assert tiny_gaps(tmp_path, "sqrtsoftplus-groups", *FP32, tensors=stored).max() <= FP32_BOUND


def test_overridden_routing_needs_no_selection_bias(tmp_path):
    """With no bias and no groups, noaux_tc is greedy."""
    assert tiny_gaps(tmp_path, "sigmoid", *FP32, overrides={"topk_method": "noaux_tc"}).max() <= FP32_BOUND


# ---- The bounds are tight enough to show a missing feature ----


def rope_with(name, **changes):
    config = MODELS[name].config
    return name, {"rope_scaling": config.get("rope_scaling", config.get("rope_parameters")) | changes}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama-tied", {"rope_theta": 10000}),
        ("qwen3-tied", {"rope_theta": 10000}),
        ("llama-biases-head6", {"rms_norm_eps": 1e-6}),
        ("llama-linear-head80", {"rope_scaling": None}),
        ("llama-llama3-sharded", {"rope_scaling": None}),
        ("mistral-layer-types", {"rope_scaling": None}),
        ("qwen2-yarn", {"rope_scaling": None}),
        rope_with("llama-llama3-sharded", high_freq_factor=1.01),
        rope_with("qwen2-yarn", attention_factor=1),
        rope_with("qwen3-yarn-window", mscale=None),
        rope_with("qwen3-yarn-window", beta_fast=None),
        rope_with("qwen3-yarn-window", beta_slow=None),
        rope_with("qwen3-yarn-window", original_max_position_embeddings=None),
        rope_with("qwen3-yarn-interleaved", attention_factor=None),
        rope_with("qwen3-yarn-interleaved", truncate=True),
        ("llama-partial", {"partial_rotary_factor": 1}),
        ("qwen2-partial-interleaved", {"partial_rotary_factor": 1}),
        ("llama-interleaved", {"rope_is_neox_style": True}),
        ("qwen2-partial-interleaved", {"rope_interleaved": False}),
        ("qwen3-yarn-interleaved", {"rope_interleave": False}),
        ("mistral-window", {"sliding_window": None}),
        ("mistral-window", {"sliding_window": 38}),
        ("mistral-layer-types", {"layer_types": None}),
        ("qwen2-window", {"use_sliding_window": False}),
        ("qwen2-window", {"max_window_layers": 0}),
        ("qwen2-yarn", {"use_sliding_window": True, "max_window_layers": 0}),
        ("qwen3-yarn-window", {"layer_types": None}),
        ("granite-dense", {"attention_multiplier": 18**-0.5}),
        ("granitemoe-tied", {"attention_multiplier": 14**-0.5}),
        ("granitemoe-tied", {"embedding_multiplier": 1}),
        ("granitemoe-tied", {"residual_multiplier": 1}),
        ("granitemoe-tied", {"logits_scaling": 1}),
        ("granitemoe-renamed", {"num_experts_per_tok": 1}),
        ("mixtral-sharded", {"norm_topk_prob": False}),
        ("mixtral-sharded", {"rope_theta": 10000}),
        ("mixtral-fused-window", {"sliding_window": 30}),
        ("qwen2_moe-shared", {"norm_topk_prob": True}),
        ("qwen2_moe-fused-window", {"max_window_layers": 3}),
        ("qwen3_moe-normed", {"num_experts_per_tok": 3}),
        ("qwen3_moe-fused-step", {"norm_topk_prob": True}),
        ("gpt_oss-sinks", {"swiglu_limit": None}),
        ("gpt_oss-sinks", {"swiglu_alpha": 1}),
        ("gpt_oss-sinks", {"hidden_act": "silu"}),
        ("gpt_oss-sinks", {"layer_types": ["sliding_attention"] * 3}),
        ("deepseek-every-other", {"num_experts_per_tok": 1}),
        ("deepseek_v2-ocr", {"rope_interleave": True}),
        ("deepseek_v2-lite-yarn", {"rope_interleave": False}),
        rope_with("deepseek_v2-lite-yarn", mscale_all_dim=None, attention_factor=1),
        rope_with("deepseek_v3-yarn", mscale=0.6),
        ("deepseek_v2-fused-groups", {"topk_method": "greedy"}),
        ("deepseek_v2-fused-groups", {"routed_scaling_factor": 1}),
        ("deepseek_v3-yarn", {"topk_group": 3}),
        ("deepseek_v3-yarn", {"scoring_func": "softmax"}),
        ("deepseek_v3-fused-wide", {"rope_interleave": True}),
        # Each activation and rule, against its nearest neighbour.
        ("geglu", {"hidden_act": "silu"}),
        ("geglu-dense", {"hidden_act": "silu"}),
        ("geglu-interleaved", {"hidden_act": "silu"}),
        ("swiglu-interleaved", {"swiglu_limit": 1.5}),
        ("oai-interleaved", {"swiglu_limit": 1.5}),
        ("oai-halves", {"hidden_act": "silu"}),
        ("oai-separate", {"swiglu_limit": 0.5}),
        ("clamp-before", {"swiglu_limit": None, "swiglu_limits": 0.7, "swiglu_limits_shared": 0.7}),
        ("clamp-after", {"swiglu_limits": [0, 0.8, 0.3]}),
        ("clamp-after", {"swiglu_limits_shared": [0.6, 0.3, 0.8]}),
        ("clamp-after", {"swiglu_limits_shared": [0, 0, 0.2]}),
        ("situ", {"activation_situ_linear_beta": None}),
        ("situ-linear-up", {"activation_situ_beta": 4}),
        ("form-per-layer", {"hidden_act": ["situ", "silu", "swigluoai"]}),
        ("softmax-unnormed", {"norm_topk_prob": True}),
        ("noaux-unnormed", {"norm_topk_prob": True}),
        ("softmax-scaled", {"routed_scaling_factor": 1}),
        ("softmax-groups", {"topk_group": 5}),
        ("sigmoid", {"scoring_func": "sqrtsoftplus"}),
        ("sigmoid-noaux", {"topk_group": 3}),
        ("sqrtsoftplus-noaux", {"scoring_func": "sigmoid"}),
        ("sqrtsoftplus-groups", {"topk_group": 3}),
    ],
    ids=str,
)
def test_wrong_config_exceeds_the_bound(tmp_path, name, overrides):
    assert tiny_gaps(tmp_path, name, overrides=overrides).mean() > TINY_BOUND


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        *[("llama-biases-head6", f"{part}_proj.bias") for part in ("q", "k", "v", "o", "gate", "up", "down")],
        ("qwen2-window", "k_proj.bias"),
        ("qwen3-tied", "q_norm.weight"),
        ("qwen3-tied", "k_norm.weight"),
        *[
            ("gpt_oss-sinks", part)
            for part in ("sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias")
        ],
        ("qwen2_moe-shared", "shared_expert_gate.weight"),
        ("deepseek_v2-ocr", "shared_experts.down_proj.weight"),
        ("deepseek_v3-yarn", "e_score_correction_bias"),
        ("deepseek_v3-yarn", "q_a_layernorm.weight"),
        ("deepseek_v3-yarn", "kv_a_layernorm.weight"),
    ],
)
def test_dropped_tensor_exceeds_the_bound(tmp_path, name, suffix):
    """A config without these features would be refused for its spare tensors, so they are made neutral."""
    neutral = np.ones_like if suffix.endswith("norm.weight") else np.zeros_like
    tensors = {
        key: neutral(values) if key.endswith(suffix) else values
        for key, values in MODELS[name].tensors().items()
    }
    assert tiny_gaps(tmp_path, name, tensors=tensors).mean() > TINY_BOUND


def test_embeddings_in_place_of_an_untied_head_exceed_the_bound(tmp_path):
    tensors = MODELS["mistral-window"].tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    assert tiny_gaps(tmp_path, "mistral-window", tensors=tensors).mean() > TINY_BOUND
