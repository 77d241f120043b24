"""fused_experts on NumPy arrays."""

import concurrent.futures
import copy
import gc
import os
import pathlib
import signal
import subprocess
import sys
import threading
import tracemalloc
import types

import ml_dtypes
import numpy as np
import ops_kit as kit
import pytest
from ops_kit import EXPERTS, HIDDEN, INNER, TOP_K, alternating, both_ways, config, error_of, halves, sigmoid
from updraft import InvalidArgumentError, UnsupportedError, ops

BF16, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu
EXACT = 2e-6  # float32's rounding, over sums of this length


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(params=["portable", None])
def level(request):
    ops.configure(threads=3, cpu_level=request.param)
    yield
    ops.configure()


def oai(gate, up, limit=1.5):
    gate = np.minimum(gate, limit)
    return gate * sigmoid(1.702 * gate) * (up.clip(-limit, limit) + 1)


OAI = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 1.5}
ACTIVATIONS = [
    ({}, halves(kit.swiglu)),
    ({"activation": "silu_rounded"}, halves(kit.swiglu)),
    (OAI, alternating(oai)),
    (OAI | {"gate_up_interleaved": False, "gemm1_beta": 1.0}, halves(oai)),
    ({"gemm1_clamp_limit": 1.5}, halves(lambda g, u: np.minimum(g * sigmoid(g), 1.5) * u.clip(-1.5, 1.5))),
    ({"swiglu_limit": 1.5}, halves(lambda g, u: kit.swiglu(np.minimum(g, 1.5), u.clip(-1.5, 1.5)))),
    ({"activation": "situ"}, halves(lambda g, u: 4 * np.tanh(g / 4) * sigmoid(g) * u)),
    (
        {"activation": "situ", "gemm1_alpha": 2, "gemm1_clamp_limit": 3},
        halves(lambda g, u: 2 * np.tanh(g / 2) * sigmoid(g) * 3 * np.tanh(u / 3)),
    ),
    ({"activation": "gelu"}, halves(lambda g, u: kit.gelu(g) * u)),
    (
        {"activation": "gelu_tanh"},
        halves(lambda g, u: g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) / 2 * u),
    ),
    ({"is_gated": False}, lambda x: x * sigmoid(x)),
    ({"activation": "gelu", "is_gated": False}, kit.gelu),
    ({"activation": "relu2", "is_gated": False}, lambda x: np.maximum(x, 0) ** 2),
]


@pytest.mark.parametrize(("fields", "formula"), ACTIVATIONS)
def test_every_activation(rng, level, fields, formula):
    w1, w2 = kit.float_weights(rng, sides=2 if fields.get("is_gated", True) else 1)
    biases = {"b1": kit.normal(rng, *w1.shape[:2]), "b2": kit.normal(rng, *w2.shape[:2])}
    x, topk = kit.normal(rng, 9, HIDDEN), kit.routes(rng, 9)
    result = both_ways(x, w1, w2, topk, config(**fields), **biases)
    assert error_of(result, kit.expected(x, w1, w2, topk, formula, **biases)) < EXACT


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize(("hidden", "inner"), [(1, 1), (7, 65), (96, 32), (HIDDEN, INNER)])
def test_types_and_widths_with_the_same_bits_in_any_batch(rng, level, dtype, hidden, inner):
    w1, w2 = kit.float_weights(rng, dtype, hidden=hidden, inner=inner)
    biases = {"b1": kit.normal(rng, *w1.shape[:2], dtype=dtype), "b2": kit.normal(rng, *w2.shape[:2])}
    x, topk = kit.normal(rng, 40, hidden, dtype=dtype), kit.routes(rng, 40)
    result = both_ways(x, w1, w2, topk, config(), **biases)
    assert result.dtype == dtype
    assert error_of(result, kit.expected(x, w1, w2, topk, **biases)) < max(EXACT, ml_dtypes.finfo(dtype).eps)
    for count in (0, 1, 3, 6):
        part = ops.fused_experts(x[:count], w1, w2, (topk[0][:count], topk[1][:count]), config(), **biases)
        assert part.tobytes() == result[:count].tobytes()


