"""What the tests of every accelerator share: tiny models, their references, and the gaps allowed."""

import dataclasses
import json
import re

import numpy as np
from harness import ROOT, serve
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


def assert_all_on_the_device(server):
    log = server.log()
    assert re.search(r" (\d+) of \1 cases run on the device", log), log
    assert "on the CPU" not in log and "out of use" not in log, log


@dataclasses.dataclass(frozen=True)
class ModelCase:
    """A tiny model that has a reference. A subclass says how to serve it."""

    name: str
    bound: float = dataclasses.field(default=BOUND, kw_only=True)
    flags = ()  # a subclass makes it a field, in the place that suits it

    @property
    def model(self):
        return (TINY | QUANTIZED)[self.name]

    def all_flags(self, *more):
        overrides = self.model.overrides if isinstance(self.model, TinyModel) else {}
        return (*self.flags, *more, "--json-model-override-args", json.dumps(overrides))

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


def generate_together(server, prompts, counts, **fields):
    sampling = [{"max_new_tokens": count, **GREEDY} for count in counts]
    return server.call("/generate", {"input_ids": prompts, "sampling_params": sampling, **fields})


def on_cpu(model, *flags):
    """The oracle where there is no recorded reference. test_accuracy.py holds it to transformers."""
    return serve(
        model, "--device", "cpu", "--dtype", "float32", "--kv-cache-dtype", "float32", *SMALL, *flags
    )
