"""Checks that every #include in src/ and include/ points down the list of modules.

python tools/check_includes.py [ROOT]
"""

import argparse
import pathlib
import posixpath
import re
import sys
from collections.abc import Iterator

# Highest first. Modules on one row may not include each other. "updraft" is the public header's folder.
ORDER = [
    ["cli"],
    ["server"],
    ["engine"],
    ["speculate"],
    ["sample"],
    ["models"],
    ["layers"],
    ["cache"],
    ["device"],
    ["comm"],
    ["checkpoint"],
    ["text", "image"],
    ["settings"],
    ["base"],
    ["updraft"],
]
DEPTH = {module: depth for depth, row in enumerate(ORDER) for module in row}

# What a module may not include although it lies below: the server knows no tensor.
HIDDEN_FROM = {"server": {"models", "layers", "cache", "device"}}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def broken_rule(module: str, header: str) -> str | None:
    """Why `module` may not include `header`, if it may not."""
    target, *rest = header.split("/")
    if header != posixpath.normpath(header) or target in ("", ".."):
        return "name a header by its plain path from src/"
    if target == module or target not in DEPTH:
        return None
    if DEPTH[target] <= DEPTH[module]:
        return f"{target} is not below {module}"
    if target in HIDDEN_FROM.get(module, ()):
        return f"{module} reaches {target} only through the engine"
    if target == "device" and len(rest) > 1:
        return "only src/device/ may include a back end's headers"
    return None


def problems(root: pathlib.Path, path: pathlib.Path) -> Iterator[str]:
    name = path.relative_to(root)
    module = name.parts[1]
    if module not in DEPTH:
        yield f"{name}: {module} is not a known module; give it a place in tools/check_includes.py"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if (include := INCLUDE.match(line)) and (rule := broken_rule(module, include[1])):
            yield f"{name}:{number}: includes {include[1]}: {rule}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks the direction of includes.")
    parser.add_argument("root", nargs="?", type=pathlib.Path, default=pathlib.Path(__file__).parents[1])
    root = parser.parse_args().root
    files = (path for folder in ("src", "include") for path in (root / folder).rglob("*"))
    paths = sorted(path for path in files if path.suffix in (".c", ".h", ".cu", ".cuh"))
    if not paths:
        sys.exit(f"{root} has no C files in src/ or include/")
    if found := [problem for path in paths for problem in problems(root, path)]:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
