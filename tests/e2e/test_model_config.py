"""config.json and generation_config.json, seen through tests/tools/show_config.c."""

import json
import subprocess

import pytest
from harness import ROOT, failure, tool

REFERENCE = json.loads((ROOT / "tests/reference/configs.json").read_text())
LLAMA = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "use_sliding_window": True}
LINEAR = {"rope_type": "linear", "factor": 4}
YARN = {"rope_type": "yarn", "factor": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.fixture
def read(tmp_path):
    """Runs the tool on a Llama config with these keys."""

    def run(keys, overrides=None, generation=None, base=LLAMA):
        (tmp_path / "config.json").write_text(json.dumps(base | keys))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        command = [tool("show_config"), tmp_path, *([json.dumps(overrides)] if overrides else [])]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60)

    return run


@pytest.fixture
def describe(read):
    """The description, which must come with no warning."""

    def run(*arguments, **options):
        result = read(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize("name", [name for name in REFERENCE if name != "made_with"])
def test_description_matches_transformers(describe, name):
    actual = describe(REFERENCE[name]["config"], base={})
    actual |= actual["rope"]
    for key, expected in REFERENCE[name]["description"].items():
        # PyTorch's powf is not correctly rounded, so a frequency may be off by a last bit or two.
        rounded = key in ("frequencies", "scale", "attention_scale")
        assert actual[key] == (pytest.approx(expected, rel=2**-22, abs=0) if rounded else expected), key


def test_architecture_is_the_first_supported_one_or_follows_model_type(describe):
    listed = describe({"architectures": ["Custom", "Qwen2ForCausalLM", "LlamaForCausalLM"]})
    assert (listed["architecture"], listed["model_type"], listed["layer_count"]) == (
        "Qwen2ForCausalLM",
        "qwen2",
        2,
    )
    assert describe({"architectures": None, "model_type": "qwen3"})["architecture"] == "Qwen3ForCausalLM"


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        ({}, "dtype", "float32"),
        ({"torch_dtype": "float16"}, "dtype", "float16"),
        ({"torch_dtype": "float16", "dtype": "bfloat16"}, "dtype", "bfloat16"),
        ({"hidden_size": 512.0, "hidden_act": "swish"}, "head_size", 16),
        ({"bias": True}, "output_bias", True),
        ({**QWEN3, "layer_types": ["sliding_attention"] * 3}, "windows", [4096, 4096]),
        ({**QWEN3, "layer_types": ["sliding_attention"] * 2, "use_sliding_window": False}, "windows", [0, 0]),
        ({}, "context_length", 2048),
        ({"rope_scaling": LINEAR}, "context_length", 8192),
        ({"rope_parameters": YARN, "max_position_embeddings": 100}, "context_length", 400),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 512}}, "context_length", 2048),
        ({"rope_scaling": LLAMA3}, "context_length", 2048),
        ({"max_sequence_length": 10, "seq_length": 20, "rope_scaling": LINEAR}, "context_length", 40),
        ({"max_seq_len": 30, "model_max_length": 40}, "context_length", 30),
        ({"model_max_length": 10**30, "rope_scaling": LINEAR}, "context_length", 2**24),
    ],
    ids=str,
)
def test_key_is_applied(describe, keys, field, value):
    assert describe(keys)[field] == value


def test_attn_factor_multiplies_yarns_scale(describe):
    plain = describe({"rope_scaling": YARN})["rope"]["scale"]
    assert describe({"rope_scaling": YARN | {"attn_factor": 0.5}})["rope"]["scale"] == plain / 2


