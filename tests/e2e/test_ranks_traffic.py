"""The formulas of docs/parallelism.md, as bench/traffic.py has them, against the counters of real ranks."""

import dataclasses
import json
import subprocess

import pytest
from harness import ROOT, tool
from rank_kit import needs_mpi
from traffic import MODELS, Layout, Shape, Step, parser, tables

TOKENS = 24  # of each prompt of tests/tools/ranks.c, spread evenly over a vocabulary of 768
SHAPE = Shape(256, 8 * 48, 8, 3, 192, sparse_layers=2, dense_layers=1, dense_size=320, shared_size=64)

# Where bytes depend on the routing, every token takes every expert.
EVEN = dataclasses.replace(SHAPE, top_k=SHAPE.experts)


def counted(folder, shape, *flags):
    """Rank 0's collectives, their bytes and its messages' bytes, for its own prompt and another dp rank's."""
    config = {
        "architectures": ["Qwen2MoeForCausalLM"],
        "model_type": "qwen2_moe",
        "vocab_size": 768,
        "hidden_size": shape.hidden,
        "num_attention_heads": 8,
        "head_dim": shape.attended // 8,
        "num_key_value_heads": 4,
        "num_hidden_layers": shape.layers,
        "mlp_only_layers": list(range(shape.dense_layers)),
        "intermediate_size": shape.dense_size,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        "moe_intermediate_size": shape.expert_size,
        "shared_expert_intermediate_size": shape.shared_size,
        "max_position_embeddings": 64,
    }
    (folder / "config.json").write_text(json.dumps(config))
    command = [tool("ranks"), "count", f"model={folder}", "load-format=dummy", "load-balance=round_robin"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    *_, other, own = (tuple(map(int, line.split())) for line in result.stdout.splitlines())
    return [own, other]


@needs_mpi
@pytest.mark.parametrize(
    ("shape", "layout", "int8_rows"),
    [
        (SHAPE, Layout(2), False),
        (EVEN, Layout(4, expert_groups=2), False),
        (SHAPE, Layout(4, attention_groups=2), False),
        (EVEN, Layout(4, attention_groups=2, deepep="normal"), False),
        (EVEN, Layout(2, deepep="low_latency"), True),
        (EVEN, Layout(4, attention_groups=4, deepep="low_latency", own_head=True), False),
    ],
)
def test_a_stage_sends_what_the_formulas_say(tmp_path, shape, layout, int8_rows):
    flags = [f"tp={layout.ranks}", f"attn-dp-size={layout.attention_groups}", f"ep={layout.expert_groups}"]
    flags += ["moe-a2a-backend=deepep", f"deepep-mode={layout.deepep}"] if layout.deepep else []
    flags += [f"enable-dp-lm-head={layout.own_head}", *["quantization=w8a8_int8"] * int8_rows]
    expected = []
    for group_tokens in (TOKENS, 0 if layout.attention_groups > 1 else TOKENS):
        sent = Step(shape, layout, TOKENS, group_tokens, int8_rows=int8_rows).collectives()
        expected.append((len(sent), sum(sent)))
    assert [counts[:2] for counts in counted(tmp_path, shape, *flags)] == expected


@needs_mpi
def test_stages_and_replicas_need_no_collective(tmp_path):
    (*piped, piped_bytes), _ = counted(tmp_path, SHAPE, "pp=2")
    own, (*other, command_bytes) = counted(tmp_path, SHAPE, "dp=2")
    assert (piped, own, other) == ([0, 0], (0, 0, 0), [0, 0])
    assert 0 < command_bytes < 64 * TOKENS
    assert piped_bytes - command_bytes == TOKENS * SHAPE.hidden * 4


def test_the_models_have_their_published_sizes():
    for model, published in zip(MODELS, [235e9, 671e9], strict=True):
        embedding = model.vocabulary * model.shape.hidden
        assert model.weights(Layout(1), model.shape.experts) + embedding == pytest.approx(published, rel=2e-3)


def test_the_manual_has_the_estimate():
    manual = (ROOT / "docs" / "parallelism.md").read_text(encoding="utf-8")
    assert all(table in manual for table in tables(parser().parse_args([])))
