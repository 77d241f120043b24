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


def pdf_file(width, height, pages=1, page=b"", trailer=b""):
    """A blank page of that size in points, in a file that claims so many."""
    objects = [
        b"/Type /Catalog /Pages 2 0 R",
        b"/Type /Pages /Kids [3 0 R] /Count %d" % pages,
        b"/Type /Page /Parent 2 0 R /MediaBox [0 0 %d %d] %s" % (width, height, page),
    ]
    free = b"0000000000 65535 f \n"
    file, table = b"%PDF-1.4\n", free
    for number, entries in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj << %s >> endobj\n" % (number, entries)
    size = 1 + len(objects) + pages  # poppler believes no more pages than objects
    end = b"trailer << /Size %d /Root 1 0 R %s >>\nstartxref\n%d\n%%%%EOF\n" % (size, trailer, len(file))
    return file + b"xref\n0 %d\n" % size + table + free * pages + end


def write_model(name, tmp_path_factory):
    return tiny_vision.write(name, tmp_path_factory.mktemp(name))


def image_request(text, images, sampling=GREEDY, **fields):
    return {"text": text, "image_data": images, "sampling_params": sampling, "return_logprob": True, **fields}


def scores(reply):
    return reply["meta_info"]["output_token_logprobs"]


def answer(server, request):
    return scores(server.call("/generate", request))
