"""The Engine's replies, which must be those of /generate."""

import asyncio
import collections
import contextlib
import ctypes
import json
import pickle
import re
import sys
import types

import numpy as np
import pytest
import transformers
import updraft
from engine_kit import GREEDY, SMALL, as_body, assert_same, comparable, engine_and_server, flush
from harness import ROOT, SANITIZED, run
from serving import END_TOKEN, ENDLESS, scripted_model, stream
from updraft import _prompts, _replies, _sampling

TEXT = "The capital of Österreich\0 is 世界"
SEEDED = {"sampling_seed": -(2**63), "max_new_tokens": 12}
SCORED = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [9, 4], "logprob_start_len": 2}
SCHEMA = {
    "type": "object",
    "properties": {"é": {"type": "boolean"}, "a": {"enum": [1, 2]}},
    "required": ["é", "a"],
}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>b</a>"}}
PULL = {"logit_bias": {"300": 9.5, "301": 9.25, "302": 9}}


@pytest.fixture(scope="module")
def pair(tiny_folder):
    """Without the cache, since what a batch's prompts find in it depends on their timing.

    The two draw the same seeds, as long as a request that only one of them gets brings its own.
    """
    flags = {"disable_radix_cache": True, "enable_custom_logit_processor": True, "random_seed": 7}
    with engine_and_server(tiny_folder, **SMALL, **flags) as both:
        yield both


# A baseline, and what is added to it.
EFFECTS = [
    ({}, {"max_new_tokens": 0}),
    ({}, {"sampling_seed": 2**63 - 1}),
    ({}, {"n": 3}),
    ({}, {"temperature": 0.3}),
    ({}, {"top_k": 5}),
    ({}, {"top_p": 0.1}),
    ({}, {"min_p": 0.9}),
    ({}, PULL),
    (PULL, {"frequency_penalty": 1.5}),
    (PULL, {"presence_penalty": -1}),
    (PULL, {"repetition_penalty": 1.9}),
    ({"logit_bias": {"300": 99}}, {"stop_token_ids": [7, 300]}),
    ({"logit_bias": {"300": 99}}, {"no_repeat_ngram_size": 2}),
    ({"logit_bias": {"300": 99}, "no_repeat_ngram_size": 2}, {"no_repeat_window_size": 2}),
    ({"logit_bias": {"300": 99}, "no_repeat_ngram_size": 2}, {"no_repeat_whitelist_token_ids": [300]}),
    ({}, {"stop": ["", "e", "\0"]}),
    ({}, {"stop_regex": "[aeiou]."}),
    ({"stop": "e"}, {"no_stop_trim": True}),
    ({"logit_bias": {str(END_TOKEN): 99}}, {"ignore_eos": True}),
    ({"logit_bias": {str(END_TOKEN): 99}}, {"min_new_tokens": 3}),
    ({"logit_bias": {"1": 99}}, {"skip_special_tokens": False}),
    ({}, {"json_schema": json.dumps(SCHEMA)}),
    ({}, {"json_schema": SCHEMA}),
    ({}, {"regex": "(yes|nö){2}"}),
    ({}, {"ebnf": 'root ::= "a" [0-9]'}),
    ({}, {"structural_tag": TAG}),
]


@pytest.mark.parametrize(("base", "change"), EFFECTS, ids=[next(iter(change)) for _, change in EFFECTS])
def test_each_sampling_parameter_has_the_servers_effect(pair, base, change):
    before = assert_same(pair, prompt=TEXT, sampling_params=SEEDED | base, return_logprob=True)
    assert (
        assert_same(pair, prompt=TEXT, sampling_params=SEEDED | base | change, return_logprob=True) != before
    )


