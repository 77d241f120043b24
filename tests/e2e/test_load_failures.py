"""A model that cannot be loaded ends the program with one line, which names the cause and the remedy."""

import dataclasses
import json
import resource

import numpy as np
import pytest
from harness import SANITIZED, failure, run, serve
from tiny_models import MODELS

MODEL = MODELS["qwen2-window"]
SHARDED = MODELS["llama-llama3-sharded"]
GENERATE = ("generate", "--prompt", "Hello", "--max-new-tokens", 4, "--temperature", 0)


def assert_fails(folder, *parts, flags=(), command=GENERATE, **options):
    line = failure(run(*command, "--model-path", folder, *flags, **options))
    for part in parts:
        assert part in line


def with_keys(**keys):
    return dataclasses.replace(MODEL, config=MODEL.config | keys)


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the first bytes": lambda data: data[:5],
    "cut near the start": lambda data: data[:100],
    "cut near the end": lambda data: data[:-3],
    "zeroed": lambda data: bytes(len(data)),
    "overwritten": lambda data: data[:20] + b'\xff"\x00}' * 5 + data[40:],
    "an error page": lambda data: b"<!DOCTYPE html>\n<html><body>503</body></html>\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
def test_damaged_file(tmp_path, file, damage):
    (MODEL.write(tmp_path) / "generation_config.json").write_text(json.dumps({"_comment": "x" * 200}))
    path = tmp_path / file
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_fails(tmp_path, str(path), "download ")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["model.layers.0.self_attn.v_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("model", ["qwen2-window", "llama-tied", "qwen2-yarn"])
def test_weight_that_is_not_finite(tmp_path, model, name, value):
    tensors = MODELS[model].tensors()
    tensors[name].flat[-1] = value
    assert_fails(MODELS[model].write(tmp_path, tensors), name, "NaN", "download")


def test_weight_too_large_for_the_chosen_type(tmp_path):
    tensors, name = MODELS["qwen2-yarn"].tensors(), "model.layers.0.mlp.up_proj.weight"
    tensors[name].flat[0] = 1e5
    assert_fails(MODELS["qwen2-yarn"].write(tmp_path, tensors), name, "--dtype", flags=("--dtype", "float16"))


def test_server_fails_the_same_way(tmp_path):
    path = MODEL.write(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert_fails(tmp_path, f"{path} is truncated", "download it again", command=("serve", "--port", 0))


@pytest.mark.parametrize(
    ("model", "file", "remedy"),
    [
        (MODEL, "config.json", "--model-path"),
        (MODEL, "tokenizer.json", "save_pretrained"),
        (MODEL, "model.safetensors", "--load-format dummy"),
        (SHARDED, "model-00002-of-00003.safetensors", "download"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_missing_file(tmp_path, model, file, remedy):
    (model.write(tmp_path) / file).unlink()
    assert_fails(tmp_path, file.removeprefix("model."), remedy)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("qwen2-window", "model.embed_tokens.weight"),
        ("qwen2-window", "model.layers.2.self_attn.v_proj.bias"),
        ("qwen3-tied", "model.layers.0.self_attn.k_norm.weight"),
        ("llama-llama3-sharded", "model.layers.1.mlp.up_proj.weight"),
        ("mistral-window", "lm_head.weight"),
        ("mixtral-sharded", "model.layers.1.block_sparse_moe.experts.4.w3.weight"),
        ("granitemoe-tied", "model.layers.2.block_sparse_moe.output_linear.weight"),
        ("qwen2_moe-shared", "model.layers.0.mlp.shared_expert_gate.weight"),
        ("gpt_oss-sinks", "model.layers.1.self_attn.sinks"),
        ("gpt_oss-sinks", "model.layers.0.mlp.experts.down_proj_bias"),
        ("deepseek_v3-yarn", "model.layers.2.mlp.gate.e_score_correction_bias"),
        ("deepseek_v3-yarn", "model.layers.0.self_attn.kv_b_proj.weight"),
    ],
)
def test_missing_tensor(tmp_path, model, name):
    tensors = MODELS[model].tensors()
    del tensors[name]
    assert_fails(MODELS[model].write(tmp_path, tensors), f"{name} is missing", "config.json")


@pytest.mark.parametrize(
    ("name", "shape", "needed"),
    [
        ("model.layers.1.mlp.down_proj.weight", (101, 98), "[98, 101]"),
        ("model.layers.0.self_attn.k_proj.weight", (14, 98, 1), "[14, 98]"),
        ("model.embed_tokens.weight", (262, 98), "[263, 98]"),
        ("model.norm.weight", (0,), "[98]"),
    ],
)
def test_misshapen_tensor(tmp_path, name, shape, needed):
    folder = MODEL.write(tmp_path, MODEL.tensors() | {name: np.ones(shape, np.float32)})
    assert_fails(folder, name, str(list(shape)), needed, "config.json")


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.o_proj.bias", "model.layers.3.input_layernorm.weight"]
)
def test_unexpected_tensor(tmp_path, name):
    assert_fails(
        MODEL.write(tmp_path, MODEL.tensors() | {name: np.ones(98, np.float32)}), name, "config.json"
    )


@pytest.mark.parametrize(
    ("model", "overrides", "parts"),
    [
        ("qwen3_moe-normed", {"num_experts": 14}, ["mlp.gate.weight", "[15, 66]", "[14, 66]"]),
        (
            "granitemoe-tied",
            {"intermediate_size": 36},
            ["input_linear.weight", "[11, 74, 84]", "[11, 72, 84]"],
        ),
        ("qwen2_moe-shared", {"mlp_only_layers": []}, ["layers.1.mlp.gate.weight is missing"]),
        ("deepseek_v2-ocr", {"n_shared_experts": None}, ["shared_experts"]),
        ("deepseek_v3-yarn", {"q_lora_rank": None}, ["q_proj.weight is missing"]),
        ("deepseek_v3-yarn", {"num_nextn_predict_layers": 0}, ["layers.3.eh_proj.weight"]),
        ("mixtral-sharded", {"num_experts_per_tok": 6}, ["num_experts_per_tok is 6", "experts, 5"]),
    ],
    ids=str,
)
def test_config_that_does_not_fit_the_experts(tmp_path, model, overrides, parts):
    flags = ("--json-model-override-args", json.dumps(overrides))
    assert_fails(MODELS[model].write(tmp_path), "config.json", *parts, flags=flags)


def test_unknown_architecture(tmp_path):
    folder = with_keys(architectures=["MambaForCausalLM"]).write(tmp_path)
    supported = "LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM"
    assert_fails(folder, "config.json", "MambaForCausalLM", supported)


def test_unknown_quantization(tmp_path):
    folder = with_keys(quantization_config={"quant_method": "hqq"}).write(tmp_path)
    assert_fails(folder, "quantization_config", "hqq", "use a model")


def write_bare_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"], **keys}))
    return folder


@pytest.mark.parametrize(
    "keys",
    [
        {"num_hidden_layers": 4096, "hidden_size": 16384, "intermediate_size": 65536},
        {
            "num_hidden_layers": 4096,
            "hidden_size": 2**20,
            "intermediate_size": 2**20,
            "vocab_size": 2**24,
            "num_attention_heads": 256,
        },
        {"architectures": ["MixtralForCausalLM"], "num_local_experts": 512},
        {"architectures": ["DeepseekV3ForCausalLM"]},
    ],
    ids=["many layers", "every size at its limit", "many experts", "DeepSeek V3"],
)
def test_model_larger_than_memory(tmp_path, keys):
    assert_fails(write_bare_config(tmp_path, **keys), "memory", "smaller", flags=("--load-format", "dummy"))


@pytest.mark.parametrize("megabytes", [150, 250, 400])
def test_address_space_smaller_than_the_model(tmp_path, megabytes):
    if SANITIZED:
        pytest.skip("AddressSanitizer cannot start in a limited address space")

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20, megabytes << 20))

    folder = write_bare_config(tmp_path, hidden_size=1024, intermediate_size=4096, vocab_size=1000)
    assert_fails(folder, "memory", flags=("--load-format", "dummy", "--threads", 2), preexec_fn=limit)


