"""What regular expressions and EBNF match, against Python's `re` and against enumeration; and bad input."""

import itertools
import random
import re

import pytest
import tokenizer_kit
from grammar_kit import GrammarError, open_engine
from tokenizer_kit import INVALID, UNSUPPORTED


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with open_engine(tmp_path_factory.mktemp("engine"), tokenizer_kit.byte_bpe(), "<|end|>") as engine:
        yield engine


def all_texts(alphabet, length):
    return ["".join(text) for size in range(length + 1) for text in itertools.product(alphabet, repeat=size)]


def explore(engine, language, source, alphabet, length):
    try:
        engine.compile(language, source)
    except GrammarError as error:
        assert "matches no text" in str(error), source
        return {}
    return engine.explore(alphabet, length)


ANCHORS = ["^", "$"]


def random_regex(rng, depth, assertions):
    kind = rng.randrange(8 if depth else 2)
    if kind < 2:
        return rng.choice(["a", "b", "c", "a", "b", "[ab]", "[bc]", "", *(assertions or [])])
    if kind < 6:
        parts = [random_regex(rng, depth - 1, assertions) for _ in range(rng.randint(2, 3))]
        if kind == 5 and assertions:
            parts[0] = f"(?{rng.choice('=!')}{parts[0]})"
        return "(?:" + ("|" if kind == 2 else "").join(parts) + ")"
    count = rng.choice(["*", "+", "{2,}", "?", "{2}", "{0,3}", "{2,4}"])
    return f"(?:{random_regex(rng, depth - 1, count in ('?', '{2}') and assertions)}){count}"


@pytest.mark.parametrize(("language", "oracle"), [("regex", re.fullmatch), ("search", re.search)])
def test_random_patterns_match_what_python_does(engine, language, oracle):
    rng, texts = random.Random(3), all_texts("abc", 5)
    for _ in range(250):
        pattern = random_regex(rng, 3, rng.random() < 0.6 and ANCHORS)
        found = explore(engine, language, pattern, "abc", 5)
        assert {text for text in found if found[text]} == {t for t in texts if oracle(pattern, t)}, pattern


@pytest.mark.parametrize(("language", "oracle"), [("regex", re.fullmatch), ("search", re.search)])
def test_word_boundaries_match_where_python_does(engine, language, oracle):
    rng, texts = random.Random(7), all_texts("ab ", 5)
    for _ in range(150):
        pattern = random_regex(rng, 3, [*ANCHORS, r"\b", r"\b", r"\B"]).replace("c", " ")
        found = explore(engine, language, pattern, "ab ", 5)
        same = pattern.replace(r"\B", r"(?!\b)")  # before Python 3.14, \B misses the empty text
        assert {text for text in found if found[text]} == {t for t in texts if oracle(same, t)}, pattern


@pytest.mark.parametrize("joint", ["|", "?"])
def test_long_lists_match_the_same_once_their_starts_are_shared(engine, joint):
    rng, texts = random.Random(6), all_texts("abc", 4)
    for _ in range(10):
        pattern = joint.join(f"(?:a{rng.choice('abc')}{random_regex(rng, 1, False)})" for _ in range(60))
        found = explore(engine, "regex", pattern, "abc", 4)
        assert {text for text in found if found[text]} == {t for t in texts if re.fullmatch(pattern, t)}, (
            pattern
        )


def test_every_text_that_may_start_can_be_finished(engine):
    """The bound on length makes the whole language known."""
    rng, texts = random.Random(4), all_texts("abc", 5)
    for _ in range(250):
        pattern = f"(?=.{{{rng.randrange(4)},5}}$){random_regex(rng, 3, ANCHORS)}"
        matches = {text for text in texts if re.fullmatch(pattern, text)}
        starts = {text[:length]: text[:length] in matches for text in matches for length in range(6)}
        assert explore(engine, "regex", pattern, "abc", 5) == starts, pattern


