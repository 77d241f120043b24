"""JSON Schema as a grammar, against the `jsonschema` package, Pydantic and llguidance."""

import calendar
import itertools
import json
import random
import re
from fractions import Fraction

import jsonschema
import llguidance
import numpy as np
import pydantic.v1
import pytest
import tokenizer_kit
from grammar_kit import GrammarError, open_engine, oracle_form
from harness import ROOT
from schema_cases import (
    ABC,
    BOOLEAN,
    FORMATS,
    INTEGER,
    KEYWORDS,
    MODELS,
    NULL,
    NUMBER,
    STRING,
    ZOD,
    Raw,
    array,
    closed,
    string,
    tagged,
)

INVALID, UNSUPPORTED = 1, 2
CASES = KEYWORDS | FORMATS | ZOD
LAYOUTS = [{"separators": (",", ":")}, {}, {"indent": 4}, {"indent": "\t"}]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with open_engine(tmp_path_factory.mktemp("schema"), tokenizer_kit.byte_bpe(), "<|end|>") as engine:
        yield engine


class Decimal(float):
    """A float that knows its text, since `jsonschema` would find that 0.07 is no multiple of 0.01."""

    def __init__(self, text):
        self.text = text


def multiple_of(validator, step, instance, _):
    if validator.is_type(instance, "number") and Fraction(getattr(instance, "text", instance)) % Fraction(
        str(step)
    ):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {step}")


def is_valid(schema, text):
    def refuse(word):
        raise ValueError(word)

    try:
        value = json.loads(text, parse_float=Decimal, parse_constant=refuse)
    except ValueError:
        return False
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = jsonschema.validators.extend(draft, {"multipleOf": multiple_of})
    return validator(schema, format_checker=draft.FORMAT_CHECKER).is_valid(value)


def texts(value):
    if isinstance(value, Raw):
        return {value}
    return {json.dumps(value, ensure_ascii=False, **layout) for layout in LAYOUTS}


def load(engine, schema, language="schema"):
    return engine.compile(language, json.dumps(schema))


def samples(engine, count, seed=0, steps=300):
    rng = random.Random(seed)
    ended = [text for _ in range(count) if (text := engine.sample(rng, steps)) is not None]
    assert len(ended) >= count / 2
    return ended


# ---- What is accepted ----


@pytest.mark.parametrize("name", CASES)
def test_examples(engine, name):
    case = CASES[name]
    load(engine, case.schema)
    for values, valid, written in [
        (case.valid, True, True),
        (case.invalid, False, False),
        (case.unwritten, True, False),
    ]:
        for text in itertools.chain.from_iterable(map(texts, values)):
            assert (is_valid(case.schema, text), engine.matches(text)) == (valid, written), text


@pytest.mark.parametrize("name", CASES)
def test_walks_validate(engine, name):
    load(engine, CASES[name].schema, "schema without whitespace")
    for text in samples(engine, 8):
        assert is_valid(CASES[name].schema, text), text


def test_the_oracle_checks_every_format():
    assert set(FORMATS) <= set(jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers)


