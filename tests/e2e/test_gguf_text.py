"""A GGUF file's tokenizer against the tokenizer.json that it came from, and its chat templates."""

import json

import pytest
from gguf_kit import File, convert, tokenizer_keys
from harness import SMOLLM2, failure, run, serve
from test_accuracy import GRANITE
from test_tokenizer import compare
from tiny_models import MODELS
from tokenizer_kit import (
    CORRUPT,
    DIGITS,
    FAMILIES,
    NOT_FOUND,
    PIECE_DECODERS,
    PLAIN,
    UNSUPPORTED,
    WHOLE_WORDS,
    byte_bpe,
    open_driver,
    piece_bpe,
    replace,
    sequence,
    split,
    template,
    words,
)
from tokenizers import Tokenizer
from transformers.tokenization_utils_base import generate_merges


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with open_driver(tmp_path_factory.mktemp("tokenizer")) as opened:
        yield opened


def load(driver, keys, architecture="llama", **more):
    file = File(architecture, keys, {}).changed(
        {f"tokenizer.ggml.{key}": value for key, value in more.items()}
    )
    return driver.call("load", gguf=str(file.write(driver.folder / "m.gguf")))


def check(driver, description, pre, rounds=100, **more):
    reference = Tokenizer.from_str(json.dumps(description))
    size = reference.get_vocab_size()
    assert load(driver, tokenizer_keys(description, pre, size + 5), **more).get("size") == size
    compare(driver, reference, rounds)


@pytest.mark.parametrize(
    "model, architecture, pre", [(SMOLLM2, "llama", "smollm"), (GRANITE, "granitemoe", "refact")]
)
def test_published_tokenizer(driver, hub_folder, model, architecture, pre):
    folder = hub_folder(model, "tokenizer.json", "tokenizer_config.json")
    check(driver, json.loads((folder / "tokenizer.json").read_text()), pre, 300, architecture=architecture)


DEEPSEEK_SCRIPTS = "[一-龥ࠀ-一가-퟿]+"
SHAPES = {
    "gpt-2": FAMILIES["gpt2"],
    "refact": FAMILIES["smollm2-granite"],
    "llama-bpe": FAMILIES["llama3"],
    "glm4": lambda: byte_bpe(words(PLAIN, r"\p{N}{1,3}"), model=WHOLE_WORDS),
    "dbrx": lambda: byte_bpe(words(PLAIN, r"\p{N}{1,3}")),
    "qwen2": FAMILIES["qwen"],
    "tekken": lambda: FAMILIES["tekken"]() | {"post_processor": template([1500])},
    "gpt-4o": FAMILIES["gpt-oss"],
    "kimi-k2": FAMILIES["kimi"],
    "deepseek-coder": lambda: byte_bpe(
        *map(split, [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS]), DIGITS
    ),
    "deepseek-v3": FAMILIES["deepseek-v3"],
}


@pytest.mark.parametrize("pre", SHAPES)
def test_named_pre_tokenizer(driver, pre):
    check(driver, SHAPES[pre](), pre, bos_token_id=1500)


def test_deepseek_llm(driver):
    """The family's stand-in has only the commoner scripts of the real list of letters."""
    description = FAMILIES["deepseek-v2"]()
    reference = Tokenizer.from_str(json.dumps(description))
    load(driver, tokenizer_keys(description, "deepseek-llm"))
    for text in ["The other é привет 世界한글 42, don't!?\r\n  ΟΔΟΣ。 camelCase  ", "a\n\n  the://3.14 नमस्ते"]:
        assert driver.call("encode", text=text) == reference.encode(text).ids


def scored_pieces(**parts):
    """With the merges that transformers derives from a SentencePiece model."""
    description = piece_bpe(**parts)
    vocabulary = description["model"]["vocab"]
    scores = {piece: -id for piece, id in vocabulary.items() if id > 258}
    description["model"]["merges"] = [list(pair) for pair in generate_merges(vocabulary, scores)]
    return description


