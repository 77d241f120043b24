"""The package's ctypes declarations against the headers, as the C compiler reads them."""

import ctypes
import importlib
import os
import pkgutil
import re
import subprocess

import pytest
import updraft
from harness import ROOT
from updraft import _abi, _library

HEADERS = sorted((ROOT / "include" / "updraft").glob("*.h"))
SOURCE = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in HEADERS), flags=re.S)

SCALARS = {
    ctypes.c_bool: "bool",
    ctypes.c_char: "char",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    **{getattr(ctypes, f"c_{u}int{bits}"): f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
ENUMS = re.findall(r"typedef enum (\w+)", SOURCE)
POINTER_CLASS = 5


def declared():
    names = [module.name for module in pkgutil.walk_packages(updraft.__path__, "updraft.")]
    modules = [
        importlib.import_module(name) for name in names if not re.search("__main__|launch_server", name)
    ]
    return list({id(value): value for module in modules for value in vars(module).values()}.values())


def subclasses(kind):
    return [value for value in declared() if isinstance(value, type) and issubclass(value, kind)]


def c_name(kind):
    return re.match(r"ud_\w+", kind.__doc__)[0]


def has_type(expression, kind):
    """A condition in C."""
    if kind is ctypes.c_void_p:
        return f"__builtin_classify_type({expression}) == {POINTER_CLASS}"
    if kind is ctypes.c_char_p:
        return f"_Generic({expression}, char *: 1, const char *: 1, const void *: 1, default: 0)"
    if issubclass(kind, ctypes._Pointer | ctypes.Array):
        return f"sizeof({expression}) == {ctypes.sizeof(kind)} && {has_type(f'*({expression})', kind._type_)}"
    names = [c_name(kind)] if issubclass(kind, ctypes.Structure) else [SCALARS[kind]]
    names += ENUMS if kind is ctypes.c_int else []
    return (
        "("
        + " || ".join(f"__builtin_types_compatible_p(typeof({expression}), {name})" for name in names)
        + ")"
    )


def check(condition, what):
    return f'_Static_assert({condition}, "{what}");'


def body_of(name):
    return re.search(rf"typedef (?:struct|enum) {name} {{(.*?)}} {name};", SOURCE, re.S)[1]


def check_struct(kind):
    name = c_name(kind)
    members = re.findall(r"(\w+)(?:\[\w+\]|\)\(.*?\))?\s*[,;]", body_of(name))
    assert [field for field, _ in kind._fields_] == members, name
    yield check(f"sizeof({name}) == {ctypes.sizeof(kind)}", name)
    for field, field_kind in kind._fields_:
        place = f"offsetof({name}, {field}) == {getattr(kind, field).offset}"
        yield check(f"{place} && {has_type(f'(({name} *)0)->{field}', field_kind)}", f"{name}.{field}")


def check_function(function):
    result, listed = re.search(rf"^(\w[\w *]*?){function.name}\((.*?)\);", SOURCE, re.S | re.M).groups()
    parameters = [] if listed == "void" else listed.split(",")
    assert len(parameters) == len(function.parameters), function.name
    assert (function.result is None) == (result == "void "), function.name
    variables = [*zip(parameters, function.parameters, strict=True)]
    variables += [(f"{result} returned", function.result)] if function.result else []
    for declaration, kind in variables:
        name = re.search(r"(\w+)$", declaration)[1]
        yield f"{{ {declaration}; {check(has_type(name, kind), f'{function.name}: {name}')} }}"


def run_c(folder, statements):
    includes = "".join(f'#include "{path}"\n' for path in HEADERS)
    source = folder / "check.c"
    source.write_text(f"#include <stdio.h>\n{includes}int main(void) {{\n" + "\n".join(statements) + "\n}\n")
    command = [os.environ.get("CC", "cc"), "-I", ROOT / "include", source, "-o", folder / "check"]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    built = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert built.returncode == 0, built.stderr
    return subprocess.run([folder / "check"], capture_output=True, check=True, env=environment).stdout


def test_every_struct_and_function_is_as_the_headers_have_it(tmp_path):
    structs = subclasses(ctypes.Structure)
    functions = [value for value in declared() if isinstance(value, _library.Function)]
    assert _abi.Request in structs and _abi.generate in functions
    checks = [line for kind in structs for line in check_struct(kind)]
    run_c(tmp_path, checks + [line for function in functions for line in check_function(function)])


def test_a_field_of_the_same_size_and_another_type_is_caught(tmp_path):
    class Wrong(ctypes.Structure):
        """ud_logit_bias."""

        _fields_ = (("token", ctypes.c_int32), ("bias", ctypes.c_int32))

    with pytest.raises(AssertionError, match=r"ud_logit_bias\.bias"):
        run_c(tmp_path, check_struct(Wrong))


def test_defaults_and_enums(tmp_path):
    assert re.findall(r"UD_FINISH_(\w+)", body_of("ud_finish")) == [finish.name for finish in _abi.Finish]
    checks = [check(f"UD_FINISH_{finish.name} == {finish.value}", finish.name) for finish in _abi.Finish]
    statuses = {
        "INVALID": updraft.InvalidArgumentError,
        "UNSUPPORTED": updraft.UnsupportedError,
        "NOT_FOUND": updraft.NotFoundError,
        "CORRUPT": updraft.CorruptFileError,
        "IO": updraft.TransferError,
        "MEMORY": updraft.OutOfMemoryError,
        "BUSY": updraft.BusyError,
        "INTERNAL": updraft.InternalError,
        "DEVICE": updraft.DeviceError,
    }
    assert re.findall(r"UD_ERR_(\w+)", body_of("ud_status")) == list(statuses)
    checks += [
        check(f"UD_ERR_{name} == {_library.EXCEPTIONS.index(kind) + 1}", name)
        for name, kind in statuses.items()
    ]
    defaults = "static ud_request request = UD_REQUEST_INIT; fwrite(&request, sizeof request, 1, stdout);"
    assert run_c(tmp_path, [*checks, defaults]) == bytes(_abi.Request(**_abi.REQUEST_INIT))


# The structs that callers fill in: the last field so far, its offset, and the struct's size.
PUBLISHED = {
    "ud_draft_trees": ("accept_token_num", 88, 96),
    "ud_experts_batch": ("no_combine", 61, 64),
    "ud_experts_weights": ("float32_biases", 125, 128),
    "ud_image_options": ("fps", 32, 40),
    "ud_qkv": ("interleaved", 144, 152),
    "ud_request": ("reasoning_end", 312, 328),
    "ud_token_spans": ("int64_slots", 80, 88),
    "ud_tree_sampling": ("threshold_acc", 52, 56),
}


def test_a_struct_grows_only_past_its_published_size():
    """A field in the old padding would be read from an old caller, who never set it."""
    structs = {c_name(kind): kind for kind in subclasses(ctypes.Structure) if kind._fields_[0][0] == "size"}
    assert sorted(structs) == sorted(PUBLISHED)
    for name, (last, offset, size) in PUBLISHED.items():
        offsets = [getattr(structs[name], field).offset for field, _ in structs[name]._fields_]
        assert getattr(structs[name], last).offset == offset, name
        assert not [later for later in offsets if offset < later < size], name
