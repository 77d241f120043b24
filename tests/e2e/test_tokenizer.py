"""Ids and decoded text must equal those of the `tokenizers` package."""

import itertools
import random
import unicodedata

import pytest
from harness import SMOLLM2
from tokenizer_kit import (
    DIGITS,
    FAMILIES,
    INVALID,
    PIECE_DECODERS,
    added,
    byte_bpe,
    byte_level,
    metaspace,
    open_driver,
    piece_bpe,
    random_text,
    replace,
    sequence,
    split,
    strip,
    template,
)
from tokenizers import Tokenizer

BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
KNOWN_FAULTS = ["", " ", "<s>G", "½", "e\u0301"]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with open_driver(tmp_path_factory.mktemp("tokenizer")) as opened:
        yield opened


def check_encoding(driver, reference, text, special=False):
    ids = reference.encode(text, add_special_tokens=special).ids
    is_same = driver.call("encode", text=text, special=special) == ids  # pytest is slow to compare long lists
    assert is_same, ascii(text[:500])
    return ids


def compare(driver, reference, rounds=60):
    rng = random.Random(2)
    extra = [token.content for token in reference.get_added_tokens_decoder().values()]
    size = reference.get_vocab_size()
    for text in KNOWN_FAULTS + [random_text(rng, extra) for _ in range(rounds)]:
        ids = check_encoding(driver, reference, text, special=rng.random() < 0.5)
        if rng.random() < 0.5:  # broken characters, and ids without a token
            ids = [rng.choice([id, id, id, rng.randrange(300), rng.randrange(size + 20)]) for id in ids]
        skip = rng.random() < 0.5
        assert driver.call("decode", ids=ids, skip=skip) == reference.decode(ids, skip), ids


@pytest.mark.parametrize(
    "model", [SMOLLM2, "ibm-granite/granite-3.1-1b-a400m-instruct", "openai-community/gpt2"]
)
def test_published_tokenizer(driver, hub_folder, model):
    folder = hub_folder(model, "tokenizer.json", "tokenizer_config.json")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert driver.call("load", folder=str(folder))["size"] == reference.get_vocab_size()
    compare(driver, reference, 400)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(driver, family):
    compare(driver, driver.load(FAMILIES[family]()), 250)


@pytest.mark.parametrize("family", FAMILIES)
def test_long_runs(driver, family):
    reference = driver.load(FAMILIES[family]())
    check_encoding(driver, reference, "a" * 131072)
    check_encoding(driver, reference, " " * 4096 + "a" + "\n" * 4096 + "A" * 4096 + "7" * 4096)


@pytest.mark.parametrize(
    ("family", "unit"),
    [("kimi", "a"), ("gpt-oss", "A"), ("llama3", " "), ("deepseek-v2", " "), ("mistral", " ")],
)
def test_million_character_run(driver, family, unit):
    """Quadratic work or deep recursion would not come back."""
    driver.load(FAMILIES[family]())
    text = "x" + unit * 1310720 + "x"
    is_same = driver.call("decode", ids=driver.call("encode", text=text)) == text
    assert is_same


@pytest.mark.parametrize(
    "model", [{}, {"byte_fallback": False}, {"byte_fallback": False, "unk_token": None}], ids=str
)
def test_a_word_of_many_windows(driver, model):
    """Nothing cuts this text into words. The unknown characters fill whole windows."""
    reference = driver.load(piece_bpe(model))
    rng = random.Random(4)
    for unknown in ["", "世" * 3000, "a世" * 3000]:
        text = random_text(rng, length=9000) + unknown + random_text(rng, length=9000)
        check_encoding(driver, reference, text.replace("<", ""))


