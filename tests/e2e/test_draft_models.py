"""Loads drafts and runs them by hand. tools/make_draft_references.py has recorded others' logits."""

import dataclasses
import json
import os
import re
import subprocess

import gguf_kit
import numpy as np
import pytest
import tiny_register
from harness import BUILD, ROOT, failure, run, tool
from mock_hub import Hub, running
from tiny_drafts import ACCURATE, HEADS, LLAMA, QWEN, TAP_KEY
from tiny_models import MODELS, byte_tokenizer

REFERENCE = json.loads((ROOT / "tests/reference/tiny_drafts.json").read_text())
FP32 = ("--dtype", "float32", "--kv-cache-dtype", "float32")
SMALL = ("--max-running-requests", 24, "--max-total-tokens", 512, "--threads", 1)
DOUBLE = {"ASCEND_HOME_PATH": str(BUILD / "cann-double")}
STEPS, CHAINS = 3, 24


def by_hand(target, flags, tokens, shift=1, stride=1, env=None):
    """What tests/tools/draft_logits.c prints, and its log."""
    words = [str(word).removeprefix("--") for word in ("--model-path", target, *flags, *SMALL)]
    command = [tool("draft_logits"), str(shift), str(stride), ",".join(map(str, tokens)), *words]
    env = os.environ | (env or {})
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, env=env)
    assert result.returncode == 0, result.stdout[-500:] + result.stderr
    return {name: np.array(values) for name, values in json.loads(result.stdout).items()} | {
        "log": result.stderr
    }


def run_draft(folder, draft, *more, tokens=None, **options):
    target, flags = draft.write_pair(folder)
    return by_hand(target, flags + more, tokens or draft.prompt(), **options)


def gaps(name, result):
    expected = np.array(REFERENCE[name]["logits"])
    return np.abs(result["draft"][:, -expected.shape[1] :, REFERENCE[name]["columns"]] - expected)


def changed(draft, without=(), tensors=None, **keys):
    kept = {name: values for name, values in draft.tensors().items() if name not in without} | (tensors or {})
    return dataclasses.replace(draft, config=draft.config | keys, tensors=lambda: kept)


def standalone(folder):
    return "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", folder


def start(target, *flags):
    return run("generate", "--model-path", target, "--prompt", "abc", "--max-new-tokens", 2, *flags, *SMALL)


# ---- Against others' code ----


def test_references_belong_to_these_heads():
    recorded = {name: entry["fingerprint"] for name, entry in REFERENCE.items() if name != "made_with"}
    assert recorded == {name: head.fingerprint() for name, head in HEADS.items()}, (
        "run tools/make_draft_references.py"
    )


@pytest.mark.parametrize("name", HEADS)
def test_logits_of_a_head(tmp_path, name):
    head = HEADS[name]
    result = run_draft(tmp_path, head, *FP32)
    assert gaps(name, result).max() <= 0.0001
    assert "unknown keys" not in result["log"]
    ids = np.arange(len(result["tokens"]))
    assert np.array_equal(result["tokens"], ids + head.tensors().get("d2t", 0))

    untapped = by_hand(tmp_path / "target", standalone(tmp_path / "target") + FP32, head.prompt())
    assert np.array_equal(result["target"], untapped["target"])


@pytest.mark.parametrize(
    "name, fault",
    [
        ("eagle3-original-head80", ""),
        ("eagle3-specforge-narrow", ""),
        ("eagle3-specforge-narrow", "aclnnRotaryPositionEmbedding:wrong,aclnnMul:wrong"),
        ("eagle-original", ""),
    ],
)
def test_logits_of_a_head_on_the_npu(tmp_path, name, fault):
    flags = ("--device", "npu", "--dtype", "float16", "--speculative-eagle-topk", 2)
    result = run_draft(tmp_path, HEADS[name], *flags, env=DOUBLE | {"CANN_DOUBLE_FAULT": fault})
    assert gaps(name, result).mean() <= 0.02
    assert ("on the CPU" in result["log"]) == bool(fault), result["log"]


@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3"])
def test_a_replayed_step_keeps_its_taps(tmp_path, algorithm):
    head = HEADS["eagle-speculators" if algorithm == "EAGLE" else "eagle3-angelslim-stale"]
    env = DOUBLE | {"CANN_DOUBLE_TRACE": str(tmp_path / "trace")}
    replayed, launched = (
        run_draft(tmp_path, head, "--device", "npu", "--disable-cuda-graph", off, env=env)
        for off in ("false", "true")
    )
    assert "replay" in (tmp_path / "trace").read_text() and "without graphs" not in replayed["log"]
    assert np.array_equal(replayed["draft"], launched["draft"])


@pytest.mark.parametrize("scheme", ["w8a8_int8", "mxfp8"])
def test_a_head_is_quantized_by_its_own_flag(tmp_path, scheme):
    result = run_draft(
        tmp_path, HEADS["eagle3-speculators"], "--speculative-draft-model-quantization", scheme
    )
    assert [scheme in line for line in result["log"].splitlines() if "loaded" in line] == [False, True]
    assert gaps("eagle3-speculators", result).mean() <= 0.05


