"""Every architecture as a GGUF file: its config, and its logprobs against those of transformers."""

import dataclasses
import json
import subprocess

import gguf
import numpy as np
import pytest
from gguf_kit import ARCHITECTURES, Type, convert, lost_keys, stored
from harness import failure, run, serve, tool
from test_accuracy import FP32, FP32_BOUND, TINY_BOUND, TINY_REFERENCE, gaps
from tiny_models import MODELS
from tiny_shapes import expert_count


def check(path, name, file, overrides=None, **options):
    overrides = lost_keys(MODELS[name]) if overrides is None else overrides
    flags = (*FP32, "--json-model-override-args", json.dumps(overrides))
    result = gaps(
        file.write(path / "m.gguf", **options),
        MODELS[name].prompt(),
        TINY_REFERENCE[name]["logprobs"],
        *flags,
    )
    assert result.max() <= FP32_BOUND


@pytest.mark.parametrize("name", MODELS)
def test_tiny_model(tmp_path, name):
    if MODELS[name].config["model_type"] not in ARCHITECTURES:
        pytest.skip("gguf_kit.py has no GGUF architecture for this class")
    check(tmp_path, name, convert(MODELS[name]))


def test_latent_heads_in_one_tensor(tmp_path):
    name = "deepseek_v2-lite-yarn"
    old = convert(MODELS[name], old_latent=True)
    check(tmp_path, name, old)
    check(tmp_path, name, old.changed(tensors=convert(MODELS[name]).tensors))


def fused(file, whole, parts, axis):
    changes = {}
    for name in (name for name in file.tensors if f".{parts[0]}." in name):
        names = [name.replace(parts[0], part) for part in parts]
        data = np.concatenate([file.tensors[part][0] for part in names], axis)
        changes |= dict.fromkeys(names) | {name.replace(parts[0], whole): (data, file.tensors[name][1])}
    return file.changed(tensors=changes)


