"""Schemas, each with values that it must accept and near misses that it must reject.

A value is given as itself, or as `Raw` text where its spelling matters.
"""

import datetime
import decimal
import enum
import ipaddress
import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Raw(str):
    pass


@dataclass
class Case:
    schema: Any
    valid: list
    invalid: list
    # Valid, and left out of the grammar on purpose: see "How values are written" in the manual.
    unwritten: list = field(default_factory=list)


INTEGER, NUMBER, STRING = {"type": "integer"}, {"type": "number"}, {"type": "string"}
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}


def closed(properties, required=None, **more):
    required = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
        **more,
    }


def string(**keywords):
    return {"type": "string", **keywords}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def tagged(tag, required=True, **properties):
    return {
        "type": "object",
        "properties": {"kind": {"const": tag}, **properties},
        "required": ["kind"] * required,
    }


ABC = {"a": INTEGER, "b": INTEGER, "c": INTEGER}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}

KEYWORDS = {
    "anything": Case(
        {}, [None, 1.5, "x", [[], {"a": [True]}]], [Raw("01"), Raw("[1,]"), Raw("NaN"), Raw("{1:2}")]
    ),
    "type list": Case({"type": ["integer", "null"]}, [-3, None], [1.5, "1"], [Raw("1.0"), Raw("-0"), 10**40]),
    "number": Case(NUMBER, [0, -0.5, 1e-7, 1.5e30, Raw("12E+3")], [Raw("1."), Raw(".5"), Raw("+1")], [1e300]),
    "inferred type": Case({"properties": {"a": INTEGER}}, [{"a": 1}, {}], [{"a": "x"}], [1, {"b": 1}]),
    "enum": Case(
        {"enum": ["a", 'q"\n', "é", 1, 2.5, 3.0, None, True]},
        ["a", 'q"\n', "é", 1, 2.5, 3, 3.0, None, True],
        ["b", 2, False],
    ),
    "enum and siblings": Case(
        {
            "enum": ["a", "abc", "xyz", 4, 5, 6, 12, None],
            "type": ["string", "integer"],
            "minLength": 2,
            "pattern": "^a",
            "multipleOf": 2,
            "maximum": 6,
        },
        ["abc", 4, 6],
        ["a", "xyz", 5, 12, None],
    ),
    "nested const": Case(
        {"enum": [{"a": [1, {"b": None}]}, [], 7]}, [{"a": [1, {"b": None}]}, [], 7], [{"a": [1]}, {}, [7]]
    ),
    "const and enum": Case({"const": 2, "enum": [1, 2.0]}, [2], [1]),
    "length": Case(
        string(minLength=2, maxLength=3),
        ["ab", "é😀\n", Raw(r'"\ud83d\ude00\u00E9\/"'), "\0\\"],
        ["a", "abcd", "😀", Raw(r'"\ud83d\ude00"'), Raw(r'"\n"'), Raw('"a\nb"')],
        [Raw(r'"\u0061b"'), Raw(r'"a\ud83d"')],
    ),
    "pattern is a search": Case(
        string(pattern="b[0-9]", maxLength=6), ["b1", 'a\nb1"c'], ["b", "1b", "aaaaab1"]
    ),
    "pattern is decoded": Case(
        string(pattern='^["\\\\\\né-ü😀-😎]{2}$'),
        ['"\\', "\né", Raw(r'"\u00fc\ud83d\ude0e"')],
        ["\\n", '"', Raw(r'"\u00fd\n"'), Raw(r'"\n\ud83d\ude0f"')],
    ),
    "look-aheads": Case(
        string(pattern="^(?=.*[A-Z])(?!.*xx)[a-zA-Z]{3,5}$"), ["abC", "xAx"], ["abc", "Axx", "aB"]
    ),
    "pattern defines a format": Case(
        string(format="starts_with", allOf=[{"pattern": "^a"}, {"pattern": "z$"}], maxLength=4),
        ["az", "a-z"],
        ["a", "za"],
    ),
    "integer range": Case(
        {**INTEGER, "minimum": -12, "exclusiveMaximum": 305.5}, [-12, 0, 99, 305], [-13, 306, 1000]
    ),
    "64 bits": Case(
        {**INTEGER, "exclusiveMinimum": -(2**63), "maximum": 2**63 - 1},
        [1 - 2**63, 2**63 - 1],
        [-(2**63), 2**63],
    ),
    "open interval": Case(
        {**NUMBER, "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        [0.5, 1e-05, 0.30000000000000004, 0.9999999999999999],
        [0, 0.0, 1, 1.0, -0.5, Raw("1e0"), Raw("0." + "9" * 20)],
        [Raw("50e-2")],
    ),
    "any double": Case(
        {**NUMBER, "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        [0, -1.5, 2e40],
        [Raw("1e999")],
    ),
    "draft 4 bounds": Case(
        {
            **DRAFT_4,
            **INTEGER,
            "minimum": 1,
            "exclusiveMinimum": True,
            "maximum": 3,
            "exclusiveMaximum": False,
        },
        [2, 3],
        [1, 4],
    ),
    "multiple of 7": Case({**INTEGER, "multipleOf": 7, "maximum": 10**6}, [0, -14, 999999], [8, 1000006]),
    "multiple of 86400": Case({**NUMBER, "multipleOf": 86400}, [0, 172800, 86400.0], [864, 86500, 86400.5]),
    "cents": Case(
        {**NUMBER, "multipleOf": 0.01, "minimum": 0}, [0.07, 19.99, 3, Raw("1.500")], [0.075, -0.01]
    ),
    "two multiples": Case(
        {"allOf": [{"multipleOf": 0.75}, {"multipleOf": 0.5}], "minimum": 1, "maximum": 9},
        [1.5, 3, 9.0],
        [0.75, 2, 0],
    ),
    "array bounds": Case(
        array(BOOLEAN, minItems=2, maxItems=3), [[True] * 2, [False] * 3], [[], [True], [True] * 4, [1, 2]]
    ),
    "tuple": Case(
        {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 1},
        [["a"], ["a", 1]],
        [[], [1], ["a", "b"]],
        [["a", 1, 2]],
    ),
    "tuple and rest": Case(
        {"prefixItems": [NULL, INTEGER], "items": BOOLEAN, "maxItems": 3},
        [[], [None, 1, True]],
        [[None, True], [None, 1, True, True]],
    ),
    "draft 7 tuple": Case(
        {**DRAFT_7, **array([NULL, INTEGER], additionalItems=BOOLEAN, minItems=3)},
        [[None, 1, True, False]],
        [[None, 1], [None, 1, 1]],
    ),
    "unique items": Case(
        array({"enum": list("abcd")}, uniqueItems=True, minItems=2, maxItems=3),
        [["d", "a"], ["b", "c", "a"]],
        [["a"], ["a", "a"], ["a", "b", "a"], list("abcd")],
    ),
    "unique strings": Case(
        array(STRING, uniqueItems=True),
        [[], ["ab", "a", "", "abc", "é", "\n", "\x1f", "/"]],
        [["a", "b", "a"], ["", ""], Raw(r'["é","\u00e9"]'), Raw(r'["/","\/"]'), Raw(r'["\n","\u000a"]')],
        [Raw(r'["\u00e9"]')],
    ),
    "unique numbers": Case(
        array(NUMBER, uniqueItems=True, maxItems=4),
        [[1, 12, 1.5, -1], [12, 1], [0.25, 0]],
        [[1, 1], [1, 1.0], [0, -0.0], Raw("[10,1e1]"), Raw("[0.1,0.10000000000000001]"), [1, 2, 3, 4, 5]],
        [[1.0], [1e-7]],
    ),
    "unique values run out": Case(
        array({**INTEGER, "minimum": 8, "maximum": 11}, uniqueItems=True, minItems=4),
        [[11, 8, 10, 9]],
        [[8, 9, 10], [8, 9, 10, 10]],
    ),
    "unique and listed": Case(
        array({"enum": [*range(50), 0.1 + 0.2, 60.0, None]}, uniqueItems=True),
        [[49, 4, None, 0.1 + 0.2, 60]],
        [[4, 49, 4], [60, 60.0]],
    ),
    "unique anything": Case(
        {"type": "array", "uniqueItems": True}, [[1, "1", True, None]], [[None, None]], [[[]]]
    ),
    "word boundaries": Case(
        string(pattern="^[\\0-~]*\\bn\\b[\\0-~]*$", maxLength=4),
        ["n", "\nn", "a n.", '"n\n'],
        ["\n", "an", "n_", "\nnn"],
    ),
    "optional properties": Case(
        closed(ABC, ["b"]),
        [{"b": 1}, {"a": 1, "b": 2}, {"b": 1, "c": 2}],
        [{}, {"a": 1, "c": 2}, {"b": 1, "d": 1}],
        [{"b": 1, "a": 2}],
    ),
    "additional properties": Case(
        {"type": "object", "properties": {"a": INTEGER, "é/": INTEGER}, "additionalProperties": BOOLEAN},
        [{}, {"a": 1, "ab": True, "": False}, {"z": True}],
        [
            {"a": True},
            {"z": 1},
            Raw(r'{"a":1,"\u0061":true}'),
            Raw(r'{"\u00e9\/":true}'),
            Raw('{"a":1,"a":true}'),
        ],
    ),
    "required but not declared": Case(
        {"required": ["x"], "additionalProperties": INTEGER}, [{"x": 1, "y": 2}], [{"y": 2}, {"x": "a"}]
    ),
    "property counts": Case(
        closed(ABC, [], minProperties=2, maxProperties=2),
        [{"a": 1, "c": 2}, {"b": 1, "c": 2}],
        [{}, {"c": 1}, dict.fromkeys("abc", 1)],
    ),
    "counted record": Case(
        {"properties": {"a": NULL}, "additionalProperties": NULL, "minProperties": 2, "maxProperties": 3},
        [dict.fromkeys("ax"), dict.fromkeys("axy")],
        [{"a": None}, dict.fromkeys("axyz"), Raw('{"x":null,"x":null}')],
    ),
    "property names": Case(
        {
            "propertyNames": {"pattern": "^[a-z]+$", "maxLength": 2},
            "properties": {"abc": NULL},
            "additionalProperties": NULL,
        },
        [{"ab": None}],
        [{"abc": None}, {"A": None}],
    ),
    "listed names": Case(
        {"propertyNames": {"enum": ["x", "y"]}, "additionalProperties": INTEGER, "minProperties": 2},
        [{"x": 1, "y": 2}],
        [{"x": 1, "z": 1}, Raw('{"x":1,"x":1}')],
    ),
    "overlapping patterns": Case(
        {
            "properties": {"ab": INTEGER},
            "patternProperties": {"^a": {**INTEGER, "minimum": 5}, "b$": {**INTEGER, "maximum": 7}},
            "additionalProperties": NULL,
        },
        [{"ab": 6, "a": 9, "b": 0, "axb": 5, "c": None}],
        [{"ab": 8}, {"axb": 4}, {"a": None}, {"c": 6}],
    ),
    "unevaluated": Case(
        {
            "properties": {"a": {"prefixItems": [NULL], "unevaluatedItems": BOOLEAN}},
            "unevaluatedProperties": NULL,
        },
        [{"a": [None, True], "b": None}],
        [{"b": 1}, {"a": [None, None]}],
    ),
    "inheritance": Case(
        {
            "$defs": {"Base": {"properties": {"id": INTEGER}, "required": ["id"]}},
            "allOf": [{"$ref": "#/$defs/Base"}],
            "properties": {"name": STRING, "id": {"minimum": 1}},
        },
        [{"id": 1, "name": "a"}],
        [{"id": 0}, {"name": "a"}],
    ),
    "allOf keeps each part closed": Case(
        {"allOf": [closed({"a": NULL}, []), {"properties": {"b": NULL}}]}, [{"a": None}], [{"b": None}]
    ),
    "choices multiply": Case(
        {
            "type": "integer",
            "allOf": [
                {"anyOf": [{"maximum": 2}, {"minimum": 8}]},
                {"anyOf": [{"multipleOf": 2}, {"const": 9}]},
            ],
        },
        [2, 8, 9, -4],
        [1, 4, 11],
    ),
    "pointers": Case(
        {
            "$defs": {"a/b~ é": {"anyOf": [NULL, BOOLEAN]}},
            **closed(
                {
                    "x": {"$ref": "#/$defs/a~1b~0%20%C3%A9/anyOf/1"},
                    "y": {"$ref": "#/properties/x", "const": True},
                }
            ),
        },
        [{"x": False, "y": True}],
        [{"x": None, "y": True}, {"x": True, "y": False}],
    ),
    "embedded resource": Case(
        {
            "$defs": {"n": NULL},
            **closed({"x": {"$id": "urn:inner", "$defs": {"n": BOOLEAN}, "items": {"$ref": "#/$defs/n"}}}),
        },
        [{"x": [True]}],
        [{"x": [None]}],
    ),
    "recursion": Case(
        closed({"v": INTEGER, "next": {"anyOf": [NULL, {"$ref": "#"}]}}),
        [{"v": 1, "next": {"v": 2, "next": None}}],
        [{"v": 1, "next": {"v": 2}}],
    ),
    "recursion with siblings": Case(
        {"type": "array", "maxItems": 2, "items": {"$ref": "#", "maxItems": 1}}, [[[[[]]], []]], [[[[], []]]]
    ),
    "endless option": Case(
        {
            "$defs": {"loop": closed({"again": {"$ref": "#/$defs/loop"}})},
            **closed({"a": {"$ref": "#/$defs/loop"}, "b": NULL}, []),
        },
        [{}, {"b": None}],
        [{"a": {}}],
    ),
    "oneOf types": Case(
        {
            "oneOf": [
                string(maxLength=1),
                string(minLength=2, pattern="^a"),
                {**NUMBER, "maximum": 0},
                {**INTEGER, "minimum": 1},
                array(NULL),
            ]
        },
        ["b", "ab", -0.5, 1, []],
        ["bb", 0.5],
    ),
    "oneOf consts": Case({"oneOf": [{"const": "a", "title": "A"}, {"enum": ["b", 1]}]}, ["a", 1], ["c"]),
    "oneOf tags": Case(
        {"oneOf": [tagged("a", x=INTEGER), tagged("b", x=STRING)]},
        [{"kind": "a", "x": 1}, {"kind": "b"}],
        [{"kind": "b", "x": 1}],
    ),
    "oneOf optional tags": Case({"oneOf": [tagged("a", False), tagged("b", False)]}, [{"kind": "b"}], [{}]),
    "oneOf keys": Case(
        {**closed(ABC, []), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1, "c": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "not": Case(
        closed(
            {
                "a": {"anyOf": [{"not": {}}, NULL]},
                "b": string(maxLength=1, **{"not": {"enum": ["x", "é"]}}),
                "c": {"type": ["null", "boolean"], "not": NULL},
                "d": NULL,
            },
            [],
            **{"not": {"required": ["d"]}},
        ),
        [{"a": None, "b": "y", "c": True}],
        [{"a": 1}, {"b": "x"}, Raw(r'{"b":"\u00e9"}'), {"c": None}, {"d": None}],
    ),
    "annotations": Case(
        {**NULL, "title": "t", "default": 1, "x-note": {"if": 1}, "$defs": {"unused": {"contains": {}}}},
        [None],
        [1],
    ),
}

FORMATS = {
    name: Case(string(format=name), *examples)
    for name, examples in {
        "date": (
            ["2024-02-29", "2000-02-29", "0001-12-31"],
            ["2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"],
        ),
        "time": (["23:59:59.123Z", "00:00:00-05:30"], ["24:00:00Z", "12:00:00"]),
        "date-time": (["2024-02-29T10:00:00+01:00"], ["2023-02-29T10:00:00Z", "2024-02-29T10:00Z"]),
        "duration": (["P1Y2M3DT4H5M6S", "PT5M", "P2W"], ["P", "PT", "P1S"]),
        "email": (["a.b+c@mail.example.org"], ["a.example.org"], ["a..b@example.org", "a@b"]),
        "hostname": (
            ["localhost", "a-1.example.org", "a" * 63],
            ["-a.org", "a..b", "a" * 64, "a." * 127 + "a"],
            ["a.xn--a.org"],
        ),
        "ipv4": (["0.10.200.255"], ["256.1.1.1", "01.1.1.1", "1.1.1"]),
        "ipv6": (
            ["::", "1:2:3:4:5:6:7:8", "fe80::1", "::ffff:1.2.3.4"],
            ["1::2::3", "1:2:3:4:5:6:7", "12345::"],
        ),
        "uuid": (["123e4567-e89b-12d3-A456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
        "uri": (["https://u@[::1]:80/a%20b?c=/d#e", "urn:isbn:1"], ["/a", "http://a b", "http://a/%zz"]),
        "uri-reference": (["../a?b", "", "a:b"], ["a b"]),
        "json-pointer": (["", "/a~0/0"], ["a", "/~2"]),
        "relative-json-pointer": (["0#", "12/a"], ["/a", "01"]),
    }.items()
}

# In Zod's style: a format beside a pattern with look-aheads, safe-integer bounds, `not: {}` for undefined.
ZOD = {
    "version 3": Case(
        {
            **DRAFT_7,
            **closed(
                {
                    "home": closed({"zip": string(pattern="^\\d{5}$")}),
                    "id": string(pattern="^[0-9a-f]{8}\\b-[0-9a-f]{4}$"),
                    "work": {"anyOf": [{"$ref": "#/properties/home"}, NULL]},
                    "notes": array({"anyOf": [{"not": {}}, string(pattern="^a\\.b\\-")]}, maxItems=2),
                    "pair": array(
                        [{"type": ["string", "null"]}, {**INTEGER, "format": "int64"}], minItems=2, maxItems=2
                    ),
                    "scores": {
                        "type": "object",
                        "additionalProperties": NUMBER,
                        "propertyNames": {"enum": ["x", "y"]},
                    },
                },
                ["home", "work"],
            ),
        },
        [
            {
                "home": {"zip": "12345"},
                "id": "123e4567-e89b",
                "work": None,
                "notes": ["a.b-c"],
                "pair": [None, 1],
                "scores": {"y": 0.5},
            }
        ],
        [{"home": {"zip": "12345"}, "work": {"zip": "1"}}],
    ),
    "version 4": Case(
        closed(
            {
                "count": {**INTEGER, "minimum": 1 - 2**53, "maximum": 2**53 - 1},
                "email": string(
                    format="email", pattern="^(?!\\.)(?!.*\\.\\.)[\\w.+-]*\\w@([a-z0-9]+\\.)+[a-z]{2,}$"
                ),
                "phone": string(format="e164", pattern="^\\+[1-9]\\d{6,14}$"),
                "flags": {
                    "type": "object",
                    "propertyNames": string(minLength=1),
                    "additionalProperties": BOOLEAN,
                },
            },
            ["count"],
        ),
        [{"count": 2**53 - 1, "email": "a.b@example.org", "phone": "+4412345678", "flags": {"a": True}}],
        [{"count": 2**53}, {"count": 0, "email": "a..b@example.org"}, {"count": 0, "flags": {"": True}}],
    ),
}


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    weight: Annotated[float, Field(gt=0, lt=120.5)]


class Parrot(BaseModel):
    kind: Literal["bird"]
    species: Literal["parrot"]


class Owl(BaseModel):
    kind: Literal["bird"]
    species: Literal["owl"]


Bird = Annotated[Parrot | Owl, Field(discriminator="species")]


class Owner(BaseModel):
    name: Annotated[str, Field(min_length=1, max_length=8, description="What to call them")]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    others: Annotated[list[Annotated[Cat | Bird, Field(discriminator="kind")]], Field(max_length=2)] = []
    colours: set[Colour]
    tags: set[Annotated[str, Field(max_length=4)]] = {"old", "wise"}
    favourite: Colour | None = None


class Record(BaseModel):
    id: uuid.UUID
    key: pydantic.UUID4
    born: datetime.date
    seen: pydantic.AwareDatetime
    address: ipaddress.IPv6Address | pydantic.IPvAnyInterface
    point: tuple[int, bool]
    by_colour: dict[Colour, pydantic.PositiveInt]
    by_code: dict[Annotated[str, Field(pattern="^[A-Z]{2}$")], None]
    price: Annotated[float, Field(multiple_of=0.25, ge=0, le=100)]


class Tree(BaseModel, extra="forbid"):
    label: Annotated[str, Field(pattern="^[a-z]{1,3}$")]
    children: Annotated[list["Tree"], Field(max_length=2)] = []


class Loose(BaseModel, extra="allow"):
    secret: pydantic.SecretStr
    anything: Any = None


MODELS = {
    Owner: Owner(name="Zoë", pet=Cat(), others=[Owl(kind="bird", species="owl")], colours=set(Colour)),
    Record: Record(
        id=uuid.UUID(int=1),
        key=uuid.UUID(int=1, version=4),
        born=datetime.date(2024, 2, 29),
        seen=datetime.datetime(2024, 1, 1, 0, 0, 0, 5, tzinfo=datetime.UTC),
        address="10.0.0.1/8",
        point=(-1, True),
        by_colour={Colour.GREEN: 2},
        by_code={"NZ": None},
        price=decimal.Decimal("99.75"),
    ),
    Tree: Tree(label="a", children=[Tree(label="b", children=[Tree(label="c")])]),
    Loose: Loose(secret="s", anything=[{"a": 1}], more=2),
}
