"""/generate and the small routes, on a tiny model with random weights."""

import concurrent.futures
import json
import re

import numpy as np
import pytest
import tokenizers
import transformers
from harness import serve
from serving import (
    CONTEXT,
    END_TOKEN,
    ENDLESS,
    VOCAB_SIZE,
    parse_events,
    post,
    read_response,
    refusal,
    stream,
    tiny_model,
    wait_for_load,
)

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ALL_LOGPROBS = {
    "return_logprob": True,
    "logprob_start_len": 1,
    "top_logprobs_num": 3,
    "token_ids_logprob": [7, 300],
    "return_text_in_logprobs": True,
}
PROMPT = [504, 3575, 282, 4649, 314]


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm2):
    return tiny_model(tmp_path_factory.mktemp("model"), smollm2)


@pytest.fixture(scope="module")
def server(model):
    with serve(model, "--load-format", "dummy") as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))


def answer(reply):
    """A reply without what differs from one request to the next."""
    meta = {k: v for k, v in reply["meta_info"].items() if k not in ("id", "e2e_latency", "cached_tokens")}
    return reply["text"], reply["output_ids"], meta


def test_a_reply_has_sglangs_fields(server, tokenizer):
    reply = server.generate("The capital of France is", **GREEDY)
    assert reply["text"] == tokenizer.decode(reply["output_ids"])
    meta = reply["meta_info"]
    assert re.fullmatch("[0-9a-f]{32}", meta.pop("id"))
    assert isinstance(meta.pop("e2e_latency"), float) and meta.pop("cached_tokens") < 5
    assert meta == {
        "finish_reason": {"type": "length", "length": 6},
        "prompt_tokens": 5,
        "completion_tokens": 6,
        "reasoning_tokens": 0,
        "num_retractions": 0,
        "weight_version": "default",
    }


def test_ids_and_put_give_the_same_as_text(server, tokenizer):
    expected = answer(server.generate("Hello there", **GREEDY))
    body = {"input_ids": tokenizer.encode("Hello there").ids, "sampling_params": GREEDY}
    assert answer(server.call("/generate", body, method="PUT")) == expected


def test_lengths_default_to_128_and_null_is_the_context(model, server):
    assert len(server.generate(PROMPT, temperature=0, ignore_eos=True)["output_ids"]) == 128
    with serve(model, "--load-format", "dummy", "--context-length", 160) as short:
        reply = short.generate(PROMPT, **GREEDY | {"max_new_tokens": None})
        assert len(reply["output_ids"]) == 160 - len(PROMPT)

        message = refusal(short, "/v1/completions", {"prompt": [5] * 161})
        assert message.startswith("prompt") and "161" in message and re.search("159|160", message)
        message = refusal(short, "/v1/completions", {"prompt": [5] * 150, "max_tokens": 11})
        assert "max_tokens" in message and "max_new_tokens" not in message
        long_chat = {"messages": [{"role": "user", "content": "word " * 200}]}
        assert refusal(short, "/v1/chat/completions", long_chat).startswith("messages")


def test_logprobs(server, tokenizer):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY} | ALL_LOGPROBS
    reply = server.call("/generate", body)
    meta = reply["meta_info"]
    assert [token for _, token, _ in meta["input_token_logprobs"]] == PROMPT[1:]
    assert meta["input_token_logprobs"][0] == [None, PROMPT[1], tokenizer.decode(PROMPT[1:2])]
    assert [token for _, token, _ in meta["output_token_logprobs"]] == reply["output_ids"]
    assert meta["output_token_logprobs_length"] == 6
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert meta["input_top_logprobs"][0] is None and meta["input_token_ids_logprobs"][0] is None
    assert [len(top) for top in meta["input_top_logprobs"][1:]] == [3, 3, 3]
    for listed in meta["input_token_ids_logprobs"][1:] + meta["output_token_ids_logprobs"]:
        assert [triple[1:] for triple in listed] == [[t, tokenizer.decode([t], False)] for t in (7, 300)]

    # Scoring the output as a prompt gives the very numbers with which it was generated.
    logprobs = ALL_LOGPROBS | {"logprob_start_len": len(PROMPT) - 1}
    scored = server.generate(PROMPT + reply["output_ids"], logprobs, max_new_tokens=0)
    assert scored["output_ids"] == [] and scored["meta_info"]["output_token_logprobs"] == []
    for kind in ["token", "top", "token_ids"]:
        assert scored["meta_info"][f"input_{kind}_logprobs"][1:] == meta[f"output_{kind}_logprobs"]


