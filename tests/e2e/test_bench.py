"""The benchmarks run, and count work as the shape of a model gives it. No speed is asserted."""

import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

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
    flags = ("--runs", 2, "--batch-size", batch, "--input-len", prompt, "--output-len", 8)
    # At this level no panel is compact, so the bytes do not depend on the weights' values.
    result = run("bench", *mixtral, "--json", *flags, "--cpu-level", "portable")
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


def test_the_comparison_prints_its_tables_and_draws_its_chart(tmp_path, monkeypatch):
    """A tiny model stands for a real one, and a second Updraft for the peer."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    import random_models

    random_models.write(tmp_path / "smollm2-Q8_0.gguf", random_models.Shape(1, 32, 1, 1, 32, 512), "Q8_0")
    peer = tmp_path / "build/bin/llama-server"
    peer.parent.mkdir(parents=True)
    peer.write_text(f'#!/bin/sh\nmodel=$4\nshift 8\nexec {shlex.quote(str(UPDRAFT))} serve "$model" "$@"\n')
    peer.chmod(0o755)
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    command = [sys.executable, ROOT / "bench/compare.py", "--build", UPDRAFT.parent, "--models", tmp_path]
    command += ["--llama-cpp", tmp_path, "--cases", "smollm2-Q8_0", "--rounds", "1", "--results", results]
    subprocess.run([*command, "--only", "one"], check=True, timeout=600)
    command += ["--only", "users", "--chart", chart]
    tables = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout

    figures = json.loads(results.read_text())["SmolLM2 Q8_0"]
    compared = [table for table in tables.split("\n\n") if "llama.cpp" in table]
    for figure, table in zip(["prefill", "decode", "users"], compared, strict=True):
        (ours,), (theirs,) = figures[figure]["Updraft"], figures[figure]["llama.cpp"]
        heading, _, row = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        assert float(row[heading.index("Times llama.cpp")]) == pytest.approx(ours / theirs, abs=0.06)
        assert f"{ours:,.0f}" in [element.text for element in ElementTree.parse(chart).iter()]
