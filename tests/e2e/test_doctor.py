"""`updraft doctor`, and what start-up says of its self-test. The NPU is the test double."""

import json
import re

import pytest
from harness import BUILD, run, serve

DOUBLE = {"ASCEND_HOME_PATH": str(BUILD / "cann-double")}
ROW = re.compile(
    r"(?P<case>\S.*?)  +(?P<error>\S+) +(?P<ms>\S+)  (?P<verdict>ok|WRONG|refused|absent)\b(?P<operators>.*)"
)


def table(result):
    return [row for line in result.stdout.splitlines() if (row := ROW.fullmatch(line))]


@pytest.fixture
def model(tmp_path):
    """The flags for a small model with experts and random weights."""
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "torch_dtype": "bfloat16",
        "vocab_size": 300,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 80,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return [tmp_path, "--load-format", "dummy", "--threads", "1"]


def test_it_describes_the_machine_with_no_model(tmp_path):
    result = run("doctor", env=DOUBLE | {"CANN_DOUBLE_CARDS": "2"})
    assert result.returncode == 0, result
    assert result.stdout.startswith(run("--version").stdout)
    for pattern in [r"levels: +portable", r"cores: +[1-9]", r"memory: +\d", r"card 1: Ascend910B3"]:
        assert re.search(pattern, result.stdout), result.stdout
    assert not table(result)

    without_cann = {"ASCEND_HOME_PATH": str(tmp_path)}
    result = run("doctor", env=without_cann)
    assert result.returncode == 0 and "CANN was not found" in result.stdout
    result = run("doctor", "--device", "npu", env=without_cann)
    assert result.returncode == 1 and "CANN was not found" in result.stderr


def test_the_cpu_is_compared_with_its_portable_level():
    result = run("doctor", "--device", "cpu", "--threads", "1")
    assert result.returncode == 0, result
    assert re.findall(r"against cpu \((\w+).* weights in (\w+)", result.stdout) == [
        ("portable", "bfloat16"),
        ("portable", "float16"),
    ]
    compared = [row for row in table(result) if row["verdict"] != "absent"]
    assert len(compared) > 150 and all(row["verdict"] == "ok" for row in compared)


@pytest.mark.parametrize(("chip", "dtype"), [("A2", "bfloat16"), ("950", "float16")])
def test_every_operation_agrees_on_the_npu(chip, dtype):
    flags = ["--device", "npu", "--dtype", dtype, "--threads", "1"]
    result = run("doctor", *flags, env=DOUBLE | {"CANN_DOUBLE_CHIP": chip})
    assert result.returncode == 0, result
    rows = table(result)
    assert len({row.start("verdict") for row in rows}) == 1
    passed = [row for row in rows if row["verdict"] == "ok"]
    assert all(float(row["ms"]) >= 0 for row in passed)
    copies = {row["case"].split(",")[0] for row in passed if "aclnn" not in (row["operators"] or "")}
    assert copies == {"place_rows"}  # which needs no operator
    assert f"\n{len(passed)} ok, 0 absent, {len(rows) - len(passed)} refused, 0 wrong\n" in result.stdout
    assert chip == "950" or len(passed) == len(rows)
    cases = "\n".join(row["case"] for row in passed)
    for words in [
        "of 80",
        "576/512",
        "sinks",
        "tree",
        "on a grid",
        "SiTU",
        "Q4_K",
        "copy_kv",
        "pick",
        "replay",
    ]:
        assert words in cases


def test_a_wrong_operator_is_named(model):
    result = run("doctor", *model, env=DOUBLE | {"CANN_DOUBLE_FAULT": "aclnnSwiGlu:wrong"})
    assert result.returncode == 1 and "wrong results" in result.stderr
    rows = table(result)
    assert "attention, 4/2 heads of 80" in [row["case"] for row in rows]
    assert all((row["verdict"] == "WRONG") == ("aclnnSwiGlu" in row["operators"]) for row in rows)
    assert "it passes without aclnnSwiGlu" in result.stdout


def test_a_model_is_tried_in_the_formats_that_it_would_be_served_in(model):
    result = run("doctor", *model, "--quantization", "mxfp8", env=DOUBLE)
    assert result.returncode == 0, result
    assert re.search(r"linear, 6 experts, 64 x 64 mxfp8.* ok .*\n +the weights are expanded", result.stdout)


def test_a_fault_ends_the_table_at_its_case(model):
    result = run("doctor", *model, env=DOUBLE | {"CANN_DOUBLE_FAULT": "aclnnArgMax:fault"})
    assert result.returncode == 1
    assert re.search(r"\npick_tokens, width 300 +failed\n$", result.stdout)
    assert "the self-test of pick_tokens" in result.stderr and "507015" in result.stderr


@pytest.mark.parametrize(
    ("faults", "flags", "lines"),
    [
        ("", [], ["cases run on the device, 0 of them by a detour"]),
        ("aclnnSwiGlu:wrong", [], ["aclnnSwiGlu is out of use: ", "the activation is composed"]),
        ("aclnnRotaryPositionEmbedding:wrong,aclnnMul:wrong", [], ["on the CPU: split_qkv"]),
        ("aclnnGroupedMatmulV5:refuse,aclnnGroupedMatmulV4:refuse", [], ["on the CPU: linear, 6 experts"]),
        ("", ["--kv-cache-dtype", "fp8_e4m3"], ["on the CPU: the KV cache"]),
        ("", ["--kv-cache-dtype", "float32"], ["attention is composed"]),
    ],
)
def test_start_up_says_what_it_found_and_the_answer_stays_right(model, faults, flags, lines):
    # In bfloat16, rounding makes this random router choose another expert for one token.
    flags = [*model, "--dtype", "float16", "--max-total-tokens", 256, "--chunked-prefill-size", 128, *flags]
    prompt = list(range(7, 27))
    with serve(*flags, "--device", "npu", env=DOUBLE | {"CANN_DOUBLE_FAULT": faults}) as server:
        reply = server.generate(prompt, {}, temperature=0, max_new_tokens=5, ignore_eos=True)
        log = server.log()
    for line in lines:
        assert log.count(line) == 1, log
    assert ("on the CPU:" in log) == any("on the CPU:" in line for line in lines), log

    logprobs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    with serve(*flags, "--device", "cpu") as server:
        scored = server.generate([*prompt, *tokens], {"logprob_start_len": 0}, max_new_tokens=1)
        assert "self-test" not in server.log()
    expected = [score[0] for score in scored["meta_info"]["input_token_logprobs"][-len(tokens) :]]
    assert logprobs == pytest.approx(expected, abs=0.02)