@pytest.mark.parametrize(("start", "count"), [(-1, 0), (0, 5), (4, 1), (5, 0)])
def test_where_prompt_logprobs_start(server, start, count):
    meta = server.generate(PROMPT, {"logprob_start_len": start}, **GREEDY)["meta_info"]
    assert [triple[1:] for triple in meta["input_token_logprobs"]] == [[t, None] for t in PROMPT[5 - count :]]
    assert "input_top_logprobs" not in meta and "output_token_ids_logprobs" not in meta


def test_floats_are_the_shortest_that_round_trip(server):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY, "return_logprob": True, "top_logprobs_num": 100}
    with server.open("/generate", body) as response:
        meta = json.load(response, parse_float=str)["meta_info"]
    texts = [text for top in meta["output_top_logprobs"] for text, _, _ in top]
    assert len(texts) == 600
    assert [float(text) for text in texts] == [float(str(np.float32(text))) for text in texts]


def test_a_stream_is_cumulative_and_ends_as_the_whole_reply(server):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY | {"max_new_tokens": 40}} | ALL_LOGPROBS
    whole = server.call("/generate", body)
    *events, last = stream(server, "/generate", body)
    assert answer(last) == answer(whole) and "index" not in last
    for event in events:
        count, meta = len(event["output_ids"]), event["meta_info"]
        assert whole["text"].startswith(event["text"]) and event["output_ids"] == whole["output_ids"][:count]
        assert meta["finish_reason"] is None and meta["completion_tokens"] == count
        assert meta["output_top_logprobs"] == whole["meta_info"]["output_top_logprobs"][:count]
        assert meta["input_token_logprobs"] == whole["meta_info"]["input_token_logprobs"]


def test_an_incremental_stream_joins_to_the_whole_reply(model):
    sampling = GREEDY | {"max_new_tokens": 30, "stream_interval": 3}
    body = {"input_ids": PROMPT, "sampling_params": sampling} | ALL_LOGPROBS
    with serve(model, "--load-format", "dummy", "--incremental-streaming-output") as server:
        whole, events = server.call("/generate", body), stream(server, "/generate", body)
    assert "".join(event["text"] for event in events) == whole["text"]
    assert [token for event in events for token in event["output_ids"]] == whole["output_ids"]
    # An output is ready at every third token, and takes along what comes before it is read.
    assert all(event["meta_info"]["completion_tokens"] >= 3 * i for i, event in enumerate(events, 1))
    for key in ["input_token_logprobs", "output_token_logprobs", "output_top_logprobs"]:
        assert [item for event in events for item in event["meta_info"][key]] == whole["meta_info"][key]


def test_a_batch_takes_parameters_for_each_prompt(server):
    each = [
        {"text": "One", "sampling_params": GREEDY, "return_logprob": False, "token_ids_logprob": None},
        {
            "text": "Two words",
            "sampling_params": {"max_new_tokens": 3, "sampling_seed": 4, "n": 2},
            "return_logprob": True,
            "token_ids_logprob": [9],
        },
    ]
    body = {key: [one[key] for one in each] for key in each[0]} | {"rid": ["a", "b"]}
    expected = [
        answer(reply) for reply in [server.call("/generate", each[0]), *server.call("/generate", each[1])]
    ]
    replies = server.call("/generate", body)
    assert [answer(reply) for reply in replies] == expected
    assert [reply["meta_info"]["id"] for reply in replies] == ["a", "b", "b"]
    assert expected[1] != expected[2]

    last = {event["index"]: answer(event) for event in stream(server, "/generate", body)}
    assert last == dict(enumerate(expected))


def test_a_batch_of_one_is_still_a_list(server):
    (reply,) = server.call("/generate", {"input_ids": [PROMPT], "sampling_params": GREEDY, "rid": "r"})
    assert reply["meta_info"]["id"] == "r_0"