# ---- Drafts that are right only if they are wired correctly ----


def accuracy(folder, draft, **options):
    """At each step, the share of guesses that are the target's token."""
    tokens = [7, 200, 93, *tiny_register.continuation([7, 200, 93], 41)]
    result = run_draft(folder, draft, tokens=tokens[:-1], **options)
    first = len(tokens) - 1 - STEPS - CHAINS + 2
    assert list(result["target"].argmax(-1)) == tokens[-STEPS - 2 : -STEPS]
    guesses = result["tokens"][result["draft"].argmax(-1)]
    return np.array([np.mean(guesses[step] == tokens[first + step :][:CHAINS]) for step in range(STEPS)])


@pytest.mark.parametrize("algorithm", ACCURATE)
def test_accurate_drafts_need_the_shift_and_the_positions(tmp_path, algorithm):
    draft = ACCURATE[algorithm]
    assert accuracy(tmp_path, draft).min() >= 0.8
    assert accuracy(tmp_path, draft, shift=0).max() <= 0.2
    assert accuracy(tmp_path, draft, stride=2)[1:].max() <= 0.5


@pytest.mark.parametrize("taps", [[1, 4, 5], [2, 3, 5], [2, 4, 6]], ids=str)
def test_the_accurate_head_needs_each_tap(tmp_path, taps):
    assert accuracy(tmp_path, changed(ACCURATE["EAGLE3"], **{TAP_KEY: taps}))[0] == 0


def test_the_accurate_head_needs_its_vocabulary_map(tmp_path):
    head = ACCURATE["EAGLE3"]
    assert accuracy(tmp_path, changed(head, tensors={"d2t": 0 * head.tensors()["d2t"]})).max() == 0


def test_spellings_of_one_head(tmp_path):
    head = ACCURATE["EAGLE3"]
    expected = run_draft(tmp_path, head)["draft"]
    tensors = {
        name if name in ("lm_head.weight", "d2t", "t2d") else f"model.{name}": values
        for name, values in head.tensors().items()
    }
    tensors["d2t"] = tensors["d2t"].astype(np.int32)
    respelled = changed(head, head.tensors(), tensors, eagle_config={TAP_KEY: [4, 1, 3]})
    assert np.array_equal(run_draft(tmp_path, respelled)["draft"], expected)


def test_a_window_is_applied(tmp_path):
    """The last digit comes from the position before."""
    window = {"layer_types": ["sliding_attention"]}
    assert accuracy(tmp_path, changed(ACCURATE["EAGLE3"], **window, sliding_window=2)).min() >= 0.8
    assert accuracy(tmp_path, changed(ACCURATE["EAGLE3"], **window, sliding_window=1)).max() <= 0.5


# ---- Ordinary models as drafts ----


@pytest.mark.parametrize("name", ["deepseek_v3-fused-wide", "mistral-window", "gguf"])
def test_a_standalone_draft_computes_as_it_would_alone(tmp_path, name):
    """Its vocabulary is smaller, so some of the target's tokens are beyond it."""
    model, path = MODELS.get(name, LLAMA), tmp_path / "draft"
    if name == "gguf":
        path = tmp_path / "draft.gguf"
        gguf_kit.convert(model).write(path)
    else:
        model.write(path)
    target, tokens = QWEN.write(tmp_path / "target"), [token % 400 for token in QWEN.prompt()[:43]]
    drafted = by_hand(target, standalone(path), tokens, shift=0)
    assert "loaded the STANDALONE draft" in drafted["log"]

    known = [token if token < model.config["vocab_size"] else 0 for token in tokens]
    assert known != tokens
    alone = by_hand(path, standalone(path), known)
    assert np.array_equal(drafted["draft"][0, -2:], alone["target"])


@pytest.mark.parametrize("algorithm", ACCURATE)
def test_a_dummy_model_has_a_dummy_draft(tmp_path, algorithm):
    target, flags = ACCURATE[algorithm].write_pair(tmp_path)
    (tmp_path / "draft/model.safetensors").unlink()
    result = by_hand(target, (*flags, "--load-format", "dummy"), range(43))
    assert np.isfinite(result["draft"]).all()
    line = failure(start(target, *flags, "--load-format", "dummy", "--speculative-draft-load-format", "auto"))
    assert "the draft model" in line and "model.safetensors" in line


@pytest.mark.parametrize(
    "draft", [HEADS["eagle3-original-head80"], ACCURATE["STANDALONE"]], ids=lambda draft: draft.name
)
def test_a_draft_is_downloaded_at_its_own_revision(tmp_path, draft):
    expected = run_draft(tmp_path, draft)["draft"]
    with running(Hub("org/draft")) as hub:
        hub.publish({"config.json": b"{}"})
        hub.publish({path.name: path.read_bytes() for path in (tmp_path / "draft").iterdir()}, "v2")
        flags = ("--speculative-algorithm", draft.algorithm, "--speculative-draft-model-path", "org/draft")
        flags += ("--speculative-draft-model-revision", "v2", "--revision", "main")
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        result = by_hand(
            tmp_path / "target", (*flags, "--download-dir", tmp_path / "hub"), draft.prompt(), env=env
        )
    assert np.array_equal(result["draft"], expected)


