import functools
import pathlib
import signal

import huggingface_hub
import pytest
from harness import SMOLLM2

# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def _download(model, patterns):
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns)))
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        return error


@pytest.fixture(scope="session")
def hub_folder():
    """Downloads some of a model's files with Hugging Face's own client, or skips the test."""

    def download(model, *patterns):
        result = _download(model, patterns)
        if isinstance(result, Exception):
            pytest.skip(f"{model} cannot be downloaded: {result}")
        return result

    return download


@pytest.fixture(scope="session")
def smollm2(hub_folder):
    """The folder of the real model."""
    return hub_folder(
        SMOLLM2, "*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"
    )
