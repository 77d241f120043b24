"""/metrics, the load routes, /health and the log, against known traffic."""

import json
import re

import pytest
from harness import serve
from prometheus_client.parser import text_string_to_metric_families
from serving import (
    DUMMY,
    ENDLESS,
    LONG,
    load_of,
    post,
    refusal,
    stream,
    tiny_model,
    wait_for_load,
    wait_until,
)

PROMPT = list(range(10, 50))
RANKS = {"tp_rank", "pp_rank", "moe_ep_rank"}

# The type of each of SGLang 0.5.23's families, and its labels beside model_name and engine_type.
FAMILIES = {
    **dict.fromkeys(
        ["num_running_reqs", "num_queue_reqs", "gen_throughput", "cache_hit_rate"], ("gauge", RANKS)
    ),
    **dict.fromkeys(["token_usage", "num_used_tokens", "max_total_num_tokens"], ("gauge", RANKS)),
    **dict.fromkeys(["kv_evictable_tokens", "kv_available_tokens"], ("gauge", RANKS)),
    **dict.fromkeys(["num_requests", "prompt_tokens", "generation_tokens"], ("counter", {"is_streaming"})),
    "cached_tokens": ("counter", {"cache_source"}),
    "num_aborted_requests": ("counter", set()),
    "num_retracted_requests": ("counter", RANKS),
    **dict.fromkeys(["spec_accept_length", "spec_accept_rate"], ("gauge", RANKS)),
    **dict.fromkeys(["spec_verify_calls", "spec_proposed_drafts", "spec_correct_drafts"], ("counter", set())),
    **dict.fromkeys(
        ["steps", "overlapped_steps", "encoded_pictures"], ("counter", set())
    ),  # these four are Updraft's own
    "max_steps_in_flight": ("gauge", set()),
    **dict.fromkeys(["num_grammar", "num_grammar_cache_hit", "num_grammar_aborted"], ("counter", set())),
    "num_grammar_queue_reqs": ("gauge", set()),
    "grammar_compilation_time_seconds": ("histogram", set()),
    "e2e_request_latency_seconds": ("histogram", {"is_streaming"}),
    "time_to_first_token_seconds": ("histogram", {"is_streaming"}),
    "inter_token_latency_seconds": ("histogram", set()),
    "queue_time_seconds": ("histogram", RANKS),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), None, vocab_size=256)


def scrape(server):
    with server.open("/metrics") as response:
        assert (response.status, response.headers.get_content_type()) == (200, "text/plain")
        return list(text_string_to_metric_families(response.read().decode()))


def values(server):
    """Each series but the buckets. One that is split by streaming has a list: whole, then streamed."""
    series = {}
    for sample in (sample for family in scrape(server) for sample in family.samples):
        if "le" not in sample.labels:
            series.setdefault(sample.name.removeprefix("sglang:"), {})[sample.labels.get("is_streaming")] = (
                sample.value
            )
    return {name: by[None] if None in by else [by["false"], by["true"]] for name, by in series.items()}


def assert_includes(actual, **expected):
    assert {name: actual[name] for name in expected} == expected


def greedy(tokens):
    return {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}


def test_metrics_have_sglangs_names_and_need_no_key(model):
    name = 'a "modèle"\\n\\",x="1"} 5\nsglang:forged 1'
    with serve(model, *DUMMY, "--enable-metrics", "--served-model-name", name, "--api-key", "key") as server:
        families = scrape(server)
        (card,) = server.call("/v1/models", headers={"Authorization": "Bearer key"})["data"]
    assert card["id"].startswith(name.splitlines()[0])
    assert sorted(family.name for family in families) == sorted(f"sglang:{key}" for key in FAMILIES)
    for family in families:
        kind, labels = FAMILIES[family.name.removeprefix("sglang:")]
        assert family.type == kind and family.documentation
        for sample in family.samples:
            assert sample.labels.keys() - {"le"} == labels | {"model_name", "engine_type"}
            assert_includes(sample.labels, model_name=card["id"], engine_type="unified")


