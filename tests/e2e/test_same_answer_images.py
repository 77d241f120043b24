"""With images too, tokens and logprobs are exactly the same however the engine comes to compute them."""

import pytest
from harness import serve
from image_kit import OCR_IMAGE, QWEN_IMAGE, QWEN_VIDEO, data_uri, noise, write_model
from rank_kit import needs_mpi

NEW_TOKENS = 100  # more than admission leaves room for, so that a tight pool has to retract
A, B = data_uri(noise(200, 170)), data_uri(noise(96, 130, seed=1))
FRAMES = [data_uri(noise(96, 64, seed=i)) for i in range(3)]
DRAFTS = ("--speculative-fixed-tree", "--speculative-algorithm")


def batch(name):
    """One image with two questions, another in its place, two at once, and a video or plain text."""
    image = OCR_IMAGE if name == "deepseek_ocr" else QWEN_IMAGE
    video = None if name == "deepseek_ocr" else FRAMES
    texts = [f"{image}Read it.", f"{image}Rest?", f"{image}Read it.", f"Is {image} like {image}?"]
    return {
        "text": [*texts, f"Play {QWEN_VIDEO if video else 'it'}."],
        "image_data": [A, A, B, [B, A], None],
        "video_data": [None] * 4 + [video],
        "sampling_params": [
            {"temperature": i % 2, "sampling_seed": i, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
            | {"no_repeat_ngram_size": 3 * (i == 2)}
            for i in range(5)
        ],
    }


def ask(server, name, body):
    config = {"image_mode": "tiny"} if name == "deepseek_ocr" else None
    return server.call(
        "/generate", body | {"images_config": config, "return_logprob": True, "top_logprobs_num": 2}
    )


def one_by_one(server, name):
    return [ask(server, name, {key: values[i] for key, values in batch(name).items()}) for i in range(5)]


def answers(replies):
    return [[reply["meta_info"][f"output_{kind}_logprobs"] for kind in ("token", "top")] for reply in replies]


@pytest.fixture(scope="module", params=["deepseek_ocr", "qwen3_vl", "qwen3_vl_moe"])
def case(request, tmp_path_factory):
    """A model, its folder, and the answers to its requests when each runs alone, uncached, on one thread."""
    folder = write_model(request.param, tmp_path_factory)
    with serve(folder, "--threads", 1, "--disable-radix-cache", "--chunked-prefill-size", -1) as server:
        alone = answers(one_by_one(server, request.param))
    assert alone[0] != alone[2]
    return request.param, folder, alone


@pytest.mark.parametrize(
    "flags",
    [
        ("--threads", 3),
        ("--chunked-prefill-size", 16),
        ("--page-size", 48, "--disable-overlap-schedule"),
        (*DRAFTS, "NGRAM"),
        pytest.param(("--tp", 2), marks=needs_mpi),
        pytest.param(("--tp", 2, "--mm-enable-dp-encoder"), marks=needs_mpi),
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_among_other_requests(case, flags):
    name, folder, alone = case
    with serve(folder, *flags) as server:
        assert answers(ask(server, name, batch(name))) == alone


def test_in_small_chunks_from_the_prefix_cache(case):
    name, folder, alone = case
    with serve(folder, "--chunked-prefill-size", 16) as server:
        replies = one_by_one(server, name)
    first, second, other_image = (reply["meta_info"] for reply in replies[:3])
    assert second["cached_tokens"] == first["prompt_tokens"] - len("ad it.")
    assert other_image["cached_tokens"] == 1
    assert answers(replies) == alone


def test_after_being_retracted(case):
    name, folder, alone = case
    with serve(folder, "--max-total-tokens", 272, "--page-size", 16) as server:
        replies = ask(server, name, batch(name))
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert answers(replies) == alone
