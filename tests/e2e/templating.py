"""Runs tests/tools/render_template.c, and puts its results and Python's in one form."""

from harness import ask_tool

RAISES = ("raises",)


def ask(requests):
    return ask_tool("render_template", requests)


def outcome(reply):
    return reply.get("text", RAISES)


def outcome_of(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except Exception:
        return RAISES
