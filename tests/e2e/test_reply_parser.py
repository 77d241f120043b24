"""The parser of thoughts and tool calls, by itself. Every text is also cut at each byte, and at random."""

import json
import random

import pytest
from reply_kit import FORMS, ask, dumps, function

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    function("weather", city=STRING, days=INTEGER),
    function("fs.write-file", text=STRING, tags={"type": "array"}, force={"type": "boolean"}),
    function("ping"),
]
MARKERS = (
    '</tool_call> <tool_call>\n{"name": "ping"} [TOOL_CALLS]ping[ARGS] \n```<｜tool▁call▁end｜> '
    '<|call|><|end|> </parameter>, <parameter=text> </function> <think></think> }]} \\" \\'
)
WEATHER, PING = ("weather", {"city": "Zürich 世界 🌧", "days": 3}), ("ping", {})
WRITE = ("fs.write-file", {"text": f"\n  {MARKERS}\t\0\n", "tags": ["}", {"a": [1.5, None]}], "force": True})

each_form = pytest.mark.parametrize("form", FORMS)


def syntax_of(form):
    parser = FORMS[form][0]
    return {"calls": parser, "tools": TOOLS, "thoughts": "gpt-oss" if parser == "gpt-oss" else "qwen3"}


def cuts_of(text, singles):
    dice, offsets = random.Random(0), range(len(text.encode()) + 1)
    several = [sorted(dice.choices(offsets, k=dice.randint(2, 30))) for _ in range(20 if singles else 3)]
    return [list(offsets), *several, *([offset] for offset in offsets if singles)]


def parse_all(texts, singles=True, **syntax):
    """(thought, text, calls) of each text, which no way of cutting it may change."""
    replies = ask([{"text": text, "cuts": cuts_of(text, singles), **syntax} for text in texts])
    for text, reply in zip(texts, replies, strict=True):
        assert reply["ok"] and reply["differ"] == [], text
    return [(reply["thought"], reply["text"], [tuple(call) for call in reply["calls"]]) for reply in replies]


def parse(text, **syntax):
    return parse_all([text], **syntax)[0]


def spelled(calls):
    return [(name, dumps(arguments)) for name, arguments in calls]


@each_form
def test_calls_come_back_as_they_were_written(form):
    write = FORMS[form][1]
    for calls in [[WEATHER], [PING], [WRITE], [WEATHER, PING, WRITE, WEATHER]]:
        assert parse(write(calls), **syntax_of(form)) == ("", "", spelled(calls))


@each_form
def test_a_thought_and_text_may_surround_calls(form):
    calls = FORMS[form][1]([WEATHER, PING])
    thought = f"Should I write {calls}?"
    if form.startswith("gpt-oss"):
        start = "<|end|><|start|>assistant"
        preamble = "<|channel|>commentary<|message|>Wait."
        reply, text = f"<|channel|>analysis<|message|>{thought}{start}{preamble}{start}{calls}", "Wait."
    elif form == "llama3":
        reply, text = f"<think>\n{thought}\n</think>\n\n{calls}\nDone. ", "Done. "
    else:
        reply, text = f"<think>\n{thought}\n</think>\n\nI will  look.\n{calls}\nDone.", "I will  look.\nDone."
    assert parse(reply, **syntax_of(form)) == (thought, text, spelled([WEATHER, PING]))


@each_form
def test_arguments_stream_as_they_come(form):
    text = FORMS[form][1]([WEATHER])
    text = text[: text.index("界")]
    expected = [] if form == "granite 3.1" else [("weather", '{"city": "Zürich 世')]  # its name comes last
    assert parse(text, unfinished=True, **syntax_of(form)) == ("", "", expected)


@each_form
def test_a_call_of_an_unknown_tool_is_text(form):
    text = FORMS[form][1]([("forecast", WEATHER[1])])
    assert parse(text, calls=FORMS[form][0], tools=TOOLS) == ("", text, [])

    text = FORMS[form][1]([PING, ("forecast", WEATHER[1])])
    _, rest, calls = parse(text, **syntax_of(form))
    assert calls == spelled([PING]) and "forecast" in rest and WEATHER[1]["city"] in rest