def test_uint16_stands_for_bfloat16(rng):
    arrays = kit.normal(rng, 4, HIDDEN, dtype=BF16), *kit.float_weights(rng, BF16)
    topk = kit.routes(rng, 4)
    bits = ops.fused_experts(*(array.view(np.uint16) for array in arrays), topk, config())
    assert bits.dtype == np.uint16
    assert bits.tobytes() == ops.fused_experts(*arrays, topk, config()).tobytes()


# Inputs that are left free may be rounded to int8 in short runs. Where the scheme rounds them, the formula
# does too, and only a value that falls on the other side of a tie differs.
FREE, ROUNDED = (lambda row: row, 0.02), 0.002
INT8, MXFP8 = (kit.round_to_int8, ROUNDED), (kit.round_to_mxfp8, ROUNDED)
FORMATS = [
    ({"use_int8_w8a8": True, "per_channel_quant": True}, ("int8", (1, 0)), INT8),
    ({"use_int8_w8a8": True, "block_shape": [16, 32]}, ("int8", (16, 32)), FREE),
    ({"use_int8_w8a16": True}, ("int8", (1, 0), BF16), FREE),
    ({"use_int8_w8a16": True, "block_shape": [0, 32]}, ("uint8", (1, 32), np.float16), FREE),
    ({"use_int8_w8a16": True, "block_shape": [0, 20]}, ("uint8", (1, 20), np.float16, True), FREE),
    ({"use_int4_w4a16": True, "block_shape": [0, 32]}, ("uint4", (1, 32), BF16), FREE),
    ({"use_int4_w4a16": True, "block_shape": [0, 16]}, ("uint4", (1, 16), np.float16, True), FREE),
    ({"use_int4_w4a16": True, "block_shape": [0, -1]}, ("uint4", (1, 0)), FREE),
    ({"use_int4_w4a8": True, "block_shape": [0, 32]}, ("uint4", (1, 32), np.float32, True), INT8),
    ({"use_fp8_w8a8": True}, ("e4m3", (0, 0)), (FREE[0], EXACT)),
    ({"use_fp8_w8a8": True, "per_channel_quant": True}, ("e4m3", (1, 0)), (FREE[0], EXACT)),
    ({"use_fp8_w8a8": True, "block_shape": [16, 32]}, ("e4m3", (16, 32)), (FREE[0], EXACT)),
    ({"use_fp8_w8a8": True, "block_shape": [1, 32]}, ("e4m3", (1, 32), E8M0), MXFP8),
    ({"use_mxfp4_w4a16": True}, ("e2m1", (1, 32), E8M0), FREE),
    ({"use_mxfp4_w4a8": True}, ("e2m1", (1, 32), E8M0), MXFP8),
]


@pytest.mark.parametrize(("switches", "recipe", "inputs"), FORMATS)
@pytest.mark.parametrize(("fields", "formula"), [ACTIVATIONS[0], ACTIVATIONS[2], ACTIVATIONS[8]])
def test_every_format(rng, level, switches, recipe, inputs, fields, formula):
    stored, arguments, weights = kit.quantized_weights(rng, *recipe)
    biases = {
        "b1": kit.normal(rng, EXPERTS, 2 * INNER, dtype=BF16),
        "b2": kit.normal(rng, EXPERTS, HIDDEN, dtype=BF16, scale=0.1),
    }
    x, topk = kit.normal(rng, 17, HIDDEN), kit.routes(rng, 17)
    result = both_ways(x, *stored, topk, config(**fields), **switches, **arguments, **biases)
    assert (
        error_of(result, kit.expected(x, *weights, topk, formula, round_input=inputs[0], **biases))
        < inputs[1]
    )


def test_scales_may_lack_axes_or_be_strided_and_fp8_may_be_bytes(rng):
    (w1, w2), arguments, _ = kit.quantized_weights(rng, "e4m3", (1, 0))
    x, topk = kit.normal(rng, 2, HIDDEN), kit.routes(rng, 2)
    switches = {"use_fp8_w8a8": True, "per_channel_quant": True}
    usual = ops.fused_experts(x, w1, w2, topk, config(), **switches, **arguments)
    scales = {name: np.asfortranarray(arguments[name][..., 0]) for name in ("w1_scale", "w2_scale")}
    other = ops.fused_experts(x, w1.view(np.uint8), w2.view(np.uint8), topk, config(), **switches, **scales)
    assert usual.tobytes() == other.tobytes()


