"""What each request field does, on each of the three routes, against SGLang's rules worked out in NumPy."""

import contextlib
import json
import typing

import constant_model
import numpy as np
import pytest
from constant_model import LOGITS, START_TOKEN, A, B, C
from harness import serve
from serving import END_TOKEN, LONG, post, read_response, stream, wait_for_load
from test_no_repeat import processor

GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
NATIVE_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
TOP_LEVEL = {"rid", "priority", "cache_salt", "extra_key", "custom_logit_processor"}

# Greedy decoding then gives "abcd": each penalty is larger than the spread of the logits.
IN_TURN = {"frequency_penalty": 2, "presence_penalty": 2, "max_tokens": 4}


class Sample(typing.NamedTuple):
    text: str
    matched: str | int | None
    logprobs: list


class Route:
    """Takes OpenAI's names, and asks greedily unless told otherwise."""

    def __init__(self, server, path):
        self.server, self.path = server, path

    def body(self, prompt="aaaa", **fields):
        fields = {"temperature": 0, "max_tokens": 6} | fields
        if self.path == COMPLETIONS:
            return {"prompt": prompt, "logprobs": 0} | fields
        if self.path == CHAT:
            return {"messages": [{"role": "user", "content": prompt}], "logprobs": True} | fields
        top = {name: fields.pop(name) for name in TOP_LEVEL & fields.keys()}
        sampling = {NATIVE_NAMES.get(name, name): value for name, value in fields.items()}
        return {"text": prompt, "sampling_params": sampling, "return_logprob": True} | top

    def samples(self, **fields):
        reply = self.server.call(self.path, self.body(**fields))
        if self.path == GENERATE:
            reply = {"choices": reply if isinstance(reply, list) else [reply]}
        return [self.read(choice) for choice in reply["choices"]]

    def read(self, choice):
        if self.path == GENERATE:
            meta = choice["meta_info"]
            logprobs = [triple[0] for triple in meta["output_token_logprobs"]]
            return Sample(choice["text"], meta["finish_reason"].get("matched"), logprobs)
        if self.path == COMPLETIONS:
            return Sample(choice["text"], choice["matched_stop"], choice["logprobs"]["token_logprobs"])
        logprobs = [score["logprob"] for score in choice["logprobs"]["content"]]
        return Sample(choice["message"]["content"], choice["matched_stop"], logprobs)

    def ending(self, **fields):
        (sample,) = self.samples(**fields)
        return sample.text, sample.matched

    def cached_tokens(self, reply):
        if self.path == GENERATE:
            return reply["meta_info"]["cached_tokens"]
        return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--enable-cache-report", "--schedule-policy", "priority", "--max-running-requests", 1)
    flags += ("--enable-custom-logit-processor", "--served-model-name", "constant", "--threads", 1)
    with serve(constant_model.write(tmp_path_factory.mktemp("model")), *flags) as server:
        yield server


@pytest.fixture(params=[GENERATE, COMPLETIONS, CHAT])
def route(request, server):
    return Route(server, request.param)


def logprobs_after(
    generated, temperature=0, frequency_penalty=0, presence_penalty=0, repetition_penalty=1, logit_bias=None
):
    """The penalties count generated tokens only, and a temperature of 0 scales nothing."""
    counts = np.bincount(np.array(generated, int), minlength=len(LOGITS))
    logits = LOGITS - frequency_penalty * counts - presence_penalty * (counts > 0)
    repeated = np.where(logits > 0, logits / repetition_penalty, logits * repetition_penalty)
    logits = np.where(counts > 0, repeated, logits)
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    logits /= temperature or 1
    return logits - np.logaddexp.reduce(logits)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.5},
        {"temperature": 2},
        {"frequency_penalty": 0.35},
        {"frequency_penalty": -0.35},
        {"presence_penalty": 0.7},
        {"repetition_penalty": 1.9},
        {"logit_bias": {C: 1.5, A: -1}},
        {
            "temperature": 0.8,
            "frequency_penalty": 1.1,
            "presence_penalty": 0.4,
            "repetition_penalty": 1.3,
            "logit_bias": {B: 2},
        },
    ],
    ids=lambda fields: "+".join(fields),
)
def test_what_changes_the_logits(route, fields):
    (sample,) = route.samples(max_tokens=12, seed=1, **fields)
    tokens = list(sample.text.encode())
    expected = [logprobs_after(tokens[:i], **fields) for i in range(12)]
    assert sample.logprobs == pytest.approx(
        [row[t] for row, t in zip(expected, tokens, strict=True)], abs=1e-5
    )
    assert "temperature" in fields or tokens == [row.argmax() for row in expected]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, "abcd"),
        ({"top_k": 3}, "abc"),
        ({"top_p": 0.5}, "ab"),
        ({"min_p": 0.25}, "abc"),
        ({"top_k": 2, "top_p": 0.55}, "ab"),  # renormalized after top_k, "a" alone would have 0.62
        ({"temperature": 0.5, "min_p": 0.25}, "ab"),
    ],
    ids=str,
)
def test_filters_choose_what_is_drawn_and_leave_the_logprobs(route, fields, kept):
    fields = {"temperature": 1} | fields
    (sample,) = route.samples(max_tokens=200, seed=1, **fields)
    assert set(sample.text) == set(kept)
    unfiltered = logprobs_after([], fields["temperature"])
    assert sample.logprobs == pytest.approx(unfiltered[list(sample.text.encode())], abs=1e-5)