@each_form
def test_a_reply_that_is_cut_off_loses_nothing(form):
    parser, write = FORMS[form]
    whole, city = write([WEATHER]), WEATHER[1]["city"]
    texts = [whole[:length] for length in range(len(whole))]
    for text, (_, rest, calls) in zip(texts, parse_all(texts, False, calls=parser, tools=TOOLS), strict=True):
        if not calls:
            assert rest == text
            continue
        [(name, arguments)] = calls
        written = text[whole.index(city) :][: len(city)]
        assert name == "weather" and written in arguments
        if parser != "qwen3_coder":
            assert dumps(WEATHER[1]).startswith(arguments) and arguments in text
        if "3" not in text.removeprefix(text[: whole.index(city)]):
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@each_form
def test_damaged_replies_lose_no_word_and_do_not_depend_on_cuts(form):
    """A word is put anywhere in a reply from which a piece is missing, or which has one twice."""
    dice, whole = random.Random(1), FORMS[form][1]([WEATHER, PING, WEATHER])
    texts = []
    for _ in range(150):
        start = dice.randrange(len(whole))
        damaged = whole[:start] + whole[max(0, start + dice.randint(-12, 12)) :]
        at = dice.randrange(len(damaged))
        texts.append(f"{damaged[:at]}Ж{damaged[at:]}")
    for text, parts in zip(texts, parse_all(texts, False, **syntax_of(form)), strict=True):
        # These forms have an id, or a header, that is not passed on.
        if form not in ("mistral list", "mistral ids", "gpt-oss", "gpt-oss role"):
            assert dumps(parts).count("Ж") == 1, text
        assert {name for name, _ in parts[2]} <= {"weather", "ping"}


@pytest.mark.parametrize(
    ("body", "text", "calls"),
    [
        ('{"name":"ping"}', "", [("ping", "{}")]),
        ('{ "name" : "ping" , "arguments" : null }', "", [("ping", "{}")]),
        ('{"name": "ping", "arguments": ""}', "", [("ping", "{}")]),
        ('{"name": "weather", "arguments": "{\\"days\\": 1}"}', "", [("weather", '{"days": 1}')]),
        (
            '{"arguments": {"days": 1.10, "name": "x"}, "name": "weather"}',
            "",
            [("weather", '{"days": 1.10, "name": "x"}')],
        ),
        ('{"name": "weather", "arguments": {"days": 1}', "", [("weather", '{"days": 1}')]),
        ('{"name": "weather", "arguments": {"days": [1}', "", [("weather", '{"days": [1}')]),
        ('{"name": "weather", "arguments": {\'days\': True}}', "", [("weather", "{'days': True}")]),
        ('{"name": "ping", "arguments": {}, "why": 1}', ', "why": 1}</tool_call>', [("ping", "{}")]),
        ('{"name": "weather", "city": "Oslo"}', None, []),
        ('{"name": "ping", "arguments": [1]}', None, []),
        ('{"arguments": {}}', None, []),
        ("ping()", None, []),
    ],
)
def test_loosely_written_calls(body, text, calls):
    reply = f"<tool_call>{body}</tool_call>"
    assert parse(reply, calls="qwen", tools=TOOLS) == ("", reply if text is None else text, calls)


@each_form
def test_plain_text_is_left_alone(form):
    texts = [
        "",
        " \n",
        "\n a < b,  [1] {2}\n\n",
        '{"name": "Alice"}',
        "<tool_call",
        "No <think>thought</think>.",
    ]
    assert parse_all(texts, **syntax_of(form)) == [("", text, []) for text in texts]


