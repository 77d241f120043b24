"""Random layers of experts, and SGLang's formulas for them in float64."""

import math

import ml_dtypes
import numpy as np
from updraft import ops

EXPERTS, HIDDEN, INNER, TOP_K = 5, 83, 38, 3
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)


def config(**fields):
    return ops.MoeRunnerConfig(**{"inplace": False} | fields)


def normal(rng, *shape, dtype=np.float32, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def float_weights(rng, dtype=np.float32, sides=2, hidden=HIDDEN, inner=INNER):
    return (
        normal(rng, EXPERTS, sides * inner, hidden, dtype=dtype, scale=2 * hidden**-0.5),
        normal(rng, EXPERTS, hidden, inner, dtype=dtype, scale=inner**-0.5),
    )


def routes(rng, tokens):
    """Some ids are -1."""
    ids = np.argsort(rng.random((tokens, EXPERTS + 1)))[:, :TOP_K] - 1
    return rng.random((tokens, TOP_K), np.float32), ids


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def halves(formula):
    return lambda x: formula(*np.split(x, 2))


def alternating(formula):
    return lambda x: formula(x[::2], x[1::2])


def swiglu(gate, up):
    return gate * sigmoid(gate) * up


def terms(x, w1, w2, topk, activate=None, b1=None, b2=None, on_input=False, round_input=lambda row: row):
    """[tokens, top_k, hidden], before the weights unless they are on the input."""
    x, w1, w2 = (np.asarray(array, np.float64) for array in (x, w1, w2))
    out = np.zeros((*topk[1].shape, x.shape[1]))
    for (token, choice), expert in np.ndenumerate(topk[1]):
        if expert < 0:
            continue
        sums = w1[expert] @ round_input(x[token]) + (0 if b1 is None else b1[expert].astype(np.float64))
        gated = (activate or halves(swiglu))(sums * (topk[0][token, choice] if on_input else 1))
        out[token, choice] = w2[expert] @ round_input(gated) + (
            0 if b2 is None else b2[expert].astype(np.float64)
        )
    return out


def expected(x, w1, w2, topk, *arguments, **named):
    return (terms(x, w1, w2, topk, *arguments, **named) * topk[0][..., None]).sum(1)


def error_of(result, wanted):
    """Relative to the size of a usual value."""
    assert result.shape == wanted.shape
    return np.sqrt(np.mean((np.asarray(result, np.float64) - wanted) ** 2) / np.mean(wanted**2))


def both_ways(x, w1, w2, topk, runner, **arguments):
    """The result, which must have the same bits from packed weights."""
    plain = ops.fused_experts(x, w1, w2, topk, runner, **arguments)
    packed = ops.fused_experts(x, ops.pack_experts(w1, w2, runner, **arguments), None, topk)
    assert plain.tobytes() == packed.tobytes()
    return plain


# ---- Quantized weights ----


def pair_up(nibbles, axis):
    padding = [(0, size % 2 * (i == axis)) for i, size in enumerate(nibbles.shape)]
    padded = np.moveaxis(np.pad(nibbles, padding), axis, 0)
    return np.ascontiguousarray(np.moveaxis(padded[::2] | padded[1::2] << 4, 0, axis))


def quantized_matrix(rng, shape, codes, block, scale_dtype, zero_points):
    """The stored codes, scales and zero points, and the weights that they stand for."""
    block = [size or whole for size, whole in zip(block, shape[1:], strict=True)]
    grid = (shape[0], -(-shape[1] // block[0]), -(-shape[2] // block[1]))

    def spread(array):
        return array.astype(np.float64).repeat(block[0], 1).repeat(block[1], 2)[:, : shape[1], : shape[2]]

    zeros = None
    if codes == "int8":
        levels = stored = rng.integers(-128, 128, shape, np.int8)
    elif codes == "e4m3":
        levels = stored = normal(rng, *shape, dtype=ml_dtypes.float8_e4m3fn, scale=50)
    else:
        count = 256 if codes == "uint8" else 16
        stored = rng.integers(0, count, shape, np.uint8)
        zeros = rng.integers(0, count, grid, np.uint8) if zero_points else None
        levels = E2M1[stored] if codes == "e2m1" else stored - (spread(zeros) if zero_points else count / 2)
        if count == 16:
            stored, zeros = pair_up(stored, 2), pair_up(zeros, 1) if zero_points else None
    levels = levels.astype(np.float64)
    scales = (rng.uniform(0.5, 2, grid) / levels.std() / math.sqrt(shape[2])).astype(scale_dtype)
    return stored, scales, zeros, levels * spread(scales)


def quantized_weights(
    rng, codes, block, scale_dtype=np.float32, zero_points=False, hidden=HIDDEN, inner=INNER
):
    """The stored pair, the arguments that go with it, and the pair that it stands for."""
    first, second = (
        quantized_matrix(rng, shape, codes, block, scale_dtype, zero_points)
        for shape in ((EXPERTS, 2 * inner, hidden), (EXPERTS, hidden, inner))
    )
    arguments = {"w1_scale": first[1], "w2_scale": second[1], "w1_zp": first[2], "w2_zp": second[2]}
    return (first[0], second[0]), arguments, (first[3], second[3])


def round_to_int8(row):
    scale = np.abs(row).max() / 127
    return np.rint(row / scale) * scale


def round_to_mxfp8(row):
    blocks = np.split(row, range(32, len(row), 32))
    scales = [2 ** np.ceil(np.log2(np.abs(block).max() / 448)) for block in blocks]
    return np.concatenate(
        [
            (block / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale
            for block, scale in zip(blocks, scales, strict=True)
        ]
    )
