"""updraft.ops on PyTorch's tensors, and as the CPU kernel of SGLang's operators."""

import multiprocessing
import pickle
import weakref

import numpy as np
import pytest
from updraft import UnsupportedError, ops

torch = pytest.importorskip("torch", reason="these need PyTorch; make test-torch runs them")

EXPERTS, HIDDEN, INNER, TOP_K = 6, 96, 64, 2

# What torch.library.infer_schema makes of each release's function.
HEAD = (
    "Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? b1=None, Tensor? b2=None, "
    'str activation="silu"'
)
FORMATS = (
    "bool apply_router_weight_on_input=False, bool use_fp8_w8a8=False, bool use_int8_w8a8=False, "
    "bool use_int8_w8a16=False, bool use_int4_w4a16=False, bool per_channel_quant=False, "
    "Tensor? w1_scale=None, Tensor? w2_scale=None, Tensor? w1_zp=None, Tensor? w2_zp=None, "
    "Tensor? a1_scale=None, Tensor? a2_scale=None, SymInt[]? block_shape=None"
)
NUMBERS = "float? routed_scaling_factor=None, float? gemm1_alpha=None, float? gemm1_limit=None"
NEWER = (
    "bool filter_expert=True, float? swiglu_limit=None, bool gate_up_interleaved=True, Tensor? a1_q=None, "
    "bool fuse_swiglu_interleaved=False"
)
INPLACE = f"inplace_fused_experts(Tensor(a0!) hidden_states, {HEAD}"
OUTPLACE = f"outplace_fused_experts(Tensor hidden_states, {HEAD}"
SCHEMAS = {
    "0.5.4": (
        f"{INPLACE}, {FORMATS}, {NUMBERS}) -> ()",
        f"{OUTPLACE}, {FORMATS}, bool no_combine=False, {NUMBERS}) -> Tensor",
    ),
    "0.5.23": (
        f"{INPLACE}, bool is_gated=True, {FORMATS}, {NUMBERS}, {NEWER}) -> ()",
        f"{OUTPLACE}, bool is_gated=True, {FORMATS}, bool no_combine=False, {NUMBERS}, {NEWER}, "
        "bool no_combine_keep_router_weight=False) -> Tensor",
    ),
}


