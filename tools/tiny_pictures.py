"""Pictures that are rebuilt from their names, and the prompts that check the tiny vision models."""

import base64
import dataclasses
import io

import numpy as np
from PIL import Image
from tiny_models import random_words
from tiny_shapes import Config
from tiny_vision import FIRST_SPECIAL

Size = tuple[int, int]

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
QUESTION = "\nWhich of these 24 boxes is the reddest? Say why, briefly."


def drawing(seed: str, width: int, height: int) -> bytes:
    """A PNG file of coloured boxes over noise. No two patches look alike."""
    pixels = (random_words(f"{seed}/noise", width * height * 3) % 64).reshape(height, width, 3)
    for left, top, across, down, *colour in random_words(seed, 24 * 7).reshape(24, 7).tolist():
        x, y = left % width, top % height
        box = pixels[y : y + 1 + down % height // 2, x : x + 1 + across % width // 2]
        box += np.array(colour, np.uint32) % 192
    file = io.BytesIO()
    Image.fromarray((pixels % 256).astype(np.uint8)).save(file, "PNG", compress_level=0)
    return file.getvalue()


def data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    text: str
    sizes: list[Size]  # of its images
    options: Config = dataclasses.field(default_factory=dict)  # as images_config
    frame_sizes: list[Size] = dataclasses.field(default_factory=list)  # of its video
    fps: float = 2

    def images(self) -> list[bytes]:
        return [drawing(f"image {i}", *size) for i, size in enumerate(self.sizes)]

    def frames(self) -> list[bytes]:
        return [drawing(f"frame {i}", *size) for i, size in enumerate(self.frame_sizes)]

    def request(self) -> Config:
        """For /generate."""
        body: Config = {"text": self.text, "images_config": self.options}
        if self.sizes:
            body["image_data"] = [data_uri(image) for image in self.images()]
        if self.frame_sizes:
            body["video_data"] = {"frames": [data_uri(frame) for frame in self.frames()], "fps": self.fps}
        return body


def _page(size: Size, **options: object) -> Case:
    return Case("deepseek_ocr", "<image>" + QUESTION, [size], options)


CASES = {
    **{f"ocr-{mode}": _page((500, 333), image_mode=mode) for mode in ("tiny", "small", "base", "large")},
    "ocr-gundam-whole": _page((301, 640)),
    "ocr-gundam-2x3": _page((700, 1000)),
    "ocr-gundam-tie": _page((910, 905)),
    "ocr-gundam-7x1": _page((700, 99), max_tiles=9),
    "ocr-two": Case("deepseek_ocr", "A <image> B <image>" + QUESTION, [(90, 70), (641, 330)]),
    "qwen-rounded": Case("qwen3_vl", "Look: " + IMAGE + QUESTION, [(208, 112)]),
    "qwen-shrunk": Case("qwen3_vl", IMAGE + QUESTION, [(700, 1000)]),
    "qwen-bounded": Case(
        "qwen3_vl", IMAGE + QUESTION, [(400, 300)], {"min_pixels": 2048, "max_pixels": 30000}
    ),
    "qwen-strips": Case(
        "qwen3_vl", " and ".join([IMAGE] * 4) + QUESTION, [(305, 30), (19, 500), (1, 1), (1000, 5)]
    ),
    "qwen-video": Case("qwen3_vl", f"{VIDEO} then {IMAGE}{QUESTION}", [(64, 96)], {}, [(128, 96)] * 5, 1.5),
    "qwen-video-shrunk": Case("qwen3_vl", VIDEO + QUESTION, [], {}, [(300, 220)] * 4),
    "qwen-moe": Case("qwen3_vl_moe", f"One {IMAGE} two {IMAGE}{QUESTION}", [(300, 400), (70, 50)]),
}


def scoring_request(case: Case) -> Config:
    return case.request() | {
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": 0,
    }


def text_logprobs(reply: Config) -> list[float]:
    """Of the reply to that: for each byte of the prompt's text, but a first token."""
    scores = reply["meta_info"]["input_token_logprobs"][1:]
    return [logprob for logprob, token, _ in scores if token < FIRST_SPECIAL]
