"""Every bad request gets a 400 that names the field as the client spelled it."""

import json
import re

import pytest
from harness import ROOT, serve
from serving import VOCAB_SIZE, refusal, tiny_model

GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
SAMPLING = "sampling_params"
HELLO = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm2):
    with serve(tiny_model(tmp_path_factory.mktemp("model"), smollm2), "--load-format", "dummy") as server:
        yield server


def good_request(place, fields):
    """A path and a body that has these fields in the given place: a route, or /generate's sampling_params."""
    if place in (GENERATE, SAMPLING):
        sampling = {"temperature": 0, "max_new_tokens": 2}
        body = {"text": "Hi", SAMPLING: sampling}
        return GENERATE, body | ({SAMPLING: sampling | fields} if place == SAMPLING else fields)
    prompt = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": [HELLO]}}.get(place, {})
    return place, prompt | {"temperature": 0, "max_tokens": 2} | fields


def generated_text(server, place, fields):
    reply = server.call(*good_request(place, fields))
    choice = reply["choices"][0] if "choices" in reply else reply
    return choice["message"]["content"] if place == CHAT else choice["text"]


BAD_SAMPLING = {
    "n": [0, 129, 1.5, "2", 2**31],
    "temperature": [-1, "hot", 1e300, True],
    "top_p": [0, 1.5],
    "top_k": [0, -2, 2**32 + 1],
    "min_p": [-0.1, 2],
    "frequency_penalty": [3],
    "presence_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [[1], {"x": 1}, {"-1": 1}, {"1": "up"}, {str(VOCAB_SIZE): 1}, {"4294967297": 1}],
    "stop": [5, [None], ["a"] * 257],
    "stop_regex": ["(", "a" * 257],
    "stop_token_ids": [5, [VOCAB_SIZE], [-1], [2**32], ["1"]],
    "ignore_eos": [1, "true"],
}

BAD_FIELDS = {
    SAMPLING: {
        "max_new_tokens": [-1, 2**31 - 1],
        "min_new_tokens": [3],
        "sampling_seed": ["1", 0.5],
        "stream_interval": [-1],
    },
    GENERATE: {
        "text": [None, 5, "", [], ["a", 5], [1, 2], ["a"] * 1025],
        "stream": ["yes"],
        "priority": ["high"],
        "cache_salt": [5, ["a", "b"], "s" * 4097],
        "rid": [5, "", "x" * 257, "a\0b", ["a", "b"]],
        SAMPLING: [5, [{}, {}], [5], {"max_tokens": 5}],
        "return_logprob": [[True, False]],
    },
    COMPLETIONS: {
        "prompt": [None, "", [], {}, [[]], [1, "a"], ["a", 1], [VOCAB_SIZE], [-1], [[1], [2**40]]],
        "max_tokens": [-1, 2**31 - 1],
        "min_tokens": [3],
        "logprobs": [True, -1, 129],
        "seed": ["1"],
        "model": [5, "m" * 4097],
        "stream_options": [True],
        "response_format": ["json", {}, {"type": "yaml"}, {"type": "json_schema", "json_schema": {}}],
    },
    CHAT: {
        "messages": [None, [], "Hi", ["Hi"]],
        "max_tokens": [2**31 - 1],
        "max_completion_tokens": [-1, 2**31 - 1],
        "logprobs": [1],
        "top_logprobs": [2],
        "tools": [{}, [{"type": "function", "function": {}}]],
        "tool_choice": ["required", {"type": "function", "function": {"name": "f"}}],
        "chat_template_kwargs": [[], {"chat_template": "{{ 1 }}"}],
        "reasoning_effort": [[]],
    },
    "/tokenize": {"prompt": [None, 5, [1]], "add_special_tokens": ["no"]},
    "/detokenize": {"tokens": [None, "a", [-1], [VOCAB_SIZE], [[1], 2]]},
    "/abort_request": {"rid": [None, 5, "a\0b"], "abort_all": [1]},
}


@pytest.mark.parametrize("place", BAD_FIELDS)
def test_a_bad_value_is_refused_by_name(server, place):
    shared = BAD_SAMPLING if place in (SAMPLING, COMPLETIONS, CHAT) else {}
    for name, values in (BAD_FIELDS[place] | shared).items():
        for value in values:
            message = refusal(server, *good_request(place, {name: value}))
            assert re.match(rf"{name}\b", message), (name, value, message)
            assert place in (GENERATE, SAMPLING) or not re.search("_new_tokens|logprobs_num", message)
    assert generated_text(server, GENERATE, {})