def enumerate_language(rules, length):
    """Each rule's texts, those over `length` being cut to it and marked with a plus, and the root's."""

    def join(heads, tails):
        texts = {head if head.endswith("+") else head + tail for head in heads for tail in tails}
        return {text if len(text.rstrip("+")) <= length else text[:length] + "+" for text in texts}

    known = {name: set() for name in rules} | {'"a"': {"a"}, '"b"': {"b"}}
    while True:
        before = sum(map(len, known.values()))
        for name, options in rules.items():
            for option in options:
                texts = {""}
                for symbol, low, high in option:
                    for count in range(high):
                        texts = join(texts, known[symbol] | ({""} if count >= low else set()))
                known[name] |= texts
        if sum(map(len, known.values())) == before:
            return known["root"]


def test_random_grammars_match_what_they_derive_and_have_no_dead_ends(engine):
    rng, names = random.Random(5), ["root", "x", "y"]
    counts = [(1, 1)] * 5 + [(0, 1), (2, 3), (0, 2)]

    def option():
        symbols = rng.choices([*names, '"a"', '"b"', '"a"', '"b"'], k=rng.randrange(4))
        return [(symbol, *rng.choice(counts)) for symbol in symbols]

    for _ in range(200):
        rules = {name: [option() for _ in range(rng.randint(1, 3))] for name in names}
        source = "\n".join(
            f"{name} ::= " + " | ".join(" ".join(f"{s}{{{m},{n}}}" for s, m, n in o) for o in options)
            for name, options in rules.items()
        )
        texts = enumerate_language(rules, 5)
        starts = {text.rstrip("+")[:size] for text in texts for size in range(6)}
        assert explore(engine, "ebnf", source, "ab", 5) == {text: text in texts for text in starts}, source