@pytest.mark.parametrize("tokens", [5, 1400])  # the second takes two slices
def test_the_choices_of_the_config(rng, tokens):
    w1, w2 = kit.float_weights(rng, hidden=9, inner=4)
    x, topk, b2 = kit.normal(rng, tokens, 9), kit.routes(rng, tokens), kit.normal(rng, EXPERTS, 9)
    terms = kit.terms(x, w1, w2, topk, b2=b2)
    weighted, on_input = terms * topk[0][..., None], kit.terms(x, w1, w2, topk, b2=b2, on_input=True)
    for fields, wanted in [
        ({"routed_scaling_factor": 2.5}, 2.5 * weighted.sum(1)),
        ({"apply_router_weight_on_input": True, "routed_scaling_factor": 2}, 2 * on_input.sum(1)),
        ({"no_combine": True, "routed_scaling_factor": 2}, terms),
        ({"no_combine": True, "no_combine_keep_router_weight": True}, weighted),
        ({"no_combine": True, "apply_router_weight_on_input": True}, on_input),
    ]:
        assert error_of(both_ways(x, w1, w2, topk, config(**fields), b2=b2), wanted) < EXACT
    result = both_ways(x, w1, w2, topk, config(), fuse_swiglu_interleaved=True)
    assert error_of(result, kit.expected(x, w1, w2, topk, alternating(kit.swiglu))) < EXACT


def test_it_works_in_place_by_default_and_copies_nothing(rng):
    w1, w2 = kit.float_weights(rng, BF16, hidden=512, inner=2)
    x, topk = kit.normal(rng, 2000, 512, dtype=BF16), kit.routes(rng, 2000)
    wanted = ops.fused_experts(x, w1, w2, topk, config())
    older_config = types.SimpleNamespace(activation="silu", inplace=True, num_experts=EXPERTS)
    for runner in (None, older_config):
        values = x.copy()
        tracemalloc.start()
        result = ops.fused_experts(values, w1, w2, (*topk, None), runner)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert result is values and values.tobytes() == wanted.tobytes()
        assert peak < x.nbytes / 10


def test_plain_weights_are_read_at_each_call_and_packed_ones_once(rng):
    stored, arguments, _ = kit.quantized_weights(rng, "uint4", (1, 0), zero_points=True)
    arguments |= {"b1": kit.normal(rng, EXPERTS, 2 * INNER), "b2": kit.normal(rng, EXPERTS, HIDDEN)}
    x, topk = kit.normal(rng, 6, HIDDEN), kit.routes(rng, 6)
    packed = ops.pack_experts(*stored, config(), use_int4_w4a16=True, **arguments)
    results = [both_ways(x, *stored, topk, config(), use_int4_w4a16=True, **arguments).tobytes()]
    for array in (*stored, *arguments.values()):
        array[:] = array[::-1].copy()
        results.append(both_ways(x, *stored, topk, config(), use_int4_w4a16=True, **arguments).tobytes())
    assert len(set(results)) == len(results)
    assert ops.fused_experts(x, packed, None, topk).tobytes() == results[0]


# ---- Refusals ----


def misaligned(array):
    return np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)


def read_only(array):
    return np.broadcast_to(array, array.shape)


def with_value(array, value):
    changed = array.copy()
    changed.flat[-1] = value
    return changed


def call_with(rng, fields=None, **changes):
    """In place, with each change made to that argument. Nothing may have been written if it raises."""
    w1, w2 = kit.float_weights(rng)
    weights, ids = kit.routes(rng, 4)
    x = kit.normal(rng, 4, HIDDEN)
    call = {"hidden_states": x, "w1": w1, "w2": w2, "topk_weights": weights, "topk_ids": ids}
    call |= {name: change(call) if callable(change) else change for name, change in changes.items()}
    before, topk = x.copy(), (call.pop("topk_weights"), call.pop("topk_ids"))
    try:
        ops.fused_experts(
            **{"topk_output": topk, "moe_runner_config": ops.MoeRunnerConfig(**fields or {})} | call
        )
    finally:
        assert np.array_equal(x, before)


