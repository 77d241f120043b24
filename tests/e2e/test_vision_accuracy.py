"""From image files to logprobs, against the outside results that tools/vision_references.py recorded.

`pytest -rP tests/e2e/test_vision_accuracy.py` shows each gap.
"""

import json

import numpy as np
import pytest
from harness import ROOT, SANITIZED, serve
from test_accuracy import FP32, TINY_BOUND
from tiny_pictures import CASES, scoring_request, text_logprobs
from tiny_vision import MODELS

REFERENCE = json.loads((ROOT / "tests/reference/tiny_vision.json").read_text())
# On the largest gap when nothing is stored in 16 bits.
FP32_BOUND = 0.0001
# transformers resizes a video with torchvision, whose bytes can be one off Pillow's.
RESIZED_VIDEO = "qwen-video-shrunk"
# A page takes seconds under AddressSanitizer. These have the smallest and largest views, and tiles.
SANITIZED_PAGES = ("ocr-tiny", "ocr-large", "ocr-gundam-tie")


def gaps(server, name):
    reply = server.call("/generate", scoring_request(CASES[name]))
    assert reply["meta_info"]["prompt_tokens"] == REFERENCE[name]["prompt_tokens"], name
    result = np.abs(np.subtract(text_logprobs(reply), REFERENCE[name]["logprobs"]))
    print(f"{name}: mean gap {result.mean():.6f}, largest {result.max():.6f}")
    return result


def cases_of(model):
    names = [name for name, case in CASES.items() if case.model == model]
    return (
        [name for name in names if name in SANITIZED_PAGES]
        if SANITIZED and model == "deepseek_ocr"
        else names
    )


def test_references_belong_to_these_models():
    assert REFERENCE["fingerprints"] == {name: model.fingerprint() for name, model in MODELS.items()}
    assert REFERENCE.keys() - {"made_with", "fingerprints"} == CASES.keys(), "run tools/vision_references.py"


@pytest.mark.parametrize("model", MODELS)
def test_as_stored(tmp_path, model):
    with serve(MODELS[model].write(tmp_path)) as server:
        for name in cases_of(model):
            assert gaps(server, name).mean() <= TINY_BOUND, name


@pytest.mark.parametrize("model", MODELS)
def test_in_fp32(tmp_path, model):
    if SANITIZED and model == "deepseek_ocr":
        pytest.skip("pages are too slow to run twice under AddressSanitizer")
    with serve(MODELS[model].write(tmp_path), *FP32) as server:
        for name in cases_of(model):
            assert gaps(server, name).max() <= (TINY_BOUND if name == RESIZED_VIDEO else FP32_BOUND), name


@pytest.mark.parametrize("name", ["ocr-tiny", "qwen-moe"])
def test_portable_kernels(tmp_path, name):
    with serve(MODELS[CASES[name].model].write(tmp_path), "--cpu-level", "portable", *FP32) as server:
        assert gaps(server, name).max() <= FP32_BOUND
