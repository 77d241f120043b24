"""Writes safetensors files. The library's own writer knows no bfloat16 in NumPy, and is free to change the
order of the tensors, on which the fingerprints in tests/reference/ depend."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def encode_header(tensors: Mapping[str, tuple[str, Sequence[int], int]], metadata: bool) -> bytes:
    """What comes before the data, from each tensor's type, shape and count of bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}} if metadata else {}
    end = 0
    for name, (dtype, shape, size) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def encode_file(tensors: Mapping[str, tuple[str, Sequence[int], bytes]], metadata: bool = False) -> bytes:
    sizes = {name: (dtype, shape, len(data)) for name, (dtype, shape, data) in tensors.items()}
    return encode_header(sizes, metadata) + b"".join(data for _, _, data in tensors.values())
