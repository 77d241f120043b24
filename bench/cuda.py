"""Updraft beside transformers on one NVIDIA card, on dummy weights at published shapes.

    python3 bench/cuda.py [--models Qwen3-8B ...] [--updraft build/updraft]

It needs PyTorch and transformers, and no download. Each side has the card to itself in turn.
"""

import argparse
import functools
import gc
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

Config = dict[str, Any]

QWEN3: Config = {
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
MODELS: dict[str, Config] = {
    "Qwen3-8B": QWEN3
    | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "hidden_size": 4096,
        "intermediate_size": 12288,
    },
    "Qwen3-30B-A3B": QWEN3
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
# Users, and the tokens of each one's prompt.
WORKLOADS = [(1, 512), (1, 4096), (32, 512)]
OUTPUT_TOKENS, RUNS = 64, 3


def median_seconds(work: Callable[[], object]) -> float:
    """After one run to warm up."""
    times = []
    for _ in range(RUNS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def bench_updraft(program: str, folder: pathlib.Path, users: int, prompt: int) -> Any:
    sizes = {"batch-size": users, "input-len": prompt, "output-len": OUTPUT_TOKENS, "runs": RUNS}
    command = [program, "bench", str(folder), "--device", "cuda", "--load-format", "dummy", "--json"]
    command += [f"--{name}={value}" for name, value in sizes.items()]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(result, end="", file=sys.stderr, flush=True)
    return json.loads(result)


def bench_transformers(model: Any, users: int, prompt: int) -> dict[str, float]:
    """Tokens a second of generate(), with its defaults."""
    tokens = torch.randint(model.config.vocab_size, (users, prompt), device="cuda")

    def seconds(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return median_seconds(
            lambda: model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        )

    first, steps = seconds(1), OUTPUT_TOKENS // 4
    return {"prefill": users * prompt / first, "decode": users * steps / (seconds(1 + steps) - first)}


def cublas_rate(config: Config, rows: int) -> float:
    """FLOP/s of a dense model's products alone, through all its layers, on weights that no cache holds."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    shapes = [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]
    noise = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    pairs = [(noise(rows, depth), noise(outputs, depth)) for outputs, depth in shapes]

    def multiply() -> None:
        for inputs, weights in pairs * config["num_hidden_layers"]:
            torch.nn.functional.linear(inputs, weights)

    return float(
        2 * rows * config["num_hidden_layers"] * sum(a * b for a, b in shapes) / median_seconds(multiply)
    )


def report(name: str, program: str) -> None:
    config = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        ours = [bench_updraft(program, pathlib.Path(folder), *workload) for workload in WORKLOADS]
        with torch.device("cuda"):
            peer = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
            ).eval()
    print(f"\n{name} on {ours[0]['device']}, which reads {ours[0]['bytes_per_second'] / 1e9:.0f} GB/s\n")
    print(
        "| Workload | Phase | Updraft (range) | transformers | Ratio | Of the card |\n" + "| --- " * 6 + "|"
    )
    for (users, prompt), result in zip(WORKLOADS, ours, strict=True):
        for phase, theirs in bench_transformers(peer, users, prompt).items():
            own = result[phase]
            rate = own["tokens_per_second"]
            if phase == "decode":
                share = f"{rate / users * own['bytes'] / result['bytes_per_second']:.0%} of its bandwidth"
            else:
                flops = rate / (users * prompt) * own["flops"]
                share = f"{flops / 1e12:.0f} TFLOP/s"
                if "num_experts" not in config:
                    share += f", {flops / cublas_rate(config, users * prompt):.0%} of cuBLAS"
            cells = [f"{users} x {prompt}", phase, f"{rate:.0f} ({own['min']:.0f} to {own['max']:.0f})"]
            print("|", " | ".join([*cells, f"{theirs:.1f}", f"{rate / theirs:.2f}", share]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares Updraft with transformers on an NVIDIA card.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--updraft", default=str(pathlib.Path(__file__).parents[1] / "build/updraft"))
    arguments = parser.parse_args()
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}; tokens a second")
    for name in arguments.models:
        report(name, arguments.updraft)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
