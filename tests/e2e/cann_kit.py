"""Calls the CANN double through ctypes, as a back end would.

The double reads its variables once, and under AddressSanitizer it needs the runtime preloaded. So a test that
is marked with `on_card` runs in a process of its own, forked from one that runs `serve`.
"""

import atexit
import contextlib
import ctypes
import dataclasses
import functools
import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback

import numpy as np
from harness import BUILD

HOME = BUILD / "cann-double"
LIBRARIES = ["acl_rt", "nnopbase", "opapi_math", "opapi_nn", "opapi_transformer", "hccl"]
F32, F16, I8, I32, I64, U64, BOOL, BF16, I4, E5M2, E4M3, E8M0, E2M1 = (
    0,
    1,
    2,
    3,
    9,
    10,
    12,
    27,
    29,
    35,
    36,
    37,
    40,
)
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
NATIVE = {F32: "f4", F16: "f2", I8: "i1", I32: "i4", I64: "i8", U64: "u8", BOOL: "?"}

_e4m3 = [(m / 8 if e == 0 else 1 + m / 8) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)]
_e2m1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
with np.errstate(invalid="ignore"):
    # The value of each code.
    CODES = {
        E5M2: (np.arange(256, dtype="u2") << 8).view("f2").astype("f8"),
        E4M3: np.outer([1, -1], [*_e4m3[:-1], np.nan]).ravel(),
        E8M0: np.array([*2.0 ** np.arange(-127, 128), np.nan]),
        E2M1: np.outer([1, -1], _e2m1).ravel(),
        I4: np.array([*range(8), *range(-8, 0)], "f8"),
    }


def encode(values, dtype):
    values = np.asarray(values)
    if dtype in NATIVE:
        return values.astype(NATIVE[dtype]).tobytes()
    if dtype == BF16:
        fraction, exponent = np.frexp(values.astype("f4"))
        return (np.ldexp(np.rint(fraction * 256), exponent - 8).view("u4") >> 16).astype("u2").tobytes()
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    distances = np.nan_to_num(abs(distinct[:, None] - CODES[dtype]), nan=np.inf, posinf=np.inf)
    nearest = distances == distances.min(1, keepdims=True)
    codes = (nearest * (2 - np.arange(len(CODES[dtype])) % 2)).argmax(1).astype("u1")[places]  # ties to even
    return (codes[::2] | codes[1::2] << 4 if dtype in (I4, E2M1) else codes).tobytes()


def decode(data, dtype):
    if dtype in NATIVE:
        return np.frombuffer(data, NATIVE[dtype])
    if dtype == BF16:
        return (np.frombuffer(data, "u2").astype("u4") << 16).view("f4")
    codes = np.frombuffer(data, "u1")
    return CODES[dtype][np.stack([codes & 15, codes >> 4], 1).ravel() if dtype in (I4, E2M1) else codes]


def rounded(values, dtype):
    return decode(encode(values, dtype), dtype).reshape(np.shape(values)).astype("f8")


@dataclasses.dataclass
class Tensor:
    address: int
    dtype: int
    shape: tuple
    storage: int
    strides: tuple | None = None
    offset: int = 0
    values: np.ndarray | None = None  # what was uploaded, after rounding

    def view(self, shape, strides=None, offset=0):
        return Tensor(self.address, self.dtype, shape, self.storage, strides, offset)

    def transposed(self):
        *outer, rows, columns = self.shape
        return self.view((*outer, columns, rows), (*[rows * columns] * len(outer), 1, columns))

    @property
    def size(self):
        return len(encode(np.ones(2), self.dtype)) * self.storage // 2


@dataclasses.dataclass
class Scalar:
    value: float
    dtype: int = F32


class Refusal(Exception):
    pass


@contextlib.contextmanager
def refused(status, pattern):
    try:
        yield
    except Refusal as refusal:
        assert refusal.args[0] == status and re.search(pattern, refusal.args[1]), (status, pattern, refusal)
    else:
        raise AssertionError(f"nothing was refused with '{pattern}'")


