"""The CANN double's operators against NumPy, and the limits that they enforce."""

import math

import numpy as np
from cann_kit import BF16, BOOL, E2M1, E4M3, E5M2, F16, F32, I8, I32, I64, Scalar, on_card, refused, rounded

ONE = Scalar(1)
FAR = 2**31 - 1


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate):
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def best(x, k):
    return np.argsort(-x, axis=-1, kind="stable")[..., :k]


def check(card, name, arguments, dtype, wanted, slack=0.0, after=()):
    out = card.empty(dtype, *np.shape(wanted))
    card.launch(name, *arguments, out, *after)
    card.expect(out, wanted, slack)


@on_card(F32, F16, BF16)
def test_elementwise(card, dtype):
    x, row = card.normal(dtype, 5, 12), card.normal(dtype, 12)
    a, b, positive = x.values, row.values, card.tensor(dtype, abs(x.values) + 0.1)
    for name, arguments, wanted in [
        ("Silu", [x], a * sigmoid(a)),
        ("Sigmoid", [x.transposed()], sigmoid(a.T)),
        ("Tanh", [x.view((5, 3), (12, 2), 1)], np.tanh(a[:, 1:7:2])),
        ("Sqrt", [positive], positive.values**0.5),
        ("Log1p", [positive], np.log1p(positive.values)),
        ("Rsqrt", [positive], positive.values**-0.5),
        ("GeluV2", [x, 0], gelu(a, False)),
        ("GeluV2", [x, 1], gelu(a, True)),
        ("Softplus", [x, Scalar(2), Scalar(3)], np.where(2 * a > 3, a, np.log1p(np.exp(2 * a)) / 2)),
        ("Clamp", [x, Scalar(-0.5), None], np.maximum(a, -0.5)),
        ("Clamp", [x, Scalar(-0.5), ONE], a.clip(-0.5, 1)),
        ("Add", [x, row, Scalar(2)], a + 2 * b),
        ("Sub", [row, x, ONE], b - a),
        ("Mul", [x, x.view((5, 1), (12, 1))], a * a[:, :1]),
        ("Div", [x, row], a / b),
        ("Adds", [x, Scalar(0.25), Scalar(3)], a + 0.75),
        ("Muls", [x, Scalar(0.3)], a * 0.3),
        ("Softmax", [x, 0], softmax(a, 0)),
        ("ReduceSum", [x, (0,), False, dtype], a.sum(0)),
        (
            "ReduceSum",
            [x.view((5, 3, 4)), (-1, 0), True, dtype],
            a.reshape(5, 3, 4).sum((0, 2), keepdims=True),
        ),
        ("SwiGlu", [x, -1], a[:, :6] * sigmoid(a[:, :6]) * a[:, 6:]),
    ]:
        check(card, name, arguments, dtype, wanted)
    activated = card.empty(dtype, 5, 6)
    check(card, "GeGluV3", [x, 1, 1, False], dtype, gelu(a[:, 6:], True) * a[:, :6], 2**-8, [activated])
    card.expect(activated, gelu(a[:, 6:], True))
    for interleaved, gate, up in [(True, a[:, ::2], a[:, 1::2]), (False, a[:, :6], a[:, 6:])]:
        gate = np.minimum(gate, 0.5)
        wanted = gate * sigmoid(1.702 * gate) * (up.clip(-0.5, 0.5) + 1)
        check(card, "ClippedSwiglu", [x, None, -1, 1.702, 0.5, 1.0, interleaved], dtype, wanted)


@on_card(chip="950")
def test_rounding_and_promotion(card):
    ties = [1 + 2.0**-bits * odd for bits in (2, 3, 4, 8, 11) for odd in (1, 3)]
    x = card.tensor(F32, [*ties, *card.random.normal(size=990) * 2.0 ** card.random.integers(-26, 7, 990)])
    for dtype in (F16, BF16, E5M2, E4M3, E2M1):
        narrow = card.empty(dtype, 1000)
        card.launch("Cast", x, dtype, narrow)
        assert (card.read(narrow) == rounded(x.values, dtype)).all()
        check(card, "Cast", [narrow, F32], F32, rounded(x.values, dtype))
    check(card, "Cast", [card.tensor(F32, [1e5, -np.inf, np.nan]), F16], F16, [np.inf, -np.inf, np.nan])
    check(card, "Cast", [card.tensor(F32, [-1.7, 2.9, np.nan]), I32], I32, [-1, 2, 0])
    check(
        card,
        "Add",
        [card.tensor(I32, [2**24 + 1]), card.tensor(I64, [2**40]), Scalar(1, I64)],
        I64,
        [2**40 + 2**24 + 1],
    )
    check(card, "Add", [card.tensor(BF16, [256]), card.tensor(I32, [1]), ONE], F32, [256])
    check(card, "Add", [card.tensor(BF16, [256]), card.tensor(F16, [1]), ONE], F32, [257])