@pytest.mark.parametrize(
    ("name", "change", "kind", "words"),
    [
        ("hidden_states", np.ndarray.tolist, TypeError, "NumPy array or a PyTorch tensor, not list"),
        ("hidden_states", np.ma.masked_array, TypeError, "not MaskedArray"),
        ("hidden_states", lambda x: x.astype(np.float64), TypeError, "is float64"),
        ("hidden_states", lambda x: x.astype(">f4"), TypeError, "is >f4"),
        (
            "hidden_states",
            lambda x: x[:, 1:].copy(),
            ValueError,
            r"has shape \[4, 82\], but must have \[tokens, 83",
        ),
        ("hidden_states", lambda x: x[0], ValueError, "has shape"),
        ("hidden_states", np.asfortranarray, ValueError, "contiguous"),
        ("hidden_states", lambda x: x[::-1], ValueError, "contiguous"),
        ("hidden_states", misaligned, ValueError, "not aligned"),
        ("hidden_states", read_only, ValueError, "read-only"),
        ("w1", lambda w: w.astype(np.int8), TypeError, "is int8"),
        ("w1", lambda w: w[:, 1:].copy(), ValueError, "half each"),
        ("w1", lambda w: w[:, 2:].copy(), ValueError, "they must have"),
        ("w1", lambda w: np.broadcast_to(w[0], w.shape), ValueError, "contiguous"),
        ("w2", lambda w: w.astype(np.float16), TypeError, "must be float32"),
        ("w2", lambda w: w[1:], ValueError, "has shape"),
        ("w2", lambda w: None, TypeError, "not NoneType"),
        ("topk_ids", lambda ids: with_value(ids, EXPERTS), ValueError, "holds 5 for token 3"),
        ("topk_ids", lambda ids: with_value(ids, -2), ValueError, "holds -2"),
        ("topk_ids", lambda ids: with_value(ids, 2**32), ValueError, "out of range"),
        ("topk_ids", lambda ids: ids.astype(np.float32), TypeError, "int32 or int64"),
        ("topk_ids", lambda ids: ids[1:], ValueError, "has shape"),
        ("topk_weights", lambda weights: weights[:, 1:], ValueError, "has shape"),
    ],
)
def test_a_bad_array_is_refused_by_name(rng, name, change, kind, words):
    with pytest.raises(kind, match=f"{name}.*{words}"):
        call_with(rng, **{name: lambda call: change(call[name])})


ONES = np.ones((EXPERTS, 2 * INNER), np.float32)