def test_the_server_knows_no_other_sampling_parameter(pair):
    schemas = pair[1].call("/openapi.json")["components"]["schemas"]
    assert set(schemas["SamplingParams"]["properties"]) == set(_sampling.READERS)


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompt": TEXT},
        {"prompt": TEXT, "sampling_params": dict.fromkeys(set(_sampling.READERS) - {"max_new_tokens"})},
        {
            "prompt": [TEXT],
            "sampling_params": GREEDY | {"custom_params": {"a": 1}, "regex": "", "top_k": 4.0},
        },
        {"prompt": TEXT, "sampling_params": {"max_new_tokens": None, "stop": "q", "sampling_seed": 1}},
        {"prompt": TEXT, "sampling_params": SEEDED | {"n": 2}, **SCORED},
        {"prompt": TEXT, "sampling_params": GREEDY | {"top_k": 1, "max_new_tokens": 0}, **SCORED},
        {"prompt": TEXT, "sampling_params": GREEDY, **SCORED, "return_logprob": False},
        {"prompt": TEXT, "sampling_params": SEEDED | {"regex": "a"}, "require_reasoning": True},
        *(
            {"input_ids": [5, 6, 7], "sampling_params": GREEDY, **SCORED, "logprob_start_len": i}
            for i in (-1, 0, 2, 3)
        ),
        {"input_ids": [[5, 6], [7]], "sampling_params": GREEDY, "priority": 3, "routed_dp_rank": 0},
        {
            "prompt": ["One two three", "b", "Four five six"],
            "sampling_params": [SEEDED | {"n": 2}, None, GREEDY],
            "rid": ["x", "y", "z"],
            "cache_salt": ["a", None, ""],
            "return_logprob": [True, False, True],
            "logprob_start_len": [0, None, 1],
            "top_logprobs_num": [0, 1, 2],
            "token_ids_logprob": [None, [1], [8, 9]],
        },
    ],
)
def test_shapes(pair, arguments):
    assert_same(pair, **arguments)


def test_numpy_values_sets_and_integer_keys(pair):
    plain = {"top_k": 9, "temperature": 0.5, "ignore_eos": True, "stop_token_ids": [3], **SEEDED}
    other = {
        "top_k": np.int64(9),
        "temperature": np.float32(0.5),
        "ignore_eos": np.True_,
        "stop_token_ids": {3},
    }
    body = {"input_ids": [[5, 6], [7, 8]], "sampling_params": plain | {"logit_bias": {"9": 2}}}
    for ids in (np.array(body["input_ids"], np.uint16), [np.array([5, 6]), (np.int8(7), 8)]):
        assert_same(pair, body, input_ids=ids, sampling_params=SEEDED | other | {"logit_bias": {9: 2}})


@pytest.mark.parametrize("protocol", [4, 5])
def test_sglangs_no_repeat_processor(pair, monkeypatch, protocol):
    module, name = "sglang.srt.sampling.custom_logit_processor", "DeepseekOCRNoRepeatNGramLogitProcessor"
    processor = type(name, (), {"__module__": module})
    for holder in (module, "sglang"):
        monkeypatch.setitem(sys.modules, holder, types.SimpleNamespace(**{name: processor}))
    text = json.dumps({"callable": pickle.dumps(processor, protocol).hex()})
    replies = [
        assert_same(
            pair,
            prompt="a",
            sampling_params=GREEDY | {"logit_bias": {"300": 99}, "custom_params": custom},
            custom_logit_processor=text,
        )["output_ids"]
        for custom in (
            {"ngram_size": 2, "window_size": 9},
            {"ngram_size": 2},
            {"ngram_size": 2, "window_size": 9, "whitelist_token_ids": [300]},
        )
    ]
    assert replies[0] != replies[1] == replies[2] == [300] * 6


def test_the_prefix_cache_and_its_salt(tiny_folder):
    with engine_and_server(tiny_folder, **SMALL) as both:

        def cached(**more):
            return assert_same(both, prompt=TEXT, sampling_params=GREEDY, **more)["meta_info"][
                "cached_tokens"
            ]

        assert [cached() > 0, cached() > 0, cached(cache_salt="a") > 0] == [False, True, False]
        for _ in range(20):
            assert both[0].flush_cache().success
            assert both[0].generate(TEXT, GREEDY)["meta_info"]["cached_tokens"] == 0


