"""The soak's requests, each drawn from its number, and what in a reply must never vary."""

import dataclasses
import functools
import json
import random

from image_kit import QWEN_IMAGE, data_uri, encode, noise
from serving import parse_events

CHAT, GENERATE = "/v1/chat/completions", "/generate"
SENTENCE = "a warm wind rises over the dry field and the hawk turns on it without one beat of its wings"
WORDS = SENTENCE.split()
GENERATED_LISTS = ("input_token_logprobs", "output_token_logprobs", "output_top_logprobs")


@dataclasses.dataclass(frozen=True)
class Case:
    number: int
    kind: str
    path: str
    body: dict


def words(draw, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def opening(draw):
    """One of a few, so that prompts share their starts."""
    return words(random.Random(draw.randrange(6)), 24)


def picture(draw):
    image = noise(draw.randint(40, 150), draw.randint(40, 150), seed=draw.getrandbits(32))
    return data_uri(encode(image, draw.choice(["PNG", "JPEG"])))


def constraint(draw):
    word, most = draw.choice(WORDS), draw.randint(2, 200)
    fields = {
        word: {"type": "string", "maxLength": most},
        "count": {"type": "integer", "minimum": 0, "maximum": most},
        "tags": {"type": "array", "items": {"enum": draw.sample(WORDS, 3)}, "maxItems": 4},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return draw.choice(
        [
            {"json_schema": json.dumps(schema)},
            {"regex": rf"{word}: [a-z]{{2,{most}}} \d+\."},
            {"ebnf": f'root ::= "(" root* ")" | "{word}{most}" | [0-9]+ ","'},
        ]
    )


def sampling(draw):
    """Most replies outgrow the room that admission leaves them, which is what leads to retractions."""
    kinds = [
        {"temperature": 0},
        {"temperature": 0, "frequency_penalty": 0.7, "ignore_eos": True},
        {"temperature": 0.7, "top_k": 4, "repetition_penalty": 1.3},
        {"temperature": 1, "top_p": 0.9, "ignore_eos": True},
        {"temperature": 1, "stop": draw.sample("aeiou", 2), "n": 2},
    ]
    return draw.choice(kinds), draw.getrandbits(32), draw.choice([1, 12, 40, 200, 300])


def chat(draw, images=0, constrained=False):
    messages = [{"role": "system", "content": opening(draw)}]
    for _ in range(draw.randrange(3)):
        messages += [{"role": role, "content": words(draw, 6)} for role in ("user", "assistant")]
    parts = [{"type": "image_url", "image_url": {"url": picture(draw)}} for _ in range(images)]
    messages.append({"role": "user", "content": [*parts, {"type": "text", "text": words(draw, 12)}]})
    fields, seed, length = sampling(draw)
    body = {"messages": messages, "seed": seed, "max_tokens": length, "logprobs": True} | fields
    return CHAT, body | (constraint(draw) | {"ignore_eos": False} if constrained else {})


def generate(draw, images=0, constrained=False):
    fields, seed, length = sampling(draw)
    fields |= {"sampling_seed": seed, "max_new_tokens": length}
    return GENERATE, {
        "text": opening(draw) + QWEN_IMAGE * images + words(draw, 20),
        "image_data": [picture(draw) for _ in range(images)] or None,
        "sampling_params": fields | (constraint(draw) | {"ignore_eos": False} if constrained else {}),
        "return_logprob": True,
        "logprob_start_len": -1 if images else draw.choice([-1, -1, 0]),
        "top_logprobs_num": 2,
    }


KINDS = [
    ("chat", chat),
    ("text", generate),
    ("image", functools.partial(chat, images=1)),
    ("grammar", functools.partial(chat, constrained=True)),
    ("image", functools.partial(generate, images=2)),
    ("grammar", functools.partial(generate, constrained=True)),
    ("image and grammar", functools.partial(chat, images=1, constrained=True)),
]


@functools.lru_cache(1024)
def case(number):
    kind, make = KINDS[number % len(KINDS)]
    return Case(number, kind, *make(random.Random(number)))


def cache_filler(number):
    return Case(number, "filler", *chat(random.Random(f"filler {number}"), images=1, constrained=True))


def long_case(number, tokens, samples, top_logprobs):
    path, body = generate(random.Random(number), images=number % 2)
    fields = {"sampling_seed": number, "max_new_tokens": tokens, "n": samples, "ignore_eos": True}
    return Case(number, "long", path, body | {"sampling_params": fields, "top_logprobs_num": top_logprobs})


def _user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def _image(url):
    return {"type": "image_url", "image_url": {"url": url}}


_PNG = encode(noise(64, 64))

# The path, the body, the status, and a part of the message. Each fails at a different stage.
BAD_REQUESTS = [
    ("/nowhere", {}, 404, "no route"),
    (GENERATE, b'{"text": "cut short', 400, "not valid JSON"),
    (GENERATE, b"[" * 100, 400, "nests"),
    (GENERATE, {"text": "a", "sampling_params": {"temperature": "hot"}}, 400, "temperature"),
    (GENERATE, {"text": "a" * 5000}, 400, "5000"),
    (GENERATE, {"text": "a", "sampling_params": {"regex": "(a"}}, 400, "regex"),
    (GENERATE, {"text": "a", "sampling_params": {"stop_regex": "(a"}}, 400, "stop_regex"),
    (GENERATE, {"input_ids": [[5] * 50, [6] * 50, [1 << 20]]}, 400, "index 2"),
    (GENERATE, {"text": ["a", "b"], "rid": ["twin", "twin"]}, 400, "in flight"),
    (GENERATE, {"text": QWEN_IMAGE * 2, "image_data": data_uri(_PNG)}, 400, "image"),
    (CHAT, _user(_image(data_uri(_PNG)), _image(data_uri(_PNG[:5000]))), 400, "PNG"),
    (CHAT, _user(_image(data_uri(_PNG))) | {"json_schema": '{"type": "colour"}'}, 400, 'keyword "type"'),
]


def objects_of(text, streamed):
    """A stream's events, or a whole reply in the same form."""
    if streamed:
        return parse_events(text.decode())
    reply = json.loads(text)
    return [item | {"index": i} for i, item in enumerate(reply)] if isinstance(reply, list) else [reply]


def samples_of(path, objects):
    """What each sample came to, by its index. A chat's tokens carry their logprobs."""
    samples = {}
    for item in objects:
        assert "error" not in item, item
        if path == GENERATE:
            meta = item["meta_info"]
            sample = {"text": item["text"], "tokens": item["output_ids"], "finish": meta["finish_reason"]}
            samples[item.get("index", 0)] = sample | {name: meta.get(name) for name in GENERATED_LISTS}
        for choice in item.get("choices", []):
            sample = samples.setdefault(choice["index"], {"text": "", "tokens": []})
            sample["text"] += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            sample["tokens"] += (choice["logprobs"] or {}).get("content") or []
            sample["finish"] = choice["finish_reason"]
    return samples
