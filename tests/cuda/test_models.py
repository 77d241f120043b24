"""Models on an NVIDIA card, against the recorded float32 references and the CPU. `-rP` shows each gap."""

import concurrent.futures
import contextlib
import re

import pytest
from card_kit import (
    BOUND,
    COARSE_BOUND,
    GREEDY,
    QUANTIZED,
    SMALL,
    TINY,
    ModelCase,
    assert_all_on_the_device,
    gap,
    greedy,
    on_cpu,
    score,
)
from harness import failure, run, serve
from test_speculation import ALGORITHMS, CHAIN, FIXED, SEED, TREE, per_round, prompt_for, write
from tiny_register import continuation

# Their references round float32 rows to MXFP8 or by a fixed scale, and the card rounds 16-bit rows or none,
# so the gap is about as large as the rounding's whole effect.
COARSE = {
    "modelslim-w8a8",
    "modelslim-w4a8",
    "modelslim-mxfp8",
    "modelslim-w4a8-mxfp",
    "ct-w8a8-static",
    "ct-mxfp4",
    "ct-mxfp8",
}


@contextlib.contextmanager
def on_cuda(model, *flags, sizes=SMALL):
    with serve(model, "--device", "cuda", "--log-level", "debug", *sizes, *flags) as server:
        assert_all_on_the_device(server)
        yield server


def captured(server):
    return {int(rows) for rows in re.findall(r"captured the decode step of (\d+) rows", server.log())}


def check_against_the_reference(folder, name, bound, *flags):
    case = ModelCase(name)
    with on_cuda(case.model.write(folder), *case.all_flags(*flags)) as server:
        assert case.prefill_gap(server) <= bound
        length = len(case.model.prompt())
        assert case.decode_gap(server, max(length - 100, 2), length) <= bound
        prompt = case.model.prompt()[:5]
        server.open("/flush_cache").close()
        on_the_card = greedy(server, prompt, 12)
        server.open("/flush_cache").close()
        assert on_the_card == greedy(server, prompt, 12, {})
        assert 1 in captured(server)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", TINY)
def test_tiny_model(tmp_path, name, dtype):
    check_against_the_reference(tmp_path, name, BOUND, "--dtype", dtype)


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_model(tmp_path, name):
    check_against_the_reference(tmp_path, name, COARSE_BOUND if name in COARSE else BOUND)


@pytest.mark.parametrize("name", ["qwen3-tied", "deepseek_v3-fused-wide"])
def test_an_fp8_cache_stays_on_the_card(tmp_path, name):
    model, cache = TINY[name], ("--kv-cache-dtype", "fp8_e4m3")
    with (
        on_cuda(model.write(tmp_path), "--dtype", "float16", *cache) as server,
        on_cpu(tmp_path, *cache) as oracle,
    ):
        assert gap(score(server, model.prompt()), score(oracle, model.prompt())) <= BOUND


@pytest.mark.parametrize("name", ["qwen3_moe-normed", "gpt_oss-sinks", "deepseek_v3-fused-wide"])
def test_graphs_and_overlap_change_no_token(tmp_path, name):
    model, replies = TINY[name].write(tmp_path), []
    for flags in [(), ("--disable-cuda-graph", "--disable-overlap-schedule")]:
        with on_cuda(model, *flags) as server:
            replies.append(greedy(server, TINY[name].prompt()[:9], 150))
            assert (1 in captured(server)) == (not flags)
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 5}, {"top_p": 0.7, "temperature": 1.3}, {"min_p": 0.1}], ids=str
)
def test_the_card_draws_what_the_host_would(tmp_path, filters):
    """Asking for logprobs brings the logits to the host."""
    model = TINY["qwen3-tied"]
    with on_cuda(model.write(tmp_path), "--disable-radix-cache") as server:
        replies = [
            server.generate(
                model.prompt()[:5],
                logprobs,
                max_new_tokens=60,
                ignore_eos=True,
                sampling_seed=seed,
                **{"temperature": 1} | filters,
            )["output_ids"]
            for seed, logprobs in [(1, None), (1, {}), (2, None)]
        ]
    assert replies[0] == replies[1] != replies[2]


def test_a_crowd_on_a_tight_pool(tmp_path):
    """This model's next token wins by a wide margin, so rounding cannot change it."""
    target, _ = write(tmp_path, "EAGLE")
    seeds = [[1 + i, 7, 3] + SEED * (i % 9) for i in range(60)]
    sizes = ("--max-total-tokens", 1536, "--chunked-prefill-size", 100, "--cuda-graph-max-bs", 12)
    with on_cuda(target, sizes=sizes) as server, concurrent.futures.ThreadPoolExecutor(40) as pool:
        replies = list(pool.map(lambda seed: greedy(server, seed, 90), seeds))
        assert 1 < max(captured(server)) <= 12
    assert replies == [continuation(seed, 90) for seed in seeds]


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_drafts_are_accepted(tmp_path, algorithm, shape):
    target, flags = write(tmp_path, algorithm)
    seeds = [SEED + continuation(SEED, 100), [9, 8, 7]]
    prompts = [prompt_for(algorithm, seed, 40) for seed in seeds]
    with on_cuda(target, *flags, *shape, FIXED) as server:
        replies = server.call(
            "/generate", {"input_ids": prompts, "sampling_params": GREEDY | {"max_new_tokens": 40}}
        )
    for seed, reply in zip(seeds, replies, strict=True):
        assert reply["output_ids"] == continuation(seed, 40)
        assert per_round(reply) > 2.5


def test_doctor_tries_every_operation():
    result = run("doctor", "--device", "cuda")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"card 0: .*compute capability", result.stdout)
    assert " 0 refused, 0 wrong" in result.stdout
    assert {line.split(",")[0] for line in result.stdout.splitlines() if line.endswith("  absent")} == {
        "fused mlp"
    }


def test_the_card_is_detected_unless_it_is_hidden(tmp_path):
    model = TINY["qwen3-tied"].write(tmp_path)
    for environment, device in [({}, "cuda"), ({"CUDA_VISIBLE_DEVICES": ""}, "cpu")]:
        with serve(model, *SMALL, env=environment) as server:
            assert f" on {device} (" in server.log() and "not using" not in server.log()


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ((), {"CUDA_VISIBLE_DEVICES": ""}, "sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES"),
        (("--base-gpu-id", 99), {}, "card 99 is asked for, but the visible cards are 0 to"),
        (("--dtype", "float32"), {}, "--dtype float32 is not offered"),
        (("--max-total-tokens", 10**9), {}, "out of memory: the model needs"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(tmp_path, flags, environment, message):
    model = TINY["qwen3-tied"].write(tmp_path)
    assert message in failure(run("serve", model, "--port", 0, "--device", "cuda", *flags, env=environment))
