"""Times the image encoders at their published sizes against PyTorch on the same cores, and then a whole page.

    pip install -r tools/requirements.txt
    pip install --no-deps sglang==0.5.5
    python bench/vision.py [--rounds N] [--threads N] [MODEL ...]

Weights are random, and both sides have the same ones. PyTorch runs transformers' Qwen3-VL and SGLang's
DeepSeek-OCR, in whichever of float32 and bfloat16 is faster here, and is timed from tensors to features.
Updraft is timed over HTTP from a PNG file, with a decoder that is cut down to almost nothing.
"""

import argparse
import dataclasses
import functools
import json
import os
import pathlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from servers import Server, serve

ROOT = pathlib.Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tools"))

import vision_references  # noqa: E402
from tiny_pictures import CASES, IMAGE, Case, scoring_request, text_logprobs  # noqa: E402
from tiny_vision import FULL_SIZE, VisionModel  # noqa: E402

A4_PAGE = (1240, 1754)  # at 150 dpi
REPLY_TOKENS = 100

# The first image of each has 4,096 patches.
TIMED = {
    "deepseek_ocr": [
        Case("deepseek_ocr-full", "<image>", [(1024, 1024)], {"image_mode": "base"}),
        Case("deepseek_ocr-full", "<image>", [A4_PAGE], {"image_mode": "gundam"}),
    ],
    "qwen3_vl": [Case("qwen3_vl-2b-full", IMAGE, [(1024, 1024)])],
}
CHECKED = {"deepseek_ocr": CASES["ocr-tiny"], "qwen3_vl": CASES["qwen-rounded"]}
PAGES = {
    "deepseek_ocr": Case("deepseek_ocr-full", "<image>\nFree OCR.", [A4_PAGE]),
    "qwen3_vl": Case("qwen3_vl-2b-full", IMAGE + "Read the page.", [A4_PAGE], {"max_pixels": 1 << 20}),
}


@dataclasses.dataclass(frozen=True, order=True)
class Timing:
    seconds: float
    cpu_seconds: float


def timed(work: Callable[[], object], cpu_clock: Callable[[], float]) -> Timing:
    start, cpu_start = time.perf_counter(), cpu_clock()
    work()
    return Timing(time.perf_counter() - start, cpu_clock() - cpu_start)


def faster_dtype() -> Any:
    def seconds(dtype: Any) -> float:
        rows, weights = torch.randn(512, 1024, dtype=dtype), torch.randn(1024, 1024, dtype=dtype)
        runs = [timed(lambda: torch.nn.functional.linear(rows, weights), time.process_time) for _ in range(4)]
        return min(runs).seconds

    return min((torch.float32, torch.bfloat16), key=seconds)


def without_decoder(model: VisionModel) -> VisionModel:
    sizes = {"vocab_size": 272, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 1 if model.reads_documents else 4, "head_dim": 128}
    nest = "language_config" if model.reads_documents else "text_config"
    config = model.config | {nest: model.decoder | sizes} | (sizes if model.reads_documents else {})
    return dataclasses.replace(model, config=config)


def torch_runs(
    model: VisionModel, folder: pathlib.Path, cases: list[Case], dtype: Any
) -> list[Callable[[], Any]]:
    images = [vision_references.opened(case.images())[0] for case in cases]
    if model.reads_documents:
        encoder = vision_references.DeepEncoder(model, dtype)
        pixels = [encoder.process(image, case.options)[1] for image, case in zip(images, cases, strict=True)]
        return [functools.partial(encoder.encode, inputs) for inputs in pixels]
    tower = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).model.visual
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    patches = [processor(image, return_tensors="pt") for image in images]
    return [
        functools.partial(tower, given["pixel_values"].to(dtype), given["image_grid_thw"])
        for given in patches
    ]


def ask(server: Server, case: Case, tokens: int) -> tuple[Timing, int]:
    """With the number of the prompt's tokens."""
    body = case.request() | {
        "sampling_params": {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    }
    replies = []
    timing = timed(
        lambda: replies.append(server.call("/generate", body)), lambda: sum(server.cpu_seconds().values())
    )
    return timing, json.loads(replies[0])["meta_info"]["prompt_tokens"]


def logprob_gap(server: Server, model: VisionModel, case: Case, folder: pathlib.Path) -> float:
    """That both sides do the same work, on a small image."""
    ours = text_logprobs(json.loads(server.call("/generate", scoring_request(case))))
    _, theirs = vision_references.score(model, case, folder, torch.float32)
    return statistics.mean(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def compare_encoders(name: str, command: list[str], scratch: pathlib.Path, rounds: int, dtype: Any) -> None:
    model = without_decoder(FULL_SIZE[TIMED[name][0].model])
    folder = model.write(scratch / name)
    runs = torch_runs(model, folder, TIMED[name], dtype)
    with serve([*command, str(folder), "--disable-radix-cache"]) as server, torch.no_grad():
        idle = server.peak_resident_bytes()
        gap = logprob_gap(server, model, CHECKED[name], folder)
        for case, run in zip(TIMED[name], runs, strict=True):
            pairs = [(ask(server, case, 0)[0], timed(run, time.process_time)) for _ in range(rounds)]
            ours, theirs = (min(side) for side in zip(*pairs, strict=True))
            (width, height), working = case.sizes[0], server.peak_resident_bytes() - idle
            print(
                f"| {' '.join([name, *case.options.values()])}, {width}x{height} | {ours.seconds:.1f} "
                f"| {theirs.seconds:.1f} | {ours.seconds / theirs.seconds:.2f} "
                f"| {ours.cpu_seconds / theirs.cpu_seconds:.2f} | {working / 1e6:.0f} | {gap:.4f} |",
                flush=True,
            )


def time_page(name: str, command: list[str], scratch: pathlib.Path) -> None:
    """The second request finds the whole prompt in the cache, so it is all decoding."""
    case = PAGES[name]
    folder = FULL_SIZE[case.model].write_configs(scratch / case.model)
    with serve([*command, str(folder), "--load-format", "dummy"]) as server:
        (first, tokens), (rest, _) = ask(server, case, 1), ask(server, case, REPLY_TOKENS)
        print(
            f"| {name} | {tokens} | {first.seconds:.1f} | {REPLY_TOKENS / rest.seconds:.1f} "
            f"| {server.peak_resident_bytes() / 1e9:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", metavar="MODEL", nargs="*", help=f"default: {', '.join(TIMED)}")
    parser.add_argument("--updraft", default=ROOT / "build/updraft", help="the program")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=1, help="of each encoder, of which the fastest counts")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in TIMED]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(TIMED)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    dtype = faster_dtype()
    command = [
        str(arguments.updraft),
        "serve",
        "--device",
        "cpu",
        "--threads",
        str(arguments.threads),
        "--model-path",
    ]
    print(f"{arguments.threads} threads; PyTorch {torch.__version__} in {dtype}\n")
    with tempfile.TemporaryDirectory() as scratch:
        print("| Encoder | Updraft, s | PyTorch, s | Ratio | Of CPU time | Working MB | Logprob gap |")
        print("| --- " * 7 + "|")
        for name in arguments.models or TIMED:
            compare_encoders(name, command, pathlib.Path(scratch), arguments.rounds, dtype)
        print("\n| An A4 page | Prompt tokens | First token, s | Then tokens/s | Peak resident memory, GB |")
        print("| --- " * 5 + "|")
        for name in arguments.models or TIMED:
            time_page(name, command, pathlib.Path(scratch))


if __name__ == "__main__":
    main()
