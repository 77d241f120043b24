"""Writes GGUF files of random weights at published shapes, so that every server can load the same model."""

import pathlib
from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

HEAD_SIZE = 128
POOL_ROWS = 1021  # that are drawn for a matrix; the others repeat them, at an odd period


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    feed_forward: int
    vocabulary: int = 151936
    tied: bool = False
    experts: int = 0
    top_k: int = 0


SHAPES = {
    "qwen3-0.6b": Shape(28, 1024, 16, 8, 3072, tied=True),
    "qwen3-8b": Shape(36, 4096, 32, 8, 12288),
    # A twelfth of the layers and of the vocabulary, so that the head keeps its share of the work.
    "qwen3-30b-a3b": Shape(4, 2048, 32, 4, 768, vocabulary=12672, experts=128, top_k=8),
}
TYPES = {"bf16": Type.BF16, "Q8_0": Type.Q8_0, "Q4_0": Type.Q4_0}


def tensor_shapes(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, queries, keys = shape.hidden, shape.heads * HEAD_SIZE, shape.kv_heads * HEAD_SIZE
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    block = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_q_norm": (HEAD_SIZE,),
        "attn_k_norm": (HEAD_SIZE,),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        f"ffn_gate{suffix}": (*stack, shape.feed_forward, hidden),
        f"ffn_up{suffix}": (*stack, shape.feed_forward, hidden),
        f"ffn_down{suffix}": (*stack, hidden, shape.feed_forward),
    } | ({"ffn_gate_inp": (shape.experts, hidden)} if shape.experts else {})
    yield "token_embd", (shape.vocabulary, hidden)
    for layer in range(shape.layers):
        yield from ((f"blk.{layer}.{name}", size) for name, size in block.items())
    yield "output_norm", (hidden,)
    if not shape.tied:
        yield "output", (shape.vocabulary, hidden)


def draw(name: str, size: tuple[int, ...], kind: Type, random: np.random.Generator) -> NDArray[np.uint8]:
    """Blocks add little to a token's embedding, which keeps the routing of a prompt even."""
    rows = int(np.prod(size[:-1]))
    spread = 1 if name == "token_embd" else size[-1] ** -0.5
    spread *= 0.1 if "attn_output" in name or "ffn_down" in name else 1
    values = spread * random.standard_normal((min(rows, POOL_ROWS), size[-1]), np.float32)
    pool = gguf.quantize(values if len(size) > 1 else np.ones_like(values), kind).view(np.uint8)
    return np.resize(pool, (*size[:-1], pool.shape[-1]))


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Every token is printable, so that no server holds back a part of a character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    words = [f"w{number}" for number in range(size - len(alphabet) - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*words, *alphabet, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["w 0"])
    writer.add_eos_token_id(size - 1)


def write(path: pathlib.Path, shape: Shape, weights: str) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "qwen3")
    writer.add_block_count(shape.layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_expert_feed_forward_length(shape.feed_forward)
    add_vocabulary(writer, shape.vocabulary)

    tensors = [
        (name, size, Type.F32 if len(size) == 1 or "gate_inp" in name else TYPES[weights])
        for name, size in tensor_shapes(shape)
    ]
    for name, size, kind in tensors:
        stored = gguf.quant_shape_to_byte_shape(size, kind)
        writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), int(np.prod(stored)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for tensor in tensors:
        writer.write_tensor_data(draw(*tensor, random))
    writer.close()
