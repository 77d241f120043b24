"""Decoding and resizing, which must give Pillow's bytes."""

import io
import struct
import subprocess

import numpy as np
import pytest
from harness import tool
from image_kit import encode, exif, noise, png_chunk, png_file
from PIL import Image, ImageOps, PngImagePlugin

INVALID, UNSUPPORTED, CORRUPT = 1, 2, 4


def run_tool(file, *change):
    result = subprocess.run([tool("image_read"), *map(str, change)], input=file, capture_output=True)
    assert result.returncode in (0, 1) and not result.stderr, result.stderr
    return result


def ours(file, *change):
    result = run_tool(file, *change)
    assert result.returncode == 0, result.stdout
    size, pixels = result.stdout.split(b"\n", 1)
    return Image.frombytes("RGB", tuple(map(int, size.split())), pixels)


def refusal(file):
    result = run_tool(file)
    assert result.returncode == 1
    status, message = result.stdout.decode().split(" ", 1)
    return int(status), message


def pillows(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def assert_same(image, expected):
    np.testing.assert_array_equal(np.asarray(image), np.asarray(expected))


def every_alpha():
    values, alphas = np.meshgrid(np.arange(256, dtype=np.uint8), np.arange(256, dtype=np.uint8))
    return Image.fromarray(np.stack([values, 255 - values, values, alphas], axis=-1))


def interlaced(image):
    passes = [
        (0, 0, 8, 8),
        (4, 0, 8, 8),
        (0, 4, 4, 8),
        (2, 0, 4, 4),
        (0, 2, 2, 4),
        (1, 0, 2, 2),
        (0, 1, 1, 2),
    ]
    rows = [row.tobytes() for x, y, dx, dy in passes for row in np.asarray(image)[y::dy, x::dx]]
    return png_file(*image.size, 8, 2, rows, interlaced=True)


def random_rows(length):
    return np.asarray(noise(length, 9, "L"))


def animation(kind):
    first = Image.new("RGBA", (37, 23))
    first.paste(noise(10, 8), (6, 4))
    return encode(first, kind, save_all=True, append_images=[noise(37, 23, "RGBA")], lossless=True)


PHOTO = noise(37, 23)
FILES = {
    "png": encode(PHOTO),
    "png-grey": encode(PHOTO.convert("L")),
    "png-one-bit": encode(PHOTO.convert("1")),
    "png-two-bit-grey": png_file(12, 9, 2, 0, random_rows(3)),
    "png-grey-alpha": encode(noise(37, 23, "LA")),
    "png-alpha": encode(every_alpha()),
    "png-palette": encode(PHOTO.quantize(13)),
    "png-palette-alpha": encode(PHOTO.quantize(200), transparency=bytes(range(100))),
    "png-colour-key": encode(PHOTO, transparency=PHOTO.getpixel((3, 3))),
    "png-16-bit": png_file(7, 9, 16, 2, random_rows(42)),
    "png-16-bit-alpha": png_file(7, 9, 16, 6, random_rows(56)),
    "png-interlaced": interlaced(PHOTO),
    "png-gamma": png_file(7, 9, 8, 2, random_rows(21), before=png_chunk(b"gAMA", struct.pack(">I", 100000))),
    "png-animated": animation("PNG"),
    "png-blank": encode(Image.new("1", (3000, 1000)), compress_level=9),
    "jpeg": encode(PHOTO, "JPEG"),
    "jpeg-444": encode(PHOTO, "JPEG", subsampling=0, quality=95),
    "jpeg-422": encode(PHOTO, "JPEG", subsampling=1),
    "jpeg-rgb": encode(PHOTO, "JPEG", keep_rgb=True),
    "jpeg-progressive": encode(PHOTO, "JPEG", progressive=True),
    "jpeg-restarts": encode(PHOTO, "JPEG", restart_marker_blocks=1),
    "jpeg-grey": encode(PHOTO.convert("L"), "JPEG"),
    "jpeg-cmyk": encode(noise(64, 64, "CMYK"), "JPEG", quality=100),
    "jpeg-with-a-tail": encode(PHOTO, "JPEG") + b"a phone's video follows",
    "jpeg-blank": encode(Image.new("L", (1000, 1000)), "JPEG", progressive=True),
    "webp": encode(PHOTO, "WEBP"),
    "webp-lossless": encode(PHOTO, "WEBP", lossless=True),
    "webp-alpha": encode(noise(37, 23, "RGBA"), "WEBP"),
    "webp-lossless-alpha": encode(noise(37, 23, "RGBA"), "WEBP", lossless=True),
    "webp-animated": animation("WEBP"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_pillows_pixels(name):
    assert_same(ours(FILES[name]), pillows(FILES[name]))


def test_16_bit_grey_is_scaled_where_pillow_would_clip_it():
    grey = noise(9, 7, "L")
    assert_same(ours(encode(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))), grey.convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_set_upright(kind):
    for orientation in range(10):
        file = encode(noise(24 if kind == "JPEG" else 70, 16), kind, exif=exif(orientation))
        assert (ours(file).width == 16) == (5 <= orientation <= 8)
        assert_same(ours(file), pillows(file))


def test_orientation_is_found_wherever_it_is_noted():
    little_endian = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)
    xmp, text = '<rdf:Description tiff:Orientation="8"/>', PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp)
    for file in [
        encode(PHOTO, "JPEG", exif=b"Exif\0\0" + little_endian),
        png_file(37, 23, 8, 2, np.asarray(PHOTO), after=png_chunk(b"eXIf", little_endian)),
        encode(PHOTO, "JPEG", xmp=xmp.encode()),
        encode(PHOTO, "WEBP", xmp=b"<tiff:Orientation>6</tiff:Orientation>"),
        encode(PHOTO, pnginfo=text),
    ]:
        assert ours(file).size == (23, 37)
        assert_same(ours(file), pillows(file))


def test_broken_notes_are_passed_over():
    for notes in [b"", b"MM", b"MM\0*\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff\x01\x12\0\x03"]:
        assert_same(ours(encode(PHOTO, "JPEG", exif=b"Exif\0\0" + notes)), pillows(FILES["jpeg"]))


SIZES = [(305, 30), (500, 19), (1, 1), (1005, 5), (5, 1005), (64, 64), (641, 479), (200, 333), (64, 100)]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_resizing_and_padding(size):
    image = noise(*size)
    file = encode(image)
    for target in [(64, 64), (640, 320), (32, 700), (1, 3)]:
        assert_same(ours(file, "resize", *target), image.resize(target, Image.BICUBIC))
    for side in [512, 333]:
        assert_same(ours(file, "pad", side, side), ImageOps.pad(image, (side, side), color=(127,) * 3))


def test_the_order_of_the_passes_changes_where_pillows_does():
    for height in [135, 136, 137]:
        image = noise(100, height)
        assert_same(ours(encode(image), "resize", 64, 64), image.resize((64, 64), Image.BICUBIC))


def test_a_strip_that_would_vanish_keeps_one_row():
    padded = np.asarray(ours(encode(Image.new("RGB", (3000, 1), "red")), "pad", 64, 64))
    assert (padded == (255, 0, 0)).all(axis=(1, 2)).sum() == 1


@pytest.mark.parametrize("name", ["png", "jpeg", "jpeg-progressive", "webp", "webp-lossless"])
def test_a_damaged_file_is_refused_or_read_but_never_crashes(name):
    file = FILES[name]
    for length in [0, 3, 14, 40, len(file) // 2, len(file) - 30]:
        assert refusal(file[:length])[0] == CORRUPT
    random = np.random.default_rng(0)
    for _ in range(12):
        damaged = bytearray(file)
        damaged[random.integers(min(len(file), 700))] ^= random.integers(1, 256)
        run_tool(bytes(damaged))


def jpeg_claiming(width, height):
    at = FILES["jpeg"].index(b"\xff\xc0") + 5
    return FILES["jpeg"][:at] + struct.pack(">HH", height, width) + FILES["jpeg"][at + 4 :]


def test_sizes_are_judged_from_the_header():
    webp = bytearray(FILES["webp"])
    webp[26:30] = struct.pack("<HH", 16000, 16000)
    for file in [png_file(900_000, 900_000, 8, 2, [b""]), jpeg_claiming(65000, 65000), bytes(webp)]:
        status, message = refusal(file)
        assert status == INVALID and "at most 67108864 pixels" in message
    for file in [png_file(8000, 8000, 8, 2, [b""]), jpeg_claiming(8000, 8000)]:
        assert "too little data" in refusal(file)[1]


@pytest.mark.parametrize("options", [{}, {"kind": "JPEG"}, {"kind": "JPEG", "progressive": True}], ids=str)
def test_a_sound_file_passes_the_trial_of_large_images(options):
    assert ours(encode(Image.new("L", (4097, 4096), 128), **options)).getextrema() == ((128, 128),) * 3


def test_endless_scans_are_refused():
    file = FILES["jpeg-blank"]
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    assert "more than 100 scans" in refusal(file[:-2] + last_scan * 200 + file[-2:])[1]


@pytest.mark.parametrize("kind", ["GIF", "BMP", "TIFF", "PDF"])
def test_another_format_is_named(kind):
    assert refusal(encode(PHOTO, kind)) == (
        UNSUPPORTED,
        f"this is a {kind} file; convert it to PNG, JPEG or WebP\n",
    )
