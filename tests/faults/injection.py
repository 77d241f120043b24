"""Steers injector/: lists the calls that a program makes, and fails them one at a time."""

import bisect
import contextlib
import ctypes
import dataclasses
import enum
import functools
import mmap
import os
import pathlib
import re
import signal
import socket
import struct
import subprocess

from harness import tool

THOROUGH = os.environ.get("FAULTS") == "all"
PATIENCE = float(os.environ.get("FAULTS_PATIENCE", 120))  # seconds after which a run counts as hung

# Those whose allocations fail and are counted, beside the program's.
LIBRARIES = [
    "libjansson",
    "libpcre2",
    "libutf8proc",
    "libyaml",
    "libjpeg",
    "libpng",
    "libz.",
    "libwebp.",
    "libwebpdemux",
]
PROGRAM, MODULE_SHIFT = 1, 48
PLUMBING = re.compile(
    r"allocate|add_chunk|append_formatted|ar(ena|ray)_|buffer_|json_p|run_parser|spare_|string_printf|path_join"
)

Kind = enum.IntEnum("Kind", "ALLOCATION READ WRITE", start=0)
Mode = enum.IntEnum("Mode", "IDLE RECORD FAIL_ONCE FAIL_ONWARD KILL", start=0)
CAUSES = {
    Kind.ALLOCATION: "memory",
    Kind.READ: "Input/output error",
    Kind.WRITE: "No space left on device",
}