def test_a_temperature_near_zero_is_greedy_and_scales_nothing(route):
    assert route.samples(temperature=1e-7) == route.samples(temperature=0)


def test_chat_alone_starts_from_the_models_own_sampling(tmp_path):
    """test_flag_effects.py has top_p, and test_openai_client.py top_k."""
    own = {"temperature": 0.5, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(own | {"min_p": 0.25}))
    with serve(constant_model.write(tmp_path), "--threads", 1) as server:
        for path, fields, kept in [(CHAT, own, "ab"), (COMPLETIONS, {"temperature": 1}, "abcd")]:
            (sample,) = Route(server, path).samples(temperature=None, max_tokens=200, seed=1)
            tokens = list(sample.text.encode())
            expected = [logprobs_after(tokens[:i], **fields)[token] for i, token in enumerate(tokens)]
            assert sample.logprobs == pytest.approx(expected, abs=1e-5)
            assert set(sample.text) == set(kept)


@pytest.mark.parametrize(("whitelist", "text"), [([], "bacada"), ([B], "babbbb")], ids=str)
def test_the_no_repeat_rule_is_asked_for_in_either_way(route, whitelist, text):
    params = {"ngram_size": 2, "window_size": 20, "whitelist_token_ids": whitelist}
    assert route.ending(custom_logit_processor=processor(), custom_params=params)[0] == text
    assert route.ending(**{f"no_repeat_{name}": value for name, value in params.items()})[0] == text


def test_n_gives_samples_of_their_own_and_a_seed_repeats_them(route):
    def texts(seed):
        return [sample.text for sample in route.samples(n=3, temperature=1, max_tokens=30, seed=seed)]

    assert texts(1) == texts(1) and len({*texts(1), *texts(2)}) == 6


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("abcd", None)),
        ({"stop": "bc"}, ("a", "bc")),
        ({"stop": ["x", "c"], "no_stop_trim": True}, ("abc", "c")),
        ({"stop": "c", "ignore_eos": True}, ("ab", "c")),
        ({"stop_regex": "b[c-d]"}, ("a", "b[c-d]")),
        ({"stop_regex": ["x+", "b[c-d]"], "no_stop_trim": True}, ("abc", "b[c-d]")),
        ({"stop_regex": "b[^c]"}, ("abcd", None)),
        ({"stop_token_ids": [C]}, ("ab", C)),
        ({"stop_token_ids": [C], "no_stop_trim": True}, ("abc", C)),
        ({"stop_token_ids": [C], "ignore_eos": True}, ("abcd", None)),
        ({"stop_token_ids": [C], "stop": "bc"}, ("ab", C)),  # a token that is trimmed has no text
        ({"stop_token_ids": [C], "stop": "bc", "no_stop_trim": True}, ("abc", "bc")),
        ({"stop_token_ids": [B], "min_tokens": 2}, ("ac", B)),
        ({"logit_bias": {END_TOKEN: 50}}, ("", END_TOKEN)),
        ({"logit_bias": {END_TOKEN: 50}, "min_tokens": 3}, ("abc", END_TOKEN)),
        ({"logit_bias": {END_TOKEN: 33.5}, "ignore_eos": True}, ("abc", None)),
        ({"logit_bias": {START_TOKEN: 33.5}}, ("abc", None)),
        ({"logit_bias": {START_TOKEN: 33.5}, "skip_special_tokens": False}, ("<s>abc", None)),
    ],
    ids=str,
)
def test_how_a_reply_ends(route, fields, ending):
    assert route.ending(**IN_TURN, **fields) == ending


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("generation_config.json", {"eos_token_id": START_TOKEN}),
        ("tokenizer_config.json", {"eos_token": "<s>"}),
    ],
    ids=["generation_config", "tokenizer_config"],
)
def test_each_of_the_models_files_adds_its_end_token(tmp_path, file, keys):
    (tmp_path / file).write_text(json.dumps(keys))
    with serve(constant_model.write(tmp_path), "--threads", 1) as server:
        for token in [START_TOKEN, END_TOKEN]:
            assert Route(server, GENERATE).ending(logit_bias={token: 50}) == ("", token)


def test_a_chat_runs_to_the_end_of_the_context(tmp_path):
    with serve(constant_model.write(tmp_path), "--context-length", 205, "--threads", 1) as server:
        assert Route(server, CHAT).ending(max_tokens=None) == ("a" * 200, None)


