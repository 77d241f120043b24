"""Fuzzes targets in turn, each for some seconds of processor time. `make fuzz` runs this."""

import argparse
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import seeds

SOURCE = pathlib.Path(__file__).resolve().parents[2] / "src"

# For each target: the longest input, and the files whose strings are worth trying in one.
TARGETS = {
    "config": (4096, "checkpoint/*config*.c checkpoint/vision/*.c"),
    "flags": (2048, "settings/*.[ch]"),
    "gguf": (8192, "checkpoint/gguf/*.c"),
    "grammar": (4096, "sample/grammar/**/*.c"),
    "jinja": (4096, "text/jinja/*.c text/chat_*.c"),
    "pickle": (4096, "checkpoint/pickle/*.c"),
    "reply": (2048, "text/reply/*.c"),
    "request": (4096, "server/*.c engine/media/*.c"),
    "safetensors": (32768, "checkpoint/safetensors.c checkpoint/quant/*.c checkpoint/eagle/*.c"),
    "tokenizer": (4096, "text/tokenizer/*.c"),
}

# An input that takes longer, by the clock on the wall, or more memory, is a finding.
LIMITS = ["-timeout=120", "-report_slow_units=10", "-rss_limit_mb=3072", "-malloc_limit_mb=1024"]

# ASan cannot see inside jansson, but a freed value that is spoilt soon makes it crash.
SPOIL_FREED = {"ASAN_OPTIONS": "max_free_fill_size=256"}


def words_of(patterns):
    words = set()
    for path in (path for pattern in patterns.split() for path in SOURCE.glob(pattern)):
        code = re.sub(r"#include .*|'\\?\"'", "", path.read_text())
        for string in re.findall(r'"((?:[^"\\\n]|\\.)*)"', code):
            is_message = re.search(r"%[-.\d*]*[a-z]|\b(the|a|an|is|must|of) ", string)
            words |= set() if is_message else set(string.replace("\\n", " ").replace('\\"', '"').split())
    return sorted(words)


def fuzz(build, target, seconds):
    """What it learns stays in BUILD/runs/TARGET/corpus, for the next run."""
    folder, (longest, sources) = build / "runs" / target, TARGETS[target]
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    (folder / "words").write_text("\n".join(words_of(sources)))
    command = [
        build / "tests" / "fuzz_targets",
        f"--target={target}",
        f"--model={seeds.write_model(folder / 'model')}",
        f"--words={folder / 'words'}",
        f"--seconds={seconds}",
        # A live engine keeps pointers in mapped memory, where LSan does not look. Its leaks show at the exit.
        f"-detect_leaks={int(target != 'request')}",
        *LIMITS,
        f"-max_len={longest}",
        f"-artifact_prefix={folder}/",
        "-print_final_stats=1",
        folder / "corpus",
        seeds.write_seeds(target, folder / "seeds"),
        *seeds.CORPUS.glob(target),
    ]
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=in_memory) as scratch, open(folder / "log", "w") as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | SPOIL_FREED | {"TMPDIR": scratch})
        _, status, usage = os.wait4(process.pid, 0)
    spent = usage.ru_utime + usage.ru_stime
    log = (folder / "log").read_text(errors="replace")
    runs, edges = (re.findall(r"^#(\d+)\s.* cov: (\d+)", log, re.MULTILINE) or [(0, 0)])[-1]
    runs = max([int(runs), *map(int, re.findall(r"number_of_executed_units: (\d+)", log))])
    outcome = f"FOUND something: see {folder / 'log'}" if status else "nothing found"
    print(f"{target:12} {spent:6.0f} s {runs:10} inputs {edges:>6} edges  {outcome}", flush=True)
    return status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=pathlib.Path)
    parser.add_argument("seconds", type=float)
    parser.add_argument("targets", nargs="*", help=f"default: all of {', '.join(TARGETS)}")
    arguments = parser.parse_args()
    if unknown := [target for target in arguments.targets if target not in TARGETS]:
        parser.error(f"no target is called {unknown[0]}; choose from {', '.join(TARGETS)}")
    clean = [fuzz(arguments.build, target, arguments.seconds) for target in arguments.targets or TARGETS]
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
