"""Structural tags, in xgrammar's form and the older one."""

import json
import random
import re

import pytest
import tokenizer_kit
from grammar_kit import open_engine, oracle_form
from schema_cases import BOOLEAN, INTEGER, NULL, STRING, array, closed, string

INVALID, UNSUPPORTED = 1, 2


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with open_engine(tmp_path_factory.mktemp("tags"), tokenizer_kit.byte_bpe(), "<|end|>") as engine:
        yield engine


def form(kind, **fields):
    return {"type": kind, **fields}


def text(value):
    return form("const_string", value=value)


def schema(value, **fields):
    return form("json_schema", json_schema=value, **fields)


def tag(begin, content, end):
    return form("tag", begin=begin, content=content, end=end)


def whole(format):
    return json.dumps({"type": "structural_tag", "format": format})


ANY = form("any_text")
TAGS = [tag("<f=a>", schema(BOOLEAN), "</f>"), {"begin": "<f=b>", "content": text("x"), "end": "</f>"}]
A, B = "<f=a>true</f>", "<f=b>x</f>"
ARGUMENTS = closed(
    {"s": string(maxLength=20), "n": INTEGER, "list": array(STRING), "e": {"enum": ['a"b', None]}}, ["s"]
)


def triggered(**fields):
    return form("triggered_tags", triggers=["<f="], tags=TAGS, **fields)


def separated(**fields):
    return form("tags_with_separator", tags=TAGS, separator=", ", **fields)


def qwen(**arguments):
    return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())


