"""What flags do, where no test of their feature shows it. Many change no reply, by design, so a test that
only compares replies would pass if they were ignored."""

import contextlib
import json
import os
import pathlib
import re

import constant_model
import pytest
from ascend_kit import double, on_npu
from harness import ROOT, failure, run, serve
from image_kit import write_model
from mock_hub import Hub, running
from rank_kit import launching, needs_mpi
from serving import ENDLESS, LONG, load_of, parse_events, post, read_response, wait_for_load, wait_until
from test_ascend_ranks import DEEPEP
from test_cli import commands, flag_groups
from test_server_metrics import values
from test_speculation import FIXED, SEED, tree, write
from tiny_models import MODELS

ONE_THREAD = ("--threads", 1)
PROMPT = list(range(10, 110))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return constant_model.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return MODELS["qwen2_moe-shared"].write(tmp_path_factory.mktemp("moe"))


def test_some_test_names_every_flag_that_is_applied():
    about_parsing = {"test_settings.c", "test_completion.py"}
    sources = (path for path in (ROOT / "tests").rglob("*") if path.suffix in (".c", ".py"))
    text = "".join(path.read_text() for path in sources if path.name not in about_parsing)
    words = set(re.findall(r"[a-z][\w-]*", text))
    groups = (group for command in commands() for group in flag_groups(command))
    applied = {
        flag[0] for title, flags in groups if not title.startswith(("Inert", "Refused")) for flag in flags
    }
    assert [flag for flag in applied if words.isdisjoint(re.findall(r"--([\w-]+)", flag))] == []


# ---- The model and its memory ----


def test_a_revision_is_downloaded_to_the_folder_that_is_named(model, tmp_path):
    with running(Hub("org/tiny")) as hub:
        hub.publish({"config.json": b"{}"})
        commit = hub.publish({path.name: path.read_bytes() for path in model.iterdir()}, "v2")
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        flags = ("--revision", "v2", "--download-dir", tmp_path / "mine", *ONE_THREAD)
        result = run(
            "generate", "org/tiny", "--prompt", "a", "--max-tokens", 3, "--top-k", 1, *flags, env=env
        )
    assert result.stdout == "aaa", result.stderr
    assert [path.name for path in tmp_path.glob("mine/*/snapshots/*")] == [commit]


def test_dtype_sets_the_size_of_the_weights(model):
    sizes = []
    for dtype in ["float32", "bfloat16", "half"]:
        with serve(model, "--dtype", dtype, *ONE_THREAD) as server:
            sizes += server.call("/server_info")["rank_weight_bytes"]
    assert sizes[1] == sizes[2] == pytest.approx(sizes[0] / 2, rel=0.02)


def test_mem_fraction_static_and_the_type_of_the_cache_size_the_pool(model):
    for fraction, dtype, token_bytes in [
        (0.04, "float16", 128),
        (0.08, "float32", 256),
        (0.08, "fp8_e4m3", 64),
    ]:
        flags = ("--mem-fraction-static", fraction, "--kv-cache-dtype", dtype, "--context-length", "4Mi")
        with serve(model, *flags, *ONE_THREAD) as server:
            tokens = server.call("/server_info")["max_total_num_tokens"]
            available = 1e6 * int(re.search(r"of (\d+) MB available", server.log())[1])
        assert (
            0.75 * min(fraction * available, token_bytes << 30) < tokens * token_bytes < fraction * available
        )
    assert "--mem-fraction-static 1e-09 allows" in failure(
        run("serve", model, "--port", 0, "--mem-frac", 1e-9)
    )


@pytest.mark.parametrize(("size", "held"), [(1, 112), (48, 144), (256, 256)])
def test_the_cache_holds_whole_pages(model, size, held):
    with serve(model, "--page-size", size, "--enable-metrics", *ONE_THREAD) as server:
        server.generate(PROMPT, max_new_tokens=1)
        wait_for_load(server, running=0)
        assert values(server)["kv_evictable_tokens"] == held


def test_threads(model):
    counts = []
    for threads in [1, 4]:
        with serve(model, "--threads", threads) as server:
            counts.append(len(os.listdir(f"/proc/{server.process.pid}/task")))
    assert counts[1] - counts[0] == 3


# ---- Scheduling ----


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        (("--chunked-prefill-size", 16), 7),
        (("--chunked-prefill-size", -1), 1),
        (("--chunked-prefill-size", -1, "--max-prefill-tokens", 40), 3),
        (("--chunked-prefill-size", 40, "--max-prefill-tokens", 20), 5),
    ],
    ids=str,
)
def test_a_prompt_takes_a_step_for_each_chunk(model, flags, steps):
    with serve(model, *flags, "--enable-metrics", *ONE_THREAD) as server:
        server.generate(PROMPT, max_new_tokens=1)
        wait_for_load(server, running=0)
        assert values(server)["steps_total"] == steps


