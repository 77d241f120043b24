"""Runs the target over generate.py's replies once, and stores its hidden states. Run it again to resume."""

import argparse
import copy
import itertools
import json
import pathlib
import sys
import time
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
import transformers

SHARD_RECORDS = 64
BATCH_TOKENS = 1024
FINAL = "final"


@dataclass
class Sample:
    tokens: torch.Tensor
    taps: torch.Tensor  # The inputs of the tapped layers, side by side.
    final: torch.Tensor  # What the target's head reads.
    prompt_length: int
    shared_length: int  # Leading tokens that the whole shard has in common, such as a system prompt.


def read_samples(folder: pathlib.Path, layers: list[int]) -> list[Sample]:
    samples = []
    for path in sorted(folder.glob("*.safetensors")):
        shard = safetensors.torch.load_file(path)
        if missing := [layer for layer in layers if str(layer) not in shard]:
            sys.exit(f"{path} lacks layers {missing}: give the same --layers to features.py and train.py")
        taps = torch.cat([shard[str(layer)] for layer in layers], dim=1)
        parts = [values.split(shard["lengths"].tolist()) for values in (shard["tokens"], taps, shard[FINAL])]
        for tokens, tapped, final, prompt in zip(*parts, shard["prompt_lengths"].tolist(), strict=True):
            samples.append(Sample(tokens, tapped, final, prompt, int(shard["shared_length"])))
    if not samples:
        sys.exit(f"{folder} holds no features: run features.py first")
    return samples


def default_layers(config: Any) -> list[int]:
    """One that still names the token, and two late ones, from which a head learns with less data."""
    count = config.num_hidden_layers
    return [1, count * 4 // 5, count - 1]


def run(model: Any, tokens: torch.Tensor, layers: list[int], cache: Any) -> tuple[torch.Tensor, Any]:
    """Returns [row, position, layer, width], with the final state as one more layer."""
    output = model(tokens, past_key_values=cache, use_cache=True, output_hidden_states=True)
    states = torch.stack([output.hidden_states[layer] for layer in [*layers, -1]], dim=2)
    return states.bfloat16(), output.past_key_values


def make_shard(model: Any, records: list[dict[str, Any]], layers: list[int]) -> dict[str, torch.Tensor]:
    records = sorted(records, key=lambda record: -len(record["prompt"] + record["reply"]))
    texts = [torch.tensor(record["prompt"] + record["reply"]) for record in records]
    columns = zip(*(record["prompt"] for record in records), strict=False)
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    prefix, prefix_cache = run(model, texts[0][None, :shared], layers, None) if shared else (None, None)
    states: list[torch.Tensor] = []
    while rest := texts[len(states) :]:
        batch = [text[shared:] for text in rest[: max(1, BATCH_TOKENS // len(rest[0]))]]
        cache = copy.deepcopy(prefix_cache)
        if cache is not None:
            cache.batch_repeat_interleave(len(batch))
        # Padding comes last, where causal attention never looks, so it needs no mask.
        rows, _ = run(model, torch.nn.utils.rnn.pad_sequence(batch, batch_first=True), layers, cache)
        if prefix is not None:
            rows = torch.cat([prefix.expand(len(batch), -1, -1, -1), rows], dim=1)
        states += [row[: len(text)] for row, text in zip(rows, rest, strict=False)]
    by_layer = zip([*layers, FINAL], torch.cat(states).unbind(1), strict=True)
    return {str(layer): values.contiguous() for layer, values in by_layer} | {
        "tokens": torch.cat(texts),
        "lengths": torch.tensor([len(text) for text in texts]),
        "prompt_lengths": torch.tensor([len(record["prompt"]) for record in records]),
        "shared_length": torch.tensor(shared),
    }


def stored_records(folder: pathlib.Path) -> int:
    return sum(len(safetensors.torch.load_file(path)["lengths"]) for path in folder.glob("*.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the target's folder or hub id")
    parser.add_argument("replies", type=pathlib.Path)
    parser.add_argument("output", type=pathlib.Path)
    parser.add_argument(
        "--layers", type=int, nargs="+", help="layers whose inputs to store; a head uses three"
    )
    options = parser.parse_args()
    model = transformers.AutoModel.from_pretrained(options.model, dtype=torch.float32)
    layers = options.layers or default_layers(model.config)
    if not all(0 <= layer < model.config.num_hidden_layers for layer in layers):
        sys.exit(f"--layers is {layers}, but the target has layers 0 to {model.config.num_hidden_layers - 1}")
    options.output.mkdir(parents=True, exist_ok=True)
    done = stored_records(options.output)
    with options.replies.open() as file, torch.inference_mode():
        # generate.py may be in the middle of the last line.
        lines = itertools.islice((line for line in file if line.endswith("\n")), done, None)
        while records := [json.loads(line) for line in itertools.islice(lines, SHARD_RECORDS)]:
            partial = options.output / f"{done:08}.partial"
            safetensors.torch.save_file(make_shard(model, records, layers), partial)
            partial.rename(partial.with_suffix(".safetensors"))
            done += len(records)
            print(f"{done} replies stored; {time.process_time():.0f} s of processor time", flush=True)


if __name__ == "__main__":
    main()
