"""The benchmarks run, and count work as the shape of a model gives it. No speed is asserted."""

import json
import subprocess
import sys

import pytest
from harness import ROOT, UPDRAFT, failure, run

HIDDEN, INNER, VOCABULARY, HEADS, HEAD, EXPERTS, TOP_K, WINDOW = 32, 24, 100, 4, 8, 8, 2, 10


@pytest.fixture
def mixtral(tmp_path):
    config = {
        "architectures": ["MixtralForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "vocab_size": VOCABULARY,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "sliding_window": WINDOW,
        "max_position_embeddings": 64,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, "--load-format", "dummy"


def test_limits_follow_from_the_models_shape(mixtral):
    batch, prompt = 3, 20
    result = run(
        "bench",
        *mixtral,
        "--json",
        "--runs",
        2,
        "--batch-size",
        batch,
        "--input-len",
        prompt,
        "--output-len",
        8,
    )
    report = json.loads(result.stdout)
    attention, router, head = 2 * HIDDEN * (HIDDEN + HEAD), EXPERTS * HIDDEN, VOCABULARY * HIDDEN
    expert, pair = 3 * HIDDEN * INNER, 2 * HEADS * HEAD
    row = attention + router + TOP_K * expert

    pairs = sum(min(index + 1, WINDOW) for index in range(prompt))
    assert report["prefill"]["flops"] == 2 * batch * (prompt * row + pairs * pair + head)
    assert report["decode"]["flops"] == 2 * batch * (row + WINDOW * pair + head)
    reached = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** batch)
    read = 2 * (attention + head + reached * expert + batch * WINDOW * 2 * HEAD) + 4 * router
    assert report["decode"]["bytes"] == pytest.approx(read, abs=1)

    for phase, tokens in (report["prefill"], batch * prompt), (report["decode"], batch):
        least = max(phase["bytes"] / report["bytes_per_second"], phase["flops"] / report["flops"])
        assert phase["limit"] == pytest.approx(tokens / least, rel=1e-4)
        assert 0 < phase["min"] <= phase["tokens_per_second"] <= phase["max"]


def test_work_that_cannot_run_is_refused(mixtral):
    assert "context length is 64" in failure(run("bench", *mixtral))
    flags = ("--input-len", 8, "--output-len", 8, "--batch-size", 3, "--max-running-requests", 2)
    assert "--batch-size 3" in failure(run("bench", *mixtral, *flags))


def test_the_comparison_script_prints_its_table(mixtral, smollm2):
    overrides = json.dumps({"vocab_size": 49152, "max_position_embeddings": 1024})
    flags = f"--load-format dummy --tokenizer-path '{smollm2}' --json-model-override-args '{overrides}'"
    command = [sys.executable, ROOT / "bench/compare.py", "--updraft", UPDRAFT, "--model", mixtral[0]]
    command += [f"--updraft-args={flags}", "--rounds", "1", "--only", "users"]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    assert "| 16 users, total tokens/s |" in table
    assert "replies changed by the others | 0 |" in table
