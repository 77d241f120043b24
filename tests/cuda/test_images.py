"""Image encoders on an NVIDIA card, from the image's file to logprobs."""

import re

import pytest

pytest.importorskip("PIL")

from card_kit import BOUND
from test_models import on_cuda
from test_vision_accuracy import gaps
from tiny_pictures import CASES
from tiny_vision import MODELS


@pytest.mark.parametrize("name", CASES)
def test_from_image_files_to_logprobs(tmp_path, name):
    with on_cuda(
        MODELS[CASES[name].model].write(tmp_path), sizes=("--max-total-tokens", 8192, "--threads", 1)
    ) as server:
        assert re.search(r"loaded the image encoder .* on cuda", server.log())
        assert gaps(server, name).mean() <= BOUND
