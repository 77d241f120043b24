"""The kernels other than fused_experts, on NumPy arrays. tests/unit/ holds the trees' kernels to more."""

import ml_dtypes
import numpy as np
import pytest
from ops_kit import error_of, normal
from updraft import ops


@pytest.fixture
def rng():
    return np.random.default_rng(11)


def assert_refused(function, call, changes, words):
    call = call | {name: change(call) if callable(change) else change for name, change in changes.items()}
    before = {name: value.copy() for name, value in call.items() if isinstance(value, np.ndarray)}
    with pytest.raises((TypeError, ValueError), match=words):
        function(**call)
    assert all(call[name].tobytes() == value.tobytes() for name, value in before.items())


def frozen(name):
    return {name: lambda call: np.broadcast_to(call[name], call[name].shape)}


# ---- split_qkv_rmsnorm_rope ----


def qkv_call(rng, dtype=np.float32, head=24, rope=16, tokens=70):
    angles = {name: normal(rng, tokens, 1, 1, rope, dtype=dtype) for name in ("sin", "cos")}
    vectors = {name: normal(rng, head, dtype=dtype) for name in ("q_weight", "k_weight", "q_bias", "k_bias")}
    sizes = {"q_hidden_size": 6 * head, "kv_hidden_size": 2 * head, "head_dim": head, "eps": 0.1}
    return {"input": normal(rng, tokens, 10 * head, dtype=dtype)} | angles | sizes | vectors