@pytest.mark.parametrize(("flags", "cached"), [((), 99), (("--disable-radix-cache",), 0)], ids=str)
def test_the_prefix_cache_can_be_turned_off(model, flags, cached):
    with serve(model, *flags, *ONE_THREAD) as server:
        replies = [server.generate(PROMPT, max_new_tokens=1) for _ in range(2)]
    assert replies[1]["meta_info"]["cached_tokens"] == cached


@pytest.mark.parametrize(("policy", "left_waiting"), [("fcfs", "warm"), ("lpm", "cold")])
def test_the_policy_chooses_who_starts(model, policy, left_waiting):
    flags = ("--schedule-policy", policy, "--max-running-requests", 1, *ONE_THREAD)
    with serve(model, *flags) as server, contextlib.ExitStack() as stack:
        server.generate(PROMPT, max_new_tokens=1)
        blocker = stack.enter_context(post(server, "/generate", LONG))
        wait_for_load(server, running=1)
        clients = {}
        for rid, prompt in [("cold", PROMPT[::-1]), ("warm", PROMPT)]:
            body = {"input_ids": prompt, "rid": rid, "sampling_params": {"max_new_tokens": None}}
            clients[rid] = stack.enter_context(post(server, "/generate", body))
            wait_for_load(server, running=1, waiting=len(clients))
        blocker.close()
        wait_for_load(server, running=1, waiting=1)
        wait_until(lambda: load_of(server)["num_used_tokens"] > 2 * len(PROMPT))
        server.call("/abort_request", {"rid": left_waiting})
        assert json.load(read_response(clients[left_waiting]))["meta_info"]["completion_tokens"] == 0


# ---- Sampling and text ----


def test_random_seed_repeats_the_requests_that_bring_none(model):
    def texts(seed):
        with serve(model, "--random-seed", seed, *ONE_THREAD) as server:
            return [server.generate("a", max_new_tokens=30)["text"] for _ in range(2)]

    first = texts(5)
    assert texts(5) == first and len({*first, *texts(6), *texts(-1), *texts(-1)}) == 8


@pytest.mark.parametrize(("source", "drawn"), [("model", "ab"), ("openai", "abcd")])
def test_where_chat_takes_its_sampling_defaults(tmp_path, source, drawn):
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "seed": 1}
    with serve(constant_model.write(tmp_path), "--sampling-defaults", source, *ONE_THREAD) as server:
        assert set(server.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]) == set(
            drawn
        )


def test_stream_interval_holds_tokens_back_unless_a_request_has_its_own(model):
    flags = ("--stream-interval", "1M", "--incremental-streaming-output", *ONE_THREAD)
    with serve(model, *flags) as server:
        with post(server, "/generate", LONG | {"stream": True}) as client:
            wait_until(lambda: load_of(server)["num_used_tokens"] > 100)
            server.call("/abort_request", {"abort_all": True})
            assert len(parse_events(read_response(client).read().decode())) == 1
        eager = LONG | {"stream": True, "sampling_params": ENDLESS | {"stream_interval": 2}}
        with post(server, "/generate", eager) as client:
            assert json.loads(read_response(client).readline().removeprefix(b"data:"))["output_ids"]


def test_log_level(model):
    def levels(level):
        flags = ("--prompt", "a", "--max-tokens", 1, "--context-length", "1Mi", "--log-level", level)
        return run("generate", model, *flags, *ONE_THREAD).stderr

    info, warning = levels("info"), levels("warning")
    assert "loaded" in info and "loaded" not in warning
    assert "beyond the model's own" in warning and levels("error") == ""


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (("--constrained-json-max-whitespace-cnt", 2), "[  null,  null  ]"),
        (("--constrained-json-disable-any-whitespace",), "[null,null]"),
    ],
    ids=str,
)
def test_whitespace_in_json(model, flags, text):
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    with serve(model, *flags, *ONE_THREAD) as server:
        assert server.generate("a", json_schema=schema, temperature=0, logit_bias={32: 99})["text"] == text


def test_generate_takes_a_structural_tag_and_a_schema_in_a_file(model, tmp_path):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "hi"}}
    (tmp_path / "schema.json").write_text('{"const": 7}')
    command = ("generate", model, "--prompt", "a", *ONE_THREAD)
    assert run(*command, "--structural-tag", json.dumps(tag)).stdout == "hi"
    assert run(*command, "--json-schema-file", tmp_path / "schema.json").stdout == "7"


# ---- Drafts ----


@pytest.mark.parametrize(("steps", "top_k", "tokens"), [(2, 1, 3), (5, 1, 6), (2, 3, 5), (2, 3, 12)])
def test_the_tree_has_the_size_and_the_depth_that_flags_give(tmp_path, steps, top_k, tokens):
    target, flags = write(tmp_path, "STANDALONE")
    with serve(target, *flags, *tree(steps, top_k, tokens), FIXED, *ONE_THREAD) as server:
        meta = server.generate(SEED, max_new_tokens=150, temperature=0, ignore_eos=True)["meta_info"]
    assert len(meta["spec_correct_drafts_histogram"]) - 1 == steps
    assert meta["spec_accept_rate"] == pytest.approx(
        meta["spec_num_correct_drafts"] / meta["spec_num_proposed_drafts"]
    )
    assert meta["spec_num_proposed_drafts"] / meta["spec_verify_ct"] == pytest.approx(tokens - 1, rel=0.05)


