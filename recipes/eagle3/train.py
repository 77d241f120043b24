"""Trains an EAGLE3 draft head on stored features, writes it in speculators' layout, and evaluates it."""

import argparse
import pathlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import evaluate
import head as heads
import torch
import transformers
from features import Sample, default_layers, read_samples
from muon import Muon

ROW_TOKENS = 400
LONGEST_GAP = 1000
TEACHER_TOKENS = 32
TEACHER_TEMPERATURE = 0.8
STEP_DECAY = 0.7
WARM_UP = 0.02
NORM_RATE = 1e-2


@dataclass
class Lesson:
    """At draft position i: the target's taps at i, token i + 1, and what the target made of that token."""

    taps: torch.Tensor
    tokens: torch.Tensor
    final: torch.Tensor
    likely_ids: torch.Tensor
    probabilities: torch.Tensor
    scored: torch.Tensor
    positions: torch.Tensor


def make_lesson(head: Any, bases: heads.Bases, sample: Sample) -> Lesson:
    final = sample.final[1:-1].float() @ bases.final
    logits, ids = head.lm_head(final).topk(min(TEACHER_TOKENS, head.draft_vocab_size))
    positions = torch.arange(len(final))
    return Lesson(
        taps=(sample.taps[:-2].float() @ bases.taps).bfloat16(),
        tokens=sample.tokens[1:-1],
        final=final.bfloat16(),
        likely_ids=ids,
        probabilities=(logits / TEACHER_TEMPERATURE).softmax(1),
        scored=positions >= sample.prompt_length - 1,
        positions=positions,
    )


def join(parts: list[tuple[Lesson, int]], chance: random.Random) -> Lesson:
    """Makes one conversation of several: only the first keeps its shared prefix. Gaps in the positions show
    the head longer distances than short replies have."""
    pieces: list[dict[str, torch.Tensor]] = []
    position = 0
    for lesson, shared in parts:
        skipped = max(0, shared - 1) if pieces else 0
        piece = {name: values[skipped:] for name, values in vars(lesson).items()}
        piece["positions"] = piece["positions"] + position
        position += len(lesson.tokens) + chance.choice([0, chance.randrange(LONGEST_GAP)])
        pieces.append(piece)
    return Lesson(**{name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]})


def make_rows(lessons: list[tuple[Lesson, int]], chance: random.Random) -> Iterator[Lesson]:
    parts = []
    for part in chance.sample(lessons, len(lessons)):
        parts.append(part)
        if sum(len(lesson.tokens) for lesson, _ in parts) >= ROW_TOKENS:
            yield join(parts, chance)
            parts = []
    if parts:
        yield join(parts, chance)


def unrolled_loss(head: Any, row: Lesson, steps: int, options: argparse.Namespace) -> torch.Tensor:
    """Each later step reads the head's own output, and attends to the first step and to its own chain."""
    length = len(row.tokens)
    cache = transformers.DynamicCache()
    hidden = head.fc(row.taps.float() + options.noise * torch.randn(row.taps.shape))[None]
    mask, scored, loss = torch.ones(length, length, dtype=torch.bool).tril(), row.scored, 0
    for step in range(steps):
        ahead = torch.arange(length).roll(-step)
        inputs = torch.cat([head.embed_tokens(row.tokens[ahead])[None], hidden], dim=2)
        hidden = head.layers[0](
            inputs,
            attention_mask=mask[None, None] if step else None,
            past_key_values=cache,
            position_embeddings=head.rotary_emb(inputs, row.positions[None] + step),
        )
        scored = scored & row.scored[ahead]
        output, labels = head.norm(hidden[0, scored]), ahead[scored]
        logprobs = head.lm_head(output).log_softmax(1).gather(1, row.likely_ids[labels])
        cross_entropy = -(row.probabilities[labels] * logprobs).sum()
        # The target's whole state says more than its likeliest tokens do.
        error = (output - row.final[labels]).square().mean(1).sum()
        loss = loss + STEP_DECAY**step * (cross_entropy + options.state_weight * error)
        mask = torch.cat([mask, torch.eye(length, dtype=torch.bool)], dim=1)
    return loss / sum(STEP_DECAY**step for step in range(steps))


