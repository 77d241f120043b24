"""A request's tokens and logprobs are exactly the same however the engine comes to compute them."""

import pytest
from harness import serve
from tiny_models import MODELS

NAMES = [
    "llama-biases-head6",
    "mistral-layer-types",
    "qwen3-yarn-window",
    "gpt_oss-sinks",
    "qwen2_moe-shared",
    "deepseek_v3-yarn",
]
# Either side of a page and of an attention block, and long enough to leave a window behind.
PROMPT_LENGTHS = [1, 15, 17, 64, 127, 129, 250, 333]
NEW_TOKENS = 110  # more than admission leaves room for, so that a tight pool has to retract
SCORES = {"logprob_start_len": 0, "top_logprobs_num": 2}
COMPARED = ["input_token_logprobs", "input_top_logprobs", "output_token_logprobs", "output_top_logprobs"]


def requests(model):
    """Prompts that share no prefix, greedy and sampled by turns."""
    return [
        (
            model.prompt()[-length:],
            {"temperature": i % 2, "sampling_seed": i, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
        )
        for i, length in enumerate(PROMPT_LENGTHS)
    ]


def answer(reply):
    assert len(reply["output_ids"]) == NEW_TOKENS
    return {"tokens": reply["output_ids"]} | {key: reply["meta_info"][key] for key in COMPARED}


def ask_together(server, model):
    prompts, sampling = zip(*requests(model), strict=True)
    return server.call(
        "/generate", {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True, **SCORES}
    )


@pytest.fixture(scope="module", params=NAMES)
def case(request, tmp_path_factory):
    """A model, its folder, and the answers to its requests when each runs alone on one thread."""
    model = MODELS[request.param]
    folder = model.write(tmp_path_factory.mktemp("model"))
    with serve(folder, "--threads", 1) as server:
        alone = [answer(server.generate(prompt, SCORES, **sampling)) for prompt, sampling in requests(model)]
    return model, folder, alone


@pytest.mark.parametrize(
    "flags",
    [
        ("--threads", 1),
        ("--threads", 2),
        ("--threads", 3),
        ("--chunked-prefill-size", 16),
        ("--chunked-prefill-size", 100),
        ("--chunked-prefill-size", -1),
        ("--page-size", 16),
        ("--page-size", 48),
        ("--page-size", 256),
        ("--max-running-requests", 3),
    ],
    ids=lambda flags: f"{flags[0]} {flags[1]}",
)
def test_among_other_requests(case, flags):
    model, folder, alone = case
    with serve(folder, *flags) as server:
        assert [answer(reply) for reply in ask_together(server, model)] == alone


def test_after_being_retracted(case):
    model, folder, alone = case
    with serve(folder, "--max-total-tokens", 448, "--page-size", 16) as server:
        replies = ask_together(server, model)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert [answer(reply) for reply in replies] == alone


def test_from_the_prefix_cache(case):
    model, folder, alone = case
    prompt, sampling = requests(model)[-1]
    with serve(folder) as server:
        server.generate(prompt[:201], max_new_tokens=1)
        reply = server.generate(prompt, {"top_logprobs_num": 2}, **sampling)["meta_info"]
    assert reply["cached_tokens"] > 0
    assert reply["output_token_logprobs"] == alone[-1]["output_token_logprobs"]
    assert reply["output_top_logprobs"] == alone[-1]["output_top_logprobs"]


def test_decoding_equals_scoring_the_same_tokens(case):
    model, folder, alone = case
    with serve(folder) as server:
        for (prompt, _), decoded in zip(requests(model), alone, strict=True):
            scored = server.generate(prompt + decoded["tokens"], SCORES, max_new_tokens=0)["meta_info"]
            for kind in ("token_logprobs", "top_logprobs"):
                assert scored[f"input_{kind}"] == decoded[f"input_{kind}"] + decoded[f"output_{kind}"]
