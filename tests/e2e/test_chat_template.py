"""Chat templates, against transformers' apply_chat_template: the same text, or both raise."""

import datetime
import json
import os
import pathlib

import pytest
import tokenizers
import transformers
from harness import SMOLLM2
from templating import RAISES, ask, outcome, outcome_of

UD_ERR_INVALID, UD_ERR_NOT_FOUND, UD_ERR_CORRUPT = 1, 3, 4


def function(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    function(
        "get_weather",
        'Gives the "weather" <today> & tomorrow.\nIn °C.',
        city={"type": "string", "description": "Like Zürich or 東京"},
        days={"type": "integer", "description": "How many", "default": 1, "minimum": 0.5},
        unit={"type": "string", "description": "Scale", "enum": ["C", "F"]},
    ),
    function(
        "plan",
        "Plans a trip",
        stops={"type": "array", "description": "In order", "items": {"type": "string"}},
        options={"type": "object", "description": "More", "properties": {"fast": {"type": "boolean"}}},
    ),
    function("ping", "Takes nothing"),
]
ODD_TOOLS = [
    function("f", "", a={"type": ["string", "null"]}, b={"oneOf": [{"type": "number"}]}, c={"type": "array"})
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number, name, content):
    return say("tool", content, name=name, tool_call_id=f"call0000{number}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM, USER, ANSWER = say("system", "Be brief. "), say("user", "Hi"), say("assistant", " Hello! \n")
WEATHER = call(1, "get_weather", {"city": "Zürich 'x' \"y\"", "days": 2, "at": 0.1, "unit": None})
PLAN = call(2, "plan", {"stops": ["a\nb", "<c>"], "options": {"fast": True}})
CONVERSATIONS = [
    [USER],
    [SYSTEM, USER],
    [SYSTEM],
    [USER, ANSWER],
    [SYSTEM, USER, ANSWER, say("user", "\u3000é e\u0301 😀 \x00 \r\n{{ 7 * 7 }} {% if %} {0} %s </s>\xa0")],
    [say("developer", "Be kind."), USER, USER, SYSTEM, say("narrator", "?")],
    [say("system", ""), say("user", ""), say("assistant", "")],
    [
        USER,
        say("assistant", "<think>\nHm.\n</think>\n\nYes."),
        USER,
        say("assistant", "<think>So</think> No"),
    ],
    [
        USER,
        say("assistant", "Yes.", reasoning_content="\nHm.\n"),
        USER,
        say("assistant", "No", thinking="So"),
    ],
    [USER, say("assistant", None, tool_calls=[WEATHER]), result(1, "get_weather", '{"high": 21.5}')],
    [
        USER,
        say("assistant", "", tool_calls=[call(1, "ping", {})], reasoning="Try."),
        result(1, "ping", "ok"),
        ANSWER,
    ],
    [USER, say("assistant", "", tool_calls=[call(1, "plan", '{"stops": []}')]), result(1, "plan", "ok")],
    [
        SYSTEM,
        USER,
        say("assistant", "Looking.", tool_calls=[WEATHER, PLAN]),
        result(1, "get_weather", "Sunny"),
        result(2, "plan", "[1, 2]"),
        say("assistant", "Go.", tool_calls=None),
        USER,
    ],
    [
        say("system", parts("Be brief.")),
        say("user", parts("One ", "two")),
        say("assistant", parts("Three", " four ")),
    ],
    [
        say(
            "user",
            [{"type": "image"}, *parts("What is this?"), {"type": "image_url", "image_url": {"url": "x"}}],
        )
    ],
]
MODES = [
    {},
    {"add_generation_prompt": True, "variables": {"functions": "[]", "datetime": "today"}},
    {"continue_final_message": True},
    {"add_generation_prompt": True, "variables": {"enable_thinking": False, "thinking": False}},
    {"add_generation_prompt": True, "tools": TOOLS},
    {
        "tools": ODD_TOOLS,
        "variables": {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"},
    },
    {
        "tools": [],
        "variables": {"documents": [{"title": "T", "text": "Body", "doc_id": 1}], "bos_token": "<b>"},
    },
]
INPUTS = [{"messages": messages, **mode} for messages in CONVERSATIONS for mode in MODES]


def apply(tokenizer, fields, choice=None):
    options = {key: value for key, value in fields.items() if key not in ("messages", "variables")}
    options |= fields.get("variables", {})
    return tokenizer.apply_chat_template(fields["messages"], tokenize=False, chat_template=choice, **options)


def load(folder, choice=None, inputs=()):
    [reply] = ask([{"folder": str(folder), "choice": choice and str(choice), "inputs": list(inputs)}])
    return reply


def compare(folder, inputs=INPUTS, choice=None):
    """Returns the outcomes, having checked them."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    day = datetime.date.today()
    wanted = [outcome_of(apply, tokenizer, fields, choice) for fields in inputs]
    replies = load(folder, choice, inputs)
    if datetime.date.today() != day:  # some templates write the date
        return compare(folder, inputs, choice)
    for fields, reply, text in zip(
        inputs, replies.get("results", [replies] * len(inputs)), wanted, strict=True
    ):
        assert outcome(reply) == text, (fields, reply)
    return wanted


@pytest.fixture
def model(tmp_path):
    """Makes a folder that transformers can load, from a config and further files."""

    def make(config, files=()):
        folder = tmp_path / "my modèl"
        (folder / "additional_chat_templates").mkdir(parents=True)
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
        for name, content in ({"tokenizer_config.json": config} | dict(files)).items():
            (folder / name).write_bytes(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )
        return folder

    return make


# ---- Rendering ----

FULL_TEMPLATE = r"""
{%- macro text_of(content) -%}
    {%- if content is string %}{{ content }}
    {%- else %}{% for part in content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
    {%- endif -%}
{%- endmacro -%}
{%- set found = namespace(last_question=-1) -%}
{%- for message in messages[::-1] if found.last_question < 0 and message.role == 'user' -%}
    {%- set found.last_question = messages.index(message) -%}
{%- endfor -%}
{{ bos_token }}
{% for tool in tools or [] %}
    {{ tool | tojson }}
{% endfor %}
{% for message in messages %}
    {% if message.role not in ('system', 'user', 'assistant', 'tool') %}
        {{ raise_exception('Unknown role: ' ~ message.role) }}
    {% endif %}
[{{ message.role | upper }}]
    {% if message.reasoning_content and loop.index0 > found.last_question %}
<think>{{ message.reasoning_content.strip('\n') }}</think>
    {% endif %}
    {{- text_of(message.content).split('</think>')[-1] | trim }}
    {% for call in message.tool_calls | map(attribute='function') %}
<call>{{ {'name': call.name, 'arguments': call.arguments} | tojson }}</call>
    {% endfor %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}[ASSISTANT]{{ '<think></think>' if enable_thinking is false }}{% endif %}
"""
OWN_TEMPLATES = {
    "full": FULL_TEMPLATE,
    "everything": "{{ [messages, tools, documents, add_generation_prompt] }}{{ messages[-1].content }}",
    "joining": "{% for m in messages %}{{ m['role'] + ': ' + m['content'] + '\n' }}{% endfor %}",
    "shouting": "{% for m in messages %}{{ m.content | replace('Hello', 'HELLO') }}{% endfor %}",
}
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize("name", OWN_TEMPLATES)
def test_own_templates(model, name):
    outcomes = compare(model({"chat_template": OWN_TEMPLATES[name], **TOKENS}))
    assert outcomes.count(RAISES) < len(outcomes) / 2


@pytest.mark.parametrize("name", [SMOLLM2, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_models(hub_folder, name):
    outcomes = compare(hub_folder(name, "*config.json", "tokenizer.json", "special_tokens_map.json"))
    assert outcomes.count(RAISES) < len(outcomes) / 2


def published_templates():
    folder = os.environ.get("UPDRAFT_TEMPLATES")
    if not folder:
        return [
            pytest.param(None, marks=pytest.mark.skip("UPDRAFT_TEMPLATES names no folder of *.jinja files"))
        ]
    paths = sorted(pathlib.Path(folder).glob("*.jinja"))
    assert paths, f"{folder} holds no *.jinja file"
    return [pytest.param(path, id=path.stem) for path in paths]


@pytest.mark.parametrize("path", published_templates())
def test_published_templates(model, path, record_property):
    outcomes = compare(model(TOKENS, {"chat_template.jinja": path.read_text(encoding="utf-8")}))
    record_property("equal_texts", len(outcomes) - outcomes.count(RAISES))
    record_property("both_raise", outcomes.count(RAISES))


def test_tools_and_earlier_calls_reach_the_prompt_after_one_bos(model):
    fields = {"messages": CONVERSATIONS[9], "tools": TOOLS}
    [prompt] = compare(model({"chat_template": FULL_TEMPLATE, **TOKENS}), [fields])
    assert prompt.count("<s>") == 1
    assert [json.loads(line) for line in prompt.splitlines()[1:4]] == TOOLS
    assert json.loads(prompt.split("<call>")[1].split("</call>")[0]) == WEATHER["function"]


def test_a_long_conversation(model):
    messages = [say("user" if i % 2 else "assistant", f"{i} é" * 100) for i in range(3000)]
    messages.append(result(1, "ping", "a" * 131072))
    assert RAISES not in compare(model({"chat_template": FULL_TEMPLATE, **TOKENS}), [{"messages": messages}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [say("narrator", "")]}, "chat template: Unknown role: narrator"),
        ({"messages": []}, "messages must not be empty"),
        ({"messages": [USER, "Hi"]}, "messages[1] must be an object"),
        ({"tools": ["ping"]}, "tools[0] must be an object"),
        ({"variables": {"documents": ["text"]}}, "documents[0] must be an object"),
        ({"variables": {"messages": []}}, 'cannot set "messages"'),
        ({"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
        ({"continue_final_message": True, "messages": [say("assistant", None)]}, "needs text"),
        ({"continue_final_message": True, "messages": [say("assistant", "a</think>b")]}, "changes or drops"),
    ],
)
def test_bad_input_is_named(model, fields, message):
    folder, fields = model({"chat_template": FULL_TEMPLATE}), {"messages": [USER]} | fields
    assert compare(folder, [fields]) == [RAISES]
    [reply] = load(folder, inputs=[fields])["results"]
    assert message in reply["error"]
    assert reply["status"] == UD_ERR_INVALID


@pytest.mark.parametrize("name", OWN_TEMPLATES)
def test_only_a_template_that_walks_the_parts_takes_them(model, name):
    assert load(model({"chat_template": OWN_TEMPLATES[name]}))["takes_parts"] == (name == "full")


# ---- Finding the template ----

PLAIN_AND_TOOLS = [{"messages": [USER]}, {"messages": [USER], "tools": TOOLS}]
NAMED = [{"name": name, "template": f"listed {name}"} for name in ("default", "tool_use", "rag")]
EXTRA = {f"additional_chat_templates/{name}.jinja": f"extra {name}" for name in ("tool_use", "rag")}
FILE = {"chat_template.jinja": "file"}


@pytest.mark.parametrize(
    ("field", "files", "choice", "texts"),
    [
        ("config", {"chat_template.json": {"chat_template": "legacy"}}, None, ["config", "config"]),
        (NAMED, {}, None, ["listed default", "listed tool_use"]),
        (NAMED, {}, "rag", ["listed rag", "listed rag"]),
        (NAMED, {}, "default", ["listed default", "listed default"]),
        (NAMED, FILE, None, ["file", "file"]),
        (None, FILE | EXTRA, None, ["file", "extra tool_use"]),
        (None, FILE | EXTRA, "rag", ["extra rag", "extra rag"]),
    ],
)
def test_which_template_is_used(model, field, files, choice, texts):
    assert compare(model({"chat_template": field}, files), PLAIN_AND_TOOLS, choice) == texts


def prompt_of(folder, choice=None):
    reply = load(folder, choice, [{"messages": [SYSTEM, USER], "add_generation_prompt": True}])
    assert "error" not in reply
    return reply["results"][0]["text"]


def test_a_processors_template_is_the_last_resort(model):
    assert prompt_of(model({}, {"chat_template.json": {"chat_template": "legacy"}})) == "legacy"


def test_a_chosen_file_as_people_save_it(model):
    source = "{% if true %}\n{{ bos_token }}é\n{% endif %}\n!\n"
    saved = {"a b.jinja": source, "a b.json": json.dumps({"chat_template": source}, indent=1)}
    files = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in saved.items()}
    folder = model({"chat_template": "{% broken", **TOKENS}, files)
    (folder / "link").symlink_to("a b.jinja")
    assert [prompt_of(folder, folder / name) for name in [*files, "link"]] == ["<s>é\n!"] * 3


def test_chatml_needs_no_files(tmp_path):
    assert prompt_of(tmp_path, "chatml") == (
        "<|im_start|>system\nBe brief. <|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("lists_added_tokens", [False, True])
def test_special_tokens(model, lists_added_tokens):
    config = {
        "chat_template": "{{ bos_token, eos_token, pad_token, unk_token, image_token, boi, add_bos_token }}",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "pad_token": None,
        "image_token": "<image>",
        "extra_special_tokens": {"boi": "<boi>"},
        "add_bos_token": True,
    } | ({"added_tokens_decoder": {}} if lists_added_tokens else {})
    token_map = {"eos_token": {"content": "<end>"}, "unk_token": "<unk>"}
    [text] = compare(model(config, {"special_tokens_map.json": token_map}), [{"messages": [USER]}])
    assert ("</s>" if lists_added_tokens else "<end>") in text


@pytest.mark.parametrize(
    ("config", "choice", "status", "message"),
    [
        ({}, None, UD_ERR_NOT_FOUND, "has no chat template; give --chat-template"),
        ({"chat_template": NAMED[1:]}, None, UD_ERR_NOT_FOUND, "these names: tool_use, rag, chatml"),
        (
            {"chat_template": "a"},
            "llama-2",
            UD_ERR_INVALID,
            "llama-2 is neither a file nor one of these names",
        ),
        ({"chat_template": 3}, None, UD_ERR_CORRUPT, '"chat_template" in tokenizer_config.json must be'),
        ({"chat_template": [{"name": "default"}]}, None, UD_ERR_CORRUPT, '"template"'),
        ({"chat_template": "a\n{{ b"}, None, UD_ERR_INVALID, "line 2: '{{' has no closing"),
        ('{"chat_template": "a', None, UD_ERR_CORRUPT, "tokenizer_config.json is not valid JSON"),
        ({}, "tokenizer.json", UD_ERR_INVALID, 'tokenizer.json has no default "chat_template"'),
    ],
)
def test_a_template_that_cannot_be_loaded(model, config, choice, status, message):
    folder = model(config)
    reply = load(folder, folder / choice if choice == "tokenizer.json" else choice)
    assert message in reply["error"]
    assert reply["status"] == status
