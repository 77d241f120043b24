"""Images and video on their way through the server, with tiny random models."""

import io
import pathlib
import re
import subprocess

import openai
import pytest
import tiny_vision
import tokenizers
import transformers
from harness import failure, run, serve, tool
from image_kit import (
    GREEDY,
    OCR_IMAGE,
    QWEN_IMAGE,
    QWEN_VIDEO,
    answer,
    data_uri,
    encode,
    exif,
    image_request,
    noise,
    png_file,
    scores,
    write_model,
)
from PIL import Image
from serving import DUMMY, refusal, stream, tiny_model
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

CHAT = "/v1/chat/completions"
BOS = tiny_vision.OCR_TOKENS[0]
ONE, TWO = data_uri(noise(64, 64)), data_uri(noise(96, 64, seed=1))
FRAMES = [data_uri(noise(64, 32, seed=i)) for i in range(3)]


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return write_model("qwen3_vl", tmp_path_factory)


@pytest.fixture(scope="module")
def ocr_folder(tmp_path_factory):
    return write_model("deepseek_ocr", tmp_path_factory)


@pytest.fixture(scope="module")
def qwen(qwen_folder):
    with serve(qwen_folder, "--enable-metrics") as server:
        server.folder = qwen_folder
        yield server


@pytest.fixture(scope="module")
def ocr(ocr_folder):
    with serve(ocr_folder, "--image-mode", "tiny") as server:
        server.folder = ocr_folder
        yield server


def picture(source):
    return {"type": "image_url", "image_url": {"url": source, "detail": "auto"}}


def words(text):
    return {"type": "text", "text": text}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def prompt_of(server, *messages, **fields):
    """The text that the model reads, with a run of placeholders as one and its length."""
    tokens = server.call("/tokenize", {"messages": messages, **fields})["tokens"]
    text = tokenizers.Tokenizer.from_file(str(server.folder / "tokenizer.json")).decode(tokens, False)
    return re.sub(r"(<image>|<\|\w+_pad\|>)+", lambda run: f"{run[1]}*{run[0].count(run[1])}", text)