def position(call, values, side):
    heads = values.astype(np.float64).reshape(len(values), -1, call["head_dim"])
    if call["eps"] is not None:
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + call["eps"]) * call[f"{side}_weight"]
    if call[f"{side}_bias"] is not None:
        heads = heads + call[f"{side}_bias"]
    sin, cos = (call[name][:, 0].astype(np.float64) for name in ("sin", "cos"))
    size = sin.shape[-1]
    x = heads[..., :size]
    if call["is_neox_style"]:
        turned = np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)
    else:
        turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        sin, cos = (angles[..., : size // 2].repeat(2, -1) for angles in (sin, cos))
    return np.concatenate([x * cos + turned * sin, heads[..., size:]], -1).reshape(values.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("head", "rope"), [(24, 16), (128, 128), (7, 6), (4, 0)])
@pytest.mark.parametrize("neox", [True, False])
def test_split_qkv(rng, dtype, head, rope, neox):
    full = qkv_call(rng, dtype, head, rope) | {"is_neox_style": neox}
    no_bias = full | dict.fromkeys(["q_bias", "k_bias"])
    repeated = {name: np.tile(full[name][..., : rope // 2], 2) for name in ("sin", "cos")}
    for call in (full, no_bias | repeated, no_bias | dict.fromkeys(["eps", "q_weight", "k_weight"])):
        q, k, v = ops.split_qkv_rmsnorm_rope(*call.values())
        parts = np.split(call["input"], [6 * head, 8 * head], 1)
        assert q.dtype == k.dtype == v.dtype == dtype
        assert error_of(q, position(call, parts[0], "q")) < ml_dtypes.finfo(dtype).eps
        assert error_of(k, position(call, parts[1], "k")) < ml_dtypes.finfo(dtype).eps
        assert np.array_equal(v, parts[2])


def test_split_qkv_of_no_tokens(rng):
    assert [part.shape for part in ops.split_qkv_rmsnorm_rope(**qkv_call(rng, tokens=0))] == [
        (0, 144),
        (0, 48),
        (0, 48),
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q_hidden_size": 120}, "input has shape"),
        ({"q_hidden_size": 140, "kv_hidden_size": 50}, "must divide both"),
        ({"q_hidden_size": 240, "kv_hidden_size": 0}, "kv_hidden_size is 0"),
        ({"head_dim": -24}, "head_dim must be"),
        ({"head_dim": 12}, "q_weight has shape"),
        ({"input": lambda call: np.asfortranarray(call["input"])}, "input has strides"),
        ({"sin": lambda call: call["sin"][1:]}, "sin has shape"),
        ({"cos": lambda call: call["cos"][1:]}, "cos has shape"),
        ({"cos": lambda call: call["cos"].astype(np.float16)}, "cos is float16"),
        (dict.fromkeys(["sin", "cos"], np.ones((70, 26), np.float32)), "rope_dim"),
        (dict.fromkeys(["sin", "cos"], np.ones((70, 3), np.float32)), "rope_dim"),
        ({"eps": None}, "q_weight is given"),
        ({"eps": -1.0}, "eps is -1"),
        ({"k_weight": None}, "needs k_weight"),
        ({"q_bias": None}, "together"),
    ],
)
def test_split_qkv_refuses(rng, changes, words):
    assert_refused(ops.split_qkv_rmsnorm_rope, qkv_call(rng), changes, words)


# ---- Trees ----


def tree_call(dtype=np.int64):
    """Two trees, each a root whose children are nodes 1 and 2, with node 3 under node 2."""
    return {
        "predicts": np.full(8, -1, np.int32),
        "accept_index": np.full((2, 3), -1, np.int32),
        "accept_token_num": np.zeros(2, np.int32),
        "candidates": np.array([[0, 1, 2, 3], [0, 4, 3, 2]], dtype),
        "retrive_index": np.arange(8, dtype=dtype).reshape(2, 4),
        "retrive_next_token": np.array([[1, -1, 3, -1]] * 2, dtype),
        "retrive_next_sibling": np.array([[-1, 2, -1, -1]] * 2, dtype),
    }


TARGET = np.array([[2, 0, 3, 4], [4, 1, 0, 0]])


def greedy_call(dtype=np.int64):
    return tree_call(dtype) | {"target_predict": TARGET.astype(dtype)}


def sampling_call():
    return tree_call() | {
        "uniform_samples": np.full((2, 4), 0.5, np.float32),
        "uniform_samples_for_final_sampling": np.full(2, 0.5, np.float32),
        "target_probs": (0.9 * np.eye(5) + 0.02).astype(np.float32)[TARGET],
        "draft_probs": np.zeros((2, 4, 5), np.float32),
    }


def assert_follows_the_target(call):
    assert call["accept_token_num"].tolist() == [2, 1]
    assert call["accept_index"].tolist() == [[0, 2, 3], [4, 5, -1]]
    assert call["predicts"].tolist() == [2, -1, 3, 4, 4, 1, -1, -1]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_greedy_verification(dtype):
    call = greedy_call(dtype)
    assert ops.verify_tree_greedy(*call.values()) is None
    assert_follows_the_target(call)


def test_tree_sampling():
    for call in (sampling_call() | {"draft_probs": None}, sampling_call()):
        ops.tree_speculative_sampling_target_only(*call.values())
        assert_follows_the_target(call)
    assert np.argwhere(call["draft_probs"]).tolist() == [[0, 0, 1]]  # the one rejected child
    for lowered in ({"threshold_single": 0.01}, {"threshold_acc": 0.01}):
        call = sampling_call()
        ops.tree_speculative_sampling_target_only(**call, **lowered)
        assert call["accept_index"][0].tolist() == [0, 1, -1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"predicts": np.zeros(7, np.int32)}, "retrive_index"),
        ({"predicts": np.zeros(8, np.int64)}, "predicts is int64"),
        ({"predicts": np.zeros(16, np.int32)[::2]}, "predicts has strides"),
        (frozen("accept_index"), "accept_index is read-only"),
        ({"accept_index": np.zeros((2, 2), np.int32)}, "tree 0"),
        ({"accept_index": np.zeros((1, 3), np.int32)}, "accept_index has shape"),
        ({"accept_token_num": lambda call: call["predicts"][:2]}, "predicts overlaps accept_token_num"),
        ({"candidates": lambda call: call["predicts"].reshape(2, 4)}, "predicts overlaps candidates"),
        ({"retrive_next_token": np.full((2, 4), 4)}, "retrive_next_token"),
        ({"retrive_next_sibling": np.ones((2, 4), int)}, "tree 0"),
        ({"retrive_index": np.zeros((2, 3), int)}, "retrive_index has shape"),
    ],
)
def test_bad_trees_are_refused(changes, words):
    assert_refused(ops.verify_tree_greedy, greedy_call(), changes, words)
    assert_refused(ops.tree_speculative_sampling_target_only, sampling_call(), changes, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"candidates": np.full((2, 4), 5)}, "candidates"),
        ({"draft_probs": lambda call: call["target_probs"]}, "draft_probs overlaps target_probs"),
        ({"draft_probs": np.zeros((2, 4, 4), np.float32)}, "draft_probs has shape"),
        (frozen("draft_probs"), "read-only"),
        ({"uniform_samples": np.zeros((2, 3), np.float32)}, "uniform_samples has shape"),
        ({"threshold_acc": 2.0}, "threshold_acc"),
    ],
)
def test_bad_sampling_is_refused(changes, words):
    assert_refused(ops.tree_speculative_sampling_target_only, sampling_call(), changes, words)


