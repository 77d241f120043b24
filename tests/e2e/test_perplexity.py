"""`updraft perplexity`, against the same figures worked out from the server's logprobs."""

import dataclasses
import json

import numpy as np
import pytest
from harness import failure, run, serve
from tiny_models import MODELS, byte_tokenizer

MODEL = MODELS["llama-tied"]
TEXT = (
    "Café prices rose.\nThe waiter, who had seen it all, shrugged.\n\nNobody left a tip that day.\n" * 2
    + "End"
)
WINDOW = 70  # more than a slice of logits, and the last window is short


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    noise = np.random.default_rng(0)
    tensors = {name: v * noise.normal(1, 0.05, v.shape).astype("f4") for name, v in MODEL.tensors().items()}
    return MODEL.write(tmp_path_factory.mktemp("noisy"), tensors)


def score(model, *flags, text=TEXT):
    result = run("perplexity", model, "--json", "--window", WINDOW, *flags, input=text)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def served(folder, opening=(), warm_up=1):
    """The logprobs of the whole vocabulary before each scored token, and each such token's loss."""
    ids, step = list(TEXT.encode()), WINDOW - len(opening)
    every = {"logprob_start_len": 0, "token_ids_logprob": list(range(MODEL.config["vocab_size"]))}
    rows, targets = [], []
    with serve(folder) as server:
        for window in ([*opening, *ids[at : at + step]] for at in range(0, len(ids), step)):
            meta = server.generate(window, every, max_new_tokens=0)["meta_info"]
            rows += [[entry[0] for entry in row] for row in meta["input_token_ids_logprobs"][warm_up:]]
            targets += window[warm_up:]
    return np.array(rows), -np.array(rows)[np.arange(len(rows)), targets]


def estimate(key, values):
    return {key: values.mean(), f"{key}_error": values.std(ddof=1) / len(values) ** 0.5}


def alone(losses):
    return {"tokens": len(losses), **estimate("loss", losses), "perplexity": np.exp(losses.mean())}


def test_every_figure_follows_from_the_logprobs(model, noisy):
    (ours, losses), (theirs, reference_losses) = served(noisy), served(model)
    agreement = (ours.argmax(1) == theirs.argmax(1)).mean()
    assert 0.05 < agreement < 0.95
    assert score(noisy, "--reference", model) == pytest.approx(
        alone(losses)
        | estimate("reference_loss", reference_losses)
        | estimate("added_loss", losses - reference_losses)
        | estimate("kl_divergence", (np.exp(theirs) * (theirs - ours)).sum(1))
        | {"reference_perplexity": np.exp(reference_losses.mean()), "top1_agreement": agreement},
        rel=1e-4,
    )


def test_every_window_opens_with_the_start_token_and_may_warm_up(tmp_path):
    folder = MODEL.write(tmp_path)
    ends = {"cls": ["<s>", 1], "sep": ["</s>", 2]}
    pieces = [{"SpecialToken": {"id": ends[key][0], "type_id": 0}} for key in ("cls", "sep")]
    processor = {
        "type": "TemplateProcessing",
        "single": [pieces[0], {"Sequence": {"id": "A", "type_id": 0}}, pieces[1]],
        "special_tokens": {name: {"id": name, "ids": [id]} for name, id in (ends["cls"], ends["sep"])},
    }
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer() | {"post_processor": processor}))
    expected = alone(served(folder, [1], 20)[1])
    assert score(folder, "--warm-up", 20, "--chunked-prefill-size", 16) == pytest.approx(expected, rel=1e-5)


def test_chunks_and_threads_change_nothing_and_a_model_equals_itself(model):
    scores = score(model, "--reference", model, "--threads", 3, "--chunked-prefill-size", 17)
    assert scores.items() >= score(model, "--threads", 1).items()
    assert (scores["kl_divergence"], scores["added_loss"], scores["top1_agreement"]) == (0, 0, 1)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_file_as_people_save_it(model, tmp_path, ending):
    path = tmp_path / "mon été.txt"
    path.write_bytes(b"\xef\xbb\xbf" + (TEXT + "\n\n").replace("\n", ending).encode())
    assert score(model, "--text-file", path, text="") == score(model)


def test_the_table_and_the_progress(model):
    result = run("perplexity", model, "--token-limit", 30, input=TEXT)
    loss = score(model, text=TEXT[:29])["loss"]  # the é is two tokens
    assert result.stdout.split()[:4] == ["tokens", "29", "loss", f"{loss:.5f}"]
    assert "scoring: 0% of 30 tokens" in result.stderr
    assert run("perplexity", model, "--log-level", "error", input=TEXT).stderr == ""


def test_another_vocabulary_is_refused(model, tmp_path):
    dataclasses.replace(MODEL, config=MODEL.config | {"vocab_size": 300}).write(tmp_path)
    line = failure(run("perplexity", model, "--reference", tmp_path, input=TEXT))
    assert "263 tokens and the reference one of 300" in line

    tokenizer = byte_tokenizer()
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (MODEL.write(tmp_path) / "tokenizer.json").write_text(json.dumps(tokenizer))
    line = failure(run("perplexity", model, "--reference", tmp_path, input=TEXT))
    assert 'token 97 is "a" in the model and "b" in the reference' in line


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"\r\n", (), "holds no text"),
        (b"a", (), "the text has 1 tokens"),
        (b"caf\xe9", (), "is not UTF-8"),
        (b"text", ("--window", 2000), "2000 tokens, but the model takes 1024"),
        (b"text", ("--warm-up", 512), "leaves nothing to score"),
        (b"text", ("--reference-quantization", "mxfp4"), "needs --reference"),
        (b"text", ("--reference", "./no such folder"), "the reference: the folder"),
    ],
)
def test_refusals(model, tmp_path, content, flags, message):
    (tmp_path / "text").write_bytes(content)
    assert message in failure(run("perplexity", model, "--text-file", tmp_path / "text", *flags))