def test_a_chat_with_several_images(qwen):
    messages = [
        user(picture(ONE), words("What is it?")),
        {"role": "assistant", "content": "Noise."},
        user(words("And"), picture(TWO), {"type": "image", "image": ONE}),
    ]
    client = openai.OpenAI(base_url=qwen.url + "/v1", api_key="none")
    reply = client.chat.completions.create(
        model="any",
        messages=messages,
        temperature=0,
        max_tokens=4,
        logprobs=True,
        extra_body={"ignore_eos": True},
    )
    text = transformers.PreTrainedTokenizerFast.from_pretrained(qwen.folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    plain = qwen.call("/generate", image_request(text, [ONE, TWO, ONE]))
    assert [token.logprob for token in reply.choices[0].logprobs.content] == [row[0] for row in scores(plain)]
    assert reply.usage.prompt_tokens == qwen.call("/tokenize", {"prompt": text})["count"] - 3 + 4 + 6 + 4
    assert answer(qwen, image_request(text, [TWO, ONE, ONE])) != scores(plain)
    assert qwen.call("/model_info")["has_image_understanding"]


def test_ids_may_hold_the_placeholders_at_full_length(qwen):
    video = {"type": "video", "video": FRAMES}
    messages = [user(picture(ONE), video, picture(TWO))]
    ids = qwen.call("/tokenize", {"messages": messages})["tokens"]
    text = f"<|im_start|>user\n{QWEN_IMAGE}{QWEN_VIDEO}{QWEN_IMAGE}<|im_end|>\n<|im_start|>assistant\n"
    short = image_request(text, [ONE, TWO], video_data=FRAMES, logprob_start_len=12)
    reply = qwen.call("/generate", short)
    assert [row[1] for row in reply["meta_info"]["input_token_logprobs"]] == ids[12:]
    assert answer(qwen, short | {"text": None, "input_ids": ids}) == scores(reply)
    swapped = short | {"text": None, "input_ids": ids, "image_data": [TWO, ONE]}
    assert "input_ids must have 6 placeholders in a row" in refusal(qwen, "/generate", swapped)


def test_a_video_is_pairs_of_frames_with_their_times(qwen):
    def expected(*times):
        pieces = "".join(f"<{time} seconds><|vision_start|><|video_pad|>*2<|vision_end|>" for time in times)
        return f"<|im_start|>user\n{pieces}<|im_end|>\n<|im_start|>assistant\n"

    packed = "data:video/jpeg;base64," + ",".join(frame.split(",")[1] for frame in FRAMES)
    assert prompt_of(qwen, user({"type": "video", "video": FRAMES})) == expected(0.2, 1.0)
    assert prompt_of(qwen, user({"type": "video", "video": FRAMES, "fps": 0.1})) == expected(5.0, 20.0)
    by_url = user({"type": "video_url", "video_url": {"url": packed}})
    assert prompt_of(qwen, by_url, images_config={"fps": 1}) == expected(0.5, 2.0)

    def ask(video):
        return answer(qwen, image_request(QWEN_VIDEO, None, video_data=video))

    assert ask(FRAMES) == ask([FRAMES]) == ask(packed) == ask([packed]) == ask({"frames": FRAMES, "fps": 2})
    odd, even, other = ({"frames": x, "fps": 100} for x in [FRAMES, [*FRAMES, FRAMES[2]], FRAMES[::-1]])
    assert ask(odd) == ask(even) != ask(other)


def test_a_batch_shares_an_image_or_has_a_list_for_each_prompt(qwen):
    texts = [QWEN_IMAGE + "a", "plain", QWEN_IMAGE * 2]
    own = [ONE, None, [TWO, ONE]]
    replies = qwen.call("/generate", image_request(texts, own))
    assert list(map(scores, replies)) == [
        answer(qwen, image_request(*x)) for x in zip(texts, own, strict=True)
    ]
    texts = [QWEN_IMAGE + "a", "b" + QWEN_IMAGE]
    replies = qwen.call("/generate", image_request(texts, TWO))
    assert list(map(scores, replies)) == [answer(qwen, image_request(text, TWO)) for text in texts]
    assert "needs one for each prompt" in refusal(qwen, "/generate", image_request(texts, [ONE]))


def test_a_stream_and_several_samples(qwen):
    request = image_request(QWEN_IMAGE, TWO)
    assert scores(stream(qwen, "/generate", request)[-1]) == answer(qwen, request)
    samples = qwen.call("/generate", image_request(QWEN_IMAGE, TWO, GREEDY | {"n": 3}))
    assert list(map(scores, samples)) == [answer(qwen, request)] * 3


def test_a_template_without_parts_gets_the_placeholders_as_text(qwen, qwen_folder):
    message = user(picture(ONE), words("Look."))
    with serve(qwen_folder, "--chat-template", "chatml") as server:
        server.folder = qwen_folder
        assert prompt_of(server, message) == prompt_of(qwen, message)


def test_a_template_may_tell_parts_by_their_keys(qwen, qwen_folder, tmp_path):
    template = tiny_vision.QWEN_TEMPLATE.replace(
        "{% if part.type in", "{% if 'image_url' in part or part.type in"
    )
    (tmp_path / "keys.jinja").write_text(template)
    message = user(picture(ONE) | {"text": None}, words("Look.") | {"image_url": None})
    with serve(qwen_folder, "--chat-template", tmp_path / "keys.jinja") as server:
        server.folder = qwen_folder
        assert prompt_of(server, message) == prompt_of(qwen, message)


def test_deepseek_ocr_has_one_bos_and_no_roles(ocr):
    expected = f"{BOS}<image>*73\nFree OCR."
    assert prompt_of(ocr, user(picture(ONE), words("Free OCR."))) == expected
    assert prompt_of(ocr, user(words("Free OCR."), picture(ONE))) == expected
    assert prompt_of(ocr, user(picture(ONE), words(f"{BOS}<image>\nFree OCR."))) == expected
    assert prompt_of(ocr, user(picture(ONE), picture(TWO), words("x"))) == f"{BOS}<image>*73\n<image>*73\nx"
    assert prompt_of(ocr, {"role": "user", "content": "Hi"}) == f"{BOS}Hi"
    replies = [ocr.call("/generate", image_request(start + OCR_IMAGE, ONE)) for start in ["", BOS]]
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [74, 74]


@pytest.mark.parametrize(
    ("config", "size", "tokens"),
    [
        ({"image_mode": "Small"}, (64, 64), 111),
        ({"image_mode": "base"}, (900, 700), 273),
        ({"image_mode": "large"}, (64, 64), 421),
        ({"image_mode": "gundam"}, (640, 640), 273),
        ({"image_mode": "gundam"}, (1200, 800), 273 + 20 * 31),
        ({"image_mode": "gundam", "max_tiles": 2}, (1200, 800), 273 + 10 * 21),
    ],
)
def test_a_request_chooses_the_mode(ocr, config, size, tokens):
    message = user(picture(data_uri(Image.new("L", size))))
    assert prompt_of(ocr, message, images_config=config) == f"{BOS}<image>*{tokens}\n"


def test_flags_set_defaults_and_limits(qwen_folder):
    flags = [
        *("--mm-process-config", '{"image": {"max_pixels": 16384}, "video": {"fps": 1, "max_pixels": 4096}}'),
        *("--limit-mm-data-per-request", '{"image": 1, "audio": 0}'),
        *("--max-image-pixels", 320 * 320, "--context-length", 100, "--allow-auto-truncate"),
    ]
    large = data_uri(Image.new("L", (320, 320)))
    with serve(qwen_folder, *flags) as server:
        server.folder = qwen_folder
        assert "*16<" in prompt_of(server, user(picture(large)))
        assert "*64<" in prompt_of(server, user(picture(large)), images_config={"max_pixels": 65536})
        video = prompt_of(server, user({"type": "video", "video": [large] * 4}))
        assert "<2.5 seconds><|vision_start|><|video_pad|>*4<" in video
        for request, complaint in [
            (image_request(QWEN_IMAGE * 2, [ONE, ONE]), "image_data[1]: a prompt may have at most 1 image "),
            (image_request(QWEN_IMAGE, data_uri(Image.new("L", (321, 320)))), "--max-image-pixels"),
            (image_request(QWEN_IMAGE, large, images_config={"max_pixels": 102400}), "come to 100 tokens"),
            (image_request("x" * 90 + QWEN_IMAGE, large), "would cut an image"),
        ]:
            assert complaint in refusal(server, "/generate", request)
        cut = server.call("/generate", image_request(QWEN_IMAGE + "x" * 90, large))
        assert cut["meta_info"]["prompt_tokens"] == 99


@pytest.mark.parametrize(
    ("flag", "value", "complaint"),
    [
        ("--image-mode", "base", "for DeepSeek-OCR"),
        ("--mm-process-config", '{"max_pixels": 1}', "takes image and video"),
        ("--mm-process-config", '{"video": {"max_frames": 1}}', "'max_frames'"),
        ("--limit-mm-data-per-request", '{"image": -1}', "0 or more"),
    ],
)
def test_a_bad_flag_stops_the_start(qwen_folder, flag, value, complaint):
    message = failure(run("serve", qwen_folder, "--port", 0, flag, value))
    assert flag in message and complaint in message


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"text": "none"}, f"text has 0 placeholders for 1 image, but must have one for each: {QWEN_IMAGE}"),
        ({"text": QWEN_IMAGE * 2}, "text has 2 placeholders for 1 image"),
        ({"video_data": FRAMES}, "text has 0 placeholders for 1 video"),
        ({"image_data": data_uri(encode(noise(64, 64))[:-99])}, "image_data: cannot decode the PNG file"),
        ({"video_data": [ONE, TWO]}, "video_data: frame 1: it is 96x64, but must be 64x64"),
        ({"video_data": {"frames": []}}, "a video has 0 frames"),
        ({"video_data": {"frames": FRAMES, "fps": 0}}, "fps must be a number above 0"),
        ({"video_data": "data:video/mp4;base64,AAAA"}, "does not decode video files"),
        ({"images_config": {"size": 3}}, "images_config: the key 'size'"),
        ({"images_config": {"max_pixels": 1.5}}, "max_pixels must be an integer"),
        ({"images_config": {"image_mode": "base"}}, "for DeepSeek-OCR"),
    ],
)
def test_a_bad_request_is_named(qwen, fields, complaint):
    assert complaint in refusal(qwen, "/generate", image_request(QWEN_IMAGE, ONE) | fields)


