"""The host's work in a decode step of the Ascend back end, measured on the CANN double.

    make all cann-double && python3 bench/ascend_host.py [MODEL ...]

It runs each model with dummy weights, and then a model of experts. Once the self-test is over, the double
skips its arithmetic. A step's figures are those of a long reply less those of a short one. The time is the
server's CPU time, which includes the double's checks and none of CANN's own work.
"""

import argparse
import contextlib
import json
import os
import pathlib
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator

BUILD = pathlib.Path(os.environ.get("UPDRAFT_BUILD", pathlib.Path(__file__).parents[1] / "build")).resolve()
SHORT, LONG, ROUNDS = 20, 220, 5

# The layers and experts of Qwen3-30B-A3B, with narrow rows so that it loads quickly.
EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 48,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "hidden_size": 128,
    "moe_intermediate_size": 32,
    "vocab_size": 4096,
}


class Server:
    def __init__(self, pid: int, url: str) -> None:
        self.pid, self.url = pid, url

    def cpu_seconds(self) -> float:
        threads = pathlib.Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def reply_seconds(self, tokens: int) -> float:
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = json.dumps({"input_ids": [5], "sampling_params": sampling}).encode()
        request = urllib.request.Request(f"{self.url}/generate", body, {"Content-Type": "application/json"})
        start = self.cpu_seconds()
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            assert len(json.load(response)["output_ids"]) == tokens
        return self.cpu_seconds() - start


@contextlib.contextmanager
def serve(flags: list[str], counts: dict[str, int], skip_from: int = 0) -> Iterator[Server]:
    """Fills in `counts` at the end."""
    with tempfile.TemporaryDirectory() as folder:
        log, counts_file = pathlib.Path(folder, "log"), pathlib.Path(folder, "counts")
        environment = os.environ | {
            "ASCEND_HOME_PATH": str(BUILD / "cann-double"),
            "CANN_DOUBLE_COUNTS": str(counts_file),
            "CANN_DOUBLE_SKIP_MATH": str(skip_from),
        }
        command = [str(BUILD / "updraft"), "serve", "--device", "npu", "--port", "0", *flags]
        with log.open("w") as output, subprocess.Popen(command, stderr=output, env=environment) as process:
            try:
                while not (ready := re.search(r"ready on (http://\S+:\d+)", log.read_text())):
                    if process.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.05)
                if "on the CPU" in log.read_text():
                    raise SystemExit(log.read_text())
                yield Server(process.pid, ready[1])
            finally:
                process.terminate()
        counts |= {name: int(count) for name, count in map(str.split, counts_file.read_text().splitlines())}


def measure(flags: list[str]) -> str:
    start_up: dict[str, int] = {}
    short: dict[str, int] = {}
    long: dict[str, int] = {}
    with serve(flags, start_up):
        pass
    with serve(flags, short, start_up["kernels"] + 1) as server:
        for _ in range(2 * ROUNDS + 1):
            server.reply_seconds(SHORT)
    with serve(flags, long, start_up["kernels"] + 1) as server:
        server.reply_seconds(SHORT)
        seconds = [server.reply_seconds(LONG) - server.reply_seconds(SHORT) for _ in range(ROUNDS)]

    def per_step(name: str) -> str:
        return f"{(long[name] - short[name]) / ROUNDS / (LONG - SHORT):.0f}"

    counts = map(per_step, ["launches", "aclrtMemcpyAsync", "kernels", "syncs", "bytes_to_host"])
    return " | ".join([f"{statistics.median(seconds) / (LONG - SHORT) * 1e3:.2f}", *counts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", metavar="MODEL", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    models = {model: model for model in parser.parse_args().models}
    print("| Model | Graphs | Host ms | Launches | Copies | Kernels | Syncs | Bytes to the host |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as experts:
        pathlib.Path(experts, "config.json").write_text(json.dumps(EXPERTS))
        for name, model in (models | {"48 layers of 128 experts": experts}).items():
            flags = ["--model-path", model, "--load-format", "dummy", "--threads", "1"]
            flags += ["--max-total-tokens", "512", "--chunked-prefill-size", "128"]
            for graphs, more in [("yes", []), ("no", ["--disable-cuda-graph"])]:
                print(f"| {name} | {graphs} | {measure(flags + more)} |", flush=True)


if __name__ == "__main__":
    main()
