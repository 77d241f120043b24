"""Tiny random models of each architecture and RoPE kind, rebuilt from their names.

    python tools/tiny_models.py FOLDER [NAME ...]

Values come from SHAKE-128, so no version of Python or numpy can change them. They are scaled so that a
fault shows in the logprobs: matrices by 1/sqrt(fan-in), with norms and biases that are not 1 and 0.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import pathlib
from typing import Any

import numpy as np
import tiny_shapes
from numpy.typing import NDArray
from tiny_safetensors import encode_file
from tiny_shapes import Config, Layout

Tensors = dict[str, NDArray[np.float32]]

PROMPT_LENGTH = 333
STORED_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclasses.dataclass(frozen=True)
class TinyModel:
    name: str
    config: Config
    shard_count: int = 1
    layout: Layout = tiny_shapes.SEPARATE
    overrides: Config = dataclasses.field(default_factory=dict)  # to be served with; not in its config.json
    swapped: str = ""  # "activation" or "routing", if transformers' class cannot follow the overrides

    @property
    def dtype(self) -> str:
        return str(self.config.get("dtype") or self.config["torch_dtype"])

    def prompt(self) -> list[int]:
        return [int(word) % self.config["vocab_size"] for word in random_words(self.name, PROMPT_LENGTH)]

    def _fan_in(self, name: str, shape: tuple[int, ...]) -> float:
        """Rounding can swap one expert for another. Embeddings as large as what the layers add make that rare
        and keep it from spreading, and a sharp softmax gives such an expert little weight."""
        if name.endswith(f".{self.layout.router}.weight"):
            return shape[1] / 9
        if "embed_tokens" in name and tiny_shapes.expert_count(self.config):
            return shape[1] if "embedding_multiplier" in self.config else 1
        return shape[1 if self.layout is tiny_shapes.GPT_OSS else -1]

    def tensors(self) -> Tensors:
        tensors = {}
        for name, shape in tiny_shapes.model_shapes(self.config | self.overrides, self.layout).items():
            uniform = (random_words(f"{self.name}/{name}", math.prod(shape)) + 0.5) / 2**31 - 1
            if name.endswith("bias"):
                values = uniform / 4
            elif name.endswith("sinks"):
                values = 3 + 2 * uniform
            elif len(shape) == 1:
                values = 1 + uniform / 2
            else:
                values = uniform * math.sqrt(3 / self._fan_in(name, shape))
            tensors[name] = values.reshape(shape).astype(np.float32)
        return tensors

    def stored_tensors(self) -> Tensors:
        """The values after rounding to the model's type."""
        return {name: round_values(values, self.dtype) for name, values in self.tensors().items()}

    def fingerprint(self) -> str:
        """Changes whenever the model does, and with it the right answer."""
        digest = hashlib.sha256(
            json.dumps([self.config | self.overrides, self.prompt()], sort_keys=True).encode()
        )
        digest.update(encode_safetensors(self.tensors(), self.dtype))
        return digest.hexdigest()[:16]

    def write(self, folder: pathlib.Path, tensors: Tensors | None = None) -> pathlib.Path:
        """Writes a complete model, with `tensors` in place of its own if they are given."""
        tensors = self.tensors() if tensors is None else tensors
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")
        (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
        if self.shard_count == 1:
            (folder / "model.safetensors").write_bytes(encode_safetensors(tensors, self.dtype))
            return folder

        weight_map: dict[str, str] = {}
        for shard in range(self.shard_count):
            file = f"model-{shard + 1:05}-of-{self.shard_count:05}.safetensors"
            names = list(tensors)[shard :: self.shard_count]
            (folder / file).write_bytes(
                encode_safetensors({name: tensors[name] for name in names}, self.dtype)
            )
            weight_map |= dict.fromkeys(names, file)
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": weight_map})
        )
        return folder


def random_words(seed: str, count: int) -> NDArray[np.uint32]:
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * count), "<u4")