# The reply is "abcd", and only the "c" can be guessed.
@pytest.mark.parametrize(
    ("prompt", "flag", "wrong", "right"),
    [
        ("1abc2abc3abx4", "--speculative-ngram-match-type", "BFS", "PROB"),
        ("1bc2", "--speculative-ngram-min-match-window-size", 2, 1),
        ("xyzabc1abx2abx3xyz", "--speculative-ngram-max-trie-depth", 1, 18),
        ("abc" + "z" * 300, "--speculative-ngram-capacity", 1, "1M"),
        ("1abc2abx3", "--speculative-ngram-min-bfs-breadth", 1, 3),
        ("xyabc1xyabx2xy", "--speculative-ngram-max-bfs-breadth", 1, 10),
    ],
    ids=lambda value: value if str(value).startswith("--") else "",
)
def test_what_ngrams_guess(model, prompt, flag, wrong, right):
    nodes = 4 if "breadth" in flag else 2
    drafts = ("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", nodes, FIXED)
    accepted = []
    for value in [wrong, right]:
        with serve(model, *drafts, flag, value, *ONE_THREAD) as server:
            reply = server.generate(
                prompt, max_new_tokens=4, temperature=0, frequency_penalty=2, presence_penalty=2
            )
        assert reply["text"] == "abcd"
        accepted.append(reply["meta_info"]["spec_num_correct_drafts"])
    assert accepted == [0, 1]


# ---- Ranks ----


@needs_mpi
def test_a_micro_batch_bounds_the_running_requests(moe):
    with serve(moe, "--pp-size", 2, "--pp-max-micro-batch-size", 3, *ONE_THREAD) as server:
        assert server.call("/v1/loads")["loads"][0]["max_running_requests"] == 6


@needs_mpi
def test_every_rank_has_the_image_encoder_only_if_asked(tmp_path_factory):
    folder, weights = write_model("qwen3_vl", tmp_path_factory), []
    for flags in [(), ("--mm-enable-dp-encoder",)]:
        with serve(folder, "--tp-size", 2, *flags, *ONE_THREAD) as server:
            weights.append(server.call("/server_info")["rank_weight_bytes"])
    (first, second), shared = weights
    assert shared[0] == first and shared[1] > second + 0.9 * (first - second) > second


@needs_mpi
@pytest.mark.parametrize(
    ("flags", "env"), [(("--disable-cpu-binding",), {}), ((), {"SGLANG_SET_CPU_AFFINITY": "0"})], ids=str
)
def test_ranks_may_be_left_unbound(model, flags, env):
    """test_ranks_failure.py shows that they are otherwise bound."""
    with launching() as launch:
        launch.serve(model, "--tp-size", 2, *flags, *ONE_THREAD, env=env)
        assert os.sched_getaffinity(launch.rank(1)) == os.sched_getaffinity(0)


@needs_mpi
def test_each_rank_takes_its_own_numa_node(model):
    nodes = pathlib.Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}").glob("node[0-9]*")
    here = next((path.name.removeprefix("node") for path in nodes), 0)
    message = failure(run("generate", model, "--prompt", "a", "--tp-size", 2, "--numa-node", here, 1023))
    assert message.startswith("updraft: rank 1: --numa-node is 1023")


@needs_mpi
def test_cards_are_a_step_apart(moe):
    flags = ("--device", "npu", "--tp-size", 2, "--base-gpu-id", 1, "--gpu-id-step", 7, *ONE_THREAD)
    message = failure(run("generate", moe, "--prompt", "a", *flags, env=double()))
    assert "rank 1" in message and "card 8" in message


def test_the_reference_of_perplexity_may_be_on_another_device(moe):
    def divergence(*flags):
        options = ("--json", "--reference", moe, "--device", "cpu", *flags, *ONE_THREAD)
        return json.loads(run("perplexity", moe, *options, input="A tip.", env=double()).stdout)[
            "kl_divergence"
        ]

    assert divergence() == 0 < divergence("--reference-device", "npu") < 0.01


@needs_mpi
@pytest.mark.parametrize(
    ("plain", "overlapped"),
    [("normal", "normal --enable-single-batch-overlap"), ("auto --deepep-max-dispatch-tokens 1", "auto")],
)
def test_exchanges_run_beside_other_work(moe, plain, overlapped):
    """On a card that takes a second stream. A low-latency dispatch has one too, while its tokens fit."""
    waits = []
    for flags in [plain, overlapped]:
        with on_npu(moe, *f"--tp 2 --disable-cuda-graph {DEEPEP} {flags}".split()) as server:
            server.generate(PROMPT[:4], n=4, max_new_tokens=8, ignore_eos=True)
        waits.append(server.counts["aclrtStreamWaitEvent"])
    assert waits[1] > 2 * waits[0], waits
