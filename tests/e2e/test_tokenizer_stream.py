"""The text stream, against decoding the whole reply again after every token."""

import random
import re

import pytest
from tokenizer_kit import FAMILIES, INVALID, metaspace, open_driver, piece_bpe, random_text

DECODERS = {
    "byte-level": FAMILIES["llama3"],
    "byte-fallback": piece_bpe,
    "metaspace": lambda: piece_bpe(decoder=metaspace("always", True)),
}
PATTERNS = [
    r"\d\d+",
    r"(?<=e)\s+t",
    r"^the",
    r"[Tt]h\w*\s",
    r"\n\n|世.",
    r"(?s)a.*?\.",
    r"([a-z])\1",
    r"e\Z",
    r"\ufffd{2}",
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with open_driver(tmp_path_factory.mktemp("stream")) as opened:
        yield opened


def random_reply(rng, reference):
    ids = reference.encode(random_text(rng, ["<s>", "<|end|>"], 16), add_special_tokens=False).ids
    return [id if rng.random() < 0.9 else rng.randrange(260) for id in ids]


def first_stop(text, stop, stop_regex):
    patterns = [(re.escape(string), string) for string in stop] + [
        (pattern, pattern) for pattern in stop_regex
    ]
    found = [(*match.span(), name) for pattern, name in patterns if (match := re.search(pattern, text))]
    return min(found, key=lambda match: match[:2], default=None)


def spell(reference, *pieces):
    """Each piece is encoded alone."""
    return [id for piece in pieces for id in reference.encode(piece, add_special_tokens=False).ids]


@pytest.mark.parametrize("decoder", DECODERS)
def test_pieces_join_to_the_whole_text(driver, decoder):
    reference, rng = driver.load(DECODERS[decoder]()), random.Random(4)
    for _ in range(400):
        ids, skip = random_reply(rng, reference), rng.random() < 0.5
        assert "".join(driver.call("stream", ids=ids, skip=skip)["pieces"]) == reference.decode(ids, skip), (
            ids
        )


@pytest.mark.parametrize("decoder", DECODERS)
def test_random_stops(driver, decoder):
    reference, rng = driver.load(DECODERS[decoder]()), random.Random(5)
    stopped = 0
    for _ in range(600):
        ids, keep = random_reply(rng, reference), rng.random() < 0.3
        whole = reference.decode(ids, False)
        starts = rng.choices(range(len(whole)), k=rng.randrange(4)) if whole else []
        stop = [whole[at : at + rng.randint(1, 6)] + rng.choice(["", "", "e", "\ufffd"]) for at in starts]
        stop_regex = rng.sample(PATTERNS, rng.randrange(3))
        reply = driver.call("stream", ids=ids, stop=stop, stop_regex=stop_regex, keep=keep)
        taken = len(reply["pieces"]) - 1

        # A character that is still incomplete decodes as U+FFFD, but is not text yet.
        for count in range(taken):
            text = reference.decode(ids[:count], False)
            assert text.endswith("\ufffd") or not first_stop(text, stop, stop_regex), (ids, stop, stop_regex)
        text = reference.decode(ids[:taken], False)
        candidates = [text, text.removesuffix("\ufffd")] if reply["matched"] else [text]
        outcomes = []
        for candidate in candidates:
            match = first_stop(candidate, stop, stop_regex)
            if match:
                outcomes.append((candidate[: match[keep]], match[2]))
            if not reply["matched"] and (not match or text.endswith("\ufffd")):
                outcomes.append((candidate[: match[keep]] if match else candidate, None))
        assert ("".join(reply["pieces"]), reply["matched"]) in outcomes, (ids, stop, stop_regex)
        stopped += reply["matched"] is not None
    assert 200 < stopped < 550


def test_only_a_possible_stop_is_held_back(driver):
    reference = driver.load(FAMILIES["llama3"]())
    ids = spell(reference, *"xaaabaac")
    for stops in [{"stop": ["aac"]}, {"stop_regex": ["a{2}c"]}]:
        assert driver.call("stream", ids=ids, **stops)["pieces"] == ["x", "", "", "a", "aab", "", "", "", ""]
        assert driver.call("stream", ids=ids[:3], **stops) == {"pieces": ["x", "", "", "aa"], "matched": None}


def test_text_sharing_a_token_with_the_stop(driver):
    reference = driver.load(FAMILIES["llama3"]())
    ids = spell(reference, "<think>", "a")
    assert driver.call("stream", ids=ids, stop=["nk", "hin"]) == {"pieces": ["<t", ""], "matched": "hin"}
    assert driver.call("stream", ids=ids, stop=["nk", "hin"], keep=True)["pieces"] == ["<thin", ""]
    assert driver.call("stream", ids=ids, stop=["nk"], stop_regex=["t.i"])["matched"] == "t.i"


def test_stop_slides_over_a_long_reply(driver):
    reference = driver.load(FAMILIES["llama3"]())
    for count in range(46, 54):
        reply = driver.call("stream", ids=spell(reference, *"x" * count, *"END", "y"), stop=["END"])
        assert reply["pieces"] == ["x"] * count + [""] * 4


def test_characters_leave_whole_and_once(driver):
    reference = driver.load(FAMILIES["llama3"]())
    ids = [reference.token_to_id(byte) for byte in "AĠä¸ĸçķĮ"]
    assert driver.call("stream", ids=ids)["pieces"] == ["A", " ", "", "", "世", "", "", "界", ""]


def test_stop_on_a_fallback_byte_is_not_late(driver):
    reference = driver.load(piece_bpe())
    ids = [reference.token_to_id(token) for token in ["a", "<0x0A>", "a"]]
    assert driver.call("stream", ids=ids, stop=["\n"]) == {"pieces": ["a", "", ""], "matched": "\n"}


@pytest.mark.parametrize("decoder", ["byte-fallback", "metaspace"])
def test_reply_to_a_prompt_keeps_its_space(driver, decoder):
    reference = driver.load(DECODERS[decoder]())
    bos, ids = reference.token_to_id("<s>"), spell(reference, "the")
    for prompt, skip, text in [
        ([], True, "the"),
        ([*ids, bos], True, " the"),
        ([bos], True, "the"),
        ([bos], False, " the"),
    ]:
        assert "".join(driver.call("stream", ids=ids, prompt=prompt, skip=skip)["pieces"]) == text


def test_long_reply(driver):
    """Reading the reply again for every token would run into the limit on work."""
    reference = driver.load(FAMILIES["llama3"]())
    ids = spell(reference, "a", "a", " ") * 40000
    reply = driver.call("stream", ids=ids, stop=["aa " * 1000 + "b"], stop_regex=[r"\w+@", r"(?<=a) b"])
    is_same = "".join(reply["pieces"]) == "aa " * 40000
    assert is_same


@pytest.mark.parametrize("pattern", [r"<a>[\s\S]*?</a>", r"(?s)<a>.*</a>", r".*</a>"])
def test_long_match_is_within_the_limits(driver, pattern):
    vocabulary = {"<a>": 0, "some words " * 500: 1, "</a>": 2}
    driver.load(piece_bpe({"vocab": vocabulary, "merges": []}, post_processor=None))
    reply = driver.call("stream", ids=[0, *[1] * 11, 2], stop_regex=[pattern])
    assert reply == {"pieces": [""] * 14, "matched": pattern}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a|aa)+\d", "too much work"),
        (r"a*a*a*a*\d", "too much work"),
        (r"[ab]{60000}", "too much work"),
        (r"(.+)\1\d", "too much work"),
        (r"^a*(?<=b{60000})", "too much work"),
        (r"^a*+\d", "still open"),
    ],
)
def test_costly_pattern_fails_its_stream(driver, pattern, message):
    driver.load(piece_bpe({"vocab": {"a" * 4000: 0}, "merges": []}, post_processor=None))
    reply = driver.call("stream", ids=[0] * 20, stop_regex=["x", pattern])
    assert (
        reply["status"] == INVALID
        and reply["error"].startswith("stop_regex[1]")
        and message in reply["error"]
    )


@pytest.mark.parametrize(
    ("stops", "message"),
    [
        ({"stop": ["a"] * 257}, "stop has 257 entries"),
        ({"stop": ["a", ""]}, "stop[1]: it has 0 bytes"),
        ({"stop": ["a" * 4097]}, "stop[0]: it has 4097 bytes"),
        ({"stop_regex": ["a"] * 33}, "stop_regex has 33 entries"),
        ({"stop_regex": ["a" * 257]}, "stop_regex[0]: it has 257 bytes"),
        ({"stop_regex": ["(a"]}, 'stop_regex[0]: "(a" is not a valid pattern'),
        ({"stop_regex": ["(*sr:a)"]}, 'stop_regex[0]: "(*sr:a)" is not a valid pattern'),
        ({"stop_regex": [r"\C"]}, r'stop_regex[0]: "\C" is not a valid pattern'),
    ],
)
def test_bad_stops(driver, stops, message):
    driver.load(piece_bpe())
    reply = driver.call("stream", ids=[], **stops)
    assert reply["status"] == INVALID and reply["error"].startswith(message)