@pytest.mark.parametrize(
    ("fields", "changes", "kind", "words"),
    [
        ({"activation": "relu"}, {}, UnsupportedError, "activation is 'relu'"),
        ({"activation": "gelu", "gemm1_alpha": 1.0}, {}, ValueError, "does not take gemm1_alpha"),
        ({"swiglu_limit": 10, "gemm1_clamp_limit": 7}, {}, ValueError, "with swiglu_limit"),
        ({"gemm1_clamp_limit": 0}, {}, ValueError, "gemm1_clamp_limit is 0"),
        (OAI | {"gemm1_beta": 0.5}, {}, UnsupportedError, "gemm1_beta"),
        ({"routed_scaling_factor": 1e39}, {}, ValueError, "routed_scaling_factor"),
        ({"routed_scaling_factor": "2"}, {}, TypeError, "routed_scaling_factor"),
        ({"inplace": None}, {}, TypeError, "inplace"),
        ({"no_combine": True}, {}, ValueError, "inplace=False"),
        ({"apply_router_weight_on_input": True}, {"b1": ONES}, UnsupportedError, "b1"),
        (OAI, {"fuse_swiglu_interleaved": True}, ValueError, "fuse_swiglu_interleaved"),
        ({}, {"b2": ONES}, ValueError, "b2 has shape"),
        ({}, {"w1_scale": ONES}, ValueError, "w1_scale does not go with float weights"),
        ({}, {"block_shape": [1, 32]}, ValueError, "block_shape"),
        ({}, {"use_int8_w8a8": True, "a1_scale": ONES}, ValueError, "a1_scale does not go with use_int8"),
        ({}, {"use_int8_w8a8": True, "use_fp8_w8a8": True}, ValueError, "both set"),
        ({}, {"use_int8_w8a8": True}, TypeError, "w1 is float32, but must be int8"),
        ({}, {"topk_output": ONES}, TypeError, "topk_output"),
        ({}, {"moe_runner_config": ONES}, TypeError, "moe_runner_config"),
        ({}, {"hidden_states": lambda call: call["w1"][0, :4]}, ValueError, "hidden_states overlaps w1"),
        (
            {},
            {"topk_weights": lambda call: call["hidden_states"][:, :TOP_K]},
            ValueError,
            "overlaps topk_weights",
        ),
        ({}, {"topk_output": (np.ones((4, 0), np.float32), np.ones((4, 0), int))}, ValueError, "top_k is 0"),
    ],
)
def test_a_bad_argument_is_refused_by_name(rng, fields, changes, kind, words):
    with pytest.raises(kind, match=words):
        call_with(rng, fields, **changes)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("w1_scale", lambda scales: scales[:, :, 1:], "w1_scale has shape"),
        ("w2_scale", lambda scales: scales[:, :, 0], "w2_scale has shape"),
        ("w2_scale", lambda scales: None, "w2_scale must be"),
        ("w1_zp", lambda zeros: zeros.repeat(2, 1), "w1_zp has shape"),
        ("w2_zp", lambda zeros: zeros.view(np.int8), "w2_zp is int8"),
        ("block_shape", lambda _: [0, 16], "w1_scale has shape"),
        ("block_shape", lambda _: [2, 32], "block_shape is"),
        ("block_shape", lambda _: [32], "block_shape must be"),
        ("w1_scale", lambda scales: with_value(scales, np.inf), "an infinity in row 75 of matrix 4"),
    ],
)
def test_bad_scales_are_refused_both_ways(rng, name, change, words):
    stored, arguments, _ = kit.quantized_weights(rng, "uint4", (1, 32), zero_points=True)
    arguments |= {"use_int4_w4a16": True, "block_shape": [0, 32]}
    bad = arguments | {name: change(arguments[name])}
    x, topk = kit.normal(rng, 20, HIDDEN), kit.routes(rng, 20)
    with pytest.raises((TypeError, InvalidArgumentError), match=words):
        ops.fused_experts(x, *stored, topk, **bad)
    with pytest.raises((TypeError, InvalidArgumentError), match=words):
        ops.pack_experts(*stored, **bad)
    assert np.isfinite(both_ways(x, *stored, topk, config(), **arguments)).all()