def test_calendar(engine):
    load(engine, string(format="date"))
    days = [(year, 2, 29) for year in [*range(1890, 2010), *range(100, 10000, 100)]]
    for year, month, day in days + list(itertools.product([2023], range(1, 13), range(28, 33))):
        assert engine.matches(f'"{year:04}-{month:02}-{day:02}"') == (
            day <= calendar.monthrange(year, month)[1]
        )


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_random_ranges(engine, kind):
    rng = random.Random(1)
    marks = [0, 1, 9, 10, 99, 100, 101, 1234, 0.001, 0.09, 0.1, 0.25, 1.5, 19.99]
    for _ in range(25):
        low, high = sorted(rng.sample([sign * mark for mark in marks for sign in (1, -1)], 2))
        schema = {
            "type": kind,
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        if rng.random() < 0.3:
            schema["multipleOf"] = rng.choice([3, 20, 0.5, 0.03])
        steps = [0, 1, -1, 10] + [0.01, -0.01, 0.0001, -0.0001] * (kind == "number")
        near = [round(mark + step, 4) for mark in (low, high, 0) for step in steps]
        near = [str(int(number)) if kind == "integer" else f"{number + 0:.4f}" for number in near]
        load(engine, {"anyOf": [schema, NULL]})
        for text in near:
            assert engine.matches(text) == is_valid(schema, text), (schema, text)
        for text in samples(engine, 3):
            assert text == "null" or is_valid(schema, text), (schema, text)


def test_every_subset_of_properties(engine):
    for required, least, most in itertools.product([[], ["b"], ["a", "d"]], [0, 1, 3], [0, 1, 3, 4]):
        schema = closed(dict.fromkeys("abcd", NULL), required, minProperties=least, maxProperties=most)
        load(engine, {"anyOf": [schema, NULL]})
        for chosen in itertools.product([False, True], repeat=4):
            text = json.dumps(dict.fromkeys(itertools.compress("abcd", chosen)))
            assert engine.matches(text) == is_valid(schema, text), (schema, text)


def random_schema(rng, depth):
    def inner():
        return (
            random_schema(rng, depth - 1) if depth else rng.choice([True, True, NULL, INTEGER, STRING, False])
        )

    def child():
        return {"$ref": "#"} if rng.random() < 0.1 else inner()

    def some(items):
        return rng.sample(items, rng.randint(1, 2))

    makers = {
        "type": lambda: some(["null", "boolean", "integer", "number", "string", "array", "object"]),
        "enum": lambda: rng.sample([None, True, 0, 1, 2.5, "", "a", "ab", [], [1], {}, {"a": None}], 5),
        "not": lambda: rng.choice([STRING, {"const": "a"}, {"required": ["a"]}]),
        "pattern": lambda: rng.choice(["a", "^b"]),
        "uniqueItems": lambda: True,
        "required": lambda: some(["a", "b", "c"]),
        "properties": lambda: {key: child() for key in some(["a", "b", "c"])},
        "patternProperties": lambda: {rng.choice(["a", "^b"]): child()},
        "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"enum": ["a", "c"]}]),
        "prefixItems": lambda: [child() for _ in range(rng.randint(1, 2))],
    }
    makers |= dict.fromkeys(["items", "additionalProperties"], child)
    makers |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [inner(), inner()])
    counts = [edge + what for edge in ("min", "max") for what in ("imum", "Length", "Items", "Properties")]
    makers |= dict.fromkeys(counts, lambda: rng.randint(0, 2))
    return {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(1, 4))}


def test_random_schemas(engine):
    rng = random.Random(2)
    checked = 0
    for _ in range(200):
        schema = random_schema(rng, 2)
        try:
            load(engine, schema, "schema without whitespace")
        except GrammarError as error:
            assert re.search('"oneOf"|"minProperties"|"uniqueItems"|matches no', str(error)), schema
            continue
        for text in filter(None, (engine.sample(rng, 60) for _ in range(3))):
            assert is_valid(schema, text), (schema, text)
            checked += 1
    assert checked > 300


def test_nullable(engine):
    load(
        engine,
        {"$defs": {"n": {"enum": [1, 2]}}, "allOf": [{"$ref": "#/$defs/n"}], "minimum": 2, "nullable": True},
    )
    assert [engine.matches(text) for text in ["null", "2", "1"]] == [True, True, False]


def test_base64_is_the_one_encoding_that_is_enforced(engine):
    for encoding in ("base64", "binary"):
        load(engine, string(contentEncoding=encoding))
        assert engine.matches('"aGk="') and engine.matches('"hi!"') == (encoding == "binary")


def test_a_pattern_wins_over_a_format_that_it_contradicts(engine):
    load(engine, string(format="time", pattern="^\\d\\d:\\d\\d$"))
    assert engine.matches('"12:30"') and not engine.matches('"12:30:00Z"')


# ---- Pydantic ----


@pytest.mark.parametrize("model", MODELS)
def test_pydantic(engine, model):
    schema = model.model_json_schema()
    load(engine, schema)
    assert engine.matches(MODELS[model].model_dump_json())
    assert engine.matches(MODELS[model].model_dump_json(indent=2))
    load(engine, schema, "schema without whitespace")
    for text in samples(engine, 6, steps=600):
        assert is_valid(schema, text), text
        model.model_validate_json(text)