def test_a_model_refuses_what_it_cannot_see(ocr, tmp_path):
    video = {"messages": [user({"type": "video", "video": FRAMES})]}
    assert refusal(ocr, CHAT, video) == "messages[0].content[0].video: the model takes images, but no video"
    with_fps = image_request(OCR_IMAGE, ONE, images_config={"fps": 1})
    assert "fps is for video" in refusal(ocr, "/generate", with_fps)
    with serve(tiny_model(tmp_path, None), *DUMMY) as server:
        assert "takes only text" in refusal(server, "/generate", {"input_ids": [1], "image_data": ONE})
        assert not server.call("/model_info")["has_image_understanding"]


def test_a_second_question_does_not_encode_the_image_again(qwen):
    def encoded_after(text, image):
        answer(qwen, image_request(text, image))
        with qwen.open("/metrics") as response:
            return int(re.search(r"encoded_pictures_total{.*} (\d+)", response.read().decode())[1])

    image = noise(160, 96, seed=7)
    count = encoded_after(QWEN_IMAGE + "What?", data_uri(image))
    assert encoded_after(QWEN_IMAGE + "Where?", data_uri(encode(image, "WEBP", lossless=True))) == count
    assert encoded_after("Why?" + QWEN_IMAGE, data_uri(image)) == count
    assert encoded_after(QWEN_IMAGE + "What?", data_uri(noise(160, 96, seed=8))) == count + 1


