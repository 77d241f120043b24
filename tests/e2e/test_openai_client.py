"""The official openai client, unchanged."""

import math

import openai
import pytest
from harness import serve
from serving import tiny_model

# The client marks completions.create so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "sk-test"
HELLO = [{"role": "user", "content": "Hi"}]


def client_of(server, key=KEY):
    # Loopback traffic must not go through a proxy that the environment names.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm2):
    model = tiny_model(tmp_path_factory.mktemp("model"), smollm2)
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    flags = [
        "--api-key",
        KEY,
        "--served-model-name",
        "org/tiny é",
        "--stream-interval",
        3,
        "--enable-cache-report",
    ]
    with serve(model, "--load-format", "dummy", *flags) as server:
        yield server


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def test_the_real_model_answers(smollm2):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(smollm2) as server, client_of(server) as client:
        chunks = client.chat.completions.create(
            model="m", messages=messages, temperature=0, stop=".", stream=True
        )
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == "The capital of France is Paris"
        reply = client.completions.create(model="m", prompt="1, 2, 3, 4,", temperature=0, max_tokens=3)
        assert reply.choices[0].text == " 5,"


def test_models(client):
    (model,) = client.models.list()
    assert model.id == "org/tiny é"
    assert client.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_errors_become_the_clients_exceptions(server, client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="m", messages=HELLO, top_p=2, stream=True)
    assert caught.value.body["message"].startswith("top_p") and caught.value.type == "invalid_request_error"
    with client_of(server, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()


def test_chat_streams_equal_whole_replies(client):
    request = {
        "model": "any",
        "messages": HELLO,
        "n": 2,
        "seed": 1,
        "max_completion_tokens": 9,
        "max_tokens": 2,
    }
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"top_k": -1}}
    whole = client.chat.completions.create(**request)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert (whole.model, whole.usage.completion_tokens) == ("any", 18)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 18
    assert whole.choices[0].message.content != whole.choices[1].message.content

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert 0 < last.usage.prompt_tokens_details.cached_tokens <= last.usage.prompt_tokens
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
        assert (chunk.id, chunk.usage) == (last.id, None)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        # A chunk has about three tokens, and each must keep its own alternatives.
        assert [
            score for part in own if part.logprobs for score in part.logprobs.content
        ] == choice.logprobs.content
        assert len({score.top_logprobs[0].logprob for score in choice.logprobs.content}) > 3


def test_a_reply_can_be_sent_back_as_history(client):
    first = client.chat.completions.create(model="m", messages=HELLO, max_tokens=2)
    second = client.chat.completions.create(
        model="m", messages=[*HELLO, first.choices[0].message, *HELLO], max_tokens=1
    )
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_completion_batches_are_ordered_by_prompt_then_sample(client):
    request = {"model": "m", "n": 2, "seed": 5, "echo": True}
    alone = [client.completions.create(prompt=prompt, **request) for prompt in ["One", "Two words"]]
    expected = [choice.text for reply in alone for choice in reply.choices]
    assert expected[0].startswith("One") and len(set(expected)) == 4

    batch = client.completions.create(prompt=["One", "Two words"], **request)
    openai.types.Completion.model_validate(batch.to_dict())
    assert [(choice.index, choice.text) for choice in batch.choices] == list(enumerate(expected))
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (3, 4 * 16)

    texts = [""] * 4
    options = {"continuous_usage_stats": True}
    for chunk in client.completions.create(
        prompt=["One", "Two words"], stream=True, stream_options=options, **request
    ):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        assert 0 < chunk.usage.completion_tokens <= 16
    assert texts == expected


def test_echo_scores_a_prompt_of_ids(client):
    ids = [504, 3575, 282, 4649, 314]
    (choice,) = client.completions.create(model="m", prompt=ids, echo=True, logprobs=2, max_tokens=0).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "The capital of France is"
    assert choice.logprobs.token_logprobs[0] is None and choice.logprobs.top_logprobs[0] is None
    assert [len(top) for top in choice.logprobs.top_logprobs[1:]] == [2] * 4

    (longer,) = client.completions.create(
        model="m", prompt=[ids], echo=True, logprobs=0, max_tokens=2
    ).choices
    assert longer.logprobs.token_logprobs[:5] == choice.logprobs.token_logprobs
    assert len(longer.logprobs.tokens) == len(longer.logprobs.text_offset) == 7


def test_impossible_tokens_have_finite_logprobs(client):
    options = {"echo": True, "logprobs": 5, "logit_bias": {"300": 3e38}, "temperature": 0.01, "max_tokens": 2}
    reply = client.completions.create(model="m", prompt="Hello there", extra_body={"top_k": 1}, **options)
    values = [value for top in reply.choices[0].logprobs.top_logprobs[1:] for value in top.values()]
    assert len(values) == 15 and all(math.isfinite(value) for value in values)


def test_seeds_work_on_every_route(server, client):
    def native(seed):
        body = {"text": "Hi", "sampling_params": {"sampling_seed": seed, "max_new_tokens": 4}}
        return server.call("/generate", body, headers={"Authorization": f"Bearer {KEY}"})["text"]

    def completion(seed):
        return client.completions.create(model="m", prompt="Hi", seed=seed, max_tokens=4).choices[0].text

    def chat(seed):
        options = {"seed": seed, "max_tokens": 4, "extra_body": {"top_k": -1}}
        return client.chat.completions.create(model="m", messages=HELLO, **options).choices[0].message.content

    for ask in [native, completion, chat]:
        texts = [ask(seed) for seed in [1, 1, 2, 2**32 + 1, 2**63 - 1, -(2**63), None, None]]
        assert texts[0] == texts[1] and len(set(texts)) == 7
    assert native(7) == completion(7)


def test_only_chat_takes_the_models_sampling_defaults(client):
    # The model's top_k of 1 leaves nothing to chance.
    chat = client.chat.completions.create(model="m", messages=HELLO, n=3, max_tokens=4)
    assert len({choice.message.content for choice in chat.choices}) == 1
    completion = client.completions.create(model="m", prompt="Hi", n=3, max_tokens=4)
    assert len({choice.text for choice in completion.choices}) == 3