def round_values(values: NDArray[np.float32], dtype: str) -> NDArray[np.float32]:
    if dtype != "bfloat16":
        return values.astype(dtype).astype(np.float32)
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def encode_values(values: NDArray[np.float32], dtype: str) -> bytes:
    if dtype != "bfloat16":
        return values.astype("<f2" if dtype == "float16" else "<f4").tobytes()
    return (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def encode_safetensors(tensors: Tensors, dtype: str) -> bytes:
    stored = {name: (STORED_TYPES[dtype], x.shape, encode_values(x, dtype)) for name, x in tensors.items()}
    return encode_file(stored, metadata=True)


def byte_tokenizer() -> Config:
    """A byte-level BPE with no merges, in which a byte's id is its value."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def class_keys(name: str) -> Config:
    """A name begins with the model_type."""
    family = name.split("-")[0]
    words = family.replace("granitemoe", "granite_moe").title().replace("_", "")
    return {"architectures": [f"{words}ForCausalLM"], "model_type": family}


def _model(
    name: str,
    heads: int,
    kv_heads: int,
    shard_count: int = 1,
    layout: Layout = tiny_shapes.SEPARATE,
    **keys: Any,
) -> TinyModel:
    config = class_keys(name) | {
        "vocab_size": 263,
        "intermediate_size": 101,
        "num_hidden_layers": 3,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
    }
    return TinyModel(name, config | keys, shard_count, layout)


_FULL, _SLIDING = "full_attention", "sliding_attention"
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"factor": 16.0, "original_max_position_embeddings": 64}
_MULTIPLIERS: Config = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
_DEEPSEEK: Config = {"moe_intermediate_size": 19, "first_k_dense_replace": 1, "n_shared_experts": 2}
_NOAUX: Config = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}

# Models with torch_dtype have the keys of transformers 4, and those with dtype the keys of transformers 5.
# fmt: off
MODELS = {model.name: model for model in [
    _model("llama-tied", 6, 2, hidden_size=96, tie_word_embeddings=True, rope_theta=1e6,
           torch_dtype="bfloat16"),
    _model("llama-biases-head6", 7, 7, hidden_size=77, head_dim=6, attention_bias=True, mlp_bias=True,
           vocab_size=257, intermediate_size=53, rms_norm_eps=0.01, torch_dtype="float32"),
    _model("llama-linear-head80", 2, 1, hidden_size=70, head_dim=80, torch_dtype="float16",
           rope_scaling={"type": "linear", "factor": 4.0}),
    _model("llama-llama3-sharded", 4, 2, shard_count=3, hidden_size=128, torch_dtype="bfloat16",
           rope_theta=500.0, rope_scaling={"rope_type": "llama3", **_LLAMA3}),
    _model("llama-partial", 3, 1, hidden_size=69, head_dim=40, dtype="bfloat16",
           rope_parameters={"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.75}),
    _model("llama-interleaved", 5, 5, hidden_size=70, rope_is_neox_style=False, torch_dtype="bfloat16"),
    _model("mistral-window", 4, 1, hidden_size=83, head_dim=96, sliding_window=37, torch_dtype="bfloat16"),
    _model("mistral-layer-types", 4, 2, hidden_size=72, head_dim=18, sliding_window=150, dtype="float16",
           layer_types=[_SLIDING, _FULL, _SLIDING],
           rope_parameters={"rope_type": "llama3", "rope_theta": 300.0, **_LLAMA3}),
    _model("qwen2-window", 7, 1, hidden_size=98, use_sliding_window=True, sliding_window=131,
           max_window_layers=1, tie_word_embeddings=True, torch_dtype="bfloat16"),
    _model("qwen2-yarn", 2, 2, shard_count=2, hidden_size=67, head_dim=48, sliding_window=16,
           torch_dtype="float32", rope_scaling={"type": "yarn", **_YARN}),
    _model("qwen2-partial-interleaved", 4, 2, hidden_size=75, head_dim=36, partial_rotary_factor=0.5,
           rope_interleaved=True, torch_dtype="bfloat16", rope_scaling={"type": "linear", "factor": 3.0}),
    _model("qwen3-tied", 4, 2, hidden_size=64, head_dim=128, vocab_size=1031, tie_word_embeddings=True,
           dtype="bfloat16", rope_parameters={"rope_type": "default", "rope_theta": 1e6}),
    _model("qwen3-yarn-window", 3, 1, hidden_size=91, head_dim=80, attention_bias=True, dtype="bfloat16",
           use_sliding_window=True, sliding_window=5, layer_types=[_FULL, _SLIDING, _FULL],
           rope_parameters={"rope_type": "yarn", "rope_theta": 200.0, "beta_fast": 4, "beta_slow": 0.5,
                            "mscale": 1.0, "mscale_all_dim": 0.7, **_YARN}),
    _model("qwen3-yarn-interleaved", 6, 3, hidden_size=59, head_dim=10, rope_interleave=True, dtype="float16",
           rope_parameters={"rope_type": "yarn", "rope_theta": 100.0, "attention_factor": 0.9,
                            "truncate": False, **_YARN}),
    _model("granite-dense", 4, 2, hidden_size=72, mlp_bias=True, torch_dtype="bfloat16", **_MULTIPLIERS),

    _model("granitemoe-tied", 6, 2, layout=tiny_shapes.GRANITE, hidden_size=84, intermediate_size=37,
           num_local_experts=11, num_experts_per_tok=3, tie_word_embeddings=True, torch_dtype="bfloat16",
           **_MULTIPLIERS),
    _model("granitemoe-renamed", 3, 3, layout=tiny_shapes.GRANITE_RENAMED, hidden_size=54,
           intermediate_size=21, num_local_experts=3, num_experts_per_tok=3, attention_bias=True,
           dtype="float16", **_MULTIPLIERS),
    _model("mixtral-sharded", 4, 2, shard_count=3, layout=tiny_shapes.MIXTRAL, hidden_size=72,
           intermediate_size=43, num_local_experts=5, num_experts_per_tok=2, torch_dtype="bfloat16"),
    _model("mixtral-fused-window", 3, 1, layout=tiny_shapes.FUSED, hidden_size=61, head_dim=20,
           intermediate_size=35, num_local_experts=6, num_experts_per_tok=3, sliding_window=29,
           dtype="float32"),
    _model("qwen2_moe-shared", 5, 1, hidden_size=70, num_experts=12, num_experts_per_tok=3,
           moe_intermediate_size=23, shared_expert_intermediate_size=57, mlp_only_layers=[1],
           torch_dtype="bfloat16"),
    _model("qwen2_moe-fused-window", 2, 2, layout=tiny_shapes.FUSED, hidden_size=60, num_experts=7,
           num_experts_per_tok=1, moe_intermediate_size=33, shared_expert_intermediate_size=13,
           use_sliding_window=True, sliding_window=21, max_window_layers=2, dtype="float16"),
    _model("qwen3_moe-normed", 4, 2, hidden_size=66, head_dim=24, num_experts=15, num_experts_per_tok=5,
           moe_intermediate_size=27, norm_topk_prob=True, torch_dtype="bfloat16"),
    _model("qwen3_moe-fused-step", 3, 1, layout=tiny_shapes.FUSED, hidden_size=53, head_dim=16,
           num_hidden_layers=4, num_local_experts=67, num_experts_per_tok=3, moe_intermediate_size=7,
           decoder_sparse_step=2, dtype="bfloat16"),
    _model("gpt_oss-sinks", 6, 2, layout=tiny_shapes.GPT_OSS, hidden_size=58, head_dim=12,
           intermediate_size=39, num_local_experts=10, num_experts_per_tok=3, sliding_window=19,
           attention_bias=True, hidden_act="silu", swiglu_limit=1.5, torch_dtype="bfloat16",
           rope_scaling={"rope_type": "yarn", "truncate": False, **_YARN}),
    _model("deepseek-every-other", 3, 3, hidden_size=66, n_routed_experts=9, num_experts_per_tok=3,
           num_hidden_layers=5, moe_layer_freq=2, scoring_func="softmax", torch_dtype="bfloat16",
           **_DEEPSEEK),
    _model("deepseek_v2-ocr", 5, 5, hidden_size=70, n_routed_experts=13, num_experts_per_tok=6, use_mla=False,
           kv_lora_rank=None, q_lora_rank=None, qk_nope_head_dim=0, qk_rope_head_dim=0, v_head_dim=0,
           topk_method="greedy", n_group=1, topk_group=1, torch_dtype="bfloat16", **_DEEPSEEK),
    _model("deepseek_v2-lite-yarn", 3, 3, hidden_size=63, n_routed_experts=7, num_experts_per_tok=3,
           kv_lora_rank=22, q_lora_rank=None, qk_nope_head_dim=14, qk_rope_head_dim=6, v_head_dim=13,
           torch_dtype="bfloat16", **_DEEPSEEK,
           rope_scaling={"type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707, **_YARN}),
    _model("deepseek_v2-fused-groups", 5, 5, layout=tiny_shapes.FUSED, hidden_size=55, n_routed_experts=15,
           num_experts_per_tok=4, topk_method="group_limited_greedy", n_group=5, topk_group=2,
           routed_scaling_factor=1.7, kv_lora_rank=10, q_lora_rank=17, qk_nope_head_dim=6, qk_rope_head_dim=2,
           v_head_dim=3, attention_bias=True, mlp_bias=True, rms_norm_eps=0.01, dtype="float32", **_DEEPSEEK),
    _model("deepseek_v3-yarn", 6, 6, hidden_size=71, n_routed_experts=18, num_experts_per_tok=5, n_group=3,
           topk_group=2, routed_scaling_factor=1.5, kv_lora_rank=41, q_lora_rank=29, qk_nope_head_dim=17,
           qk_rope_head_dim=10, v_head_dim=23, num_nextn_predict_layers=1, torch_dtype="bfloat16", **_NOAUX,
           **_DEEPSEEK, rope_scaling={"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.6, **_YARN}),
    _model("deepseek_v3-fused-wide", 2, 2, layout=tiny_shapes.FUSED, hidden_size=50, n_routed_experts=6,
           num_experts_per_tok=3, n_group=1, topk_group=1, routed_scaling_factor=1.2, kv_lora_rank=512,
           q_lora_rank=None, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, rope_interleave=False,
           dtype="float16", **_NOAUX, **_DEEPSEEK),
]}


def _overridden(name: str, base: str, swapped: str, **overrides: Any) -> TinyModel:
    return dataclasses.replace(MODELS[base], name=name, overrides=overrides, swapped=swapped)


def _routed(name: str, base: str, scoring: str, method: str, normed: bool, **more: Any) -> TinyModel:
    rule = {"scoring_func": scoring, "topk_method": method, "norm_topk_prob": normed}
    return _overridden(name, base, "routing", **rule, **more)


# Gates and ups spread by about 1, so these limits bite.
OVERRIDDEN = {model.name: model for model in [
    _overridden("geglu", "qwen2_moe-shared", "", hidden_act="gelu_pytorch_tanh"),
    _overridden("geglu-dense", "llama-tied", "", hidden_act="gelu_new"),
    _overridden("geglu-interleaved", "gpt_oss-sinks", "activation", hidden_act="gelu_pytorch_tanh"),
    _overridden("swiglu-interleaved", "gpt_oss-sinks", "activation", hidden_act="silu"),
    _overridden("oai-interleaved", "gpt_oss-sinks", "", swiglu_alpha=0.9, swiglu_limit=0.6),
    _overridden("oai-halves", "granitemoe-tied", "activation", hidden_act="swigluoai"),
    _overridden("oai-separate", "deepseek_v2-lite-yarn", "activation", hidden_act="swigluoai",
                swiglu_alpha=3.0, swiglu_limit=[0.5, 0, 1.1]),
    _overridden("clamp-before", "qwen2_moe-shared", "activation", swiglu_limit=0.7),
    _overridden("clamp-after", "deepseek_v2-lite-yarn", "activation", swiglu_limits=[0, 0.3, 0.8],
                swiglu_limits_shared=[0.6, None, 0.2]),
    _overridden("situ", "qwen3_moe-normed", "activation", hidden_act="situ", activation_situ_beta=0.6,
                activation_situ_linear_beta=1.3),
    _overridden("situ-linear-up", "mixtral-sharded", "activation", hidden_act="situ",
                activation_situ_beta=0.5),
    _overridden("form-per-layer", "qwen2_moe-shared", "activation", hidden_act=["situ", "swigluoai", "silu"],
                activation_situ_beta=[0.4, None, None], swiglu_limit=[None, 0.8, 0.5]),

    _overridden("softmax-unnormed", "qwen3_moe-normed", "", norm_topk_prob=False, num_experts_per_tok=2),
    _overridden("noaux-unnormed", "deepseek_v3-yarn", "", norm_topk_prob=False, routed_scaling_factor=0.5),
    _routed("softmax-scaled", "gpt_oss-sinks", "softmax", "greedy", False, routed_scaling_factor=0.6),
    _routed("softmax-groups", "qwen3_moe-normed", "softmax", "group_limited_greedy", True, n_group=5,
            topk_group=2),
    _routed("sigmoid", "granitemoe-tied", "sigmoid", "greedy", False, routed_scaling_factor=0.3),
    _routed("sigmoid-noaux", "qwen2_moe-shared", "sigmoid", "noaux_tc", True, n_group=3, topk_group=1),
    _routed("sqrtsoftplus-noaux", "mixtral-sharded", "sqrtsoftplus", "noaux_tc", True,
            routed_scaling_factor=0.8),
    _routed("sqrtsoftplus-groups", "deepseek_v3-yarn", "sqrtsoftplus", "group_limited_greedy", False,
            routed_scaling_factor=0.2),
]}
# fmt: on


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes tiny random models, each into FOLDER/NAME.")
    parser.add_argument("folder", metavar="FOLDER", type=pathlib.Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"default: all of {', '.join(MODELS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(MODELS)}")
    for name in arguments.names or MODELS:
        print(MODELS[name].write(arguments.folder / name))


if __name__ == "__main__":
    main()
