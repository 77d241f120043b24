"""/openapi.json, against an outside validator and against what the server really takes and gives."""

import json
import re

import jsonschema
import openapi_spec_validator
import pytest
from harness import ROOT, serve
from page_kit import reciting_model
from serving import parse_events

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "h"}]
CALL = {
    "messages": [{"role": "user", "content": "c"}],
    "tools": [{"type": "function", "function": {"name": "ping"}}],
}
SCORES = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [5]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    replies = {
        "h": ["Hello", " there"],
        "e": ["Endless", " and on", " and on"],
        "c": [
            "<think>",
            "Hm.",
            "</think>",
            '<tool_call>\n{"name": "ping", ',
            '"arguments": {}}\n</tool_call>',
        ],
    }
    return reciting_model(tmp_path_factory.mktemp("model"), replies)


@pytest.fixture(scope="module")
def server(model):
    flags = ["--enable-metrics", "--enable-cache-report", "--speculative-algorithm", "NGRAM"]
    parsers = ["--reasoning-parser", "qwen3", "--tool-call-parser", "qwen"]
    with serve(model, *flags, *parsers, "--served-model-name", "tiny", "--context-length", 256) as server:
        yield server


@pytest.fixture(scope="module")
def document(server):
    return server.call("/openapi.json")


def closed(schema):
    """The schema, but with no room for a key that it does not list."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    default = {"additionalProperties": False} if "properties" in schema else {}
    return default | {key: closed(value) for key, value in schema.items()}


def validator(document, schema):
    return jsonschema.Draft202012Validator(closed(schema | {"components": document["components"]}))


def operations(document):
    return [(path, method, op) for path, item in document["paths"].items() for method, op in item.items()]


def body_schema(document, operation):
    reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    return document["components"]["schemas"][reference.split("/")[-1]]


def exchange(server, document, path, method, body=None, status=200):
    """Makes a request, checks both it and its reply against the document, and returns the reply's text."""
    operation = document["paths"][path][method]
    if body is not None and status == 200:
        validator(document, body_schema(document, operation)).validate(body)
    with server.open(path.format(id="tiny"), body, method=method.upper()) as response:
        text, kind = response.read().decode(), response.headers.get_content_type()
        assert response.status == status, (body, text)
    described = operation["responses"].get(str(status), document["components"]["responses"]["Error"])
    assert bool(text) == ("content" in described)
    if text:
        read = {"application/json": lambda text: [json.loads(text)], "text/event-stream": parse_events}
        check = validator(document, described["content"][kind]["schema"])
        for value in read.get(kind, lambda text: [text])(text):
            check.validate(value)
    return text


def test_an_outside_validator_accepts_it(document):
    openapi_spec_validator.validate(document)


def test_every_route_answers_its_example_as_described(server, document):
    assert len(operations(document)) >= 28
    for path, method, operation in operations(document):
        bodies = body_schema(document, operation)["examples"] if "requestBody" in operation else [None]
        for body in bodies:
            exchange(server, document, path, method, body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/generate", {"text": "h", "return_text_in_logprobs": True, **SCORES}, "output_token_ids_logprobs"),
        (
            "/generate",
            {"text": ["h", "e"], "sampling_params": [{"stop": "there"}, {}], "rid": "a"},
            "spec_verify_ct",
        ),
        ("/v1/completions", {"prompt": ["h", "e"], "echo": True, "logprobs": 2}, "text_offset"),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "n": 2}, "bytes"),
        (CHAT, {"messages": HELLO, "stream_options": {"include_usage": True}}, "cached_tokens"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}, "max_tokens": 1}, "length"),
        (CHAT, CALL, "ping"),
    ],
)
def test_real_replies_match(server, document, path, body, sign, stream):
    assert f'"{sign}"' in exchange(server, document, path, "post", body | {"stream": stream})


def test_the_server_refuses_the_types_that_the_document_does(server, document):
    refused = 0
    for path, base in [
        ("/generate", {"text": "h"}),
        ("/v1/completions", {"prompt": "h"}),
        (CHAT, {"messages": HELLO}),
    ]:
        schema = body_schema(document, document["paths"][path]["post"])
        check = validator(document, schema)
        for name in schema["properties"].keys() - {"images_config"}:  # it is read only with an image
            for value in [1.5, "text", True]:
                if not check.is_valid(base | {name: value}):
                    reply = exchange(server, document, path, "post", base | {name: value}, status=400)
                    assert name in reply
                    refused += 1
    assert refused > 200


def test_every_field_that_is_read_is_described(document):
    schemas = document["components"]["schemas"]
    bodies = [schema for name, schema in schemas.items() if re.search("(Request|Params|Options)$", name)]
    fields = [field for schema in bodies for field in schema["properties"].items()]
    assert [name for name, field in fields if not field.keys() & {"description", "$ref"}] == []

    # Some are read without a table's row, and so have to be written into web/openapi.json.
    source = "".join(path.read_text() for path in (ROOT / "src/server").glob("*.c"))
    read = set(re.findall(r'body, "(\w+)"', source))
    notes = json.loads((ROOT / "web/openapi.json").read_text())["fields"]
    assert len(read) > 10 and read | notes.keys() <= {name for name, _ in fields}


@pytest.mark.parametrize(
    "flags", [["--api-key", "apiKey"], ["--api-key", "apiKey", "--admin-api-key", "adminKey"]]
)
def test_it_names_the_key_that_each_route_needs(model, flags):
    with serve(model, *flags, "--context-length", 256) as server:
        for path, method, operation in operations(server.call("/openapi.json")):
            needed = [name for choice in operation["security"] for name in choice]
            for key in ["apiKey", "adminKey"]:
                with server.open(
                    path, headers={"Authorization": f"Bearer {key}"}, method=method.upper()
                ) as reply:
                    assert (reply.status != 401) == (needed in ([], [key])), (path, key)
