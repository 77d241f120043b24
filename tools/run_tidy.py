"""Runs clang-tidy on every C file, and through them on the headers, on all cores.

python tools/run_tidy.py [--program clang-tidy-14] [--build build] [FILE ...]

A file that was clean is not checked again until it, something that it includes, its flags or clang-tidy
change. The marks are in ~/.cache/updraft/tidy, and may be deleted.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import hashlib
import json
import os
import pathlib
import platform
import shlex
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parents[1]
FOLDERS = ["bench", "src", "tests", "tools"]
CUDA_FOLDERS = [ROOT / "src/device/cuda/module", ROOT / "tests/cuda"]
MARKS = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache") / "updraft" / "tidy"

# Kernels that compile for one architecture only. Elsewhere the build has no command for them.
KERNEL_ARCHITECTURES = {"src/device/cpu/neon": "aarch64", "src/device/cpu/avx": "x86_64"}
# Those architectures whose headers tools/setup.sh installs on other machines.
CROSS_ARCHITECTURES = {"aarch64"}
CROSS_FLAGS = ["-std=gnu17", "-D_GNU_SOURCE", "-Wall", "-Wextra", f"-I{ROOT}/include", f"-I{ROOT}/src"]


def foreign_architecture(path: pathlib.Path) -> str | None:
    for prefix, architecture in KERNEL_ARCHITECTURES.items():
        if str(path).startswith(f"{ROOT}/{prefix}") and architecture != platform.machine():
            return architecture
    return None


@functools.cache
def compile_commands(build: str) -> dict[str, list[str]]:
    entries = json.loads((pathlib.Path(build) / "compile_commands.json").read_text())
    return {entry["file"]: shlex.split(entry["command"]) for entry in reversed(entries)}


@functools.cache
def settings(program: str) -> bytes:
    version = subprocess.run([program, "--version"], stdout=subprocess.PIPE, check=True).stdout
    return version + (ROOT / ".clang-tidy").read_bytes() + pathlib.Path(__file__).read_bytes()


def mark_for(program: str, build: str, path: pathlib.Path) -> pathlib.Path | None:
    """Named for all that a file's findings depend on, wherever the checkout is. None if that is not known."""
    command = compile_commands(build).get(str(path))
    if command is None:
        return None
    flags = [word for word in command[: command.index("-o")] if word != "-Werror"]
    listed = subprocess.run([*flags, "-M", str(path)], capture_output=True, text=True)
    if listed.returncode != 0:
        return None
    digest = hashlib.sha256(settings(program) + " ".join([*flags, str(path)]).replace(str(ROOT), "").encode())
    for name in shlex.split(listed.stdout.replace("\\\n", " "))[1:]:
        digest.update(hashlib.sha256(pathlib.Path(name).read_bytes()).digest())
    return MARKS / digest.hexdigest()


def check(program: str, build: str, path: pathlib.Path) -> bool:
    """Prints the findings in one file, and says whether it is clean."""
    mark = mark_for(program, build, path)
    if mark and mark.exists():
        return True
    command = [program, "--quiet", "--extra-arg=-Werror", str(path)]
    architecture = foreign_architecture(path)
    if path.parent in CUDA_FOLDERS and str(path) not in compile_commands(build):
        print(f"{path}: skipped, since this build has no CUDA module", flush=True)
        return True
    if architecture is None:
        command += ["-p", build]
    elif architecture in CROSS_ARCHITECTURES:
        command += ["--", f"--target={architecture}-linux-gnu", *CROSS_FLAGS]
    else:
        print(f"{path}: skipped, since it is checked on {architecture} only", flush=True)
        return True
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(result.stdout, end="", flush=True)
    elif mark:
        with contextlib.suppress(OSError):
            MARKS.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs clang-tidy on all cores.")
    parser.add_argument("--program", default="clang-tidy-14")
    parser.add_argument("--build", default="build", help="a build folder, configured with the tests")
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="all C files by default")
    arguments = parser.parse_args()
    paths = [path.resolve() for path in arguments.files]
    paths = paths or sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.c"))
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(functools.partial(check, arguments.program, arguments.build), paths))
    if not all(clean):
        sys.exit(f"clang-tidy has findings in {clean.count(False)} of {len(paths)} files")
    print(f"clang-tidy has no findings in {len(paths)} files")


if __name__ == "__main__":
    main()
