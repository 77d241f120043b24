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
from numpy.typing import NDArray

Config = dict[str, Any]
Tensors = dict[str, NDArray[np.float32]]

PROMPT_LENGTH = 333
STORED_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclasses.dataclass(frozen=True)
class TinyModel:
    name: str
    config: Config
    shard_count: int = 1

    @property
    def dtype(self) -> str:
        return str(self.config.get("dtype") or self.config["torch_dtype"])

    @property
    def head_size(self) -> int:
        return int(
            self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"]
        )

    def prompt(self) -> list[int]:
        return [int(word) % self.config["vocab_size"] for word in random_words(self.name, PROMPT_LENGTH)]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        config, family = self.config, self.config["model_type"]
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        queries = config["num_attention_heads"] * self.head_size
        keys = config["num_key_value_heads"] * self.head_size
        output_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
        qkv_bias = output_bias or family == "qwen2"
        linears = [
            ("self_attn.q_proj", queries, hidden, qkv_bias),
            ("self_attn.k_proj", keys, hidden, qkv_bias),
            ("self_attn.v_proj", keys, hidden, qkv_bias),
            ("self_attn.o_proj", hidden, queries, output_bias),
            ("mlp.gate_proj", inner, hidden, mlp_bias),
            ("mlp.up_proj", inner, hidden, mlp_bias),
            ("mlp.down_proj", hidden, inner, mlp_bias),
        ]
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if family == "qwen3":
            norms |= {"self_attn.q_norm": self.head_size, "self_attn.k_norm": self.head_size}

        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
        for layer in range(config["num_hidden_layers"]):
            shapes |= {f"model.layers.{layer}.{name}.weight": (size,) for name, size in norms.items()}
            for name, rows, columns, has_bias in linears:
                shapes[f"model.layers.{layer}.{name}.weight"] = (rows, columns)
                if has_bias:
                    shapes[f"model.layers.{layer}.{name}.bias"] = (rows,)
        shapes["model.norm.weight"] = (hidden,)
        if not config.get("tie_word_embeddings"):
            shapes["lm_head.weight"] = (config["vocab_size"], hidden)
        return shapes

    def tensors(self) -> Tensors:
        tensors = {}
        for name, shape in self.shapes().items():
            uniform = (random_words(f"{self.name}/{name}", math.prod(shape)) + 0.5) / 2**31 - 1
            if len(shape) == 2:
                values = uniform * math.sqrt(3 / shape[1])
            else:
                values = uniform / 4 if name.endswith(".bias") else 1 + uniform / 2
            tensors[name] = values.reshape(shape).astype(np.float32)
        return tensors

    def fingerprint(self) -> str:
        """Changes whenever the model does, and with it the right answer."""
        digest = hashlib.sha256(json.dumps([self.config, self.prompt()], sort_keys=True).encode())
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


def encode_values(values: NDArray[np.float32], dtype: str) -> bytes:
    if dtype != "bfloat16":
        return values.astype("<f2" if dtype == "float16" else "<f4").tobytes()
    return (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def encode_safetensors(tensors: Tensors, dtype: str) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += encode_values(values, dtype)
        header[name] = {
            "dtype": STORED_TYPES[dtype],
            "shape": values.shape,
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + bytes(data)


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


def _model(name: str, heads: int, kv_heads: int, shard_count: int = 1, **keys: Any) -> TinyModel:
    """A name begins with the model_type."""
    family = name.split("-")[0]
    config = {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": 263,
        "intermediate_size": 101,
        "num_hidden_layers": 3,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
    }
    return TinyModel(name, config | keys, shard_count)


_FULL, _SLIDING = "full_attention", "sliding_attention"
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"factor": 16.0, "original_max_position_embeddings": 64}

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
