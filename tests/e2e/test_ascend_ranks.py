"""Ranks on the Ascend back end: a process and a card of the double for each, joined by its HCCL."""

import collections
import concurrent.futures
import os
import re
import signal

import pytest
from ascend_kit import Case, double, on_npu
from card_kit import (
    BOUND,
    GREEDY,
    SMALL,
    assert_all_on_the_device,
    generate_together,
    greedy,
)
from harness import BUILD, failure, run
from rank_kit import ending, launching, needs_mpi
from serving import refusal, wait_until
from tiny_drafts import ACCURATE
from tiny_register import continuation

pytestmark = needs_mpi

# What launch scripts for SGLang on Ascend set.
SGLANG_ENVIRONMENT = {
    "SGLANG_SET_CPU_AFFINITY": "1",
    "SGLANG_VLM_MAX_IMAGES_PER_VIT": "4",
    "SGLANG_VLM_MAX_PATCHES_PER_VIT": "16384",
    "SGLANG_ENABLE_SPEC_V2": "1",
    "SGLANG_ENABLE_OVERLAP_PLAN_STREAM": "1",
    "SGLANG_NPU_MOE_SITU_MXFP8_FUSED": "1",
    "STREAMS_PER_DEVICE": "32",
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    "HCCL_BUFFSIZE": "256",
    "HCCL_OP_EXPANSION_MODE": "AIV",
    "HCCL_SOCKET_IFNAME": "lo",
}
CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
SEED = [17, 200, 93, 141, 6]
DEEPEP = "--moe-a2a-backend deepep --deepep-mode"
DP_ATTENTION = "--dp-size 2 --enable-dp-attention"
COUNTS = [7, 4, 6]


def traffic(case, server):
    """Requests of several lengths, so that ranks have unequal rows, and then one, so that some have none.
    With logprobs the host picks the tokens, and without them the cards do."""
    whole = case.model.prompt()
    prompts = [whole[:19], whole[30:33], whole[50:57]]
    scored = generate_together(server, prompts, COUNTS, return_logprob=True, logprob_start_len=0)
    return (
        [reply["meta_info"][f"{part}_token_logprobs"] for reply in scored for part in ("input", "output")],
        [reply["output_ids"] for reply in generate_together(server, prompts, COUNTS)],
        greedy(server, prompts[0], COUNTS[0]),
    )


def on_one_card(case, folder):
    """test_ascend_models.py holds that to the references. No sum crosses ranks, so they give its bits."""
    with case.serve(folder) as server:
        return traffic(case, server)


def collectives(trace):
    return collections.Counter(line[1].removeprefix("Hccl") for line in trace if line[0] == "collective")


def test_head_size_80_drafts_on_four_ranks_with_sglangs_flags_and_variables(tmp_path):
    target, flags = ACCURATE["EAGLE3"].write_pair(tmp_path)
    launch = (
        "--attention-backend ascend --tp-size 4 --dp-size 1 --mem-fraction-static 0.7 --disable-cuda-graph"
    )
    with on_npu(target, *launch.split(), *flags, *CHAIN.split(), sizes=(), env=SGLANG_ENVIRONMENT) as server:
        assert_all_on_the_device(server)
        reply = server.generate(SEED, max_new_tokens=40, **GREEDY)
        assert collectives(server.trace.read())["AllGather"] and "through the host" not in server.log()
    assert reply["output_ids"] == continuation(SEED, 40)
    assert reply["meta_info"]["spec_num_correct_drafts"] > 0
    assert server.counts["HcclCommInitRootInfo"] == 4


# The flags, the collectives that they must use, and whether decode steps are graphs.
MODES = {
    Case("llama-biases-head6", "A2"): ("--tp 3", "AllGather", True),
    Case("deepseek_v3-yarn", "A3"): ("--tp 2", "AllGather", True),
    Case("qwen3_moe-normed", "950"): ("--tp 2 --ep 2", "AlltoAllV", False),
    Case("gpt_oss-sinks", "A2"): (f"--tp 3 {DEEPEP} normal", "AlltoAllV", False),
    Case("qwen2_moe-shared", "A3"): (
        f"--tp 2 {DEEPEP} low_latency --enable-single-batch-overlap",
        "AlltoAllV",
        False,
    ),
    Case("deepseek_v2-lite-yarn", "A2", hide="starred"): (
        f"--tp 2 {DP_ATTENTION} --enable-dp-lm-head {DEEPEP} auto --enable-single-batch-overlap",
        "AlltoAllV",
        False,
    ),
    Case("mixtral-sharded", "A2"): (f"--tp 2 {DP_ATTENTION}", "AllGather", False),
    Case("qwen3-tied", "A3"): ("--tp 2 --pp 2", "Send Recv AllGather", True),
    Case("llama-tied", "A2"): ("--dp-size 2", "", True),
}


@pytest.mark.parametrize("case", MODES, ids=lambda case: MODES[case][0])
def test_mode(tmp_path, case):
    flags, used, graphs = MODES[case]
    wanted = on_one_card(case, tmp_path)
    with case.serve(tmp_path, *flags.split(), env={"HCCL_OP_EXPANSION_MODE": "AIV"}) as server:
        assert_all_on_the_device(server)
        assert traffic(case, server) == wanted
        trace = server.trace.read()
    assert set(used.split()) <= set(collectives(trace)) and bool(used) == bool(collectives(trace))
    assert any(line[0] == "replay" for line in trace) == graphs