@pytest.mark.parametrize(
    "kind",
    [
        pydantic.UUID1,
        pydantic.UUID7,
        pydantic.IPvAnyAddress,
        pydantic.IPvAnyInterface,
        pydantic.Base64Bytes,
        Fraction,
    ],
)
def test_pydantic_formats(engine, kind):
    adapter = pydantic.TypeAdapter(kind)
    load(engine, {**adapter.json_schema(), **STRING})
    for text in samples(engine, 8):
        adapter.validate_json(text)


def test_pydantic_1(engine):
    class Point(pydantic.v1.BaseModel):
        at: tuple[int, pydantic.v1.confloat(gt=0, le=1)]

    class Path(pydantic.v1.BaseModel):
        start: Point = pydantic.v1.Field(description="Makes an allOf")
        names: dict[pydantic.v1.constr(regex="^[a-z]$"), bool]
        rest: "Path | None"

    Path.update_forward_refs(Path=Path)
    load(engine, Path.schema(), "schema without whitespace")
    assert engine.matches(
        '{"start":{"at":[1,0.5]},"names":{"a":true},"rest":{"start":{"at":[1,1]},"names":{}}}'
    )
    for text in samples(engine, 6):
        assert is_valid({"$schema": "http://json-schema.org/draft-07/schema#", **Path.schema()}, text), text


# ---- Masks ----

ORACLE_SCHEMAS = {
    "anything": {},
    "object": closed(
        {"name": STRING, "the": BOOLEAN, "n": NULL, "tags": array({"enum": ["a", "there", 7]}, maxItems=3)},
        ["the"],
    ),
    "additional": {
        "type": "object",
        "properties": {"a": NULL, "the": BOOLEAN},
        "additionalProperties": array(NULL),
    },
    "strings": array(string(minLength=2, maxLength=5), minItems=1),
    "pattern": string(pattern="^[a-z]+(-[0-9]{2,3})?$", maxLength=12),
    "search": string(pattern="th"),
    "integers": array({**INTEGER, "minimum": -37, "maximum": 4207}),
    "multiples": array({**INTEGER, "minimum": 0, "maximum": 5000, "multipleOf": 7}),
    "numbers": array(NUMBER),
    "tuple": {"type": "array", "prefixItems": [BOOLEAN, STRING], "items": NULL, "minItems": 1},
    "recursion": {"anyOf": [NULL, array({"$ref": "#"}), closed({"a": {"$ref": "#"}})]},
    "union": {
        "oneOf": [
            closed({"kind": {"const": "a"}, "x": BOOLEAN}),
            closed({"kind": {"const": "b"}, "x": STRING}),
        ]
    },
    "uuid": string(format="uuid"),
}

# Where the two differ on purpose, by how the text would end, and whether it is we who allow the token.
DIFFERENCES = [
    (True, rb"\\[u/][^\\]*$|\x7f"),  # llguidance has no \/, no bare DEL, and \u only for control characters
    (False, rb"-0[^.]*$"),  # an integer is never -0
    (False, rb"[eE][+-]?\d{3}|[eE]-0"),  # exponents stop at 99
]


def has_whitespace_from(text, start):
    outside_strings = re.sub(rb'"(\\.|[^"\\])*"?', lambda found: b"x" * len(found[0]), text)
    return re.search(rb"[ \t\r\n]", outside_strings[max(start, 0) :])


@pytest.mark.parametrize("name", ORACLE_SCHEMAS)
@pytest.mark.parametrize("flexible", [False, True])
def test_masks_equal_llguidance(engine, name, flexible):
    schema = ORACLE_SCHEMAS[name]
    load(engine, schema, "schema" if flexible else "schema without whitespace")
    grammar = oracle_form(
        "json_schema", json.dumps({**schema, "x-guidance": {"whitespace_flexible": flexible}})
    )
    rng = random.Random(3)
    for _ in range(3):
        oracle = llguidance.LLMatcher(engine.oracle_tokenizer, grammar, log_level=0)
        engine.start()
        ids = []
        while len(ids) < 30 and engine.end not in ids:
            ours, theirs = engine.mask(), engine.unpack(oracle.compute_bitmask())
            assert not oracle.is_error(), oracle.get_error()
            before = engine.text_of(ids)
            for token in np.flatnonzero(ours != theirs):
                piece = engine.tokens[token]
                # llguidance takes any whitespace between any two tokens of JSON.
                if flexible and theirs[token] and has_whitespace_from(before + piece, len(before) - 1):
                    continue
                assert any(
                    allowed == ours[token] and re.search(ending, before[-6:] + piece)
                    for allowed, ending in DIFFERENCES
                ), (before, piece, ours[token])
            ids.append(engine.pick(rng, ours & theirs))
            assert engine.advance(ids[-1]) and oracle.consume_token(ids[-1])