FORMATS = {
    "sequence and or": (
        form("sequence", elements=[text("a"), form("or", elements=[text(""), form("regex", pattern="b+")])]),
        ["a", "abb"],
        ["b", "aa"],
    ),
    "optional": (form("optional", content=text("a")), ["", "a"], ["aa"]),
    "star": (form("star", content=text("a")), ["", "aaa"], ["b"]),
    "plus": (form("plus", content=text("a")), ["a", "aaa"], [""]),
    "repeat": (form("repeat", content=text("a"), min=2, max=3), ["aa", "aaa"], ["a", "aaaa"]),
    "endless repeat": (form("repeat", content=text("a"), min=2, max=-1), ["a" * 9], ["a"]),
    "two grammars": (
        form(
            "sequence",
            elements=[
                form("grammar", grammar='root ::= "(" root ")" | ""'),
                form("grammar", grammar='root ::= "x"'),
            ],
        ),
        ["(())x"],
        ["(x)"],
    ),
    "two schemas": (
        form(
            "sequence",
            elements=[schema({"$defs": {"a": kind}, "$ref": "#/$defs/a"}) for kind in (NULL, BOOLEAN)],
        ),
        ["nulltrue"],
        ["nullnull", "null true"],
    ),
    "no schema": (schema(None, style=None), ["[1]"], ["x"]),
    "whitespace": (schema(array(NULL), max_whitespace_cnt=2), ["[  null]"], ["[\n  null]"]),
    "any text": (form("any_text", excludes=["ab"], max_chars=3), ["", "é😀a", "ba"], ["ab", "aaaa"]),
    "tag": (tag("<t>", ANY, ["</t>", "!"]), ["<t></</t>", "<t>a!"], ["<t>a", "<t>!</t>", "<t></t></t>"]),
    "innermost end": (tag("(", tag("[", ANY, "]"), ")"), ["([)])"], ["([]])"]),
    "triggered": (
        triggered(excludes=["no"]),
        ["", "<f", f"a<{A}{B} b"],
        ["<f=", "<f=c>", "<f=a>1</f>", f"{A}no"],
    ),
    "triggered at least once": (triggered(at_least_one=True), [A, f"{A} {B}."], ["", f" {A}"]),
    "triggered at most once": (triggered(stop_after_first=True), ["a", f"a{A}"], [f"{A}a", A + B]),
    "triggered once": (triggered(at_least_one=True, stop_after_first=True), [B], ["", f"a{A}", f"{A}a"]),
    "triggered in a tag": (tag("[", triggered(), "]"), [f"[a{A}]"], ["[a]]"]),
    "separated": (separated(), ["", A, f"{B}, {A}"], [A + B, f"{A}, ", "a"]),
    "separated once": (separated(at_least_one=True, stop_after_first=True), [A], ["", f"{A}, {A}"]),
    "dispatch": (
        form("dispatch", rules=[["n=", schema(NULL)], ["!", text("?")]]),
        ["a n=null b!?"],
        ["n=1", "!"],
    ),
    "dispatch once": (form("dispatch", rules=[["!", text("?")]], loop=False), ["a", "a!?"], ["!?a"]),
    "qwen": (
        schema(ARGUMENTS, style="qwen_xml"),
        [qwen(s='"a\n<b>\\'), "\n" + qwen(s="", n=-1, list='["x"]', e='a"b'), qwen(s=1, e="null").strip()],
        [
            "",
            qwen(n=1),
            qwen(s="a" * 21),
            qwen(s="</parameter>"),
            qwen(s="", n="x"),
            qwen(s="", list='["</parameter>"]'),
            qwen(s="", z=1),
        ],
    ),
    "qwen with any keys": (
        form("qwen_xml_parameter", json_schema={}),
        ["", qwen(a="x y", b="[1]")],
        ["{}", qwen(**{"a>": 1})],
    ),
    "qwen with recursion": (
        schema(closed({"a": {"$ref": "#"}}, []), style="qwen_xml"),
        [qwen(a='{"a": {}}')],
        [qwen(a=qwen())],
    ),
    "minimax": (
        schema(ARGUMENTS, style="minimax_xml"),
        ['<parameter name="s">a</parameter>\n<parameter name="n">1</parameter>'],
        [qwen(s="a")],
    ),
    "glm": (
        schema(ARGUMENTS, style="glm_xml"),
        ["<arg_key>s</arg_key>\n<arg_value>a</arg_value>"],
        ["<arg_key>s</arg_key>a"],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(engine, name):
    format, accepted, rejected = FORMATS[name]
    engine.compile("structural_tag", whole(format))
    for output in accepted + rejected:
        assert engine.matches(output) == (output in accepted), output


def test_the_older_form(engine):
    structures = [
        {"begin": "<f=a>", "schema": BOOLEAN, "end": "</f>"},
        {"begin": "<f=b>", "schema": json.dumps(NULL), "end": "</f>"},
        {"begin": "[g]", "schema": None, "end": ""},
    ]
    source = {"type": "structural_tag", "structures": structures, "triggers": ["<f=", "[g"]}
    engine.compile("structural_tag", json.dumps(source))
    assert engine.matches(f"Hi {A} <f=b>null</f>[g]{{}}.") and engine.matches("Hi")
    assert not engine.matches("<f=b>true</f>") and not engine.matches("[gh")
    engine.compile("structural_tag", json.dumps({**source, "at_least_one": True}))
    assert engine.matches(A) and not engine.matches("Hi")


def test_walks_hold_only_whole_calls(engine):
    call = tag("the(", schema(closed({"n": {**INTEGER, "minimum": 1, "maximum": 9}})), ")")
    engine.compile("structural_tag", whole(form("triggered_tags", triggers=["t"], tags=[call])))
    rng, calls = random.Random(0), 0
    for output in filter(None, (engine.sample(rng) for _ in range(100))):
        rest, count = re.subn(r'the\(\{\s*"n":\s*[1-9]\s*\}\)', "", output)
        assert "t" not in rest, output
        calls += count
    assert calls > 5


def test_masks_equal_llguidance(engine):
    tags = [
        tag("the:", form("regex", pattern="[a-z]{1,5}"), "."),
        tag("there=", schema({"enum": [True, 42]}), "\n"),
    ]
    engine.compile("structural_tag", whole(form("tags_with_separator", tags=tags, separator=", ")))
    regex = "(TAG(, TAG)*)?".replace("TAG", r"(the:[a-z]{1,5}\.|there=(true|42)\n)")
    engine.compare(oracle_form("regex", regex), random.Random(0), walks=5)


@pytest.mark.parametrize("marker", ["<|im_start|>", form("token", token="<|im_start|>")])
def test_special_tokens(engine, marker):
    special = engine.tokenizer.token_to_id("<|im_start|>")
    tags = [tag(marker, schema(STRING), marker)]
    engine.compile("structural_tag", whole(form("triggered_tags", triggers=["<|im_start|>"], tags=tags)))
    assert engine.matches([*engine.spell("a"), special, *engine.spell('"b"'), special])
    assert not engine.matches([special, *engine.spell('"'), special, *engine.spell('"'), special])
    assert not engine.matches([special, *engine.spell("b")])
    assert not engine.matches("<|im_start|>b")


def nested(depth):
    return form("optional", content=nested(depth - 1)) if depth else ANY


REFUSALS = [
    (
        form("sequence", elements=[ANY, schema({"items": {"if": {}}})]),
        UNSUPPORTED,
        '"if" at #/format/elements/1/json_schema/items:',
    ),
    (form("any_tokens"), UNSUPPORTED, 'type "any_tokens" at #/format:'),
    (form("token", token=5), UNSUPPORTED, 'field "token"'),
    (tag("a", ANY, form("token", token=5)), UNSUPPORTED, 'field "end"'),
    (form("any_text", max_tokens=5), UNSUPPORTED, 'field "max_tokens"'),
    (schema({}, any_order=True), UNSUPPORTED, 'field "any_order"'),
    (schema({}, style="cohere_xml"), UNSUPPORTED, 'style "cohere_xml"'),
    (form("regexp"), INVALID, 'type "regexp"'),
    (form("regex", pattern="("), INVALID, 'field "pattern" at #/format:'),
    (form("grammar", grammar="root ::= gone"), INVALID, 'field "grammar" at #/format:'),
    (form("or", elements=[]), INVALID, 'field "elements"'),
    (form("or", elements=[1]), INVALID, "#/format/elements/0"),
    (form("star"), INVALID, 'field "content"'),
    (form("repeat", content=ANY, min=2, max=1), INVALID, 'field "max"'),
    (form("any_text", excludes=[""]), INVALID, 'field "excludes"'),
    (tag("a", ANY, ["b", None]), INVALID, 'field "end" at #/format:'),
    (
        form("triggered_tags", triggers=["<g"], tags=TAGS),
        INVALID,
        'field "begin" at #/format/tags/0: must start with',
    ),
    (form("triggered_tags", triggers=["a"], tags=[text("a")]), INVALID, 'must be "tag"'),
    (form("dispatch", rules=[["a"]]), INVALID, 'field "rules"'),
    (nested(70), INVALID, "more than 64 deep"),
    (None, INVALID, 'field "format" at #:'),
]


@pytest.mark.parametrize(("format", "status", "message"), REFUSALS)
def test_refusals(engine, format, status, message):
    error = engine.refusal("structural_tag", whole(format))
    assert message in str(error) and error.status == status


def test_a_thousand_tools(engine):
    tags = [tag(f"<f={i}>", schema(closed({f"a{i}": STRING, "n": INTEGER})), "</f>") for i in range(1000)]
    engine.compile("structural_tag", whole(form("triggered_tags", triggers=["<f="], tags=tags)))
    assert engine.matches('<f=999>{"a999": "", "n": 1}</f>')
    assert not engine.matches('<f=999>{"a998": "", "n": 1}</f>')