def test_sentencepiece(driver):
    check(driver, scored_pieces(), None, 300)


def test_sentencepiece_without_a_prefix_and_with_an_end(driver):
    description = scored_pieces(
        normalizer=replace(" ", "▁"),
        decoder=sequence("decoders", *PIECE_DECODERS),
        post_processor=template([], [2]),
    )
    check(driver, description, None, add_space_prefix=False, add_bos_token=False, add_eos_token=True)


@pytest.mark.parametrize(
    "keys, status, part",
    [
        ({"pre": "novel"}, UNSUPPORTED, 'tokenizer.ggml.pre is "novel"'),
        ({"pre": "gpt-2 phi-2"}, UNSUPPORTED, "tokenizer.ggml.pre is"),
        ({"pre": None}, UNSUPPORTED, "tokenizer.ggml.pre is missing"),
        ({"model": "t5"}, UNSUPPORTED, 'tokenizer.ggml.model is "t5"'),
        ({"model": None}, UNSUPPORTED, "tokenizer.ggml.model is missing"),
        ({"model": "llama", "remove_extra_whitespaces": True}, UNSUPPORTED, "remove_extra_whitespaces"),
        ({"model": "llama", "scores": [0.0, float("nan"), 0.0]}, CORRUPT, "score of token 1 is NaN"),
        ({"model": "llama", "tokens": ["a", "b", "a" * 257]}, UNSUPPORTED, "token 2 is longer"),
        ({"tokens": None}, NOT_FOUND, "no tokenizer"),
        ({"tokens": [b"a", b"b", b"\xff"]}, CORRUPT, "token 2 is not UTF-8"),
        ({"token_type": [1, 1]}, CORRUPT, "2 items for 3 tokens"),
        ({"merges": ["ab"]}, CORRUPT, "merge 1 is not two tokens"),
        ({"merges": ["a c"]}, CORRUPT, '"c" is not in the vocabulary'),
    ],
)
def test_refused_tokenizer(driver, keys, status, part):
    reply = load(driver, {}, **({"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"]} | keys))
    assert reply["status"] == status and part in reply["error"] and "--tokenizer-path" in reply["error"], (
        reply
    )


# ---- In a model ----

MODEL = MODELS["llama-tied"]


def test_tokenizer_path_stands_in_for_an_unknown_tokenizer(tmp_path):
    good = convert(MODEL).write(tmp_path / "good.gguf")
    bad = convert(MODEL).changed({"tokenizer.ggml.pre": "novel"}).write(tmp_path / "bad.gguf")
    folder = MODEL.write(tmp_path / "original")

    def generate(model, *flags):
        return run(
            "generate",
            "--model-path",
            model,
            "--prompt",
            "Hi",
            "--temperature",
            0,
            "--max-new-tokens",
            8,
            *flags,
        )

    assert "--tokenizer-path" in failure(generate(bad))
    expected = generate(folder).stdout
    assert expected.strip()
    for model, tokenizer in [(bad, folder), (bad, good), (folder, good)]:
        assert generate(model, "--tokenizer-path", tokenizer).stdout == expected


def test_chat_templates(tmp_path):
    """Each token is a byte, so a prompt's length tells which template wrote it."""
    keys = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token * 10 }}",
        "tokenizer.chat_template.terse": "{{ messages[0].content }}",
        "tokenizer.chat_templates": ["terse"],
        "tokenizer.ggml.bos_token_id": ord("^"),
        "tokenizer.ggml.eos_token_id": ord("$"),
        "tokenizer.ggml.add_bos_token": True,
    }
    path = convert(MODEL).changed(keys).write(tmp_path / "m.gguf")
    request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    for flags, length in [((), len("^Hello") + 10), (("--chat-template", "terse"), len("Hello"))]:
        with serve(path, *flags) as server:
            assert server.call("/v1/chat/completions", request)["usage"]["prompt_tokens"] == length
            assert server.generate("Hello", max_new_tokens=1)["meta_info"]["prompt_tokens"] == len("^Hello")