def find(library, name):
    """dlsym itself: ctypes cannot cope with a NULL that comes without an error."""
    dlsym = ctypes.CDLL(None).dlsym
    dlsym.restype, dlsym.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
    return dlsym(library._handle, name.encode())


def _c_value(value):
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_int64(int(value)) if isinstance(value, int | np.integer) else value


def _int64s(values):
    return None if values is None else (ctypes.c_int64 * len(values))(*values)


class Card:
    """`card.aclrtFree(address)` calls that function, and raises Refusal unless it succeeds."""

    def __init__(self):
        self.libraries = [ctypes.CDLL(HOME / "lib64" / f"lib{name}.so") for name in LIBRARIES]
        self.random = np.random.default_rng(0)
        self.stream = None

    def open(self):
        self.aclInit(None)
        self.aclrtSetDevice(0)
        self.stream = self.make("aclrtCreateStream")

    def invoke(self, result_type, name, *arguments):
        function = getattr(next(library for library in self.libraries if find(library, name)), name)
        function.restype = result_type
        return function(*map(_c_value, arguments))

    def message(self):
        return (self.invoke(ctypes.c_char_p, "aclGetRecentErrMsg") or b"").decode()

    def __getattr__(self, name):
        def call(*arguments):
            if status := self.invoke(ctypes.c_int, name, *arguments):
                raise Refusal(status, self.message())

        return call

    def make(self, name, *after, before=()):
        """Calls a function that has one result parameter."""
        result = ctypes.c_uint64()
        getattr(self, name)(*before, ctypes.byref(result), *after)
        return result.value

    def create(self, name, *arguments):
        if not (handle := self.invoke(ctypes.c_void_p, name, *arguments)):
            raise Refusal(None, self.message())
        return handle

    def sync(self):
        self.aclrtSynchronizeStream(self.stream)

    def malloc(self, size):
        return self.make("aclrtMalloc", size, 0)

    def pinned(self, count):
        address = self.make("aclrtMallocHost", 4 * count)
        return address, np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))

    def empty(self, dtype, *shape):
        tensor = Tensor(0, dtype, shape, int(np.prod(shape)))
        tensor.address = self.malloc(tensor.size) if tensor.storage else 0
        return tensor

    def tensor(self, dtype, values):
        tensor = self.empty(dtype, *np.shape(values))
        data = encode(values, dtype)
        self.aclrtMemcpy(tensor.address, len(data), data, len(data), TO_DEVICE)
        tensor.values = decode(data, dtype).reshape(tensor.shape)
        if dtype in (F32, F16, BF16):
            tensor.values = tensor.values.astype("f8")
        return tensor

    def normal(self, dtype, *shape):
        return self.tensor(dtype, self.random.normal(size=shape))

    def integers(self, dtype, low, high, *shape):
        return self.tensor(dtype, self.random.integers(low, high, shape))

    def peek(self, tensor):
        data = ctypes.create_string_buffer(tensor.size)
        self.aclrtMemcpy(data, tensor.size, tensor.address, tensor.size, TO_HOST)
        return decode(data.raw, tensor.dtype).reshape(tensor.shape)

    def read(self, tensor):
        self.sync()
        return self.peek(tensor)

    def describe(self, value):
        """The descriptor for a Tensor, a Scalar, a list of tensors or a tuple of integers, and its kind."""
        if isinstance(value, Tensor):
            shape = (
                _int64s(value.shape),
                len(value.shape),
                value.dtype,
                _int64s(value.strides),
                value.offset,
            )
            return self.create(
                "aclCreateTensor", *shape, 2, _int64s([value.storage]), 1, value.address
            ), "Tensor"
        if isinstance(value, Scalar):
            return self.create("aclCreateScalar", encode([value.value], value.dtype), value.dtype), "Scalar"
        if isinstance(value, tuple):
            return self.create("aclCreateIntArray", _int64s(value), len(value)), "IntArray"
        if isinstance(value, list):
            members = _int64s([self.describe(tensor)[0] for tensor in value])
            return self.create("aclCreateTensorList", members, len(value)), "TensorList"
        return value, None

    @contextlib.contextmanager
    def planned(self, name, *arguments, phase="GetWorkspaceSize"):
        """Runs an operator's first phase, and gives its workspace size and executor."""
        described = [self.describe(argument) for argument in arguments]
        size, executor = ctypes.c_uint64(), ctypes.c_uint64()
        try:
            first_phase = getattr(self, f"aclnn{name}{phase}")
            first_phase(*[handle for handle, _ in described], ctypes.byref(size), ctypes.byref(executor))
            yield size.value, executor.value
        finally:
            for handle, kind in described:
                if kind:
                    getattr(self, f"aclDestroy{kind}")(handle)

    def launch(self, name, *arguments, stream=None):
        with self.planned(name, *arguments) as (size, executor):
            getattr(self, f"aclnn{name}")(
                self.malloc(size) if size else None, size, executor, stream or self.stream
            )

    def expect(self, tensor, wanted, slack=0.0):
        """Allows one rounding to the tensor's type, and `slack` times the largest value for earlier ones."""
        wanted = np.asarray(wanted, "f8")
        step = {F32: 2**-20, F16: 2**-11, BF16: 2**-8}.get(tensor.dtype, 0)
        assert tensor.shape == wanted.shape, (tensor.shape, wanted.shape)
        floor = (slack + (1e-6 if step else 0)) * abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(self.read(tensor), wanted, rtol=step, atol=floor)


