"""Records what transformers computes, in tests/reference/, so that the tests need no PyTorch.

    pip install -r tools/requirements.txt
    python tools/make_references.py [PART ...] [--smollm2 FOLDER] [--granite FOLDER]

It also prints how far transformers' own bfloat16 run is from each reference, as a yardstick.
"""

import argparse
import dataclasses
import json
import pathlib
import tempfile
from collections.abc import Collection
from typing import Any

import formulas
import numpy as np
import tokenizers
import torch
import transformers
from config_references import CONFIGS, describe
from tiny_models import MODELS, OVERRIDDEN, Tensors, TinyModel, class_keys
from tiny_shapes import Config, head_size, is_sparse

REFERENCES = pathlib.Path(__file__).resolve().parents[1] / "tests" / "reference"
TINY = MODELS | OVERRIDDEN
TRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}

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

_INTERLEAVING = {"rope_is_neox_style": False, "rope_interleaved": True, "rope_interleave": True}


def fuse(tensors: Tensors, parts: list[str], whole: str) -> None:
    for name in [name for name in tensors if parts[0] in name]:
        rows = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = np.concatenate(rows)


def separate_pairs(tensors: Tensors, size: int) -> None:
    """Moves value 2i of each query and key head to i, and 2i + 1 to i + size / 2. Rotating the halves is
    then rotating the old neighbours, and a dot product does not depend on the order."""
    for name, values in tensors.items():
        if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
            pairs = values.reshape(-1, size // 2, 2, *values.shape[1:])
            tensors[name] = pairs.swapaxes(1, 2).reshape(values.shape)


def as_qwen2_moe(config: Config, tensors: Tensors) -> Config:
    """DeepSeek's decoder with ordinary attention. The shared expert is doubled, and gated by a half."""
    for name in [name for name in tensors if "shared_experts" in name]:
        last = name.endswith("down_proj.weight")
        tensors[name.replace("shared_experts", "shared_expert")] = tensors.pop(name) * (2 if last else 1)
        if last:
            gate = name.replace("shared_experts.down_proj", "shared_expert_gate")
            tensors[gate] = np.zeros((1, config["hidden_size"]), np.float32)
    return {
        "model_type": "qwen2_moe",
        "qkv_bias": False,
        "num_experts": config["n_routed_experts"],
        "shared_expert_intermediate_size": config["n_shared_experts"] * config["moe_intermediate_size"],
        "mlp_only_layers": [i for i in range(config["num_hidden_layers"]) if not is_sparse(config, i)],
    }


def write_equivalent(model: TinyModel, folder: pathlib.Path) -> str:
    """Writes the model in a form that transformers computes correctly, and says which. Llama's and Qwen's
    classes implement neither partial rotary nor interleaved pairs, and DeepSeek's have only latent attention.
    Any other class is run as it is."""
    config = model.config | ({} if model.swapped else model.overrides)
    tensors = dataclasses.replace(model, config=config, overrides={}).tensors()
    tensors = {name: values for name, values in tensors.items() if "eh_proj" not in name}
    partial = config.get("rope_parameters", config).get("partial_rotary_factor")
    interleaved = any(config.get(key) is value for key, value in _INTERLEAVING.items())
    oracle = f"with its {model.swapped} swapped for the formula" if model.swapped else "as it is"
    if config["model_type"].startswith("deepseek") and not config.get("kv_lora_rank"):
        oracle = "as a qwen2_moe model"
        config |= as_qwen2_moe(config, tensors)
    elif interleaved and config["model_type"] == "qwen3":
        oracle = "with the rows of q and k permuted"
        separate_pairs(tensors, head_size(config))
    elif (interleaved or partial) and config["model_type"] in ("llama", "qwen2"):
        family = "glm" if interleaved else "phi3"
        oracle = f"as a {family} model, with its matrices fused"
        config |= {
            "model_type": family,
            "head_dim": head_size(config),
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


def swap(model: Any, tiny: TinyModel) -> None:
    if tiny.swapped == "activation":
        formulas.swap_activation(model, tiny.overrides)
    elif tiny.swapped == "routing":
        formulas.swap_routing(model, tiny.config | tiny.overrides, tiny.stored_tensors())


def load(kind: Any, folder: str | pathlib.Path, dtype: Any) -> Any:
    model, problems = kind.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(problems.values()):
        raise SystemExit(f"transformers did not load {folder} as it is: {problems}")
    return model


def score(folder: str | pathlib.Path, prompt: list[int], dtype: Any, tiny: TinyModel | None) -> list[float]:
    """The logprob of every token but the first."""
    model = load(transformers.AutoModelForCausalLM, folder, dtype)
    if tiny:
        swap(model, tiny)
    tokens = torch.tensor(prompt)
    with torch.no_grad():
        logits = model(tokens[None], use_cache=False).logits[0, :-1]
    return [
        round(value, 5)
        for value in logits.double().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()
    ]


def reference_logprobs(
    name: str, folder: str | pathlib.Path, prompt: list[int], tiny: TinyModel | None = None
) -> list[float]:
    logprobs = score(folder, prompt, torch.float32, tiny)
    gap = np.abs(np.subtract(score(folder, prompt, torch.bfloat16, tiny), logprobs)).mean()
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
        config = class_keys(name) | keys
        entries[name] = {"config": config, "description": describe(config, scratch)}
    save("configs.json", entries)


def record_tiny_models(scratch: pathlib.Path, names: Collection[str]) -> None:
    """The others keep their entries, since another processor gives other last digits."""
    recorded = json.loads((REFERENCES / "tiny_models.json").read_text())
    for name in names:
        model = TINY[name]
        oracle = write_equivalent(model, scratch / name)
        logprobs = reference_logprobs(name, scratch / name, model.prompt(), model)
        recorded[name] = {"fingerprint": model.fingerprint(), "run": oracle, "logprobs": logprobs}
    save("tiny_models.json", {name: recorded[name] for name in TINY if name in recorded})


def record_trained(name: str, source: str) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(transformers.utils.cached_file(source, "tokenizer.json"))
    prompt = tokenizer.encode(TEXT).ids
    save(f"{name}.json", {"prompt": prompt, "logprobs": reference_logprobs(name, source, prompt)})


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the reference outputs in tests/reference/.")
    parts = ["configs", "tiny", *TRAINED]
    parser.add_argument(
        "parts", metavar="PART", nargs="*", help=f"{', '.join(parts)}, or one tiny model's name; default: all"
    )
    for name, source in TRAINED.items():
        parser.add_argument(f"--{name}", metavar="FOLDER", default=source, help=f"a local copy of {source}")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in [*parts, *TINY]]:
        parser.error(f"no part is called {unknown[0]}; choose from {', '.join(parts)}, or a tiny model")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for part in arguments.parts or parts:
        if part in TRAINED:
            record_trained(part, getattr(arguments, part))
            continue
        with tempfile.TemporaryDirectory() as scratch:
            if part == "configs":
                record_configs(pathlib.Path(scratch))
            else:
                record_tiny_models(pathlib.Path(scratch), TINY if part == "tiny" else [part])


if __name__ == "__main__":
    main()