def layer(dtype=torch.float32, tokens=7):
    weights, ids = torch.randn(tokens, EXPERTS).softmax(1).topk(TOP_K)
    return (
        torch.randn(tokens, HIDDEN).to(dtype),
        (torch.randn(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5).to(dtype),
        (torch.randn(EXPERTS, HIDDEN, INNER) / INNER**0.5).to(dtype),
        weights,
        ids.int(),
    )


def swiglu(sums):
    gate, up = sums.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def formula(x, w1, w2, weights, ids, activate=swiglu):
    gated = activate(torch.einsum("tkoi,ti->tko", w1.double()[ids], x.double()))
    return torch.einsum("tkoi,tki,tk->to", w2.double()[ids], gated, weights.double())


def assert_near(result, wanted):
    bound = max(2e-6, torch.finfo(result.dtype).eps)
    assert result.shape == wanted.shape and (result - wanted).norm() < bound * wanted.norm()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(3)


# ---- The operators ----


def define(schemas):
    """As SGLang does, with a kernel for CUDA alone. They last as long as the result."""
    library = torch.library.Library("sglang", "FRAGMENT")
    for schema in schemas:
        library.define(schema)
        library.impl(schema.partition("(")[0], lambda *_: pytest.fail("not on the CPU"), "CUDA")
    return library


def in_a_process_of_its_own(function, *arguments):
    """A registration cannot be taken back."""

    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0


def call_as_sglang(operator, tensors, **named):
    """Every argument by position."""
    rest = operator.default._schema.arguments[len(tensors) :]
    assert named.keys() <= {argument.name for argument in rest}
    return operator(*tensors, *(named.get(argument.name, argument.default_value) for argument in rest))


def check_inplace(operator, tensors, wanted, **named):
    x = tensors[0].clone()
    assert call_as_sglang(operator, (x, *tensors[1:]), **named) is None
    assert_near(x, wanted)


def gpt_oss(sums):
    gate, up = sums[..., ::2].clamp(max=0.5), sums[..., 1::2].clamp(-0.5, 0.5)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def check_registration(release):
    _library = define(SCHEMAS[release])
    inplace, outplace = torch.ops.sglang.inplace_fused_experts, torch.ops.sglang.outplace_fused_experts
    with pytest.raises(
        NotImplementedError,
        match="Could not run 'sglang::inplace_fused_experts' with arguments from the 'CPU' backend",
    ):
        inplace(*layer())
    ops.register_sglang_ops()
    ops.register_sglang_ops()

    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        tensors = layer(dtype)
        check_inplace(inplace, tensors, formula(*tensors))
        assert_near(outplace(*tensors), formula(*tensors))
    check_inplace(inplace, tensors, 2.5 * formula(*tensors), routed_scaling_factor=2.5)
    check_inplace(inplace, tensors, formula(*tensors, gpt_oss), gemm1_alpha=1.702, gemm1_limit=0.5)

    x, w1, w2, weights, ids = tensors
    on_input = formula(
        *tensors[:3], torch.ones_like(weights), ids, lambda sums: swiglu(sums * weights[..., None])
    )
    check_inplace(inplace, tensors, on_input, apply_router_weight_on_input=True)

    codes = [(50 * w).to(torch.float8_e4m3fn) for w in (w1, w2)]
    scales = [torch.rand(EXPERTS, w.shape[1] // 32, w.shape[2] // 32) / 25 for w in codes]
    expanded = [
        w.float() * s.repeat_interleave(32, 1).repeat_interleave(32, 2)
        for w, s in zip(codes, scales, strict=True)
    ]
    fp8 = {"use_fp8_w8a8": True, "w1_scale": scales[0], "w2_scale": scales[1], "block_shape": [32, 32]}
    check_inplace(inplace, (x, *codes, weights, ids), formula(x, *expanded, weights, ids), **fp8)

    with pytest.raises(ValueError, match="topk_ids holds"):
        inplace(x, w1, w2, weights, ids + EXPERTS)
    if release == "0.5.4":
        with pytest.raises(UnsupportedError, match="no_combine"):
            outplace(*tensors, no_combine=True)
        return
    assert_near((outplace(*tensors, no_combine=True) * weights[..., None]).sum(1), formula(*tensors))
    tensors = x, w1[:, :INNER].contiguous(), w2, weights, ids
    wanted = formula(*tensors, lambda sums: sums.relu() ** 2)
    check_inplace(inplace, tensors, wanted, activation="relu2", is_gated=False, filter_expert=False)


@pytest.mark.parametrize("release", SCHEMAS)
def test_the_operator_cannot_run_until_it_is_registered(release):
    in_a_process_of_its_own(check_registration, release)


def check_fresh_weights():
    ops.register_sglang_ops()  # before the definition, this time
    _library = define(SCHEMAS["0.5.23"])
    inplace = torch.ops.sglang.inplace_fused_experts
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            x, w1, w2, weights, ids = layer()
            w1, memory = torch.nn.Parameter(w1, requires_grad=False), w2.numpy()
            for _ in range(3):
                w2 = torch.from_numpy(memory)  # a new tensor at an old address
                check_inplace(inplace, (x, w1, w2, weights, ids), formula(x, w1, w2, weights, ids))
                w1.data[ids[0, 0], 3, 5] += 1  # which changes no version
                memory[ids[1, 0], 2, 1] += 1
            storage = weakref.ref(w1.untyped_storage())
            del w1
            assert storage() is None


def test_the_operator_neither_keeps_weights_nor_uses_old_ones():
    in_a_process_of_its_own(check_fresh_weights)


def check_later_release():
    _library = define([SCHEMAS["0.5.23"][0].replace(") -> ()", ", float? novelty=None) -> ()")])
    ops.register_sglang_ops()
    tensors = layer()
    check_inplace(torch.ops.sglang.inplace_fused_experts, tensors, formula(*tensors))
    with pytest.raises(UnsupportedError, match="novelty"):
        torch.ops.sglang.inplace_fused_experts(*tensors, novelty=1.0)


def test_an_unknown_argument_is_refused_if_it_is_set():
    in_a_process_of_its_own(check_later_release)


# ---- Tensors ----


def test_packed_experts_from_parameters():
    x, w1, w2, weights, ids = layer(torch.bfloat16)
    wanted, version, address = formula(x, w1, w2, weights, ids), x._version, x.data_ptr()
    packed = ops.pack_experts(torch.nn.Parameter(w1), torch.nn.Parameter(w2))
    assert ops.fused_experts(x, packed, None, (weights, ids.long())) is x
    assert_near(x, wanted)
    assert x._version > version and x.data_ptr() == address
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(packed)


def test_routes_may_be_strided_and_stay_resizable():
    x, w1, w2, *_ = layer()
    weights, ids = (part[:, :TOP_K] for part in torch.rand(7, EXPERTS).bfloat16().sort(descending=True))
    assert_near(ops.fused_experts(x.clone(), w1, w2, (weights, ids)), formula(x, w1, w2, weights, ids))
    assert ids.untyped_storage().resizable()


def test_the_types_of_microscaled_weights():
    x, w1, w2, *topk = layer()
    codes = [torch.randint(256, (*w.shape[:2], w.shape[2] // 2), dtype=torch.uint8) for w in (w1, w2)]
    scales = [torch.randint(120, 124, (*w.shape[:2], w.shape[2] // 32), dtype=torch.uint8) for w in (w1, w2)]
    arrays = [part.numpy() for part in codes + scales]
    typed = [w.view(torch.float4_e2m1fn_x2) for w in codes] + [s.view(torch.float8_e8m0fnu) for s in scales]
    first, second = (
        ops.fused_experts(x.clone(), a, b, topk, use_mxfp4_w4a8=True, w1_scale=c, w2_scale=d)
        for a, b, c, d in (arrays, typed)
    )
    assert torch.equal(first, second) and not torch.equal(first, x)


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def fake(tensor):
    return torch._subclasses.FakeTensorMode().from_tensor(tensor)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.to("meta"), "is on meta"),
        (fake, "memory"),
        (torch.Tensor.to_sparse, "sparse"),
        (torch.Tensor.to_mkldnn, "plain tensor"),
        (torch._neg_view, "negated"),
        (torch.Tensor.double, "is torch.float64"),
        (torch.Tensor.requires_grad_, "requires a gradient"),
        (lambda x: x.T.contiguous().T, "contiguous"),
        (lambda x: x[0].expand_as(x), "contiguous"),
        (lambda x: shrunk(x, 0), "less memory"),
        (lambda x: shrunk(x, x.nbytes - 4), "less memory"),
        (
            lambda x: torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1).view_as(x),
            "not aligned",
        ),
    ],
)
def test_a_bad_tensor_is_refused(change, words):
    x, w1, w2, *topk = layer()
    with pytest.raises((TypeError, ValueError), match=f"hidden_states .*{words}"):
        ops.fused_experts(change(x), w1, w2, topk)


def test_the_other_kernels_take_and_give_tensors():
    rows, angles, weight = (
        torch.randn(5, 64).bfloat16(),
        torch.randn(5, 4).repeat(1, 2),
        torch.randn(8).bfloat16(),
    )
    q, _, v = ops.split_qkv_rmsnorm_rope(rows, angles.sin(), angles.cos(), 32, 16, 8, 1e-6, weight, weight)
    heads = torch.nn.functional.rms_norm(rows[:, :32].double().view(5, 4, 8), [8], weight.double(), 1e-6)
    turned = torch.cat([-heads[..., 4:], heads[..., :4]], -1)
    assert_near(q, (heads * angles.cos()[:, None] + turned * angles.sin()[:, None]).flatten(1))
    assert torch.equal(v, rows[:, 48:])

    probs = torch.tensor([[0.125, 0.5, 0.375]])
    assert torch.equal(ops.top_k_renorm_prob(probs, torch.tensor([1])), torch.tensor([[0.0, 1, 0]]))
    assert_near(ops.top_p_renorm_prob(probs, torch.tensor(0.75)), torch.tensor([[0, 4 / 7, 3 / 7]]))

    outputs = [torch.full(shape, -1, dtype=torch.int32) for shape in ((3,), (1, 2), (1,))]
    tree = torch.tensor([[[0, 2, 1]], [[0, 1, 2]], [[1, -1, -1]], [[-1, 2, -1]]])
    ops.verify_tree_greedy(*outputs, *tree, torch.tensor([[1, 0, 2]]))
    assert [part.tolist() for part in outputs] == [[1, -1, 2], [[0, 2]], [1]]
    target = probs.repeat(1, 3, 1)
    ops.tree_speculative_sampling_target_only(
        *outputs, *tree, torch.full((1, 3), 0.25), torch.zeros(1), target, torch.zeros_like(target)
    )
    assert outputs[1].tolist() == [[0, 1]]

    pool, spans = torch.zeros(2, 4, dtype=torch.int32), (torch.tensor([1]), torch.tensor([3]))
    ops.assign_req_to_token_pool(torch.tensor([1]), pool, *spans, torch.tensor([8, 9]))
    assert pool.tolist() == [[0, 0, 0, 0], [0, 8, 9, 0]]
    assert ops.cache_loc_update(np.array([1]), pool, *spans, torch.zeros(2, dtype=torch.int32)).tolist() == [
        8,
        9,
    ]
