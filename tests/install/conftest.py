import pytest
from harness import UPDRAFT
from install_kit import GREEDY, PROMPT, call
from tiny_models import MODELS


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return MODELS["qwen3_moe-normed"].write(tmp_path_factory.mktemp("model") / "café au lait")


@pytest.fixture(scope="session")
def text(model):
    """What the checkout's own build makes of the prompt, which every installed copy must repeat."""
    text = call(UPDRAFT, "generate", model, "--prompt", PROMPT, *GREEDY)
    assert len(set(text)) > 3
    return text


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
