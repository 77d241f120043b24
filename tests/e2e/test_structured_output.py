"""Constraints over HTTP and on the command line. Random weights try every corner of a grammar that they are
allowed into; `jsonschema`, `re` and Pydantic judge what comes out."""

import enum
import json
import re

import jsonschema
import pydantic
import pytest
import tokenizers
from harness import failure, run, serve
from prometheus_client.parser import text_string_to_metric_families
from serving import DUMMY, END_TOKEN, post, read_response, refusal, scripted_model, stream, tiny_model
from test_openai_client import client_of

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]
ORDER = {
    "type": "object",
    "properties": {
        "zone": {"enum": ["north", "süd", None]},
        "note": {"type": "string", "maxLength": 12},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["zone", "note", "lines"],
    "additionalProperties": False,
    "$defs": {
        "line": {
            "type": "object",
            "properties": {
                "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
                "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
            },
            "required": ["code", "quantity"],
            "additionalProperties": False,
        }
    },
}
DATE = r"20[0-9]{2}-(0[1-9]|1[0-2]) (à|at) noon"
SUM = 'root ::= digit (" + " digit){1,3}\ndigit ::= [0-9]'
TAG = {
    "type": "structural_tag",
    "format": {
        "type": "tag",
        "begin": "<call>",
        "content": {"type": "json_schema", "json_schema": ORDER},
        "end": "</call>",
    },
}


def check_order(text):
    value = json.loads(text)
    jsonschema.validate(value, ORDER)
    assert list(value) == ORDER["required"]


def check_pattern(pattern):
    def check(text):
        assert re.fullmatch(pattern, text), text

    return check


def check_tag(text):
    check_order(re.fullmatch("<call>(.*)</call>", text, re.DOTALL)[1])


CONSTRAINTS = {
    "json_schema": (json.dumps(ORDER), check_order),
    "regex": (DATE, check_pattern(DATE)),
    "ebnf": (SUM, check_pattern(r"\d( \+ \d){1,3}")),
    "structural_tag": (json.dumps(TAG), check_tag),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm2):
    return tiny_model(tmp_path_factory.mktemp("model"), smollm2, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *DUMMY, "--enable-metrics", "--threads", 1) as server:
        yield server


def metric(server, name):
    with server.open("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return sum(s.value for family in families for s in family.samples if s.name == f"sglang:{name}")


@pytest.mark.parametrize("field", CONSTRAINTS)
def test_every_sample_fits(server, field):
    source, check = CONSTRAINTS[field]
    replies = server.generate("Hi", n=6, max_new_tokens=1000, sampling_seed=1, **{field: source})
    assert len({reply["text"] for reply in replies}) > 1
    for reply in replies:
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": END_TOKEN}
        check(reply["text"])


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8}, {"top_k": 20, "min_p": 0.1}, {"temperature": 0}])
def test_logprobs_change_no_token(server, filters):
    """Without them the sampler sees only the parts of a row that the mask leaves."""
    sampling = {"json_schema": ORDER, "n": 3, "max_new_tokens": 80, "sampling_seed": 3, **filters}
    packed, whole = (
        server.call("/generate", {"text": "Hi", "sampling_params": sampling, "return_logprob": wanted})
        for wanted in (False, True)
    )
    assert [reply["output_ids"] for reply in packed] == [reply["output_ids"] for reply in whole]


@pytest.mark.parametrize(
    ("fields", "check"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "o", "schema": ORDER}}},
            check_order,
        ),
        ({"response_format": {"type": "json_schema", "schema": ORDER}}, check_order),
        ({"response_format": TAG}, check_tag),
        ({"response_format": {"type": "text"}, "regex": DATE, "ebnf": ""}, check_pattern(DATE)),
        ({"json_schema": ORDER}, check_order),
    ],
)
def test_the_openai_routes(server, fields, check):
    body = fields | {"max_tokens": 1000, "seed": 2}
    check(server.call(COMPLETIONS, body | {"prompt": "Hi"})["choices"][0]["text"])
    chunks = stream(server, CHAT, body | {"messages": HELLO})
    check("".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks))


def test_a_batch_compiles_its_schema_once(server):
    names = ["grammar_compilation_time_seconds_count", "num_grammar_total", "num_grammar_cache_hit_total"]
    before = [metric(server, name) for name in names]
    sampling = [{"regex": "(once|only)"}] * 5 + [{"max_new_tokens": 1}]
    replies = server.call("/generate", {"text": ["Hi"] * 6, "sampling_params": sampling})
    assert {reply["text"] for reply in replies[:5]} <= {"once", "only"}
    assert [metric(server, name) - old for name, old in zip(names, before, strict=True)] == [1, 5, 4]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "a", "ebnf": SUM}, "regex and ebnf are both given"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "response_format and regex are both"),
        ({"response_format": {"type": "yaml"}}, "response_format.type must be"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "o"}}},
            "response_format.json_sc",
        ),
        ({"regex": 5}, "regex must be a string"),
        ({"regex": "(a"}, "regex: "),
        ({"regex": "a" * (16 << 20)}, "regex has 16777216 bytes"),
        ({"ebnf": "root ::= missing"}, "ebnf: .*missing"),
        ({"json_schema": "{"}, "json_schema: "),
        ({"json_schema": {"type": "array", "contains": {}}}, "json_schema: .*contains"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, fields, message):
    assert re.match(message, refusal(server, COMPLETIONS, fields | {"prompt": "Hi"}))


