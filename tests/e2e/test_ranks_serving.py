"""Servers on real ranks give the bits of one rank. tests/unit/test_same_answer.c does the same at random, for
every mode on 2, 3 and 5 ranks that are threads."""

import json
import os

import pytest
import test_same_answer_images as images
from harness import SANITIZED, run, serve
from image_kit import write_model
from mock_hub import Hub, running
from prometheus_client.parser import text_string_to_metric_families
from rank_kit import needs_mpi
from test_accuracy import GRANITE, GRANITE_REFERENCE
from test_speculation import FIXED, TREE, answers, workload, write
from tiny_models import MODELS

pytestmark = needs_mpi

ONE_THREAD = ("--threads", 1)
MOE = MODELS["qwen2_moe-shared"]
MODES = {
    "tp": "--tp-size N",
    "pp": "--pp-size N",
    "dp": "--dp-size N",
    "ep": "--tp-size N --ep-size N",
    "normal": "--tp-size N --moe-a2a-backend deepep --deepep-mode normal",
    "low_latency": "--tp-size N --moe-a2a-backend deepep --deepep-mode low_latency",
    "dp_attention": "--tp-size N --dp-size N --enable-dp-attention",
    "dp_lm_head": "--tp-size N --dp-size N --enable-dp-attention --enable-dp-lm-head "
    "--moe-a2a-backend deepep",
}


def over(mode, ranks):
    return (*MODES[mode].replace("N", str(ranks)).split(), *ONE_THREAD)


def acceptance(replies):
    return [reply["meta_info"]["spec_correct_drafts_histogram"] for reply in replies]


@pytest.mark.parametrize(
    ("algorithm", "shapes"),
    [
        ("EAGLE3", [("tp", 3), ("pp", 2), ("dp_attention", 2), ("dp_lm_head", 3)]),
        ("EAGLE", [("dp", 2), ("dp_attention", 3)]),
        ("STANDALONE", [("dp_lm_head", 2)]),
    ],
)
def test_drafts_guess_as_they_do_on_one_rank(tmp_path, algorithm, shapes):
    """A draft that got another row's features would change no answer, so its acceptance is compared too."""
    target, flags = write(tmp_path, algorithm)
    flags = (*flags, *TREE, FIXED, "--disable-radix-cache", "--chunked-prefill-size", 12)
    requests = workload(algorithm)
    for i, sampling in enumerate(requests["sampling_params"]):
        sampling["max_new_tokens"] = 12 + 5 * i  # so that some ranks fall idle before others
    with serve(target, *flags, *ONE_THREAD) as server:
        expected = server.call("/generate", requests)
    assert sum(acceptance(expected)[0][2:]) > 0
    for shape in shapes:
        with serve(target, *flags, *over(*shape)) as server:
            replies = server.call("/generate", requests)
        assert answers(replies) == answers(expected), shape
        assert acceptance(replies) == acceptance(expected), shape


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return MOE.write(tmp_path_factory.mktemp("model"))