def test_a_word_whose_end_decides_its_start(driver):
    """Later pairs merge first, so whether the first two characters do depends on the length."""
    word = "".join(map(chr, range(0x4E00, 0x4E00 + 9001)))
    merges = list(itertools.pairwise(word))[::-1]
    vocabulary = {token: id for id, token in enumerate([*word, *map("".join, merges)])}
    reference = driver.load({"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}})
    for length in (1366, 1367, 2733, 9000, 9001):
        check_encoding(driver, reference, word[:length])


def test_tokens_longer_than_a_window(driver):
    runs = ["a" * 2**power for power in range(15)]
    vocabulary = {token: id for id, token in enumerate([*runs, "b"])}
    merges = [[run, run] for run in runs[:-1]]
    reference = driver.load({"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}})
    for text in ["a" * 50_001, "b" * 4000 + "a" * 20_000 + "b" * 9000, ("a" * 1025 + "b") * 20]:
        check_encoding(driver, reference, text)


def test_long_run_of_marks(driver):
    reference = driver.load(FAMILIES["qwen"]())
    check_encoding(driver, reference, "a" + "\u0301\u0323" * 65536)


@pytest.mark.parametrize(("behavior", "invert"), list(itertools.product(BEHAVIORS, [False, True])))
@pytest.mark.parametrize("pattern", [{"String": " "}, {"Regex": r"\s|e"}, {"Regex": r"\p{L}*"}], ids=str)
def test_split(driver, pattern, behavior, invert):
    compare(driver, driver.load(byte_bpe(split("", behavior, invert) | {"pattern": pattern})), 25)


@pytest.mark.parametrize(
    "regex",
    [
        r"\w+|[^\w\s]+",
        r"\W\d|\D\S|[\S\d]{3}",
        r"^.|.$|\A..|..\z",
        r"\p{N}{1,3}+|\p{L}{2}?e|(?:t|h){,2}r|x{|\p{L}{2,3}?",
        r" ?[^(\s|[.,!?…。，、])]+",
        r"[]^a-]|[t[-h]]|\v|\x20\u0061|\x{4E16}",
        r"(?i)the|\P{L}\p{Cyrillic}+|[\S&&[^\p{L}]&&[^.]]+",
        r"'(?i:[sdmt]|ll)|[^\r\n\p{L}]?+\p{L}++|(?<=\d)\.|(?=e)",
    ],
)
def test_regex_dialect(driver, regex):
    compare(driver, driver.load(byte_bpe(split(regex, "Removed"))))


@pytest.mark.parametrize(
    "step",
    [DIGITS | {"individual_digits": False}, byte_level(True, True)]
    + [{"type": "Punctuation", "behavior": behavior} for behavior in BEHAVIORS],
    ids=str,
)
def test_pre_tokenizer(driver, step):
    compare(driver, driver.load(byte_bpe(split("the"), step)))


NORMALIZERS = [
    *({"type": name} for name in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase"]),
    *(
        {"type": "Strip", "strip_left": left, "strip_right": right}
        for left, right in [(True, False), (False, True)]
    ),
    {"type": "Prepend", "prepend": "7"},
    replace(r"\s{2,}|\p{L}{2}", "_", "Regex"),
    replace(r"e*", "-", "Regex"),
    replace("a", ""),
]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=str)
def test_normalizer(driver, normalizer):
    """Metaspace's "first" also shows which characters stem from the first one."""
    steps = sequence("pretokenizers", DIGITS, metaspace("first", True))
    tokens = [added("<s>"), added("ÉHTTP½", normalized=True)]
    compare(
        driver, driver.load(piece_bpe(normalizer=normalizer, pre_tokenizer=steps, added_tokens=tokens)), 150
    )


@pytest.mark.parametrize(
    ("scheme", "splits"), list(itertools.product(["always", "first", "never"], [False, True]))
)
def test_metaspace(driver, scheme, splits):
    part = metaspace(scheme, splits)
    compare(driver, driver.load(piece_bpe(normalizer=None, pre_tokenizer=part, decoder=part)))


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
def test_added_token_flags(driver, flags):
    options = dict(zip(["lstrip", "rstrip", "single_word", "normalized"], flags, strict=True))
    tokens = [added(text, **options) for text in ["<x>", "<x>>", "the", "世", "e"]]
    tokens += [added("ther", special=False), added("\t"), added("<x>", **options), added("")]
    compare(
        driver, driver.load(byte_bpe(use_regex=True, added_tokens=tokens, normalizer={"type": "Lowercase"}))
    )


@pytest.mark.parametrize(
    "model",
    [
        {"byte_fallback": False},
        {"byte_fallback": False, "fuse_unk": False},
        {"byte_fallback": False, "unk_token": None},
    ],
    ids=str,
)
def test_unknown_characters(driver, model):
    compare(driver, driver.load(piece_bpe(model)))


def test_incomplete_byte_fallback(driver):
    description = piece_bpe(post_processor=template([1, 0], [2]))
    vocabulary = description["model"]["vocab"]
    vocabulary["<unused>"] = vocabulary.pop("<0x0A>")
    compare(driver, driver.load(description), 150)


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        {"type": "ByteFallback"},
        sequence("decoders", *PIECE_DECODERS, strip(start=3)),
        sequence("decoders", strip("▁", 2), replace(r"\p{Lu}+", "^", "Regex")),
        sequence("decoders", replace("t", "at"), strip("t", 0, 1)),
        sequence("decoders", metaspace("always", True), *PIECE_DECODERS[1:]),
        sequence("decoders", byte_level(), strip("▁")),
    ],
    ids=range(7),
)
def test_decoder(driver, decoder):
    compare(driver, driver.load(piece_bpe(decoder=decoder)))


def rare_characters():
    """Marks, characters that decompose or change case, and a sample of the rest, assigned or not."""
    for code in itertools.chain(range(0xAC00), range(0xF900, 0x20000), range(0x2B700, 0x32400, 50)):
        character = chr(code)
        changes = unicodedata.decomposition(character) or character.lower() != character
        if code % 23 == 0 or changes or unicodedata.category(character)[0] in "MP":
            yield character


@pytest.mark.parametrize("name", ["NFC", "NFKD", "Lowercase"])
def test_normalizer_on_rare_characters(driver, name):
    reference = driver.load(byte_bpe(normalizer={"type": name}, added_tokens=[]))
    text = "".join(f"{rare}{unicodedata.normalize('NFD', rare)}\u0334 " for rare in rare_characters())
    is_same = driver.call(
        "decode", ids=driver.call("encode", text=text)
    ) == reference.normalizer.normalize_str(text)
    assert is_same


@pytest.mark.parametrize(
    "step",
    [split(rf"\p{{{name}}}", "Removed") for name in ["L", "N", "S", "Han"]]
    + [{"type": "Punctuation", "behavior": "Removed"}],
    ids=str,
)
def test_classes_on_rare_characters(driver, step):
    check_encoding(driver, driver.load(byte_bpe(step)), "".join(rare_characters()))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"pre_tokenizer": split("(?:a|aa)+[bc]")}, "cannot search this text"),
        ({"normalizer": sequence("normalizers", *[replace("a", "aaaa")] * 30)}, "times as long"),
        ({"model": {"unk_token": "?", "vocab": {"t": 0, "h": 1, "e": 2}, "merges": []}}, 'no token for "a"'),
    ],
)
def test_flawed_description_fails_that_text_alone(driver, parts, message):
    reference = driver.load(byte_bpe() | parts)
    reply = driver.call("encode", text="a" * 100 + " b")
    assert reply["status"] == INVALID and message in reply["error"]
    check_encoding(driver, reference, "the")
