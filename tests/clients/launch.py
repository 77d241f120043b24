"""Runs one of SGLang's clients without PyTorch: python launch.py MODULE [ARGUMENT...]"""

import runpy
import sys
from unittest import mock

# The clients import these, which need PyTorch or a data set, but use nothing of them here.
ABSENT = [
    "datasets",
    "sglang.srt.disaggregation.utils",
    "sglang.srt.utils.common",
    "sglang.srt.utils.hf_transformers_patches",
]


def stand_in_for_pytorch():
    sys.modules.update({name: mock.MagicMock(__spec__=None) for name in ABSENT})


if __name__ == "__main__":
    stand_in_for_pytorch()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
