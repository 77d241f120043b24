"""Measures how often a saved head drafts what the target wrote, with speculators' own forward pass."""

import argparse
import pathlib
from typing import Any

import torch
from features import Sample, read_samples
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

STEPS = 3


def chain_lengths(head: Any, sample: Sample) -> list[int]:
    """For each token of the reply but the last, how many tokens drafted after it are right."""
    tokens = sample.tokens[None, 1:]
    drafts = head(sample.taps[None, :-1].float(), tokens, torch.zeros_like(tokens), ttt_steps=STEPS)
    ids = torch.cat(drafts)[:, sample.prompt_length - 1 : -1]
    if head.d2t is not None:
        ids = ids + head.d2t[ids]
    wanted = torch.nn.functional.pad(sample.tokens[sample.prompt_length + 1 :], (0, STEPS), value=-1)
    right = torch.stack([row == wanted[step : step + len(row)] for step, row in enumerate(ids)])
    lengths: list[int] = right.cumprod(0).sum(0).tolist()
    return lengths


def count_rounds(lengths: list[int], chain: int) -> int:
    """A round starts where the last draft failed, at a harder place than most, so a mean would flatter."""
    position = rounds = 0
    while position < len(lengths):
        position += 1 + min(chain, lengths[position])
        rounds += 1
    return rounds


def report(head: Any, samples: list[Sample]) -> str:
    with torch.no_grad():
        replies = [chain_lengths(head, sample) for sample in samples]
    lengths = [length for reply in replies for length in reply]
    reached = [sum(length >= step for length in lengths) for step in range(STEPS + 1)]
    lines = [f"{len(lengths)} tokens of {len(replies)} replies", "step  agreement  tokens a round"]
    for step in range(1, STEPS + 1):
        rounds = sum(count_rounds(reply, step) for reply in replies)
        agreement = reached[step] / max(1, reached[step - 1])
        lines.append(f"{step:4}  {agreement:9.3f}  {len(lengths) / max(1, rounds):14.2f}")
    return "\n".join(lines)


def report_saved(folder: pathlib.Path, features: pathlib.Path) -> str:
    config = Eagle3SpeculatorConfig.from_pretrained(folder)
    # The default, flex attention, needs a compiler and lengths that are multiples of its blocks.
    config.transformer_layer_config._attn_implementation = "sdpa"
    head = Eagle3DraftModel.from_pretrained(folder, config=config, dtype=torch.float32)
    return report(head, read_samples(features, head.target_layer_ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=pathlib.Path)
    parser.add_argument("features", type=pathlib.Path, help="features of replies made with --temperature 0")
    options = parser.parse_args()
    print(report_saved(options.head, options.features))


if __name__ == "__main__":
    main()