def choose_steps(share: float, chance: random.Random) -> int:
    """Later steps cost as much as the first and teach less, so only a share of rows takes each next one."""
    steps = 1
    while steps < evaluate.STEPS and chance.random() < share:
        steps += 1
    return steps


def train(head: Any, lessons: list[tuple[Lesson, int]], options: argparse.Namespace) -> Iterator[float]:
    """Yields each epoch's mean loss."""
    chance = random.Random(options.seed)
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    muon = Muon([parameter for parameter in trained if parameter.ndim == 2], options.weight_decay)
    adam = torch.optim.Adam([parameter for parameter in trained if parameter.ndim == 1])
    epoch_tokens = sum(int(lesson.scored.sum()) for lesson, _ in lessons)
    all_tokens, seen, waiting = epoch_tokens * options.epochs, 0, 0
    for _ in range(options.epochs):
        total = 0.0
        for row in make_rows(lessons, chance):
            steps = choose_steps(options.unrolling * seen / all_tokens, chance)
            loss = unrolled_loss(head, row, steps, options)
            (loss / options.batch_tokens).backward()
            total += loss.item()
            waiting += int(row.scored.sum())
            if waiting >= options.batch_tokens:
                share = min((seen + waiting) / all_tokens / WARM_UP, 1 - seen / all_tokens)
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                adam.param_groups[0]["lr"] = share * NORM_RATE
                adam.step()
                muon.step(share * options.learning_rate)
                head.zero_grad()
                seen, waiting = seen + waiting, 0
        yield total / epoch_tokens


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", help="the target's folder or hub id")
    parser.add_argument("features", type=pathlib.Path)
    parser.add_argument("held_out", type=pathlib.Path, help="features of greedy replies to other prompts")
    parser.add_argument("output", type=pathlib.Path)
    parser.add_argument("--layers", type=int, nargs=3, help="the target layers whose inputs the head reads")
    parser.add_argument("--vocabulary-size", type=int, default=8192, help="tokens that the head can draft")
    parser.add_argument("--mlp-size", type=int, help="instead of 8/3 of the target's width")
    parser.add_argument("--epochs", type=int, default=3, help="passes over the features")
    parser.add_argument("--unrolling", type=float, default=0.6, help="final chance of each further step")
    parser.add_argument("--batch-tokens", type=int, default=1200, help="reply tokens for each update")
    parser.add_argument("--learning-rate", type=float, default=0.025, help="Muon's highest")
    parser.add_argument("--weight-decay", type=float, default=0.05, help="Muon's")
    parser.add_argument("--noise", type=float, default=0.2, help="added to the whitened features")
    parser.add_argument(
        "--state-weight", type=float, default=5, help="of the error in the target's final state"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.manual_seed(options.seed)
    target = heads.read_target(options.model)
    options.layers = options.layers or default_layers(target.config)
    samples = read_samples(options.features, options.layers)
    size = len(target.lm_head)
    vocabulary = heads.choose_vocabulary(samples, size, min(size, options.vocabulary_size))
    head = heads.build(target, vocabulary, options)
    with torch.no_grad():
        bases = heads.start(head, target, vocabulary, samples)
        lessons = [(make_lesson(head, bases, sample), sample.shared_length) for sample in samples]
    tokens = sum(len(sample.tokens) - sample.prompt_length for sample in samples)
    print(f"training on {tokens} tokens of {len(samples)} replies", flush=True)
    for epoch, loss in enumerate(train(head, lessons, options), 1):
        heads.save(head, target, bases, options.output)
        print(f"epoch {epoch}: loss {loss:.3f}; {time.process_time():.0f} s of processor time", flush=True)
    print(evaluate.report_saved(options.output, options.held_out))


if __name__ == "__main__":
    main()
