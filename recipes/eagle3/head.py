"""Builds speculators' EAGLE3 model, gives it a good start, and writes it out.

A target's states and embeddings are dominated by a few directions, which slows learning badly. So the head is
trained on whitened inputs, and the whitening is multiplied into its weights when it is saved.
"""

import argparse
import copy
import pathlib
from dataclasses import dataclass
from typing import Any

import speculators
import torch
import transformers
from features import Sample
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

HEAD_SIZE = 64
ROPE_THETA = 1e6
COPYING_HEADS = 2
# Values of each attention head, from the end of both halves, that RoPE turns too slowly to matter.
STEADY = 16
STATISTICS_TOKENS = 40_000
DAMPING = 0.1
# The size of the first guesses against the target's states. At full size they are confidently wrong.
FIRST_CONFIDENCE = 0.55


@dataclass
class Bases:
    """Matrices that rows are multiplied by, into the coordinates of training."""

    taps: torch.Tensor
    embedding: torch.Tensor
    final: torch.Tensor


@dataclass
class Target:
    config: Any
    embeddings: torch.Tensor
    lm_head: torch.Tensor


def read_target(name: str) -> Target:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto").requires_grad_(False)
    lm_head = model.get_output_embeddings().weight.float() / getattr(model.config, "logits_scaling", 1)
    return Target(model.config, model.get_input_embeddings().weight.float(), lm_head)


def choose_vocabulary(samples: list[Sample], target_size: int, size: int) -> torch.Tensor:
    """The ids that most replies use. A small corpus misses many common tokens, so a prior adds those that
    the tokenizer merged first."""
    used = torch.cat([sample.tokens[sample.prompt_length :].unique() for sample in samples])
    prior = 0.2 * len(used) / (torch.arange(target_size) + 1000)
    return (torch.bincount(used, minlength=target_size) + prior).topk(size).indices.sort().values


