"""Turns SGLang's description of a layer of experts into the library's."""

import ctypes
import dataclasses
import enum
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int, c_int32, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from .._library import integer
from ..errors import InvalidArgumentError, UnsupportedError
from ._arrays import FLOATS, Array, Tensor, address, number, switch


class WeightsStruct(ctypes.Structure):
    """ud_experts_weights."""

    _fields_ = (
        ("size", c_size_t),
        ("experts", c_int32),
        ("hidden_size", c_int32),
        ("intermediate_size", c_int32),
        ("dtype", c_int),
        ("w13", c_void_p),
        ("w2", c_void_p),
        ("w13_bias", c_void_p),
        ("w2_bias", c_void_p),
        ("interleaved", c_bool),
        ("activation", c_int),
        ("alpha", c_float),
        ("limit", c_float),
        ("codes", c_int),
        ("inputs", c_int),
        ("block_rows", c_int32),
        ("block_columns", c_int32),
        ("w13_scales", c_void_p),
        ("w2_scales", c_void_p),
        ("w13_zero_points", c_void_p),
        ("w2_zero_points", c_void_p),
        ("scale_dtype", c_int),
        ("e8m0_scales", c_bool),
        ("float32_biases", c_bool),
    )


@dataclasses.dataclass
class MoeRunnerConfig:
    """The fields of SGLang's class that fused_experts reads, with their defaults. That class will do too."""

    _: dataclasses.KW_ONLY
    activation: str = "silu"
    is_gated: bool = True
    apply_router_weight_on_input: bool = False
    inplace: bool = True
    no_combine: bool = False
    no_combine_keep_router_weight: bool = False
    routed_scaling_factor: float | None = None
    gemm1_alpha: float | None = None
    gemm1_beta: float | None = None
    gemm1_clamp_limit: float | None = None
    swiglu_limit: float | None = None
    gate_up_interleaved: bool = True


_CONFIG_DEFAULTS = dataclasses.asdict(MoeRunnerConfig())
UNCLEAR_NO_COMBINE = (
    "no_combine needs no_combine_keep_router_weight beside it, since SGLang's releases differ"
)


def read_config(given: Any) -> MoeRunnerConfig:
    """Older releases of SGLang lack some fields."""
    if given is None:
        return MoeRunnerConfig()
    if not hasattr(given, "activation") or not hasattr(given, "inplace"):
        raise TypeError(f"moe_runner_config must be a MoeRunnerConfig, not {type(given).__name__}")
    if getattr(given, "no_combine", False) and not hasattr(given, "no_combine_keep_router_weight"):
        raise UnsupportedError(UNCLEAR_NO_COMBINE)
    fields: dict[str, Any] = {}
    for name, default in _CONFIG_DEFAULTS.items():
        value = getattr(given, name, default)
        if value is not default and isinstance(default, bool):
            value = switch(name, value)
        elif value is not None and default is None:
            value = number(name, value)
        fields[name] = value
    return MoeRunnerConfig(**fields)


# ---- Activations ----


class Kind(enum.IntEnum):
    """ud_activation."""

    SWIGLU = 0
    GEGLU = 1
    SWIGLU_OAI = 2
    SWIGLU_CLAMP_AFTER = 3
    SWIGLU_CLAMP_BEFORE = 4
    SITU = 5
    GEGLU_ERF = 6
    SILU = 7
    GELU = 8
    RELU_SQUARED = 9


class Activation(NamedTuple):
    kind: Kind
    alpha: float
    limit: float
    interleaved: bool


