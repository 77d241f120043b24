"""fused_experts as the CPU kernel of SGLang's operators.

The kernel keeps nothing of the weights. A packed copy could go stale unseen: SGLang loads new weights through
`param.data`, which changes neither a tensor's address nor its version.
"""

import functools
import threading
from typing import Any

from ..errors import UnsupportedError
from ._experts import fused_experts
from ._weights import ARGUMENTS, UNCLEAR_NO_COMBINE, MoeRunnerConfig

_OPERATORS = {"inplace_fused_experts": True, "outplace_fused_experts": False}
_TENSORS = ("hidden_states", "w1", "w2", "topk_weights", "topk_ids")
# From the operators' names to the config's. filter_expert only says that an id may be -1, as it always may.
_CONFIG_FIELDS = {name: name for name in MoeRunnerConfig.__dataclass_fields__} | {
    "gemm1_limit": "gemm1_clamp_limit"
}
_INERT = ("filter_expert",)

_lock = threading.Lock()
_libraries: list[Any] = []  # a registration lasts as long as its library


@functools.lru_cache(len(_OPERATORS))
def _defaults(overload: Any) -> dict[str, Any]:
    """Releases put the arguments in different orders, so they are taken by name."""
    return {argument.name: argument.default_value for argument in overload._schema.arguments}


def _run(namespace: Any, operator: str, *positional: Any, **named: Any) -> Any:
    defaults = _defaults(getattr(namespace, operator).default)
    given = defaults | dict(zip(defaults, positional, strict=False)) | named
    hidden_states, w1, w2, *topk_output = (given.pop(name) for name in _TENSORS)
    if given.get("no_combine") and "no_combine_keep_router_weight" not in given:
        raise UnsupportedError(UNCLEAR_NO_COMBINE)
    config = MoeRunnerConfig(inplace=_OPERATORS[operator])
    arguments = {}
    for name, value in given.items():
        if name in ARGUMENTS:
            arguments[name] = value
        elif name in _CONFIG_FIELDS:
            setattr(config, _CONFIG_FIELDS[name], value)
        elif name not in _INERT and (type(value) is not type(defaults[name]) or value != defaults[name]):
            raise UnsupportedError(f"sglang::{operator} was given {name}, which Updraft does not know")
    result = fused_experts(hidden_states, w1, w2, topk_output, config, **arguments)
    return None if config.inplace else result


def register_sglang_ops() -> None:
    """Makes fused_experts the CPU kernel of sglang::inplace_fused_experts and sglang::outplace_fused_experts.

    Call it before or after SGLang defines them, in each process that runs the model. This imports PyTorch.
    """
    import torch

    with _lock:
        if _libraries:
            return
        library = torch.library.Library("sglang", "IMPL")
        for operator in _OPERATORS:
            library.impl(operator, functools.partial(_run, torch.ops.sglang, operator), "CPU")
        _libraries.append(library)