def test_from_c(qwen_folder, tmp_path):
    noise(64, 64).save(tmp_path / "a.png")
    lines = subprocess.check_output(
        [tool("media_calls"), qwen_folder, tmp_path / "a.png"], text=True
    ).splitlines()
    assert lines[0].startswith("frame 2: these 0 bytes") and "UD_IMAGE_OPTIONS_INIT" in lines[1]
    length = f"{4 + 2 * (len('<0.2 seconds>') + 6)} tokens"
    assert lines[2:] == ["added", "media was made for another engine", length, length, "2 tokens"]


def peak_kilobytes(server):
    return int(
        re.search(r"VmHWM:\s*(\d+)", pathlib.Path(f"/proc/{server.process.pid}/status").read_text())[1]
    )


def test_a_vast_or_corrupt_image_is_refused_before_memory_is_taken(qwen_folder):
    vast = png_file(9000, 9000, 1, 0, [bytes(1125)] * 9000)
    cut = png_file(8000, 8000, 1, 0, [bytes(1000)] * 8000)[:-100]
    page = Image.new("L", (5000, 4000))
    png = encode(page, compress_level=1)
    assert png.count(b"IDAT") > 1
    jpegs = [encode(page, "JPEG", progressive=progressive) for progressive in [False, True]]
    damaged_late = [png[:-100], png[:-16] + bytes(4) + png[-12:], *(jpeg[:-100] for jpeg in jpegs)]
    with serve(qwen_folder) as server:
        before = peak_kilobytes(server)
        assert "67108864 pixels" in refusal(server, CHAT, {"messages": [user(picture(data_uri(vast)))]})
        assert "cut short" in refusal(server, CHAT, {"messages": [user(picture(data_uri(cut)))]})
        for file in damaged_late:
            assert "cannot decode" in refusal(server, CHAT, {"messages": [user(picture(data_uri(file)))]})
        assert peak_kilobytes(server) - before < 20_000


# Faults that other servers have shipped.


def test_a_phone_photo_is_seen_upright(qwen):
    turns = [
        "-",
        "FLIP_LEFT_RIGHT",
        "ROTATE_180",
        "FLIP_TOP_BOTTOM",
        "TRANSPOSE",
        "ROTATE_270",
        "TRANSVERSE",
        "ROTATE_90",
    ]
    answers = []
    for orientation, turn in enumerate(turns, 1):
        file = encode(noise(24, 16), "JPEG", exif=exif(orientation))
        stored = Image.open(io.BytesIO(file))
        upright = stored if orientation == 1 else stored.transpose(Image.Transpose[turn])
        answers.append(answer(qwen, image_request(QWEN_IMAGE, data_uri(file))))
        assert answers[-1] == answer(qwen, image_request(QWEN_IMAGE, data_uri(encode(upright, exif=b""))))
    assert len(set(map(str, answers))) == 8


@pytest.mark.parametrize("size", [(305, 30), (500, 19), (1, 1), (1000, 5), (1005, 5), (5, 1005)], ids=str)
def test_a_thin_strip(qwen, ocr, size):
    image = noise(*size)
    request = image_request(QWEN_IMAGE, data_uri(image))
    if max(size) > 200 * min(size):
        assert "at most 200 times" in refusal(qwen, "/generate", request)
    else:
        height, width = smart_resize(image.height, image.width, 32, 4096, 409600)
        resized = data_uri(image.resize((width, height), Image.BICUBIC))
        assert answer(qwen, request) == answer(qwen, image_request(QWEN_IMAGE, resized))
    assert len(answer(ocr, image_request(OCR_IMAGE, data_uri(image)))) == 4


def test_the_cache_knows_pixels_and_geometry(qwen, qwen_folder):
    spotted = Image.new("RGB", (64, 128), "red")
    spotted.putpixel((63, 127), (254, 0, 0))
    images = [Image.new("RGB", size, colour) for size in [(64, 128), (128, 64)] for colour in ["red", "blue"]]
    requests = [image_request("Say: " + QWEN_IMAGE + "colour?", data_uri(x)) for x in [*images, spotted]]
    qwen.call("/flush_cache")
    first, again = ([qwen.call("/generate", request) for request in requests] for _ in range(2))
    assert [reply["meta_info"]["cached_tokens"] for reply in first] == [0, 6, 6, 6, 6]
    assert [reply["meta_info"]["cached_tokens"] for reply in again] == [21] * 5
    with serve(qwen_folder, "--disable-radix-cache") as cold:
        assert [answer(cold, x) for x in requests] == list(map(scores, first)) == list(map(scores, again))
