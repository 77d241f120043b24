#!/usr/bin/env python3
"""What a rank sends in a step, by formula, and from that an estimate of large models on many ranks.

The formulas are those of docs/parallelism.md, and a test holds them to the counters. The estimate is
arithmetic on assumed hardware. Nothing in it has been measured.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass

INDEX_BYTES = 4


@dataclass(frozen=True)
class Shape:
    hidden: int
    attended: int  # heads times the size of a head's output
    experts: int
    top_k: int
    expert_size: int
    sparse_layers: int
    dense_layers: int = 0
    dense_size: int = 0
    shared_size: int = 0

    @property
    def layers(self) -> int:
        return self.sparse_layers + self.dense_layers


@dataclass(frozen=True)
class Layout:
    """One stage."""

    ranks: int
    attention_groups: int = 1
    expert_groups: int = 1
    deepep: str = ""  # normal or low_latency
    own_head: bool = False

    @property
    def team(self) -> int:
        return self.ranks // self.attention_groups


@dataclass(frozen=True)
class Step:
    """Its methods yield the bytes that the first rank sends in each collective."""

    shape: Shape
    layout: Layout
    tokens: float
    group_tokens: float  # those of the first rank's attention group
    value_bytes: int = 4
    int8_rows: bool = False

    def _gather(self, tokens: float, width: int, ranks: int) -> Iterator[float]:
        if ranks > 1:
            yield tokens * width * (ranks - 1) / ranks * self.value_bytes

    def _to_other_groups(self) -> Iterator[float]:
        if (others := self.layout.attention_groups - 1) > 0:
            yield self.group_tokens * others * self.shape.hidden * self.value_bytes

    def _back_to_groups(self) -> Iterator[float]:
        if (ranks := self.layout.ranks) > 1:
            rows = self.tokens * self.layout.team - self.group_tokens
            yield rows * self.shape.hidden / ranks * self.value_bytes

    def _counts(self) -> float:
        return (self.layout.ranks - 1) * self.shape.experts * INDEX_BYTES

    def attention(self) -> Iterator[float]:
        for width in (self.shape.attended, self.shape.hidden):
            yield from self._gather(self.group_tokens, width, self.layout.team)

    def dense(self) -> Iterator[float]:
        yield from self._to_other_groups()
        yield from self._gather(self.tokens, self.shape.dense_size, self.layout.ranks)
        yield from self._back_to_groups()

    def cut_experts(self) -> Iterator[float]:
        shape, ranks, groups = self.shape, self.layout.ranks, self.layout.expert_groups
        pairs = self.tokens * shape.top_k
        yield from self._to_other_groups()
        yield from self._gather(pairs / groups, shape.expert_size, ranks // groups)
        if groups > 1:
            yield self._counts()
            yield pairs * shape.hidden / ranks * (groups - 1) / groups * self.value_bytes
        if shape.shared_size:
            yield from self._gather(self.tokens, shape.shared_size, ranks)
        yield from self._back_to_groups()

    def dispatched_experts(self) -> Iterator[float]:
        shape, ranks, team = self.shape, self.layout.ranks, self.layout.team
        own = self.group_tokens / team
        row = shape.hidden * self.value_bytes
        row_out = shape.hidden + 4 if self.int8_rows else row
        if self.layout.deepep == "normal":
            yield self._counts()
            yield own * shape.top_k * (ranks - 1) / ranks * row_out
        else:
            elsewhere = shape.experts - shape.experts // ranks
            chosen = 1 - math.comb(elsewhere, shape.top_k) / math.comb(shape.experts, shape.top_k)
            yield own * (ranks - 1) * shape.top_k * INDEX_BYTES
            yield own * (ranks - 1) * chosen * row_out
        yield (self.tokens - own) * shape.top_k / ranks * row
        if team > 1:
            yield own * (team - 1) * row

    def embedding(self) -> Iterator[float]:
        return self._gather(self.group_tokens, self.shape.hidden, self.layout.team)

    def head(self) -> Iterator[float]:
        """The first rank receives the logits, and sends none."""
        if not self.layout.own_head:
            yield from self._to_other_groups()
            ranks, rows = self.layout.ranks, self.tokens
        else:
            ranks, rows = self.layout.team, self.group_tokens
        if ranks > 1 and rows:
            yield 0

    def all_layers(self) -> list[float]:
        sparse = self.dispatched_experts() if self.layout.deepep else self.cut_experts()
        return (
            [*self.attention()] * self.shape.layers
            + [*self.dense()] * self.shape.dense_layers
            + [*sparse] * self.shape.sparse_layers
        )

    def collectives(self) -> list[float]:
        return [*self.embedding(), *self.all_layers(), *self.head()]


# ---- The estimate ----


@dataclass(frozen=True)
class Model:
    name: str
    shape: Shape
    vocabulary: int
    attention_weights: int  # of a layer
    kv_heads: int
    kv_values: int  # of a token in a layer

    def weights(self, layout: Layout, experts: float) -> float:
        """Those of one rank's layers and head, with this many of each layer's experts."""
        shape, ranks, mlp = self.shape, layout.ranks, 3 * self.shape.hidden
        shared = shape.shared_size / (1 if layout.deepep else ranks)
        return (
            shape.layers * self.attention_weights / layout.team
            + shape.dense_layers * mlp * shape.dense_size / ranks
            + shape.sparse_layers * mlp * (shared + experts * shape.expert_size / ranks)
            + self.vocabulary * shape.hidden / (layout.team if layout.own_head else ranks)
        )


MODELS = (
    Model(
        "Qwen3-235B-A22B",
        Shape(4096, 64 * 128, experts=128, top_k=8, expert_size=1536, sparse_layers=94),
        vocabulary=151936,
        attention_weights=4096 * 128 * (64 + 4 + 4 + 64),
        kv_heads=4,
        kv_values=2 * 4 * 128,
    ),
    Model(
        "DeepSeek-V3",
        Shape(7168, 128 * 128, 256, 8, 2048, 58, dense_layers=3, dense_size=18432, shared_size=2048),
        vocabulary=129280,
        attention_weights=7168 * (1536 + 576 + 128 * 128) + 128 * (1536 * 192 + 512 * 256),
        kv_heads=1,
        kv_values=576,
    ),
)


def estimate(model: Model, layout: Layout, tokens: int, hardware: argparse.Namespace) -> str:
    """A table row for a decode step, with int8 weights and 16-bit values, and nothing overlapped."""
    shape, group_tokens = model.shape, tokens / layout.attention_groups
    sent = Step(shape, layout, tokens, group_tokens, value_bytes=2, int8_rows=True).collectives()
    reached = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** tokens)
    cache = group_tokens * hardware.context * shape.layers * 2 * model.kv_values
    read = model.weights(layout, reached) + cache / min(layout.team, model.kv_heads)
    reading = read / (hardware.memory_rate * 1e9)
    sending = len(sent) * hardware.latency_us * 1e-6 + sum(sent) / (hardware.link_rate * 1e9)
    cells = [
        model.name,
        f"{layout.ranks}",
        f"{model.weights(layout, shape.experts) / 1e9:.1f}",
        f"{len(sent)}",
        f"{sum(sent) / group_tokens / 1e6:.1f}",
        f"{reading * 1e3:.1f}",
        f"{sending * 1e3:.1f}",
        f"{tokens / (reading + sending):,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def tables(hardware: argparse.Namespace) -> list[str]:
    """For one user on tensor parallelism, and for many on DP attention with low-latency dispatch."""
    head = (
        "| Model | Ranks | GB of weights a rank | Collectives a step | MB a rank sends a token "
        "| Reading, ms | Sending, ms | Tokens/s |\n| --- |" + " ---: |" * 7
    )
    cases = [(model, ranks) for model in MODELS for ranks in (8, 16, 32, 64)]
    alone = [estimate(model, Layout(ranks), 1, hardware) for model, ranks in cases]
    many = [
        estimate(model, Layout(ranks, ranks, ranks, "low_latency", True), hardware.batch * ranks, hardware)
        for model, ranks in cases
    ]
    return ["\n".join([head, *rows]) for rows in (alone, many)]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-rate", type=float, default=1200, help="GB/s that a rank reads")
    parser.add_argument("--link-rate", type=float, default=25, help="GB/s that a rank sends")
    parser.add_argument("--latency-us", type=float, default=20, help="of one collective")
    parser.add_argument("--context", type=int, default=2048, help="tokens in each request's cache")
    parser.add_argument("--batch", type=int, default=16, help="requests on each rank, in the second table")
    return parser


if __name__ == "__main__":
    print(*tables(parser().parse_args()), sep="\n\n")
