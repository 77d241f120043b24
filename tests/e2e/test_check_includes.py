"""tools/check_includes.py, on small trees that keep and break each rule."""

import subprocess
import sys

import pytest
from harness import ROOT


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    command = [sys.executable, ROOT / "tools" / "check_includes.py", root]
    return subprocess.run(command, capture_output=True, text=True)


def test_includes_that_point_down_pass(tmp_path):
    files = {
        "src/cli/main.c": '#include <sys/stat.h>\n#include "server/server.h"\n#include "cli/help.h"\n',
        "src/server/http.c": '#include <event2/event.h>\n#include "engine/engine.h"\n',
        "src/layers/mlp.c": '#include "device/device.h"\n// #include "cli/help.h"\n',
        "src/device/device.c": '#include "device/cpu/cpu.h"\n',
        "src/base/error.h": '#include "updraft/updraft.h"\n',
    }
    result = check(tmp_path, files)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "line", "rule"),
    [
        ("src/base/log.c", '#include "engine/engine.h"', "engine is not below base"),
        ("src/device/cpu/avx2/vec.h", " #  include <cache/kv_pool.h>", "cache is not below device"),
        ("src/text/stop.c", '#include "image/png.h"', "image is not below text"),
        ("src/image/png.c", '#include "text/stop.h"', "text is not below image"),
        ("include/updraft/updraft.h", '#include "base/error.h"', "base is not below updraft"),
        ("src/cli/bench.c", '#include "device/cpu/cpu.h"', "a back end's headers"),
        ("src/base/log.c", '#include "../engine/engine.h"', "plain path"),
        ("src/base/log.c", '#include "base/../engine/engine.h"', "plain path"),
        *[
            ("src/server/http.c", f'#include "{module}/any.h"', "only through the engine")
            for module in ("models", "layers", "cache", "device")
        ],
    ],
)
def test_a_broken_rule_is_named_with_its_line(tmp_path, name, line, rule):
    result = check(tmp_path, {name: f"\ufeff#include <stdio.h>\r\n{line}\r\n"})
    assert result.returncode == 1
    assert result.stderr.startswith(f"{name}:2: ")
    assert rule in result.stderr


def test_a_new_module_needs_a_place_in_the_order(tmp_path):
    result = check(tmp_path, {"src/audio/wav.c": ""})
    assert result.returncode == 1
    assert "audio is not a known module" in result.stderr


def test_an_empty_tree_does_not_pass(tmp_path):
    result = check(tmp_path, {})
    assert result.returncode == 1
    assert "no C files" in result.stderr
