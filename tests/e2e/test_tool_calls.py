"""Tool calls and reasoning through the server, with OpenAI's client.

The tiny model is random and spells byte by byte. A structural tag makes it say a given text, and Updraft's
own constraints make it call tools.
"""

import contextlib
import enum
import functools
import json
import re

import jsonschema
import openai
import pydantic
import pytest
import tokenizers
from harness import failure, run, serve
from reply_kit import FORMS, dumps, function
from serving import DUMMY, refusal, scripted_model, stream, tiny_model

CHAT = "/v1/chat/completions"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
CITY = {"type": "string", "enum": ["Paris", "Zürich"]}
WEATHER = function("weather", city=CITY, days={"type": "integer", "minimum": 1, "maximum": 7})
TOOLS = [
    WEATHER,
    function("light", on={"type": "boolean"}),
    {"type": "function", "function": {"name": "ping"}},
]
CALLS = [("weather", {"city": "Zürich", "days": 2}), ("ping", {})]

SPECIAL = [
    "<pad>",
    "<s>",
    "</s>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|python_tag|>",
    "<|tool_call|>",
    "[THINK]",
    "[/THINK]",
]
SPECIAL += [f"<|{name}|>" for name in ["start", "channel", "constrain", "message", "end"]]
WORDS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "Hm.",
    "Yes.",
]
PIECES = SPECIAL + WORDS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
IDS = {word: at for at, word in enumerate(PIECES)}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(IDS, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(WORDS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return folder


def template_of(form, turn="{{ message.content }}", prompt=""):
    """A template that shows tools, and writes calls in this form."""
    call = FORMS[form][1]([("NAME", {"KEY": "VALUE"})])
    call = call.replace("NAME", "{{ call.name }}").replace(
        '{"KEY": "VALUE"}', "{{ call.arguments | tojson }}"
    )
    each = "{% for k, v in call.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    call = call.replace("<parameter=KEY>\nVALUE\n</parameter>", each)
    return (
        "{{ tools | tojson }}{% for message in messages %}[{{ message.role }}]"
        + turn
        + "{% for call in message.tool_calls | map(attribute='function') %}"
        + call
        + "{% endfor %}{% endfor %}[assistant]"
        + prompt
    )


THINKING = template_of(
    "qwen",
    prompt="{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}{% endif %}",
)
HARMONY = template_of("gpt-oss") + "{# <|channel|>analysis #}"


@pytest.fixture(scope="module")
def server_of(vocabulary, tmp_path_factory):
    """The tiny model's server for a template and flags."""
    model = tiny_model(
        tmp_path_factory.mktemp("model"), vocabulary, vocab_size=288, max_position_embeddings=4096
    )
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(template, *flags):
            path = tmp_path_factory.mktemp("template") / "template.jinja"
            path.write_text(template)
            return stack.enter_context(serve(model, *DUMMY, "--threads", 1, "--chat-template", path, *flags))

        yield start


def client_of(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0, http_client=http)


def saying(text):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": text}}
    return {"structural_tag": json.dumps(tag)}


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    assert all(re.fullmatch("call_[0-9a-f]{24}", call.id) for call in message.tool_calls or [])
    assert len({call.id for call in message.tool_calls or []}) == len(calls)
    return (
        getattr(message, "reasoning_content", None) or "",
        message.content or "",
        calls,
        choice.finish_reason,
    )


def gather(client, **request):
    """A streamed reply, as the client puts it together."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **request
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def ask(server, **fields):
    """(thought, text, calls, finish reason) of each choice, which a stream must give too."""
    request = {"model": "any", "messages": [QUESTION], "extra_body": {"seed": 1, "max_tokens": 400} | fields}
    with client_of(server) as client:
        whole = client.chat.completions.create(**request)
        streamed = gather(client, **request)
    summaries = [summary(choice) for choice in whole.choices]
    assert [summary(choice) for choice in streamed.choices] == summaries
    assert streamed.usage.model_dump() == whole.usage.model_dump()
    return summaries


def check_calls(calls, tools=TOOLS):
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in tools}
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name])


def prompt_of(server, **body):
    ids = server.call("/tokenize", body)["tokens"]
    return server.call("/detokenize", {"tokens": ids, "skip_special_tokens": False})["text"]


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {
        "type": "allowed_tools",
        "allowed_tools": {"mode": mode, "tools": [named(name) for name in names]},
    }


# ---- Each form, found from its template ----

TEMPLATE_FORMS = [
    "qwen",
    "qwen3_coder",
    "llama3",
    "mistral list",
    "mistral",
    "deepseekv3",
    "deepseekv31",
    "granite",
]


@pytest.fixture(params=[*TEMPLATE_FORMS, "gpt-oss"])
def form_and_server(request, server_of):
    return request.param, server_of(HARMONY if request.param == "gpt-oss" else template_of(request.param))


def test_calls_are_read(form_and_server):
    form, server = form_and_server
    calls = [(name, dumps(arguments)) for name, arguments in CALLS]
    assert ask(server, tools=TOOLS, **saying(FORMS[form][1](CALLS))) == [("", "", calls, "tool_calls")]


def test_required_and_named_calls_fit_their_schemas(form_and_server):
    form, server = form_and_server
    # The random model must be pushed to end its thought and its list.
    quiet = {"logit_bias": {IDS[end]: 100 for end in ["<|end|>", "]", "<｜tool▁calls▁end｜>", "</s>"]}}
    replies = ask(server, tools=TOOLS, tool_choice="required", n=8, **quiet)
    for _, text, calls, finish in replies:
        assert text == "" and calls and finish == "tool_calls"
        check_calls(calls)
    assert len({name for _, _, calls, _ in replies for name, _ in calls}) > 1

    endless = {IDS["</s>"]: -100, IDS["<|end|>"]: 100, IDS["]"]: -100, IDS["<｜tool▁call▁begin｜>"]: 100}
    endless[IDS["Ċ"]] = 50  # a line break
    for parallel in [True, False]:
        fields = {"tool_choice": "required", "parallel_tool_calls": parallel, "logit_bias": endless}
        [(_, _, calls, _)] = ask(server, tools=TOOLS[2:], max_tokens=200, **fields)
        assert (len(calls) > 1) == (parallel and form not in ("llama3", "gpt-oss"))

    for _, text, calls, finish in ask(server, tools=TOOLS, tool_choice=named("weather"), n=4, **quiet):
        assert (text, [name for name, _ in calls], finish) == ("", ["weather"], "tool_calls")
        check_calls(calls)


def test_strict_tools_leave_text_free(form_and_server):
    _, server = form_and_server
    bias = {IDS["Yes."]: 100, IDS["<|end|>"]: 50}
    strict = [function("light", True, on={"type": "boolean"})]
    replies = ask(server, tools=strict, logit_bias=bias, max_tokens=40, n=6)
    assert any("Yes.Yes." in text for _, text, _, _ in replies)


# ---- Choices ----

EAGER = {"logit_bias": {IDS["<tool_call>"]: 100, IDS["</s>"]: -100}}


def test_a_strict_tool_holds_a_call_that_the_model_starts(server_of):
    strict = [function("light", True, on={"type": "boolean"})]
    for _, _, calls, finish in ask(
        server_of(template_of("qwen")), tools=strict, n=3, max_tokens=200, **EAGER
    ):
        assert len(calls) > 1 and finish == "length"
        check_calls(calls[:-1], strict)


def test_one_call_among_the_allowed_tools(server_of):
    server = server_of(template_of("qwen"))
    choice = allowed("required", "light", "ping")
    replies = ask(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, n=12, **EAGER)
    assert {tuple(name for name, _ in calls) for _, _, calls, _ in replies} == {("light",), ("ping",)}

    replies = ask(server, tools=TOOLS, tool_choice=allowed("auto", "light"), n=4, max_tokens=50, **EAGER)
    assert {name for _, _, calls, _ in replies for name, _ in calls} == {"light"}


def test_with_a_response_format_the_reply_is_calls_or_an_answer(server_of):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    strict = [function("light", True, on={"type": "boolean"})]
    server, fields = server_of(template_of("qwen")), {"tools": strict, "response_format": schema}
    [(_, text, calls, _)] = ask(server, logit_bias={IDS['"']: 100}, **fields)
    assert json.loads(text) in CITY["enum"] and not calls
    [(_, text, calls, _)] = ask(server, logit_bias={IDS["<tool_call>"]: 100, IDS["</s>"]: 100}, **fields)
    assert not text and [name for name, _ in calls] == ["light"]


def test_calls_stay_text_if_none_is_allowed(server_of):
    text = FORMS["qwen"][1](CALLS)
    for fields in [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}]:
        assert ask(server_of(template_of("qwen")), **fields, **saying(text)) == [("", text, [], "stop")]


def test_arguments_stream_and_a_cut_call_ends_with_length(server_of):
    server = server_of(template_of("mistral"))
    body = {"messages": [QUESTION], "tools": TOOLS, "max_tokens": 20, **saying(FORMS["mistral"][1](CALLS))}
    [choice] = server.call(CHAT, body)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", None)
    assert len(call["function"]["arguments"]) > 1 and dumps(CALLS[0][1]).startswith(
        call["function"]["arguments"]
    )

    first, *rest = [
        delta
        for event in stream(server, CHAT, body)
        for delta in event["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert first["function"]["name"] == "weather" and first["type"] == "function"
    assert all(
        delta == {"index": 0, "function": {"arguments": delta["function"]["arguments"]}} for delta in rest
    )


class Unit(enum.StrEnum):
    CELSIUS = "celsius"
    FAHRENHEIT = "fahrenheit"


class Place(pydantic.BaseModel):
    code: str = pydantic.Field(pattern="^[0-9]{3}$")
    coastal: bool | None


class Forecast(pydantic.BaseModel):
    """The weather to come."""

    code: str = pydantic.Field(pattern="^[0-9]{3}$")
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)
    unit: Unit
    days: int = pydantic.Field(ge=1, le=7)


@pytest.mark.parametrize("form", ["qwen", "qwen3_coder"])
def test_arguments_parse_into_a_pydantic_model(server_of, form):
    request = {"model": "any", "messages": [QUESTION], "seed": 1, "max_tokens": 1000}
    request |= {"tools": [openai.pydantic_function_tool(Forecast)], "tool_choice": named("Forecast")}
    with client_of(server_of(template_of(form))) as client:
        whole = client.chat.completions.parse(**request)
        with client.chat.completions.stream(**request) as events:
            streamed = events.get_final_completion()
    [first], [second] = (reply.choices[0].message.tool_calls for reply in (whole, streamed))
    assert isinstance(first.function.parsed_arguments, Forecast)
    assert first.function.parsed_arguments == second.function.parsed_arguments


def changed(**fields):
    return [{"type": "function", "function": WEATHER["function"] | fields}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [5]}, r"tools\[0\].function must"),
        ({"tools": [{"type": "custom", "custom": {}}]}, r"tools\[0\].type is 'custom'"),
        ({"tools": [WEATHER, WEATHER]}, r"tools\[1\].function.name is 'weather' again"),
        ({"tools": changed(name="a b")}, r"tools\[0\].function.name must"),
        ({"tools": changed(parameters="{}")}, r"tools\[0\].function.parameters must"),
        ({"tools": changed(strict="yes")}, r"tools\[0\].function.strict must"),
        ({"tools": [named(f"f{n}") for n in range(4097)]}, "tools has 4097 items"),
        (
            {"tools": changed(strict=True, parameters={"properties": {"a": {"$dynamicRef": "#a"}}})},
            r'tools: the parameters of weather: keyword "\$dynamicRef" at #/properties/a:',
        ),
        ({"tools": None, "tool_choice": "required"}, "tool_choice asks for a call"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function"}}, "tool_choice must name"),
        ({"tool_choice": named("other")}, "tool_choice names 'other'"),
        ({"tool_choice": allowed("never", "ping")}, "tool_choice.allowed_tools.mode"),
        ({"tool_choice": allowed("auto")}, "tool_choice.allowed_tools.tools"),
        ({"tool_choice": "required", "regex": "a"}, "regex and tool_choice"),
        (
            {"tool_choice": "required", "response_format": {"type": "json_object"}},
            "response_format and tool_choice",
        ),
        ({"parallel_tool_calls": False, **saying("a")}, "structural_tag and parallel_tool_calls"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "regex and ebnf"),
        ({"regex": "("}, "regex: [^#]*never closed"),
        ({"json_schema": {"items": {"$dynamicRef": "#a"}}}, "json_schema: keyword .* at #/items:"),
        ({"parallel_tool_calls": 1}, "parallel_tool_calls must"),
        ({"separate_reasoning": 1}, "separate_reasoning must"),
    ],
)
def test_bad_requests(server_of, fields, message):
    body = {"messages": [QUESTION], "tools": TOOLS, "max_tokens": 1} | fields
    assert re.match(message, refusal(server_of(template_of("qwen")), CHAT, body))


def test_a_form_that_cannot_be_read_is_refused_until_a_flag_names_one(server_of):
    foreign = "{{ tools | tojson }}{% for message in messages %}{{ message }}{% endfor %}"
    body = {"messages": [QUESTION], "tools": TOOLS, "max_tokens": 1}
    for server in [server_of(foreign), server_of(template_of("qwen"), "--tool-call-parser", "none")]:
        assert "--tool-call-parser" in refusal(server, CHAT, body)
        server.call(CHAT, body | {"tool_choice": "none"})
    [(_, _, calls, _)] = ask(
        server_of(foreign, "--tool-call-parser", "hermes"), tools=TOOLS, tool_choice=named("ping")
    )
    assert [name for name, _ in calls] == ["ping"]


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_other_parsers_are_refused_by_name(flag):
    assert re.search(f"{flag}.*gpt-oss.*gemma4", failure(run("serve", "--model-path", "any", flag, "gemma4")))


# ---- History ----


def call_of(name, arguments):
    return {
        "id": f"call_{name}",
        "type": "function",
        "function": {"name": name, "arguments": dumps(arguments)},
    }


HISTORY = [
    {"role": "user", "content": "Q"},
    {
        "role": "assistant",
        "content": "A",
        "reasoning_content": "R",
        "tool_calls": [call_of(*call) for call in CALLS],
    },
    {"role": "tool", "tool_call_id": "call_ping", "content": "pong"},
    {"role": "tool", "tool_call_id": "call_weather", "content": "rain"},
]
PLAIN = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}{{ message.content }}"


@pytest.mark.parametrize(
    "form", ["qwen", "qwen3_coder", "mistral list", "deepseekv3", "deepseekv31", "granite"]
)
def test_a_template_without_tools_is_given_them_as_text(server_of, form):
    flags = [] if form == "qwen" else ["--tool-call-parser", FORMS[form][0]]
    prompt = prompt_of(server_of(PLAIN, *flags), messages=HISTORY, tools=TOOLS)
    calls = FORMS[form][1](CALLS).replace(', "id": "a1b2c3d4e"', "").replace("] [", "][")
    assert prompt.endswith(f"\n\nQ[assistant]A{calls}[tool]pong[tool]rain")
    assert all(dumps(tool["function"]) in prompt for tool in TOOLS)


def test_results_become_a_user_message_if_the_template_has_no_such_role(server_of):
    template = (
        "{% for message in messages %}[{{ message.role }}]"
        + refusing("message.role == 'tool'")
        + "{% endfor %}"
    )
    results = "<tool_response>\npong\n</tool_response>\n<tool_response>\nrain\n</tool_response>"
    assert prompt_of(server_of(template), messages=HISTORY).endswith(f"</tool_call>[user]{results}")


def test_parallel_calls_become_turns_if_the_template_takes_one(server_of):
    condition = "message.tool_calls | length > 1 or (message.thinking and message.content)"
    weather, ping = (FORMS["llama3"][1]([call]) for call in CALLS)
    assert prompt_of(server_of(template_of("llama3", refusing(condition))), messages=HISTORY) == (
        f"null[user]Q[assistant]R\n\nA{weather}[tool]rain[assistant]{ping}[tool]pong[assistant]"
    )


def test_ids_and_descriptions_are_made_to_suit_the_template(server_of):
    ids = "{% for id in message.tool_calls | map(attribute='id') | list + [message.tool_call_id] if id %}"
    turn = ids + "{% if id | length != 9 %}{{ raise_exception('refused') }}{% endif %}({{ id }}){% endfor %}"
    described = "{% for tool in tools or [] %}{{ tool.function.description + '' }}{% endfor %}"
    server = server_of(template_of("mistral", turn + "{{ message.content }}", described))
    weather, ping, *results = re.findall(r"\((\w{9})\)", prompt_of(server, messages=HISTORY, tools=TOOLS))
    assert weather != ping and results == [ping, weather]


# ---- Reasoning ----


@pytest.fixture(scope="module")
def thinker(vocabulary, tmp_path_factory):
    """Says "<think>Hm.</think>Yes.", or the rest of that after its prompt."""
    script = [IDS[word] for word in ["]", "<think>", "Hm.", "</think>", "Yes.", "</s>"]]
    model = scripted_model(tmp_path_factory.mktemp("thinker"), vocabulary, [script])
    (model / "chat_template.jinja").write_text(THINKING)
    return model


@pytest.fixture(scope="module")
def thinking_server(thinker):
    with serve(thinker) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "thought", "kept", "tokens"),
    [
        ({}, "Hm.", "<think>Hm.</think>", 3),
        ({"reasoning_effort": "high"}, "Hm.", "Hm.</think>", 2),
        ({"reasoning_effort": "none"}, "", "", 0),
    ],
)
def test_the_prompt_says_where_a_reply_starts(thinking_server, fields, thought, kept, tokens):
    fields = fields | {"temperature": 0}
    assert ask(thinking_server, **fields) == [(thought, "Yes.", [], "stop")]
    assert ask(thinking_server, separate_reasoning=False, **fields) == [("", f"{kept}Yes.", [], "stop")]
    reply = thinking_server.call(CHAT, {"messages": [QUESTION], "n": 2} | fields)
    assert (reply["usage"]["reasoning_tokens"], reply["usage"]["completion_tokens"]) == (
        2 * tokens,
        2 * tokens + 4,
    )
    assert reply["choices"][0]["message"]["reasoning_content"] == (thought or None)

    # Constraints wait for the thought.
    assert ask(thinking_server, regex="No", **fields)[0][:2] == (thought, "No")
    [(found, text, calls, _)] = ask(thinking_server, tools=TOOLS, tool_choice=named("ping"), **fields)
    assert (found, text, [name for name, _ in calls]) == (thought, "", ["ping"])


@pytest.mark.parametrize(
    ("start", "reply"),
    [("<think>Hm.", ("", "Yes.")), ("<think>", ("Hm.", "Yes.")), ("Hm.", ("", "</think>Yes."))],
)
def test_a_continued_message_may_be_inside_a_thought(thinking_server, start, reply):
    messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": start}]
    assert ask(thinking_server, messages=messages, continue_final_message=True, temperature=0)[0][:2] == reply


def test_reasoning_may_come_in_one_piece(server_of):
    thought = "Let me see. " * 5 + "So."
    body = {
        "messages": [QUESTION],
        "stream_reasoning": False,
        **saying(f"<think>\n{thought}\n</think>\n\nYes."),
    }
    deltas = [event["choices"][0]["delta"] for event in stream(server_of(THINKING), CHAT, body)]
    assert [delta["reasoning_content"] for delta in deltas if "reasoning_content" in delta] == [thought]


def test_markers_may_be_special_tokens(server_of):
    server = server_of(PLAIN + "{# [THINK] #}")
    bias = {"logit_bias": {IDS["[THINK]"]: 100, IDS["[/THINK]"]: 100}}
    assert ask(server, **saying("[THINK]Hm.[/THINK]Yes."), **bias) == [("Hm.", "Yes.", [], "stop")]
    server = server_of(THINKING, "--reasoning-parser", "none")
    assert ask(server, **saying("<think>Hm.</think>Yes."))[0][:2] == ("", "<think>Hm.</think>Yes.")


def test_gpt_oss_answers_under_a_constraint_in_its_final_channel(server_of):
    replies = ask(server_of(HARMONY), regex="Yes|No", logit_bias={IDS["<|end|>"]: 100}, n=4)
    assert {text for _, text, _, _ in replies} <= {"Yes", "No"}


def test_the_terminal_shows_thoughts_apart(thinker):
    result = run("chat", thinker, "--temperature", 0, input="One\nTwo\n")
    assert (result.returncode, result.stdout) == (0, "Yes.\nYes.\n")
    assert result.stderr.count("[thinking]\nHm.\n[end of thinking]\n") == 2

    thinks = ["--default-chat-template-kwargs", '{"enable_thinking": true}']
    result = run("chat", thinker, "--temperature", 0, "--regex", "No", *thinks, input="One\n")
    assert result.stdout == "No\n" and "[thinking]\nHm.\n" in result.stderr


# ---- Parsing a text ----


def test_parse_function_call(server_of):
    server = server_of(template_of("qwen"))
    calls = [
        {"tool_index": at, "name": name, "parameters": dumps(given)} for at, (name, given) in enumerate(CALLS)
    ]
    for parser, form in [
        (None, "qwen"),
        ("qwen25", "qwen"),
        ("mistral", "mistral"),
        ("step3p5", "qwen3_coder"),
    ]:
        body = {"text": f"Wait. {FORMS[form][1](CALLS)}", "tools": TOOLS, "tool_call_parser": parser}
        assert server.call("/parse_function_call", body) == {"normal_text": "Wait.", "calls": calls}
    for fields in [
        {"tool_call_parser": "pythonic"},
        {"tool_call_parser": "none"},
        {"text": None},
        {"tools": [1]},
    ]:
        assert refusal(server, "/parse_function_call", body | fields).startswith(*fields)


def test_separate_reasoning(server_of):
    def separate(text, parser, **fields):
        return server_of(THINKING).call(
            "/separate_reasoning", {"text": text, "reasoning_parser": parser, **fields}
        )

    parts = {"reasoning_text": "Hm.", "text": "Yes."}
    assert separate("<think>Hm.</think>Yes.", None) == separate("Hm.</think>Yes.", "deepseek-r1") == parts
    assert separate("Yes.", "qwen3") == {"reasoning_text": "", "text": "Yes."}
    blocks = [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Yes."}]
    lists = {"reasoning_blocks": ["Hm."], "text_blocks": ["Yes."], "blocks": blocks}
    assert separate("[THINK]Hm.[/THINK]Yes.", "mistral", return_blocks=True) == parts | lists


# ---- A real model ----


def test_a_tool_loop_with_granite(hub_folder):
    folder = hub_folder(GRANITE, "*config.json", "tokenizer.json", "model.safetensors")
    tools = [function("get_weather", city={"type": "string"})]
    tools[0]["function"]["description"] = "The weather in a city"
    request = {"model": "any", "tools": tools, "temperature": 0, "max_tokens": 30}
    with serve(folder) as server, client_of(server) as client:
        choice = client.chat.completions.create(messages=[QUESTION], **request).choices[0]
        assert summary(choice) == ("", "", [("get_weather", '{"city": "Paris"}')], "tool_calls")
        assert summary(gather(client, messages=[QUESTION], **request).choices[0]) == summary(choice)

        result = {
            "role": "tool",
            "tool_call_id": choice.message.tool_calls[0].id,
            "content": '{"celsius": 17}',
        }
        messages = [QUESTION, choice.message.model_dump(), result]
        assert '[{"name": "get_weather", "arguments": {"city": "Paris"}}]' in prompt_of(
            server, messages=messages
        )
        _, text, calls, _ = summary(
            gather(client, messages=messages, **request | {"max_tokens": 16}).choices[0]
        )
        assert "17" in text and not calls
