"""The rule against loops, on a tiny DeepSeek-OCR that is made to loop by a bias."""

import json
import pickle
import sys
import types

import pytest
import tiny_vision
from harness import failure, run, serve
from image_kit import data_uri, noise, write_model
from serving import refusal

CELL, CELL_END = (tiny_vision.FIRST_SPECIAL + tiny_vision.OCR_TOKENS.index(tag) for tag in ["<td>", "</td>"])
MODULE, CLASS = "sglang.srt.sampling.custom_logit_processor", "DeepseekOCRNoRepeatNGramLogitProcessor"
RANKED = [65, 66, CELL, 67]  # what the model is made to prefer, in this order
PROMPT = [65, 65, 66, 65]
LENGTH = 40
BIASED = {
    "temperature": 0,
    "max_new_tokens": LENGTH,
    "logit_bias": {str(token): 400 - 100 * i for i, token in enumerate(RANKED)},
}


def expected(size, window, whitelist, prompt=PROMPT):
    tokens = list(prompt)
    for _ in range(LENGTH):
        recent = tokens[-window:]
        seen = {tuple(recent[i : i + size]) for i in range(len(recent) - size + 1)}
        start = tokens[len(tokens) - size + 1 :]
        tokens.append(next(x for x in RANKED if x in whitelist or (*start, x) not in seen))
    return tokens[len(prompt) :]


def processor(name=CLASS, protocol=4):
    """What SGLang's to_str gives, by way of a class that only has the name."""
    module = types.ModuleType(MODULE)
    setattr(module, name, type(name, (), {"__module__": MODULE}))
    with pytest.MonkeyPatch.context() as patch:
        for part in ["sglang", "sglang.srt", "sglang.srt.sampling", MODULE]:
            patch.setitem(sys.modules, part, module)
        return json.dumps({"callable": pickle.dumps(getattr(module, name), protocol).hex()})


def request(sampling, **fields):
    return {"input_ids": PROMPT, "sampling_params": BIASED | sampling, **fields}


def tokens(server, sampling, **fields):
    return server.call("/generate", request(sampling, **fields))["output_ids"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model("deepseek_ocr", tmp_path_factory)


@pytest.fixture(scope="module")
def server(model):
    with serve(model, "--enable-custom-logit-processor") as server:
        yield server


def test_plain_fields(server):
    assert tokens(server, {}) == [65] * LENGTH
    assert tokens(server, {"no_repeat_ngram_size": 3}) == expected(3, 90, [CELL, CELL_END])
    assert expected(3, 90, [CELL])[-5:] == [CELL] * 5
    own = {"no_repeat_ngram_size": 2, "no_repeat_window_size": 7, "no_repeat_whitelist_token_ids": []}
    assert tokens(server, own) == tokens(server, own | {"temperature": 1}) == expected(2, 7, [])


@pytest.mark.parametrize("protocol", [4, 5])
def test_sglangs_way(server, protocol):
    asked = {"custom_logit_processor": processor(protocol=protocol)}
    params = {"ngram_size": 3, "window_size": 12, "whitelist_token_ids": [66]}
    assert tokens(server, {"custom_params": params}, **asked) == expected(3, 12, [66])
    assert tokens(server, {"custom_params": {"ngram_size": 3}}, **asked) == [65] * LENGTH
    assert tokens(server, {"custom_params": params}) == [65] * LENGTH

    body = BIASED | asked | {"prompt": PROMPT, "max_tokens": LENGTH, "custom_params": params}
    assert server.call("/v1/completions", body)["choices"][0]["text"] == bytes(expected(3, 12, [66])).decode()
    batch = request({"custom_params": params}, custom_logit_processor=[None, processor()])
    replies = server.call("/generate", batch | {"input_ids": [PROMPT] * 2})
    assert [reply["output_ids"] for reply in replies] == [[65] * LENGTH, expected(3, 12, [66])]


def test_no_other_pickle_is_taken(server):
    genuine = json.loads(processor())["callable"]
    for other in [
        processor("DisallowedTokensLogitsProcessor"),
        json.dumps({"callable": pickle.dumps(len).hex()}),
        json.dumps({"callable": genuine[:-2] + "29522e"}),
        json.dumps({"callable": genuine + "00"}),
        genuine,
    ]:
        assert "runs no client's code" in refusal(
            server, "/generate", request({}, custom_logit_processor=other)
        )


@pytest.mark.parametrize(
    ("sampling", "complaint"),
    [
        ({"no_repeat_ngram_size": 91}, "no_repeat_window_size is 90, but must be at least"),
        ({"no_repeat_ngram_size": 1025, "no_repeat_window_size": 2000}, "no_repeat_ngram_size is 1025"),
        ({"no_repeat_ngram_size": 2, "no_repeat_whitelist_token_ids": [128821]}, "holds token id 128821"),
    ],
)
def test_bad_fields(server, sampling, complaint):
    assert complaint in refusal(server, "/generate", request(sampling))


@pytest.mark.parametrize("draft", ["NGRAM", "STANDALONE"])
def test_the_flags_hold_in_drafted_steps_after_an_image(model, draft):
    flags = [
        "--no-repeat-ngram-size",
        4,
        "--no-repeat-window-size",
        12,
        "--no-repeat-whitelist-token-ids",
        "none",
    ]
    flags += ["--image-mode", "tiny", "--speculative-fixed-tree", "--speculative-algorithm", draft]
    flags += ["--speculative-draft-model-path", model] if draft == "STANDALONE" else []
    with serve(model, *flags) as server:
        page = {"text": "<image>AABA", "image_data": data_uri(noise(8, 8)), "sampling_params": BIASED}
        reply = server.call("/generate", page)
        assert reply["output_ids"] == expected(4, 12, [], [0] * 12 + PROMPT)
        assert reply["meta_info"]["spec_num_proposed_drafts"] > 0
        assert draft != "NGRAM" or reply["meta_info"]["spec_num_correct_drafts"] > 0
        assert tokens(server, {"no_repeat_ngram_size": 0}) == [65] * LENGTH
        unasked = request({}, custom_logit_processor=processor())
        assert "--enable-custom-logit-processor" in refusal(server, "/generate", unasked)


def test_the_rule_holds_where_nothing_else_touches_the_logits(server):
    plain = {
        "input_ids": PROMPT,
        "sampling_params": {"temperature": 0, "max_new_tokens": 80, "ignore_eos": True},
    }
    assert len(set(server.call("/generate", plain)["output_ids"])) < 80
    plain["sampling_params"] |= {"no_repeat_ngram_size": 1, "no_repeat_whitelist_token_ids": []}
    assert len(set(server.call("/generate", plain)["output_ids"]) - set(PROMPT)) == 80


@pytest.mark.parametrize(
    "flags", [("--no-repeat-ngram-size", 91), ("--no-repeat-whitelist-token-ids", "1,2")]
)
def test_bad_flags(model, flags):
    assert flags[0] in failure(run("serve", model, "--port", 0, *flags))
