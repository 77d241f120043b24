"""How the Ascend back end runs steps, and what becomes of them when CANN fails. The card is the double."""

import concurrent.futures
import re

import pytest
from ascend_kit import Case, assert_clean, double, on_npu, read_counts
from card_kit import BOUND, GREEDY, SMALL, TINY, gap, generate_together, greedy, on_cpu, score
from harness import failure, run
from serving import refusal, wait_for_load

MODEL = TINY["qwen3_moe-normed"]
LAYERS = MODEL.config["num_hidden_layers"]
PROMPT, STEPS = MODEL.prompt()[:7], 12
REQUEST = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": STEPS, **GREEDY}}
REFUSED = "as CANN_DOUBLE_FAULT asks"  # the end of the double's own text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def answer(folder):
    with on_npu(folder, "--disable-cuda-graph", "--disable-overlap-schedule") as server:
        return greedy(server, PROMPT, STEPS, {})


@pytest.fixture(scope="module")
def start_up(folder):
    """How often a server calls each symbol before its first step."""
    with on_npu(folder) as server:
        pass
    return server.counts


def lines(trace, *start):
    return [line for line in trace if tuple(line[: len(start)]) == start]


def generate(folder, *flags, **variables):
    arguments = ["--model-path", folder, "--prompt", "a", "--max-new-tokens", 2, "--log-level", "info"]
    return run("generate", *arguments, *flags, env=double(**variables))


# ---- Steps ----


def test_a_greedy_step_has_one_sync_and_is_awaited_after_the_next_is_queued(folder, answer):
    with on_npu(folder) as server:
        assert greedy(server, PROMPT, STEPS) == answer
        trace = server.trace.read()
    assert lines(trace, "sync") == [["sync", "event", "overlapped"]] * (STEPS - 1) + [["sync", "event"]]
    assert lines(trace, "copy", "to_host") == [["copy", "to_host", "4", "queued"]] * 2 * STEPS  # id and check
    assert not [line for line in trace if "blocking" in line]

    # A prefill, a plain decode, and then replays, beside which only attention and the head are launched.
    replays = [i for i, line in enumerate(trace) if line[0] == "replay"]
    assert len(replays) == STEPS - 2
    launched = [line[1] for line in lines(trace[replays[-2] : replays[-1]], "launch")]
    head = ["aclnnMatmul", "aclnnArgMax", "aclnnReduceSum"]
    assert launched == [*head, "aclnnIndexSelect", *["aclnnFusedInferAttentionScoreV4"] * LAYERS]


def test_a_step_with_logprobs_has_one_sync_and_copies_the_logits(folder, answer):
    with on_npu(folder) as server:
        assert greedy(server, PROMPT, STEPS, {}) == answer
        trace = server.trace.read()
    assert len(lines(trace, "sync")) == STEPS
    assert [int(line[2]) for line in lines(trace, "copy", "to_host")] == [
        2 * MODEL.config["vocab_size"]
    ] * STEPS


@pytest.mark.parametrize(
    ("flags", "graphs"), [((), 3), (("--cuda-graph-max-bs", 2), 2), (("--disable-cuda-graph",), 0)], ids=str
)
def test_a_graph_is_captured_for_each_batch_size(folder, answer, flags, graphs):
    with on_npu(folder, *flags) as server:
        for _ in range(2):
            replies = generate_together(server, [PROMPT] * 3, [STEPS, 2 * STEPS, 3 * STEPS])
            assert [reply["output_ids"][:STEPS] for reply in replies] == [answer] * 3
        trace = server.trace.read()
    assert trace.count(["launch", "aclnnFusedInferAttentionScoreV4", "captured"]) == graphs * LAYERS
    assert bool(lines(trace, "replay")) == bool(graphs)


