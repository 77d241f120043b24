"""Aborts, priorities, the prefix cache, a small pool and failures, as a client sees them."""

import contextlib
import json
import socket

import pytest
from harness import failure, run, serve
from serving import (
    DUMMY,
    ENDLESS,
    LONG,
    SHORT,
    load_of,
    parse_events,
    post,
    read_response,
    refusal,
    scripted_model,
    stream,
    tiny_model,
    wait_for_load,
    wait_until,
)

# Its prefill would take minutes.
HUGE_PROMPT = [3 + i * i % 251 for i in range(250_000)]
PROMPT = HUGE_PROMPT[:100]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), None, vocab_size=256, num_hidden_layers=2)


@pytest.fixture(scope="module")
def shared_server(model):
    flags = ["--max-running-requests", 1, "--chunked-prefill-size", 16, "--enable-priority-scheduling"]
    with serve(model, *DUMMY, *flags, "--enable-cache-report", "--log-requests") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Idle, and with an empty cache."""
    shared_server.call("/flush_cache?timeout=60")
    return shared_server


def ask(server, prompt, tokens=8, seed=1):
    """A sampled reply's tokens with their logprobs, and its meta_info."""
    meta = server.generate(prompt, {}, max_new_tokens=tokens, sampling_seed=seed, ignore_eos=True)[
        "meta_info"
    ]
    return meta["output_token_logprobs"], meta


# ---- Aborts ----


@pytest.mark.parametrize("stage", ["queued", "prefill", "decoding"])
@pytest.mark.parametrize("how", ["disconnect", "abort_request"])
def test_an_ended_request_frees_its_pages_and_spoils_nothing(server, stage, how):
    cold, _ = ask(server, PROMPT)
    server.call("/flush_cache")
    prompt = HUGE_PROMPT if stage == "prefill" else PROMPT
    body = {
        "input_ids": prompt,
        "sampling_params": ENDLESS | {"max_new_tokens": None},
        "rid": f"{stage} {how}",
    }
    queued = stage == "queued"
    with contextlib.ExitStack() as stack:
        if queued:
            stack.enter_context(post(server, "/generate", LONG))
            wait_for_load(server, running=1)
        with post(server, "/generate", body) as client:
            wait_for_load(server, running=1, waiting=int(queued))
            wait_until(lambda: load_of(server)["num_used_tokens"] > 2 * len(PROMPT))
            if how == "abort_request":
                server.call("/abort_request", {"rid": body["rid"]})
                meta = json.load(read_response(client))["meta_info"]
                assert meta["finish_reason"]["type"] == "abort"
                assert (meta["completion_tokens"] > 0) == (stage == "decoding")
        wait_for_load(server, running=int(queued))
    wait_for_load(server, running=0)
    assert load_of(server)["num_total_tokens"] == 0

    ask(server, PROMPT[:50] + PROMPT[:30])
    warm, meta = ask(server, PROMPT)
    assert warm == cold and meta["cached_tokens"] > 0


def test_an_abort_reaches_a_request_that_a_worker_still_has(server):
    # The engine starts on the prompt while the worker is still freeing the padding.
    with post(server, "/generate", LONG | {"rid": "early", "padding": [{"a": []}] * 500_000}) as client:
        wait_for_load(server, running=1)
        server.call("/abort_request", {"rid": "early"})
        assert json.load(read_response(client))["meta_info"]["finish_reason"]["type"] == "abort"


# ---- Priority ----


def test_a_higher_priority_starts_first(server):
    assert server.call("/server_info")["schedule_policy"] == "priority"
    priorities = [-1, 0, 7, 3]
    with contextlib.ExitStack() as stack:
        blocker = stack.enter_context(post(server, "/generate", LONG))
        wait_for_load(server, running=1)
        clients = {}
        for priority in priorities:
            # Each prompt extends those that should precede it, so its cached tokens tell which have run.
            length = 10 * (1 + sum(other > priority for other in priorities))
            body = {"prompt": PROMPT[:length], "max_tokens": 0, "priority": priority}
            clients[priority] = stack.enter_context(post(server, "/v1/completions", body))
            wait_for_load(server, running=1, waiting=len(clients))
        blocker.close()
        cached = {
            priority: cached_tokens(json.load(read_response(client))) for priority, client in clients.items()
        }
    assert cached == {7: 0, 3: 10, 0: 20, -1: 30}


@pytest.mark.parametrize("flags", [["--schedule-policy", "lpm"], ["--schedule-low-priority-values-first"]])
def test_priority_flags_that_are_refused(model, flags):
    assert flags[0] in failure(run("serve", model, "--port", 0, "--enable-priority-scheduling", *flags))


# ---- The prefix cache ----