def test_eight_at_once_equal_one_alone(server):
    def ask(_):
        return answer(server.generate(PROMPT, ALL_LOGPROBS, **GREEDY | {"max_new_tokens": 20}))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [ask(0)] * 8


def test_end_tokens(server):
    def finish(**sampling):
        reply = server.generate(PROMPT, temperature=0, max_new_tokens=5, **sampling)
        return reply["output_ids"], reply["meta_info"]["finish_reason"]

    ending = {"logit_bias": {END_TOKEN: 100, 300: 50}}
    assert finish(**ending) == ([END_TOKEN], {"type": "stop", "matched": END_TOKEN})
    assert finish(**ending, min_new_tokens=2)[0] == [300, 300, END_TOKEN]
    assert finish(**ending, ignore_eos=True)[0] == [END_TOKEN] * 5
    assert finish(logit_bias={300: 100}, stop_token_ids=[300]) == ([300], {"type": "stop", "matched": 300})


@pytest.mark.parametrize("streamed", [False, True])
def test_abort_ends_one_request_and_frees_its_id(server, streamed):
    body = {"input_ids": PROMPT, "sampling_params": ENDLESS, "stream": streamed}
    with post(server, "/generate", body | {"rid": "job"}) as first:
        wait_for_load(server, running=1)
        with post(server, "/generate", body | {"rid": "job2"}) as second:
            wait_for_load(server, running=2)
            assert "rid 'job' is already in flight" in refusal(
                server, "/generate", {"text": "a", "rid": "job"}
            )

            def finish_reason(client, order):
                assert server.call("/abort_request", order) is None
                text = read_response(client).read().decode()
                return (parse_events(text)[-1] if streamed else json.loads(text))["meta_info"][
                    "finish_reason"
                ]

            assert finish_reason(first, {"rid": "job"})["type"] == "abort"
            server.call("/abort_request", {"rid": "unknown"})
            wait_for_load(server, running=1)
            assert finish_reason(second, {"abort_all": True})["type"] == "abort"
    server.call("/generate", {"text": "a", "rid": "job", "sampling_params": GREEDY})


def test_salts_and_flushing_keep_a_prefix_from_being_reused(server):
    def cached(**fields):
        body = {"input_ids": list(range(100, 140)), "sampling_params": GREEDY} | fields
        return server.call("/generate", body)["meta_info"]["cached_tokens"] > 0

    scopes = [{}, {"cache_salt": "ab"}, {"extra_key": "ab"}, {"cache_salt": "a", "extra_key": "b"}]
    assert not any(cached(**scope) for scope in scopes)
    assert all(cached(**scope) for scope in scopes)
    assert refusal(server, "/flush_cache?timeout=soon").startswith("timeout")

    with post(server, "/generate", {"input_ids": PROMPT, "sampling_params": ENDLESS}) as busy:
        wait_for_load(server, running=1)
        assert "running" in refusal(server, "/flush_cache?timeout=0.06")
        post(server, "/flush_cache?timeout=60.0", {}).close()
        with post(server, "/flush_cache?timeout=60.0", {}) as flush:
            assert cached()
            busy.close()
            assert read_response(flush).status == 200
    assert not cached()


def test_a_bad_prompt_takes_its_batch_with_it(server):
    body = {"input_ids": [PROMPT, [VOCAB_SIZE]], "sampling_params": ENDLESS}
    message = refusal(server, "/generate", body)
    assert message.startswith("input_ids") and "index 1" in message
    wait_for_load(server, running=0)


def test_tokenize_and_detokenize(server, tokenizer):
    texts = ["Héllo 世界\x00<|im_end|>", ""]
    ids = [tokenizer.encode(text).ids for text in texts]
    for prefix in ["", "/v1"]:
        reply = server.call(f"{prefix}/tokenize", {"prompt": texts[0]})
        assert reply == {"tokens": ids[0], "count": len(ids[0]), "max_model_len": CONTEXT}
        assert server.call(f"{prefix}/detokenize", {"tokens": ids[0]}) == {"text": tokenizer.decode(ids[0])}
    reply = server.call("/tokenize", {"prompt": texts})
    assert (reply["tokens"], reply["count"]) == (ids, [len(ids[0]), 0])
    assert server.call("/detokenize", {"tokens": ids, "skip_special_tokens": False}) == {"text": texts}
    assert server.call("/detokenize", {"tokens": []}) == {"text": ""}