@pytest.mark.parametrize("case", [Case("gpt_oss-sinks", "A2"), Case("mistral-layer-types", "950")], ids=str)
def test_replays_give_the_same_answers_in_traffic(tmp_path, case):
    """Requests share a page, cross pages, are prefilled in chunks, end apart, and overflow the pool."""
    text = case.model.prompt()
    prompts = [text[:135] + text[200:210], text[:135] + text[220:240], text[:100], text[150:260]]
    counts = [150, 130, 170, 40]
    with case.serve(tmp_path, "--disable-cuda-graph", "--disable-radix-cache") as server:
        alone = [greedy(server, prompt, count) for prompt, count in zip(prompts, counts, strict=True)]

    sizes = ("--max-total-tokens", 640, "--chunked-prefill-size", 48, "--threads", 1, "--audit-kv-pool")
    with case.serve(tmp_path, sizes=sizes) as server:
        replies = generate_together(server, prompts, counts)
        assert [reply["output_ids"] for reply in replies] == alone
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        assert any(reply["meta_info"]["cached_tokens"] >= 128 for reply in replies)
        assert len(lines(server.trace.read(), "replay")) > max(counts) / 2

        reply = server.generate(prompts[0], {}, max_new_tokens=counts[0], **GREEDY)
        assert reply["output_ids"] == alone[0]
    with on_cpu(tmp_path) as oracle:
        expected = score(oracle, prompts[0] + alone[0])[-counts[0] :]
    assert gap([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]], expected) <= BOUND


# ---- Choosing a card, and sizing its pool ----


def test_mem_fraction_static_sizes_the_pool(folder):
    memory, token_bytes = 256 << 20, LAYERS * 2 * 2 * 32 * 2  # two planes of two heads, padded to 32
    tokens = []
    for fraction in (0.2, 0.4):
        with on_npu(folder, "--mem-fraction-static", fraction, sizes=SMALL[2:4], memory=memory) as server:
            tokens.append(server.call("/server_info")["max_total_num_tokens"])
    assert tokens[1] * token_bytes < 0.4 * memory
    assert tokens[1] - tokens[0] == pytest.approx(0.2 * memory / token_bytes, abs=128)


def test_the_card_is_detected_and_chosen(folder):
    result = generate(folder, *SMALL, "--base-gpu-id", 5)
    assert result.returncode == 0 and "Ascend910B3, card 5" in result.stderr
    assert "the visible cards are 0 to 7" in failure(generate(folder, "--base-gpu-id", 8))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"cards": 0}, "CANN found no card .* aclrtGetDeviceCount failed with error 207004: ."),
        ({"chip": "Ascend310P3"}, "card 0 is Ascend310P3, but Updraft runs on"),
        ({"chip": "Ascend910B"}, "card 0 is Ascend910B, but Updraft runs on"),
        ({"fault": "aclrtSetDevice:refuse"}, f"cannot use card 0: aclrtSetDevice failed .*{REFUSED}"),
        ({"hide": "aclrtMalloc"}, "lacks aclrtMalloc"),
    ],
    ids=["no card", "310P", "first 910", "busy card", "broken install"],
)
def test_a_card_that_cannot_be_used(folder, variables, words):
    assert re.search(words, failure(generate(folder, "--device", "npu", **variables)))
    detected = generate(folder, *SMALL, **variables)
    assert detected.returncode == 0 and re.search(f"not using --device npu: .*{words}", detected.stderr)


def test_no_cann(folder):
    arguments = ["generate", "--model-path", folder, "--prompt", "a", "--max-new-tokens", 1]
    environment = {"ASCEND_HOME_PATH": str(folder)}
    line = failure(run(*arguments, "--device", "npu", env=environment))
    assert "CANN was not found" in line and "set_env.sh" in line
    detected = run(*arguments, env=environment)
    assert detected.returncode == 0 and "npu" not in detected.stderr


@pytest.mark.parametrize("calls_left", [0, 30, 150])
def test_out_of_memory_at_load(folder, tmp_path, start_up, calls_left):
    fault = f"aclrtMalloc:refuse:{start_up['aclrtMalloc'] - calls_left}"
    line = failure(generate(folder, "--device", "npu", *SMALL, fault=fault, counts=tmp_path / "counts"))
    assert re.search(f"out of device memory: aclrtMalloc failed with error 207001: .*{REFUSED}", line)
    assert_clean(read_counts(tmp_path / "counts"))


def test_a_pool_that_the_card_cannot_hold(folder):
    line = failure(generate(folder, "--device", "npu", "--max-total-tokens", 1 << 22))
    assert "out of memory" in line and "--max-total-tokens" in line


# ---- Failures in a step ----


