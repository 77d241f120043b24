"""Drafts change nothing but the number of rounds. A miswired draft still gives the right text, so the tests
assert acceptance too, with drafts that are right only if they are wired correctly."""

import json
import re

import pytest
from ascend_kit import on_npu
from card_kit import GREEDY, assert_all_on_the_device
from harness import failure, run, serve
from serving import stream
from tiny_drafts import ACCURATE, HEADS
from tiny_models import byte_tokenizer
from tiny_register import continuation

FIXED = "--speculative-fixed-tree"
SCORES = {"logprob_start_len": 0, "top_logprobs_num": 2}
COMPARED = ["input_token_logprobs", "output_token_logprobs", "output_top_logprobs", "finish_reason"]
SEED = [17, 200, 93, 141, 6]
ALGORITHMS = [*ACCURATE, "NGRAM"]


def tree(steps, top_k, tokens):
    return (
        "--speculative-num-steps",
        steps,
        "--speculative-eagle-topk",
        top_k,
        "--speculative-num-draft-tokens",
        tokens,
    )


CHAIN, TREE = tree(3, 1, 4), tree(3, 2, 11)


def write(folder, algorithm):
    """The target, and the flags of its draft."""
    target, flags = ACCURATE.get(algorithm, ACCURATE["EAGLE"]).write_pair(folder)
    return target, ("--speculative-algorithm", "NGRAM") if algorithm == "NGRAM" else flags


def write_byte_tokenizer(folder):
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))


def prompt_for(algorithm, seed=SEED, count=150):
    """N-grams need to have seen the reply."""
    return seed + continuation(seed, count) + seed if algorithm == "NGRAM" else seed


def per_round(reply):
    info = reply["meta_info"]
    histogram = info["spec_correct_drafts_histogram"]
    assert sum(histogram) == info["spec_verify_ct"]
    assert sum(i * count for i, count in enumerate(histogram)) == info["spec_num_correct_drafts"]
    assert 1 + info["spec_verify_ct"] + info["spec_num_correct_drafts"] == info["completion_tokens"]
    assert info["spec_accept_length"] == pytest.approx(info["completion_tokens"] / info["spec_verify_ct"])
    return 1 + info["spec_num_correct_drafts"] / info["spec_verify_ct"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_chains_are_accepted_and_trees_more_so(tmp_path, algorithm):
    target, flags = write(tmp_path, algorithm)
    lengths = []
    for shape in (CHAIN, TREE):
        with serve(target, *flags, *shape, FIXED, "--chunked-prefill-size", 3, "--threads", 1) as server:
            reply = server.generate(prompt_for(algorithm), max_new_tokens=150, **GREEDY)
        assert reply["output_ids"] == continuation(SEED, 150)
        lengths.append(per_round(reply))
    assert 3 < lengths[0] < lengths[1], lengths


def workload(algorithm):
    """Prompts that share starts and outgrow a small pool together, with every kind of sampling and ending."""
    first = prompt_for(algorithm, count=130)
    reply = continuation(SEED, 60)
    prompts = [
        first,
        [*first, *reply[:21]],
        [*first, *reply[:9], 5],
        prompt_for(algorithm, [1, 2, 3], 30),
    ] * 2
    kinds = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 2, "top_k": 3, "top_p": 0.9},
        {"temperature": 0, "frequency_penalty": 2, "repetition_penalty": 1.5},
        {"temperature": 0, "stop_token_ids": [reply[30]], "ignore_eos": False},
        {"temperature": 1.5, "min_p": 0.02, "presence_penalty": 2},
        {"temperature": 0, "max_new_tokens": 6},
        {"temperature": 1, "logit_bias": {"7": 12}},
    ]
    sampling = [
        {"max_new_tokens": 130, "sampling_seed": i, "ignore_eos": True} | kind for i, kind in enumerate(kinds)
    ]
    return {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 2}


def answers(replies):
    return [
        [reply["output_ids"], reply["text"], *(reply["meta_info"][key] for key in COMPARED)]
        for reply in replies
    ]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_same_answer_in_a_tight_pool_with_cache_hits(tmp_path, algorithm):
    target, flags = write(tmp_path, algorithm)
    with serve(target, "--max-running-requests", 1, "--disable-radix-cache", "--threads", 1) as server:
        expected = answers(server.call("/generate", workload(algorithm)))
    for more in [(*TREE, FIXED, "--page-size", 32), (*CHAIN, "--disable-overlap-schedule")]:
        tight = ("--max-total-tokens", 448, "--chunked-prefill-size", 7, "--audit-kv-pool", "--threads", 1)
        with serve(target, *flags, *more, *tight) as server:
            replies = server.call("/generate", workload(algorithm)) + server.call(
                "/generate", workload(algorithm)
            )
        assert answers(replies) == expected * 2
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        assert any(reply["meta_info"]["cached_tokens"] for reply in replies)
        if FIXED in more:
            assert min(per_round(replies[0]), per_round(replies[9])) > 2.5