def test_more_grammars_at_once_than_there_are_workers(server):
    clients = [
        post(server, "/generate", {"text": "Hi", "sampling_params": {"regex": f"n{i}"}}) for i in range(24)
    ]
    for i, client in enumerate(clients):
        with client, read_response(client) as response:
            assert json.load(response)["text"] == f"n{i}"
    assert metric(server, "num_grammar_queue_reqs") == 0


def test_a_grammar_that_is_too_costly_midway_fails_alone(server):
    costly = 'root ::= "start here " ' + " ".join(f'("a" | "{i}")?' for i in range(20_000))
    sampling = {"regex": "[a-z ]{300}", "max_new_tokens": 400, "sampling_seed": 1}
    with post(server, "/generate", {"text": "Hi", "sampling_params": sampling}) as other:
        message = refusal(server, COMPLETIONS, {"prompt": "Hi", "ebnf": costly, "max_tokens": 50})
        with read_response(other) as response:
            assert json.load(response)["text"] == server.generate("Hi", **sampling)["text"]
    assert message.startswith("ebnf could not be followed")


def test_the_flags(model):
    flags = ("--json-schema", json.dumps(ORDER), "--max-tokens", 1000, "--seed", 1, "--prompt", "Hi", *DUMMY)
    spaced = run("generate", model, *flags, "--constrained-json-whitespace-pattern", r"\t").stdout
    check_order(spaced)
    assert set(re.findall(r"\s+", re.sub(r'"(\\.|[^"\\])*"', "0", spaced))) == {"\t"}
    bad_pattern = failure(run("generate", model, *flags, "--constrained-json-whitespace-pattern", "("))
    assert "--constrained-json-whitespace-pattern" in bad_pattern
    assert "--grammar-backend none" in failure(run("generate", model, *flags, "--grammar-backend", "none"))
    assert "--json-schema and --regex" in failure(run("generate", model, *flags, "--regex", "a"))


def test_a_grammar_in_a_file_as_windows_saves_it(model, tmp_path):
    path = tmp_path / "sum é.ebnf"
    path.write_text(SUM + "\n", encoding="utf-8-sig", newline="\r\n")
    CONSTRAINTS["ebnf"][1](run("generate", model, *DUMMY, "--prompt", "Hi", "--ebnf-file", path).stdout)


def test_reasoning_is_free_and_ends_with_a_token(tmp_path, smollm2):
    """The model would rather end its marker with `>"`, whose quote no grammar would have seen."""
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    script = [tokenizer.token_to_id(token) for token in ["Hi", "Ġwell", "</", "think", '>"']]
    sampling = {"regex": "yes|no", "temperature": 0, "logit_bias": {tokenizer.token_to_id(">"): 10}}
    with serve(scripted_model(tmp_path, smollm2, [script])) as server:
        reply = server.call(
            "/generate", {"text": "Hi", "sampling_params": sampling, "require_reasoning": True}
        )
    assert re.fullmatch(" well</think>(yes|no)", reply["text"])
    assert reply["meta_info"]["reasoning_tokens"] == 4


# ---- The real model ----


class Climate(enum.Enum):
    TROPICAL = "tropical"
    TEMPERATE = "temperate"


class City(pydantic.BaseModel):
    city_name: str = pydantic.Field(max_length=20)
    climate: Climate
    population_in_millions: int = pydantic.Field(ge=0, le=99)


QUESTION = [{"role": "user", "content": "Describe the capital of France in JSON."}]


@pytest.fixture(scope="module")
def real_server(smollm2):
    with serve(smollm2, "--max-total-tokens", 1024) as server:
        yield server


def test_the_openai_client_parses_into_a_pydantic_model(real_server):
    with client_of(real_server) as client:
        reply = client.chat.completions.parse(
            model="", messages=QUESTION, response_format=City, temperature=0
        )
    assert reply.choices[0].message.parsed.city_name == "Paris"


def test_json_object(real_server):
    messages = [{"role": "user", "content": 'Reply with exactly this JSON: {"a": 1}'}]
    body = {
        "messages": messages,
        "response_format": {"type": "json_object"},
        "temperature": 0,
        "max_tokens": 40,
    }
    assert isinstance(json.loads(real_server.call(CHAT, body)["choices"][0]["message"]["content"]), dict)


def test_forced_text_saves_passes(real_server):
    prompt = real_server.call("/tokenize", {"messages": QUESTION})["tokens"]
    schema = City.model_json_schema()
    reply = real_server.generate(prompt, json_schema=json.dumps(schema), temperature=0.7, sampling_seed=1)
    jsonschema.validate(json.loads(reply["text"]), schema)
    assert reply["meta_info"]["spec_num_correct_drafts"] >= 5