# By name, whether it is gated, and the parameters that are set.
_ACTIVATIONS = {
    ("silu", True): Kind.SWIGLU,
    ("silu_rounded", True): Kind.SWIGLU,
    ("silu", True, "gemm1_alpha"): Kind.SWIGLU_OAI,
    ("silu", True, "gemm1_alpha", "gemm1_clamp_limit"): Kind.SWIGLU_OAI,
    ("silu", True, "gemm1_clamp_limit"): Kind.SWIGLU_CLAMP_AFTER,
    ("silu", True, "swiglu_limit"): Kind.SWIGLU_CLAMP_BEFORE,
    ("situ", True): Kind.SITU,
    ("situ", True, "gemm1_alpha"): Kind.SITU,
    ("situ", True, "gemm1_clamp_limit"): Kind.SITU,
    ("situ", True, "gemm1_alpha", "gemm1_clamp_limit"): Kind.SITU,
    ("gelu", True): Kind.GEGLU_ERF,
    ("gelu_tanh", True): Kind.GEGLU,
    ("silu", False): Kind.SILU,
    ("gelu", False): Kind.GELU,
    ("relu2", False): Kind.RELU_SQUARED,
}
_SITU_ALPHA = 4.0
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def read_activation(config: MoeRunnerConfig, fuse_swiglu_interleaved: bool) -> Activation:
    name, gated = config.activation, config.is_gated
    if not isinstance(name, str):
        raise TypeError(f"activation must be a string, not {type(name).__name__}")
    if (name, gated) not in _ACTIVATIONS:
        known = ", ".join(str(key[0]) for key in _ACTIVATIONS if key[1:] == (gated,))
        raise UnsupportedError(f"activation is {name!r}, but with is_gated={gated} must be one of {known}")
    parameters = {
        key: value
        for key in ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit")
        if (value := getattr(config, key)) is not None
    }
    kind = _ACTIVATIONS.get((name, gated, *parameters))
    if kind is None:
        raise InvalidArgumentError(
            f"activation {name!r} with is_gated={gated} does not take {' with '.join(parameters)}"
        )
    for key, value in parameters.items():
        if value < _SMALLEST_NORMAL:
            raise InvalidArgumentError(f"{key} is {value}, but must be above 0")
    if config.gemm1_beta is not None and (kind != Kind.SWIGLU_OAI or config.gemm1_beta != 1):
        raise UnsupportedError("gemm1_beta must be None, or 1 beside gemm1_alpha")
    if switch("fuse_swiglu_interleaved", fuse_swiglu_interleaved) and kind != Kind.SWIGLU:
        raise InvalidArgumentError("fuse_swiglu_interleaved is only for plain gated silu")
    return Activation(
        kind,
        config.gemm1_alpha or (_SITU_ALPHA if kind == Kind.SITU else 0),
        config.gemm1_clamp_limit or config.swiglu_limit or 0,
        config.gate_up_interleaved if kind == Kind.SWIGLU_OAI else bool(fuse_swiglu_interleaved),
    )


# ---- Formats ----


class Codes(enum.IntEnum):
    """ud_codes."""

    NONE = 0
    INT8 = 1
    UINT8 = 2
    UINT4 = 3
    E4M3 = 4
    E2M1 = 5


class Inputs(enum.IntEnum):
    """ud_inputs."""

    FREE = 0
    INT8 = 1
    MXFP8 = 2


_STORED_AS = {
    Codes.NONE: FLOATS,
    Codes.INT8: ("int8",),
    Codes.UINT8: ("uint8",),
    Codes.UINT4: ("uint8",),
    Codes.E4M3: ("float8_e4m3fn", "uint8"),
    Codes.E2M1: ("uint8", "float4_e2m1fn_x2"),
}
_E8M0 = ("float8_e8m0fnu", "uint8")
_MX_BLOCK = (1, 32)

# The codes and inputs of each switch: without block_shape, and with it.
_FORMATS = {
    "use_fp8_w8a8": ((Codes.E4M3, Inputs.FREE), (Codes.E4M3, Inputs.FREE)),
    "use_int8_w8a8": ((Codes.INT8, Inputs.INT8), (Codes.INT8, Inputs.FREE)),
    "use_int8_w8a16": ((Codes.INT8, Inputs.FREE), (Codes.UINT8, Inputs.FREE)),
    "use_int4_w4a16": ((Codes.UINT4, Inputs.FREE),) * 2,
    "use_int4_w4a8": ((Codes.UINT4, Inputs.INT8),) * 2,
    "use_mxfp4_w4a16": ((Codes.E2M1, Inputs.FREE),) * 2,
    "use_mxfp4_w4a8": ((Codes.E2M1, Inputs.MXFP8),) * 2,
}

