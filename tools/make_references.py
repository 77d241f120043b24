"""Records what transformers computes, in tests/reference/, so that the tests need no PyTorch.

    pip install -r tools/requirements.txt
    python tools/make_references.py [--smollm2 FOLDER]

It also prints how far transformers' own bfloat16 run is from each reference, as a yardstick.
"""

import argparse
import dataclasses
import json
import pathlib
import tempfile
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from tiny_models import MODELS, Config, Tensors, TinyModel

REFERENCES = pathlib.Path(__file__).resolve().parents[1] / "tests" / "reference"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

TEXT = """\
The ferry left the island at a quarter past six, as it had on every working day for thirty-one years. \
Most of the passengers knew one another and had long since run out of things to say, so they drank their \
coffee and watched the gulls. Only the new schoolteacher stood outside in the wind, counting the buoys \
and writing the numbers in a small green notebook.

Halfway across, the engine coughed twice and stopped. The captain came down the ladder, wiped his hands \
on his trousers, and explained that a fuel filter was blocked. It would take twenty minutes to change, \
he said, or forty if anyone offered to help. Nobody did. The boat turned slowly with the tide until the \
lighthouse, which had been behind them, appeared in the front windows.

"Does this happen often?" the teacher asked.

"Only in spring," said a woman with a crate of eggs. "The tanks sweat all winter, the water sinks to the \
bottom, and the first rough day stirs it up." She had once been a chemist, and she went on to describe \
how bacteria can live at the boundary between diesel and water, feeding on one and drinking the other. A \
colony may double in less than an hour. Given a few months, it forms a dark slime that looks like wet \
tea leaves.

The teacher wrote this down too. That afternoon she filled three jam jars with cooking oil and pond \
water, set them on the classroom windowsill, and asked fourteen children to predict what would happen by \
June. Nine expected nothing, four expected a smell, and one boy, whose father was the captain, asked \
whether he could take a jar home to keep as evidence."""

_LLAMA31 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_INTERLEAVING = {"rope_is_neox_style": False, "rope_interleaved": True, "rope_interleave": True}
_WINDOWS = {"num_hidden_layers": 4, "use_sliding_window": True}

