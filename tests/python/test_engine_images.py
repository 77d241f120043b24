"""Images and video through the Engine, against /generate."""

import base64
import functools
import http.server
import re

import mock_hub
import numpy as np
import pytest
import updraft
from engine_kit import assert_same, engine_and_server, wait_for_load
from image_kit import GREEDY, QWEN_IMAGE, QWEN_VIDEO, data_uri, encode, noise, write_model

ONE, TWO = noise(64, 64), noise(96, 64, "RGBA", seed=1)
FRAMES = [data_uri(noise(64, 32, seed=i)) for i in range(3)]
SCORED = {"sampling_params": GREEDY, "return_logprob": True}
FLAGS = {"threads": 1, "disable_radix_cache": True}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = write_model("qwen3_vl", tmp_path_factory)
    with engine_and_server(folder, **FLAGS, max_running_requests=2, media_max_bytes=100000) as both:
        yield both


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address at which tmp_path is served."""
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with mock_hub.running(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def test_every_kind_of_source(pair, tmp_path, site):
    data, path = encode(TWO), tmp_path / "a é.png"
    path.write_bytes(data)
    sources = [TWO, data, bytearray(data), path, str(path), path.as_uri(), f"{site}/a%20%C3%A9.png"]
    sources += [base64.encodebytes(data).decode(), data_uri(data), {"url": data_uri(data)}, [TWO]]
    for source in sources:
        assert_same(
            pair, {"image_data": data_uri(data)}, prompt=QWEN_IMAGE + "a", image_data=source, **SCORED
        )
    for image in (ONE.convert("P"), ONE.convert("L"), TWO.convert("LA"), ONE.convert("1")):
        assert_same(
            pair, {"image_data": data_uri(image)}, prompt=QWEN_IMAGE + "a", image_data=image, **SCORED
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompt": QWEN_IMAGE * 2, "image_data": [data_uri(ONE), data_uri(TWO)]},
        {"prompt": [QWEN_IMAGE + c for c in "abcde"], "image_data": data_uri(ONE)},
        {
            "prompt": [QWEN_IMAGE, "a", QWEN_IMAGE * 2] * 3,
            "image_data": [data_uri(TWO), None, FRAMES[:2]] * 3,
        },
        {"prompt": QWEN_IMAGE, "image_data": data_uri(TWO), "images_config": {"max_pixels": 2048}},
        *(
            {"prompt": f"a{QWEN_IMAGE}b c", "image_data": data_uri(ONE), "logprob_start_len": i}
            for i in (0, 4, 7)
        ),
        {"prompt": QWEN_VIDEO, "video_data": FRAMES, "logprob_start_len": 0},
        {"prompt": QWEN_VIDEO * 2, "video_data": [{"frames": FRAMES, "fps": 0.1}, FRAMES[:2]]},
        {"prompt": [QWEN_VIDEO] * 2, "video_data": FRAMES, "images_config": {"fps": 0.5}},
        {
            "prompt": ["a", QWEN_VIDEO + QWEN_IMAGE],
            "video_data": [None, FRAMES],
            "image_data": [None, FRAMES[0]],
        },
        {
            "prompt": QWEN_VIDEO,
            "video_data": "data:video/jpeg;base64," + ",".join(f.split(",")[1] for f in FRAMES),
        },
    ],
)
def test_shapes(pair, arguments):
    assert_same(pair, **arguments, **SCORED)


def test_a_chat_with_an_image(pair, tmp_path_factory):
    def ask(both, **options):
        messages = [
            {
                "role": "user",
                "content": [{"type": "image", "image": FRAMES[0]}, {"type": "text", "text": "a"}],
            }
        ]
        ids = both[0].apply_chat_template(messages)
        reply = assert_same(both, input_ids=ids, image_data=FRAMES[0], **SCORED, **options)
        body = {"messages": messages, "max_tokens": 1, **options}
        assert (
            reply["meta_info"]["prompt_tokens"]
            == both[1].call("/v1/chat/completions", body)["usage"]["prompt_tokens"]
        )

    ask(pair)
    with engine_and_server(write_model("deepseek_ocr", tmp_path_factory), **FLAGS) as both:
        ask(both, images_config={"image_mode": "tiny"})


def test_images_are_read_only_when_they_can_run(pair):
    reads = []

    class Counted:
        info = ONE.info
        getbands = ONE.getbands

        def convert(self, mode):
            reads.append(mode)
            return ONE

    engine = pair[0]
    sampling = {"max_new_tokens": None, "ignore_eos": True, "n": 128}
    events = engine.generate([QWEN_IMAGE] * 9, sampling, image_data=[Counted()] * 9, stream=True)
    assert len(reads) == engine.get_server_info()["max_running_requests"]
    events.close()
    wait_for_load(engine, 0)


def test_bad_sources(pair, tmp_path, site):
    (tmp_path / "large.png").write_bytes(bytes(100001))
    for arguments, kind, message in [
        ({"image_data": "missing.png"}, FileNotFoundError, "image_data: there is no file 'missing.png'"),
        ({"image_data": tmp_path}, FileNotFoundError, "there is no file"),
        ({"image_data": [ONE, b"junk"]}, ValueError, "image_data[1]: "),
        ({"image_data": encode(ONE)[:200]}, ValueError, "image_data: "),
        ({"image_data": "data:image/png;base64,é"}, ValueError, "not valid base64"),
        ({"image_data": f"{site}/none.png"}, updraft.TransferError, "404"),
        ({"image_data": f"{site}/large.png"}, ValueError, "see media_max_bytes"),
        ({"image_data": tmp_path / "large.png"}, ValueError, "see media_max_bytes"),
        ({"image_data": np.zeros((8, 8, 3), np.uint8)}, TypeError, "or a Pillow image, not ndarray"),
        (
            {"image_data": ONE, "images_config": {"max_pixels": 2**32 + 4096}},
            ValueError,
            "max_pixels must be",
        ),
        ({"image_data": ONE, "images_config": {"size": 1}}, ValueError, "images_config.size is none of"),
        ({"image_data": [ONE, ONE]}, ValueError, "1 placeholder for 2 images"),
        ({"image_data": {"format": "processor_output"}}, updraft.UnsupportedError, "give the image"),
        ({"video_data": "clip.mp4"}, updraft.UnsupportedError, "does not decode video files"),
        ({"video_data": {"frames": []}}, ValueError, "video_data: "),
    ]:
        with pytest.raises(kind, match=re.escape(message)):
            pair[0].generate(QWEN_IMAGE, GREEDY, **arguments)
