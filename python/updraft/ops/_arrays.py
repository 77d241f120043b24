"""Checked views of a caller's arrays and tensors. The library gets no address that has not come through here.

Indices are always copied, so that another thread cannot change one between its check and its use.
"""

import math
import numbers
import sys
import types
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidArgumentError

Tensor: TypeAlias = Any  # a NumPy array, or a PyTorch tensor
Shape: TypeAlias = tuple[int | str, ...]  # a name stands for any size

FLOATS = ("float32", "float16", "bfloat16")  # in the order of ud_dtype
INDICES = ("int32", "int64")
_FLOAT32_MAX = float(np.finfo(np.float32).max)

# Formatting a dtype's name costs more than all the other checks.
_names: dict[object, str] = {}


def _dtype_name(dtype: Any) -> str:
    if dtype not in _names:
        name = str(dtype).removeprefix("torch.")
        _names[dtype] = "bfloat16" if name == "uint16" else name
    return _names[dtype]


def _listed(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


class Array:
    """Holds `source`, so that its memory outlives the call."""

    __slots__ = (
        "address",
        "dtype",
        "end",
        "item_size",
        "name",
        "shape",
        "source",
        "start",
        "strides",
        "torch",
    )

    def __init__(
        self,
        name: str,
        source: Tensor,
        dtypes: Collection[str],
        shape: Shape | None = None,
        *,
        written: bool = False,
        strided: bool = False,
    ) -> None:
        self.name, self.source = name, source
        self.torch: Any = None
        if isinstance(source, np.ndarray) and not isinstance(source, np.ma.MaskedArray):
            dense = self._read_array(written)
        elif (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
            self.torch = torch
            dense = self._read_tensor(written)
        else:
            raise TypeError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(source).__name__}")
        self.dtype = _dtype_name(source.dtype)
        if self.dtype not in dtypes:
            raise TypeError(f"{name} is {source.dtype}, but must be {' or '.join(dtypes)}")
        if shape is not None:
            self.check_shape(shape)
        if not dense and not strided:
            raise self.error(f"has strides of {_listed(self.strides)} bytes, but must be contiguous")
        if self.end > self.start and self.address % self.item_size:
            raise self.error(f"is not aligned to {self.item_size} bytes; copy it")

    def error(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name} {problem}")

    def _find_bounds(self, dense: bool) -> None:
        self.start: int = self.address
        self.end: int = self.address + math.prod(self.shape) * self.item_size
        if not dense and self.end > self.start:
            reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
            self.start += sum(reach for reach in reaches if reach < 0)
            self.end = self.address + sum(reach for reach in reaches if reach > 0) + self.item_size

    def _read_array(self, written: bool) -> bool:
        array = self.source
        if written and not array.flags.writeable:
            raise self.error("is read-only, but the result goes there")
        self.address: int = array.ctypes.data
        self.shape: tuple[int, ...] = array.shape
        self.strides: tuple[int, ...] = array.strides
        self.item_size: int = array.itemsize
        dense: bool = array.flags.c_contiguous
        self._find_bounds(dense)
        return dense

    def _read_tensor(self, written: bool) -> bool:
        tensor, torch = self.source, self.torch
        if not tensor.is_cpu:
            raise self.error(f"is on {tensor.device}, but must be on the CPU")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise self.error("is sparse, nested or negated, but must be a plain tensor")
        if written and tensor.requires_grad and torch.is_grad_enabled():
            raise self.error("requires a gradient, which these kernels do not give; use torch.no_grad()")
        try:
            self.address = tensor.data_ptr()
            storage = tensor.untyped_storage()
            first, size = storage.data_ptr(), storage.nbytes()
        except RuntimeError as error:
            raise self.error("has no memory of its own") from error
        self.shape = tuple(tensor.shape)
        self.item_size = tensor.element_size()
        self.strides = tuple([stride * self.item_size for stride in tensor.stride()])
        dense: bool = tensor.is_contiguous()
        self._find_bounds(dense)
        # Offloading shrinks a storage and leaves its tensors' shapes as they were.
        if self.end > self.start and not (first and first <= self.start and self.end <= first + size):
            raise self.error("has less memory than its shape needs")
        return dense

    def check_shape(self, shape: Shape) -> None:
        if shape != self.shape and (
            len(shape) != len(self.shape)
            or any(have != want for have, want in zip(self.shape, shape, strict=True) if type(want) is int)
        ):
            raise self.error(f"has shape {_listed(self.shape)}, but must have {_listed(shape)}")

    def values(self) -> NDArray[Any]:
        """The same memory, with bfloat16 and 8-bit floats as their bits. Tensor.numpy() would stop the
        storage from ever being resized."""
        bits = self.dtype == "bfloat16" or self.dtype.startswith("float8")
        dtype = np.dtype(f"u{self.item_size}" if bits else self.dtype)
        if not self.torch:
            return np.asarray(self.source).view(dtype)
        if self.end == self.start:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": dtype.str,
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self.source))

    def floats(self) -> NDArray[np.float32]:
        """Contiguous, and a copy only if it must be."""
        if self.dtype == "bfloat16":
            return (self.values().astype(np.uint32, order="C") << 16).view(np.float32)
        return np.require(self.values(), np.float32, ("C", "A"))

    def integers(self, dtype: type[np.int32 | np.int64] = np.int64) -> NDArray[Any]:
        values = self.values()
        copy = values.astype(dtype, order="C")
        if copy.itemsize < self.item_size and (lost := values[copy != values]).size:
            raise self.error(f"holds {lost[0]}, which is out of range")
        return copy

    def new(self, *shape: int) -> "Array":
        """Of the same kind and type, and not filled in."""
        if self.torch:
            source = self.torch.empty(shape, dtype=self.source.dtype, device="cpu")
        else:
            source = np.empty(shape, self.source.dtype)
        return Array("the result", source, (self.dtype,))

    def check_apart(self, *others: "Array | None") -> None:
        for other in others:
            if other and other is not self and max(self.start, other.start) < min(self.end, other.end):
                raise self.error(f"overlaps {other.name}, but an output needs memory of its own")

    def mark_written(self) -> None:
        """So that autograd refuses a value that it had saved."""
        if self.torch and not self.source.is_inference():
            self.torch.autograd.graph.increment_version(self.source)


def address(values: NDArray[Any] | None) -> int | None:
    return None if values is None else values.ctypes.data


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    result = float(value)
    if not abs(result) <= _FLOAT32_MAX:
        raise InvalidArgumentError(f"{name} is {result}, but must be finite in float32")
    return result


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return bool(value)