def test_messages_give_the_prompt_of_transformers(server, smollm2):
    reference = transformers.AutoTokenizer.from_pretrained(smollm2)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    for options in [{"add_generation_prompt": True}, {"continue_final_message": True}]:
        expected = reference.apply_chat_template(messages, return_dict=False, **options)
        assert server.call("/tokenize", {"messages": messages} | options)["tokens"] == expected


def test_what_a_template_receives(model, tmp_path):
    template = tmp_path / "dump.jinja"
    template.write_text(
        "{% if messages|length > 9 %}{{ raise_exception('too many turns') }}{% endif %}"
        "{{ [messages, tools, enable_thinking, reasoning_effort, mood]|tojson }}"
    )
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    body = {
        "messages": [
            {"role": "developer", "content": "Be brief"},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ],
        "tools": tools,
        "tool_choice": "none",
        "reasoning_effort": "none",
        "chat_template_kwargs": {"mood": "calm"},
    }
    with serve(model, "--load-format", "dummy", "--chat-template", template) as server:
        ids = server.call("/tokenize", body)["tokens"]
        received = json.loads(server.call("/detokenize", {"tokens": ids})["text"])
        assert server.call("/v1/chat/completions", body | {"max_tokens": 1})["usage"]["prompt_tokens"] == len(
            ids
        )
        message = refusal(server, "/v1/chat/completions", {"messages": body["messages"] * 3})
        assert message.startswith("messages") and "too many turns" in message
    call["function"]["arguments"] = {"a": 1}
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "One two"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        body["messages"][3],
    ]
    assert received == [messages, tools, False, "none", "calm"]


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    with serve(tiny_model(tmp_path, None), "--load-format", "dummy") as server:
        reply = server.generate(PROMPT, ALL_LOGPROBS, **GREEDY)
        assert reply["text"] == "" and reply["meta_info"]["output_token_logprobs"][0][2] is None
        body = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
        logprobs = server.call("/v1/completions", body)["choices"][0]["logprobs"]
        assert logprobs["tokens"] == [f"token_id:{token}" for token in PROMPT]
        assert "tokenizer" in refusal(server, "/generate", {"text": "a"})
        assert "tokenizer" in refusal(server, "/detokenize", {"tokens": [1]})
        assert refusal(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]})


def test_routes_that_describe_the_server(server, model):
    for path in ["/health", "/health_generate", "/ready", "/ping"]:
        assert server.call(path) is None

    (card,) = server.call("/v1/models")["data"]
    assert (card["id"], card["object"], card["max_model_len"]) == (str(model), "model", CONTEXT)
    assert server.call(f"/v1/models/{model}") == card
    assert "'other'" in refusal(server, "/v1/models/other", status=404)

    info = server.call("/model_info")
    assert info == server.call("/get_model_info")
    assert info["model_path"] == info["tokenizer_path"] == info["served_model_name"] == str(model)
    assert (info["model_type"], info["architectures"]) == ("llama", ["LlamaForCausalLM"])

    info = server.call("/server_info")
    assert info.keys() == server.call("/get_server_info").keys()
    assert (info["status"], info["load_format"], info["context_length"]) == ("ready", "dummy", CONTEXT)
    assert info["max_req_input_len"] < CONTEXT and "last_gen_throughput" in info["internal_states"][0]


def test_load_follows_the_requests(server):
    with post(
        server, "/generate", {"input_ids": PROMPT, "sampling_params": ENDLESS, "stream": True}
    ) as client:
        client.recv(1)
        wait_for_load(server, running=1)
        (load,) = server.call("/get_load")
        assert load["num_reqs"] == 1 and load["num_tokens"] >= len(PROMPT)
        assert 0 < server.call("/v1/loads")["loads"][0]["token_usage"] < 1
        server.call("/health")
    wait_for_load(server, running=0)
    assert server.call("/get_load") == [{"dp_rank": 0, "num_reqs": 0, "num_waiting_reqs": 0, "num_tokens": 0}]
