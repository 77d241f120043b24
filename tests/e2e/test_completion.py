"""Shell completion, by typing into each shell on a terminal, and the man page."""

import os
import pty
import re
import select
import shutil
import subprocess

import pytest
from harness import UPDRAFT, failure, run

COMMANDS = re.findall(r"^  (\w+)  ", run("--help").stdout, re.MULTILINE) if UPDRAFT.exists() else []


def candidates(*words):
    kind, *rows = run("__complete", *words).stdout.splitlines()
    return [row.split("\t")[0] for row in rows] if kind == "words" else kind


def flags_in_help(command):
    return re.findall(r"^  (--[\w-]+)", run(command, "--help").stdout, re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_completion_and_the_man_page_have_the_flags_of_the_help(command):
    flags = flags_in_help(command)
    assert "--model-path" in flags
    assert candidates(command, "-") == flags
    page = run("manual").stdout.replace("\\-", "-")
    assert f".SS updraft {command} " in page
    assert set(flags) <= set(re.findall(r"^\\fB(--[\w-]+)", page, re.MULTILINE))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([""], [*COMMANDS, "completion", "manual", "help"]),
        (["--"], ["--help", "--version"]),
        (["help", "qu"], ["quantize"]),
        (["completion", ""], ["bash", "zsh", "fish"]),
        (["nothing", ""], []),
        (["serve", ""], "files"),
        (["serve", "--config", ""], "files"),
        (["serve", "--log-requests", ""], "files"),
        (["serve", "--port", ""], []),
        (["serve", "--port", "1", ""], "files"),
        (["serve", "--dtype", "f"], ["float16", "float32"]),
        (["serve", "--dty", "f"], ["float16", "float32"]),
        (["serve", "--tensor-p"], ["--tensor-parallel-size"]),
        (["serve", "--allowed-local-media-path", "a", "b", ""], "folders"),
        (["serve", "--", ""], "files"),
        (["serve", "--" + "x" * 5000, "--" + "y" * 5000], []),
        (["generate", "--api-k"], []),
    ],
)
def test_candidates(words, expected):
    assert candidates(*words) == expected


def test_no_words_are_an_empty_one():
    assert candidates() == candidates("")


@pytest.mark.parametrize("arguments", [[], ["csh"], ["bash", "zsh"]])
def test_the_shell_must_be_named(arguments):
    assert "bash, zsh or fish" in failure(run("completion", *arguments))


def test_help_knows_the_two():
    assert "man -l -" in failure(run("manual", "serve"))
    assert "updraft completion" in run("help", "completion").stdout


# ---- In the shells ----

# How each starts, and loads the script.
SHELLS = {
    "bash": ("bash --norc --noprofile -i", "source <(updraft completion bash)"),
    "zsh": ("zsh -f -i", "bindkey -e; autoload compinit; compinit -u -D; source <(updraft completion zsh)"),
    "zsh-fpath": (
        "zsh -f -i",
        "bindkey -e; updraft completion zsh >~/bin/_updraft; fpath+=~/bin; autoload compinit; compinit -u -D",
    ),
    "fish": ("fish --no-config -i", "updraft completion fish | source"),
}


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor

    def enter(self, keys):
        """Types a line that prints words in brackets, and returns them."""
        os.write(self.descriptor, keys.encode() + b"\r")
        seen = b""
        while not (found := re.search(rb"((?:<[^<>%]*>)+)<END>", seen)):
            assert select.select([self.descriptor], [], [], 120)[0], seen
            seen += os.read(self.descriptor, 65536)
        return re.findall("<(.*?)>", found[1].decode())

    def complete(self, line):
        """The words that are on the line after a Tab. Ctrl-A and Ctrl-E go to its ends."""
        return self.enter(f"{line}\t\x01printf '<%s>' \x05 END")


@pytest.fixture(scope="module", params=SHELLS)
def terminal(request, tmp_path_factory):
    command, setup = SHELLS[request.param]
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    home = tmp_path_factory.mktemp("home")
    for name in ("bin", "my model", "outputs"):
        (home / name).mkdir()
    (home / "output.yaml").touch()
    (home / "my model" / "café.txt").touch()
    (home / "bin" / "updraft").symlink_to(UPDRAFT)
    environment = {
        "HOME": home,
        "PATH": f"{home}/bin:{os.environ['PATH']}",
        "TERM": "dumb",
        "LC_ALL": "C.UTF-8",
    }
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(
        ["setsid", "--ctty", *command.split()], cwd=home, env=environment, **streams
    ) as shell:
        os.close(theirs)
        try:
            terminal = Terminal(ours)
            terminal.enter(f"{setup}; printf '<%s>' ready END")
            yield terminal
        finally:
            shell.kill()
            os.close(ours)


@pytest.mark.parametrize(
    ("line", "last"),
    [
        ("updraft se", "serve"),
        ("updraft serve --served-m", "--served-model-name"),
        ("updraft chat model --tempe", "--temperature"),
        ("updraft serve --dtype bf", "bfloat16"),
        ("updraft serve --dtype=bf", "--dtype=bfloat16"),
        ("updraft serve --port=1 --dtype bf", "bfloat16"),
        ("updraft serve --port output.y", "output.y"),
        ("updraft serve --config output.y", "output.yaml"),
        ("updraft serve --config=output.y", "--config=output.yaml"),
        ("updraft serve my", "my model"),
        ("updraft generate --prompt 'a b' --prompt-file my\\ model/c", "my model/café.txt"),
        ("updraft quantize --output ou", "outputs"),
        ("~/bin/updraft qu", "quantize"),
    ],
)
def test_tab(terminal, line, last):
    assert terminal.complete(line)[-1].removesuffix("/") == last
