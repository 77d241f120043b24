"""From the Engine's keywords to a ud_options."""

import ctypes
import json
import os
import weakref
from collections.abc import Mapping
from typing import Any

from . import _abi as abi
from . import _values as values
from .errors import OutOfMemoryError, UnsupportedError

# Taking the last two in silence would leave a program thinking that it is guarded.
_REFUSED = {
    "server_args": "give the flags as keywords",
    "config": "read the file, and give the flags as keywords",
    "allowed_media_domains": "the Engine fetches any URL that it is given, so check them first",
    "allowed_local_media_path": "the Engine reads any path that it is given, so check them first",
}


def _spell(name: str, value: Any) -> str:
    """As on the command line."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return values.json_text(name, value).decode()
    if values.is_list(value):
        return json.dumps([_spell(name, values.plain(item)) for item in value])
    raise values.wrong_type(name, "a string, a path, a number, a bool, a list or a dict", value)


class Options:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        self.address: int = abi.options_new()
        if not self.address:
            raise OutOfMemoryError("out of memory for the options")
        weakref.finalize(self, abi.options_free, self.address).atexit = False
        for name, value in {"log_level": "warning", **flags}.items():
            self._set(name, values.plain(value))
        variables = [name + b"=" + value for name, value in os.environb.items()]
        abi.options_read_environment(self.address, (ctypes.c_char_p * (len(variables) + 1))(*variables))

    def _set(self, name: str, value: Any) -> None:
        if value is None or (values.is_list(value) and not value):
            return
        for refused, remedy in _REFUSED.items():
            # The library would take a prefix too.
            if name == refused or (name.startswith("allowed") and refused.startswith(name.replace("-", "_"))):
                raise UnsupportedError(f"{refused} is refused: {remedy}")
        flag = values.c_string("a flag's name", values.utf8("a flag's name", name))
        abi.options_set(self.address, flag, values.c_string(name, os.fsencode(_spell(name, value))))
