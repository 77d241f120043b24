"""Reading a tokenizer's files, sound and damaged."""

import json
import random

import pytest
from tokenizer_kit import (
    CORRUPT,
    FAMILIES,
    NOT_FOUND,
    UNSUPPORTED,
    added,
    metaspace,
    open_driver,
    replace,
    sequence,
    split,
    strip,
    template,
)

MODEL = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "\0": 3, '"😀\\': 4}, "merges": [["a", "b"]]}
FUSE = {"type": "Fuse"}


@pytest.fixture
def driver(tmp_path):
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    with open_driver(folder) as opened:
        yield opened


def load(driver, **parts):
    return driver.load_bytes(json.dumps({"model": MODEL, "decoder": FUSE} | parts).encode())


def test_any_layout_of_the_same_json(driver):
    description = {"vocab": {"merges": []}, "decoder": FUSE, "model": dict(reversed(MODEL.items()))}
    for content in [
        json.dumps(description, separators=(",", ":")).encode(),
        json.dumps(description, ensure_ascii=False, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    ]:
        assert driver.load_bytes(content) == {"size": 5, "eos": -1}
        assert driver.call("encode", text="aab\0") == [0, 2, 3]
        assert driver.call("decode", ids=[4, 3, -1, 5, 2]) == '"😀\\\0ab'


@pytest.mark.parametrize(
    ("config", "special_map", "eos"),
    [
        ({"eos_token": "</s>", "model_max_length": 10**30}, {"eos_token": "a"}, 5),
        ({"eos_token": {"content": "ab", "lstrip": False}}, None, 2),
        ({"eos_token": None}, {"eos_token": {"content": "</s>"}}, 5),
        (None, {"eos_token": "b"}, 1),
        ({"eos_token": "absent"}, None, -1),
        ({}, {}, -1),
    ],
)
def test_eos_token(driver, config, special_map, eos):
    for name, content in [("tokenizer_config.json", config), ("special_tokens_map.json", special_map)]:
        if content is not None:
            (driver.folder / name).write_text(json.dumps(content), encoding="utf-8-sig")
    assert load(driver, added_tokens=[added("</s>")]) == {"size": 6, "eos": eos}


@pytest.mark.parametrize("content", ['{"eos_token": 2}', '{"eos_token": '])
def test_bad_config(driver, content):
    (driver.folder / "tokenizer_config.json").write_text(content)
    reply = load(driver)
    assert reply["status"] == CORRUPT and "tokenizer_config.json" in reply["error"]


def test_missing_file(driver):
    reply = driver.call("load", folder=str(driver.folder))
    assert reply["status"] == NOT_FOUND and "tokenizer.json is missing" in reply["error"]


def nested(depth):
    return sequence("normalizers", nested(depth - 1)) if depth else {"type": "NFC"}


REFUSALS = [
    ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, UNSUPPORTED, '"Unigram"'),
    ({"model": MODEL | {"dropout": 0.1}}, UNSUPPORTED, '"dropout"'),
    ({"model": MODEL | {"end_of_word_suffix": "</w>"}}, UNSUPPORTED, '"end_of_word_suffix"'),
    (
        {"normalizer": sequence("normalizers", {"type": "Precompiled"})},
        UNSUPPORTED,
        'normalizer: type "Precompiled"',
    ),
    ({"normalizer": nested(20)}, UNSUPPORTED, "nest deeper"),
    ({"normalizer": sequence("normalizers", *[nested(0)] * 40)}, UNSUPPORTED, "limit of 32 steps"),
    ({"pre_tokenizer": {"type": "Whitespace"}}, UNSUPPORTED, 'pre_tokenizer: type "Whitespace"'),
    ({"pre_tokenizer": split("a", "Sideways")}, UNSUPPORTED, '"Sideways"'),
    ({"pre_tokenizer": split(r"a\b")}, UNSUPPORTED, r'syntax at "\b"'),
    ({"pre_tokenizer": split("[[:alpha:]]")}, UNSUPPORTED, 'syntax at "[:alpha:]]"'),
    ({"pre_tokenizer": split(r"[a\P{L}]")}, UNSUPPORTED, r'syntax at "\P{L}]"'),
    ({"pre_tokenizer": split("(?m:.)")}, UNSUPPORTED, 'syntax at "(?m'),
    ({"pre_tokenizer": split(r"\p{Nonsense}")}, UNSUPPORTED, "Nonsense"),
    ({"pre_tokenizer": split("(" * 5000)}, UNSUPPORTED, "nest deeper"),
    ({"post_processor": {"type": "BertProcessing"}}, UNSUPPORTED, '"BertProcessing"'),
    ({"decoder": {"type": "WordPiece"}}, UNSUPPORTED, 'decoder: type "WordPiece"'),
    (
        {"decoder": sequence("decoders", FUSE, replace("a", "b"))},
        UNSUPPORTED,
        "Replace: it is not supported at",
    ),
    ({"decoder": sequence("decoders", FUSE, strip(stop=1))}, UNSUPPORTED, '"stop"'),
    ({"added_tokens": [added("a" * 5000)]}, UNSUPPORTED, "limit of 4096"),
    ({"model": None}, CORRUPT, "model"),
    ({"model": MODEL | {"vocab": {}}}, CORRUPT, "vocabulary is empty"),
    ({"model": MODEL | {"vocab": {"a": -1}}}, CORRUPT, 'id of "a"'),
    ({"model": MODEL | {"vocab": {"a": 10**30}}}, CORRUPT, 'id of "a"'),
    ({"model": MODEL | {"merges": [["b", "a"]]}}, CORRUPT, 'merge 1: "ba" is not in the vocabulary'),
    ({"model": MODEL | {"merges": ["ab"]}}, CORRUPT, "two tokens"),
    ({"model": MODEL | {"merges": [["a", "\ud800"]]}}, CORRUPT, "escape"),
    ({"model": MODEL | {"byte_fallback": "yes"}}, CORRUPT, '"byte_fallback" must be true or false'),
    ({"pre_tokenizer": split("[a")}, CORRUPT, "ends too early"),
    ({"pre_tokenizer": metaspace("first", True) | {"replacement": ""}}, CORRUPT, "one character"),
    ({"post_processor": template([5])}, CORRUPT, "from 0 to 4"),
    ({"added_tokens": [added("a"), {"content": 1}]}, CORRUPT, 'added_tokens[1]: "content"'),
]