@pytest.mark.parametrize("mode", ["normal", "low_latency"])
def test_rows_go_to_int8_experts_as_int8(tmp_path, mode):
    case = Case("modelslim-w8a8-dynamic")
    with case.serve(tmp_path, *f"--tp 2 {DEEPEP} {mode}".split()) as server:
        assert case.prefill_gap(server) <= BOUND
        calls = collections.Counter(" ".join(line[3:]) for line in server.trace.read())
    assert calls["HcclAlltoAllV of INT8"] > 0


def test_without_hccl_ranks_exchange_through_the_host_and_say_so(tmp_path):
    case, home = Case("qwen3_moe-normed"), tmp_path / "cann"
    (home / "lib64").mkdir(parents=True)
    (home / "libcann_double.so").symlink_to(BUILD / "cann-double/libcann_double.so")
    for library in (BUILD / "cann-double/lib64").glob("lib[!h]*"):
        (home / "lib64" / library.name).symlink_to(library)
    wanted = on_one_card(case, tmp_path)
    with case.serve(tmp_path, "--tp", 2, env={"ASCEND_HOME_PATH": str(home)}) as server:
        assert re.search("ranks exchange rows through the host: .* has no libhccl.so", server.log())
        assert traffic(case, server) == wanted
    assert server.counts["collectives"] == 0


# ---- Failures ----

MODEL = Case("llama-tied")
PROMPT, STEPS = MODEL.model.prompt()[:7], 8
REQUEST = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": STEPS, **GREEDY}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODEL.model.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def start_up(folder):
    """How often each of two ranks, which have equal shapes, calls each symbol before its first step."""
    with on_npu(folder, "--tp", 2) as server:
        pass
    return {symbol: count // 2 for symbol, count in server.counts.items()}


@pytest.fixture(scope="module")
def answer(folder):
    with on_npu(folder) as server:
        return greedy(server, PROMPT, STEPS)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"cards": 1}, "rank 1: card 1 is asked for, but the visible cards are 0 to 0"),
        (
            {"memory": 300 << 20},
            "cannot join 2 ranks .*HcclCommInitRootInfo failed with error 3: .*HCCL_BUFFSIZE",
        ),
        ({"fault": "HcclGetRootInfo:refuse"}, "card 0 cannot join 2 ranks .*HcclGetRootInfo failed"),
        (
            {"fault": "HcclAllGather:refuse", "faulty_card": 1},
            "rank 1: card 1 cannot join .*HcclAllGather failed",
        ),
    ],
    ids=["too few cards", "no memory", "no root", "no first collective"],
)
def test_ranks_that_cannot_join(folder, variables, words):
    result = run("serve", folder, "--port", 0, "--device", "npu", "--tp", 2, *SMALL, env=double(**variables))
    assert re.search(words, failure(result))


@pytest.mark.parametrize(
    ("symbol", "call"),
    [
        ("aclmdlRICaptureBegin", 1),
        ("aclnnSwiGlu", 8),
        ("aclmdlRICaptureEnd", 1),
        ("aclmdlRICaptureTaskUpdateBegin", 8),
    ],
)
def test_a_graph_that_fails_on_one_rank_is_dropped_by_both(folder, start_up, answer, symbol, call):
    fault = f"{symbol}:refuse-once:{start_up[symbol] + call}"
    with on_npu(folder, "--tp", 2, fault=fault, faulty_card=1) as server:
        assert [greedy(server, PROMPT, STEPS) for _ in range(2)] == [answer] * 2
        assert "without graphs: another rank cannot use its graph" in server.log()


def check_the_end(launch, server, words):
    assert re.search(words, refusal(server, "/generate", REQUEST, 503))
    assert ending(server.process)[0] == 1
    launch.await_end()


def test_a_rank_that_leaves_out_a_collective_ends_the_server(folder, start_up):
    environment = double(fault=f"aclnnSwiGlu:refuse:{start_up['aclnnSwiGlu'] + 2}", faulty_card=1)
    with launching() as launch:
        server = launch.serve(folder, "--device", "npu", "--tp", 2, *SMALL, env=environment)
        check_the_end(launch, server, "rank 1: card 1 has failed where other ranks wait for it: aclnnSwiGlu")


def test_a_wait_in_a_collective_ends_with_the_watchdogs_time(folder):
    """Without graphs the ranks need not agree on a step, so nothing on the host notices the hung one."""
    flags = ("--device", "npu", "--tp", 2, "--disable-cuda-graph", "--watchdog-timeout", 2, *SMALL)
    with launching() as launch:
        server = launch.serve(folder, *flags, env=double())
        server.call("/generate", REQUEST)
        os.kill(launch.rank(1), signal.SIGSTOP)
        check_the_end(launch, server, "card 0 has waited .* longer than --watchdog-timeout")


def test_a_rank_that_is_killed_ends_its_peers_wait_in_a_collective(folder, tmp_path):
    flags, trace = ("--device", "npu", "--tp", 2, "--disable-cuda-graph", *SMALL), tmp_path / "trace"
    with launching() as launch, concurrent.futures.ThreadPoolExecutor() as pool:
        server = launch.serve(folder, *flags, env=double(trace=trace))
        server.call("/generate", REQUEST)
        os.kill(launch.rank(1), signal.SIGSTOP)
        before = trace.read_text().count("collective")
        ended = pool.submit(check_the_end, launch, server, r"rank 1 \(process \d+\) has ended")
        wait_until(lambda: trace.read_text().count("collective") > before)
        os.kill(launch.rank(1), signal.SIGKILL)
        ended.result()
