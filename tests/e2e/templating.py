"""Runs tests/tools/render_template.c, and puts its results and Python's in one form."""

import json
import subprocess

from harness import tool

RAISES = ("raises",)


def ask(requests):
    """One reply for each request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run(tool("render_template"), input=lines.encode(), capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(replies) == len(requests)
    return replies


def outcome(reply):
    return reply.get("text", RAISES)


def outcome_of(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except Exception:
        return RAISES
