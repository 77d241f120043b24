"""Serves models on the CANN double, and reads what the double saw."""

import collections
import contextlib
import dataclasses
import pathlib
import re
import tempfile

from card_kit import SMALL, ModelCase
from harness import BUILD, ROOT, serve

API = (ROOT / "src/device/ascend/cann_api.h").read_text()
OPERATORS = ["aclnn" + name for name in re.findall(r"X\((\w+), ON_", API)]


def double(old_layout=False, **variables):
    """The environment for the double, with each CANN_DOUBLE_ variable by the rest of its name."""
    home = BUILD / "cann-double" / ("old" if old_layout else "")
    return {"ASCEND_HOME_PATH": str(home)} | {
        f"CANN_DOUBLE_{name.upper()}": str(value) for name, value in variables.items()
    }


def read_counts(path):
    """Summed over the processes."""
    counts = collections.Counter()
    for name, count in map(str.split, path.open()):
        counts[name] += int(count)
    return counts


def assert_clean(counts, violations=0):
    assert counts["violations"] == violations
    leaks = {name: count for name, count in counts.items() if name.startswith("leaked_")}
    assert leaks and not any(leaks.values()), leaks


class Trace:
    """Each read gives the double's lines since the last, as lists of words."""

    def __init__(self, file):
        self.file = file

    def read(self):
        return [line.split() for line in self.file]

    def operators(self):
        return {line[1] for line in self.read() if line[0] == "launch"}


@contextlib.contextmanager
def on_npu(model, *flags, device=("--device", "npu"), sizes=SMALL, violations=0, env=None, **variables):
    """A server with a `trace` that starts once it is ready, and at the end with `counts`. It must have broken
    no rule and leaked nothing."""
    with tempfile.TemporaryDirectory() as folder:
        counts, trace = pathlib.Path(folder, "counts"), pathlib.Path(folder, "trace")
        environment = double(counts=counts, trace=trace, **variables) | (env or {})
        with serve(model, *device, *sizes, *flags, env=environment) as server, trace.open() as file:
            server.trace = Trace(file)
            server.trace.read()
            yield server
        print(*(line for line in trace.open() if line.startswith("violation")))
        server.counts = read_counts(counts)
        assert_clean(server.counts, violations)


@dataclasses.dataclass(frozen=True)
class Case(ModelCase):
    chip: str = "A2"
    flags: tuple = ()
    hide: str = ""

    def __str__(self):
        return " ".join(filter(None, [self.name, self.chip, *self.flags, self.hide]))

    def serve(self, folder, *flags, hide="", **options):
        hide = ",".join(filter(None, [self.hide, hide]))
        return on_npu(self.model.write(folder), *self.all_flags(*flags), chip=self.chip, hide=hide, **options)
