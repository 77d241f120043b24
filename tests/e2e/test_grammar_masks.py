"""Token masks, against llguidance and against the tokenizer's own decoding."""

import random
import re

import numpy as np
import pytest
import tokenizer_kit
from grammar_kit import open_engine, oracle_form

JSON = r"""
root   ::= ws value
value  ::= (object | array | string | number | "true" | "false" | "null") ws
object ::= "{" ws (string ws ":" ws value ("," ws string ws ":" ws value)*)? "}"
array  ::= "[" ws (value ("," ws value)*)? "]"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
ws     ::= [ \t\n]{0,4}
"""

# Between them they take each slice whole, up to a length, in part and not at all.
GRAMMARS = [
    ("regex", r"[a-z]+"),
    ("regex", r"[A-Za-z]{3,9}( [a-z]{1,6}){2,}\."),
    ("regex", r"[ -~]{0,40}"),
    ("regex", r"(.|\n)*"),
    ("regex", r".{0,7}x"),
    ("regex", r"\S+( \S+)*"),
    ("regex", r'"([^"\\\x00-\x1f]|\\["\\n]){5,45}"'),
    ("regex", r"(yes|no|maybe so), [0-9]{2,4}-(0[1-9]|1[0-2])"),
    ("regex", r"[а-яё ]+[一-鿿😀-🙏]{1,3}é"),
    ("regex", r"(?i)hello, (world|мир)[^a-j]{3}"),
    ("regex", r"([a-z]+ ?){1,5}!"),
    ("ebnf", JSON),
    ("ebnf", 'root ::= root [-+*] term | term\nterm ::= [0-9] | "(" root ")"'),
]


@pytest.fixture(scope="module")
def smol(tmp_path_factory, smollm2):
    with open_engine(tmp_path_factory.mktemp("smol"), smollm2, "<|im_end|>") as engine:
        yield engine


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    with open_engine(tmp_path_factory.mktemp("pieces"), tokenizer_kit.piece_bpe(), "</s>", 7) as engine:
        yield engine


@pytest.mark.parametrize("vocabulary", ["smol", "pieces"])
@pytest.mark.parametrize(("language", "source"), GRAMMARS, ids=range(len(GRAMMARS)))
def test_masks_equal_the_oracles(request, vocabulary, language, source):
    engine = request.getfixturevalue(vocabulary)
    engine.compile(language, source)
    engine.compare(oracle_form(language, source), random.Random(source))


def test_recursion_by_the_character_masks_as_its_regex_does(smol):
    smol.compile("ebnf", 'root ::= "<" text ">" root | "end"\ntext ::= "" | [^<>] text')
    smol.compare(oracle_form("regex", "(<[^<>]*>)*end"), random.Random(1), walks=6)


def test_a_look_ahead_masks_as_an_intersection_does(smol):
    smol.compile("regex", r"(?!(the|then|there)$)(?=.{2,12}$)(?!.*ee)[a-z ]*")
    lark = "start: T\nT: /[a-z ]*/ & /.{2,12}/ & ~/the|then|there/ & ~/.*ee.*/"
    smol.compare(oracle_form("lark", lark), random.Random(1), walks=6)


def test_an_endless_loop_less_some_words_admits_all_but_their_ends(smol):
    smol.compile("regex", r'(?!(name|age)"$)[^"]*"')
    assert smol.advance(*smol.spell("na"))
    assert smol.mask(check=True)[smol.tokenizer.token_to_id("me")]
    assert smol.advance(*smol.spell("me"))
    assert not smol.mask(check=True)[smol.byte_tokens[ord('"')]]


@pytest.mark.parametrize(
    ("pattern", "most"),
    [("[ -~]{0,90}", 90), ("[ -~]{70}é", 70), (r"( ?\S){60,80}", 80), ("([-=#* ]{40}!){1,3}", 40)],
)
def test_a_mask_follows_a_long_count_down_to_the_character(smol, pattern, most):
    """Masks are shared while the count is far off, but for tokens that are long enough to see it."""
    assert (smol.lengths > 60).any()
    smol.compile("regex", pattern)
    count = 0
    while smol.mask(check=True)[smol.byte_tokens[ord("-")]]:
        count += smol.ask("advance", ids=smol.spell("---"))["taken"]
    assert count == most