def test_nans(rng):
    (w1, w2), arguments, _ = kit.quantized_weights(rng, "e4m3", (0, 0))
    x, topk = kit.normal(rng, 20, HIDDEN), kit.routes(rng, 20)
    with pytest.raises(ValueError, match="w2 holds a NaN"):
        ops.fused_experts(x, w1, with_value(w2, np.nan), topk, use_fp8_w8a8=True, **arguments)
    w1, w2 = kit.float_weights(rng)
    result = ops.fused_experts(x, w1, with_value(w2, np.nan), topk)
    assert np.array_equal(np.isnan(result).any(1), (topk[1] == EXPERTS - 1).any(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize(
    ("name", "called", "value"),
    [("w1", "w13", np.inf), ("w2", "w2", np.nan), ("b1", "w13_bias", np.nan), ("b2", "w2_bias", -np.inf)],
)
def test_packing_says_where_a_float_is_not_finite(rng, dtype, name, called, value):
    shapes = {"w1": (2 * INNER, HIDDEN), "w2": (HIDDEN, INNER), "b1": (2 * INNER,), "b2": (HIDDEN,)}
    arrays = {key: kit.normal(rng, EXPERTS, *shape, dtype=dtype) for key, shape in shapes.items()}
    arrays[name][2, 5, ...].flat[-1] = value
    words = f"^{called} holds a NaN or an infinity in row 5 of matrix 2, but must be finite to be packed$"
    with pytest.raises(InvalidArgumentError, match=words):
        ops.pack_experts(**arrays)
    x, topk = kit.normal(rng, 20, HIDDEN, dtype=dtype), kit.routes(rng, 20)
    result = ops.fused_experts(x, topk_output=topk, **arrays).astype(np.float32)
    assert np.isfinite(result[(topk[1] != 2).all(1)]).all()


def test_packed_experts_refuse_what_they_cannot_apply(rng):
    w1, w2 = kit.float_weights(rng)
    x, topk, packed = kit.normal(rng, 2, HIDDEN), kit.routes(rng, 2), ops.pack_experts(w1, w2)
    for arguments, words in [
        ((w2, topk), "w2 is set"),
        ((None, topk, None, ONES), "b1 is set"),
        ((None, topk, config(activation="gelu")), "another activation"),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.fused_experts(x, packed, *arguments)
    with pytest.raises(TypeError, match="no argument 'w3'"):
        ops.pack_experts(w1, w2, w3=w1)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(packed)


# ---- Threads, processes and memory ----


def test_packed_experts_outlive_a_change_of_threads_but_not_of_level(rng):
    x, topk = kit.normal(rng, 30, HIDDEN), kit.routes(rng, 30)
    packed = ops.pack_experts(*kit.float_weights(rng, BF16), config())
    wanted = ops.fused_experts(x, packed, None, topk)
    try:
        for threads in (1, 5):
            ops.configure(threads)
            assert ops.fused_experts(x, packed, None, topk).tobytes() == wanted.tobytes()
        with pytest.raises(ValueError, match="threads"):
            ops.configure(-1)
        ops.configure(cpu_level="portable")
        with pytest.raises(ValueError, match="these threads use portable; pack them again"):
            ops.fused_experts(x, packed, None, topk)
    finally:
        ops.configure()


def make_job(rng, inner):
    """A function that says whether a layer still gives its first result, packed and not."""
    weights, topk = kit.float_weights(rng, inner=inner), kit.routes(rng, 8)
    x, packed = kit.normal(rng, 8, HIDDEN), ops.pack_experts(*weights)
    wanted = ops.fused_experts(x, *weights, topk, config())
    return lambda: all(
        np.array_equal(ops.fused_experts(x, *pair, topk, config()), wanted)
        for pair in (weights, (packed, None))
    )


def test_threads_may_call_at_once(rng):
    jobs = [make_job(rng, inner) for inner in (8, 8, 8, 9, 10, 11, 12, 13)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda job: job(), jobs * 20))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_may_call_while_its_parent_was_in_a_call(rng):
    job, stop = make_job(rng, 300), threading.Event()
    busy = threading.Thread(target=lambda: [job() for _ in iter(stop.is_set, True)])
    busy.start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(60)
                    os._exit(0 if job() else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        busy.join()


def test_a_call_lets_other_threads_run(rng):
    """With a switch interval this long, the other thread runs only if the call itself gives way."""
    weights, topk = kit.float_weights(rng, hidden=256, inner=256), kit.routes(rng, 500)
    x, calling, seen = kit.normal(rng, 500, 256), [], []
    gate, interval = threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=lambda: gate.wait() and seen.extend(calling))
    other.start()
    sys.setswitchinterval(1000)
    try:
        gate.set()
        calling.append(True)
        for _ in range(500):
            if not seen:
                ops.fused_experts(x, *weights, topk, config())
        calling.clear()
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert seen


def mapped_bytes():
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")


def test_packed_weights_and_workspaces_are_freed(rng):
    weights, x, topk = kit.float_weights(rng), kit.normal(rng, 1, HIDDEN), kit.routes(rng, 1)

    def churn(limits):
        for limit in limits:
            both_ways(x, *weights, topk, config(swiglu_limit=limit))
        return mapped_bytes()

    before = churn(range(1, 9))
    assert churn(range(9, 49)) - before < 40 << 20  # each layer and each workspace maps several megabytes


def test_pytorch_is_not_imported():
    program = """
import sys, numpy as np
class Spy:
    def find_spec(self, name, *rest):
        assert name != "torch"
sys.meta_path.insert(0, Spy())
from updraft import ops
ops.top_k_renorm_prob(np.ones((1, 2), np.float32), 1)
"""
    folder = pathlib.Path(ops.__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": str(folder)})