def test_speculation(tiny_folder):
    flags = {
        "speculative_algorithm": "NGRAM",
        "speculative_fixed_tree": True,
        "disable_overlap_schedule": True,
    }
    with engine_and_server(tiny_folder, **SMALL, **flags) as both:
        sampling = GREEDY | {"logit_bias": {"300": 99}, "max_new_tokens": 31}
        assert (
            assert_same(both, input_ids=[300] * 5, sampling_params=sampling)["meta_info"]["spec_accept_rate"]
            > 0
        )


@pytest.mark.skipif(SANITIZED, reason="too slow under the sanitizers")
def test_the_real_model_in_a_chat(smollm2):
    with engine_and_server(smollm2, threads=1, max_total_tokens=1024) as (engine, server):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        ids = engine.apply_chat_template(messages)
        sampling = {"temperature": 0, "max_new_tokens": 12}
        assert "Paris" in assert_same((engine, server), input_ids=ids, sampling_params=sampling)["text"]


def test_floats_are_the_shortest_that_read_back():
    values = np.random.default_rng(0).integers(0, 0x7F800000, 5000, np.uint32).view(np.float32)
    for value in values[values > 1e-37]:
        assert _replies.shortest(float(value)) == float(np.format_float_scientific(value))
    assert _replies.shortest(ctypes.c_float(-0.1).value) == -0.1


# ---- Streams ----

STREAMED = {"prompt": [TEXT, "b c d e"], "sampling_params": SEEDED | {"n": 2}, "rid": "same", **SCORED}


def by_index(events):
    samples = collections.defaultdict(list)
    for event in comparable(list(events)):
        samples[event.pop("index")].append(event)
    return [samples[index] for index in range(len(samples))]


def growing_parts(reply):
    lists = {name: value for name, value in reply["meta_info"].items() if name.endswith("_logprobs")}
    return {"text": reply["text"], "output_ids": reply["output_ids"], **lists}


def test_a_stream_is_cumulative_and_ends_as_the_servers(pair):
    engine, server = pair

    async def read_async():
        return [event async for event in await engine.async_generate(**STREAMED, stream=True)]

    expected = [events[-1] for events in by_index(stream(server, "/generate", as_body(STREAMED)))]
    assert comparable(asyncio.run(engine.async_generate(**STREAMED))) == expected
    for given in (engine.generate(**STREAMED, stream=True), asyncio.run(read_async())):
        samples = by_index(given)
        assert [events[-1] for events in samples] == expected
        for *earlier, last in samples:
            for event in earlier:
                assert event["meta_info"]["finish_reason"] is None and "e2e_latency" not in event["meta_info"]
                assert len(event["output_ids"]) == event["meta_info"]["completion_tokens"]
                for name, part in growing_parts(event).items():
                    assert growing_parts(last)[name][: len(part)] == part


def test_changing_an_event_does_not_change_the_next(pair):
    events = pair[0].generate(
        TEXT, GREEDY | SEEDED | {"max_new_tokens": 10**5, "stream_interval": 5}, stream=True
    )
    first = next(events)
    ids = first["output_ids"].copy()
    first["output_ids"].clear()
    assert "index" not in first and len(ids) >= 5
    assert next(events)["output_ids"][: len(ids)] == ids
    events.close()


def test_an_incremental_stream_adds_up_to_the_reply(tiny_folder):
    with updraft.Engine(tiny_folder, **SMALL, incremental_streaming_output=True) as engine:
        with contextlib.closing(engine.generate(TEXT, ENDLESS, stream=True)) as endless:
            first, second = next(endless), next(endless)
        assert len(first["output_ids"] + second["output_ids"]) == second["meta_info"]["completion_tokens"]

        samples = by_index(engine.generate(**STREAMED, stream=True))
        for events, whole in zip(samples, comparable(engine.generate(**STREAMED)), strict=True):
            for name, part in growing_parts(whole).items():
                assert [item for event in events for item in growing_parts(event)[name]] == list(part)


