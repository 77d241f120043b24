"""Writes what torch.save does, with Python's own pickle and zipfile and without PyTorch."""

import collections
import dataclasses
import io
import math
import pickle
import sys
import types
import zipfile
from typing import Any
from unittest import mock

LEGACY_MAGIC, LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001


@dataclasses.dataclass(frozen=True, eq=False)
class Storage:
    kind: str  # as in torch.HalfStorage
    count: int
    data: bytes


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    storage: Storage
    shape: tuple[int, ...]
    offset: int = 0
    strides: tuple[int, ...] | None = None
    parameter: bool = False


class _Pickler(pickle.Pickler):
    """Pickle checks that a global can be imported, so each gets a stand-in while it is written."""

    def __init__(self, file: io.BytesIO, protocol: int, legacy: bool) -> None:
        super().__init__(file, protocol)
        self.legacy = legacy
        self.keys: dict[Storage, str] = {}
        self.modules = {name: types.ModuleType(name) for name in ("torch", "torch._utils")}

    def stand_in(self, module: str, name: str) -> Any:
        return vars(self.modules[module]).setdefault(name, type(name, (), {"__module__": module}))

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Storage):
            return None
        key = self.keys.setdefault(value, str(len(self.keys)))
        identity = ("storage", self.stand_in("torch", f"{value.kind}Storage"), key, "cuda:0", value.count)
        return (*identity, None) if self.legacy else identity

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, View):
            return NotImplemented
        hooks: dict[str, Any] = collections.OrderedDict()
        if value.parameter:
            data = dataclasses.replace(value, parameter=False)
            return self.stand_in("torch._utils", "_rebuild_parameter"), (data, True, hooks)
        dense = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape)))
        arguments = (value.storage, value.offset, value.shape, value.strides or dense, False, hooks)
        return self.stand_in("torch._utils", "_rebuild_tensor_v2"), arguments


def encode_state(
    state: dict[str, Any], protocol: int = 2, legacy: bool = False
) -> tuple[bytes, dict[Storage, str]]:
    """The pickle of a module's state, and the keys of its storages."""
    ordered = collections.OrderedDict(state)
    vars(ordered)["_metadata"] = collections.OrderedDict({"": {"version": 1}})
    file = io.BytesIO()
    pickler = _Pickler(file, protocol, legacy)
    with mock.patch.dict(sys.modules, pickler.modules):
        pickler.dump(ordered)
    return file.getvalue(), pickler.keys


def encode_zip(records: dict[str, bytes], compression: int = zipfile.ZIP_STORED) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"pytorch_model/{name}"), data, compression)
    return file.getvalue()


def archive_records(state: dict[str, Any], protocol: int = 2) -> dict[str, bytes]:
    pickled, keys = encode_state(state, protocol)
    storages = {f"data/{key}": storage.data for storage, key in keys.items()}
    return {"data.pkl": pickled, "byteorder": b"little"} | storages | {"version": b"3\n"}


def encode_archive(state: dict[str, Any], protocol: int = 2) -> bytes:
    return encode_zip(archive_records(state, protocol))


def encode_legacy(state: dict[str, Any]) -> bytes:
    """The format from before PyTorch 1.6."""
    pickled, keys = encode_state(state, legacy=True)
    system = {"protocol_version": LEGACY_VERSION, "little_endian": True, "type_sizes": {"int": 4}}
    start = b"".join(pickle.dumps(value, 2) for value in (LEGACY_MAGIC, LEGACY_VERSION, system))
    storages = sorted(keys, key=keys.__getitem__, reverse=True)
    data = b"".join(storage.count.to_bytes(8, "little") + storage.data for storage in storages)
    return start + pickled + pickle.dumps([keys[storage] for storage in storages], 2) + data
