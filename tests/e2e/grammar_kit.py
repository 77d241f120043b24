"""What the grammar tests share: the driver, random walks, and llguidance as the oracle for masks."""

import contextlib
import functools
import json
import shutil
import subprocess

import llguidance
import numpy as np
import tokenizer_kit
from harness import tool
from tokenizers import Tokenizer


class GrammarError(Exception):
    def __init__(self, reply):
        super().__init__(reply["error"])
        self.status = reply["status"]


class Engine(tokenizer_kit.Driver):
    """Speaks to tests/tools/grammar.c, which holds one vocabulary, one grammar and one matcher."""

    def ask(self, command, **request):
        reply = self.call(command, **request)
        if "error" in reply:
            raise GrammarError(reply)
        return reply

    def load_vocabulary(self, end, padding):
        reply = self.ask("load", folder=str(self.folder), padding=padding)
        self.tokens = [bytes.fromhex(token) for token in reply["tokens"]]
        self.specials = reply["specials"]
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.end = self.tokenizer.token_to_id(end)
        self.lengths = np.array([len(token) for token in self.tokens])
        ordinary = set(range(len(self.tokens))) - set(self.specials)
        self.byte_tokens = {self.tokens[i][0]: i for i in ordinary if self.lengths[i] == 1}

    def compile(self, language, source):
        """Also starts a matcher."""
        reply = self.ask("compile", language=language, source=source)
        self.start()
        return reply

    def refusal(self, language, source):
        """The GrammarError that compiling must give."""
        reply = self.call("compile", language=language, source=source)
        assert "error" in reply, f"{source!r} compiles"
        return GrammarError(reply)

    def start(self, starts_text=False, end_tokens=None):
        self.ask(
            "start", starts_text=starts_text, end_tokens=[self.end] if end_tokens is None else end_tokens
        )

    def advance(self, *ids):
        """Whether it took them all. It stops before one that is not allowed."""
        return self.ask("advance", ids=[int(i) for i in ids])["taken"] == len(ids)

    def mask(self, check=False):
        """A bool for each token. `check` also tries each token alone."""
        return self.unpack(bytes.fromhex(self.ask("mask", check=check)["mask"]))

    def unpack(self, bits):
        return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")[: len(self.tokens)].astype(
            bool
        )

    def forced(self, most=1000):
        """The bytes that must come next, and the tokens offered for them."""
        reply = self.ask("forced", most=most)
        return bytes.fromhex(reply["text"]), reply["ids"]

    def spell(self, text):
        """A token for each byte, so none is special."""
        return [self.byte_tokens[byte] for byte in text.encode()]

    def matches(self, text):
        """Whether the grammar matches the whole of a text, or of a list of tokens."""
        self.start()
        return self.advance(*(self.spell(text) if isinstance(text, str) else text), self.end)

    def explore(self, alphabet, length):
        """Each text of these letters, up to a length, that can go on or end, and whether it can end."""
        self.start()
        return self.ask("explore", ids=self.spell(alphabet), length=length)["texts"]

    def text_of(self, ids):
        return b"".join(self.tokens[i] for i in ids if i != self.end)

    def pick(self, rng, mask):
        """Favours short tokens, among which are those that close things."""
        allowed = np.flatnonzero(mask)
        assert len(allowed) > 0, "a dead end"
        if mask[self.end] and rng.random() < 0.2:
            return self.end
        closers = [self.byte_tokens[byte] for byte in b'"]}),' if mask[self.byte_tokens[byte]]]
        if closers and rng.random() < 0.25:
            return rng.choice(closers)
        short = allowed[self.lengths[allowed] <= 2]
        return int(rng.choice(short if len(short) > 0 and rng.random() < 0.4 else allowed))

    def sample(self, rng, steps=200):
        """The text of a random walk from the start, or None if it does not end in time."""
        self.start()
        ids = []
        while len(ids) < steps:
            ids.append(self.pick(rng, self.mask()))
            assert self.advance(ids[-1])
            if ids[-1] == self.end:
                return self.text_of(ids).decode()
        return None

    @functools.cached_property
    def oracle_tokenizer(self):
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_OracleVocabulary(self)))

    def compare(self, oracle_grammar, rng, walks=3, steps=25):
        """Checks every mask along random walks against llguidance's, for a grammar from `oracle_form`."""
        for _ in range(walks):
            oracle = llguidance.LLMatcher(self.oracle_tokenizer, oracle_grammar, log_level=0)
            self.start()
            ids = []
            while len(ids) < steps and self.end not in ids:
                ours, theirs = self.mask(check=len(ids) % 4 == 0), self.unpack(oracle.compute_bitmask())
                assert not oracle.is_error(), oracle.get_error()
                differing = {self.tokens[i]: bool(ours[i]) for i in np.flatnonzero(ours != theirs)[:10]}
                assert not differing, f"after {self.text_of(ids)!r}, whether we allow each: {differing}"
                ids.append(self.pick(rng, ours))
                assert self.advance(ids[-1]) and oracle.consume_token(ids[-1])


def oracle_form(language, source):
    """A regex, EBNF, Lark or a JSON Schema's text, for llguidance."""
    if language == "regex":
        source = json.loads(llguidance.LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"]
    elif language == "ebnf":
        source = llguidance.grammar_from("gbnf", source).removeprefix("%llguidance {}")
    elif language == "json_schema":
        source = f"start: %json {source}"
    # Otherwise its masks allow only one spelling of forced text.
    return '%llguidance {"no_forcing": true}\n' + source


class _OracleVocabulary:
    bos_token_id = None

    def __init__(self, engine):
        self.engine = engine
        self.eos_token_id = engine.end
        self.special_token_ids = engine.specials
        self.tokens = [b"" if b"\xff" in token else token for token in engine.tokens]

    def __call__(self, text):
        return [self.engine.byte_tokens[byte] for byte in (text.encode() if isinstance(text, str) else text)]


@contextlib.contextmanager
def open_engine(folder, tokenizer, end, padding=0):
    """`tokenizer` is a description or a model's folder, and `end` the text of its end token."""
    if isinstance(tokenizer, dict):
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    else:
        shutil.copy(tokenizer / "tokenizer.json", folder)
    with subprocess.Popen([tool("grammar")], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        engine = Engine(process, folder)
        engine.load_vocabulary(end, padding)
        yield engine
    assert process.returncode == 0
