import os
import pathlib

import huggingface_hub
import pytest
from harness import SMOLLM2

# The clients would otherwise send loopback traffic to a proxy that the environment names.
for name in ["no_proxy", "NO_PROXY"]:
    os.environ[name] = ",".join(filter(None, ["127.0.0.1", os.environ.get(name)]))


@pytest.fixture(scope="session")
def tokenizer_folder():
    try:
        folder = huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=["*config.json", "tokenizer.json"])
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {error}")
    return pathlib.Path(folder)
