"""Image encoders on the Ascend back end, through the double."""

import pytest
from ascend_kit import double
from harness import run

ENCODER_CASES = ("layer_norm", "gelu", "place_rows", "rotate_patches", "attend_patches")


@pytest.mark.parametrize(
    ("card", "used", "unused"),
    [
        ({"chip": "950"}, "aclnnFusedInferAttentionScoreV5 aclnnLayerNorm", "aclnnSoftmax"),
        ({"hide": "starred"}, "aclnnFusedInferAttentionScoreV3 aclnnLayerNorm", "aclnnSoftmax"),
        (
            {"hide": "starred,aclnnFusedInferAttentionScoreV3,aclnnLayerNorm"},
            "aclnnSoftmax aclnnRmsNorm",
            "aclnnLayerNorm",
        ),
    ],
    ids=["950", "old release", "composed"],
)
def test_operations_agree_with_the_cpu(card, used, unused):
    result = run("doctor", "--device", "npu", "--dtype", "float16", "--threads", 1, env=double(**card))
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith(ENCODER_CASES)]
    assert len(rows) >= 7 and all("ok" in row for row in rows), result.stdout
    operators = {word for row in rows for word in row}
    assert set(used.split()) <= operators and unused not in operators