# Configs to be described, by model_type and the keys that differ from the class's defaults.
# fmt: off
CONFIGS: dict[str, Config] = {
    "llama": {},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 80},
    "llama-nulls": {"head_dim": None, "num_key_value_heads": None,
                    "rope_scaling": None, "eos_token_id": None},
    "llama-window-is-inert": {"sliding_window": 100},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 2.5}, "rope_theta": 1e6},
    "llama-llama3": {"rope_scaling": {"rope_type": "llama3", **_LLAMA31}, "rope_theta": 500000.0,
                     "max_position_embeddings": 131072},
    "llama-inner-theta-wins": {"rope_theta": 100.0, "rope_parameters": {"rope_theta": 5e5}},
    "llama-scaling-wins": {"rope_parameters": {"rope_type": "linear", "factor": 2.0},
                           "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama-rope-type-wins": {"rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 3.0}},
    "mistral": {},
    "mistral-no-window": {"sliding_window": None, "num_key_value_heads": 4},
    "mistral-biases-are-inert": {"attention_bias": True, "mlp_bias": True, "use_sliding_window": False},
    "mistral-layer-types": {"num_hidden_layers": 2, "head_dim": 64,
                            "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": {},
    "qwen2-window-off": {"sliding_window": 100, "max_window_layers": 1, "attention_bias": False},
    "qwen2-default-window": {"use_sliding_window": True},
    "qwen2-window": {**_WINDOWS, "sliding_window": 100, "max_window_layers": 3},
    "qwen2-null-window": {**_WINDOWS, "sliding_window": None, "max_window_layers": 0},
    "qwen3": {},
    "qwen3-own-head-size": {"hidden_size": 1024, "attention_bias": True, "eos_token_id": [7, 5]},
    "qwen3-layer-types": {**_WINDOWS, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "qwen3-yarn": {"rope_theta": 1e6, "rope_scaling": {**_YARN, "factor": 4.0}},
    "qwen3-yarn-mscale": {"head_dim": 64, "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
    "qwen3-yarn-lone-mscale": {"head_dim": 32, "rope_parameters": {**_YARN, "mscale": 0.707}},
    "qwen3-yarn-untruncated": {"head_dim": 64, "rope_parameters": {
        **_YARN, "rope_theta": 150000, "truncate": False, "beta_fast": 16, "beta_slow": 2,
        "attention_factor": 1.25}},
    "qwen3-yarn-implied-factor": {"head_dim": 32, "rope_parameters": {**_YARN, "factor": None}},
    "qwen3-yarn-implied-length": {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
    "qwen3-yarn-outer-length": {"head_dim": 32, "original_max_position_embeddings": 512,
                                "rope_scaling": _YARN},
    "qwen3-yarn-partial": {"head_dim": 96, "partial_rotary_factor": 0.25, "rope_scaling": _YARN},
}
# fmt: on


def describe(keys: Config, folder: pathlib.Path) -> Config:
    """What transformers builds from a config.json, in the terms of tests/tools/show_config.c."""
    (folder / "config.json").write_text(json.dumps(keys))
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).model
    rope = type(model.rotary_emb)(config)
    layer = model.layers[0]
    attention = layer.self_attn
    shared_window = config.sliding_window if config.model_type == "mistral" else None
    end_tokens = config.eos_token_id or []
    return {
        "vocab_size": model.embed_tokens.num_embeddings,
        "hidden_size": model.embed_tokens.embedding_dim,
        "intermediate_size": layer.mlp.up_proj.out_features,
        "head_count": attention.q_proj.out_features // attention.head_dim,
        "kv_head_count": attention.k_proj.out_features // attention.head_dim,
        "head_size": attention.head_dim,
        "norm_epsilon": float(np.float32(model.norm.variance_epsilon)),
        "tied_head": config.tie_word_embeddings,
        "qkv_bias": attention.q_proj.bias is not None,
        "output_bias": attention.o_proj.bias is not None,
        "mlp_bias": layer.mlp.up_proj.bias is not None,
        "qk_norm": hasattr(attention, "q_norm"),
        "windows": [getattr(each.self_attn, "sliding_window", shared_window) or 0 for each in model.layers],
        "end_tokens": end_tokens if isinstance(end_tokens, list) else [end_tokens],
        "frequencies": [float(str(value)) for value in rope.inv_freq.numpy()],
        "scale": rope.attention_scaling,
    }


def fuse(tensors: Tensors, parts: list[str], whole: str) -> None:
    for name in [name for name in tensors if parts[0] in name]:
        rows = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = np.concatenate(rows)


def separate_pairs(tensors: Tensors, head_size: int) -> None:
    """Moves value 2i of each query and key head to i, and 2i + 1 to i + head_size / 2. Rotating the halves is
    then rotating the old neighbours, and a dot product does not depend on the order."""
    for name, values in tensors.items():
        if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
            pairs = values.reshape(-1, head_size // 2, 2, *values.shape[1:])
            tensors[name] = pairs.swapaxes(1, 2).reshape(values.shape)


def write_equivalent(model: TinyModel, folder: pathlib.Path) -> str:
    """Writes the model in a form that transformers computes correctly, and says which. The four classes
    themselves implement neither partial rotary nor interleaved pairs."""
    config, tensors = dict(model.config), model.tensors()
    partial = config.get("rope_parameters", config).get("partial_rotary_factor")
    interleaved = any(config.get(key) is value for key, value in _INTERLEAVING.items())
    oracle = "as it is"
    if interleaved and config["model_type"] == "qwen3":
        oracle = "with the rows of q and k permuted"
        separate_pairs(tensors, model.head_size)
    elif interleaved or partial:
        family = "glm" if interleaved else "phi3"
        oracle = f"as a {family} model, with its matrices fused"
        config |= {
            "model_type": family,
            "head_dim": model.head_size,
            "attention_bias": config["model_type"] == "qwen2",
            "partial_rotary_factor": partial or 1.0,
            "pad_token_id": None,
            "eos_token_id": None,
        }
        fuse(tensors, ["gate_proj", "up_proj"], "gate_up_proj")
        if family == "phi3":
            fuse(tensors, ["q_proj", "k_proj", "v_proj"], "qkv_proj")
    dataclasses.replace(model, config=config).write(folder, tensors)
    return oracle


def score(folder: str | pathlib.Path, prompt: list[int], dtype: Any) -> list[float]:
    """The logprob of every token but the first."""
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    if any(problems.values()):
        raise SystemExit(f"transformers did not load {folder} as it is: {problems}")
    tokens = torch.tensor(prompt)
    with torch.no_grad():
        logits = model(tokens[None], use_cache=False).logits[0, :-1]
    return [
        round(value, 5)
        for value in logits.double().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()
    ]


def reference_logprobs(name: str, folder: str | pathlib.Path, prompt: list[int]) -> list[float]:
    logprobs = score(folder, prompt, torch.float32)
    gap = np.abs(np.subtract(score(folder, prompt, torch.bfloat16), logprobs)).mean()
    print(f"{name}: {len(prompt)} tokens; transformers in bfloat16 is {gap:.4f} away")
    return logprobs


def save(file: str, entries: Config) -> None:
    """One entry a line, so that a diff shows which changed."""
    made_with = (
        f"tools/make_references.py, transformers {transformers.__version__}, PyTorch {torch.__version__}"
    )
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}"
        for key, value in ({"made_with": made_with} | entries).items()
    ]
    (REFERENCES / file).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_configs(scratch: pathlib.Path) -> None:
    entries = {}
    for name, keys in CONFIGS.items():
        family = name.split("-")[0]
        config = {"architectures": [f"{family.capitalize()}ForCausalLM"], "model_type": family} | keys
        entries[name] = {"config": config, "description": describe(config, scratch)}
    save("configs.json", entries)


def record_tiny_models(scratch: pathlib.Path) -> None:
    entries = {}
    for name, model in MODELS.items():
        oracle = write_equivalent(model, scratch / name)
        logprobs = reference_logprobs(name, scratch / name, model.prompt())
        entries[name] = {"fingerprint": model.fingerprint(), "run": oracle, "logprobs": logprobs}
    save("tiny_models.json", entries)


def record_smollm2(source: str) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(transformers.utils.cached_file(source, "tokenizer.json"))
    prompt = tokenizer.encode(TEXT).ids
    save("smollm2.json", {"prompt": prompt, "logprobs": reference_logprobs(SMOLLM2, source, prompt)})


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the reference outputs in tests/reference/.")
    parser.add_argument("--smollm2", metavar="FOLDER", default=SMOLLM2, help=f"a local copy of {SMOLLM2}")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        record_configs(pathlib.Path(scratch))
        record_tiny_models(pathlib.Path(scratch))
    record_smollm2(arguments.smollm2)


if __name__ == "__main__":
    main()