@on_card()
def test_indexing(card):
    x, rows, columns = card.normal(BF16, 6, 10), card.tensor(I32, [4, 0, 5]), card.integers(I64, 0, 10, 6, 2)
    a = x.values
    check(card, "Embedding", [x, rows], BF16, a[rows.values])
    check(card, "IndexSelect", [x, 1, rows], BF16, a[:, rows.values])
    check(card, "Gather", [x, -1, columns], BF16, np.take_along_axis(a, columns.values, 1))
    check(card, "ArgMax", [x, 0, False], I32, a.argmax(0))
    indices = card.empty(I64, 6, 3)
    check(card, "Topk", [x, 3, -1, True, True], BF16, -np.sort(-a)[:, :3], after=[indices])
    card.expect(indices, best(a, 3))
    wanted = a.copy()
    np.put_along_axis(wanted, columns.values, -np.inf, 1)
    check(card, "ScatterValue", [x, 1, columns, Scalar(-np.inf), 0], BF16, wanted)

    updates = card.normal(BF16, 3, 10)
    card.launch("ScatterNdUpdate", x, rows.view((3, 1)), updates)
    a[rows.values] = updates.values
    card.launch("InplaceCopy", x.view((6, 4), (10, 1)), x.view((6, 4), (10, 1), 5))
    a[:, :4] = a[:, 5:9]
    card.expect(x, a)

    key, value, caches = (
        card.normal(F16, 3, 2, 16),
        card.normal(F16, 3, 2, 16),
        [card.empty(F16, 2, 4, 2, 16) for _ in "kv"],
    )
    card.launch(
        "ScatterPaKvCache",
        key,
        caches[0],
        rows,
        value,
        caches[1],
        None,
        None,
        None,
        "Norm",
        "None",
        (1, 1),
        (0, 0),
    )
    for cache, written in zip(caches, (key, value), strict=True):
        wanted = np.full((8, 2, 16), np.nan)
        wanted[rows.values] = written.values
        card.expect(cache, wanted.reshape(cache.shape))


@on_card(F32, BF16)
def test_norms_and_rotation(card, dtype):
    x, other, gamma, rstd = (
        card.normal(dtype, 3, 40),
        card.normal(dtype, 3, 40),
        card.normal(dtype, 40),
        card.empty(F32, 3, 1),
    )
    slack = 2**-8 if dtype == BF16 else 0

    def normed(a):
        return a / np.sqrt((a**2).mean(1, keepdims=True) + 0.01) * gamma.values

    check(card, "RmsNorm", [x, gamma, 0.01], dtype, normed(x.values), slack, [rstd])
    card.expect(rstd, ((x.values**2).mean(1, keepdims=True) + 0.01) ** -0.5)
    centred, bias = x.values - x.values.mean(1, keepdims=True), card.normal(dtype, 40)
    arguments = [x, (40,), gamma, bias, 0.01]
    check(card, "LayerNorm", arguments, dtype, normed(centred) + bias.values, after=[None, None])
    total, out = rounded(x.values + other.values, dtype), card.empty(dtype, 3, 40)
    check(card, "AddRmsNorm", [x, other, gamma, 0.01], dtype, normed(total), slack, [rstd, out])
    card.launch("InplaceAddRmsNorm", x, other, gamma, 0.01, rstd)
    card.expect(x, normed(total), slack)
    card.expect(out, total)
    card.expect(other, total)

    x, cos, sin = (
        card.normal(dtype, 1, 3, 2, 6),
        card.normal(dtype, 1, 3, 1, 6),
        card.normal(dtype, 1, 3, 1, 6),
    )
    a = x.values
    for mode, turned in enumerate(
        [np.concatenate([-a[..., 3:], a[..., :3]], -1), np.stack([-a[..., 1::2], a[..., ::2]], -1)]
    ):
        check(
            card,
            "RotaryPositionEmbedding",
            [x, cos, sin, mode],
            dtype,
            a * cos.values + turned.reshape(a.shape) * sin.values,
        )