def test_the_pool_holds_both_caches(tmp_path):
    def megabytes(model, *flags):
        flags += ("--max-total-tokens", 20000, "--log-level", "info")
        result = run("generate", "--model-path", model, "--prompt", "abc", "--max-new-tokens", 1, *flags)
        return int(re.search(r"(\d+) MB of \w+ when full", result.stderr)[1])

    target, draft = QWEN.write(tmp_path / "target"), LLAMA.write(tmp_path / "draft")
    assert abs(megabytes(target, *standalone(draft)) - megabytes(target) - megabytes(draft)) <= 1


def test_another_tokenizer_is_refused(tmp_path):
    target, draft = LLAMA.write(tmp_path / "target"), LLAMA.write(tmp_path / "draft")

    def start_with(tokens, special=()):
        tokenizer = byte_tokenizer()
        tokenizer["model"]["vocab"] |= tokens
        tokenizer["added_tokens"] = [
            {"id": 256 + i, "content": text, "special": True} for i, text in enumerate(special)
        ]
        (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
        return start(target, *standalone(draft))

    assert start_with({}, ["<a>", "<b>"]).returncode == 0
    assert 'token 97 is "b" in its own but "a"' in failure(start_with({"a": 98, "b": 97}))
    assert "456 tokens and the target's 256" in failure(start_with({f"w{i}": 256 + i for i in range(200)}))
    (QWEN.write(draft) / "tokenizer.json").unlink()
    assert "vocab_size is 1031, but the target's is 263" in failure(start(target, *standalone(draft)))


# ---- Heads that are refused ----

THIRD, FIRST = HEADS["eagle3-original-head80"], HEADS["eagle-speculators"]
D2T = THIRD.tensors()["d2t"]


def aimed(head, target):
    return dataclasses.replace(head, target=target)


def resized(target, **keys):
    return dataclasses.replace(target, config=target.config | keys)


REFUSED = {
    "width": (aimed(THIRD, resized(QWEN, hidden_size=96)), "width 64, but the target's hidden_size is 96"),
    "width of EAGLE": (
        aimed(FIRST, resized(LLAMA, hidden_size=48)),
        "width 96, but the target's hidden_size is 48",
    ),
    "stale width": (
        aimed(changed(THIRD, target_hidden_size=50), resized(QWEN, hidden_size=50)),
        "width 64, but the target's hidden_size is 50",
    ),
    "vocabulary": (
        aimed(THIRD, resized(QWEN, vocab_size=1040)),
        "of 1031, but the target's vocab_size is 1040",
    ),
    "input taps": (changed(THIRD, **{TAP_KEY: [1, 2, 9]}), "[1, 2, 9], but the target has 8 layers"),
    "output taps": (
        changed(THIRD, eagle_config={TAP_KEY: [1, 2, 8]}),
        "[1, 2, 8], but the target has 8 layers",
    ),
    "usual taps": (
        aimed(THIRD, resized(QWEN, num_hidden_layers=2)),
        "2, 1 and -1, but the target has only 2",
    ),
    "tap count": (changed(THIRD, **{TAP_KEY: [1, 2]}), "192 columns, but 2 taps"),
    "high d2t": (
        changed(THIRD, tensors={"d2t": 0 * D2T + 731}),
        "token 300 by 731, but the target has tokens 0 to 1030",
    ),
    "low d2t": (changed(THIRD, tensors={"d2t": 0 * D2T - 1}), "token 0 by -1"),
    "short d2t": (changed(THIRD, tensors={"d2t": D2T[1:]}), "[300], but the config calls for [301]"),
    "no d2t": (changed(THIRD, ["d2t"]), "301 logits and the target 1031 tokens"),
    "too new": (
        dataclasses.replace(THIRD, algorithm="EAGLE"),
        "EAGLE3 head, but --speculative-algorithm is EAGLE;",
    ),
    "too old": (
        dataclasses.replace(FIRST, algorithm="EAGLE3"),
        "EAGLE head, but --speculative-algorithm is EAGLE3",
    ),
    "no head": (dataclasses.replace(ACCURATE["STANDALONE"], algorithm="EAGLE"), "STANDALONE"),
    "stray tensor": (changed(THIRD, tensors={"gate.weight": np.ones(3, np.float32)}), "gate.weight"),
    "missing norm": (changed(THIRD, norm_before_fc=True), "input_norm.weight is missing"),
    "no taps": (changed(THIRD, eagle_config={"use_aux_hidden_state": False}), "use_aux_hidden_state"),
    "other method": (changed(FIRST, speculators_model_type="dflash"), "dflash"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_heads(tmp_path, name):
    head, part = REFUSED[name]
    target, flags = head.write_pair(tmp_path)
    line = failure(start(target, *flags))
    assert "the draft model" in line and part in line, line


def test_mtp_layers_are_refused_by_name(tmp_path):
    target = MODELS["deepseek_v3-yarn"].write(tmp_path)
    assert "NEXTN" in failure(
        start(target, "--speculative-algorithm", "NEXTN", "--speculative-draft-model-path", target)
    )
