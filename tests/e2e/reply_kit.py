"""Each family's way of writing calls, spelled out apart from Updraft's table, and the parser's driver."""

import json

from harness import ask_tool


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def function(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    described = {"name": name, "description": f"The {name} tool.", "parameters": parameters}
    return {"type": "function", "function": described | ({} if strict is None else {"strict": strict})}


def _object(name, arguments, key="arguments"):
    return dumps({"name": name, key: arguments})


def _tags(name, arguments):
    def bare(value):
        return dumps(value) if isinstance(value, list | dict) else str(value)

    parameters = "".join(f"<parameter={k}>\n{bare(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _form(parser, call, before="", between="", after=""):
    return parser, lambda calls: before + between.join(call(*each) for each in calls) + after


def _deepseek(parser, call, between):
    return _form(
        parser,
        lambda n, a: f"<｜tool▁call▁begin｜>{call(n, dumps(a))}<｜tool▁call▁end｜>",
        "<｜tool▁calls▁begin｜>",
        between,
        "<｜tool▁calls▁end｜>",
    )


# For each form, its parser and a function from [(name, arguments)] to text.
FORMS = {
    "qwen": _form("qwen", lambda n, a: f"<tool_call>\n{_object(n, a)}\n</tool_call>", between="\n"),
    "qwen3_coder": _form("qwen3_coder", _tags, between="\n"),
    "llama3": _form("llama3", lambda n, a: _object(n, a, "parameters"), between="; "),
    "llama3 tagged": _form(
        "llama3", lambda n, a: dumps({"type": "function", "name": n, "parameters": a}), "<|python_tag|>", ";"
    ),
    "mistral list": _form(
        "mistral",
        lambda n, a: dumps({"name": n, "arguments": a, "id": "a1b2c3d4e"}),
        "[TOOL_CALLS] [",
        ", ",
        "]",
    ),
    "mistral": _form("mistral", lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}"),
    "mistral ids": _form("mistral", lambda n, a: f"[TOOL_CALLS]{n}[CALL_ID]a1b2c3d4e[ARGS]{dumps(a)}"),
    "deepseekv3": _deepseek("deepseekv3", lambda n, a: f"function<｜tool▁sep｜>{n}\n```json\n{a}\n```", "\n"),
    "deepseekv31": _deepseek("deepseekv31", lambda n, a: f"{n}<｜tool▁sep｜>{a}", ""),
    "gpt-oss": _form(
        "gpt-oss",
        lambda n, a: f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{dumps(a)}",
        between="<|call|><|start|>assistant",
    ),
    "gpt-oss role": _form(
        "gpt-oss",
        lambda n, a: f" to=functions.{n}<|channel|>commentary json<|message|>{dumps(a)}<|call|>",
        between="<|start|>assistant",
    ),
    "granite": _form("granite", _object, "<|tool_call|>[", ", ", "]"),
    "granite 3.1": _form(
        "granite", lambda n, a: dumps({"arguments": a, "name": n}), "<tool_call>[", ", ", "]"
    ),
}


def ask(requests):
    return ask_tool("parse_reply", requests)
