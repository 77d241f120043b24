"""Configs, and what transformers builds from them, for tools/make_references.py."""

import json
import pathlib
from typing import Any

import numpy as np
import torch
import transformers
from tiny_shapes import Config

_LLAMA31 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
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
    "granite": {},
    "granite-multipliers": {"attention_multiplier": 0.125, "embedding_multiplier": 12, "logits_scaling": 8,
                            "residual_multiplier": 0.25, "mlp_bias": True},
    "granitemoe": {},
    "mixtral": {},
    "mixtral-window": {"sliding_window": 100, "num_experts": 3},
    "qwen2_moe": {},
    "qwen2_moe-layers": {"use_sliding_window": True, "max_window_layers": 5, "decoder_sparse_step": 3,
                         "mlp_only_layers": [5], "qkv_bias": False, "norm_topk_prob": True},
    "qwen3_moe": {},
    "qwen3_moe-window": {**_WINDOWS, "max_window_layers": 2, "num_local_experts": 9, "mlp_only_layers": [0]},
    "gpt_oss": {},
    "gpt_oss-null-scaling": {"rope_scaling": None, "attention_bias": False},
    "gpt_oss-plain-rope": {"rope_parameters": {"rope_type": "default"}, "num_hidden_layers": 2,
                           "layer_types": ["full_attention", "sliding_attention"]},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "deepseek_v2-yarn": {"num_experts_per_tok": 6, "q_lora_rank": None, "first_k_dense_replace": 1,
                         "rope_scaling": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": {},
    "deepseek_v3-lone-mscale-all-dim": {"rope_scaling": {**_YARN, "mscale_all_dim": 1.0}, "head_dim": 64},
}
# fmt: on


def describe_heads(attention: Any) -> Config:
    if hasattr(attention, "kv_b_proj"):
        return {
            "head_count": attention.num_heads,
            "head_size": attention.qk_head_dim,
            "latent": [attention.kv_lora_rank, attention.q_lora_rank or 0, attention.v_head_dim],
        }
    return {
        "head_count": attention.q_proj.out_features // attention.head_dim,
        "kv_head_count": attention.k_proj.out_features // attention.head_dim,
        "head_size": attention.head_dim,
        "qkv_bias": attention.q_proj.bias is not None,
    }


def describe_mlps(config: Any, layers: Any) -> Config:
    mlps = [getattr(layer, "mlp", None) or layer.block_sparse_moe for layer in layers]
    description: Config = {"sparse": [hasattr(mlp, "experts") for mlp in mlps]}
    for mlp in mlps:
        if not hasattr(mlp, "experts"):
            description["intermediate_size"] = mlp.up_proj.out_features
            description["mlp_bias"] = mlp.up_proj.bias is not None
            continue
        router = getattr(mlp, "gate", None) or mlp.router
        shared = getattr(mlp, "shared_experts", None) or getattr(mlp, "shared_expert", None)
        description |= {
            "experts": len(router.weight),
            "top_k": router.top_k,
            "expert_size": mlp.experts.down_proj[0].numel() // config.hidden_size,
            "shared_size": shared.up_proj.out_features if shared else 0,
            "shared_gate": hasattr(mlp, "shared_expert_gate"),
            "selection_bias": hasattr(router, "e_score_correction_bias"),
            "renormalize": getattr(config, "norm_topk_prob", True),
            "routed_scale": getattr(router, "routed_scaling_factor", 1),
        }
    return description


def describe(keys: Config, folder: pathlib.Path) -> Config:
    """What transformers builds from a config.json, in the terms of tests/tools/show_config.c."""
    (folder / "config.json").write_text(json.dumps(keys))
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).model
    rope = type(model.rotary_emb)(config)
    attention = model.layers[0].self_attn
    shared_window = config.sliding_window if config.model_type in ("mistral", "mixtral") else None
    end_tokens = config.eos_token_id or []
    return {
        "vocab_size": model.embed_tokens.num_embeddings,
        "hidden_size": model.embed_tokens.embedding_dim,
        **describe_heads(attention),
        **describe_mlps(config, model.layers),
        "norm_epsilon": float(np.float32(model.norm.variance_epsilon)),
        "tied_head": config.tie_word_embeddings,
        "output_bias": attention.o_proj.bias is not None,
        "sinks": hasattr(attention, "sinks"),
        "attention_scale": attention.scaling,
        "multipliers": [
            getattr(config, "embedding_multiplier", 1),
            getattr(config, "residual_multiplier", 1),
            1 / getattr(config, "logits_scaling", 1),
        ],
        "qk_norm": hasattr(attention, "q_norm"),
        "windows": [getattr(each.self_attn, "sliding_window", shared_window) or 0 for each in model.layers],
        "end_tokens": end_tokens if isinstance(end_tokens, list) else [end_tokens],
        "frequencies": [float(str(value)) for value in rope.inv_freq.numpy()],
        "scale": rope.attention_scaling,
    }