# ---- What must load ----


def logprobs(folder, *flags):
    with serve(folder, *flags) as server:
        reply = server.generate("Où est le café ?", {"logprob_start_len": 0}, max_new_tokens=4, temperature=0)
    return reply["meta_info"]["input_token_logprobs"] + reply["meta_info"]["output_token_logprobs"]


def test_files_as_people_save_them(tmp_path):
    """With a BOM and CRLF, behind symbolic links, in a folder with spaces and accents."""
    clean = SHARDED.write(tmp_path / "clean")
    (clean / "generation_config.json").write_text('{"eos_token_id": 7}')
    saved = tmp_path / "Mes modèles (copie 2)"
    saved.mkdir()
    for path in clean.iterdir():
        if path.suffix == ".json":
            text = json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False)
            (saved / path.name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
        else:
            (saved / path.name).symlink_to(path)
    assert logprobs(saved) == logprobs(clean)


@pytest.mark.parametrize("name", ["granitemoe-tied", "gpt_oss-sinks", "qwen2_moe-shared", "deepseek_v3-yarn"])
def test_experts_on_dummy_weights(tmp_path, name):
    (MODELS[name].write(tmp_path) / "model.safetensors").unlink()
    assert np.isfinite([entry[0] for entry in logprobs(tmp_path, "--load-format", "dummy")[1:]]).all()


def test_leftovers_of_old_exports_are_inert(tmp_path):
    tensors = MODEL.tensors()
    leftovers = {
        "lm_head.weight": tensors["model.embed_tokens.weight"],
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(7, np.float32),
    }
    assert logprobs(MODEL.write(tmp_path / "old", tensors | leftovers)) == logprobs(
        MODEL.write(tmp_path / "new")
    )
