"""Stops, split characters and escapes on every route, streamed and whole, with a scripted model."""

import pytest
import tokenizers
from harness import serve
from serving import END_TOKEN, scripted_model, stream
from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_NAMES = bytes_to_unicode()
COUNTED = [b" the", b" of", b" and", b" to", b" in", b" is", b" that", b" for"]
COUNTED += [b" %c" % letter for letter in b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVW"]
SCRIPTS = {
    "counted": [*COUNTED, b"ST", b"O", b"P", b" more"],
    "question": [b"#", b"Why", b'?"', b" asked"],
    # SmolLM2's chat prompt ends with a newline.
    "split": [b"\n", b"A", b" ", *(bytes([byte]) for byte in "世界🙂".encode())],
    "awkward": [b"$", b'"', b"\\", b"\t", b"\r", b"\x01", *(bytes([byte]) for byte in "\u2028\x85".encode())],
}


@pytest.fixture(scope="module")
def ids(smollm2):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))

    def token_id(token):
        found = tokenizer.token_to_id("".join(BYTE_NAMES[byte] for byte in token))
        assert found is not None, token
        return found

    return {name: [token_id(token) for token in script] for name, script in SCRIPTS.items()}


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm2, ids):
    scripts = [[*script, END_TOKEN] if name == "split" else script for name, script in ids.items()]
    with serve(scripted_model(tmp_path_factory.mktemp("model"), smollm2, scripts)) as server:
        yield server


def complete(server, prompt, length, **sampling):
    """The text and what stopped it, which must be the same on both routes, streamed or not."""
    sampling |= {"temperature": 0}
    native = {"input_ids": [prompt], "sampling_params": sampling | {"max_new_tokens": length}}
    openai = {"prompt": [prompt], "max_tokens": length} | sampling

    reply = server.call("/generate", native)
    result = reply["text"], reply["meta_info"]["finish_reason"].get("matched")
    events = stream(server, "/generate", native)
    assert events[-1]["text"] == result[0] and all(result[0].startswith(event["text"]) for event in events)

    (choice,) = server.call("/v1/completions", openai)["choices"]
    assert (choice["text"], choice["matched_stop"]) == result
    choices = [event["choices"][0] for event in stream(server, "/v1/completions", openai)]
    assert ("".join(choice["text"] for choice in choices), choices[-1]["matched_stop"]) == result
    return result


@pytest.mark.parametrize("position", range(47, 53))
def test_no_part_of_a_stop_reaches_the_client(server, ids, position):
    prompt = ids["counted"][len(COUNTED) - position - 1]
    assert complete(server, prompt, 60, stop="STOP") == (b"".join(COUNTED[-position:]).decode(), "STOP")


def test_the_kinds_of_stop(server, ids):
    prompt, last = ids["counted"][len(COUNTED) - 2], COUNTED[-1].decode()
    assert complete(server, prompt, 5, stop=["x", "STOP"], no_stop_trim=True) == (last + "STOP", "STOP")
    assert complete(server, prompt, 5, stop_regex="S.O")[1] == "S.O"
    assert complete(server, prompt, 5, stop="") == (last + "STOP more", None)
    # What was held back for a stop that never came is delivered at the end.
    assert complete(server, prompt, 3, stop="STOP") == (last + "STO", None)


def test_text_that_shares_a_token_with_the_stop_is_delivered(server, ids):
    assert complete(server, ids["question"][0], 3, stop=['"']) == ("Why?", '"')


def test_split_characters_arrive_once_and_whole(server, ids):
    assert complete(server, ids["split"][0], 20) == ("A 世界🙂", END_TOKEN)
    assert complete(server, ids["split"][0], 6) == ("A 世\ufffd", None)


def test_escapes_and_unicode_line_ends_stay_inside_their_event(server, ids):
    script = SCRIPTS["awkward"]
    assert complete(server, ids["awkward"][0], len(script) - 1) == (b"".join(script[1:]).decode(), None)


def test_chat_gives_the_bytes_of_split_characters(server):
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 2,
    }
    (whole,) = server.call("/v1/chat/completions", body)["choices"]
    scores = whole["logprobs"]["content"]
    assert (whole["message"]["content"], whole["finish_reason"]) == ("A 世界🙂", "stop")
    assert [bytes(score["bytes"]) for score in scores] == [*SCRIPTS["split"][1:], b"<|im_end|>"]
    assert scores[2]["token"] == "\ufffd"
    assert all(score["top_logprobs"][0]["bytes"] == score["bytes"] for score in scores)

    first, *middle, last = [event["choices"][0] for event in stream(server, "/v1/chat/completions", body)]
    assert first["delta"] == {"role": "assistant", "content": ""}
    assert "".join(choice["delta"]["content"] for choice in middle) == "A 世界🙂"
    assert [score for choice in middle for score in choice["logprobs"]["content"]] == scores
    assert (last["finish_reason"], last["matched_stop"]) == ("stop", END_TOKEN)


def test_completions_name_each_part_of_a_character(server, ids):
    body = {"prompt": ids["split"][:1], "temperature": 0, "max_tokens": 4, "logprobs": 1}
    logprobs = server.call("/v1/completions", body)["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["A", " ", r"bytes:\xe4", r"bytes:\xb8"]
    assert [list(top) for top in logprobs["top_logprobs"]] == [[token] for token in logprobs["tokens"]]
