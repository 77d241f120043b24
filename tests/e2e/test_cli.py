"""Commands, flags and help: what happens before a model is loaded."""

import re
import subprocess

import pytest
from harness import ROOT, UPDRAFT, failure, run


def commands():
    return re.findall(r"^  (\w+)  ", run("--help").stdout, re.MULTILINE)


def flag_groups(command):
    """Each heading of --help-all, with the spelling, meaning and default of its flags."""
    for block in run(command, "--help-all").stdout.split("\n\n"):
        heading, *entries = block.split("\n  --")
        flags = []
        for entry in entries:
            spelling, _, text = re.sub(r"\s*\n\s+|\s{2,}", "\n", "--" + entry).partition("\n")
            meaning, _, default = " ".join(text.split()).partition("Default: ")
            flags.append((spelling, meaning.strip(), default.removesuffix(".")))
        if flags:
            yield heading, flags


def manual_rows(command):
    """The table rows with which the manual must describe a command's flags."""
    for heading, flags in flag_groups(command):
        if reason := re.fullmatch(r"(Inert|Refused).* \((.*)\):", heading):
            refused = reason[1] == "Refused"
            cells = [
                f"`{name}`" + (f" ({default})" if refused and default else "") for name, _, default in flags
            ]
            yield f"| {'; '.join(cells)} | {reason[1].lower()}: {reason[2]} |"
        elif heading != "Logging:" or command == "serve":  # the others differ only in being quieter
            yield from (f"| `{name}` | {default} | {meaning} |" for name, meaning, default in flags)


def test_the_manual_has_the_programs_flags():
    manual = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    documented = {line for line in manual.splitlines() if line.startswith("| `--")}
    actual = {row for command in commands() for row in manual_rows(command)}
    assert len(actual) > 50
    assert documented == actual, "\n".join(["add:", *actual - documented, "remove:", *documented - actual])


def test_no_command_has_two_flags_of_one_name():
    for command in commands():
        spellings = " ".join(name for _, flags in flag_groups(command) for name, _, _ in flags)
        names = re.findall(r"--[\w-]+", spellings)
        assert len(names) == len(set(names)) > 100


def test_version():
    assert re.fullmatch(r"updraft \d+\.\d+\.\d+\n", run("--version").stdout)


@pytest.mark.parametrize(
    ("command", "shown", "hidden"),
    [
        ("serve", "--port", "--prompt"),
        ("generate", "--prompt", "--port"),
        ("chat", "--system", "--prompt"),
        ("chat", "--reasoning-parser", "--tool-call-parser"),
        ("bench", "--watchdog-timeout", "--client-timeout"),  # its ranks wait for one another too
    ],
)
def test_help_shows_what_a_command_uses(command, shown, hidden):
    result = run(command, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"Usage: updraft {command}" in result.stdout
    assert shown in result.stdout and hidden not in result.stdout and "--enable-lora" not in result.stdout
    assert run(command, "-h").stdout == run("help", command).stdout == result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "a command is needed"),
        (["sevre"], "did you mean 'serve'?"),
        (["\x1b[2J\nx"], "'?[2J?x' is not a command"),
        (["--model-path", "m"], "a command comes before the flags"),
        (["serve"], "--model-path is required"),
        (["serve", "m", "--enable-lora"], "--enable-lora is refused"),
        (["serve", "m", "--temperature", "0"], "--temperature is not a supported flag"),
        (["serve", "m", "--config", "absent.yaml"], "cannot open absent.yaml"),
        (["generate", "m", "--temprature", "0"], "did you mean --temperature?"),
        (["generate", "m", "--prompt", "two", "words"], "quote one that holds spaces"),
        (["generate", "m", "--prompt", "a", "--prompt-file", "b"], "keep one"),
        (["chat", "m", "--threads", "1025"], "--threads takes a whole number from 0 to 1024"),
        (["chat", "m", "--top-p", "0"], "--top-p takes a number above 0 and up to 1"),
    ],
)
def test_usage_errors(arguments, message):
    result = run(*arguments)
    assert result.returncode == 2
    assert failure(result).startswith("updraft: ") and message in failure(result)


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("--device", "xpu hpu musa"),
        ("--load-format", "pt bitsandbytes"),
        ("--kv-cache-dtype", "fp8_e5m2 mxfp8 nvfp4 fp4_mx_block16"),
        ("--schedule-policy", "random lof dfs-weight"),
        ("--moe-a2a-backend", "ascend_fuseep"),
        ("--speculative-algorithm", "DFLASH DSPARK UNO FROZEN_KV_MTP"),
    ],
)
def test_sglangs_other_values_are_refused_by_name(flag, values):
    for value in values.split():
        assert re.fullmatch(
            f"updraft: {flag} takes .*, not '{value}'", failure(run("chat", "m", flag, value))
        )


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["generate", "--prompt", "Hi"], ["chat"]])
def test_a_model_that_cannot_load(command, tmp_path):
    result = run(*command, "--model-path", tmp_path, input="")
    assert result.returncode == 1
    assert "config.json" in failure(result)


def test_inert_flags_and_variables_are_logged_and_keys_are_not(tmp_path):
    result = run(
        *("serve", tmp_path, "--port", "0", "--attention-backend", "ascend", "--cuda-graph-bs", "1", "2"),
        *("--api-key", "s3cr3t", "--log-level", "debug"),
        env={
            "SGLANG_ENABLE_SPEC_V2": "1",
            "STREAMS_PER_DEVICE": "32",
            "HCCL_BUFFSIZE": "x",
            "HF_TOKEN": "s3cr3t",
        },
    )
    for name in ("--attention-backend", "--cuda-graph-bs", "SGLANG_ENABLE_SPEC_V2", "STREAMS_PER_DEVICE"):
        assert f"{name} has no effect" in result.stderr
    assert "config.json" in failure(result)
    assert "s3cr3t" not in result.stderr


def test_a_full_disk_is_a_failure():
    with open("/dev/full", "wb") as full:
        result = subprocess.run([UPDRAFT, "--version"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("updraft: cannot write to stdout")