def test_no_part_of_a_pattern_that_stops_is_streamed(server):
    body = Route(server, COMPLETIONS).body(**IN_TURN, stop_regex="b.*d")
    assert "".join(event["choices"][0]["text"] for event in stream(server, COMPLETIONS, body)) == "a"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"regex": "[b-d]x"}, "bx"),
        ({"ebnf": 'root ::= ("c" | "d") "!"'}, "c!"),
        ({"json_schema": json.dumps({"enum": ["d", "c"]})}, '"c"'),
        (
            {
                "structural_tag": json.dumps(
                    {"type": "structural_tag", "format": {"type": "const_string", "value": "hi"}}
                )
            },
            "hi",
        ),
    ],
    ids=["regex", "ebnf", "json_schema", "structural_tag"],
)
def test_a_constraint_leaves_the_likeliest_reply_that_fits(route, fields, text):
    assert route.ending(**fields)[0] == text


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_salts_keep_prefixes_apart(server, route, field):
    server.call("/flush_cache?timeout=60")
    replies = [server.call(route.path, route.body(**{field: salt})) for salt in ["x", "y", "x"]]
    assert [route.cached_tokens(reply) for reply in replies] == [0, 0, 4]


def test_each_prompt_of_a_batch_may_have_its_own_salt_and_logprobs(server):
    server.call("/flush_cache?timeout=60")
    server.call(GENERATE, Route(server, GENERATE).body(cache_salt="x"))
    batch = Route(server, GENERATE).body(["aaaa"] * 3, cache_salt=["x", "y", "z"])
    batch |= {"logprob_start_len": [-1, -1, 3], "top_logprobs_num": [1, 2, 3]}
    metas = [reply["meta_info"] for reply in server.call(GENERATE, batch)]
    assert [meta["cached_tokens"] for meta in metas] == [4, 0, 0]
    assert [len(meta["input_token_logprobs"]) for meta in metas] == [0, 0, 2]
    assert [len(meta["output_top_logprobs"][0]) for meta in metas] == [1, 2, 3]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_reply_repeats_the_model_or_has_the_served_name(server, path):
    bodies = [Route(server, path).body(model=model) for model in ["other", None]]
    assert [server.call(path, body)["model"] for body in bodies] == ["other", "constant"]


def test_a_rid_names_the_reply_and_aborts_it(server, route):
    with post(server, route.path, route.body(rid="mine", max_tokens=250_000)) as client:
        wait_for_load(server, running=1)
        server.call("/abort_request", {"rid": "mine"})
        reply = json.load(read_response(client))
    if route.path == GENERATE:
        assert (reply["meta_info"]["id"], reply["meta_info"]["finish_reason"]["type"]) == ("mine", "abort")
    else:
        assert (reply["id"], reply["choices"][0]["finish_reason"]) == ("mine", "abort")


def test_a_later_request_of_higher_priority_computes_the_prompt(server, route):
    server.call("/flush_cache?timeout=60")
    with contextlib.ExitStack() as stack:
        blocker = stack.enter_context(post(server, GENERATE, LONG))
        wait_for_load(server, running=1)
        clients = []
        for priority in [0, 1]:
            clients.append(stack.enter_context(post(server, route.path, route.body(priority=priority))))
            wait_for_load(server, running=1, waiting=len(clients))
        blocker.close()
        assert [route.cached_tokens(json.load(read_response(client))) for client in clients] == [4, 0]


def test_text_gets_the_tokenizers_special_tokens_and_a_chat_only_its_templates(server, route):
    reply = server.call(route.path, route.body("ab"))
    assert (reply.get("usage") or reply["meta_info"])["prompt_tokens"] == 3


def test_tokenize_may_leave_the_special_tokens_out(server):
    assert server.call("/tokenize", {"prompt": "ab"})["tokens"] == [START_TOKEN, A, B]
    assert server.call("/tokenize", {"prompt": "ab", "add_special_tokens": False})["tokens"] == [A, B]


def test_what_sets_the_templates_variables(tmp_path):
    """chat_template_kwargs wins over reasoning_effort, and both win over the flag."""
    template = (
        "{{ add_generation_prompt }} {{ reasoning_effort }} {{ thinking }} {{ enable_thinking }} {{ mood }}"
    )
    (constant_model.write(tmp_path) / "chat_template.jinja").write_text(template)
    defaults = json.dumps({"thinking": "flag", "mood": "calm"})
    with serve(tmp_path, "--default-chat-template-kwargs", defaults, "--threads", 1) as server:
        for fields, prompt in [
            ({}, "True  flag  calm"),
            ({"add_generation_prompt": False}, "False  flag  calm"),
            ({"reasoning_effort": "low"}, "True low True True calm"),
            ({"reasoning_effort": "none"}, "True none False False calm"),
            (
                {"reasoning_effort": "low", "chat_template_kwargs": {"thinking": False, "mood": "sad"}},
                "True low False True sad",
            ),
        ]:
            body = Route(server, CHAT).body(**fields)
            assert bytes(server.call("/tokenize", body)["tokens"]).decode() == prompt
            assert server.call(CHAT, body)["usage"]["prompt_tokens"] == len(prompt)
