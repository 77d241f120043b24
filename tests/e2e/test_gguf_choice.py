"""Which GGUF files a path, a folder or a hub id stands for."""

import shutil

import huggingface_hub
import pytest
from gguf_kit import convert
from harness import failure, run
from mock_hub import Hub, running
from test_hub import CONFIG, INVALID, MODEL, NEEDED, NOT_FOUND, WANT_CONFIG, WANT_TOKENIZER, User, contents
from tiny_models import MODELS

NAMES = [
    "Tiny-1.5-BF16.gguf",
    "Tiny-1.5-f16.GGUF",
    "Tiny-1.5-Q2_K.gguf",
    "Tiny-1.5-UD-Q2_K.gguf",
    "Tiny-1.5-UD-Q3_K_XL.gguf",
    "Tiny-1.5-Q4_K_M.gguf",
    "Tiny-1.5-Q4_K_M-00001-of-00002.gguf",
    "Tiny-1.5-Q4_K_M-00002-of-00002.gguf",
    "Tiny-1.5-Q5_K_S-imat.gguf",
    "Q8_0/Tiny-1.5-Q8_0-00002-of-00002.gguf",
    "Q8_0/Tiny-1.5-Q8_0-00001-of-00002.gguf",
    "Tiny-1.5-Q6_K-00002-of-00002.gguf",
    "mmproj-Tiny-1.5-Q8_0.gguf",
    "Tiny-1.5-mmproj-F32.gguf",
    "Tiny-1.5-imatrix.gguf",
    "._Tiny-1.5-Q2_K.gguf",
]
FILES = {name: name.encode() for name in NAMES}
LABELS = "Q8_0, BF16, Q2_K, Q4_K_M, Q5_K_S-imat, Q6_K, UD-Q2_K, UD-Q3_K_XL, f16"
CHOICES = {
    "F16": NAMES[1:2],
    "q2_k": NAMES[2:3],
    "UD-Q2_K": NAMES[3:4],
    "Q3_K_XL": NAMES[4:5],
    "Q4_K_M": NAMES[5:6],
    "Q5_K_S": NAMES[8:9],
    "q8_0": [NAMES[10], NAMES[9]],
    "Tiny-1.5-BF16.gguf": NAMES[:1],
}
ONLY_GGUF, NO_GGUF = 16, 32


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with running(Hub(MODEL)) as hub:
        hub.publish(CONFIG | FILES)
        yield hub


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path / "cache")


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_tag_downloads_only_its_files_and_only_once(hub, user):
    for tag, names in CHOICES.items():
        hub.requests.clear()
        path = user.locate(f"{MODEL}:{tag}", wanted=WANT_CONFIG)
        assert path.read_text() == names[0] and hub.downloads() == names
        hub.requests.clear()
        assert user.locate(f"{MODEL}:{tag}") == user.locate(f"{MODEL}:{tag}", offline=1) == path
        assert hub.requests == []


def test_tag_that_fits_no_whole_model(hub, user):
    for tag in ["Q4_K", "F32", "imatrix"]:
        user.fails(NOT_FOUND, f'no GGUF model tagged "{tag}"', LABELS, model=f"{MODEL}:{tag}")
    user.fails(INVALID, "several", f"{NAMES[3]}, {NAMES[4]}", model=f"{MODEL}:UD")
    user.fails(NOT_FOUND, "lacks Tiny-1.5-Q6_K-00001-of-00002.gguf", model=f"{MODEL}:Q6_K")
    assert hub.downloads() == []
    user.locate(f"{MODEL}:F16")
    user.fails(NOT_FOUND, "HF_HUB_OFFLINE", f"lacks {NAMES[2]}", model=f"{MODEL}:Q2_K", offline=1)


def test_no_tag_takes_the_usual_or_the_only_model(hub, user):
    assert user.locate().name == NAMES[5] and f"using {NAMES[5]}" in user.log
    shutil.rmtree(user.cache)
    hub.publish({name: FILES[name] for name in [NAMES[0], *NAMES[-4:]]})
    assert user.locate().name == NAMES[0]
    shutil.rmtree(user.cache)
    hub.publish({name: FILES[name] for name in NAMES[:2]})
    user.fails(INVALID, "several GGUF models", "BF16, f16")


def test_safetensors_come_first(hub, user):
    hub.publish(NEEDED | FILES)
    assert contents(user.locate()) == NEEDED
    assert user.locate(wanted=WANT_CONFIG | ONLY_GGUF).name == NAMES[5]


def test_config_json_is_enough_without_weights(user):
    assert contents(user.locate(wanted=WANT_CONFIG)) == CONFIG


def test_file_that_huggingface_hub_cached(hub, user, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    paths = [huggingface_hub.hf_hub_download(MODEL, name, **user.oracle) for name in CHOICES["q8_0"]]
    assert str(user.locate(offline=1)) == str(user.locate(f"{MODEL}:Q8_0", offline=1)) == paths[0]
    hub.requests.clear()
    assert str(user.locate(f"{MODEL}:Q8_0")) == paths[0] and hub.downloads() == []


def test_folder(hub, user, tmp_path):
    folder = fill(tmp_path / "my: modèles", FILES)
    for tag, names in CHOICES.items():
        assert user.locate(f"{folder}:{tag}") == folder / names[0]
    user.fails(INVALID, "several GGUF models", LABELS, model=folder)
    assert (
        user.locate(folder / "Q8_0")
        == user.locate(folder / "Q8_0", wanted=WANT_TOKENIZER)
        == folder / NAMES[10]
    )
    assert user.locate(fill(folder, NEEDED)) == folder
    assert hub.requests == []


def test_file(hub, user, tmp_path):
    fill(tmp_path, {"sha256-0a": b"GGUF", "a:b.GGuf": b"", "c.gguf": b""})
    (tmp_path / "link").symlink_to("sha256-0a")
    for name in ["sha256-0a", "link", "a:b.GGuf"]:
        assert user.locate(tmp_path / name) == tmp_path / name
    user.fails(INVALID, "--load-format safetensors", model=tmp_path / "link", wanted=WANT_CONFIG | NO_GGUF)
    user.fails(NOT_FOUND, "does not exist", model=f"{tmp_path}/c.gguf:Q8_0")
    assert hub.requests == []


def test_flags_and_hub_end_to_end(hub, tmp_path):
    """A folder has one model in safetensors and another in GGUF."""
    folder, other = MODELS["qwen3-tied"].write(tmp_path / "both"), MODELS["llama-tied"]
    convert(other).write(folder / "m-BF16.gguf", split_max_tensors=20)
    hub.publish({path.name: path.read_bytes() for path in folder.glob("*.gguf")} | CONFIG)

    def generate(model, *flags):
        flags += (
            "--prompt",
            "a",
            "--temperature",
            0,
            "--max-new-tokens",
            8,
            "--download-dir",
            tmp_path / "c",
        )
        return run(
            "generate", "--model-path", model, *flags, env={"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        )

    expected = generate(other.write(tmp_path / "original")).stdout
    assert expected.strip() and generate(folder).stdout not in ("", expected)
    assert generate(folder, "--load-format", "gguf").stdout == expected
    assert generate(folder, "--quantization", "gguf").stdout == expected
    assert generate(MODEL).stdout == expected
    assert generate(f"{MODEL}:bf16", "--load-format", "dummy").returncode == 0
    assert "no GGUF model" in failure(generate(tmp_path / "original", "--load-format", "gguf"))
    assert "--load-format safetensors" in failure(
        generate(min(folder.glob("*.gguf")), "--load-format", "safetensors")
    )
