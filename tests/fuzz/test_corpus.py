"""Replays each target's seeds and its folder of corpus/."""

import subprocess

import pytest
import seeds
from harness import tool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeds.write_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("target", seeds.SEEDS)
def test_the_properties_hold_and_only_bad_inputs_are_refused(target, model, tmp_path):
    files = [*seeds.write_seeds(target, tmp_path).iterdir(), *(seeds.CORPUS / target).glob("*")]
    result = subprocess.run(
        [tool("fuzz_targets"), f"--target={target}", f"--model={model}", *files],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=600,
    )
    lines = result.stdout.rstrip("\n").split("\n")
    assert result.returncode == 0, f"{lines[-1]}\n{result.stderr}"
    wrong = [
        line
        for file, line in zip(files, lines, strict=True)
        if line.endswith(": accepted") == file.name.startswith("bad-")
    ]
    assert not wrong, "\n".join(wrong)
