"""The commands at work, on the real model and on a tiny random one whose tokens are bytes."""

import contextlib
import json
import os
import pathlib
import pty
import re
import select
import signal
import subprocess

import pytest
import tokenizers
from harness import UPDRAFT, failure, run, serve
from serving import status_of, wait_until

GREEDY = ("--temperature", "0")
SEEDED = ("--seed", "1", "--temperature", "5", "--ignore-eos")
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Fails on the message "show", with the conversation so far as its reason.
TEMPLATE = """
{%- if messages[-1].content == 'show' -%}
  {%- set seen = namespace(text='') -%}
  {%- for m in messages -%}
    {%- set seen.text = seen.text ~ ' ' ~ ('assistant' if m.role == 'assistant' else m.content) -%}
  {%- endfor -%}
  {{- raise_exception('<<' ~ seen.text ~ ' >>') -}}
{%- endif -%}
{%- for m in messages -%}{{ m.content }};{%- endfor -%}
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The flags that load the tiny model."""
    folder = tmp_path_factory.mktemp("tiny é")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 256,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 1 << 20,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return (folder, "--load-format", "dummy", "--threads", "1", "--context-length", "4096")


def output(*arguments, **options):
    result = run(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def shown(text):
    return re.search("<< (.*) >>", text)[1].split()


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.unread = process, descriptor, b""

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def read_until(self, pattern):
        while not (found := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.descriptor], [], [], 120)[0], self.unread
            self.unread += os.read(self.descriptor, 65536)
        text, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return text.decode(errors="replace").replace("\r\n", "\n")

    def say(self, line):
        self.type(line + "\n")
        return self.read_until("\n\r\n> ")