@pytest.mark.parametrize("algorithm", ["", *ALGORITHMS])
def test_same_answer_under_a_grammar(tmp_path, algorithm):
    """Free bytes, which a drafter can guess, alternate with forced runs, which it cannot."""
    target, flags = write(tmp_path, algorithm)
    write_byte_tokenizer(target)
    body = workload(algorithm)
    for sampling in body["sampling_params"]:
        sampling |= {"regex": "([^;]{6};forced text)+", "stop_token_ids": [0], "ignore_eos": True}
    with serve(target, "--disable-jump-forward", "--max-running-requests", 1, "--threads", 1) as server:
        expected = answers(server.call("/generate", body))
    tight = ("--max-total-tokens", 448, "--chunked-prefill-size", 7, "--audit-kv-pool", "--threads", 1)
    with serve(target, *((*flags, *TREE) if algorithm else ()), FIXED, *tight) as server:
        replies = server.call("/generate", body)
    assert answers(replies) == expected
    assert re.match("([^;]{6};forced text){3}", replies[0]["text"])
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    assert per_round(replies[0]) > 1.3


@pytest.mark.parametrize("name", ["eagle3-angelslim-stale", "eagle3-speculators-qwen3", "eagle-original"])
def test_random_heads_change_nothing_on_moe_and_quantized_targets(tmp_path, name):
    target, flags = HEADS[name].write_pair(tmp_path)
    common = ("--quantization", "w8a8_int8", "--threads", 1)
    replies = []
    for more in [(), (*flags, *tree(3, 8, 30), FIXED)]:
        with serve(target, *common, *more) as server:
            replies.append(
                server.generate(
                    HEADS[name].prompt(), SCORES, max_new_tokens=40, sampling_seed=1, ignore_eos=True
                )
            )
    assert answers(replies[:1]) == answers(replies[1:])
    assert replies[1]["meta_info"]["spec_num_proposed_drafts"] > 29 * 20


def test_a_stop_inside_an_accepted_run_ends_it_there(tmp_path):
    target, flags = write(tmp_path, "EAGLE3")
    tokens = continuation(SEED, 40)
    printable = [i for i in range(3, 30) if 32 < tokens[i] < 127 and tokens[i] not in tokens[:i]]
    bodies = [
        {
            "input_ids": SEED,
            "stream": True,
            "sampling_params": GREEDY | {"stop": chr(tokens[i]), "max_new_tokens": i + 3},
        }
        for i in printable
    ]
    endings = []
    for more in [(), (*flags, *tree(6, 1, 7), FIXED)]:
        with serve(target, *more, "--threads", 1) as server:
            events = [stream(server, "/generate", body)[-1] for body in bodies]
        endings.append(
            [(event["text"], event["output_ids"], event["meta_info"]["finish_reason"]) for event in events]
        )
    assert endings[0] == endings[1]
    assert [len(ids) for _, ids, _ in endings[1]] == [i + 1 for i in printable]
    assert any(
        1 + event["meta_info"]["spec_verify_ct"] + event["meta_info"]["spec_num_correct_drafts"]
        > len(event["output_ids"])
        for event in events
    )


def test_a_draft_that_is_never_right_is_soon_left_out(tmp_path):
    head = HEADS["eagle3-speculators"]
    target, flags = head.write_pair(tmp_path)
    with serve(target, *flags, *TREE, "--threads", 1) as server:
        info = server.generate(head.prompt(), max_new_tokens=300, sampling_seed=1, ignore_eos=True)[
            "meta_info"
        ]
    assert info["spec_num_proposed_drafts"] < 10 * info["spec_verify_ct"] / 4


def test_a_small_model_stops_drafting_at_its_own_context(tmp_path):
    target, flags = write(tmp_path, "STANDALONE")
    config = tmp_path / "draft/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 48}))
    with serve(target, *flags, FIXED, "--threads", 1) as server:
        reply = server.generate(SEED, max_new_tokens=100, **GREEDY)
    assert reply["output_ids"] == continuation(SEED, 100)
    assert 20 < reply["meta_info"]["spec_num_correct_drafts"] < 48


