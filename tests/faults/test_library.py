"""Each allocation and read fails in turn while the library loads a model and serves requests."""

import json
import re

import pytest
from harness import tool
from image_kit import OCR_IMAGE, QWEN_IMAGE
from injection import THOROUGH, Kind, Mode, Subject
from samples import CONSTRAINTS, IMAGES, MESSAGES, MODELS, MORE_MODELS, SMALL, TOOLS

STATUSES = {Kind.ALLOCATION: ("5", "6"), Kind.READ: ("5",)}  # UD_ERR_IO, for a thread, and UD_ERR_MEMORY
TEXT = ("text", "Où est le café ? Où est le")
CHAT = ("chat", json.dumps({"messages": MESSAGES, "tools": TOOLS}))
IMAGE_PROMPTS = {"qwen3_vl": QWEN_IMAGE, "deepseek_ocr": OCR_IMAGE}


def judge(subject, fault, result, clean):
    errors = re.findall(r"failed with (\d+): (.*)", result.log)
    if not subject.check_ending(fault, result, (0,) if fault.mode == Mode.FAIL_ONCE else (0, 1)):
        return
    if result.out != (clean.out if result.status == 0 else clean.out[: len(result.out)]):
        subject.report(fault, "answered wrongly", result.log)
    elif not all(status in STATUSES[fault.kind] and fault.is_named_by(text) for status, text in errors):
        subject.report(fault, "gave another cause", result.log)


def sweep(folder, options, requests, env=None):
    words = [word for pair in (*(SMALL | options).items(), ["--"], *requests) for word in pair]
    with Subject(folder, [tool("library_user"), "log-level", "warning", *words], env) as subject:
        with subject.recording():
            clean = subject.run()
        assert (clean.status, clean.held) == (0, {}) and "failed" not in clean.log, clean.log
        for fault in subject.faults():
            with subject.failing(fault):
                judge(subject, fault, subject.run(), clean)


@pytest.mark.parametrize("name", MODELS | (MORE_MODELS if THOROUGH else {}))
def test_load_and_generate(tmp_path, name):
    requests = [TEXT, CHAT] if name in ("dense", "gguf") else [TEXT]
    sweep(tmp_path, (MODELS | MORE_MODELS)[name](tmp_path), requests)


@pytest.mark.parametrize("field", CONSTRAINTS)
def test_constraint(tmp_path, field):
    sweep(tmp_path, MODELS["dense"](tmp_path), [(field, CONSTRAINTS[field])])


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3_vl", kind) for kind in IMAGES] + [("deepseek_ocr", "png")] * THOROUGH
)
def test_image(tmp_path, name, kind):
    (tmp_path / "image").write_bytes(IMAGES[kind])
    options = (MODELS | MORE_MODELS)[name](tmp_path)
    sweep(tmp_path, options, [("image", tmp_path / "image")], {"IMAGE_PROMPT": IMAGE_PROMPTS[name]})
