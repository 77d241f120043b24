"""Tiny drafts in each published layout, with their targets.

    python tools/tiny_drafts.py FOLDER [NAME ...]

HEADS are random, and their logits are recorded by make_draft_references.py. ACCURATE are built by hand in
tiny_register.py, and are right most of the time, but only if they are wired correctly.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tiny_register
import tiny_shapes
from numpy.typing import NDArray
from tiny_models import MODELS, STORED_TYPES, Tensors, TinyModel, encode_values, random_words, round_values
from tiny_pickle import Storage, View, encode_archive
from tiny_safetensors import encode_file
from tiny_shapes import Config, Shapes

PROMPT_LENGTH = 43
TAP_KEY = "eagle_aux_hidden_state_layer_ids"
_PICKLED_TYPES = {"BF16": "BFloat16", "F16": "Half", "F32": "Float", "I64": "Long", "BOOL": "Bool"}

Arrays = dict[str, NDArray[Any]]


@dataclasses.dataclass(frozen=True)
class TinyDraft:
    name: str
    algorithm: str
    target: TinyModel
    config: Config  # its config.json, lies and all
    tensors: Callable[[], Arrays]
    dtype: str = "bfloat16"
    pickled: bool = False

    def prompt(self) -> list[int]:
        return self.target.prompt()[:PROMPT_LENGTH]

    def stored_tensors(self) -> Arrays:
        return {
            name: round_values(values, self.dtype) if values.dtype == np.float32 else values
            for name, values in self.tensors().items()
        }

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.config, self.target.fingerprint()], sort_keys=True).encode())
        digest.update(encode_file(_stored(self.tensors(), self.dtype)))
        return digest.hexdigest()[:16]

    def write(self, folder: pathlib.Path, tensors: Arrays | None = None) -> pathlib.Path:
        tensors = self.tensors() if tensors is None else tensors
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")
        if self.pickled:
            (folder / "pytorch_model.bin").write_bytes(_encode_pickle(tensors, self.dtype))
        else:
            (folder / "model.safetensors").write_bytes(encode_file(_stored(tensors, self.dtype)))
        return folder

    def write_pair(self, folder: pathlib.Path) -> tuple[pathlib.Path, tuple[str, ...]]:
        """Writes FOLDER/target and FOLDER/draft. Gives the first, and the flags that add the second."""
        draft = str(self.write(folder / "draft"))
        flags = ("--speculative-algorithm", self.algorithm, "--speculative-draft-model-path", draft)
        return self.target.write(folder / "target"), flags


def _stored(tensors: Arrays, dtype: str) -> dict[str, tuple[str, tuple[int, ...], bytes]]:
    """Floats take the model's type, and the vocabulary's maps keep theirs."""
    return {
        name: (STORED_TYPES[dtype], values.shape, encode_values(values, dtype))
        if values.dtype == np.float32
        else ("BOOL" if values.dtype == bool else f"I{8 * values.itemsize}", values.shape, values.tobytes())
        for name, values in tensors.items()
    }


def _encode_pickle(tensors: Arrays, dtype: str) -> bytes:
    views = {}
    for name, (kind, shape, encoded) in _stored(tensors, dtype).items():
        views[name] = View(Storage(_PICKLED_TYPES[kind], math.prod(shape), encoded), shape)
    return encode_archive(views)


def vocabulary_maps(kept: NDArray[np.int64], size: int) -> Arrays:
    return {"d2t": kept - np.arange(len(kept)), "t2d": np.isin(np.arange(size), kept)}


# ---- Random heads ----


@dataclasses.dataclass(frozen=True)
class Design:
    """What a head really is, whatever its config says."""

    block: Config
    tap_count: int = 3  # 0 for EAGLE
    logits: int = 0  # 0 takes the target's head
    own_embedding: bool = False
    first_layer: str = "midlayer."
    fusion: str = "fc"
    extras: tuple[str, ...] = ()  # of "bias", "input_norm" and "fc_norm"


def _shapes(design: Design, target: Config) -> Shapes:
    hidden, width, third = design.block["hidden_size"], target["hidden_size"], design.tap_count > 0
    shapes: Shapes = {f"{design.fusion}.weight": (hidden, design.tap_count * width or 2 * hidden)}
    for name, shape in tiny_shapes.model_shapes(design.block, tiny_shapes.SEPARATE).items():
        first = name.startswith("model.layers.0.")
        if third and first and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            shape = (shape[0], 2 * hidden)
        shapes[name.replace("model.layers.0.", design.first_layer).removeprefix("model.")] = shape
    shapes["lm_head.weight"] = (design.logits, hidden)
    wanted = {
        "embed_tokens.weight": design.own_embedding,
        "lm_head.weight": design.logits,
        "norm.weight": third,
        f"{design.first_layer}input_layernorm.weight": third,
    }
    shapes |= {f"{design.first_layer}hidden_norm.weight": (hidden,)} if third else {}
    extras: dict[str, Shapes] = {
        "bias": {f"{design.fusion}.bias": (hidden,)},
        "input_norm": {"input_norm.weight": (design.tap_count * width,)},
        "fc_norm": {f"fc_norm.{tap}.weight": (width,) for tap in range(design.tap_count)},
    }
    for extra in design.extras:
        shapes |= extras[extra]
    return {name: shape for name, shape in shapes.items() if wanted.get(name, True)}


def _random_tensors(name: str, design: Design, target: Config) -> Arrays:
    tensors: Arrays = {}
    for tensor, shape in _shapes(design, target).items():
        uniform = (random_words(f"{name}/{tensor}", math.prod(shape)) + 0.5) / 2**31 - 1
        vector = uniform / 4 if tensor.endswith("bias") else 1 + uniform / 2
        values = vector if len(shape) == 1 else uniform * math.sqrt(3 / shape[1])
        tensors[tensor] = values.reshape(shape).astype(np.float32)
    if design.logits:
        kept = np.sort(np.argsort(random_words(name, target["vocab_size"]))[: design.logits])
        tensors |= vocabulary_maps(kept, target["vocab_size"])
    return tensors


def _block(target: TinyModel, heads: int, kv_heads: int, size: int, **keys: Any) -> Config:
    return {
        "model_type": "llama",
        "vocab_size": target.config["vocab_size"],
        "hidden_size": target.config["hidden_size"],
        "intermediate_size": 77,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "hidden_act": "silu",
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    } | keys


DESIGNS: dict[str, Design] = {}


def _head(
    name: str, target: TinyModel, design: Design, kind: str, pickled: bool = False, **keys: Any
) -> TinyDraft:
    """`kind` is the class that the config names."""
    DESIGNS[name] = design
    algorithm = "EAGLE3" if design.tap_count else "EAGLE"
    config: Config = {"architectures": [kind], "torch_dtype": "bfloat16"}
    if kind.endswith("Speculator"):
        config |= {"speculators_model_type": algorithm.lower(), "transformer_layer_config": design.block}
    else:
        config |= design.block
    config |= ({"draft_vocab_size": design.logits} if design.logits else {}) | keys
    return TinyDraft(
        name, algorithm, target, config, lambda: _random_tensors(name, design, target.config), pickled=pickled
    )


# The usual taps are three different layers only in a deeper model. Its heads are of size 128.
QWEN = dataclasses.replace(
    MODELS["qwen3-tied"], name="qwen3-deep", config=MODELS["qwen3-tied"].config | {"num_hidden_layers": 8}
)
GRANITE, MOE, LLAMA = MODELS["granite-dense"], MODELS["qwen3_moe-normed"], MODELS["llama-tied"]

# fmt: off
HEADS = {head.name: head for head in [
    _head("eagle3-original-head80", QWEN, Design(_block(QWEN, 2, 1, 80), logits=301),
          "LlamaForCausalLM", pickled=True),
    _head("eagle3-specforge-narrow", QWEN,
          Design(_block(QWEN, 3, 3, 14, hidden_size=45), logits=97, own_embedding=True, extras=("fc_norm",)),
          "LlamaForCausalLMEagle3", target_hidden_size=64, fc_norm=True,
          eagle_config={TAP_KEY: [0, 4, 7], "use_aux_hidden_state": True}),
    _head("eagle3-angelslim-stale", MOE, Design(_block(MOE, 6, 2, 20), logits=120),
          "Eagle3LlamaForCausalLM", pickled=True, tie_word_embeddings=True, num_hidden_layers=40, head_dim=64,
          intermediate_size=6144, num_key_value_heads=4, num_experts=15),
    _head("eagle3-shared-head", GRANITE, Design(_block(GRANITE, 4, 1, 18), first_layer="layers.0."),
          "LlamaForCausalLMEagle3", draft_vocab_size=None, eagle_config={TAP_KEY: [0, 1, 2]}),
    _head("eagle3-speculators", QWEN,
          Design(_block(QWEN, 4, 2, 16), logits=150, own_embedding=True, first_layer="layers.0."),
          "Eagle3Speculator", norm_before_residual=True, eagle_aux_hidden_state_layer_ids=[1, 3, 6]),
    _head("eagle3-speculators-qwen3", QWEN,
          Design(_block(QWEN, 2, 2, 24, model_type="qwen3", num_hidden_layers=2), 4, 150,
                 first_layer="layers.0.", extras=("input_norm",)),
          "Eagle3Speculator", norm_before_fc=True, norm_output=True,
          eagle_aux_hidden_state_layer_ids=[0, 2, 5, 8]),
    _head("eagle-original", GRANITE,
          Design(_block(GRANITE, 4, 2, 18, num_hidden_layers=2), 0, own_embedding=True,
                 first_layer="layers.0.", extras=("bias",)),
          "GraniteForCausalLM", pickled=True, bias=True),
    _head("eagle-speculators", LLAMA,
          Design(_block(LLAMA, 6, 6, 16), 0, first_layer="transformer.", fusion="fusion_fc"),
          "EagleSpeculator", layernorms=False, fusion_bias=False),
]}
# fmt: on


# ---- Accurate drafts ----


def _accurate(algorithm: str, config: Config, tensors: Callable[[], Tensors], maps: Arrays) -> TinyDraft:
    name = f"register-{algorithm.lower()}"
    return TinyDraft(name, algorithm, tiny_register.TARGET, config, lambda: tensors() | maps, "float16")


# By algorithm. The target's heads are of size 128, and theirs of size 80.
ACCURATE = {
    "EAGLE": _accurate("EAGLE", tiny_register.DRAFT_CONFIG, tiny_register.eagle, {}),
    "EAGLE3": _accurate(
        "EAGLE3",
        tiny_register.DRAFT_CONFIG | {"draft_vocab_size": len(tiny_register.KEPT_TOKENS)},
        tiny_register.eagle3,
        vocabulary_maps(tiny_register.KEPT_TOKENS, tiny_register.VOCABULARY),
    ),
    "STANDALONE": _accurate("STANDALONE", tiny_register.DRAFT_CONFIG, tiny_register.standalone, {}),
}


def main() -> None:
    drafts = HEADS | {draft.name: draft for draft in ACCURATE.values()}
    parser = argparse.ArgumentParser(description="Writes FOLDER/NAME/target and FOLDER/NAME/draft.")
    parser.add_argument("folder", metavar="FOLDER", type=pathlib.Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"default: all of {', '.join(drafts)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in drafts]:
        parser.error(f"no draft is called {unknown[0]}; choose from {', '.join(drafts)}")
    for name in arguments.names or drafts:
        target, flags = drafts[name].write_pair(arguments.folder / name)
        print("--model-path", target, *flags)


if __name__ == "__main__":
    main()
