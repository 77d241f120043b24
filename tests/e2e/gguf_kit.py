"""Writes the tiny models as llama.cpp's converter would, with the `gguf` package's writer and names."""

import dataclasses
import re

import gguf
import numpy as np
import tiny_shapes
from gguf import GGMLQuantizationType as Type
from tiny_models import byte_tokenizer

# Of each model_type that loads from GGUF.
ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "granite", "granitemoe", "deepseek")},
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
}
PERMUTED = ("llama", "granite", "granitemoe", "deepseek")
SUFFIXES = (".weight", ".bias")
STORED_TYPES = {"bfloat16": Type.BF16, "float16": Type.F16, "float32": Type.F32}

RENAMED = {
    "vocab_size": "vocab_size",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "num_experts_per_tok": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "rope_theta": "rope.freq_base",
}
RENAMED_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


@dataclasses.dataclass
class File:
    """A tensor is a pair of its stored bytes and their type. A "*" in a key stands for the architecture."""

    architecture: str
    keys: dict
    tensors: dict

    def changed(self, keys=None, tensors=None):
        """None removes a key or a tensor."""

        def merged(old, new):
            return {name: value for name, value in (old | (new or {})).items() if value is not None}

        return File(self.architecture, merged(self.keys, keys), merged(self.tensors, tensors))

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
                continue
            kind = gguf.GGUFValueType.get_type(value)
            unsigned = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(
                key.replace("*", self.architecture), value, gguf.GGUFValueType.UINT32 if unsigned else kind
            )
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def stored(values, kind=Type.F32):
    return gguf.quantize(np.ascontiguousarray(values, np.float32), kind), kind