def test_a_bare_object_is_a_call_only_at_the_start():
    text = f"Like this: {FORMS['llama3'][1]([PING])}"
    assert parse(text, **syntax_of("llama3")) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "12", "12"),
        (STRING, "null", "null"),
        (STRING, '"a"\n', '"a"\n'),
        (STRING, "", ""),
        (INTEGER, " 12 ", 12),
        (INTEGER, "123456789012345678901234567890", 123456789012345678901234567890),
        (INTEGER, "twelve", "twelve"),
        (INTEGER, '"12"', "12"),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, '{"a":\n[1]}', {"a": [1]}),
        ({"type": "array"}, "[1,", "[1,"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "Nothing", "Nothing"),
        ({"anyOf": [STRING, {"type": "null"}]}, "007", "007"),
        ({"oneOf": [STRING, INTEGER]}, "1.5", "1.5"),
        ({"oneOf": [STRING, INTEGER]}, "15", 15),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"$ref": "#/$defs/Code"}, "404", "404"),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "404", "404"),
        ({"$ref": "#/$defs/Loop"}, "[]", []),
        ({}, "true", True),
        ({}, "truth", "truth"),
    ],
)
def test_a_tagged_value_has_the_type_of_its_schema(schema, written, value):
    tool = function("f", key=schema)
    tool["function"]["parameters"]["$defs"] = {
        "Code": STRING,
        "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 9},
    }
    text = FORMS["qwen3_coder"][1]([("f", {"key": written})])
    _, rest, [(_, arguments)] = parse(text, calls="qwen3_coder", tools=[tool])
    assert rest == "" and dumps(json.loads(arguments)) == dumps({"key": value})


@pytest.mark.parametrize(
    "text",
    [
        "<function=weather><parameter=city>Oslo</parameter></function>",
        "<tool_call><function=weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</tool_call>",
    ],
)
def test_tags_that_a_model_leaves_out(text):
    assert parse(text, **syntax_of("qwen3_coder")) == ("", "", [("weather", '{"city": "Oslo"}')])


@pytest.mark.parametrize(
    ("thoughts", "thinks", "reply", "thought", "text"),
    [
        ("qwen3", False, "\n<think>\nHm, 世界.\n</think>\n\nYes. </think>\n", "Hm, 世界.", "Yes. </think>\n"),
        ("qwen3", False, "<think>\n\n</think>\n\nYes.", "", "Yes."),
        ("qwen3", False, "<think>Hm </thi", "Hm </thi", ""),
        ("qwen3", True, "Hm <think>\n</think>Yes.", "Hm <think>", "Yes."),
        ("qwen3", True, "<think>\nHm</think>", "Hm", ""),
        ("mistral", False, "[THINK]Hm[/THINK]Yes.", "Hm", "Yes."),
        ("kimi", False, "◁think▷Hm◁/think▷◁Yes.", "Hm", "◁Yes."),
        ("granite", False, "<think>Hm</think><response>Yes.</response>", "Hm", "Yes."),
        ("granite", False, "<response>XML</response>", "", "<response>XML</response>"),
        ("granite3.2", False, "Here is my thought process:\nHm\nHere is my response:\nYes.", "Hm", "Yes."),
        ("granite3.2", False, "Here is my cat.", "", "Here is my cat."),
        ("gpt-oss", False, "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "", "{}"),
        (
            "gpt-oss",
            False,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            "Hm",
            "Yes.",
        ),
    ],
)
def test_thoughts(thoughts, thinks, reply, thought, text):
    assert parse(reply, thoughts=thoughts, thinks=thinks) == (thought, text, [])
    assert parse(reply, thoughts=thoughts, thinks=thinks, keeps_thoughts=True) == ("", reply, [])


def test_a_thought_that_is_kept_in_the_text_holds_no_calls():
    call = FORMS["qwen"][1]([PING])
    thought = f"<think>\n{call}\n</think>"
    assert parse(f"{thought}\n{call}", keeps_thoughts=True, **syntax_of("qwen")) == (
        "",
        thought,
        spelled([PING]),
    )


@pytest.mark.parametrize("form", ["qwen", "qwen3_coder", "granite 3.1", "gpt-oss"])
def test_long_replies_in_small_pieces(form):
    """Reading any of these again at each piece would take hours, so that the driver would time out."""
    write, size = FORMS[form][1], 1 << 18
    long = ("fs.write-file", {"text": "a" * size, "tags": [[]] * (size // 4)})
    opening = write([PING]).split("ping")[0]
    texts = [write([long]), write([PING] * 2000), opening + " " * size, opening * 4000]
    requests = [{"text": text, "cuts": [list(range(0, len(text), 2))], **syntax_of(form)} for text in texts]
    replies = ask(requests)
    assert [reply["differ"] for reply in replies] == [[]] * 4
    assert [len(reply["calls"]) for reply in replies] == [1, 2000, 0, 0]
    assert json.loads(replies[0]["calls"][0][1]) == long[1]