@on_card(F32, F16, BF16)
def test_matmul(card, dtype):
    x, weight, bias = card.normal(dtype, 3, 70), card.normal(dtype, 9, 70), card.normal(dtype, 9)
    wanted = x.values @ weight.values.T
    check(card, "Matmul", [x, weight.transposed()], dtype, wanted, after=[0])
    check(card, "Matmul", [weight, x.view((70,))], dtype, wanted[0], after=[0])
    check(
        card,
        "Addmm",
        [bias, x, weight.transposed(), Scalar(2), Scalar(0.5)],
        dtype,
        2 * bias.values + wanted / 2,
        after=[0],
    )
    left, right = card.normal(dtype, 2, 1, 4, 5), card.normal(dtype, 3, 5, 6)
    check(card, "Matmul", [left, right], dtype, left.values @ right.values, after=[0])
    check(card, "BatchMatMul", [left.view((1, 4, 5)), right], F32, left.values[0] @ right.values, after=[0])


@on_card(0, 1)
def test_a_row_depends_on_its_position_without_strong_consistency(card, consistent):
    card.aclrtCtxSetSysParamOpt(2, consistent)
    out = card.empty(F32, 2, 50)
    card.launch(
        "Matmul", card.normal(F32, 256).view((2, 256), (0, 1)), card.normal(F32, 50, 256).transposed(), out, 0
    )
    assert np.array_equal(*card.read(out)) == consistent


@on_card()
def test_common_rules(card):
    x, out, wide, rstd = (
        card.normal(BF16, 4, 8),
        card.empty(BF16, 4, 8),
        card.normal(F32, 8, 8),
        card.empty(F32, 4, 1),
    )
    for status, pattern, call in [
        (161001, "rstdOut is NULL", ["RmsNorm", x, x.view((8,)), 0.1, out, None]),
        (161002, "indicesOut is INT32, not INT64", ["Topk", x, 8, 1, True, True, out, card.empty(I32, 4, 8)]),
        (161002, "x must be contiguous", ["SwiGlu", x.view((4, 4), (8, 1)), 1, out.view((4, 2))]),
        (161002, "out is written, and overlaps self", ["Silu", x, x]),
        (161002, "overlaps src", ["InplaceCopy", x.view((4, 4), (8, 1)), x.view((4, 4), (8, 1), 3)]),
        (161002, "several elements in one place", ["Tanh", x, out.view((4, 8), (4, 1))]),
        (161002, "must not be empty", ["ClippedSwiglu", x.view((0, 8)), None, -1, 1.0, 7.0, 1.0, True, out]),
        (161002, "do not broadcast", ["Mul", x, x.view((4,)), out]),
        (161002, "cannot be stored", ["Mul", x, x, card.empty(I32, 4, 8)]),
        (161002, "cannot mix", ["Matmul", x, wide, out, 0]),
        (161002, "cubeMathType 2", ["Matmul", x, card.empty(BF16, 8, 8), out, 2]),
        (161002, "Ascend910B3 does not have", ["Cast", x, E4M3, card.empty(E4M3, 4, 8)]),
        (561002, r"rstdOut is \[4\], not \[4, 1\]", ["RmsNorm", x, x.view((8,)), 0.1, out, rstd.view((4,))]),
        (
            561002,
            "fit none",
            [
                "RotaryPositionEmbedding",
                card.empty(F32, 1, 2, 1000, 2),
                *[wide.view((1, 2, 1, 2))] * 2,
                1,
                card.empty(F32, 1, 2, 1000, 2),
            ],
        ),
    ]:
        with refused(status, pattern):
            card.launch(*call)
    card.launch("Silu", x.view((0, 8)), out.view((0, 8)))
    card.expect(out, np.full((4, 8), np.nan))


@on_card(([0, 8], "is 8, outside"), ([-1, 0], "is -1, outside"), ([3, 3], "are the same"))
def test_bad_indices_fault(card, case):
    slots, pattern = case
    key, caches = card.normal(F16, 2, 1, 16), [card.empty(F16, 2, 4, 1, 16) for _ in "kv"]
    card.launch("ScatterPaKvCache", key, caches[0], card.tensor(I32, slots), key, caches[1], *[None] * 7)
    with refused(507015, f"aclnnScatterPaKvCache: .*{pattern}"):
        card.sync()