def refusing_once(folder, start_up, symbol, call, **options):
    return on_npu(folder, fault=f"{symbol}:refuse-once:{start_up[symbol] + call}", **options)


@pytest.mark.parametrize(
    ("symbol", "call"),
    [
        ("aclrtMalloc", 1),
        ("aclrtMalloc", 2),  # of a workspace, between an operator's phases
        ("aclrtMallocHost", 1),
        ("aclnnGroupedMatmulV5", 3),  # in the prefill, after some keys were stored
        ("aclnnArgMax", 6),  # after a replay, with a step before it and one behind
        ("aclrtMemcpyAsync", 40),
        ("aclrtRecordEvent", 2),
    ],
)
def test_a_refusal_fails_its_request_and_the_next_is_right(folder, start_up, answer, symbol, call):
    with refusing_once(folder, start_up, symbol, call) as server:
        message = refusal(server, "/generate", REQUEST, 500)
        assert re.search(f"{symbol} failed with error .*{REFUSED}", message)
        assert ("out of" in message) == symbol.startswith("aclrtMalloc")
        assert greedy(server, PROMPT, STEPS) == answer
        server.call("/health")


@pytest.mark.parametrize(
    ("symbol", "call"),
    [
        ("aclmdlRICaptureBegin", 1),
        ("aclrtCreateEventWithFlag", 2),
        ("aclmdlRICaptureTaskGrpBegin", 2),
        ("aclmdlRICaptureTaskGrpEnd", 2),
        ("aclnnGroupedMatmulV5", 4 * LAYERS + 3),  # in the capture
        ("aclmdlRICaptureEnd", 1),
        ("aclmdlRICaptureTaskUpdateBegin", 2 * LAYERS + 2),  # between two updates, with a replay in flight
        ("aclnnFusedInferAttentionScoreV4", 5 * LAYERS + 2),
        ("aclmdlRICaptureTaskUpdateEnd", 2 * LAYERS + 2),
        ("aclrtStreamWaitEvent", LAYERS + 3),
        ("aclrtResetEvent", LAYERS + 3),
        ("aclmdlRIExecuteAsync", 3),
    ],
)
def test_a_graph_that_fails_costs_no_request(folder, start_up, answer, symbol, call):
    empty_update = "Attention" in symbol  # which breaks a rule, but has to be ended
    with refusing_once(folder, start_up, symbol, call, violations=empty_update) as server:
        assert [greedy(server, PROMPT, STEPS) for _ in range(2)] == [answer] * 2
        assert len(re.findall(f"without graphs: {symbol} failed", server.log())) == 1


def test_graphs_stay_in_use_when_there_is_no_room_for_another(folder, start_up, answer):
    with refusing_once(folder, start_up, "aclmdlRICaptureEnd", 2) as server:
        assert greedy(server, PROMPT, STEPS) == answer
        assert [reply["output_ids"] for reply in generate_together(server, [PROMPT] * 2, [STEPS] * 2)] == [
            answer
        ] * 2
        assert "no more decode steps are captured" in server.log()
        server.trace.read()
        assert greedy(server, PROMPT, STEPS) == answer
        assert lines(server.trace.read(), "replay")


def test_a_sync_that_fails_with_work_still_queued_ends_service_cleanly(folder, start_up):
    with refusing_once(folder, start_up, "aclrtSynchronizeEventWithTimeout", 5) as server:
        for _ in range(2):
            assert "aclrtSynchronizeEventWithTimeout failed" in refusal(server, "/generate", REQUEST, 503)


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_fault_fails_every_request_and_the_health_check(folder, start_up, logprobs):
    sampling = {"max_new_tokens": 200, **GREEDY}
    request = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": logprobs}
    fault = f"aclnnSwiGlu:fault:{start_up['aclnnSwiGlu'] + 60 * LAYERS}"
    with on_npu(folder, fault=fault) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        server.call("/health")
        messages = list(pool.map(lambda _: refusal(server, "/generate", request, 503), range(3)))
        for message in [*messages, refusal(server, "/generate", request, 503), server.log()]:
            assert re.search(f"card 0 has faulted.* error 507015: .*aclnnSwiGlu, {REFUSED}", message)
        wait_for_load(server, 0)
        for path in ("/health", "/ready"):
            assert "faulted" in refusal(server, path, status=503)
