"""The disk fills up, or the process is killed, at each write of a download and of `updraft quantize`."""

import shutil
import signal

import pytest
from harness import UPDRAFT, failure, run
from injection import THOROUGH, Kind, Mode, Subject
from mock_hub import Hub, blob_hash, running
from samples import SMALL, chat_model, flags

MODEL = "org/model"
PROMPT = ("--chat", "--prompt", "abc", "--max-new-tokens", 4, "--seed", 1, *flags(SMALL))
FAULTS = {
    "full-disk": {"kinds": [Kind.WRITE], "modes": [Mode.FAIL_ONCE]},
    "kill": {"kinds": [Kind.WRITE], "modes": [Mode.KILL]},
    "memory-and-reads": {},
}
# Taking a lock is tried again, so one failure would not show that it ever gives up.
LOCKING = {"kinds": [Kind.READ], "modes": [Mode.FAIL_ONWARD], "inside": "repo_lock_blob"}
DOWNLOAD_FAULTS = {"reads-under-a-lock": LOCKING} | FAULTS


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ended_well(subject, fault, result):
    if fault.mode == Mode.KILL:
        return result.status == -signal.SIGKILL or subject.check_ending(fault, result)
    if result.status in (1, 2) and not fault.is_named_by(result.log.splitlines()[-1]):
        subject.report(fault, "gave another cause", result.log)
    return subject.check_ending(fault, result)


@pytest.mark.parametrize("faults", DOWNLOAD_FAULTS)
def test_download(tmp_path, faults):
    files, cache = contents(chat_model(tmp_path / "model", "llama-tied")), tmp_path / "cache"
    blobs = {blob_hash(name, data): data for name, data in files.items()}
    command = [UPDRAFT, "generate", MODEL, "--download-dir", cache, *PROMPT]

    def is_sound():
        named = {k: v for path in cache.glob("*/snapshots/*") for k, v in contents(path).items()}
        hashed = {k: v for path in cache.glob("*/blobs") for k, v in contents(path).items()}
        return all(
            data == whole.get(name) or name.endswith((".incomplete", ".tmp"))
            for found, whole in [(named, files), (hashed, blobs)]
            for name, data in found.items()
        )

    with running(Hub(MODEL)) as hub:
        hub.publish(files)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        with Subject(tmp_path, command, env) as subject:
            with subject.recording():
                clean = subject.run()
            assert (clean.status, clean.held) == (0, {}), clean.log
            for fault in subject.faults(**{"inside": "hub_locate"} | DOWNLOAD_FAULTS[faults]):
                shutil.rmtree(cache, ignore_errors=True)
                with subject.failing(fault):
                    result = subject.run()
                if not is_sound():
                    subject.report(fault, "left a damaged file under a good name", result.log)
                if ended_well(subject, fault, result):
                    # Half a download must not pass for a model either, as one without its template would.
                    last = result if result.status == 0 else subject.run()
                    if (last.status, last.out) != (0, clean.out):
                        subject.report(fault, f"then ended with {last.status} and {last.out}", last.log)


@pytest.mark.parametrize("faults", FAULTS)
def test_quantize(tmp_path, faults):
    model, parent = chat_model(tmp_path / "model", "qwen3_moe-fused-step"), tmp_path / "out"
    scheme = ("--quantization", "mxfp8", "--max-shard-size", "100k", "--threads", 1)
    with Subject(tmp_path, [UPDRAFT, "quantize", model, "--output", parent / "q", *scheme]) as subject:
        with subject.recording():
            clean = subject.run()
        assert (clean.status, clean.held) == (0, {}), clean.log
        whole = contents(parent / "q")
        assert len([name for name in whole if name.endswith(".safetensors")]) > 1
        for fault in subject.faults(outside="$" if THOROUGH else "model_files_", **FAULTS[faults]):
            shutil.rmtree(parent, ignore_errors=True)
            with subject.failing(fault):
                result = subject.run()
            ended_well(subject, fault, result)
            if (result.status == 0 or (parent / "q").exists()) and contents(parent / "q") != whole:
                subject.report(fault, "left a model that is not whole", result.log)
            for draft in parent.glob("q.partial-*"):
                if fault.mode != Mode.KILL:
                    subject.report(fault, "left its draft", result.log)
                elif (draft / "config.json").exists() and contents(draft) != whole:
                    assert "config.json" in failure(run("generate", draft, *PROMPT))