# Every argument that describes weights, with the codes that it goes with.
_QUANTIZED = frozenset(Codes) - {Codes.NONE}
_GOES_WITH = {
    "b1": frozenset(Codes),
    "b2": frozenset(Codes),
    "fuse_swiglu_interleaved": frozenset(Codes),
    "per_channel_quant": frozenset(Codes),
    "w1_scale": _QUANTIZED,
    "w2_scale": _QUANTIZED,
    "block_shape": _QUANTIZED,
    "w1_zp": {Codes.UINT8, Codes.UINT4},
    "w2_zp": {Codes.UINT8, Codes.UINT4},
    # These say how to round inputs to FP8, and ours stay finer.
    "a1_scale": {Codes.E4M3},
    "a2_scale": {Codes.E4M3},
    "a1_q": {Codes.E4M3},
}
ARGUMENTS = _GOES_WITH.keys() | _FORMATS.keys()


def set_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that have not their default, which is None or False."""
    return {name: value for name, value in arguments.items() if value is not None and value is not False}


def _read_format(arguments: dict[str, Any]) -> tuple[Codes, Inputs]:
    chosen = [name for name, value in arguments.items() if name in _FORMATS and switch(name, value)]
    if len(chosen) > 1:
        raise InvalidArgumentError(f"{' and '.join(chosen)} are both set, but weights have one format")
    codes, inputs = _FORMATS[chosen[0]]["block_shape" in arguments] if chosen else (Codes.NONE, Inputs.FREE)
    for name in arguments:
        if name not in _FORMATS and codes not in _GOES_WITH[name]:
            raise InvalidArgumentError(f"{name} does not go with {chosen[0] if chosen else 'float weights'}")
    return codes, inputs


def _read_block(codes: Codes, arguments: dict[str, Any]) -> tuple[int, int]:
    """The rows and columns that share a scale, where 0 is all."""
    per_channel = switch("per_channel_quant", arguments.get("per_channel_quant", False))
    given = arguments.get("block_shape")
    if given is None and codes == Codes.E2M1:
        return _MX_BLOCK
    if given is None:
        return int(per_channel or codes != Codes.E4M3), 0
    if not isinstance(given, Sequence) or len(given) != 2:
        raise TypeError("block_shape must be a list of two integers")
    rows, columns = (integer("block_shape", size) for size in given)
    if rows < 0 or columns < -1 or (rows > 1 and codes in (Codes.UINT8, Codes.UINT4)):
        raise InvalidArgumentError(f"block_shape is {list(given)}, which these weights cannot have")
    return max(rows, 1), max(columns, 0)


def _blocks(size: int, block: int) -> int:
    return -(-size // block) if block else 1


class Weights:
    """A filled ud_experts_weights, and all the memory to which it points."""

    def __init__(self, w1: Tensor, w2: Tensor, config: MoeRunnerConfig, arguments: dict[str, Any]) -> None:
        if unknown := arguments.keys() - ARGUMENTS:
            raise TypeError(f"there is no argument {min(unknown)!r}")
        arguments = set_arguments(arguments)
        activation = read_activation(config, arguments.get("fuse_swiglu_interleaved", False))
        codes, inputs = _read_format(arguments)
        self.struct = struct = WeightsStruct(ctypes.sizeof(WeightsStruct), codes=codes, inputs=inputs)
        struct.activation, struct.alpha, struct.limit, struct.interleaved = activation
        self.arrays: list[Array] = []
        self._copies: list[Any] = []

        first = self._add("w1", w1, _STORED_AS[codes], ("experts", "rows", "columns"))
        second = self._add(
            "w2", w2, _STORED_AS[codes] if codes else (first.dtype,), (first.shape[0], "rows", "columns")
        )
        experts, rows, hidden = first.shape[0], first.shape[1], second.shape[1]
        if config.is_gated and rows % 2:
            raise first.error(f"has {rows} rows for each expert, but gate and up must have half each")
        inner = rows // 2 if config.is_gated else rows
        per_item = 2 if codes in (Codes.UINT4, Codes.E2M1) else 1
        if first.shape[2] != _blocks(hidden, per_item) or second.shape[2] != _blocks(inner, per_item):
            raise InvalidArgumentError(
                f"w1 has shape {list(first.shape)} and w2 {list(second.shape)}, but they must have "
                f"[experts, {'2 * ' if config.is_gated else ''}intermediate, hidden] and "
                f"[experts, hidden, intermediate]{', with two columns in a byte' if per_item == 2 else ''}"
            )
        struct.experts = integer("the number of experts", experts)
        struct.hidden_size = integer("the hidden size", hidden)
        struct.intermediate_size = integer("the intermediate size", inner)
        struct.w13, struct.w2 = first.address, second.address
        struct.dtype = 0 if codes else FLOATS.index(first.dtype)

        shapes = (experts, rows, hidden), (experts, hidden, inner)
        self._add_biases(arguments, shapes, None if codes else first.dtype)
        if codes:
            struct.block_rows, struct.block_columns = _read_block(codes, arguments)
            self._add_scales(arguments, shapes)
            struct.w13_zero_points = self._add_zero_points("w1_zp", arguments, shapes[0], per_item)
            struct.w2_zero_points = self._add_zero_points("w2_zp", arguments, shapes[1], per_item)

    def _add(self, name: str, source: Tensor, *rules: Any, strided: bool = False) -> Array:
        self.arrays.append(Array(name, source, *rules, strided=strided))
        return self.arrays[-1]

    def _dense(self, array: Array | None, floats: bool) -> int | None:
        if array is None:
            return None
        self._copies.append(array.floats() if floats else np.require(array.values(), None, ("C", "A")))
        return address(self._copies[-1])

    def _add_biases(
        self, arguments: dict[str, Any], shapes: Sequence[tuple[int, ...]], dtype: str | None
    ) -> None:
        biases = [
            self._add(name, arguments[name], FLOATS, shape[:2], strided=True) if name in arguments else None
            for name, shape in zip(("b1", "b2"), shapes, strict=True)
        ]
        if not (dtypes := {bias.dtype for bias in biases if bias}):
            return
        if dtype is None:
            dtype = min(dtypes)
            self.struct.dtype = FLOATS.index(dtype)
        self.struct.float32_biases = widen = dtypes != {dtype}
        self.struct.w13_bias, self.struct.w2_bias = (self._dense(bias, widen) for bias in biases)

    def _check_blocks(self, array: Array, shape: tuple[int, ...], per_item: int = 1) -> None:
        """Axes of one block may be left out at the end."""
        down = _blocks(_blocks(shape[1], self.struct.block_rows), per_item)
        full = (shape[0], down, _blocks(shape[2], self.struct.block_columns))
        rank = len(array.shape)
        array.check_shape(full[:rank] if 0 < rank < 3 and set(full[rank:]) == {1} else full)

    def _add_scales(self, arguments: dict[str, Any], shapes: Sequence[tuple[int, ...]]) -> None:
        struct = self.struct
        dtypes = {Codes.E4M3: FLOATS + _E8M0, Codes.E2M1: _E8M0}.get(struct.codes, FLOATS)
        first = self._add("w1_scale", arguments.get("w1_scale"), dtypes, strided=True)
        struct.e8m0_scales = first.dtype in _E8M0
        second = self._add(
            "w2_scale", arguments.get("w2_scale"), _E8M0 if struct.e8m0_scales else FLOATS, strided=True
        )
        self._check_blocks(first, shapes[0])
        self._check_blocks(second, shapes[1])
        widen = not struct.e8m0_scales and first.dtype != second.dtype
        struct.scale_dtype = 0 if widen or struct.e8m0_scales else FLOATS.index(first.dtype)
        struct.w13_scales, struct.w2_scales = self._dense(first, widen), self._dense(second, widen)
        microscaled = struct.e8m0_scales and (struct.block_rows, struct.block_columns) == _MX_BLOCK
        if microscaled and struct.codes == Codes.E4M3:
            struct.inputs = Inputs.MXFP8

    def _add_zero_points(
        self, name: str, arguments: dict[str, Any], shape: tuple[int, ...], per_item: int
    ) -> int | None:
        if name not in arguments:
            return None
        array = self._add(name, arguments[name], ("uint8",), strided=True)
        self._check_blocks(array, shape, per_item)
        return self._dense(array, floats=False)