@on_card()
def test_gating(card):
    x, bias, experts, scores = (
        card.normal(F32, 5, 16),
        card.normal(F32, 16),
        card.empty(I32, 5, 3),
        card.empty(F32, 5, 16),
    )
    for renorm in (0, 1):
        weights = np.take_along_axis(softmax(x.values), best(x.values, 3), 1)
        weights /= weights.sum(1, keepdims=True) if renorm else 1
        check(
            card,
            "MoeGatingTopKSoftmaxV2",
            [x, None, 3, renorm, False],
            F32,
            weights,
            after=[experts, card.empty(F32, 0)],
        )
        card.expect(experts, best(x.values, 3))
    for norm, plain in enumerate([softmax(x.values), sigmoid(x.values)]):
        groups = (plain + bias.values).reshape(5, 4, 4).copy()
        np.put_along_axis(groups, best(np.sort(groups)[..., 2:].sum(2), 4)[:, 2:, None], -np.inf, 1)
        chosen = best(groups.reshape(5, 16), 3)
        weights = np.take_along_axis(plain, chosen, 1)
        weights *= 2.5 / (weights.sum(1, keepdims=True) if norm else 1)
        check(
            card,
            "MoeGatingTopK",
            [x, bias, 3, 2, 4, 1, 0, norm, True, 2.5, 1e-20],
            F32,
            weights,
            after=[experts, scores],
        )
        card.expect(experts, chosen)
        card.expect(scores, plain)
    with refused(561002, "size of a group is 2"):
        card.launch(
            "MoeGatingTopK", x, bias, 3, 2, 8, 1, 0, 1, True, 1.0, 0.0, card.empty(F32, 5, 3), experts, scores
        )


@on_card(4, 5)
def test_a_layer_of_experts(card, version):
    x, weight, bias, shares = (
        card.normal(BF16, 5, 32),
        card.normal(BF16, 4, 24, 32),
        card.normal(F32, 4, 24),
        card.normal(F32, 5, 2),
    )
    choices = card.tensor(I32, [[3, 0], [1, 3], [0, 1], [3, 1], [0, 3]])
    rows, places, counts, out = (
        card.empty(BF16, 10, 32),
        card.empty(I32, 10),
        card.empty(I64, 4),
        card.empty(BF16, 10, 24),
    )
    if version == 5:
        card.launch(
            "MoeInitRoutingV3",
            x,
            choices,
            None,
            None,
            10,
            -1,
            4,
            0,
            1,
            True,
            -1,
            (0, 4),
            0,
            rows,
            places,
            counts,
            card.empty(F32, 10),
        )
    else:
        narrow = card.empty(I32, 4)
        card.launch("MoeInitRoutingV2", x, choices, 0, 0, 4, 0, 1, False, rows, places, narrow, None)
        card.launch("Cast", narrow, I64, counts)
    card.expect(counts, [3, 3, 0, 4] if version == 5 else [3, 6, 6, 10])
    card.expect(places, np.argsort(np.argsort(choices.values.ravel(), kind="stable")))

    def multiply(bias):
        inputs = [
            [rows],
            [weight.transposed()],
            [bias],
            *[None] * 5,
            counts,
            None,
            None,
            None,
            3,
            0,
            int(version == 5),
            0,
        ]
        card.launch(f"GroupedMatmulV{version}", *inputs, *[None] * (version - 4), [out], None, None)

    multiply(bias)
    each = np.einsum("th,tknh->tkn", x.values, weight.values[choices.values]) + bias.values[choices.values]
    check(
        card,
        "MoeTokenUnpermute",
        [out, places, shares, False, None],
        BF16,
        (each * shares.values[..., None]).sum(1),
        2**-8,
    )
    with refused(161002, "no form with .* bias BF16"):
        multiply(card.normal(BF16, 4, 24))
    counts = card.tensor(I64, [3, 3, 0, 5])
    multiply(bias)
    with refused(507015, "groupList gives expert"):
        card.sync()