def cached_tokens(completion):
    return (completion["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def test_a_hit_equals_a_miss_and_matches_to_the_token(server):
    replies = [ask(server, PROMPT) for _ in range(10)]
    assert [meta["cached_tokens"] for _, meta in replies] == [0] + [99] * 9
    assert all(tokens == replies[0][0] for tokens, _ in replies)
    assert ask(server, [*PROMPT[:37], 1, 1])[1]["cached_tokens"] == 37


def test_openai_usage_reports_cached_tokens_if_asked(server, model):
    body = {"prompt": PROMPT, "max_tokens": 1}
    salts = [None, None, "a", "b", "a"]
    replies = [server.call("/v1/completions", body | {"cache_salt": salt}) for salt in salts]
    assert [cached_tokens(reply) for reply in replies] == [0, 99, 0, 0, 99]
    assert (
        cached_tokens(
            stream(server, "/v1/completions", body | {"stream_options": {"include_usage": True}})[-1]
        )
        == 99
    )
    server.call("/flush_cache")
    assert cached_tokens(server.call("/v1/completions", body)) == 0
    with serve(model, *DUMMY) as quiet:
        assert [cached_tokens(quiet.call("/v1/completions", body)) for _ in range(2)] == [0, 0]


def test_echo_on_a_warm_cache_equals_a_cold_one(server):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": 4, "ignore_eos": True}
    cold = server.call("/v1/completions", body)["choices"]
    assert len(cold[0]["logprobs"]["token_logprobs"]) == 104
    assert ask(server, PROMPT)[1]["cached_tokens"] == 99
    assert server.call("/v1/completions", body)["choices"] == cold


# ---- Running out of room ----


def test_what_fits_the_context_but_not_the_pool_ends_at_once(model):
    with serve(model, *DUMMY, "--max-total-tokens", 256) as server:
        assert "300" in refusal(server, "/generate", SHORT | {"input_ids": HUGE_PROMPT[:300]})
        tokens, meta = ask(server, HUGE_PROMPT[:250], 20)
        assert meta["finish_reason"]["type"] == "length" and 0 < len(tokens) < 20
        server.call("/generate", SHORT)


def test_a_crowded_pool_gives_the_replies_of_a_roomy_one(server, model):
    prompts = [HUGE_PROMPT[i : i + 10] for i in range(8)]
    sampling = {"max_new_tokens": 200, "sampling_seed": 1, "ignore_eos": True}
    with serve(model, *DUMMY, "--max-total-tokens", 512, "--audit-kv-pool") as crowded:
        metas = [
            reply["meta_info"]
            for reply in crowded.call(
                "/generate", {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
            )
        ]
    assert any(meta["num_retractions"] for meta in metas)
    assert [meta["output_token_logprobs"] for meta in metas] == [
        ask(server, prompt, 200)[0] for prompt in prompts
    ]


def test_an_overlong_prompt_is_cut_only_if_asked(model):
    body = SHORT | {"input_ids": HUGE_PROMPT[:65]}
    with serve(model, *DUMMY, "--context-length", 64) as server:
        message = refusal(server, "/generate", body)
        assert "65" in message and "64" in message
    with serve(model, *DUMMY, "--context-length", 64, "--allow-auto-truncate") as server:
        assert server.call("/generate", body)["meta_info"]["prompt_tokens"] <= 64


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        (64, lambda count: {"extra": nested(count - 1)}),
        (128, lambda count: {"n": count}),
        (128, lambda count: {"logprobs": count}),
        (1024, lambda count: {"prompt": [[5]] * count}),
        (4096, lambda count: {"prompt": [[5]] * (count // 128 + count % 128), "n": 128}),
    ],
    ids=["depth", "n", "top logprobs", "batch", "samples"],
)
def test_a_limit_is_exact_and_its_refusal_never_queues(server, limit, fields):
    body = {"prompt": [5], "max_tokens": 1}
    with post(server, "/generate", LONG):
        wait_for_load(server, running=1)
        assert str(limit) in refusal(server, "/v1/completions", body | fields(limit + 1))
        wait_for_load(server, running=1)
    server.call("/v1/completions", body | fields(limit))


# ---- Failures ----


def test_a_failure_in_mid_stream_leaves_its_neighbour_alone(tmp_path, smollm2):
    model = scripted_model(tmp_path, smollm2, [[10, 11, 12, 10], [20, 21, 22, 23]], poison=[23])
    sampling = ENDLESS | {"temperature": 0}
    good = {"input_ids": [10], "sampling_params": sampling, "return_logprob": True, "rid": "good"}
    # The doomed prompt waits behind the first of its batch until the stream has begun.
    doomed = {"input_ids": [[10], [20]], "sampling_params": sampling, "stream": True, "rid": "doomed"}
    with serve(model, "--max-running-requests", 2) as server, post(server, "/generate", good) as neighbour:
        wait_for_load(server, running=1)
        with post(server, "/generate", doomed) as client:
            client.recv(1, socket.MSG_PEEK)
            server.call("/abort_request", {"rid": "doomed_0"})
            assert "not finite" in parse_events(read_response(client).read().decode())[-1]["error"]["message"]
        wait_for_load(server, running=1)
        used = load_of(server)["num_used_tokens"]
        wait_until(lambda: load_of(server)["num_used_tokens"] > used + 16)
        server.call("/abort_request", {"rid": "good"})
        beside = json.load(read_response(neighbour))["meta_info"]["output_token_logprobs"]

        server.call("/flush_cache?timeout=60")
        alone = server.generate([10], {}, **sampling | {"max_new_tokens": len(beside)})
        assert beside == alone["meta_info"]["output_token_logprobs"]
