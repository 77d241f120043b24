"""The step between attention's projection and attention itself."""

import ctypes
import math
from ctypes import POINTER, c_bool, c_float, c_int, c_size_t, c_void_p

from .._library import Fallible, integer
from ..errors import InvalidArgumentError
from . import _compute
from ._arrays import FLOATS, Array, Tensor, address, number, switch


class QkvStruct(ctypes.Structure):
    """ud_qkv."""

    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_size_t),
        ("q_hidden_size", c_size_t),
        ("kv_hidden_size", c_size_t),
        ("head_dim", c_size_t),
        ("rope_dim", c_size_t),
        ("dtype", c_int),
        ("input", c_void_p),
        ("q", c_void_p),
        ("k", c_void_p),
        ("v", c_void_p),
        ("q_weight", c_void_p),
        ("k_weight", c_void_p),
        ("q_bias", c_void_p),
        ("k_bias", c_void_p),
        ("eps", c_float),
        ("angle_dtype", c_int),
        ("sin", c_void_p),
        ("cos", c_void_p),
        ("interleaved", c_bool),
    )


_split = Fallible("ud_split_qkv_rmsnorm_rope", c_bool, c_void_p, POINTER(QkvStruct))


def _check_norm(eps: float | None, vectors: dict[str, Tensor | None]) -> None:
    for name, vector in vectors.items():
        if eps is None and vector is not None:
            raise InvalidArgumentError(f"{name} is given, but with no eps there is no norm")
        if eps is not None and vector is None and name.endswith("weight"):
            raise InvalidArgumentError(f"eps is given, so the norm needs {name}")
    if (vectors["q_bias"] is None) != (vectors["k_bias"] is None):
        raise InvalidArgumentError("q_bias and k_bias must be given together")


def split_qkv_rmsnorm_rope(
    input: Tensor,
    sin: Tensor,
    cos: Tensor,
    q_hidden_size: int,
    kv_hidden_size: int,
    head_dim: int,
    eps: float | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    is_neox_style: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [tokens, q + 2 * kv] into new q, k and v, and normalizes and rotates each head of q and k.

    sin and cos are [tokens, ..., rope_dim]. With no eps there is no norm.
    """
    q_size = integer("q_hidden_size", q_hidden_size, ctypes.c_uint32)
    kv_size = integer("kv_hidden_size", kv_hidden_size, ctypes.c_uint32)
    head_size = integer("head_dim", head_dim, ctypes.c_uint32)
    rows = Array("input", input, FLOATS, ("tokens", q_size + 2 * kv_size))
    tokens = rows.shape[0]
    sines = Array("sin", sin, FLOATS)
    if len(sines.shape) < 2 or math.prod(sines.shape[:-1]) != tokens:
        raise sines.error(f"has shape {list(sines.shape)}, but must have a row for each of {tokens} tokens")
    cosines = Array("cos", cos, (sines.dtype,), sines.shape)
    given = {"q_weight": q_weight, "k_weight": k_weight, "q_bias": q_bias, "k_bias": k_bias}
    _check_norm(eps, given)
    vectors = {
        name: Array(name, vector, FLOATS, (head_size,), strided=True).floats()
        for name, vector in given.items()
        if vector is not None
    }
    q, k, v = (rows.new(tokens, size) for size in (q_size, kv_size, kv_size))
    struct = QkvStruct(
        size=ctypes.sizeof(QkvStruct),
        tokens=tokens,
        q_hidden_size=q_size,
        kv_hidden_size=kv_size,
        head_dim=head_size,
        rope_dim=sines.shape[-1],
        dtype=FLOATS.index(rows.dtype),
        input=rows.address,
        q=q.address,
        k=k.address,
        v=v.address,
        eps=0 if eps is None else number("eps", eps),
        angle_dtype=FLOATS.index(sines.dtype),
        sin=sines.address,
        cos=cosines.address,
        interleaved=not switch("is_neox_style", is_neox_style),
        **{name: address(vector) for name, vector in vectors.items()},
    )
    compute = _compute.current()
    _split(compute.handle, struct)
    return q.source, k.source, v.source