def _words(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class _Site(ctypes.Structure):
    _fields_ = [
        *_words("digest glance kind calls"),
        ("function", ctypes.c_char * 16),
        ("frames", ctypes.c_uint64 * 40),
    ]


class _Control(ctypes.Structure):
    _fields_ = [
        *_words("mode target calls_to_pass failures blocks mapped_bytes threads descriptors site_count"),
        ("sites", _Site * (1 << 15)),
    ]


@dataclasses.dataclass(frozen=True)
class Fault:
    site: int
    kind: Kind
    mode: Mode
    calls_to_pass: int = 0

    def is_named_by(self, message):
        return CAUSES[self.kind] in message


@dataclasses.dataclass
class Result:
    status: int | None  # None after a hang
    out: bytes
    log: str
    held: dict


@functools.cache
def _functions(program):
    listing = subprocess.run(["nm", "-n", "--defined-only", program], capture_output=True, check=True).stdout
    return [(int(start, 16), name) for start, name in re.findall(r"(?m)^(\w+) [tT] (\S+)", listing.decode())]


@functools.cache
def _place(program, frame):
    """The same in any program that links the library."""
    functions, offset = _functions(program), frame % (1 << MODULE_SHIFT)
    start, name = functions[bisect.bisect(functions, (offset,)) - 1]
    return name, offset - start


def _turns(site, mode):
    """Which of a site's calls to fail. What a write leaves behind depends on those before it."""
    if site.kind == Kind.WRITE:
        return range(site.calls) if THOROUGH else {0, site.calls - 1}
    return {0, site.calls - 1} if THOROUGH and mode == Mode.FAIL_ONCE else {0}


_tried = set()  # by all the tests of this process


class Subject:
    """A program under the injector, which can be run many times."""

    def __init__(self, folder, command, env=None, libraries=LIBRARIES):
        self.program, self.libraries, self.problems, self.runs = command[0], libraries, 0, 0
        self.out_path, self.log_path = folder / "subject.out", folder / "subject.log"
        self.child = None
        self.line, other_end = socket.socketpair()
        with (
            other_end,
            open(os.memfd_create("control"), "r+b") as control,
            self.out_path.open("ab") as out,
            self.log_path.open("ab") as log,
        ):
            control.truncate(ctypes.sizeof(_Control))
            self.control = _Control.from_buffer(mmap.mmap(control.fileno(), 0))
            settings = {
                "LD_PRELOAD": str(tool("libfault_injector.so")),
                "FAULTS_LINE": str(other_end.fileno()),
                "FAULTS_CONTROL": str(control.fileno()),
                "FAULTS_LIBRARIES": " ".join(libraries),
                "MALLOC_PERTURB_": "165",
                # The injector counts what is held, which is stricter and quicker than a search for leaks.
                "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0:abort_on_error=1",
                "UBSAN_OPTIONS": "abort_on_error=1",
            }
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                env=os.environ | (env or {}) | settings,
                pass_fds=[other_end.fileno(), control.fileno()],
            )
        self.line.settimeout(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.process.kill()
        self.process.wait()
        self.line.close()
        print(f"{self.runs} faults")
        assert kind or not self.problems, f"{self.problems} problems, which the output lists"

    # ---- Running ----

    def _receive(self):
        return struct.unpack("i", self.line.recv(4, socket.MSG_WAITALL))[0]

    def start(self):
        os.truncate(self.out_path, 0)
        os.truncate(self.log_path, 0)
        control = self.control
        control.blocks = control.mapped_bytes = control.threads = control.descriptors = 0
        self.line.send(b"!")
        self.child = self._receive()

    def has_ended(self):
        return not pathlib.Path(f"/proc/{self.child}").exists()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.child, number)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def held(self):
        names = ["blocks", "mapped_bytes", "threads", "descriptors"]
        return {name: count for name in names if (count := getattr(self.control, name))}

    def finish(self):
        try:
            status = os.waitstatus_to_exitcode(self._receive())
        except TimeoutError:
            self.signal(signal.SIGKILL)
            self._receive()
            status = None
        return Result(status, self.out_path.read_bytes(), self.log(), self.held())

    def run(self):
        self.start()
        return self.finish()

    # ---- Faults ----

    @contextlib.contextmanager
    def _mode(self, mode):
        self.control.mode = mode
        try:
            yield
        finally:
            self.control.mode = Mode.IDLE

    def recording(self):
        self.control.site_count = 0
        return self._mode(Mode.RECORD)

    def failing(self, fault):
        control = self.control
        control.target, control.calls_to_pass, control.failures = fault.site, fault.calls_to_pass, 0
        return self._mode(fault.mode)

    def _frames(self, index):
        return [frame for frame in self.control.sites[index].frames if frame]

    def _places(self, index):
        frames = self._frames(index)
        return [_place(self.program, frame) for frame in frames if frame >> MODULE_SHIFT == PROGRAM]

    def _likeness(self, index):
        """Sites that agree in this are taken for one: the last few calls, plumbing aside."""
        own = [place for place in self._places(index) if not PLUMBING.match(place[0])]
        foreign = [frame for frame in self._frames(index) if frame >> MODULE_SHIFT != PROGRAM]
        in_event_loop = any(name.startswith("server_run") for name, _ in own[:1])
        return (*own[:6], *foreign[:2]) if THOROUGH or in_event_loop else tuple(own[:2])

    def _passes(self, index, functions):
        return any(re.match(functions, name) for name, _ in self._places(index))

    def faults(
        self,
        kinds=(Kind.ALLOCATION, Kind.READ),
        modes=(Mode.FAIL_ONCE,),
        inside="",
        outside="$",
        onward=THOROUGH,
    ):
        """For what was last recorded, leaving out what an earlier test has tried. `inside` and `outside` are
        patterns for the functions of a stack."""
        assert self.control.site_count, "the injector saw no call"
        if onward and Mode.FAIL_ONCE in modes:
            modes = {*modes, Mode.FAIL_ONWARD}
        for index, site in enumerate(self.control.sites[: self.control.site_count]):
            if site.kind not in kinds or not self._passes(index, inside) or self._passes(index, outside):
                continue
            for mode in modes:
                if (likeness := (mode, site.kind, self._likeness(index))) in _tried:
                    continue
                _tried.add(likeness)
                for calls_to_pass in _turns(site, mode):
                    self.runs += 1
                    yield Fault(index, Kind(site.kind), mode, calls_to_pass)

    def _describe(self, frame):
        module, offset = divmod(frame, 1 << MODULE_SHIFT)
        if module != PROGRAM:
            return self.libraries[module - PROGRAM - 1]
        name, offset = _place(self.program, frame)
        return f"{name}+{offset:#x}"

    def complain(self, text):
        self.problems += 1
        print(text, end="\n\n", flush=True)

    def report(self, fault, problem, log=""):
        function = self.control.sites[fault.site].function.decode()
        stack = " < ".join(map(self._describe, self._frames(fault.site)[:12]))
        heading = f"{problem}\n  {fault.mode.name} at call {fault.calls_to_pass + 1} of {function} < {stack}"
        self.complain(f"{heading}\n  {log[-1500:].strip()}")

    def check_ending(self, fault, result, statuses=(0, 1, 2)):
        """Whether it neither hung, crashed nor leaked."""
        if result.status not in statuses:
            self.report(fault, "hung" if result.status is None else f"ended with {result.status}", result.log)
        elif result.held:
            self.report(fault, f"leaked {result.held}", result.log)
        else:
            return True
        return False
