"""Activations and routing rules in double precision, to stand in for those of a transformers model."""

import functools
import math
from typing import Any

import torch
from tiny_shapes import Config


def activate(keys: Config, layer: int, routed: bool, gate: Any, up: Any) -> Any:
    def value(key: str, default: Any = None) -> Any:
        given = keys.get(key, default)
        return given[layer] if isinstance(given, list) else given

    form, g, u = value("hidden_act", "silu"), gate.double(), up.double()
    if form == "swigluoai":
        alpha, limit = value("swiglu_alpha") or 1.702, value("swiglu_limit", 7) or math.inf
        g = g.clamp(max=limit)
        result = g * (alpha * g).sigmoid() * (u.clamp(-limit, limit) + 1)
    elif form == "situ":
        beta, linear_beta = value("activation_situ_beta") or 4, value("activation_situ_linear_beta")
        u = linear_beta * (u / linear_beta).tanh() if linear_beta else u
        result = beta * (g / beta).tanh() * g.sigmoid() * u
    elif form == "gelu_pytorch_tanh":
        result = g / 2 * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) * u
    elif limit := value("swiglu_limit"):
        g = g.clamp(max=limit)
        result = g * g.sigmoid() * u.clamp(-limit, limit)
    else:
        limit = value("swiglu_limits" if routed else "swiglu_limits_shared") or math.inf
        result = (g * g.sigmoid()).clamp(max=limit) * u.clamp(-limit, limit)
    return result.to(gate.dtype)


def route(keys: Config, router: Any, bias: Any, inputs: Any) -> tuple[Any, Any, Any]:
    """The logits, weights and ids, as transformers' routers return them."""
    logits = inputs.flatten(0, -2).double() @ router.weight.double().T + getattr(router, "bias", 0)
    scores = {
        "softmax": logits.softmax(-1),
        "sigmoid": logits.sigmoid(),
        "sqrtsoftplus": logits.exp().log1p().sqrt(),
    }[keys["scoring_func"]]
    ranks = scores + bias
    if keys["topk_method"] != "greedy" and "n_group" in keys:
        groups = ranks.unflatten(1, (keys["n_group"], -1))
        merits = groups.topk(2 if keys["topk_method"] == "noaux_tc" else 1).values.sum(-1)
        dropped = merits < merits.topk(keys["topk_group"]).values[:, -1:]
        ranks = groups.masked_fill(dropped[..., None], -math.inf).flatten(1)
    ids = ranks.topk(keys["num_experts_per_tok"]).indices
    weights = scores.gather(1, ids)
    if keys["norm_topk_prob"]:
        weights /= weights.sum(-1, keepdim=True)
    return logits, (weights * keys.get("routed_scaling_factor", 1)).to(inputs.dtype), ids


def _gate_experts(keys: Config, layer: int, interleaved: bool, both: Any) -> Any:
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    return activate(keys, layer, True, gate, up)


def _run_mlp(keys: Config, layer: int, mlp: Any, inputs: Any) -> Any:
    return mlp.down_proj(activate(keys, layer, False, mlp.gate_proj(inputs), mlp.up_proj(inputs)))


def swap_activation(model: Any, keys: Config) -> None:
    model.set_experts_implementation("batched_mm")  # the eager experts do not call _apply_gate
    interleaved = model.config.model_type == "gpt_oss"
    for layer, block in enumerate(model.model.layers):
        for module in block.modules():
            if hasattr(module, "gate_up_proj"):
                module._apply_gate = functools.partial(_gate_experts, keys, layer, interleaved)
            elif hasattr(module, "up_proj"):
                module.forward = functools.partial(_run_mlp, keys, layer, module)


def swap_routing(model: Any, keys: Config, tensors: dict[str, Any]) -> None:
    """Selection biases come from `tensors`, as most classes have no place for them."""
    for layer, block in enumerate(model.model.layers):
        names = [name for name in tensors if f"layers.{layer}." in name and "e_score" in name]
        bias = torch.tensor(tensors[names[0]]) if names else 0
        for module in block.modules():
            if type(module).__name__.endswith("Router"):
                module.forward = functools.partial(route, keys, module, bias)