def test_a_failure_in_a_step_stays_with_its_call(tmp_path, smollm2):
    with updraft.Engine(
        scripted_model(tmp_path, smollm2, [[300, 301, 302, 2]], poison=[400]), threads=1
    ) as engine:
        with pytest.raises(updraft.UpdraftError, match="at index 1 of the batch"):
            engine.generate(input_ids=[[300], [400]])
        assert engine.generate(input_ids=[300], sampling_params={"temperature": 0})["output_ids"] == [
            301,
            302,
            2,
        ]


def test_reasoning_ends_at_the_parsers_marker(tmp_path, smollm2, pair):
    script = pair[0].tokenize("Why? Hm[/THINK] Yes")
    with engine_and_server(scripted_model(tmp_path, smollm2, [script]), reasoning_parser="mistral") as both:
        sampling = {"temperature": 0, "regex": "No"}
        reply = assert_same(both, prompt="Why?", sampling_params=sampling, require_reasoning=True)
    assert reply["text"] == " Hm[/THINK]No" and reply["meta_info"]["reasoning_tokens"] == len(script) - 3


# ---- Text and state ----


def test_tokenizing_and_the_chat_template(pair, tiny_folder):
    engine, server = pair
    ids = engine.tokenize(TEXT + "<|im_end|>")
    assert ids == server.call("/tokenize", {"prompt": TEXT + "<|im_end|>"})["tokens"]
    assert [engine.detokenize(ids), engine.detokenize(ids, skip_special_tokens=False)] == [
        TEXT,
        TEXT + "<|im_end|>",
    ]
    assert (engine.tokenize(""), engine.detokenize([])) == ([], "")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    messages = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "Hal"}]
    for options in ({}, {"add_generation_prompt": False}, {"continue_final_message": True}):
        theirs = {"add_generation_prompt": not options} | options
        expected = tokenizer.apply_chat_template(messages, return_dict=False, **theirs)
        assert engine.apply_chat_template(messages, **options) == expected


def test_tools_and_variables_reach_the_template(tiny_folder, tmp_path):
    template = tmp_path / "my é.jinja"
    template.write_text("{{ tools | tojson }} {{ first }} {{ second }} {{ messages[0].content }}")
    flags = {"chat_template": template, "default_chat_template_kwargs": {"first": "é", "second": 1}}
    with updraft.Engine(tiny_folder, **SMALL, **flags) as engine:
        ids = engine.apply_chat_template([{"role": "user", "content": "Hi"}], [{"b": 1, "a": 2}], second=2)
        assert engine.detokenize(ids) == '[{"b": 1, "a": 2}] é 2 Hi'


def test_descriptions(pair):
    engine, server = pair
    flush(engine, server)
    assert engine.get_model_info() == server.call("/model_info")
    assert engine.get_loads()[0].keys() == server.call("/v1/loads")["loads"][0].keys()
    ours, theirs = engine.get_server_info(), server.call("/server_info")
    assert ours.keys() == theirs.keys()
    varying = {"port", "log_level", "internal_states", "max_total_num_tokens", "max_req_input_len"}
    assert {name for name in ours if ours[name] != theirs[name]} <= varying
    assert run("--version").stdout.split() == ["updraft", updraft.__version__]


def test_the_types_have_every_key():
    applied = {name for name, read in _sampling.READERS.items() if read is not _sampling.inert}
    assert applied - {"beam_width", "watermark"} == updraft.types.OneSample.__optional_keys__
    assert updraft.types.GenerateOptions.__optional_keys__ <= _prompts.ARGUMENTS


def test_the_manual_names_every_method():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert {name for name in vars(updraft.Engine) if name[0] != "_"} <= set(re.findall(r"`(\w+)\(", manual))