@on_card()
def test_routing_to_a_range_of_experts(card):
    x, choices = card.normal(BF16, 2, 8), card.tensor(I32, [[2, 0], [3, 1]])
    rows, places, counts = card.empty(BF16, 4, 8), card.empty(I32, 4), card.empty(I64, 2)
    card.launch(
        "MoeInitRoutingV3",
        x,
        choices,
        None,
        None,
        4,
        -1,
        4,
        0,
        1,
        True,
        -1,
        (1, 3),
        0,
        rows,
        places,
        counts,
        card.empty(F32, 4),
    )
    card.expect(rows, [x.values[1], x.values[0], *np.full((2, 8), np.nan)])
    card.expect(places, [1, -1, -1, 0])
    card.launch(
        "MoeTokenUnpermute", rows, places, card.normal(F32, 2, 2), False, None, card.empty(BF16, 2, 8)
    )
    with refused(507015, r"sortedIndices\[1\] is -1"):
        card.sync()


class Attention:
    """Sequences in a shuffled paged cache. Any argument of the operator can be overridden by name."""

    def __init__(self, card, layout, queries, keys, size=128, heads=(4, 2), dtype=BF16, rope=False):
        self.card, self.layout, self.queries, self.keys, self.size, self.heads = (
            card,
            layout,
            queries,
            keys,
            size,
            heads,
        )
        outer = (sum(queries),) if layout == "TND" else (len(queries), max(queries))
        self.table = card.tensor(I32, card.random.permutation(2 * len(keys)).reshape(-1, 2))
        sizes = (size, 64) if rope else (size,)
        self.query = [card.normal(dtype, *outer, heads[0], part) for part in sizes]
        self.key = [card.normal(dtype, 2 * len(keys), 128, heads[1] * part) for part in sizes]
        self.value = card.normal(dtype, *self.key[0].shape)
        self.out = card.empty(dtype, *self.query[0].shape)
        self.triangle = card.tensor(I8, ~np.tri(2048, dtype=bool))

    def arguments(self, version, **changes):
        lengths = tuple(np.cumsum(self.queries)) if self.layout == "TND" else self.queries
        a = dict(
            query=self.query[0],
            key=self.key[0],
            value=self.value,
            mask=self.triangle,
            queries=lengths,
            keys=self.keys,
            table=self.table,
        )
        a |= (
            dict(
                sink=None,
                before=FAR,
                after=FAR,
                layout=self.layout,
                mode=3,
                precise=0,
                page=128,
                lse=None,
                out=self.out,
            )
            | changes
        )
        ropes = [*self.query[1:], *self.key[1:]] or [None, None]
        return [
            *(
                a["query"],
                [a["key"]],
                [a["value"]],
                None,
                a["mask"],
                a["queries"],
                a["keys"],
                *[None] * 7,
                a["table"],
            ),
            *(
                *[None] * 9,
                *ropes,
                None,
                *{3: [], 4: [None, a["sink"]], 5: [None, a["sink"], None, None]}[version],
            ),
            *(
                self.heads[0],
                self.size**-0.5,
                a["before"],
                a["after"],
                a["layout"],
                self.heads[1],
                a["mode"],
                a["precise"],
            ),
            *(a["page"], 0, a["lse"] is not None, 0, 0, *[0] * (version - 3), a["out"], a["lse"]),
        ]

    def launch(self, version, **changes):
        self.card.launch(f"FusedInferAttentionScoreV{version}", *self.arguments(version, **changes))

    def cached(self, cache, sequence):
        rows = cache.values[self.table.values[sequence]].reshape(256, self.heads[1], -1)[
            : self.keys[sequence]
        ]
        return rows.repeat(self.heads[0] // self.heads[1], 1)

    def expect(self, visible, sink=None, lse=None):
        """visible(sequence, distance): `distance` is [queries, keys], from each key forward to each query."""
        query = np.concatenate([part.values for part in self.query], -1)
        wanted, logs = np.zeros(self.out.shape), []
        for i, (count, length) in enumerate(zip(self.queries, self.keys, strict=True)):
            at = (
                slice(sum(self.queries[:i]), sum(self.queries[: i + 1]))
                if self.layout == "TND"
                else (i, slice(count))
            )
            keys = np.concatenate([self.cached(part, i) for part in self.key], -1)
            powers = np.exp(np.einsum("qhd,khd->hqk", query[at], keys) * self.size**-0.5)
            powers *= visible(i, np.arange(length - count, length)[:, None] - np.arange(length))
            totals = powers.sum(2, keepdims=True) + (np.exp(sink.values)[:, None, None] if sink else 0)
            wanted[at] = np.einsum("hqk,khd->qhd", powers / totals, self.cached(self.value, i))
            logs.append(np.log(totals).swapaxes(0, 1))
        self.card.expect(self.out, wanted, 2**-8)
        if lse:
            self.card.expect(lse, np.concatenate(logs))


def causal(_, distance):
    return distance >= 0


@on_card("A2", "950")
def test_packed_attention(card, chip):
    version = 5 if chip == "950" else 4
    a = Attention(card, "TND", (5, 1, 3), (5, 200, 130))
    a.launch(version)
    a.expect(causal)
    a.launch(version, mode=0, mask=None)
    a.expect(lambda *_: True)
    sink, lse = card.normal(BF16, 4), card.empty(F32, 9, 4, 1)
    a.launch(version, mode=4, before=3, after=0, sink=sink, lse=lse)
    a.expect(lambda _, distance: (distance >= 0) & (distance <= 3), sink, lse)
    rows = [np.concatenate([a.cached(cache, i)[:, ::2] for i in range(3)]) for cache in (a.key[0], a.value)]
    a.launch(
        version,
        key=card.tensor(BF16, rows[0]),
        value=card.tensor(BF16, rows[1]),
        table=None,
        keys=(5, 205, 335),
    )
    a.expect(causal)
    with refused(561003, "no kernel"):
        a.launch(9 - version)

    latent = Attention(card, "TND", (2, 1), (9, 140), size=512, heads=(32, 1), rope=True)
    latent.launch(version)
    latent.expect(causal)


@on_card(3, 4)
def test_batched_attention(card, version):
    a = Attention(card, "BSND", (4, 2), (140, 7), size=80, dtype=F16)
    a.launch(version)
    a.expect(causal)
    a.launch(
        version,
        layout="BSH",
        query=a.query[0].view((2, 4, 320)),
        out=a.out.view((2, 4, 320)),
        mode=4,
        before=1,
        after=0,
    )
    a.expect(lambda _, distance: (distance >= 0) & (distance <= 1))
    mask = card.integers(BOOL, 0, 2, 2, 1, 4, 256)
    a.launch(version, mode=1, mask=mask)
    a.expect(lambda i, distance: ~mask.values[i, 0, : distance.shape[0], : distance.shape[1]])

    one = Attention(card, "BSND", (1, 1), (140, 7), size=64)
    one.launch(version, mode=4, before=3, after=0, mask=None)
    one.expect(causal)  # the window is ignored
    one.launch(version, mode=0, mask=mask.view((2, 1, 1, 256)))
    one.expect(lambda i, distance: ~mask.values[0, 0, i, : distance.shape[1]])
    with refused(561002, "with one query position sparseMode is ignored"):
        one.launch(version)


@on_card()
def test_attention_limits(card):
    a = Attention(card, "TND", (2, 1), (130, 130))
    few_blocks = a.value.view((3, 128, 256))
    for pattern, changes in [
        ("blockSize is 16", dict(page=16)),
        ("last of actualSeqLengths", dict(queries=(1, 2))),
        ("KV length is 257", dict(keys=(130, 257))),
        ("2 queries but only 1 keys", dict(keys=(1, 1))),
        ("take 4 blocks between them", dict(key=few_blocks, value=few_blocks)),
        (r"takes \[2048, 2048\]", dict(mask=a.triangle.view((256, 256)))),
        ("TND takes sparseMode", dict(mode=1)),
    ]:
        with refused(561002, pattern):
            a.launch(4, **changes)
    with refused(561002, "V3 takes a blockTable only with a latent cache"):
        a.launch(3)
    for status, pattern, layout, shape in [
        (561002, "TND takes 128", "TND", dict(size=64)),
        (161002, "must be BF16", "TND", dict(dtype=F16)),
        (561002, "not a multiple of 16", "BSND", dict(size=72)),
        (561002, "numHeads over numKeyValueHeads is 65", "BSND", dict(size=16, heads=(65, 1))),
    ]:
        with refused(status, pattern):
            Attention(card, layout, (2,), (2,), **shape).launch(4)

    def workspace(phase, keys):
        with card.planned("FusedInferAttentionScoreV4", *a.arguments(4, keys=keys), phase=phase) as (size, _):
            return size

    assert (
        workspace("GetWorkspaceSize", (2, 2))
        < workspace("GetWorkspaceSize", (256, 256))
        <= workspace("GetMaxWorkspaceSize", (2, 2))
    )
    a.launch(4, mask=card.tensor(I8, np.tri(2048, dtype=bool)))
    with refused(507015, "row 0 of attenMask"):
        card.sync()