def test_refusals_name_their_cause(driver):
    for parts, status, message in REFUSALS:
        reply = load(driver, **parts)
        assert (
            reply["status"] == status and message in reply["error"] and "tokenizer.json" in reply["error"]
        ), reply


def test_every_truncation_is_an_error(driver):
    content = json.dumps({"added_tokens": [added('"')], "model": MODEL}).encode()
    for length in range(len(content)):
        assert driver.load_bytes(content[:length])["status"] == CORRUPT, length


def fields(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []:
        yield value, key
        yield from fields(value[key])


@pytest.mark.parametrize("family", ["kimi", "llama2-tinyllama", "mistral"])
def test_damage_never_crashes(driver, family):
    rng = random.Random(3)
    sound = json.dumps(FAMILIES[family]() | {"model": MODEL})
    refused = 0
    for turn in range(200):
        if turn % 2:
            content = bytearray(sound.encode())
            content[rng.randrange(len(content))] = rng.choice(b'\0"\\{}[],:-9&(\xff')
        else:
            description = json.loads(sound)
            parent, key = rng.choice(list(fields(description)))
            parent[key] = rng.choice([None, True, -1, 2**40, 0.5, "", "\0", "a", [], [[]], {}])
            content = json.dumps(description).encode()
        if "error" in driver.load_bytes(content):
            refused += 1
        else:
            ids = driver.call("encode", text=" ab <s>\0é ", special=True)
            assert isinstance(driver.call("decode", ids=ids), str)
    assert 50 < refused < 200
