"""Serves models on the CANN double, and reads what the double saw."""

import collections
import contextlib
import dataclasses
import json
import pathlib
import re
import tempfile

import numpy as np
from harness import BUILD, ROOT, serve
from tiny_models import MODELS, OVERRIDDEN, TinyModel
from tiny_quantized import MODELS as QUANTIZED

BOUND = 0.03  # on the mean gap in logprobs
# Where rows are rounded to MXFP8, or to int8 with one fixed scale. The reference rounds float32 rows, and the
# card bfloat16 rows or none, so the gap is about as large as the rounding's whole effect.
COARSE_BOUND = 0.1
TINY = MODELS | OVERRIDDEN
REFERENCE = {
    **json.loads((ROOT / "tests/reference/tiny_models.json").read_text()),
    **json.loads((ROOT / "tests/reference/tiny_quantized.json").read_text()),
}
API = (ROOT / "src/device/ascend/cann_api.h").read_text()
OPERATORS = ["aclnn" + name for name in re.findall(r"X\((\w+), ON_", API)]

SMALL = (
    "--max-total-tokens",
    1024,
    "--chunked-prefill-size",
    256,
    "--max-running-requests",
    8,
    "--threads",
    1,
)
GREEDY = {"temperature": 0, "ignore_eos": True}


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
def on_npu(model, *flags, sizes=SMALL, violations=0, **variables):
    """A server with a `trace` that starts once it is ready, and at the end with `counts`. It must have broken
    no rule and leaked nothing."""
    with tempfile.TemporaryDirectory() as folder:
        counts, trace = pathlib.Path(folder, "counts"), pathlib.Path(folder, "trace")
        environment = double(counts=counts, trace=trace, **variables)
        with serve(model, "--device", "npu", *sizes, *flags, env=environment) as server, trace.open() as file:
            server.trace = Trace(file)
            server.trace.read()
            yield server
        print(*(line for line in trace.open() if line.startswith("violation")))
        server.counts = read_counts(counts)
        assert_clean(server.counts, violations)


def assert_all_on_the_device(server):
    log = server.log()
    assert re.search(r" (\d+) of \1 cases run on the device", log), log
    assert "on the CPU" not in log and "out of use" not in log, log


@dataclasses.dataclass(frozen=True)
class Case:
    """A tiny model that has a reference, on a card."""

    name: str
    chip: str = "A2"
    flags: tuple = ()
    hide: str = ""
    bound: float = BOUND

    def __str__(self):
        return " ".join(filter(None, [self.name, self.chip, *self.flags, self.hide]))

    @property
    def model(self):
        return (TINY | QUANTIZED)[self.name]

    def serve(self, folder, *flags, hide="", **options):
        overrides = self.model.overrides if isinstance(self.model, TinyModel) else {}
        flags = (*self.flags, *flags, "--json-model-override-args", json.dumps(overrides))
        hide = ",".join(filter(None, [self.hide, hide]))
        return on_npu(self.model.write(folder), *flags, chip=self.chip, hide=hide, **options)

    def prefill_gap(self, server, length=None):
        prompt = self.model.prompt()[:length]
        return gap(score(server, prompt), REFERENCE[self.name]["logprobs"][: len(prompt) - 1])

    def decode_gap(self, server, first, end):
        """Feeds the prompt a token at a time. The rest is cached, so each request is one decode step."""
        prompt, logprobs = self.model.prompt(), []
        server.open("/flush_cache").close()
        for length in range(first, end):
            asked = {"token_ids_logprob": [prompt[length]]}
            meta = server.generate(prompt[:length], asked, max_new_tokens=1, **GREEDY)["meta_info"]
            assert length == first or meta["cached_tokens"] == length - 1
            logprobs.append(meta["output_token_ids_logprobs"][0][0][0])
        return gap(logprobs, REFERENCE[self.name]["logprobs"][first - 1 : end - 1])


def score(server, prompt):
    reply = server.generate(prompt, {"logprob_start_len": 0}, max_new_tokens=0)
    return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]


def gap(logprobs, expected):
    result = np.abs(np.subtract(logprobs, expected)).mean()
    print(f"mean gap {result:.4f}")
    return result


def greedy(server, prompt, count, logprobs=None):
    """With `logprobs` the host picks the tokens, and without them the device."""
    return server.generate(prompt, logprobs, max_new_tokens=count, **GREEDY)["output_ids"]


def on_cpu(model, *flags):
    """The oracle where there is no recorded reference. test_accuracy.py holds it to transformers."""
    return serve(
        model, "--device", "cpu", "--dtype", "float32", "--kv-cache-dtype", "float32", *SMALL, *flags
    )