def permute(values, heads):
    return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def tokenizer_keys(description, pre=None, size=0):
    """With no `pre`, a SentencePiece vocabulary whose pieces rank by id."""
    types = {
        text: gguf.TokenType.BYTE if re.fullmatch("<0x..>", text) and not pre else gguf.TokenType.NORMAL
        for text in sorted(description["model"]["vocab"], key=description["model"]["vocab"].get)
    }
    for token in description["added_tokens"]:
        types[token["content"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    types |= {f"[PAD{id}]": gguf.TokenType.UNUSED for id in range(len(types), size)}
    merges = [
        merge if isinstance(merge, str) else " ".join(merge) for merge in description["model"]["merges"]
    ]
    keys = {
        "model": "gpt2" if pre else "llama",
        "pre": pre or "default",
        "tokens": list(types),
        "token_type": list(map(int, types.values())),
        "merges": pre and [merge for merge in merges if not merge.startswith("#version")],
        "scores": not pre and [-float(id) for id in range(len(types))],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value}


def scaling_of(config):
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return scaling | {"rope_type": scaling.get("rope_type") or scaling.get("type")}


def model_keys(config, old_latent):
    family, scaling = config["model_type"], scaling_of(config)
    theta = {"mixtral": 1e6, "gpt_oss": 150000.0}.get(family)
    given = {"rope_theta": theta} | config | scaling
    keys = {new: given.get(old) for old, new in RENAMED.items()}
    keys["expert_count"] = tiny_shapes.expert_count(config) or None
    keys["attention.key_length"] = keys["attention.value_length"] = config.get("head_dim")
    if scaling["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = scaling["rope_type"]
        keys |= {f"rope.scaling.{new}": scaling.get(old) for old, new in RENAMED_SCALING.items()}
    if family == "gpt_oss":
        keys["attention.sliding_window"] = config["sliding_window"]
    if family.startswith("deepseek"):
        keys["expert_gating_func"] = 2 if config.get("scoring_func") == "sigmoid" else None
        keys["expert_weights_norm"] = config.get("norm_topk_prob")
        keys["rope.scaling.yarn_log_multiplier"] = scaling.get("mscale_all_dim", 0) / 10 or None
    if rank := config.get("kv_lora_rank"):
        rotary, suffix = config["qk_rope_head_dim"], "" if old_latent else "_mla"
        keys |= {"attention.key_length": rank + rotary, "attention.value_length": rank}
        keys |= {"rope.dimension_count": rotary, "attention.head_count_kv": None if old_latent else 1}
        keys[f"attention.key_length{suffix}"] = config["qk_nope_head_dim"] + rotary
        keys[f"attention.value_length{suffix}"] = config["v_head_dim"]
    return {f"*.{key}": value for key, value in keys.items() if value is not None}


def llama3_divisors(config):
    scaling, size = scaling_of(config), tiny_shapes.head_size(config)
    waves = 2 * np.pi * (config | scaling)["rope_theta"] ** (np.arange(0, size, 2) / size)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = np.clip((scaling["original_max_position_embeddings"] / waves - low) / (high - low), 0, 1)
    return 1 / ((1 - kept) / scaling["factor"] + kept)


def stacked_experts(model, tensors, prefix):
    """Takes a layer's experts out of `tensors`, in whichever layout they are."""
    names, count = model.layout.names, tiny_shapes.expert_count(model.config)
    if len(names) == 3:
        parts = [
            np.stack([tensors.pop(f"{prefix}.experts.{e}.{name}.weight") for e in range(count)])
            for name in names
        ]
        return {"weight": parts}
    both, down = (tensors.pop(f"{prefix}.{name}") for name in names)
    if model.layout is not tiny_shapes.GPT_OSS:
        return {"weight": [*np.split(both, 2, axis=1), down]}
    both, down = both.swapaxes(1, 2), down.swapaxes(1, 2)
    biases, down_bias = (tensors.pop(f"{prefix}.{name}_bias") for name in names)
    return {
        "weight": [both[:, ::2], both[:, 1::2], down],
        "bias": [biases[:, ::2], biases[:, 1::2], down_bias],
    }


def model_tensors(model, architecture, tensors, old_latent):
    config, layers, result = model.config, model.config["num_hidden_layers"], {}
    for layer in (layer for layer in range(layers) if tiny_shapes.is_sparse(config, layer)):
        prefix = f"model.layers.{layer}.{model.layout.module}"
        for suffix, parts in stacked_experts(model, tensors, prefix).items():
            result |= {
                f"blk.{layer}.ffn_{name}_exps.{suffix}": part
                for name, part in zip(("gate", "up", "down"), parts, strict=True)
            }
        tensors = {
            name.replace(f"{prefix}.{model.layout.router}.", f"model.layers.{layer}.mlp.gate."): values
            for name, values in tensors.items()
        }

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, heads = gguf.get_tensor_name_map(number, layers), config["num_attention_heads"]
    dense_names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.LLAMA, layers
    )  # Qwen's MoEs have none of their own
    for name, values in tensors.items():
        if "eh_proj" in name:
            continue
        name = name.replace("sinks", "sinks.weight").replace("correction_bias", "correction.bias")
        new = names.get_name(name, SUFFIXES) or dense_names.get_name(name, SUFFIXES)
        if architecture in PERMUTED and re.search(r"attn_[qk]\.", new):
            values = permute(values, heads if "attn_q" in new else config["num_key_value_heads"])
        if "attn_kv_b" in new and not old_latent:
            keys, rest = np.split(values.reshape(heads, -1, values.shape[1]), [config["qk_nope_head_dim"]], 1)
            result |= {new.replace("kv_b", "k_b"): keys.swapaxes(1, 2), new.replace("kv_b", "v_b"): rest}
        else:
            result[new] = values.squeeze()
    if scaling_of(config)["rope_type"] == "llama3":
        result["rope_freqs.weight"] = llama3_divisors(config)
    return result


def convert(model, kind=None, old_latent=False):
    """Matrices are stored as `kind`, where their rows are whole blocks, or else in the model's own type."""
    config = model.config
    family = config["model_type"]
    architecture = "deepseek2-ocr" if config.get("use_mla") is False else ARCHITECTURES[family]

    def store(name, values):
        if values.ndim == 1 or name.endswith(("bias", "gate_inp.weight")):
            return stored(values)
        fits = kind is not None and values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        return stored(values, kind if fits else STORED_TYPES[model.dtype])

    tensors = model_tensors(model, architecture, model.stored_tensors(), old_latent)
    keys = model_keys(config, old_latent) | tokenizer_keys(byte_tokenizer(), "gpt-2", config["vocab_size"])
    return File(architecture, keys, {name: store(name, values) for name, values in tensors.items()})


def lost_keys(model):
    """The overrides that restore what GGUF has no place for, or that its converter leaves out."""
    config, scaling = model.config, scaling_of(model.config)
    lost = ["partial_rotary_factor", "rope_is_neox_style", "rope_interleaved", "rope_interleave"]
    lost += ["moe_layer_freq", "swiglu_limit"]
    if config["model_type"] != "gpt_oss":
        lost += ["sliding_window", "use_sliding_window", "max_window_layers", "layer_types"]
    overrides = {key: value for key, value in (config | scaling).items() if key in lost}
    if config["model_type"] == "qwen3_moe" and not config.get("norm_topk_prob"):
        overrides["norm_topk_prob"] = False
    if "attention_factor" in scaling or scaling.get("mscale") != scaling.get("mscale_all_dim"):
        overrides["rope_scaling"] = scaling
    return overrides