@pytest.mark.parametrize(
    ("place", "fields", "start"),
    [
        (GENERATE, {"input_ids": [1]}, "text and input_ids"),
        (GENERATE, {"text": None, "input_ids": "a"}, "input_ids"),
        (GENERATE, {"return_logprob": True, "top_logprobs_num": VOCAB_SIZE}, "top_logprobs_num"),
        (GENERATE, {"return_logprob": True, "logprob_start_len": 9}, "logprob_start_len"),
        (GENERATE, {"return_logprob": True, "token_ids_logprob": [VOCAB_SIZE]}, "token_ids_logprob"),
        (GENERATE, {"text": ["a", "b"], "rid": ["same", "same"]}, "rid 'same'"),
        (GENERATE, {"stream": True, SAMPLING: {"top_p": 2}}, "top_p"),
        (COMPLETIONS, {"prompt": ["a"] * 33, "n": 128}, "n takes the batch over"),
        (COMPLETIONS, {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 128}, "prompt logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 129}, "top_logprobs "),
    ],
)
def test_bad_combinations(server, place, fields, start):
    assert refusal(server, *good_request(place, fields)).startswith(start)


@pytest.mark.parametrize(
    ("message", "path"),
    [
        ({"content": "Hi"}, "role"),
        ({"role": "robot", "content": "Hi"}, "role"),
        ({"role": "user"}, "content"),
        ({"role": "user", "content": 5}, "content"),
        ({"role": "user", "content": ["Hi"]}, "content[0]"),
        ({"role": "user", "content": [{"type": "text"}]}, "content[0].text"),
        (
            {"role": "user", "content": [{"type": "audio_url", "audio_url": {}}]},
            "content[0] has the type audio_url",
        ),
        ({"role": "assistant", "tool_calls": [5]}, "tool_calls[0].function"),
        (
            {"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]},
            "tool_calls[0].function.arguments",
        ),
    ],
)
def test_a_bad_message_is_refused_by_its_path(server, message, path):
    assert refusal(server, CHAT, {"messages": [HELLO, message]}).startswith(f"messages[1].{path}")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"messages": [], "n": 1', "not valid JSON"),
        (b'{"messages": "\\', "not valid JSON"),
        (b'{"n": 1} {}', "not valid JSON"),
        (b'{"user": "\xff"}', "in user"),
        (b'{"n": 1, "temperature": NaN}', "in temperature"),
        (b'{"logit_bias": {"5": -Infinity}}', "in logit_bias.5"),
        (b'{"top_p": 1e999}', "top_p is out of range"),
        ({"stop": ["a,", '"['], "seed": 2**64 - 1}, "seed is out of range"),
        (
            {"messages": [HELLO, {"role": "user", "content": "\ud83d"}]},
            "messages[1].content holds a lone surrogate",
        ),
        ({"messages": [{"content": "a\udc00b"}]}, "messages[0].content holds a lone surrogate"),
        (b'{"extra": ' + b"[" * 100_000, "nests more than 64 deep, in extra"),
        (b'{"extra": [' + b"0," * 5_000_000 + b"0]}", "JSON values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_says_where(server, body, expected):
    assert expected in refusal(server, CHAT, body)


def test_harmless_oddities_are_accepted(server):
    expected = generated_text(server, COMPLETIONS, {})
    odd = {
        "max_tokens": 2.0,
        "top_p": None,
        "stop": [],
        "unknown": {"a": [1]},
        "response_format": {"type": "text"},
    }
    assert generated_text(server, COMPLETIONS, odd) == expected
    path, body = good_request(COMPLETIONS, {})
    saved = b"\xef\xbb\xbf" + json.dumps(body, indent=1).replace("\n", "\r\n").encode()
    reply = server.call(path, saved, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert reply["choices"][0]["text"] == expected


def documented(treatment):
    """The (place, field) pairs that the manual's table lists as inert or refused."""
    places = {
        "All three routes": [GENERATE, COMPLETIONS, CHAT],
        "Sampling": [SAMPLING, COMPLETIONS, CHAT],
        "`/generate`": [GENERATE],
        "Both OpenAI routes": [COMPLETIONS, CHAT],
        "Completions": [COMPLETIONS],
        "Chat": [CHAT],
    }
    section = (
        (ROOT / "docs/http-api.md").read_text().split("## Inert and refused fields")[1].split("\n## ")[0]
    )
    rows = [line.strip("| ").split("|") for line in section.splitlines() if line.startswith("|")][2:]
    assert len(rows) == len(places)
    return [
        (place, name)
        for row in rows
        for place in places[row[0].strip()]
        for name in re.findall(r"`(\w+)`", row[{"inert": 1, "refused": 2}[treatment]])
    ]


def test_the_manual_lists_every_inert_and_refused_field():
    source = "".join(path.read_text() for path in (ROOT / "src/server").glob("*.c"))
    for treatment in ["inert", "refused"]:
        in_source = set(re.findall(rf'\b{treatment.upper()}\("(\w+)"', source))
        assert in_source == {name for _, name in documented(treatment)}


def test_inert_fields_change_nothing(server):
    for place, name in documented("inert"):
        assert generated_text(server, place, {name: 3}) == generated_text(server, place, {})


def test_refused_fields_are_refused_unless_they_ask_for_nothing(server):
    for place, name in documented("refused"):
        assert refusal(server, *good_request(place, {name: "x"})).startswith(f"{name} asks for")
        for nothing in [None, False]:
            server.call(*good_request(place, {name: nothing}))
