"""What the tokenizer tests share: the driver, awkward text, and small tokenizers shaped like real ones."""

import contextlib
import copy
import functools
import json
import random
import subprocess

from harness import tool
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

INVALID, UNSUPPORTED, NOT_FOUND, CORRUPT = 1, 2, 3, 4


class Driver:
    """Speaks to tests/tools/tokenizer.c."""

    def __init__(self, process, folder):
        self.process = process
        self.folder = folder

    def call(self, command, **request):
        self.process.stdin.write(json.dumps({"do": command, **request}).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def load_bytes(self, content):
        (self.folder / "tokenizer.json").write_bytes(content)
        return self.call("load", folder=str(self.folder))

    def load(self, description):
        """Loads a description, and returns the `tokenizers` package's reading of it."""
        text = json.dumps(description)
        reply = self.load_bytes(text.encode())
        assert "error" not in reply, reply
        return Tokenizer.from_str(text)


@contextlib.contextmanager
def open_driver(folder):
    with subprocess.Popen([tool("tokenizer")], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Driver(process, folder)
    assert process.returncode == 0


# fmt: off
FRAGMENTS = [
    "the", "The", "THE", "there", "other", "tokens", "camelCase", "HTTPServer", "snake_case", "a", "I",
    "G", "'s", "'S", "'t", "'re", "'VE", "'ll", "'d", "'m", "'ſ", "’s", "don't", " ", " ", " ", " ", "  ",
    "    ", "\n", "\n\n", "\r\n", "\r", "\t", " \n ", "\v", "\f", "\0", "\x1c", "\x7f", "\x85", "\xa0",
    "\xad", "\u180e", "\u2003", "\u200b", "\u200d", "\u2028", "\u3000", "\ufeff", "\ufffd", "0", "7",
    "42", "1234567", "3.14", "½", "²", "٣٤", "Ⅷ", "①", "１２", ".", ",", "!?", "...", "://", "/", "-",
    "_", "$", "+=", "(", ")", "[]", "{}", "<", "|>", '"', "\\", "^", "。", "、", "é", "e\u0301", "\u0301",
    "a\u0323\u0307", "a\u0307\u0323", "Å", "\u212b", "ß", "İ", "ΟΔΟΣ", "ǅ", "ﬁ", "㋿", "привет", "Мир",
    "世界", "你好", "々", "こんにちは", "カタカナ", "ｶﾞ", "한글", "\u1112\u1161\u11ab", "가\u11a7",
    "नमस्ते", "\u0958", "مرحبا", "ไทย", "😀", "👩\u200d👩\u200d👧", "🇩🇪", "\U0001fa77", "\U0001fae9",
    "\U00031350", "▁", "▁▁", "Ġ", "Ċ", "<0x41>", "<0xE4>",
]
# fmt: on


def random_text(rng, extra=(), length=24):
    """Fragments that sit on the edges of rules, `extra` ones, and any character at all."""

    def fragment():
        roll = rng.random()
        if roll < 0.15 and extra:
            token = rng.choice(extra)
            return token if roll < 0.12 else token[: rng.randrange(len(token))]
        if roll > 0.95:
            return chr(
                rng.choice([rng.randrange(0x800), rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)])
            )
        return rng.choice(FRAGMENTS)

    return "".join(fragment() for _ in range(rng.randrange(length)))


@functools.cache
def _train(byte_level):
    """Merges cross the borders of words, so that a wrong border gives other ids."""
    rng = random.Random(1)
    corpus = ["".join(rng.choices(FRAGMENTS, k=4)) for _ in range(4000)]
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        corpus = [text.replace(" ", "▁").translate(dict.fromkeys(map(ord, "\n世界😀é"))) for text in corpus]
        options = {"special_tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]}
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    )
    return json.loads(tokenizer.to_str())["model"]


def added(content, **flags):
    defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    return {"id": 0, "content": content, **defaults, **flags}


def sequence(key, *members):
    return {"type": "Sequence", key: list(members)}


def split(regex, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


def replace(pattern, content, kind="String"):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def byte_level(use_regex=False, add_prefix_space=False):
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def strip(content=" ", start=1, stop=0):
    return {"type": "Strip", "content": content, "start": start, "stop": stop}


def template(before, after=()):
    text = {"Sequence": {"id": "A", "type_id": 0}}
    single = [{"SpecialToken": {"id": "<", "type_id": 0}}, text, {"SpecialToken": {"id": ">", "type_id": 0}}]
    tokens = {
        name: {"id": name, "ids": list(ids), "tokens": ["?"] * len(ids)}
        for name, ids in [("<", before), (">", after)]
    }
    return {"type": "TemplateProcessing", "single": single, "pair": [text], "special_tokens": tokens}


def byte_bpe(*splits, use_regex=False, model=None, **parts):
    return {
        "added_tokens": [
            added("<|end|>"),
            added("<|im_start|>"),
            added("<think>", special=False),
            added("<｜a▁b｜>"),
        ],
        "pre_tokenizer": sequence("pretokenizers", *splits, byte_level(use_regex)),
        "decoder": byte_level(),
        "model": copy.deepcopy(_train(True)) | (model or {}),
    } | parts


PIECE_DECODERS = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]


def piece_bpe(model=None, **parts):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return {
        "added_tokens": [added("<unk>"), added("<s>"), added("</s>")],
        "normalizer": sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")),
        "post_processor": template([1]),
        "decoder": sequence("decoders", *PIECE_DECODERS, strip()),
        "model": copy.deepcopy(_train(False)) | options | (model or {}),
    } | parts


def with_merges_as_strings(description):
    description["model"]["merges"] = [
        "#version: 0.2",
        *(" ".join(pair) for pair in description["model"]["merges"]),
    ]
    return description


SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def words(letters, digits, trailing=r"\r\n"):
    return split(rf"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|{SPACES}")


def cased(suffix="", within=""):
    upper, lower = f"[{UPPER}{within}]", f"[{LOWER}{within}]"
    return f"{LEAD}{upper}*{lower}+{suffix}|{LEAD}{upper}+{lower}*{suffix}"


PLAIN = rf"{SUFFIX}|{LEAD}\p{{L}}+"
DIGITS = {"type": "Digits", "individual_digits": True}
WHOLE_WORDS = {"ignore_merges": True}

FAMILIES = {
    "gpt2": lambda: with_merges_as_strings(byte_bpe(use_regex=True, post_processor=byte_level())),
    "smollm2-granite": lambda: byte_bpe(DIGITS, use_regex=True),
    "llama3": lambda: byte_bpe(
        words(PLAIN, r"\p{N}{1,3}"),
        model=WHOLE_WORDS,
        post_processor=sequence("processors", byte_level(), template([1500])),
    ),
    "qwen": lambda: byte_bpe(
        words(PLAIN, r"\p{N}"),
        normalizer={"type": "NFC"},
        model={"continuing_subword_prefix": "", "end_of_word_suffix": ""},
    ),
    "tekken": lambda: byte_bpe(words(cased(), r"\p{N}", r"\r\n/"), model=WHOLE_WORDS),
    "gpt-oss": lambda: byte_bpe(words(cased(SUFFIX + "?"), r"\p{N}{1,3}", r"\r\n/"), model=WHOLE_WORDS),
    "kimi": lambda: byte_bpe(words(r"[\p{Han}]+|" + cased(SUFFIX + "?", r"&&[^\p{Han}]"), r"\p{N}{1,3}")),
    "phi4": lambda: byte_bpe(
        words(PLAIN, r"\p{N}{1,3}") | {"behavior": "Removed", "invert": True},
        added_tokens=[added("<|im_end|>", lstrip=True, rstrip=True)],
    ),
    "deepseek-v2": lambda: byte_bpe(
        *map(
            split,
            [
                r"[\r\n]",
                r"\s?[A-Za-zµÀ-ÖØ-öΑ-ωА-я]+",
                r"\s?[!-/:-~！-／‘-‟　-。]+",
                r"\s+$",
                "[一-龥ࠀ-一가-퟿]+",
            ],
        ),
        DIGITS,
        normalizer=sequence("normalizers"),
    ),
    "deepseek-v3": lambda: byte_bpe(
        split(r"\p{N}{1,3}"),
        split("[一-龥぀-ゟ゠-ヿ]+"),
        split(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
        ),
        added_tokens=[added("<｜end｜>"), added("<｜User｜>", special=False, normalized=True)],
    ),
    "llama2-tinyllama": piece_bpe,
    "llama2-normalized": lambda: piece_bpe(
        added_tokens=[added(text, normalized=True) for text in ["<s>", "</s>"]]
    ),
    "mistral": lambda: piece_bpe(normalizer=None, pre_tokenizer=metaspace("first", False)),
    "phi3": lambda: piece_bpe(
        added_tokens=[added("<s>"), added("</s>", rstrip=True), added("<|user|>", rstrip=True)]
    ),
    "gemma": lambda: piece_bpe(
        added_tokens=[added("<s>"), *(added(text * n, special=False) for text in "\n▁\t" for n in (1, 2, 3))],
        normalizer=replace(" ", "▁"),
        pre_tokenizer=split("", "MergedWithPrevious") | {"pattern": {"String": " "}},
        decoder=sequence("decoders", *PIECE_DECODERS),
    ),
}