@functools.cache
def _forker():
    needed = subprocess.run(
        ["ldd", HOME / "libcann_double.so"], capture_output=True, text=True, check=True
    ).stdout
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CANN_", "ASCEND_"))}
    env |= {"OPENBLAS_NUM_THREADS": "1", "ASAN_OPTIONS": "detect_leaks=0"}  # Python's own leaks
    env["UPDRAFT_BUILD"] = str(BUILD)
    env["LD_PRELOAD"] = " ".join(re.findall(r"=> (\S*libasan\S*)", needed))
    program = [sys.executable, "-c", "import cann_kit; cann_kit.serve()"]
    forker = subprocess.Popen(
        program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=os.path.dirname(__file__), env=env
    )
    atexit.register(forker.communicate)
    return forker


def run_apart(function, *arguments, opened=True, **variables):
    """Calls function(card, *arguments) in a new process. Returns its exit status and its output."""
    env = {f"CANN_DOUBLE_{name.upper()}": str(value) for name, value in variables.items()}
    pickle.dump((function.__module__, function.__name__, arguments, opened, env), _forker().stdin)
    _forker().stdin.flush()
    return pickle.load(_forker().stdout)


def on_card(*cases, **variables):
    """Makes a test of function(card, case). A second parameter that is named `chip` also picks the chip."""

    def decorate(function):
        def test():
            for arguments in [(case,) for case in cases] or [()]:
                chip = {"chip": arguments[0]} if function.__code__.co_varnames[1:2] == ("chip",) else {}
                status, errors = run_apart(function, *arguments, **variables, **chip)
                assert status == 0, f"{arguments}: {errors}"

        test.body = function
        return test

    return decorate


def _run_child(function, arguments, opened, env):
    os.environ.update(env)
    status = 0
    try:
        card = Card()
        if opened:
            card.open()
        getattr(function, "body", function)(card, *arguments)
    except Exception:
        traceback.print_exc()
        status = 1
    ctypes.CDLL(None).exit(status)  # runs the double's destructor, which os._exit would not


def serve():
    importlib.import_module("numpy.testing")  # once, rather than in each child
    while sys.stdin.buffer.peek():
        module, name, *details = pickle.load(sys.stdin.buffer)
        function = getattr(importlib.import_module(module), name)
        with tempfile.TemporaryFile("w+") as errors:
            if not (child := os.fork()):
                os.dup2(errors.fileno(), 1)
                os.dup2(errors.fileno(), 2)
                _run_child(function, *details)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            errors.seek(0)
            pickle.dump((status, errors.read()), sys.stdout.buffer)
        sys.stdout.buffer.flush()
