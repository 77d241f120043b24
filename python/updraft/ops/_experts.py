"""A layer of experts, from weights as they are or packed once."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_float, c_int, c_int32, c_size_t, c_void_p
from typing import Any, NoReturn

import numpy as np

from .._library import Fallible, Function, integer
from ..errors import InvalidArgumentError, UnsupportedError
from . import _compute
from ._arrays import FLOATS, INDICES, Array, Tensor, address
from ._weights import MoeRunnerConfig, Weights, WeightsStruct, read_activation, read_config, set_arguments


class BatchStruct(ctypes.Structure):
    """ud_experts_batch."""

    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_size_t),
        ("top_k", c_int32),
        ("dtype", c_int),
        ("input", c_void_p),
        ("topk_ids", c_void_p),
        ("topk_weights", c_void_p),
        ("output", c_void_p),
        ("scale", c_float),
        ("weights_on_input", c_bool),
        ("no_combine", c_bool),
    )


_pack = Fallible("ud_experts_pack", c_void_p, c_void_p, POINTER(WeightsStruct))
_free = Function("ud_experts_free", None, c_void_p)
_apply = Fallible("ud_experts_apply", c_bool, c_void_p, c_void_p, POINTER(BatchStruct))
_apply_unpacked = Fallible(
    "ud_experts_apply_unpacked", c_bool, c_void_p, POINTER(WeightsStruct), POINTER(BatchStruct)
)


def _free_before(compute: _compute.Compute, handle: int) -> None:
    """Taking `compute` keeps it open until then."""
    _free(handle)


class PackedExperts:
    """What pack_experts gives: a copy of a layer's weights in the kernels' layout, freed with this object."""

    def __init__(self, weights: Weights, config: MoeRunnerConfig) -> None:
        compute = _compute.current()
        self._handle: int = _pack(compute.handle, weights.struct)
        weakref.finalize(self, _free_before, compute, self._handle).atexit = False
        self._config = config
        self._hidden_size: int = weights.struct.hidden_size
        self._has_b1 = bool(weights.struct.w13_bias)

    def __reduce__(self) -> NoReturn:
        raise TypeError("packed experts cannot be copied or pickled; pack the weights again")

    def _read_config(self, given: Any, arguments: dict[str, Any]) -> MoeRunnerConfig:
        if names := set_arguments(arguments):
            raise InvalidArgumentError(f"{min(names)} is set, but packed experts have all their weights")
        if given is None:
            return self._config
        config = read_config(given)
        if read_activation(config, False) != read_activation(self._config, False):
            raise InvalidArgumentError(
                "moe_runner_config has another activation than the one that the experts were packed with"
            )
        return config


def pack_experts(w1: Tensor, w2: Tensor, moe_runner_config: Any = None, **arguments: Any) -> PackedExperts:
    """Copies a layer's weights into the kernels' layout. The other arguments are those of fused_experts.

    Give the result to fused_experts as w1, with None as w2. Later changes to the arrays do not reach it.
    """
    config = read_config(moe_runner_config)
    return PackedExperts(Weights(w1, w2, config, arguments), config)


class _Batch:
    """A filled ud_experts_batch, and all the memory to which it points."""

    def __init__(
        self, hidden_states: Tensor, topk_output: Any, config: MoeRunnerConfig, width: int, has_b1: bool
    ) -> None:
        if not isinstance(topk_output, tuple | list) or len(topk_output) not in (2, 3):
            raise TypeError(
                "topk_output must be (topk_weights, topk_ids), maybe with router_logits after them"
            )
        if config.inplace and config.no_combine:
            raise InvalidArgumentError("no_combine needs inplace=False")
        if config.apply_router_weight_on_input and has_b1:
            raise UnsupportedError("apply_router_weight_on_input does not go with b1")
        self.input = Array("hidden_states", hidden_states, FLOATS, ("tokens", width), written=config.inplace)
        tokens = self.input.shape[0]
        ids = Array("topk_ids", topk_output[1], INDICES, (tokens, "top_k"), strided=True)
        weights = Array("topk_weights", topk_output[0], FLOATS, ids.shape, strided=True)
        top_k = integer("top_k", ids.shape[1])
        if config.inplace:
            self.input.check_apart(ids, weights)
            self.output = self.input
        else:
            self.output = (
                self.input.new(tokens, top_k, width) if config.no_combine else self.input.new(tokens, width)
            )

        weighted = (
            not config.no_combine
            or config.no_combine_keep_router_weight
            or config.apply_router_weight_on_input
        )
        self._ids = ids.integers(np.int32)
        self._weights = weights.floats() if weighted else np.ones(ids.shape, np.float32)
        scale = None if config.no_combine else config.routed_scaling_factor
        self.struct = BatchStruct(
            ctypes.sizeof(BatchStruct),
            tokens,
            top_k,
            FLOATS.index(self.input.dtype),
            self.input.address,
            address(self._ids),
            address(self._weights),
            self.output.address,
            1 if scale is None else scale,
            config.apply_router_weight_on_input,
            config.no_combine,
        )


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor | PackedExperts,
    w2: Tensor | None,
    topk_output: Sequence[Tensor],
    moe_runner_config: Any = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    a1_q: Tensor | None = None,
    fuse_swiglu_interleaved: bool = False,
    *,
    use_int4_w4a8: bool = False,
    use_mxfp4_w4a16: bool = False,
    use_mxfp4_w4a8: bool = False,
) -> Tensor:
    """Gives each token the weighted sum of its experts' outputs. As in SGLang, that overwrites hidden_states
    unless the config has inplace=False.

    hidden_states is [tokens, hidden], w1 [experts, 2 * intermediate, hidden] and w2 [experts, hidden,
    intermediate]. topk_output is (topk_weights, topk_ids), each [tokens, top_k]; an id of -1 adds nothing.
    """
    arguments = dict(locals())
    for name in ("hidden_states", "w1", "w2", "topk_output", "moe_runner_config"):
        del arguments[name]
    compute = _compute.current()
    if isinstance(w1, PackedExperts):
        config = w1._read_config(moe_runner_config, arguments | {"w2": w2})
        batch = _Batch(hidden_states, topk_output, config, w1._hidden_size, w1._has_b1)
        _apply(compute.handle, w1._handle, batch.struct)
    else:
        config = read_config(moe_runner_config)
        weights = Weights(w1, w2, config, arguments)
        batch = _Batch(hidden_states, topk_output, config, weights.struct.hidden_size, b1 is not None)
        batch.output.check_apart(*weights.arrays)
        _apply_unpacked(compute.handle, weights.struct, batch.struct)
    if config.inplace:
        batch.output.mark_written()
    return batch.output.source