@pytest.fixture(scope="module")
def long_tokens(tmp_path_factory):
    """Its tokens go from within one item to within the next."""
    tokenizer = tokenizer_kit.byte_bpe()
    words = [
        'a",',
        '","a"',
        'a","a"',
        '","b"',
        '["a","a"',
        '"]',
        ",1]",
        "1,1]",
        "1,2]",
        "1,",
        "a" * 40 + '",',
    ]
    first = max(token["id"] for token in tokenizer["added_tokens"]) + 1
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    tokenizer["added_tokens"] += [{"id": i, "content": word, **flags} for i, word in enumerate(words, first)]
    with open_engine(tmp_path_factory.mktemp("long"), tokenizer, "<|end|>") as engine:
        yield engine


@pytest.mark.parametrize("values", [["a", "b", "aa", "a" * 41], [1, 11, 2, 12]])
@pytest.mark.parametrize(("least", "most"), [(0, 9), (2, 3), (4, 4)])
def test_masks_of_unique_items_equal_those_of_every_order_written_out(long_tokens, values, least, most):
    engine, rng = long_tokens, random.Random(4)
    orders = [order for count in range(least, most + 1) for order in itertools.permutations(values, count)]
    written_out = "|".join(re.escape(json.dumps(order, separators=(",", ":"))) for order in orders)
    schema = array({"enum": values}, uniqueItems=True, minItems=least, maxItems=most)
    load(engine, schema, "schema without whitespace")
    engine.compare(oracle_form("regex", written_out), rng, walks=12)


def test_a_long_list_of_unique_items_is_remembered_to_its_end(long_tokens):
    load(long_tokens, array(STRING, uniqueItems=True))
    text = json.dumps([f"item {i}" for i in range(1000)] + ["x" * 5000]).removesuffix("]") + ', "item 7'
    assert long_tokens.advance(*long_tokens.spell(text))
    quote = long_tokens.byte_tokens[ord('"')]
    assert not long_tokens.mask(check=True)[quote]
    assert long_tokens.advance(*long_tokens.spell("a")) and long_tokens.mask(check=True)[quote]


def test_fixed_text_is_forced(engine):
    load(
        engine,
        closed({"name": {"const": "é"}, "id": string(pattern="^ab-\\d$")}),
        "schema without whitespace",
    )
    assert engine.forced()[0].decode() == '{"name":"é","id":"ab-'


def test_what_can_only_be_empty_has_no_whitespace(engine):
    load(engine, closed({}))
    assert engine.forced()[0] == b"{}"


def test_a_string_holds_no_special_token(engine):
    load(engine, STRING)
    assert engine.advance(*engine.spell('"'))
    assert not engine.mask()[engine.specials].any()


@pytest.mark.parametrize(
    ("language", "allowed", "refused"),
    [
        ("schema", ["", " ", "\r\n\t", "\n\n" + " " * 64], ["  ", "\n\n\n", "\n" + " " * 65]),
        ("schema without whitespace", [""], [" ", "\n"]),
        ("schema with runs of 3", ["", " \t\n"], ["    "]),
        ("schema with any spaces", ["", " " * 128], ["\n", " " * 129]),
    ],
)
def test_whitespace(engine, language, allowed, refused):
    load(engine, {}, language)
    for layout, gap in itertools.product(['{_"a":_[_1,_2_],_"b":{_}_}', "[_]"], allowed + refused):
        assert engine.matches(layout.replace("_", gap)) == (gap in allowed), gap
    assert not any(engine.matches(text) for text in [" 1", "1 ", "[1 ,2]", '{"a" :1}'])