def test_counters_and_histograms_follow_the_traffic(model):
    with serve(model, *DUMMY, "--enable-metrics") as server:
        assert load_of(server)["cache_hit_rate"] == 0
        server.generate(PROMPT, **greedy(5))
        server.generate(PROMPT[:30] + [7] * 10, **greedy(7))
        stream(server, "/generate", {"input_ids": PROMPT[:20], "sampling_params": greedy(4)})
        assert_includes(
            values(server),
            num_requests_total=[2, 1],
            prompt_tokens_total=[80, 20],
            generation_tokens_total=[12, 4],
            cached_tokens_total=30 + 19,
            cache_hit_rate=0.49,
            num_aborted_requests_total=0,
            e2e_request_latency_seconds_count=[2, 1],
            time_to_first_token_seconds_count=[2, 1],
            inter_token_latency_seconds_count=16 - 3,
            queue_time_seconds_count=3,
        )
        assert load_of(server)["cache_hit_rate"] == 0.49
        histograms = [family.samples for family in scrape(server) if family.type == "histogram"]

    for samples in histograms:
        for streaming in {sample.labels.get("is_streaming") for sample in samples}:
            *buckets, total, count = [s for s in samples if s.labels.get("is_streaming") == streaming]
            bounds, counts = [float(b.labels["le"]) for b in buckets], [b.value for b in buckets]
            assert bounds == sorted(set(bounds)) and counts == sorted(counts)
            assert (buckets[-1].labels["le"], counts[-1]) == ("+Inf", count.value)
            if count.value == 0:  # no grammar was compiled
                assert (total.name, total.value) == ("sglang:grammar_compilation_time_seconds_sum", 0)
                continue
            # The sum must lie between what the buckets' lower and upper bounds allow.
            filled = [
                (n - before, low, high)
                for n, before, low, high in zip(counts, [0, *counts], [0, *bounds], bounds, strict=False)
                if n > before
            ]
            assert (
                sum(n * low for n, low, _ in filled) < total.value <= sum(n * high for n, _, high in filled)
            )


def test_gauges_and_load_routes_count_what_waits(model):
    flags = ["--enable-metrics", "--max-running-requests", 1, "--max-total-tokens", 1 << 18]
    with serve(model, *DUMMY, *flags) as server:
        with post(server, "/generate", LONG):
            wait_for_load(server, running=1)
            with post(server, "/generate", {"input_ids": [5] * 200_001, "sampling_params": greedy(1)}):
                wait_for_load(server, running=1, waiting=1)
                load, (routers,), now = load_of(server), server.call("/get_load"), values(server)
                assert load["num_total_tokens"] == load["num_used_tokens"] + 200_001
                assert routers["num_tokens"] >= load["num_total_tokens"] and routers["num_reqs"] == 2
                assert_includes(now, num_running_reqs=1, num_queue_reqs=1, max_total_num_tokens=1 << 18)
                assert now["token_usage"] == pytest.approx(now["num_used_tokens"] / (1 << 18), rel=1e-14)
                assert now["num_used_tokens"] > 0
            wait_for_load(server, running=1)
        wait_for_load(server, running=0)
        now = values(server)
        assert_includes(now, num_aborted_requests_total=2, num_used_tokens=0, gen_throughput=0)
        assert now["kv_evictable_tokens"] > 0
        server.call("/flush_cache")
        assert_includes(values(server), kv_evictable_tokens=0, kv_available_tokens=1 << 18)


def test_the_log_says_what_was_chosen_and_how_it_goes(model):
    with serve(model, *DUMMY, "--log-interval", 0.02) as server:
        assert "--enable-metrics" in refusal(server, "/metrics", status=404)
        info, log = server.call("/server_info"), server.log()
        for line in [
            "loaded LlamaForCausalLM",
            "on {device} ({device_details})",
            "{threads} thread",
            "context of {context_length} tokens",
            "KV pool of {max_total_num_tokens} tokens",
            "pages of {page_size}",
            "up to {max_running_requests} running requests and {chunked_prefill_size} prompt tokens a step",
        ]:
            assert line.format(**info) in log
        assert "tokens/s" not in log

        server.generate(PROMPT, **greedy(1))
        with post(
            server, "/generate", {"input_ids": PROMPT, "sampling_params": ENDLESS | {"max_new_tokens": None}}
        ):
            wait_for_load(server, running=1)
            start = len(server.log())
            wait_until(
                lambda: re.search(
                    r" [1-9][\d.]* tokens/s generated; 1 running, 0 queued; KV pool", server.log()[start:]
                )
            )
        counts = re.findall(r"(\d+) of (\d+) new prompt tokens were cached", server.log())
        assert [sum(map(int, column)) for column in zip(*counts, strict=True)] == [39, 80]


def test_health_answers_during_a_step_and_fails_when_it_is_too_long(model):
    flags = [
        "--watchdog-timeout",
        0.005,
        "--chunked-prefill-size",
        4096,
        "--disable-radix-cache",
        "--threads",
        1,
    ]
    with serve(model, *DUMMY, *flags) as server:
        # Many long steps, so that one cannot slip between two probes.
        with post(server, "/generate", {"input_ids": [[5] * 4000] * 64, "sampling_params": greedy(1)}):

            def is_stuck():
                with server.open("/health") as response:
                    return response.status == 503 and "--watchdog-timeout" in json.load(response)["message"]

            wait_until(is_stuck)
            server.call("/ready")
        wait_until(lambda: not is_stuck())
