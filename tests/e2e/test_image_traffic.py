"""Many requests with images at once: their memory, their order, and aborts."""

import contextlib
import json
import select

import pytest
import tiny_vision
from harness import serve
from image_kit import QWEN_IMAGE, answer, data_uri, image_request, noise, scores
from serving import (
    CONTEXT,
    ENDLESS,
    SHORT,
    load_of,
    post,
    read_response,
    refusal,
    wait_for_load,
    wait_until,
)
from test_image_sources import mock_host
from test_vision_models import with_key

IMAGE = data_uri(noise(64, 64))
PIXEL_BYTES = 64 * 64 * 3
QUESTION = image_request(QWEN_IMAGE, IMAGE)
FOR_EVER = image_request(QWEN_IMAGE, IMAGE, ENDLESS, return_logprob=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    long = with_key(
        tiny_vision.MODELS["qwen3_vl"], "config.json/text_config/max_position_embeddings", CONTEXT
    )
    return long.write(tmp_path_factory.mktemp("long"))


def ending(client):
    return json.load(read_response(client))["meta_info"]["finish_reason"]["type"]


def fill_the_queue(server, stack):
    """With no memory to spare and a queue of one: once one of two requests is refused, the other waits."""
    clients = [stack.enter_context(post(server, "/generate", QUESTION)) for _ in range(2)]
    (refused,), _, _ = select.select(clients, [], [], 60)
    response = read_response(refused)
    assert response.status == 503 and b"--media-max-memory" in response.read()
    return next(client for client in clients if client is not refused)


def test_requests_wait_while_pixels_fill_their_memory(model):
    flags = ["--media-max-memory", 2 * PIXEL_BYTES, "--max-queued-requests", 1]
    with serve(model, *flags) as server, contextlib.ExitStack() as stack:
        expected = answer(server, QUESTION)
        first = stack.enter_context(post(server, "/generate", FOR_EVER))
        wait_for_load(server, running=1)
        assert answer(server, QUESTION) == expected
        stack.enter_context(post(server, "/generate", FOR_EVER))
        wait_for_load(server, running=2)

        waiting = fill_the_queue(server, stack)
        assert len(server.call("/generate", SHORT)["output_ids"]) == 3
        assert not select.select([waiting], [], [], 0)[0]
        waiting.close()  # which frees its place
        server.call("/health")
        waiting = fill_the_queue(server, stack)
        first.close()
        assert scores(json.load(read_response(waiting))) == expected


def test_the_server_stops_with_requests_waiting_for_memory(model):
    flags = ["--media-max-memory", 1, "--max-queued-requests", 1]
    with serve(model, *flags) as server, contextlib.ExitStack() as stack:
        first = stack.enter_context(post(server, "/generate", FOR_EVER))
        wait_for_load(server, running=1)
        waiting = fill_the_queue(server, stack)
        server.process.terminate()
        first.close()
        assert ending(waiting) == "length"
        assert server.process.wait(60) == 0


def test_an_abort_reaches_earlier_downloads_and_no_later_request(model):
    with (
        mock_host() as host,
        serve(model, "--allowed-media-domains", "127.0.0.1") as server,
        post(server, "/generate", FOR_EVER | {"image_data": f"{host.url}/late"}) as earlier,
    ):
        wait_until(lambda: host.asked)
        server.call("/abort_request", {"abort_all": True})
        with post(server, "/generate", FOR_EVER) as later:
            wait_for_load(server, running=1)
            host.go_on.set()
            assert ending(earlier) == "abort"
            server.call("/generate", SHORT)
            assert not select.select([later], [], [], 0)[0]


def test_a_batch_starts_when_its_last_image_has_come(model):
    with mock_host() as host, serve(model, "--allowed-media-domains", "127.0.0.1") as server:
        batch = FOR_EVER | {"text": [QWEN_IMAGE] * 2, "image_data": [IMAGE, f"{host.url}/late"]}
        with post(server, "/generate", batch):
            wait_until(lambda: host.asked)
            load = load_of(server)
            assert (load["num_running_reqs"], load["num_waiting_reqs"]) == (0, 0)
            host.go_on.set()
            wait_for_load(server, running=2)


def test_a_body_of_many_values_is_read_again_for_its_images(model):
    with serve(model) as server:
        assert answer(server, QUESTION | {"padding": [[]] * 2000}) == answer(server, QUESTION)


def test_a_higher_priority_passes_many_images(model):
    flags = ["--enable-priority-scheduling", "--max-running-requests", 1]
    with serve(model, *flags) as server, contextlib.ExitStack() as stack:
        first = stack.enter_context(post(server, "/generate", FOR_EVER))
        wait_for_load(server, running=1)
        for _ in range(10):
            stack.enter_context(post(server, "/generate", FOR_EVER))
        wait_for_load(server, running=1, waiting=10)
        urgent = stack.enter_context(post(server, "/generate", QUESTION | {"priority": 1}))
        wait_for_load(server, running=1, waiting=11)
        first.close()
        assert ending(urgent) == "length"


def test_a_no_repeat_rule_that_bans_every_token_is_the_clients_fault(model):
    rule = {"no_repeat_ngram_size": 1, "no_repeat_window_size": 9999, "no_repeat_whitelist_token_ids": []}
    body = {"text": "a", "sampling_params": ENDLESS | rule}
    with serve(model) as server:
        assert "no_repeat_ngram_size" in refusal(server, "/generate", body)
