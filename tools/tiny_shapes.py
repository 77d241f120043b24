"""The names and shapes of the tensors that a config calls for."""

import dataclasses
from typing import Any

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

_MLP = ("gate_proj", "up_proj", "down_proj")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a checkpoint stores its experts: one by one under three names, or fused under two."""

    module: str = "mlp"
    router: str = "gate"
    names: tuple[str, ...] = _MLP


SEPARATE = Layout()
FUSED = Layout(names=("experts.gate_up_proj", "experts.down_proj"))
MIXTRAL = Layout("block_sparse_moe", "gate", ("w1", "w3", "w2"))
GRANITE = Layout("block_sparse_moe", "router.layer", ("input_linear.weight", "output_linear.weight"))
GRANITE_RENAMED = Layout("block_sparse_moe", "router", FUSED.names)
GPT_OSS = Layout("mlp", "router", FUSED.names)


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def expert_count(config: Config) -> int:
    return sum(config.get(key, 0) for key in ("num_experts", "num_local_experts", "n_routed_experts"))


def is_sparse(config: Config, layer: int) -> bool:
    return bool(
        expert_count(config)
        and layer not in config.get("mlp_only_layers", [])
        and (layer + 1) % config.get("decoder_sparse_step", 1) == 0
        and layer >= config.get("first_k_dense_replace", 0)
        and layer % config.get("moe_layer_freq", 1) == 0
    )


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, rows: int, columns: int, biased: bool | None = False) -> Shapes:
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if biased else {})


def _mlp(config: Config, inner: int, biased: bool | None, names: tuple[str, ...] = _MLP) -> Shapes:
    hidden, (gate, up, down) = config["hidden_size"], names
    return (
        _linear(gate, inner, hidden, biased)
        | _linear(up, inner, hidden, biased)
        | _linear(down, hidden, inner, biased)
    )


def _attention(config: Config) -> Shapes:
    family, hidden, size = config["model_type"], config["hidden_size"], head_size(config)
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    output_bias = config.get("attention_bias")
    qkv_bias = output_bias or family.startswith("qwen2")
    shapes: Shapes = (
        {"q_norm.weight": (size,), "k_norm.weight": (size,)} if family.startswith("qwen3") else {}
    )
    for name, rows in [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]:
        shapes |= _linear(name, rows, hidden, qkv_bias)
    if family == "gpt_oss":
        shapes["sinks"] = (config["num_attention_heads"],)
    return shapes | _linear("o_proj", hidden, queries, output_bias)


def _latent_attention(config: Config) -> Shapes:
    hidden, heads, biased = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias")
    still, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    query_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    shapes = _linear("q_b_proj" if query_rank else "q_proj", heads * (still + rotary), query_rank or hidden)
    if query_rank:
        shapes |= _linear("q_a_proj", query_rank, hidden, biased) | {"q_a_layernorm.weight": (query_rank,)}
    shapes |= _linear("kv_a_proj_with_mqa", kv_rank + rotary, hidden, biased)
    shapes |= {"kv_a_layernorm.weight": (kv_rank,)} | _linear("kv_b_proj", heads * (still + value), kv_rank)
    return shapes | _linear("o_proj", hidden, heads * value, biased)


def _experts(config: Config, layout: Layout) -> Shapes:
    hidden, count = config["hidden_size"], expert_count(config)
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    shapes = _linear(layout.router, count, hidden, layout is GPT_OSS)
    if config.get("topk_method") == "noaux_tc":
        shapes[f"{layout.router}.e_score_correction_bias"] = (count,)

    gate_up, down = layout.names[0], layout.names[-1]
    if layout is GPT_OSS:
        shapes |= {gate_up: (count, hidden, 2 * inner), f"{gate_up}_bias": (count, 2 * inner)}
        shapes |= {down: (count, inner, hidden), f"{down}_bias": (count, hidden)}
    elif len(layout.names) == 2:
        shapes |= {gate_up: (count, 2 * inner, hidden), down: (count, hidden, inner)}
    else:
        for expert in range(count):
            shapes |= _within(f"experts.{expert}", _mlp(config, inner, False, layout.names))

    if shared := config.get("n_shared_experts"):
        shapes |= _within("shared_experts", _mlp(config, shared * inner, config.get("mlp_bias")))
    if size := config.get("shared_expert_intermediate_size"):
        shapes |= _within("shared_expert", _mlp(config, size, False)) | _linear(
            "shared_expert_gate", 1, hidden
        )
    return _within(layout.module, shapes)


def model_shapes(config: Config, layout: Layout) -> Shapes:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    attention = _latent_attention(config) if config.get("kv_lora_rank") else _attention(config)
    dense = _within("mlp", _mlp(config, config["intermediate_size"], config.get("mlp_bias")))
    shapes: Shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for layer in range(layers):
        block: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        block |= _within("self_attn", attention)
        block |= _experts(config, layout) if is_sparse(config, layer) else dense
        shapes |= _within(f"model.layers.{layer}", block)
    for spare in range(config.get("num_nextn_predict_layers", 0)):
        shapes |= _linear(f"model.layers.{layers + spare}.eh_proj", hidden, 2 * hidden)
    shapes["model.norm.weight"] = (hidden,)
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes
