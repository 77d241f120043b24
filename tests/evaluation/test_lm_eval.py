"""lm-evaluation-harness, unchanged, gives SmolLM2 the same scores through Updraft as in transformers."""

import json
import os

import huggingface_hub
import pytest
from harness import SMOLLM2, serve
from scoring import REFERENCE, evaluate

# The client would otherwise send loopback traffic to a proxy that the environment names.
for name in ["no_proxy", "NO_PROXY"]:
    os.environ[name] = ",".join(filter(None, ["127.0.0.1", os.environ.get(name)]))

EXPECTED = json.loads(REFERENCE.read_text())

# The bounds on a choice's mean gap are those that test_accuracy.py has for a single token.
PRECISIONS = {"default": ((), 0.04), "float32": (("--dtype", "float32"), 0.0001)}


@pytest.fixture(scope="module")
def folder():
    files = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
    try:
        return huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=files)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {error}")


@pytest.fixture(scope="module", params=PRECISIONS)
def server(request, folder):
    flags, bound = PRECISIONS[request.param]
    with serve(folder, *flags) as server:
        server.bound = bound
        yield server


@pytest.mark.parametrize(
    ("kind", "path", "options"),
    [
        ("local-completions", "/v1/completions", {}),
        ("local-completions", "/v1/completions", {"batch_size": 4, "num_concurrent": 3}),
        ("sglang-generate", "/generate", {"batch_size": 4}),
        ("local-chat-completions", "/v1/chat/completions", {}),
    ],
    ids=["completions", "batches", "generate", "chat"],
)
def test_the_scores_are_those_of_transformers(server, folder, kind, path, options):
    chat = "chat" in kind
    actual = evaluate(kind, {"model": folder, "base_url": server.url + path} | options, chat)
    expected = EXPECTED["chat" if chat else "plain"]
    assert actual.keys() == expected.keys()
    for task, wanted in expected.items():
        got = actual[task]
        print(task, got["metrics"], "transformers:", wanted["metrics"])
        if task == "updraft_answers":
            assert got == wanted
            continue
        gaps = [abs(ours - theirs) for ours, theirs in zip(got["replies"], wanted["replies"], strict=True)]
        print("gaps in loglikelihood: mean", sum(gaps) / len(gaps), "largest", max(gaps))
        assert got["metrics"] == pytest.approx(wanted["metrics"], abs=server.bound / 4)
        assert task != "updraft_choices" or sum(gaps) / len(gaps) < server.bound