# ---- Renormalizing ----


def test_renormalizing(rng):
    probs = rng.dirichlet(np.ones(50), 3).astype(np.float32)
    ranks = np.argsort(np.argsort(-probs))
    mass_above = np.array([[row[row > value].sum() for value in row] for row in probs])
    top_k, top_p = np.array([1, 7, 1 << 30]), np.array([0.1, 0.5, 0.9])
    for result, kept in [
        (ops.top_k_renorm_prob(probs, 4), ranks < 4),
        (ops.top_k_renorm_prob(probs, np.array(4)), ranks < 4),
        (ops.top_k_renorm_prob(probs, top_k), ranks < top_k[:, None]),
        (ops.top_p_renorm_prob(probs, np.float32(0.5)), mass_above < 0.5),
        (ops.top_p_renorm_prob(probs, top_p), mass_above < top_p[:, None]),
    ]:
        np.testing.assert_allclose(result, probs * kept / (probs * kept).sum(1, keepdims=True), rtol=1e-6)
    assert ops.top_p_renorm_prob(probs[:0], 0.5).shape == (0, 50)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 2**32 + 1}, "top_k must be"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"top_k": np.ones(3, int)}, "top_k has shape"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"top_p": float("nan")}, "top_p is nan"),
        ({"top_p": 1, "probs": np.ones((2, 4))}, "probs is float64"),
        ({"top_p": 1, "probs": np.full((2, 4), np.nan, np.float32)}, "row 0"),
    ],
)
def test_renormalizing_refuses(changes, words):
    function = ops.top_k_renorm_prob if "top_k" in changes else ops.top_p_renorm_prob
    assert_refused(function, {"probs": np.ones((2, 4), np.float32)}, changes, words)


# ---- The token pool ----


def spans_call(dtype=np.int64):
    return {
        "requests": np.array([2, 0, 3], dtype),
        "pool": np.arange(40, dtype=np.int32).reshape(4, 10),
        "start_offset": np.array([7, 4, 0], dtype),
        "end_offset": np.array([10, 4, 2], dtype),
        "out_cache_loc": np.arange(100, 106, dtype=dtype),
    }


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_slots_go_into_the_pool_and_come_out(dtype):
    call = spans_call(dtype)
    wanted = call["pool"].copy()
    wanted[2, 7:], wanted[3, :2] = [100, 101, 102], [103, 104]
    ops.assign_req_to_token_pool(*call.values(), 10, 4)
    assert np.array_equal(call["pool"], wanted)
    call = spans_call(dtype)
    call["pool"].flags.writeable = False
    assert ops.cache_loc_update(*call.values()) is call["out_cache_loc"]
    assert call["out_cache_loc"].tolist() == [27, 28, 29, 30, 31, 105]


def assign(**call):
    ops.assign_req_to_token_pool(*call.values())


def update(**call):
    ops.cache_loc_update(*call.values())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"requests": np.array([2, 0, 4])}, r"indices\[2\] is 4"),
        ({"requests": np.array([2, -1, 3])}, r"indices\[1\] is -1"),
        ({"start_offset": np.array([7, 5, 0])}, r"start_offset\[1\] is 5"),
        ({"start_offset": np.array([7, 4, -1])}, r"start_offset\[2\] is -1"),
        ({"end_offset": np.array([11, 4, 2])}, r"end_offset\[0\] is 11"),
        ({"end_offset": np.array([10, 4])}, "end_offset has shape"),
        ({"out_cache_loc": np.zeros(4, int)}, "the spans need 5"),
        ({"out_cache_loc": lambda call: call["pool"][1]}, "overlaps"),
        ({"pool": lambda call: call["pool"][:, :9]}, "contiguous"),
        ({"pool": np.zeros((4, 10), int)}, "must be int32"),
    ],
)
def test_bad_spans_are_refused(changes, words):
    assert_refused(assign, spans_call(), changes, words)
    assert_refused(update, spans_call(), changes, words)


def test_each_direction_has_refusals_of_its_own():
    assert_refused(assign, spans_call(), {"out_cache_loc": np.full(5, 2**31)}, "32 bits")
    assert_refused(assign, spans_call(), {"pool_len": 9}, "pool_len is 9")
    assert_refused(assign, spans_call(), {"pool_len": 10, "bs_upper": 2}, "bs_upper is 2")
    assert_refused(assign, spans_call(), frozen("pool"), "req_to_token is read-only")
    assert_refused(update, spans_call(), frozen("out_cache_loc"), "out_cache_loc is read-only")