@pytest.mark.parametrize("name", ["granitemoe-renamed", "gpt_oss-sinks"])
def test_fused_projections(tmp_path, name):
    file = fused(convert(MODELS[name]), "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0)
    check(tmp_path, name, fused(file, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1))


def test_experts_one_by_one_as_in_early_mixtral_files(tmp_path):
    file, changes = convert(MODELS["mixtral-sharded"]), {}
    for name, (data, kind) in file.tensors.items():
        if "_exps" in name:
            changes |= {name: None} | {
                name.replace("_exps", f".{e}"): (part, kind) for e, part in enumerate(data)
            }
    check(tmp_path, "mixtral-sharded", file.changed(tensors=changes))


@pytest.mark.parametrize(
    "name, window, pattern",
    [
        ("mistral-window", 37, None),
        ("mistral-layer-types", 150, 2),
        ("qwen2-window", 131, [False, True, True]),
    ],
)
def test_windows_in_the_metadata(tmp_path, name, window, pattern):
    keys = {"*.attention.sliding_window": window, "*.attention.sliding_window_pattern": pattern}
    check(tmp_path, name, convert(MODELS[name]).changed(keys), {})


def test_only_the_rotated_part_of_a_head_is_paired(tmp_path):
    """llama.cpp rotates neighbours among the first rope.dimension_count values."""
    model, order = MODELS["llama-partial"], [*np.arange(30).reshape(2, 15).T.flat, *range(30, 40)]
    changes = {
        f"blk.{layer}.attn_{part}.weight": stored(values.reshape(-1, 40, 69)[:, order].reshape(values.shape))
        for layer in range(3)
        for part in "qk"
        for values in [model.stored_tensors()[f"model.layers.{layer}.self_attn.{part}_proj.weight"]]
    }
    check(tmp_path, model.name, convert(model).changed({"*.rope.dimension_count": 30}, changes), {})


def test_drafting_layers_and_unstated_widths(tmp_path):
    keys = {"*.block_count": 4, "*.nextn_predict_layers": 1, "*.vocab_size": None}
    keys |= {"*.expert_feed_forward_length": None, "*.expert_shared_feed_forward_length": None}
    file = convert(MODELS["qwen2_moe-shared"]).changed(
        keys, {"blk.3.nextn.enorm.weight": stored(np.ones(70))}
    )
    check(tmp_path, "qwen2_moe-shared", file)


@pytest.mark.parametrize(
    "name, kind, sizes",
    [
        ("gpt_oss-sinks", Type.MXFP4, {"head_dim": 16}),
        ("granitemoe-tied", Type.Q5_1, {"num_attention_heads": 4}),
        ("deepseek_v3-yarn", Type.Q8_0, {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 16}),
    ],
)
def test_quantized_model_follows_its_dequantized_copy(tmp_path, name, kind, sizes):
    """Every expert is chosen, so that rounding the inputs cannot change the routing."""
    every = expert_count(MODELS[name].config)
    sizes = sizes | {"hidden_size": 64, "intermediate_size": 96, "num_experts_per_tok": every}
    sizes |= {"moe_intermediate_size": 32, "topk_group": 3} if "deepseek" in name else {}
    model = dataclasses.replace(MODELS[name], config=MODELS[name].config | sizes)
    file = convert(model, kind)
    plain = file.changed(
        tensors={name: stored(gguf.dequantize(*tensor)) for name, tensor in file.tensors.items()}
    )
    with serve(plain.write(tmp_path / "plain.gguf")) as server:
        reply = server.generate(model.prompt(), {"logprob_start_len": 0}, max_new_tokens=0)
    expected = [logprob for logprob, _, _ in reply["meta_info"]["input_token_logprobs"][1:]]
    assert gaps(file.write(tmp_path / "blocks.gguf"), model.prompt(), expected).mean() <= TINY_BOUND


# ---- The config ----

LLAMA = convert(MODELS["llama-tied"])


def show_config(path, file, *overrides):
    command = [tool("show_config"), file.write(path / "m.gguf"), *map(json.dumps, overrides)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60)


def config_of(*arguments):
    result = show_config(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_sampling_defaults(tmp_path):
    given = {"temp": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "penalty_repeat": 1.5, "mirostat": 0}
    file = LLAMA.changed({f"general.sampling.{key}": value for key, value in given.items()})
    expected = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 1.5}
    assert config_of(tmp_path, file)["sampling"] == expected


def test_end_tokens_by_id_and_by_text(tmp_path):
    tokens, types = list(LLAMA.keys["tokenizer.ggml.tokens"]), list(LLAMA.keys["tokenizer.ggml.token_type"])
    tokens[256:260], types[256:260] = ["<|call|>", "<|end|>", "<|eot_id|>", "[EOS]"], [3, 3, 3, 1]
    keys = {"tokens": tokens, "token_type": types, "eos_token_id": 7, "eot_token_id": 9, "eom_token_id": -1}
    file = LLAMA.changed({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert config_of(tmp_path, file)["end_tokens"] == [7, 9, 256, 258]
    assert config_of(tmp_path, file, {"eos_token_id": 5})["end_tokens"] == [5]
    assert config_of(tmp_path, LLAMA)["end_tokens"] == []


def test_override_of_the_scaling_replaces_the_stored_divisors(tmp_path):
    file = convert(MODELS["llama-llama3-sharded"])
    plain = config_of(tmp_path, file.changed(tensors={"rope_freqs.weight": None}))["rope"]
    assert (
        config_of(tmp_path, file, {"rope_scaling": None})["rope"]
        == plain
        != config_of(tmp_path, file)["rope"]
    )


def test_older_and_rarer_keys_of_rope(tmp_path):
    def rope(**keys):
        return config_of(
            tmp_path, LLAMA.changed({f"*.rope.{k.replace('__', '.')}": v for k, v in keys.items()})
        )["rope"]

    assert rope(scale_linear=4.0)["frequencies"][0] == rope(scaling__factor=4.0)["frequencies"][0] == 0.25
    assert rope(scaling__type="none", scaling__factor=4.0) == rope(freq_base_swa=1e6) == rope()
    yarn = {"scaling__type": "yarn", "scaling__factor": 4.0}
    assert rope(**yarn, scaling__yarn_attn_factor=0.5)["scale"] == rope(**yarn)["scale"] / 2


def test_granite_without_an_attention_scale_has_the_usual_one(tmp_path):
    file = convert(MODELS["granite-dense"]).changed({"*.attention.scale": 0.0})
    assert config_of(tmp_path, file)["attention_scale"] == pytest.approx(18**-0.5)


def test_unknown_keys_are_named_once(tmp_path):
    result = show_config(tmp_path, LLAMA.changed({"*.novel": 1, "*.pooling_type": 0, "general.novel": "x"}))
    assert result.returncode == 0 and result.stderr.endswith("ignoring unknown keys: llama.novel\n")


@pytest.mark.parametrize(
    "name, keys, part",
    [
        ("llama-tied", {"general.type": "adapter"}, 'general.type is "adapter"'),
        ("llama-tied", {"*.block_count": None}, "llama.block_count is missing"),
        ("llama-tied", {"*.context_length": None}, "llama.context_length is missing"),
        ("llama-tied", {"*.feed_forward_length": [4, 5, 6]}, "intermediate_size is [4, 5, 6]"),
        (
            "llama-tied",
            {"*.attention.head_count_kv": [2, 2, 1]},
            "llama.attention.head_count_kv is [2, 2, 1]",
        ),
        ("llama-tied", {"*.attention.value_length": 8}, "llama.attention.value_length is 8"),
        ("llama-tied", {"*.attention.causal": False}, "llama.attention.causal is false"),
        ("llama-tied", {"*.final_logit_softcapping": 30.0}, "llama.final_logit_softcapping is 30"),
        ("llama-tied", {"*.residual_scale": 0.5}, "residual_multiplier is 0.5"),
        ("llama-tied", {"*.rope.freq_base": float("nan")}, 'rope_theta is "NaN"'),
        ("llama-tied", {"*.rope.freq_base_swa": 10.0}, "llama.rope.freq_base_swa is 10"),
        ("llama-tied", {"*.rope.dimension_count": 7}, "llama.rope.dimension_count is 7"),
        ("llama-tied", {"*.rope.scaling.type": "longrope"}, 'llama.rope.scaling.type is "longrope"'),
        ("llama-tied", {"*.rope.scaling.attn_factor": 1.5}, "llama.rope.scaling.attn_factor is 1.5"),
        ("llama-llama3-sharded", {"*.rope.dimension_count": 16}, "rope_freqs.weight must hold 8 values"),
        ("granite-dense", {"*.rope.scaling.finetuned": False}, "Granite without RoPE"),
        ("granite-dense", {"*.attention.sliding_window": 9}, "granite.attention.sliding_window is 9"),
        ("granitemoe-tied", {"*.expert_shared_feed_forward_length": 9}, "shared experts"),
        ("mixtral-sharded", {"*.expert_used_count": None}, "llama.expert_used_count is missing"),
        ("deepseek_v3-yarn", {"*.expert_gating_func": 9}, "deepseek2.expert_gating_func is 9"),
        ("deepseek_v3-yarn", {"*.attention.temperature_scale": 0.1}, "attention.temperature_scale is 0.1"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refused_key(tmp_path, name, keys, part):
    result = show_config(tmp_path, convert(MODELS[name]).changed(keys))
    assert (
        result.returncode == 1 and result.stderr.startswith(f"{tmp_path}/m.gguf: ") and part in result.stderr
    )


def test_refused_architecture(tmp_path):
    message = show_config(tmp_path, dataclasses.replace(LLAMA, architecture="gemma3")).stderr
    assert 'general.architecture is "gemma3", but the supported architectures are llama, ' in message


@pytest.mark.parametrize(
    "name, tensors, part",
    [
        ("llama-tied", {"blk.1.ffn_up.weight": None}, "tensor blk.1.ffn_up.weight is missing"),
        ("llama-tied", {"blk.1.attn_gate.weight": (96,)}, "holds tensor blk.1.attn_gate.weight"),
        ("llama-tied", {"blk.0.attn_k.weight": (96, 32)}, "[96, 32], but the metadata calls for [32, 96]"),
        ("mixtral-sharded", {"blk.2.ffn_up_exps.weight": (4, 43, 72)}, "calls for [5, 43, 72]"),
        ("mixtral-sharded", {"blk.2.ffn_up_exps.weight": (6, 43, 72)}, "holds tensor blk.2.ffn_up_exps"),
    ],
    ids=["missing", "stray", "misshapen", "too few experts", "too many experts"],
)
def test_refused_tensor(tmp_path, name, tensors, part):
    file = convert(MODELS[name]).changed(
        tensors={n: shape and stored(np.ones(shape)) for n, shape in tensors.items()}
    )
    assert part in failure(run("generate", "--model-path", file.write(tmp_path / "m.gguf"), "--prompt", "a"))