SAMPLES = [
    *["", "a", "A", "ab", "aB", "a b", "a\nb", "a-", "]", "^", "-", "\\", "a{", "a{b}", "{}", "5", "_", "\t"],
    *[
        "\0",
        "\b",
        "\x7f",
        "\x80",
        "é",
        "É",
        "\u07ff",
        "\u0800",
        "\ud7ff",
        "\ue000",
        "\uffff",
        "😀",
        "\U0010ffff",
    ],
]
PATTERNS = [
    *[
        r".",
        r"(?s)a.b",
        r"a.b",
        r"[]a]",
        r"[^]a]",
        r"[a\]^-]",
        r"[\b]",
        r"a[-b]",
        r"\\",
        r"\^|\-",
        r"a{",
        "{}",
    ],
    *[
        r"a{b}",
        r"a{,1}b?",
        r"a+?b*?",
        r"(?i)ab",
        r"a(?i:b)",
        r"(?i)[^a]",
        r"(?i)a(?-i:b)",
        r"(?i)é",
        r"\0|\t",
    ],
    *["(?x) a \\  b # note", r"a(?#note)b", r"(?P<name>a)(?:b)", r"\Aab\Z", r"[\x7f-\x80]", r"\U0001F600"],
    *[r"[\u07ff-\ue000]", r"[^\u0800-\uffff]", r"[\s\S]", r"\s", r"\d", r"\D"],
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_syntax_means_what_it_does_in_python(engine, pattern):
    engine.compile("regex", pattern)
    assert [t for t in SAMPLES if engine.matches(t)] == [t for t in SAMPLES if re.fullmatch(pattern, t)]


@pytest.mark.parametrize(
    ("language", "source", "good", "bad"),
    [
        ("search", r"^\p{Uppercase_Letter}\p{digit}\p{Script=Han}\S$", ["É٣世\x85"], ["É1世\ufeff", "é1世a"]),
        ("regex", r"\w+", ["a_Z9"], ["é", "-"]),
        ("regex", r"\p{Lu}\P{L}\p{Greek}[\p{gc=Nd}x]\pL", ["É1β٣я"], ["é1β1a", "Aaβ1a", "A1b1a"]),
        ("regex", r"\ud83d\ude00\u{1F600}\x{e9}\cJ(?<n>[+-\d])", ["😀😀é\n-", "😀😀é\n7"], ["😀😀é\n,"]),
        ("search", r"^[^]$|a[]|^b.$", ["\n", "bé"], ["", "ab", "b\r", "b\u2028"]),
        ("search", r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", ["1.5", "-.5"], ["", "-", "+.", "1..", "x1"]),
        (
            "ebnf",
            '\ufeff# note\r\nroot ::= a-b.c # more\r\n  | "#"\r\na-b.c ::=\r\n "x"\r\n "y"',
            ["xy", "#"],
            ["x"],
        ),
        ("ebnf", r'root ::= "\x41\u00e9\U0001F600\n\"\\" [\]\-\d] .', ['Aé😀\n"\\]\n', 'Aé😀\n"\\7é'], ["A"]),
        ("ebnf", 'root ::= "a"{ 2 , 3 } "b"{2,} "c"{,1} ("d" |) ()', ["aabb", "aaabbbcd"], ["abb", "aabbcc"]),
        ("ebnf", 'root ::= x "b"\nx ::= "a"+ (= "b")', ["aab"], ["aa", "abb"]),
        ("ebnf", 'root ::= [a-z]+ "ing" [a-z]* "g"', ["singing"], ["sing"]),
    ],
)
def test_syntax_beyond_python(engine, language, source, good, bad):
    engine.compile(language, source)
    assert [text for text in good + bad if engine.matches(text)] == good


def chain(count, rule):
    return (
        "root ::= r0\n"
        + "".join(rule.format(i=i, j=i + 1) + "\n" for i in range(count))
        + f'r{count} ::= "z"'
    )


LARGE = {
    "a huge count": ("regex", "a{999999999}|a{5}b", "aaaaab", "aaaaaab"),
    "ambiguous counts": ("regex", r"(\w+ ?){1,2000}\.", "word " * 2000 + ".", "word " * 2001 + "."),
    "nested counts": ("regex", "((a{1,30}){1,30}){1,2}", "a" * 1800, "a" * 1801),
    "an exponential automaton": ("regex", "[ab]*a[ab]{40}", "ab" * 500 + "a", "ab" * 500),
    "many options": ("regex", "|".join(f"item {i}" for i in range(5000)), "item 4999", "item 5000"),
    "a long literal": ("regex", "ab" * 20_000, "ab" * 20_000, "ab" * 19_999),
    "a pattern and a length": ("regex", "(?=.{1001,100000}$)(ab)+", "ab" * 501, "ab" * 500),
    "right recursion": ("ebnf", 'root ::= "a" root | "b"', "a" * 30_000 + "b", "a" * 30_000),
    "left recursion": ("ebnf", 'root ::= root "a" | "b"', "b" + "a" * 30_000, "a"),
    "deep nesting": ("ebnf", 'root ::= "(" root ")" | ""', "(" * 20_000 + ")" * 20_000, "(()"),
    "ambiguity": ("ebnf", 'root ::= root root | "a"', "a" * 150, "a" * 150 + "b"),
    "counted recursion": ("ebnf", 'root ::= "[" root{0,1000} "]"', f"[{'[]' * 1000}]", f"[{'[]' * 1001}]"),
    "a long chain": ("ebnf", chain(5000, 'r{i} ::= "(" r{j} ")"'), "(" * 5000 + "z" + ")" * 5000, "z"),
    "doubling": ("ebnf", chain(60, "r{i} ::= r{j} r{j}?"), "zzzzz", ""),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_grammars_and_texts_stay_within_the_limits(engine, name):
    language, source, good, bad = LARGE[name]
    engine.compile(language, source)
    assert engine.matches(good) and not engine.matches(bad)


REFUSED = [
    ("regex", "é(a", INVALID, "character 2 of the pattern: this ( is never closed"),
    ("regex", "a)", INVALID, "character 2 of the pattern: this ) closes no group"),
    ("regex", "a[b-", INVALID, "character 2 of the pattern: this [ is never closed"),
    ("regex", "[z-a]", INVALID, "character 2 of the pattern: this range ends before it starts"),
    ("regex", "a**", INVALID, "character 3 of the pattern: this * has nothing to repeat"),
    ("regex", "a{3,2}", INVALID, "the least count, 3, is above the greatest, 2"),
    ("regex", "a{99999999999999999999}", INVALID, "a count can be at most 1000000000"),
    ("regex", "a\\", INVALID, "nothing follows the backslash"),
    ("regex", r"\q", INVALID, r"\q is not a known escape"),
    ("regex", r"\u12", INVALID, r"\u takes 4 hexadecimal digits"),
    ("regex", r"\U00110000", INVALID, "Unicode ends at 10FFFF"),
    ("regex", r"\p{Klingon}", INVALID, '"Klingon" is not a known Unicode property'),
    ("regex", "(?<name", INVALID, "this group has no >"),
    ("regex", "(?", INVALID, "not a known kind of group"),
    ("regex", r"(a)\1", UNSUPPORTED, "character 4 of the pattern: back-references"),
    ("regex", "(?<!a)b", UNSUPPORTED, "look-behinds"),
    ("regex", "a++", UNSUPPORTED, "possessive"),
    ("regex", "(?m)a", UNSUPPORTED, "the flag m"),
    ("regex", "[[:alpha:]]", UNSUPPORTED, "POSIX classes"),
    ("regex", "((?!ab).)*", UNSUPPORTED, "repeated at most 128 times"),
    ("regex", "a^b", INVALID, "matches no text"),
    ("regex", "(?=.{7}$)(ab)+", INVALID, "matches no text"),
    ("regex", "(" * 100_000, INVALID, "character 201 of the pattern: groups nest more than the limit of 200"),
    ("regex", "(?=.{999999}$)(ab)+", INVALID, "the grammar is too complex"),
    ("regex", "((((^|a){100}){100}){100}){100}", INVALID, "the grammar is too"),
    ("regex", "a" * (8 << 20) + "a", INVALID, "it has 8388609 bytes, and the limit is 8388608"),
    ("ebnf", "", INVALID, 'no rule named "root"'),
    ("ebnf", 'root ::= "a"\r\nx ::= "é" y', INVALID, 'line 2, column 11: the rule "y" is not defined'),
    ("ebnf", 'root ::= "a"\nroot ::= "b"', INVALID, 'line 2, column 1: the rule "root" is defined twice'),
    ("ebnf", 'root = "a"', INVALID, "line 1, column 6: expected ::= after the rule's name, not '='"),
    ("ebnf", "root ::= 'a'", INVALID, "line 1, column 10: expected a string, a class, a group or"),
    ("ebnf", 'root ::= "a\n"', INVALID, "line 1, column 10: this string is not closed"),
    ("ebnf", 'root ::= ("a"\nx ::= "b"', INVALID, "line 1, column 10: this ( is never closed"),
    ("ebnf", 'root ::= "a")', INVALID, "line 1, column 13: expected a rule's name, not ')'"),
    ("ebnf", 'root ::= "a"{x}', INVALID, "line 1, column 13: a count is written"),
    ("ebnf", r'root ::= "\d"', INVALID, r"\d is not a known escape here"),
    ("ebnf", r'root ::= "\ud800"', INVALID, "a surrogate alone"),
    ("ebnf", 'root ::= TagDispatch(("a", x))', UNSUPPORTED, "TagDispatch is not supported"),
    ("ebnf", 'root ::= "a" root', INVALID, "matches no text"),
    ("ebnf", 'root ::= "a"' + "{2}" * 2000, INVALID, "more than the limit of 1000 deep"),
    ("ebnf", f'root ::= "{"a" * 2_000_000}"', INVALID, "more than the limit of 64 MiB"),
]


@pytest.mark.parametrize(("language", "source", "status", "message"), REFUSED, ids=range(len(REFUSED)))
def test_bad_grammars_are_refused_with_the_place_and_the_cause(engine, language, source, status, message):
    error = engine.refusal(language, source)
    assert message in str(error) and error.status == status


def test_a_step_past_the_limit_fails_its_matcher_alone(engine):
    engine.compile("ebnf", 'root ::= "x" | "y" ' + " ".join(f'("a" | "{i}")?' for i in range(20_000)))
    with pytest.raises(GrammarError, match="following the output takes more than the limit"):
        engine.advance(*engine.spell("yaaa"))
    with pytest.raises(GrammarError, match="following the output"):
        engine.mask()
    assert engine.matches("x")


def test_steps_that_are_all_costly_use_up_the_work_in_hand(engine):
    """Step n takes work in proportion to n squared, and none of these is near the limit alone."""
    engine.compile("ebnf", 'root ::= root root | "a"')
    with pytest.raises(GrammarError, match="following the output takes more than the limit"):
        engine.advance(*engine.spell("a" * 1200))