def build(target: Target, vocabulary: torch.Tensor, options: argparse.Namespace) -> Any:
    width = target.embeddings.shape[1]
    heads = max(count for count in range(1, max(1, width // HEAD_SIZE) + 1) if width % count == 0)
    layer = transformers.LlamaConfig(
        vocab_size=len(target.embeddings),
        hidden_size=width,
        intermediate_size=options.mlp_size or width * 8 // 3 // 64 * 64,
        num_hidden_layers=1,
        num_attention_heads=heads,
        # Only values carry the token into the layer, so grouping them would be a bottleneck.
        num_key_value_heads=heads,
        head_dim=HEAD_SIZE,
        max_position_embeddings=target.config.max_position_embeddings,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_THETA},
        attn_implementation="sdpa",
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=len(vocabulary),
        eagle_aux_hidden_state_layer_ids=options.layers,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig.from_pretrained(options.model),
        ),
    )
    head = Eagle3DraftModel(config)
    t2d = torch.zeros(layer.vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    head.load_vocab_mappings(t2d, vocabulary - torch.arange(len(vocabulary)))
    return head


def rms(values: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    return values.square().mean(dim, keepdim=True).sqrt().clamp(min=1e-12)


def whitening(rows: torch.Tensor, damping: float) -> torch.Tensor:
    """Maps rows to their principal components, largest first, each scaled to a variance near one."""
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    return (directions * (variances + damping * variances.mean()).rsqrt()).flip(1)


def regression(inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """The weight of the linear layer that best predicts outputs from whitened inputs."""
    ridge = DAMPING * len(inputs) * torch.eye(inputs.shape[1])
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ outputs).T


def start_attention(attention: Any, embedding_to_logits: torch.Tensor) -> None:
    """Wires in two circuits that take much data to learn. A copying head finds earlier uses of the newest
    token and proposes what followed. The rest attend to their own position, to pass the newest token on."""
    width = len(embedding_to_logits)
    q, k, v = (getattr(attention, f"{name}_proj").weight.view(-1, HEAD_SIZE, 2 * width) for name in "qkv")
    o = attention.o_proj.weight.view(width, -1, HEAD_SIZE)
    steady = torch.arange(HEAD_SIZE).view(2, -1)[:, -STEADY:].flatten()
    embedding, hidden = torch.eye(2 * width).split(width)
    copying = min(COPYING_HEADS, len(q) - 1)
    for number in range(copying):
        keys = slice(number * len(steady), (number + 1) * len(steady))
        values = slice(number * HEAD_SIZE, (number + 1) * HEAD_SIZE)
        q[number], k[number] = 0, 0
        q[number, steady], k[number, steady] = 1.3 * embedding[keys], 1.3 * hidden[-HEAD_SIZE:][keys]
        v[number] = embedding_to_logits[values] @ embedding
        o[:, number] = 0.5 * torch.eye(width)[:, values]
    k[copying:] = q[copying:].normal_(std=(2 * width) ** -0.5)
    v[copying:].flatten(0, 1)[:width] = embedding[: v[copying:].shape[0] * HEAD_SIZE]
    o[:, copying:].normal_(std=0.5 * width**-0.5)


def reply_rows(samples: list[Sample]) -> list[torch.Tensor]:
    """The tokens and taps of some reply positions, and the final state one position later."""
    rows, count = [], 0
    for sample in samples:
        first = sample.prompt_length - 1
        rows.append(
            (sample.tokens[first:-1], sample.taps[first:-1].float(), sample.final[first + 1 :].float())
        )
        count += len(sample.tokens) - first
        if count >= STATISTICS_TOKENS:
            break
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def start(head: Any, target: Target, vocabulary: torch.Tensor, samples: list[Sample]) -> Bases:
    """Fits the bases, and sets the first weights. Call it without gradients."""
    tokens, taps, final = reply_rows(samples)
    embeddings = torch.nn.functional.rms_norm(
        target.embeddings, [head.hidden_size], eps=head.config.transformer_layer_config.rms_norm_eps
    )
    # Softmax ignores what all rows share.
    lm_head = target.lm_head[vocabulary] - target.lm_head[vocabulary].mean(0)
    to_logits = whitening(lm_head, 1e-3)
    from_final = torch.linalg.inv(to_logits).T
    final_scale, tap_scales = rms(final @ from_final, 0), rms(taps, 0)
    bases = Bases(
        taps=whitening(taps / tap_scales, DAMPING) / tap_scales.T,
        embedding=whitening(embeddings[vocabulary], DAMPING / 10),
        final=from_final / final_scale,
    )
    embeddings = embeddings @ bases.embedding
    head.embed_tokens.weight.copy_(embeddings)
    head.layers[0].input_layernorm = torch.nn.Identity()
    head.lm_head.weight.copy_(lm_head @ to_logits * final_scale)
    head.lm_head.requires_grad_(False)

    # h starts as a linear guess at the next final state, but ends with its own token for the copying heads.
    wanted = torch.cat([(final @ bases.final)[:, :-HEAD_SIZE], embeddings[tokens, :HEAD_SIZE]], dim=1)
    head.fc.weight.copy_(regression(taps @ bases.taps, wanted))
    own_logit = lm_head @ to_logits * final_scale.median() / final_scale
    start_attention(head.layers[0].self_attn, regression(embeddings[vocabulary], own_logit))
    head.norm.weight.fill_(FIRST_CONFIDENCE)
    return bases


def save(head: Any, target: Target, bases: Bases, folder: pathlib.Path) -> None:
    """Writes a head that reads the target's own states."""
    weights = {name: value.clone() for name, value in head.state_dict().items()}
    # Servers can share the target's, but speculators leaves them unset when the file has none.
    weights["embed_tokens.weight"] = target.embeddings
    weights["fc.weight"] = weights["fc.weight"] @ bases.taps.T
    weights["layers.0.input_layernorm.weight"] = torch.ones(head.hidden_size)
    for name in "qkv":
        columns = weights[f"layers.0.self_attn.{name}_proj.weight"][:, : head.hidden_size]
        columns.copy_(columns @ bases.embedding.T)
    weights = {
        name: value.bfloat16() if value.is_floating_point() else value for name, value in weights.items()
    }
    copy.deepcopy(head).bfloat16().save_pretrained(folder, state_dict=weights)
