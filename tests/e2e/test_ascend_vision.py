"""Image encoders on the Ascend back end, through the double."""

import re

import pytest
from ascend_kit import double, on_npu
from card_kit import BOUND
from harness import run, serve
from rank_kit import needs_mpi
from test_vision_accuracy import gaps
from tiny_pictures import CASES, data_uri, drawing
from tiny_vision import MODELS

TINY_VIEW_TOKENS = 73
ENCODER_CASES = ("layer_norm", "gelu", "place_rows", "rotate_patches", "attend_patches")


@pytest.mark.parametrize(
    ("card", "used", "unused"),
    [
        ({"chip": "950"}, "aclnnFusedInferAttentionScoreV5 aclnnLayerNorm", "aclnnSoftmax"),
        ({"hide": "starred"}, "aclnnFusedInferAttentionScoreV3 aclnnLayerNorm", "aclnnSoftmax"),
        (
            {"hide": "starred,aclnnFusedInferAttentionScoreV3,aclnnLayerNorm"},
            "aclnnSoftmax aclnnRmsNorm",
            "aclnnLayerNorm",
        ),
    ],
    ids=["950", "old release", "composed"],
)
def test_operations_agree_with_the_cpu(card, used, unused):
    result = run("doctor", "--device", "npu", "--dtype", "float16", "--threads", 1, env=double(**card))
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith(ENCODER_CASES)]
    assert len(rows) >= 7 and all("ok" in row for row in rows), result.stdout
    operators = {word for row in rows for word in row}
    assert set(used.split()) <= operators and unused not in operators


def assert_all_on_the_card(server):
    log = server.log()
    assert re.search(r"loaded the image encoder .* on npu", log) and "on the CPU" not in log, log


def ask_about_a_page(server):
    page = {"type": "image_url", "image_url": {"url": data_uri(drawing("page", 300, 200))}}
    message = {"role": "user", "content": [page, {"type": "text", "text": "Free OCR."}]}
    body = {"messages": [message], "max_tokens": 4, "ignore_eos": True, "temperature": 0, "logprobs": True}
    reply = server.call("/v1/chat/completions", body | {"images_config": {"image_mode": "tiny"}})
    assert reply["usage"]["prompt_tokens"] > TINY_VIEW_TOKENS and reply["usage"]["completion_tokens"] == 4
    return reply["choices"][0]["logprobs"]["content"][0]["logprob"]


def test_sglangs_line_for_deepseek_ocr_runs_on_a_card_or_says_that_there_is_none(tmp_path, monkeypatch):
    """The line has no --device. Only its port is another."""
    line = "--tp 1 --mem-fraction-static 0.85 --attention-backend ascend --disable-overlap-schedule"
    flags = [*line.split(), "--disable-cuda-graph"]
    MODELS["deepseek_ocr"].write(tmp_path / "DeepSeek-OCR")
    monkeypatch.chdir(tmp_path)
    with on_npu("DeepSeek-OCR", *flags, device=(), sizes=()) as server:
        assert_all_on_the_card(server)
        on_card = ask_about_a_page(server)
        operators = server.trace.operators()
    experts = {"aclnnMoeInitRoutingV3", "aclnnGroupedMatmulV5", "aclnnMoeTokenUnpermute"}
    assert experts | {"aclnnLayerNorm", "aclnnGeluV2"} <= operators
    assert "aclnnSoftmax" not in operators  # so no matrix of scores was made

    with serve("DeepSeek-OCR", *flags, env={"ASCEND_HOME_PATH": str(tmp_path)}) as server:
        assert re.search("none was found .* running on the CPU", server.log())
        assert abs(ask_about_a_page(server) - on_card) <= BOUND


@pytest.mark.parametrize(
    ("name", "flags", "card"),
    [
        ("ocr-tiny", "", {"chip": "A3"}),
        ("qwen-video", "", {"chip": "950"}),
        ("qwen-rounded", "--dtype float16", {"hide": "starred", "old_layout": True}),
        ("qwen-moe", "", {}),
        pytest.param("qwen-moe", "--tp 2 --ep 2 --mm-enable-dp-encoder", {}, marks=needs_mpi),
    ],
)
def test_from_image_files_to_logprobs(tmp_path, name, flags, card):
    with on_npu(MODELS[CASES[name].model].write(tmp_path), *flags.split(), **card) as server:
        assert_all_on_the_card(server)
        assert gaps(server, name).mean() <= BOUND
        assert ("aclnnGroupedMatmulV5" in server.trace.operators()) == (CASES[name].model != "qwen3_vl")
