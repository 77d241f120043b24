"""Times updraft.ops.fused_experts against the expert modules of transformers, on the same cores.

    PYTHONPATH=python python bench/fused_experts.py [--shape granite] [--tokens 1 64 512]

It needs PyTorch and transformers, as docs/ops.md says. The contenders take turns on the same random data.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from updraft import ops

TOP_K = 8
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# OpenMP's threads spin for up to 0.2 s after an operation, and would take the next contender's cores.
PAUSE_SECONDS = 0.25
RATIOS = ("bfloat16 / plain", "bfloat16 / packed", "fastest / packed")
NEW_OUTPUT = ops.MoeRunnerConfig(inplace=False)


@dataclasses.dataclass(frozen=True)
class Shape:
    title: str
    model_type: str
    experts: int
    hidden: int
    inner: int
    layers: int  # that take turns, so that the weights come from memory


SHAPES = {
    "granite": Shape("Granite 3.1 1B-A400M", "granitemoe", 32, 1024, 512, 4),
    "qwen3": Shape("Qwen3-30B-A3B", "qwen3_moe", 128, 2048, 768, 1),
}


@dataclasses.dataclass(frozen=True)
class Contender:
    layers: list[Callable[..., Any]]  # of tokens, ids and weights
    dtype: Any = torch.bfloat16
    tolerance: float = 0.01
    after_pytorch: bool = False  # each call follows a parallel operation, as in a model


def expert_module(shape: Shape, w1: Any, w2: Any) -> Any:
    """Taken out of a model, so that it has the implementation that transformers chooses by default."""
    config = transformers.AutoConfig.for_model(
        shape.model_type,
        num_hidden_layers=1,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        moe_intermediate_size=shape.inner,
        num_local_experts=shape.experts,
        num_experts_per_tok=TOP_K,
    )
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    module = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    module.load_state_dict({"gate_up_proj": w1, "down_proj": w2}, assign=True)
    return module.eval()


def random_weights(experts: int, rows: int, columns: int) -> Any:
    """Each expert is another stretch of one draw, which saves most of the time."""
    values = (torch.randn(rows * columns + experts) / columns**0.5).bfloat16()
    return values.as_strided((experts, rows, columns), (1, columns, 1)).contiguous()


def pack_int8(w1: Any, w2: Any) -> ops.PackedExperts:
    scales = [torch.maximum(w.amax(2), -w.amin(2)).float() / 127 for w in (w1, w2)]
    first, second = (
        torch.stack([(rows / each[:, None]).round().char() for rows, each in zip(w, scale, strict=True)])
        for w, scale in zip((w1, w2), scales, strict=True)
    )
    return ops.pack_experts(first, second, use_int8_w8a8=True, w1_scale=scales[0], w2_scale=scales[1])


def run_ours(w1: Any, w2: Any, tokens: Any, ids: Any, weights: Any) -> Any:
    return ops.fused_experts(tokens, w1, w2, (weights, ids), NEW_OUTPUT)


def make_contenders(shape: Shape) -> dict[str, Contender]:
    first = random_weights(shape.experts, 2 * shape.inner, shape.hidden)
    second = random_weights(shape.experts, shape.hidden, shape.inner)
    pairs = [(first, second)] + [(first.clone(), second.clone()) for _ in range(shape.layers - 1)]
    theirs = {
        name: Contender([expert_module(shape, w1.to(dtype), w2.to(dtype)) for w1, w2 in pairs], dtype)
        for name, dtype in DTYPES.items()
    }
    plain = Contender([functools.partial(run_ours, *pair) for pair in pairs])
    return theirs | {
        "packed": Contender([functools.partial(run_ours, ops.pack_experts(*pair), None) for pair in pairs]),
        "plain": plain,
        "plain, after PyTorch": dataclasses.replace(plain, after_pytorch=True),
        "int8": Contender(
            [functools.partial(run_ours, pack_int8(*pair), None) for pair in pairs], tolerance=0.05
        ),
    }


def draw_call(shape: Shape, tokens: int) -> tuple[Any, Any, Any]:
    weights, ids = torch.randn(tokens, shape.experts).topk(TOP_K)
    return torch.randn(tokens, shape.hidden).bfloat16(), ids, weights.softmax(1).bfloat16()


def take_turn(contender: Contender, calls: list[tuple[Any, Any, Any]]) -> tuple[list[float], Any]:
    """The seconds of each call, and the last result."""
    calls = [(tokens.to(contender.dtype), ids, weights.to(contender.dtype)) for tokens, ids, weights in calls]
    filler, seconds = torch.zeros(1 << 17), []
    time.sleep(PAUSE_SECONDS)
    for i, call in enumerate(calls):
        if contender.after_pytorch:
            filler.add_(1)
        start = time.perf_counter()
        result = contender.layers[i % len(contender.layers)](*call)
        seconds.append(time.perf_counter() - start)
    return seconds, result.float()


def measure(shape: Shape, contenders: dict[str, Contender], tokens: int, rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        calls = [draw_call(shape, tokens) for _ in range(max(1, min(32, 128 // tokens)))]
        results = {}
        for name, contender in contenders.items():
            times, results[name] = take_turn(contender, calls)
            seconds[name] += times
        for name, result in results.items():
            error = float((result - results["float32"]).norm() / result.norm())
            if not error < contenders[name].tolerance:
                raise SystemExit(f"{name} differs from transformers in float32 by {error:.1%}")
    return {name: statistics.median(times) for name, times in seconds.items()}


def report(shape: Shape, tokens: int, seconds: dict[str, float]) -> str:
    values, packed = 3 * shape.hidden * shape.inner, seconds["packed"]
    reached = shape.experts * (1 - (1 - TOP_K / shape.experts) ** tokens)
    fastest = min(seconds[name] for name in DTYPES)
    cells = [
        shape.title,
        str(tokens),
        *(f"{1e3 * each:.{2 if tokens == 1 else 1}f}" for each in seconds.values()),
        *(f"{seconds['bfloat16'] / each:.2f}" for each in (seconds["plain"], packed)),
        f"{fastest / packed:.2f}",
        f"{2 * values * reached / packed / 1e9:.0f}",
        f"{2 * values * tokens * TOP_K / packed / 1e9:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Times fused_experts against transformers.")
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 512])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--threads", type=int, default=min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    )
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads, *arguments.tokens) < 1:
        parser.error("counts must be at least 1")
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    ops.configure(arguments.threads)

    print(
        f"PyTorch {torch.__version__}, transformers {transformers.__version__}, {arguments.threads} threads."
    )
    print(
        "Medians in ms: transformers in three types, and then Updraft. The last two columns are of packed.\n"
    )
    for i, shape in enumerate(SHAPES[name] for name in arguments.shape):
        contenders = make_contenders(shape)
        titles = ["Shape", "Tokens", *contenders, *RATIOS, "GB/s", "GFLOP/s"]
        if i == 0:
            print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
        for tokens in arguments.tokens:
            with torch.inference_mode():
                print(report(shape, tokens, measure(shape, contenders, tokens, arguments.rounds)), flush=True)
        del contenders


if __name__ == "__main__":
    main()
