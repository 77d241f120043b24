"""A tiny model that is built by hand to be a shift register, and drafts that know its rule.

A byte is four digits in base 4, a to d. The next token has

    a = b + 1 of this token, or b + 2 if its c and d are 0        b = c of the token before
    d = a of the token before that                                c = d of the token before

No draft knows the exception, which is its second guess. A head gets the first digit from its own token, the
next two from its features, and the last by attending exactly one position back. Each layer of the target adds
1 to a copy of the digits, and EAGLE3 takes one digit from that copy at each tap. So a wrong shift, tap,
position, cached key or vocabulary map spoils at least one digit.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray
from tiny_models import Tensors, TinyModel, class_keys
from tiny_shapes import Config

Matrix = NDArray[np.float64]

VOCABULARY, WIDTH, LAYERS, TAPS = 263, 64, 8, (2, 4, 5)
KEPT_TOKENS = np.array([token for token in range(256) if token % 29], np.int64)  # by the EAGLE3 head

# The stream has three groups of four one-hot digits, and then constants that keep its norm steady.
TOKEN, COPY, NEXT, STEADY = 0, 16, 32, 48
A, B, C, D = DIGITS = range(4)
LEVEL = 4.0
RMS = float(np.sqrt((16 * LEVEL**2 + 10) / WIDTH))
MARGIN = 5.0  # in logits, of each right digit
SHARPNESS = 16.0  # what attention's logit loses one position from where a head aims
THETA = 10000.0


def digits(token: int) -> list[int]:
    return [token >> shift & 3 for shift in (6, 4, 2, 0)]


def _next_a(token: int) -> int:
    return (digits(token)[B] + (2 if token % 16 == 0 else 1)) % 4


def continuation(prompt: list[int], count: int) -> list[int]:
    """What the target generates greedily, after at least three bytes."""
    tokens = list(prompt)
    for _ in range(count):
        oldest, before = digits(tokens[-3]), digits(tokens[-2])
        tokens.append(_next_a(tokens[-1]) << 6 | before[C] << 4 | before[D] << 2 | oldest[A])
    return tokens[len(prompt) :]


def _config(layers: int, head_size: int) -> Config:
    return class_keys("llama") | {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": head_size,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": THETA,
        "eos_token_id": None,
        "torch_dtype": "float16",
    }


DRAFT_CONFIG = _config(1, 80)


def _move(to: int, to_digit: int, source: int, digit: int, plus: int = 0) -> Matrix:
    matrix = np.zeros((WIDTH, WIDTH))
    for value in range(4):
        matrix[to + 4 * to_digit + (value + plus) % 4, source + 4 * digit + value] = 1
    return matrix


def _keep(group: int) -> Matrix:
    return np.diag((np.arange(WIDTH) // 16 == group // 16).astype(np.float64))


_GUESS_A = _move(NEXT, A, TOKEN, B, 1) + 0.5 * _move(NEXT, A, TOKEN, B, 2)
_PASS_B_AND_C = _move(NEXT, B, TOKEN, C) + _move(NEXT, C, TOKEN, D)
_PASS_D = _move(NEXT, D, TOKEN, A)
_NOTHING = np.zeros((WIDTH, WIDTH))
_ONES = np.ones(WIDTH)


def _one_hot(group: int) -> Matrix:
    """A row for each token. Those beyond the bytes are empty."""
    rows = np.zeros((VOCABULARY, WIDTH))
    for token in range(256):
        rows[token, [group + 4 * place + digit for place, digit in enumerate(digits(token))]] = 1
    return rows


def _embedding() -> Matrix:
    rows = _one_hot(TOKEN) + _one_hot(COPY)
    rows[:, STEADY:] = LEVEL
    rows[range(256), [NEXT + _next_a(token) for token in range(256)]] = 1
    return rows


_HEAD = MARGIN * RMS * _one_hot(NEXT)


def _block(prefix: str, size: int, moves: list[Matrix]) -> dict[str, Matrix]:
    """Head i looks i positions back, and adds moves[i] of the input there. Inputs are the stream over RMS."""
    frequencies = THETA ** (-np.arange(size // 2) / (size // 2))
    gain = np.sqrt(SHARPNESS * np.sqrt(size) / np.sum(1 - np.cos(frequencies)))
    steady = np.zeros(moves[0].shape[1])
    steady[STEADY:WIDTH] = gain * RMS / (16 * LEVEL)
    # Aiming a little short settles which neighbour is taken when positions skip the right one.
    angles = [back * frequencies for back in (0, 0.8, 1.8)]
    turned = [np.concatenate([np.cos(angle), -np.sin(angle)]) for angle in angles]
    spread = np.eye(size, WIDTH)
    return {
        f"{prefix}self_attn.q_proj.weight": np.outer(np.concatenate(turned), steady),
        f"{prefix}self_attn.k_proj.weight": np.outer(np.tile(turned[0], 3), steady),
        f"{prefix}self_attn.v_proj.weight": np.concatenate([spread @ move * RMS for move in moves]),
        f"{prefix}self_attn.o_proj.weight": np.tile(spread.T, 3),
        f"{prefix}post_attention_layernorm.weight": _ONES,
        f"{prefix}mlp.gate_proj.weight": np.eye(32, WIDTH),
        f"{prefix}mlp.up_proj.weight": np.eye(32, WIDTH),
        f"{prefix}mlp.down_proj.weight": 0.05 * np.eye(WIDTH, 32, -NEXT) * (np.arange(32) < 16),
    }


def _as_tensors(matrices: dict[str, Matrix]) -> Tensors:
    return {name: values.astype(np.float32) for name, values in matrices.items()}


def _decoder(layers: int, size: int, embedding: Matrix) -> Tensors:
    # The sign tells features after the final norm from those before it.
    tensors = {"model.norm.weight": _ONES - 2 * np.diag(_keep(TOKEN)), "lm_head.weight": _HEAD}
    for layer in range(layers):
        count = sum((_move(COPY, digit, TOKEN, digit, layer + 1) for digit in DIGITS), -_keep(COPY))
        moves = [count, _PASS_B_AND_C, _PASS_D] if layer == 0 else [count, _NOTHING, _NOTHING]
        tensors |= _block(f"model.layers.{layer}.", size, moves)
        tensors[f"model.layers.{layer}.input_layernorm.weight"] = _ONES
    return _as_tensors(tensors | {"model.embed_tokens.weight": embedding})


@dataclasses.dataclass(frozen=True)
class _Register(TinyModel):
    def tensors(self) -> Tensors:
        return _decoder(LAYERS, 128, _embedding())


TARGET = _Register("llama-register", _config(LAYERS, 128))


def standalone() -> Tensors:
    return _decoder(1, 80, _embedding() @ (np.eye(WIDTH) - _keep(NEXT) + _GUESS_A).T)


def eagle() -> Tensors:
    """Its stream is like the target's after the final norm, with the features' digit a kept in the copy."""
    from_token = (_keep(STEADY) - _keep(TOKEN) + _GUESS_A) / RMS
    from_features = -_PASS_B_AND_C - _move(COPY, A, TOKEN, A)
    block = _block("layers.0.", 80, [_NOTHING, _move(NEXT, D, COPY, A) / RMS, _NOTHING])
    return _as_tensors(block | {"fc.weight": np.hstack([from_token, from_features])})


def eagle3() -> Tensors:
    """Attention replaces the features' digits with the token's, for the head's next step."""
    taps = [_move(TOKEN, digit, COPY, digit, -layer) for digit, layer in zip((C, D, A), TAPS, strict=True)]
    here = np.hstack([_keep(TOKEN) + _GUESS_A, _PASS_B_AND_C - _keep(TOKEN) - _keep(NEXT)])
    block = _block("midlayer.", 80, [here, np.hstack([_NOTHING, _PASS_D]), 0 * here])
    norms = ("norm", "midlayer.input_layernorm", "midlayer.hidden_norm")
    return _as_tensors(
        block
        | {f"{norm}.weight": _ONES for norm in norms}
        | {"fc.weight": np.hstack([taps[0] + _keep(STEADY), *taps[1:]]), "lm_head.weight": _HEAD[KEPT_TOKENS]}
    )
