"""The Grafana dashboard, /stats and /devices, against what a server really gives."""

import collections
import json
import re

import promql_parser
import pytest
from ascend_kit import double
from harness import BUILD, ROOT, serve
from prometheus_client.parser import text_string_to_metric_families
from serving import DUMMY, refusal, tiny_model

DASHBOARD = json.loads((ROOT / "docs/grafana.json").read_text())
SCRAPE_LABELS = {"instance"}  # Prometheus adds it
RANK_LABELS = {"dp_rank"}  # with several dp ranks, on the series that have tp_rank


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), None, vocab_size=256, max_position_embeddings=256)


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *DUMMY, "--enable-metrics", "--speculative-algorithm", "NGRAM") as server:
        for stream in [False, True, True]:
            sampling = {"temperature": 0, "max_new_tokens": 100, "ignore_eos": True}
            server.open(
                "/generate", {"input_ids": [5, 6] * 9, "sampling_params": sampling, "stream": stream}
            ).read()
        yield server


def samples_of(server):
    families = text_string_to_metric_families(server.open("/metrics").read().decode())
    return [(family.type, sample) for family in families for sample in family.samples]


def dashboard_queries():
    """Each with the labels that Grafana reads from its result."""
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            yield (
                target["expr"].replace("$__rate_interval", "1m"),
                re.findall(r"{{(\w+)}}", target["legendFormat"]),
            )
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            yield selector, [label]


def labels_after(node, served, in_rate=False):
    """The labels of an expression's result. Every name and label on the way must be served."""
    match node:
        case promql_parser.NumberLiteral():
            return set()
        case promql_parser.VectorSelector():
            kind, labels = served[node.name]
            assert in_rate == (kind != "gauge"), f"{node.name} is a {kind}"
            assert {matcher.name for matcher in node.matchers.matchers} <= labels
            return labels
        case promql_parser.MatrixSelector():
            return labels_after(node.vector_selector, served, in_rate)
        case promql_parser.ParenExpr():
            return labels_after(node.expr, served)
        case promql_parser.BinaryExpr():
            return labels_after(node.lhs, served) | labels_after(node.rhs, served)
        case promql_parser.AggregateExpr():
            kept = set(node.modifier.labels if node.modifier else [])
            assert kept <= labels_after(node.expr, served)
            return kept
        case promql_parser.Call():
            labels = set().union(*(labels_after(x, served, node.func.name == "rate") for x in node.args))
            assert ("le" in labels) or node.func.name != "histogram_quantile"
            return labels
    raise AssertionError(f"this test does not know {node}")


def test_the_dashboard_queries_only_what_is_served(server):
    served = {
        sample.name: (
            kind,
            {*sample.labels, *SCRAPE_LABELS, *(RANK_LABELS if "tp_rank" in sample.labels else [])},
        )
        for kind, sample in samples_of(server)
    }
    variables = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    queries = list(dashboard_queries())
    assert len(queries) > 30
    for query, shown in queries:
        assert set(shown) <= labels_after(promql_parser.parse(query), served), query
        assert set(re.findall(r"\$(\w+)", query)) <= variables


def test_stats_agree_with_the_metrics(server):
    totals = collections.Counter()
    for _, sample in samples_of(server):
        totals[sample.name.removeprefix("sglang:")] += sample.value
    stats = server.call("/stats")
    for name, metric in {
        "kv_cached_tokens": "kv_evictable_tokens",
        "kv_pool_tokens": "max_total_num_tokens",
        "generated_tokens": "generation_tokens_total",
        "first_tokens": "time_to_first_token_seconds_count",
        "first_token_seconds": "time_to_first_token_seconds_sum",
        "prompt_tokens": "prompt_tokens_total",
        "cached_prompt_tokens": "cached_tokens_total",
        "proposed_drafts": "spec_proposed_drafts_total",
        "accepted_drafts": "spec_correct_drafts_total",
    }.items():
        assert stats[name] == pytest.approx(totals[metric], rel=1e-12) and stats[name] > 0, name


def test_the_page_is_open_and_its_data_needs_the_key(model):
    with serve(model, *DUMMY, "--api-key", "secret", "--log-requests") as server:
        with server.open("/") as response:
            assert response.status == 200 and response.read().startswith(b"<!DOCTYPE html>")
            assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; ")
        for path in ["/stats", "/devices", "/nowhere"]:
            refusal(server, path, status=401)
        server.call("/stats", headers={"Authorization": "Bearer secret"})
        server.call("/ready")
        assert re.findall(r"/stats: (\d+)", server.log()) == ["401"]


def test_on_the_cpu_everything_is_listed_there(server):
    operations = server.call("/devices")["operations"]
    assert {(row["device"], row["remark"]) for row in operations} == {("cpu", "")}
    assert {row["operation"].split(",")[0] for row in operations} >= {"embed", "linear", "attention"}


@pytest.mark.skipif(not (BUILD / "cann-double").exists(), reason="the CANN double is not built")
def test_what_fails_on_a_card_is_listed_on_the_cpu_with_its_reason(model):
    faults = double(fault="aclnnRotaryPositionEmbedding:wrong,aclnnMul:wrong")
    with serve(model, *DUMMY, "--device", "npu", "--max-total-tokens", 256, env=faults) as server:
        rows = {row["operation"].split(",")[0]: row for row in server.call("/devices")["operations"]}
        moved = rows["split_qkv"]
        assert moved["device"] == "cpu" and moved["remark"]
        assert f"on the CPU: {moved['operation']}: {moved['remark']}" in server.log()
    assert rows["linear"]["device"] == rows["attention"]["device"] == "npu"