@pytest.mark.parametrize(
    ("keys", "overrides", "equivalent"),
    [
        ({"vocab_size": 10}, {"vocab_size": 20}, {"vocab_size": 20}),
        ({"dtype": "float16"}, {"torch_dtype": "bfloat16"}, {"dtype": "bfloat16"}),
        ({"rope_interleaved": True}, {"rope_is_neox_style": True}, {}),
        ({"bias": True}, {"attention_bias": False}, {}),
        ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_theta": 50}, {"rope_theta": 50}),
        ({"rope_theta": 1e6}, {"rope_parameters": {"rope_theta": 50}}, {"rope_theta": 50}),
        ({"rope_parameters": LINEAR | {"rope_theta": 50}}, {"rope_scaling": None}, {"rope_theta": 50}),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 50, "partial_rotary_factor": 0.5}},
            {"rope_scaling": YARN},
            {"rope_theta": 50, "partial_rotary_factor": 0.5, "rope_scaling": YARN},
        ),
        (
            {"rope_theta": 50, "rope_scaling": LINEAR},
            {"rope_parameters": YARN},
            {"rope_theta": 50, "rope_scaling": YARN},
        ),
        # A file to which someone has added the old key by hand.
        (
            {"rope_parameters": {"rope_theta": 50}, "rope_scaling": YARN},
            None,
            {"rope_theta": 50, "rope_scaling": YARN},
        ),
    ],
    ids=str,
)
def test_override_replaces_every_spelling(describe, keys, overrides, equivalent):
    assert describe(keys, overrides) == describe(equivalent)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"architectures": "LlamaForCausalLM"}, "must be a list of class names"),
        ({"architectures": ["LlamaForCausalLM\0"]}, "the supported architectures are"),
        ({"architectures": None, "model_type": "gpt2"}, 'model_type is "gpt2", but the supported'),
        ({"vocab_size": 0}, "vocab_size is 0, but must be a whole number from 1 to"),
        ({"vocab_size": 2**32 + 5}, "vocab_size is 4294967301, but"),
        ({"vocab_size": 10**40}, "vocab_size is 1e40, but"),
        ({"hidden_size": "4096"}, 'hidden_size is "4096", but must be a whole number'),
        ({"hidden_size": 4096.5}, "hidden_size is 4096.5, but"),
        ({"hidden_size": "é" * 5000}, "..., but must be a whole number"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true, but"),
        ({"num_attention_heads": None}, "num_attention_heads is null, but"),
        (
            {"num_attention_heads": 2**20, "head_dim": 4096},
            "num_attention_heads is 1048576, but heads of size",
        ),
        ({"num_key_value_heads": 5}, "num_key_value_heads is 5, but must divide num_attention_heads, 32"),
        ({"head_dim": 7}, "head_dim is 7, but a head's size must be an even number"),
        ({"hidden_size": 16}, "hidden_size / num_attention_heads is 0, but"),
        ({"rms_norm_eps": 0}, "rms_norm_eps is 0, but must be a number from"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is null, but"),
        ({"tie_word_embeddings": "false"}, 'tie_word_embeddings is "false", but must be true or false'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu", but GELU\'s erf form is not supported'),
        ({"torch_dtype": "int8"}, 'torch_dtype is "int8", but must be "bfloat16"'),
        ({"eos_token_id": [1, "2"]}, 'eos_token_id is [1, "2"], but must be a token id'),
        ({"eos_token_id": list(range(33))}, "at most 32 end tokens"),
        ({**QWEN3, "sliding_window": -1}, "sliding_window is -1, but"),
        ({**QWEN3, "layer_types": ["full_attention"]}, "for layer 1 of 2"),
        ({**QWEN3, "layer_types": ["linear_attention"] * 2}, "for layer 0 of 2"),
        ({"quantization_config": "awq"}, '"awq", but must be an object'),
        ({"quantization": {"bits": 4}}, "4}, but Updraft does not support MLX's quantized weights"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0, but Updraft does not support"),
        ({"is_causal": False}, "is_causal is false, but"),
        ({"rope_theta": 1}, "rope_theta is 1, but"),
        ({"rope_parameters": {"rope_theta": float("inf")}}, "rope_theta is null, but"),
        ({"rope_scaling": "yarn"}, 'rope_scaling is "yarn", but must be an object'),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            'rope_scaling.type is "dynamic", but the supported',
        ),
        ({"rope_parameters": {"rope_type": "longrope"}}, "kinds of RoPE are default, linear, llama3, yarn"),
        ({"rope_parameters": {"full_attention": LINEAR}}, "a RoPE for each type of layer"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing, but"),
        ({"rope_scaling": LINEAR | {"factor": 0}}, "rope_scaling.factor is 0, but"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "must be above low_freq_factor"),
        ({"rope_scaling": YARN | {"beta_slow": 40}}, "rope_scaling.beta_slow is 40, but"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor is 1.5, but"),
        ({"partial_rotary_factor": 0.5, "head_dim": 6}, "an even number of a head's 6 values, not 3"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_bad_value_is_refused_by_file_key_value_and_rule(read, tmp_path, keys, message):
    line = failure(read(keys))
    assert line.startswith(f"{tmp_path}/config.json: ")
    assert message in line


# ---- Experts, activations and latent attention ----


def of_class(name, **keys):
    return {"architectures": [f"{name}ForCausalLM"], **keys}


MIXTRAL, GPT_OSS, QWEN2_MOE = of_class("Mixtral"), of_class("GptOss"), of_class("Qwen2Moe")
V1 = of_class("Deepseek", n_routed_experts=6, num_experts_per_tok=2)
V2 = of_class("DeepseekV2", num_experts_per_tok=6)
V3 = of_class("DeepseekV3", first_k_dense_replace=1)
GROUPED = MIXTRAL | {"topk_method": "group_limited_greedy"}
PLAIN = "swiglu 0 0"


@pytest.mark.parametrize(
    ("keys", "overrides", "own", "shared"),
    [
        ({"hidden_act": "gelu_tanh"}, None, ["geglu 0 0"] * 2, None),
        ({"hidden_act": ["swish", "gelu_new", "past the end"]}, None, [PLAIN, "geglu 0 0"], None),
        ({"hidden_act": "swiglu_oai"}, None, ["oai 1.702 7"] * 2, None),
        (
            {"hidden_act": "npu_swiglu_oai", "swiglu_limit": [None, 3]},
            None,
            ["oai 1.702 0", "oai 1.702 3"],
            None,
        ),
        ({"hidden_act": "situ"}, None, ["situ 4 0"] * 2, None),
        ({"swiglu_limit": 0, "swiglu_limits": [0, None], "swiglu_alpha": None}, None, [PLAIN] * 2, None),
        (V3 | {"swiglu_limit": 10}, None, ["clamp before 0 10"] * 2, None),
        (
            V3 | {"swiglu_limits": [0, 2], "swiglu_limits_shared": [3, 4]},
            None,
            ["clamp after 0 3", "clamp after 0 2"],
            ["clamp after 0 3", "clamp after 0 4"],
        ),
        (
            V3 | {"swiglu_limit": [5, 0], "swiglu_limits": [0, 2]},
            None,
            ["clamp before 0 5", "clamp after 0 2"],
            ["clamp before 0 5", PLAIN],
        ),
        (GPT_OSS, None, ["oai 1.702 7"] * 2, None),
        (GPT_OSS | {"hidden_act": "silu", "swiglu_limit": 5}, {"swiglu_alpha": 2}, ["oai 2 5"] * 2, None),
        (GPT_OSS | {"hidden_act": "silu", "swiglu_limit": 5}, {"hidden_act": "silu"}, [PLAIN] * 2, None),
        (
            GPT_OSS | {"swiglu_limit": 5},
            {"hidden_act": "situ", "activation_situ_linear_beta": 25},
            ["situ 4 25"] * 2,
            None,
        ),
    ],
    ids=str,
)
def test_activations(describe, keys, overrides, own, shared):
    description = describe(keys, overrides)
    assert (description["activations"], description["shared_activations"]) == (own, shared or own)


@pytest.mark.parametrize(
    ("keys", "overrides", "expected"),
    [
        (V3, None, {"scoring": "sigmoid", "groups": [8, 4, 2], "spare_layers": 1}),
        (V3 | {"n_group": 1, "topk_group": 1}, None, {"groups": [1, 1, 1], "selection_bias": True}),
        (
            V3 | {"n_group": 8, "topk_group": 4},
            {"topk_method": "greedy"},
            {"groups": [1, 1, 1], "selection_bias": False},
        ),
        (V3, {"topk_method": "group_limited_greedy"}, {"groups": [8, 4, 1]}),
        (V3 | {"num_mtp_layers": 2}, {"num_nextn_predict_layers": 0}, {"spare_layers": 0}),
        (
            V2 | {"n_group": None, "topk_group": None, "n_shared_experts": None},
            None,
            {"groups": [1, 1, 1], "shared_size": 0},
        ),
        (
            V2 | {"use_mla": False, "qk_rope_head_dim": 0, "lm_head": True, "rm_head": False},
            None,
            {"latent": [0, 0, 0], "head_size": 128},
        ),
        (
            V1 | {"moe_layer_freq": 2, "aux_loss_alpha": 0.001, "seq_aux": True},
            None,
            {"sparse": [True, False]},
        ),
        (
            MIXTRAL | {"num_local_experts": 8},
            {"num_experts": 5, "topk_method": "noaux_tc"},
            {"experts": 5, "groups": [1, 1, 1]},
        ),
        (
            GPT_OSS | {"experts_per_token": 4, "num_experts_per_tok": 4},
            {"num_experts_per_tok": 3},
            {"top_k": 3},
        ),
        (
            QWEN2_MOE | {"shared_expert_intermediate_size": 0, "mlp_only_layers": [1, 7]},
            None,
            {"shared_gate": False, "sparse": [True, False]},
        ),
    ],
    ids=str,
)
def test_experts_key_is_applied(describe, keys, overrides, expected):
    description = describe(keys, overrides)
    assert {key: description[key] for key in expected} == expected


def test_only_an_override_removes_a_default_scaling(describe):
    assert describe(GPT_OSS, {"rope_scaling": None})["rope"]["scale"] == 1
    assert describe(GPT_OSS | {"rope_scaling": None})["rope"]["scale"] > 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (MIXTRAL | {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, but must be from 1 to the number"),
        (MIXTRAL | {"num_experts_per_tok": 0}, "num_experts_per_tok is 0, but"),
        (MIXTRAL | {"num_local_experts": 5000}, "num_local_experts is 5000, but"),
        (of_class("DeepseekV2"), "num_experts_per_tok is missing, but"),
        (of_class("Deepseek"), "n_routed_experts is missing, but"),
        (GPT_OSS | {"num_experts_per_tok": 4, "experts_per_token": 2}, "experts_per_token is 2, but num_exp"),
        (GROUPED | {"n_group": 3, "topk_group": 1}, "n_group is 3, but 3 groups do not divide the 8 experts"),
        (GROUPED | {"n_group": 2, "topk_group": 3}, "topk_group is 3, but"),
        (GROUPED | {"n_group": 8, "topk_group": 1}, "topk_group is 1, but the kept groups hold 1 experts"),
        (GROUPED | {"n_group": 2}, "topk_group is missing, but"),
        (GROUPED, "n_group is missing, but"),
        (V3 | {"n_group": 256, "topk_group": 8}, 'n_group is 256, but "noaux_tc" ranks a group by'),
        (MIXTRAL | {"n_group": 4, "topk_group": 2}, "n_group is 4, but greedy routing has no groups"),
        (MIXTRAL | {"scoring_func": "tanh"}, '"tanh", but must be one of softmax, sigmoid, sqrtsoftplus'),
        (MIXTRAL | {"topk_method": 1}, "topk_method is 1, but must be one of greedy"),
        (MIXTRAL | {"routed_scaling_factor": 0}, "routed_scaling_factor is 0, but"),
        (MIXTRAL | {"n_shared_experts": 1}, "n_shared_experts is 1, but Updraft does not support"),
        (V3 | {"num_hash_layers": 3}, "num_hash_layers is 3, but Updraft does not support hashed layers"),
        (V3 | {"n_shared_experts": 1000}, "n_shared_experts is 1000, but"),
        (V3 | {"moe_layer_freq": 0}, "moe_layer_freq is 0, but"),
        (QWEN2_MOE | {"mlp_only_layers": [-1]}, "mlp_only_layers is [-1], but"),
        (QWEN2_MOE | {"decoder_sparse_step": 0}, "decoder_sparse_step is 0, but"),
        ({"num_experts": 8}, "num_experts is 8, but Updraft does not support experts in this architecture"),
        ({"logits_scaling": 8}, "logits_scaling is 8, but Updraft does not support"),
        (of_class("Granite", logits_scaling=0), "logits_scaling is 0, but"),
        (MIXTRAL | {"hidden_act": "relu"}, 'hidden_act is "relu", but the supported activations are'),
        (MIXTRAL | {"hidden_act": ["silu"]}, "but has no entry for layer 1"),
        (MIXTRAL | {"swiglu_limit": -1}, "swiglu_limit is -1, but must give layer 0 a number"),
        (MIXTRAL | {"swiglu_limits": [1, "2"]}, "but must give layer 1 a number"),
        (MIXTRAL | {"swiglu_limit": 7, "swiglu_limits": [0, 7]}, "swiglu_limits is [0, 7], but swiglu_limit"),
        (
            MIXTRAL | {"swiglu_alpha": 1.702},
            "swiglu_alpha is 1.702, but the activation of layer 0 has no use",
        ),
        (MIXTRAL | {"activation_situ_beta": 4}, 'set hidden_act to "situ"'),
        (MIXTRAL | {"hidden_act": "situ", "activation_situ_beta": 0}, "activation_situ_beta is 0, but"),
        (MIXTRAL | {"hidden_act": "gelu_new", "swiglu_limit": 7}, "swiglu_limit is 7, but the activation"),
        (MIXTRAL | {"swiglu_limits_shared": [1, 1]}, "but this model has no shared expert"),
        (GPT_OSS | {"swiglu_limits": [1, 1]}, "swiglu_limits is [1, 1], but the activation"),
        ({"swiglu_limits": [1, 1]}, "but this model has no routed experts"),
        (V2 | {"qk_rope_head_dim": 7}, "qk_rope_head_dim is 7, but must be even"),
        (V2 | {"kv_lora_rank": None}, "kv_lora_rank is null, but"),
        (V2 | {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5, but in latent attention"),
        (V1 | {"use_mla": True}, "use_mla is true, but Updraft does not support"),
    ],
    ids=lambda value: str(value)[-60:],
)
def test_impossible_experts_are_refused_by_key(read, keys, message):
    assert message in failure(read(keys))


# ---- Overrides and other keys ----


def test_bad_override_names_the_flag(read):
    assert "config.json with --json-model-override-args: head_dim is -2" in failure(
        read({}, {"head_dim": -2})
    )


def test_inert_keys_and_features_that_are_off_change_nothing(describe):
    keys = {"use_cache": False, "pretraining_tp": 2, "quantization_config": None, "no_rope_layers": []}
    assert describe(keys | {"logits_scaling": 1.0, "is_causal": True, "alibi": False}) == describe({})


def test_unknown_keys_share_one_warning(read):
    result = read({"colour": "red", "two\nlines": 1, "rope_scaling": LINEAR | {"shade": 2}})
    assert result.returncode == 0
    (line,) = result.stderr.splitlines()
    assert line.endswith("config.json: ignoring unknown keys: rope_scaling.shade, colour, two?lines")


def test_end_tokens_are_the_union_of_both_files(describe):
    assert describe({"eos_token_id": [5, 6]}, generation={"eos_token_id": [6, 7]})["end_tokens"] == [5, 6, 7]
    assert describe({}, generation={"eos_token_id": 9})["end_tokens"] == [2, 9]


def test_sampling_defaults(describe):
    neutral = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "top_k": -1}
    chosen = {"temperature": 0.5, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25, "top_k": 20}
    assert describe({})["sampling"] == neutral
    assert describe({}, generation=chosen | {"do_sample": True})["sampling"] == chosen
    assert describe({}, generation={"top_k": 0, "top_p": None})["sampling"] == neutral
    assert 0 < describe({}, generation={"top_p": 0})["sampling"]["top_p"] < 1e-30


@pytest.mark.parametrize(
    "keys", [{"temperature": -1}, {"top_p": 2}, {"top_k": "all"}, {"eos_token_id": 1.5}], ids=str
)
def test_bad_generation_config_is_refused(read, keys):
    ((key, value),) = keys.items()
    assert f"generation_config.json: {key} is {json.dumps(value)}, but" in failure(read({}, generation=keys))
