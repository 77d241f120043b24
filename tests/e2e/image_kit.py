"""Image files, and requests that carry them."""

import base64
import io
import struct
import zlib

import numpy as np
import tiny_vision
from PIL import Image

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
OCR_IMAGE = "<image>"
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def noise(width, height, mode="RGB", seed=0):
    count = width * height * Image.getmodebands(mode)
    return Image.frombytes(mode, (width, height), np.random.default_rng(seed).bytes(count))


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_uri(image):
    """Of a Pillow image, or of a file's bytes."""
    return (
        "data:image/png;base64,"
        + base64.b64encode(image if isinstance(image, bytes) else encode(image)).decode()
    )


def exif(orientation):
    notes = Image.Exif()
    notes[0x112] = orientation
    return notes


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_file(width, height, depth, colour_type, rows, interlaced=False, before=b"", after=b""):
    """A PNG from its rows of bytes, for the kinds that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)))
    return (
        b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + before + pixels + after + png_chunk(b"IEND", b"")
    )


def write_model(name, tmp_path_factory):
    return tiny_vision.write(name, tmp_path_factory.mktemp(name))


def image_request(text, images, sampling=GREEDY, **fields):
    return {"text": text, "image_data": images, "sampling_params": sampling, "return_logprob": True, **fields}


def scores(reply):
    return reply["meta_info"]["output_token_logprobs"]


def answer(server, request):
    return scores(server.call("/generate", request))