# ---- Refusals ----

REFUSALS = [
    ({"properties": {"a/b": {"contains": {}}}}, UNSUPPORTED, 'keyword "contains" at #/properties/a~1b:'),
    (
        {"$ref": "#/$defs/x", "$defs": {"x": {"anyOf": [NULL, {"if": {}}]}}},
        UNSUPPORTED,
        '"if" at #/$defs/x/anyOf/1:',
    ),
    ({"maxlength": 3}, UNSUPPORTED, '"maxlength" at #:'),
    (string(format="regex"), UNSUPPORTED, 'format "regex" at #:'),
    (string(pattern="(a)\\1"), UNSUPPORTED, '"pattern" at #:'),
    ({"items": array(closed(ABC), uniqueItems=True)}, UNSUPPORTED, '"uniqueItems" at #/items:'),
    (array({"anyOf": [NULL, {"$ref": "#"}]}, uniqueItems=True), UNSUPPORTED, '"uniqueItems"'),
    ({"prefixItems": [NULL, BOOLEAN], "uniqueItems": True}, UNSUPPORTED, '"uniqueItems"'),
    (array({**INTEGER, "minimum": 8, "maximum": 11}, uniqueItems=True, minItems=5), INVALID, "matches no"),
    (
        {"oneOf": [INTEGER, NUMBER]},
        UNSUPPORTED,
        '"oneOf" at #: cannot be enforced, since a value might meet both',
    ),
    ({"oneOf": [tagged("a"), tagged("b"), tagged("a", x=NULL)]}, UNSUPPORTED, "option 0 and option 2"),
    ({"oneOf": [string(format="date"), string(format="uuid")]}, UNSUPPORTED, '"oneOf"'),
    ({"not": INTEGER}, UNSUPPORTED, '"not"'),
    ({"not": {"minimum": 1}}, UNSUPPORTED, '"not"'),
    ({"multipleOf": 4097}, UNSUPPORTED, '"multipleOf"'),
    ({"type": "object", "minProperties": 2}, UNSUPPORTED, '"minProperties"'),
    ({"allOf": [{}], "unevaluatedProperties": False}, UNSUPPORTED, '"unevaluatedProperties"'),
    ({"$ref": "other.json#/a"}, UNSUPPORTED, '"$ref"'),
    ({"$ref": "#anchor"}, UNSUPPORTED, '"$ref"'),
    (
        {"items": {"$ref": "#/$defs/gone"}},
        INVALID,
        '"$ref" at #/items: the schema has nothing at "#/$defs/gone"',
    ),
    ({"$ref": "#/title", "title": "a"}, INVALID, "#/title"),
    ({"$ref": "#"}, INVALID, "leads back here"),
    ({"anyOf": [NULL, {"allOf": [{"$ref": "#"}]}]}, INVALID, "leads back here"),
    ({"patternProperties": {"(": {}}}, INVALID, '"patternProperties" at #:'),
    ({"properties": {"a": "string"}}, INVALID, 'property "a" at #/properties:'),
    ({"type": "str"}, INVALID, '"type"'),
    ({"required": True}, INVALID, '"required"'),
    ({"minItems": -1}, INVALID, '"minItems"'),
    ({"maximum": "3"}, INVALID, '"maximum"'),
    ({"multipleOf": 0}, INVALID, '"multipleOf"'),
    ({"anyOf": []}, INVALID, '"anyOf"'),
    ([], INVALID, "must be an object"),
    (False, INVALID, "matches no"),
    (closed({"a": {**INTEGER, "minimum": 0.2, "maximum": 0.8}}), INVALID, "matches no"),
    (closed({"a": {"$ref": "#"}}), INVALID, "matches no"),
]


@pytest.mark.parametrize(("schema", "status", "message"), REFUSALS)
def test_refusals(engine, schema, status, message):
    error = engine.refusal("schema", json.dumps(schema))
    assert message in str(error) and error.status == status


