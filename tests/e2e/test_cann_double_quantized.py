"""The CANN double's quantized operators against NumPy."""

import dataclasses

import numpy as np
from cann_kit import BF16, CODES, E2M1, E4M3, E8M0, F16, F32, I4, I8, I32, I64, U64, on_card, refused, rounded

MX_GROUPS = 4295032864
EXPERT_OF_ROW = [0, 0, 2, 2, 2]


def by_token(x):
    scales = abs(x).max(1).astype("f4") / np.float32(127)
    return np.rint(x.astype("f4") / scales[:, None]), scales


def by_block(x, dtype):
    blocks, largest = x.reshape(len(x), -1, 32), np.nanmax(CODES[dtype])
    scales = 2 ** (np.floor(np.log2(abs(blocks).max(2))) - np.floor(np.log2(largest)))
    return rounded((blocks / scales[..., None]).clip(-largest, largest), dtype).reshape(x.shape), scales


def scales_of(card, dtype, *shape):
    """Of few enough bits for every type. UINT64 holds a float's bits."""
    values = card.random.integers(16, 128, shape) / 8192
    tensor = card.tensor(dtype, values.astype("f4").view("u4") if dtype == U64 else values)
    return dataclasses.replace(tensor, values=values)


def packed(card, *shape):
    """INT4 values, described as INT32."""
    tensor = card.integers(I4, -8, 8, *shape)
    return dataclasses.replace(
        tensor, dtype=I32, shape=(*shape[:-1], shape[-1] // 8), storage=tensor.storage // 8
    )


def mx_operand(card, dtype, *shape):
    """Elements, scales, and what they stand for."""
    elements = card.normal(dtype, *shape)
    scales = card.tensor(E8M0, 2.0 ** card.random.integers(-3, 3, (*shape[:-1], shape[-1] // 64, 2)))
    return elements, scales, elements.values * scales.values.reshape(*shape[:-1], -1).repeat(32, -1)


def dense(
    card, x, weight, token_scale, scale, dtype, n, correction=None, bias=None, transposed=True, group=0
):
    out = card.empty(dtype, x.shape[0], n)
    card.launch(
        "QuantMatmulV5",
        x,
        weight,
        token_scale,
        scale,
        None,
        None,
        None,
        correction,
        bias,
        False,
        transposed,
        group,
        out,
    )
    return out


def grouped(card, x, weight, dtype, n, **tensors):
    names = ["bias", "scale", "offset", "antiquant_scale", "antiquant_offset", "token_scale"]
    lists = [[tensors[name]] if name in tensors else None for name in names]
    out, counts = card.empty(dtype, 5, n), card.tensor(I64, [2, 0, 3])
    card.launch(
        "GroupedMatmulV5",
        [x],
        [weight],
        *lists,
        counts,
        None,
        None,
        None,
        2,
        0,
        1,
        0,
        None,
        [out],
        None,
        None,
    )
    return out


def through_experts(x, weights):
    return np.einsum("mk,mkn->mn", np.asarray(x, "f8"), weights[EXPERT_OF_ROW])


@on_card()
def test_quantizing(card):
    x, out, scales = card.normal(BF16, 4, 48), card.empty(I8, 4, 48), card.empty(F32, 4)
    card.launch("DynamicQuant", x, None, out, scales)
    for tensor, wanted in zip((out, scales), by_token(x.values), strict=True):
        card.expect(tensor, wanted)

    scale, offset = card.tensor(BF16, np.arange(48) + 30), card.integers(BF16, -5, 5, 48)
    card.launch("AscendQuantV3", x, scale, offset, False, "round", I8, -1, out)
    card.expect(out, np.rint(x.values * scale.values + offset.values).clip(-128, 127))

    gate, up, half = x.values[:, :24], x.values[:, 24:], card.empty(I8, 4, 24)
    card.launch("DequantSwigluQuant", x, *[None] * 6, True, "dynamic", half, scales)
    for tensor, wanted in zip((half, scales), by_token(gate / (1 + np.exp(-gate)) * up), strict=True):
        card.expect(tensor, wanted)

    two, choices, places = x.view((2, 48)), card.tensor(I32, [[1, 2], [0, 1]]), card.empty(I32, 4)
    for name, attributes, counts in [
        ("MoeInitRoutingV3", [4, -1, 3, 0, 1, True, 1, (0, 3), 0], [card.empty(I64, 3)]),
        ("MoeInitRoutingQuantV2", [0, 0, 3, 0, 2, False, 1], [card.empty(I32, 3), None]),
    ]:
        out, scales = card.empty(I8, 4, 48), card.empty(F32, 4)
        card.launch(name, two, choices, None, None, *attributes, out, places, *counts, scales)
        for tensor, wanted in zip(
            (out, scales, counts[0]), (*by_token(x.values[[1, 0, 1, 0]]), [1, 2, 1]), strict=True
        ):
            card.expect(tensor, wanted)
    with refused(561003, "no kernel"):
        card.launch("DynamicMxQuant", x, -1, "rint", E4M3, 32, 0, out, scales)


@on_card()
def test_w8a8(card):
    x, weight, bias = (
        card.integers(I8, 100, 128, 5, 3001),
        card.integers(I8, 100, 128, 8, 3001),
        card.integers(I32, -9999, 9999, 8),
    )
    tokens, scale = scales_of(card, F32, 5), scales_of(card, F32, 8)
    sums = x.values.astype("i8") @ weight.values.T + bias.values
    card.expect(dense(card, x, weight, None, scale, I32, 8, bias=bias), sums)
    card.expect(
        dense(card, x, weight, tokens, scale, BF16, 8, bias=bias),
        sums * scale.values * tokens.values[:, None],
    )
    out, real_bias = card.empty(F16, 5, 8), card.tensor(F32, np.arange(8) * 100)
    card.launch("QuantMatmulV4", x, weight, scale, None, tokens, real_bias, False, True, out)
    card.expect(out, (sums - bias.values) * scale.values * tokens.values[:, None] + real_bias.values)

    with refused(161002, "no form with .* weight scale FLOAT, token scale NULL"):
        dense(card, x, weight, None, scale, F16, 8)
    fine, words = card.tensor(F32, np.full(8, 2**-12 * (1.5 + 2**-11))), card.empty(U64, 8)
    card.launch("TransQuantParamV2", fine, None, words)
    card.expect(words, np.full(8, 1 << 46 | 0x39C00000))
    card.expect(dense(card, x, weight, None, words, F16, 8, bias=bias), sums * 1.5 / 4096)

    x, weights, scale = (
        card.integers(I8, -128, 128, 5, 64),
        card.integers(I8, -128, 128, 3, 64, 16),
        scales_of(card, BF16, 3, 16),
    )
    wanted = through_experts(x.values, weights.values * scale.values[:, None]) * tokens.values[:, None]
    card.expect(grouped(card, x, weights, BF16, 16, scale=scale, token_scale=tokens), wanted)
    with refused(161002, "no form with .* weight scale FLOAT, .* out BF16"):
        grouped(card, x, weights, BF16, 16, scale=scales_of(card, F32, 3, 16), token_scale=tokens)


@on_card()
def test_w4a8_needs_its_correction(card):
    x, tokens = card.integers(I8, -128, 128, 5, 512), scales_of(card, F32, 5)
    weight, scale = packed(card, 3, 512, 16), scales_of(card, U64, 3, 2, 16)
    real = weight.values * scale.values.repeat(256, 1)
    correction, zeros = card.tensor(F32, 8 * real.sum(1)), card.tensor(F32, np.zeros((3, 16)))
    for bias, shift in [(correction, 0), (zeros, 8)]:
        scaled = (x.values.astype("f8") - shift) * tokens.values[:, None]
        card.expect(
            grouped(card, x, weight, BF16, 16, bias=bias, scale=scale, token_scale=tokens),
            through_experts(scaled, real),
        )
        operands = (x, weight.view((512, 2)), tokens.view((5, 1)), scale.view((2, 16)), F16, 16)
        card.expect(dense(card, *operands, bias.view((16,)), transposed=False, group=256), scaled @ real[0])
    with refused(161001, "yOffset is required"):
        dense(card, *operands, transposed=False, group=256)
    with refused(161002, "groupSize is 128, not 256"):
        dense(card, *operands, zeros.view((16,)), transposed=False, group=128)
    with refused(161002, r"scale is \[3, 4, 16\], not \[3, 2, 16\]"):
        grouped(
            card, x, weight, BF16, 16, bias=zeros, scale=scales_of(card, U64, 3, 4, 16), token_scale=tokens
        )


@on_card()
def test_quantized_weights_alone(card):
    x, out = card.normal(BF16, 5, 128), card.empty(BF16, 5, 16)
    weight, scale, offset = (
        packed(card, 3, 128, 16),
        scales_of(card, BF16, 3, 4, 16),
        card.integers(BF16, -2, 2, 3, 4, 16),
    )
    real = rounded((weight.values + offset.values.repeat(32, 1)) * scale.values.repeat(32, 1), BF16)
    card.expect(
        grouped(card, x, weight, BF16, 16, antiquant_scale=scale, antiquant_offset=offset),
        through_experts(x.values, real),
    )
    with refused(161001, "antiquantOffset is required"):
        grouped(card, x, weight, BF16, 16, antiquant_scale=scale)
    card.launch(
        "WeightQuantBatchMatmulV2",
        x,
        weight.view((128, 2)),
        scale.view((4, 16)),
        offset.view((4, 16)),
        None,
        None,
        None,
        32,
        out,
    )
    card.expect(out, x.values @ real[0])
    weight, bias = card.integers(I8, -128, 128, 16, 128), card.normal(F32, 16)
    card.launch(
        "WeightQuantBatchMatmulV2", x, weight.transposed(), scale.view((16,)), None, None, None, bias, 0, out
    )
    card.expect(out, x.values @ rounded(weight.values.T * scale.values[0, 0], BF16) + bias.values)
    with refused(161002, "antiquantGroupSize is 128, not from 32 to 127"):
        card.launch(
            "WeightQuantBatchMatmulV2",
            x,
            weight.transposed(),
            scale.view((1, 16)),
            None,
            None,
            None,
            bias,
            128,
            out,
        )


@on_card(E4M3, E2M1, chip="950")
def test_microscaling(card, dtype):
    x, out, scales = card.normal(BF16, 2, 96), card.empty(dtype, 2, 96), card.empty(E8M0, 2, 2, 2)
    elements, powers = by_block(x.values, dtype)
    powers = np.pad(powers, [(0, 0), (0, 1)], constant_values=2.0**-127)
    card.launch("DynamicMxQuant", x, -1, "rint", dtype, 32, 0, out, scales)
    card.expect(out, elements)
    card.expect(scales, powers.reshape(2, 2, 2))
    mode, scales = (3, card.empty(E8M0, 2, 4)) if dtype == E4M3 else (9, scales)
    attributes = (2, -1, 2, 0, 1, True, mode, (0, 2), 0)
    card.launch(
        "MoeInitRoutingV3",
        x,
        card.tensor(I32, [[1], [0]]),
        None,
        None,
        *attributes,
        out,
        card.empty(I32, 2),
        card.empty(I64, 2),
        scales,
    )
    card.expect(out, elements[::-1])
    card.expect(scales, powers[::-1].reshape(scales.shape))

    x, tokens, real_x = mx_operand(card, dtype, 5, 128)
    weight, scale, real = mx_operand(card, dtype, 3, 6, 128)
    card.expect(
        dense(card, x, weight.view((6, 128)), tokens, scale.view((6, 2, 2)), F32, 6, group=MX_GROUPS),
        real_x @ real[0].T,
    )
    strided = scale.view((3, 2, 6, 2), (24, 2, 4, 1))
    out = grouped(card, x, weight.transposed(), F32, 6, scale=strided, token_scale=tokens)
    card.expect(out, through_experts(real_x, real.swapaxes(1, 2)))
    with refused(161002, "scale must be transposed if weight is"):
        grouped(card, x, weight.transposed(), F32, 6, scale=scale.view((3, 2, 6, 2)), token_scale=tokens)


@on_card(chip="950")
def test_fp8_in_blocks(card):
    x, tokens = card.normal(E4M3, 5, 200), scales_of(card, F32, 5, 2)
    weight, scale = (
        card.tensor(E4M3, card.random.integers(-8, 8, (3, 200, 130)) / 4),
        scales_of(card, F32, 3, 2, 2),
    )
    real_x = x.values * tokens.values.repeat(128, 1)[:, :200]
    real = weight.values * scale.values.repeat(128, 1).repeat(128, 2)[:, :200, :130]
    card.expect(
        grouped(card, x, weight, F32, 130, scale=scale, token_scale=tokens), through_experts(real_x, real)
    )
    out = dense(
        card,
        x,
        weight.view((200, 130)),
        tokens,
        scale.view((2, 2)),
        F32,
        130,
        transposed=False,
        group=4303356032,
    )
    card.expect(out, real_x @ real[0])