@contextlib.contextmanager
def terminal(*arguments):
    """Runs updraft on a pseudo-terminal. It must exit cleanly at the end."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen([UPDRAFT, *arguments], stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        yield Terminal(process, ours)
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_generate_prints_only_the_text(smollm2):
    prompt = ("--prompt", "The capital of France is", "--max-new-tokens", "4", "--stop", "zzz", "--stop", ".")
    assert output("generate", "--model-path", smollm2, *prompt, *GREEDY) == " Paris"


def test_chat_remembers(smollm2):
    lines = "My name is Zelda.\nWhat is my name? Say only the name.\n"
    replies = output("chat", smollm2, "--system", "Be brief.", "--max-new-tokens", "8", *GREEDY, input=lines)
    assert "Zelda" in replies.splitlines()[-1]


def test_serve_runs_with_a_config_file_under_its_flags(tiny, tmp_path):
    config = tmp_path / "launch.yaml"
    config.write_text("served-model-name: mine\nstream-interval: 2\ntp: 8\nadmin-api-key: s3cr3t\n")
    with serve(*tiny, "--config", config, "--stream-int=3", "--tp", "1") as server:
        info = server.call("/server_info")
        assert (info["served_model_name"], info["stream_interval"], info["tp_size"]) == ("mine", 3, 1)
        assert "s3cr3t" not in json.dumps(info) + server.log()


def test_every_source_of_a_prompt_gives_the_same_text(tiny, tmp_path):
    command = ("generate", *tiny, *GREEDY, "--max-new-tokens", "64")
    file, config = tmp_path / "my prompt.txt", tmp_path / "my config.yaml"
    file.write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    config.write_bytes("\ufeffprompt: |-\r\n  café\r\n  au lait\r\ntemperature: 9\r\nport: 1\r\n".encode())
    expected = output(*command, "--prompt", "café\nau lait")
    assert expected != output(*command, "--prompt", "café\nau lait\n")
    assert output(*command, "--prompt-file", file) == expected
    assert output(*command, "--config", config) == expected
    assert output(*command, input="café\nau lait\n") == expected
    assert output(*command, "--prompt-file", "-", input="café\nau lait") == expected


def test_prompts_that_cannot_be_used(tiny, tmp_path):
    (tmp_path / "latin").write_bytes(b"caf\xe9")
    assert "not UTF-8" in failure(run("generate", *tiny, "--prompt-file", tmp_path / "latin"))
    assert "holds no prompt" in failure(run("generate", *tiny, input="\n"))
    assert "5000" in failure(run("generate", *tiny, "--prompt", "a" * 5000))


def test_the_default_length_yields_to_the_context(tiny):
    assert 0 < len(output("generate", *tiny, *SEEDED, "--context-length", "64", "--prompt", "a" * 40)) <= 24


def test_sampling_flags_reach_the_sampler(tiny):
    def text(*flags):
        return output("generate", *tiny, "--prompt", "Hi", *SEEDED, *flags)

    sampled, greedy = text(), text(*GREEDY)
    assert sampled == text() == text("--top-k", "0")
    assert len({sampled, greedy, text("--seed", "2")}) == 3
    assert text("--top-k", "1") == text("--top-p", "1e-6") == text("--min-p", "1") == greedy
    for penalty in ("--repetition-penalty", "--frequency-penalty", "--presence-penalty"):
        assert text(*GREEDY, penalty, "2") != greedy


def test_generate_can_use_the_chat_template(tiny):
    command = ("generate", *tiny, *GREEDY, "--max-new-tokens", "32")
    assert output(*command, "--chat", "--prompt", "Hi") == output(*command, "--prompt", "Hi;")
    assert shown(failure(run(*command, "--system", "rules", "--prompt", "show"))) == ["rules", "show"]


def test_chat_history_and_reset(tiny):
    command = ("chat", *tiny, *SEEDED, "--max-new-tokens", "4", "--system", "rules")
    result = run(*command, input="\ufeffone\r\n\r\n/etc/two\r\nshow")
    assert result.returncode == 1
    assert shown(result.stderr) == ["rules", "one", "assistant", "/etc/two", "assistant", "show"]
    assert shown(run(*command, input="one\n/reset\nshow\n").stderr) == ["rules", "show"]
    assert output(*command, input="/exit\nshow\n") == ""
    assert "/rest is not a command" in failure(run(*command, input="/rest\n"))


def test_chat_forgets_the_oldest_messages_when_the_context_is_full(tiny):
    lines = [letter * 30 for letter in "abcde"]
    command = ("chat", *tiny, *SEEDED, "--context-length", "100", "--system", "rules")
    result = run(*command, "--max-new-tokens", "2", input="\n".join([*lines, "show"]))
    assert "oldest messages are forgotten" in result.stderr
    assert shown(result.stderr) == ["rules", lines[3], "assistant", lines[4], "assistant", "show"]

    result = run(*command, "--max-new-tokens", "500", input="one\ntwo\n")
    assert result.returncode == 0
    assert result.stderr.count("reached the end of the context") == 2


def test_a_terminal_gets_no_control_characters(tiny):
    command = ("generate", *tiny, *SEEDED, "--prompt", "Hi", "--max-new-tokens", "1500")
    piped = subprocess.run([UPDRAFT, *command], capture_output=True, check=True).stdout.decode()
    assert "\x1b" in piped and re.search("[\x80-\x9f]", piped)
    expected = CONTROL.sub("\ufffd", piped.replace("\r", "")).removesuffix("\n") + "\n"
    with terminal(*command) as screen:
        assert screen.read_until(f"(.*?\n){{{expected.count(chr(10))}}}") == expected


def test_a_terminal_chat_survives_a_message_that_is_too_long(tiny):
    with terminal("chat", *tiny, *SEEDED, "--max-new-tokens", "2", "--context-length", "100") as screen:
        screen.read_until("> ")
        screen.say("one")
        assert "shorten it" in screen.say("x" * 200)
        assert shown(screen.say("show")) == ["one", "assistant", "show"]
        screen.type("\x04")


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(tiny):
    with terminal("chat", *tiny, *SEEDED, "--context-length", "1M") as screen:
        screen.read_until("> ")
        screen.type("one\n")
        screen.read_until("one.{50}")
        screen.process.send_signal(signal.SIGINT)
        screen.read_until("\n\r\n> ")
        assert shown(screen.say("show")) == ["one", "assistant", "show"]
        screen.type("/exit\n")


def test_ctrl_c_while_the_terminal_takes_no_output(tiny):
    with terminal("chat", *tiny, *SEEDED, "--context-length", "1M") as screen:
        screen.read_until("> ")
        screen.type("one\n")
        screen.read_until("one.{50}")
        screen.type("\x13")  # Ctrl-S
        call = pathlib.Path(f"/proc/{screen.process.pid}/syscall")
        wait_until(lambda: call.read_text().split()[1:2] == ["0x1"])  # asleep in a call on stdout
        screen.process.send_signal(signal.SIGINT)
        wait_until(lambda: status_of(screen, "ShdPnd") == 0)
        screen.type("\x11")  # Ctrl-Q
        screen.read_until("\n\r\n> ")
        assert shown(screen.say("show")) == ["one", "assistant", "show"]
        screen.type("/exit\n")


def test_ctrl_c_at_the_prompt_says_how_to_leave(tiny):
    with terminal("chat", *tiny) as screen:
        screen.read_until("> ")
        for _ in range(20):
            screen.process.send_signal(signal.SIGINT)
            assert "/exit" in screen.read_until("> ")
        assert shown(screen.say("show")) == ["show"]
        screen.type("\x04")