def test_special_and_padding_tokens_are_never_text(pieces):
    pieces.compile("regex", r"(.|\n)*")
    barred = {*pieces.specials, *range(len(pieces.tokens) - 7, len(pieces.tokens))} - {pieces.end}
    assert len(barred) >= 9 and not pieces.mask(check=True)[list(barred)].any()
    assert not pieces.advance(-1) and not pieces.advance(len(pieces.tokens))


def test_end_tokens_come_exactly_where_the_grammar_may_end(smol):
    dot = smol.byte_tokens[ord(".")]
    smol.compile("regex", r"[a.]{2}b?")
    smol.start(end_tokens=[smol.end, dot, 10**6])
    for letter, may_end in [("a", False), ("a", True), ("b", True)]:
        assert smol.advance(*smol.spell(letter))
        assert list(smol.mask(check=True)[[smol.end, dot]]) == [may_end, may_end]
        assert smol.ask("advance", ids=[]) == {"taken": 0, "may_end": may_end, "must_end": letter == "b"}
    assert smol.advance(smol.end)
    assert set(np.flatnonzero(smol.mask())) == {smol.end, dot}


def test_a_byte_that_no_token_has_is_no_way_on(smol):
    assert not any(b"\x04" in token for token in smol.tokens)
    smol.compile("regex", r"a\x04|b")
    assert [smol.tokens[i] for i in np.flatnonzero(smol.mask())] == [b"b"]
    assert "matches no text" in str(smol.refusal("regex", r"a\x04"))


DECODERS = {
    "strip": tokenizer_kit.piece_bpe,
    "metaspace": lambda: tokenizer_kit.piece_bpe(
        decoder=tokenizer_kit.sequence(
            "decoders", tokenizer_kit.metaspace("always", False), {"type": "ByteFallback"}
        )
    ),
}


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("pattern", [r"the( the)*", r" {1,2}[a-z]+", r"[a-z ]{0,3}"])
def test_a_text_that_loses_its_leading_space_still_matches(tmp_path, decoder, pattern):
    rng = random.Random(2)
    with open_engine(tmp_path, DECODERS[decoder](), "</s>") as engine:
        engine.compile("regex", pattern)
        firsts = set()
        for _ in range(30):
            engine.start(starts_text=True)
            ids = []
            while engine.end not in ids:
                ids.append(engine.pick(rng, engine.mask(check=not ids)))
                assert engine.advance(ids[-1])
            assert re.fullmatch(pattern, engine.tokenizer.decode(ids))
            firsts.add(engine.tokens[ids[0]])
        assert any(first.startswith(b" ") for first in firsts)


def test_forced_text_is_offered_as_the_tokenizer_spells_it(smol):
    smol.compile("regex", r'\{"temperature": [0-9]+, "unit": "(celsius|centigrade)"\}')
    assert smol.forced() == (b'{"temperature": ', smol.tokenizer.encode('{"temperature":').ids)
    assert smol.forced(2) == (b'{"', smol.tokenizer.encode('{"temperature').ids)
    assert smol.advance(*smol.spell('{"temperature": 2'))
    assert smol.forced() == (b"", [])
    assert smol.advance(*smol.spell(', "unit": "cel'))
    assert smol.forced() == (b'sius"}', smol.tokenizer.encode('sius"}').ids)


def test_forced_tokens_bring_no_space_of_their_own_and_no_broken_character(pieces):
    pieces.compile("regex", "1tokens the other[éè]")
    assert pieces.advance(*pieces.spell("1"))
    text, ids = pieces.forced()
    assert text == b"tokens the other\xc3" and pieces.text_of(ids) == b"tokens the other"
    assert pieces.advance(*ids, pieces.byte_tokens[0xC3])
    assert pieces.forced() == (b"", [])


def test_masks_stay_the_same_when_the_matcher_forgets(pieces):
    """The count makes new states at each step, so the matcher's memory is swept many times."""
    source = 'root ::= "(" root ")" | [^()]{100000}'
    pieces.compile("ebnf", source)
    assert pieces.advance(*pieces.spell("(((x"))
    early = pieces.mask()
    for _ in range(9):
        assert pieces.advance(*pieces.spell("é" * 11_000))
        assert (pieces.mask() == early).all()
    assert pieces.advance(*pieces.spell("x" * 999))
    assert pieces.forced()[0] == b")))"