def series(server, name):
    """A metric's value for each dp rank, or under None its total."""
    with server.open("/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    samples = (sample for family in families for sample in family.samples)
    return {s.labels.get("dp_rank"): s.value for s in samples if s.name == f"sglang:{name}"}


def test_replicas_of_pipelines_report_each_and_all(moe):
    def cached(**fields):
        body = {"input_ids": MOE.prompt()[:63], "sampling_params": {"max_new_tokens": 1}, **fields}
        return server.call("/generate", body)["meta_info"]["cached_tokens"]

    flags = ("--dp-size", 2, "--pp-size", 2, "--chunked-prefill-size", 16, "--enable-metrics", *ONE_THREAD)
    with serve(moe, *flags) as server:
        assert [cached(routed_dp_rank=1), cached(), cached(data_parallel_rank=1)] == [0, 62, 62]
        assert series(server, "kv_evictable_tokens") == {"0": 0, "1": 64}
        assert cached(routed_dp_rank=0) == 0
        assert series(server, "cached_tokens_total") == {None: 124}
        assert series(server, "max_steps_in_flight") == {None: 2}
        assert [load["dp_rank"] for load in server.call("/get_load")] == [0, 1]
        loads = server.call("/v1/loads")
        assert loads["num_accelerators"] == 4
        assert [load["cache_hit_rate"] for load in loads["loads"]] == [0, pytest.approx(124 / 189)]
        server.call("/flush_cache", {})
        assert series(server, "kv_evictable_tokens") == {"0": 0, "1": 0}
        refused = server.call("/generate", {"input_ids": [1], "routed_dp_rank": 2}, status=400)
        assert "routed_dp_rank is 2" in json.dumps(refused)

        info = server.call("/server_info")
        assert (info["dp_size"], info["pp_size"], len(info["internal_states"])) == (2, 2, 2)
        assert info["rank_weight_bytes"][:2] == info["rank_weight_bytes"][2:]
        log = server.log()
    assert log.count("] loaded ") == 1 and log.count("% of the weights") == 4, log


def test_perplexity_of_a_model_that_is_quantized_at_load(moe):
    """Every rank calibrates for itself. The reference runs on the first alone."""

    def score(*flags):
        options = ("--json", "--window", 70, "--quantization", "w4a8_int8", "--reference", moe)
        result = run("perplexity", moe, *options, *flags, input="Nobody left a tip that day.\n" * 6)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert score("--pp-size", 2, *over("tp", 2)) == score(*ONE_THREAD)


def test_ranks_download_each_file_once(moe, tmp_path):
    with running(Hub("org/tiny")) as hub:
        hub.publish({path.name: path.read_bytes() for path in moe.iterdir()})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        with serve("org/tiny", "--download-dir", tmp_path, *over("tp", 3), env=env):
            downloads = hub.downloads()
    assert "model.safetensors" in downloads and len(downloads) == len(set(downloads)), downloads


def test_images_in_a_batch_reach_every_replica_stage_and_attention_group(tmp_path_factory):
    name = "qwen3_vl_moe"
    folder = write_model(name, tmp_path_factory)
    replies = []
    for flags in [
        "",
        "--dp-size 2 --pp-size 2 --chunked-prefill-size 16",
        "--dp-size 2 --tp-size 2 --attn-dp-size 2 --mm-enable-dp-encoder --speculative-algorithm NGRAM",
    ]:
        with serve(folder, *flags.split(), *ONE_THREAD) as server:
            replies.append(images.answers(images.ask(server, name, images.batch(name))))
    assert replies[1] == replies[0] and replies[2] == replies[0]


def test_granite(hub_folder):
    """With UPDRAFT_TEST_ALL_RANKS=1, in every mode on 2, 3 and 5 ranks, which takes minutes and 16 GB."""
    if SANITIZED:
        pytest.skip("a model of this size is too slow under AddressSanitizer")
    folder = hub_folder(GRANITE, "*config.json", "tokenizer.json", "model.safetensors")
    prompt = GRANITE_REFERENCE["prompt"]
    requests = {
        "input_ids": [prompt[:9], prompt[:20], prompt[3:8]],
        "sampling_params": [{"temperature": i, "sampling_seed": i, "max_new_tokens": 5} for i in (0, 1, 0)],
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 2,
    }

    def ask(*flags):
        with serve(folder, "--max-total-tokens", 256, *flags) as server:
            return answers(server.call("/generate", requests)), server.call("/server_info")

    expected, alone = ask()
    every = [(mode, ranks) for mode in MODES for ranks in (2, 3, 5)]
    for mode, ranks in every if os.environ.get("UPDRAFT_TEST_ALL_RANKS") else [("tp", 2)]:
        replies, info = ask(*over(mode, ranks))
        assert replies == expected, (mode, ranks)
        if (mode, ranks) == ("tp", 2):
            assert max(info["rank_weight_bytes"]) <= 0.6 * alone["rank_weight_bytes"][0]