def test_acceptance_is_reported_and_a_flush_forgets_the_text(tmp_path):
    target, flags = write(tmp_path, "NGRAM")
    with serve(target, *flags, FIXED, "--enable-metrics", "--threads", 1) as server:
        assert "avg_spec_accept_length" not in server.call("/server_info")["internal_states"][0]
        first, again = (server.generate(SEED, max_new_tokens=40, **GREEDY) for _ in range(2))
        salted = server.call(
            "/generate",
            {"input_ids": SEED, "cache_salt": "other", "sampling_params": GREEDY | {"max_new_tokens": 40}},
        )
        server.open("/flush_cache", {}).close()
        flushed = server.generate(SEED, max_new_tokens=40, **GREEDY)
        average = server.call("/server_info")["internal_states"][0]["avg_spec_accept_length"]
        metrics = server.open("/metrics").read().decode()
    assert per_round(first) == per_round(salted) == per_round(flushed) < 2 < per_round(again)
    rounds = sum(reply["meta_info"]["spec_verify_ct"] for reply in (first, again, salted, flushed))
    assert average == pytest.approx(4 * 39 / rounds)
    assert float(re.search(r"^sglang:spec_accept_length\S+ (.*)", metrics, re.M)[1]) == pytest.approx(average)
    assert float(re.search(r"^sglang:spec_verify_calls_total\S+ (.*)", metrics, re.M)[1]) == rounds


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ("EAGLE3", "--speculative-draft-model-path", "d", *tree(2, 2, 8)),
            "is 8, but 2 steps at --speculative-eagle-topk 2 make 7 at most",
        ),
        (("eagle",), "--speculative-algorithm EAGLE needs --speculative-draft-model-path"),
        (
            ("NGRAM", "--speculative-draft-model-path", "d"),
            "needs --speculative-algorithm EAGLE, EAGLE3 or STANDALONE",
        ),
        (
            ("NGRAM", "--speculative-ngram-min-bfs-breadth", 11),
            "is 11, above --speculative-ngram-max-bfs-breadth 10",
        ),
        (
            ("NGRAM", "--speculative-accept-threshold-acc", 0.5),
            "--speculative-accept-threshold-acc is refused",
        ),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    assert message in failure(run("serve", "model", "--speculative-algorithm", *flags))


# ---- On the CANN double ----


def test_head_size_80_drafts_for_head_size_128_with_sglangs_flags(tmp_path):
    target, flags = write(tmp_path, "EAGLE3")
    launch = (
        "--attention-backend",
        "ascend",
        "--dp-size",
        1,
        "--mem-fraction-static",
        0.7,
        "--disable-cuda-graph",
    )
    with on_npu(target, *launch, *flags, *CHAIN, sizes=()) as server:
        assert_all_on_the_device(server)
        reply = server.generate(SEED, max_new_tokens=60, **GREEDY)
    assert reply["output_ids"] == continuation(SEED, 60)
    assert reply["meta_info"]["spec_num_correct_drafts"] > 0


@pytest.mark.parametrize(
    ("algorithm", "shape", "card"),
    [
        ("EAGLE3", CHAIN, {}),
        ("EAGLE3", TREE, {"chip": "950"}),
        ("EAGLE", TREE, {"hide": "starred", "old_layout": True}),
        ("STANDALONE", TREE, {"chip": "A3"}),
        ("NGRAM", TREE, {}),
    ],
)
def test_rounds_cross_a_page_on_the_npu(tmp_path, algorithm, shape, card):
    target, flags = write(tmp_path, algorithm)
    seeds = [SEED + continuation(SEED, 100), [9, 8, 7]]
    prompts = [prompt_for(algorithm, seed, 40) for seed in seeds]
    with on_npu(target, *flags, *shape, FIXED, **card) as server:
        assert_all_on_the_device(server)
        replies = server.call(
            "/generate", {"input_ids": prompts, "sampling_params": GREEDY | {"max_new_tokens": 40}}
        )
        scored = server.generate(prompts[0], {}, max_new_tokens=40, **GREEDY)
    for seed, reply in zip([*seeds, seeds[0]], [*replies, scored], strict=True):
        assert reply["output_ids"] == continuation(seed, 40)
        assert per_round(reply) > 2.5


def test_forced_text_beside_tokens_that_stay_on_the_npu(tmp_path):
    """The plain request outlives the other, so steps with logits give way to steps that chain their picks."""
    target, _ = write(tmp_path, "NGRAM")
    write_byte_tokenizer(target)
    constrained = {"regex": "([a-z]{2};forced text){3}", "stop_token_ids": [0], "temperature": 0}
    body = {"input_ids": [SEED + continuation(SEED, 110), SEED]}
    body["sampling_params"] = [constrained, GREEDY | {"max_new_tokens": 40}]
    with on_npu(target) as server:
        assert_all_on_the_device(server)
        forced, plain = server.call("/generate", body)
    assert re.fullmatch(constrained["regex"], forced["text"]) and per_round(forced) > 2
    assert plain["output_ids"] == continuation(SEED, 40)
