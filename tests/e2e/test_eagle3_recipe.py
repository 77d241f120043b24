"""The steps of recipes/eagle3 that need no PyTorch."""

import json
import pathlib
import subprocess
import sys
import tomllib

from harness import serve

RECIPE = pathlib.Path(__file__).resolve().parents[2] / "recipes" / "eagle3"


def script(name, *arguments):
    return subprocess.run([sys.executable, RECIPE / name, *arguments], capture_output=True, text=True)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_held_out_topics_and_wordings_are_kept_from_training(tmp_path):
    source = tomllib.loads((RECIPE / "prompts.toml").read_text())
    events, wordings = source["topics"]["event"].splitlines()[1:], source["kinds"]["rewriting"]["wordings"]
    texts = []
    for flags in ([], ["--held-out"]):
        assert script("make_prompts.py", tmp_path / "prompts", "--count", "1500", *flags).returncode == 0
        texts.append("\n".join(prompt["messages"][0]["content"] for prompt in records(tmp_path / "prompts")))
    for phrase in [*events, *(wording.split("{")[0] for wording in wordings)]:
        assert sum(phrase in text for text in texts) == 1, phrase


def test_generation_resumes_after_a_cut_record(smollm2, tmp_path):
    prompts, replies = tmp_path / "my prompts.jsonl", tmp_path / "replies.jsonl"
    chats = [{"messages": [{"role": "user", "content": text}]} for text in ("Hi", "Café?", "Why?")]
    prompts.write_text("\r\n".join(json.dumps(chat, ensure_ascii=False) for chat in chats), "utf-8-sig")
    with serve(smollm2) as server:
        command = ["generate.py", prompts, replies, "--url", server.url, "--max-new-tokens", "2"]
        assert script(*command).returncode == 0
        whole = records(replies)
        assert {record["line"]: record["prompt"] for record in whole} == {
            line: server.call("/tokenize", chat)["tokens"] for line, chat in enumerate(chats, 1)
        }
        replies.write_bytes(replies.read_bytes()[:-5])
        assert "1 of 3 prompts" in script(*command).stdout
    assert records(replies) == whole


def test_a_bad_prompt_is_named_by_its_line(tmp_path):
    (tmp_path / "prompts").write_text('\n{"text": "Hi"}\n')
    result = script("generate.py", tmp_path / "prompts", tmp_path / "replies")
    assert result.returncode == 1
    assert "prompts:2: each line must be" in result.stderr
