"""Makes varied chat prompts from prompts.toml, for those who have none of their own."""

import argparse
import json
import pathlib
import random
import re
import tomllib
from typing import Any

HELD_OUT_EVERY = 8
NUMBERS = {"a": (10, 99), "b": (20, 400), "c": (2, 9)}
# Small kinds run out of new prompts, so the search for them must end.
TRIES_PER_PROMPT = 20


def side(entries: list[str], held_out: bool) -> list[str]:
    return [entry for number, entry in enumerate(entries, 1) if (number % HELD_OUT_EVERY == 0) == held_out]


def split_topics(text: str) -> list[str]:
    entries = text[1:].strip().splitlines() if text.startswith("|") else text.split(",")
    return [entry.strip() for entry in entries]


def to_messages(text: str) -> list[dict[str, str]]:
    turns = re.split(r"\n> (.*)\n", text)
    return [{"role": ("user", "assistant")[number % 2], "content": turn} for number, turn in enumerate(turns)]


def make_prompts(source: dict[str, Any], count: int, held_out: bool, seed: int) -> list[str]:
    chance = random.Random(seed)
    topics = {name: side(split_topics(text), held_out) for name, text in source["topics"].items()}
    kinds = list(source["kinds"].values())

    def fill(slot: re.Match[str]) -> str:
        return (
            str(chance.randint(*NUMBERS[slot[1]])) if slot[1] in NUMBERS else chance.choice(topics[slot[1]])
        )

    prompts: dict[str, None] = {}
    for kind in chance.choices(kinds, [kind["share"] for kind in kinds], k=count * TRIES_PER_PROMPT):
        prompts[re.sub(r"\{(\w+)\}", fill, chance.choice(side(kind["wordings"], held_out)))] = None
        if len(prompts) == count:
            break
    return list(prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=pathlib.Path)
    parser.add_argument("--count", type=int, default=4000)
    parser.add_argument(
        "--held-out", action="store_true", help="use the wordings and topics kept from training"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    source = tomllib.loads(pathlib.Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    prompts = make_prompts(source, options.count, options.held_out, options.seed)
    options.output.write_text("".join(json.dumps({"messages": to_messages(text)}) + "\n" for text in prompts))
    print(f"{len(prompts)} prompts in {options.output}")


if __name__ == "__main__":
    main()