def test_the_manual_names_every_keyword(engine):
    """A keyword of any draft is in the manual, and those that it calls annotations change nothing."""
    manual = (ROOT / "docs/json-schemas.md").read_text()
    drafts = [jsonschema.Draft4Validator, jsonschema.Draft201909Validator, jsonschema.Draft202012Validator]
    for keyword in set().union(*(draft.VALIDATORS for draft in drafts)):
        assert f"`{keyword}`" in manual
        reply = engine.call("compile", language="schema", source=json.dumps({keyword: None}))
        assert "is not known" not in reply.get("error", "")

    def listed(heading):
        return re.findall(r"`([$\w]{2,})`", manual.split(heading)[1].split("\n\n")[0])

    load(engine, {**dict.fromkeys(set(listed("**Annotations**")) - {"oneOf"}, "text"), "const": 1})
    assert engine.matches("1")
    for keyword in listed("**Refused:**"):
        assert f'"{keyword}" at #: cannot be enforced' in str(
            engine.refusal("schema", json.dumps({keyword: {}}))
        )


def test_text_that_is_not_clean_json(engine):
    assert "not valid JSON at byte" in str(engine.refusal("schema", '{"type": }'))
    assert "not valid JSON" in str(engine.refusal("schema", ""))
    assert "out of range" in str(engine.refusal("schema", json.dumps({"maximum": 2**64})))
    engine.compile("schema", '\ufeff{\r\n"const": 1}\r\n')
    assert engine.matches("1")


# ---- Size ----


def chain(count, link):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, str(count): NULL}}


LARGE = {
    "optional properties": lambda n: (
        closed({f"key{i}": INTEGER for i in range(n)}, []),
        {"key3": 1, f"key{n - 1}": 2},
    ),
    "open object": lambda n: (
        {"properties": {f"key{i}": NULL for i in range(n)}, "additionalProperties": True},
        {"key3": None, "key": 1},
    ),
    "enum": lambda n: ({"enum": [f"value {i}" for i in range(10 * n)]}, f"value {10 * n - 1}"),
    "tagged union": lambda n: ({"oneOf": [tagged(i, **ABC) for i in range(n)]}, {"kind": n - 1, "c": 1}),
    "titled enum": lambda n: ({"oneOf": [{"const": i, "title": "t"} for i in range(n)]}, n - 1),
    "nested definitions": lambda n: (
        chain(n, lambda inner: closed({"a": inner, "b": inner}, [])),
        {"a": {"b": {}}},
    ),
    "long tuple": lambda n: ({"prefixItems": [{"const": i} for i in range(n)]}, list(range(n))),
}


@pytest.mark.parametrize("name", LARGE)
def test_grammars_grow_linearly(engine, name):
    sizes = []
    for count in (100, 1000):
        schema, value = LARGE[name](count)
        sizes.append(load(engine, schema)["bytes"])
        assert engine.matches(json.dumps(value))
    assert sizes[1] < 15 * sizes[0]


def test_large_counts_cost_nothing(engine):
    assert load(engine, array(string(maxLength=10**6), maxItems=2**53))["bytes"] < 100_000
    assert engine.matches('["a", ""]')


def test_choices_that_rule_each_other_out_are_not_a_product(engine):
    load(engine, {"allOf": [{**INTEGER, "minimum": i, "nullable": True} for i in range(20)]})
    assert [engine.matches(text) for text in ["null", "19", "18"]] == [True, True, False]


def test_shared_definitions_are_not_multiplied(engine):
    for keyword in ("allOf", "anyOf"):
        load(engine, chain(50, lambda inner, keyword=keyword: {keyword: [inner, inner]}))
        assert engine.matches("null")


LIMITS = {
    "bytes": ({"title": "a" * (2 << 20)}, "the limit is 2097152"),
    "parts": ({"anyOf": [{}] * 100_001}, "more than 100000 parts"),
    "references": (chain(200, lambda inner: inner), "more than 128 deep"),
    "choices": (chain(200, lambda inner: {"anyOf": [inner, BOOLEAN]}), "more than 128 choices"),
    "patterns": ({"patternProperties": {f"^{i}$": {} for i in range(65)}}, "at most 64 patterns"),
    "product of choices": (
        {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]},
        'keyword "anyOf" at #/allOf/0: the choices that apply to this value multiply out',
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(engine, name):
    schema, message = LIMITS[name]
    error = engine.refusal("schema", json.dumps(schema))
    assert message in str(error) and error.status == INVALID
