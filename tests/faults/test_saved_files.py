"""Files under the names, and behind the links, that people give them. Each reader's own tests have the
byte-order marks and line ends. tests/e2e/test_image_files.py has the kinds of PNG, JPEG and WebP and their
rotations, and test_image_sources.py the spellings of base64."""

import base64
import io
import json
import re
import shutil
import struct

import gguf_kit
import pytest
import tiny_models
import tiny_vision
from harness import failure, run, serve
from image_kit import QWEN_IMAGE, answer, data_uri, encode, exif, image_request, noise, pdf_file, write_model
from PIL import Image
from samples import SMALL, TEMPLATE, chat_model, flags
from serving import refusal

NAME = "llama-tied"
PLACE = "Mes modèles (copie 2)"


def generate(model, *more):
    sampling = ("--chat", "--prompt", "Où ?", "--seed", 1, "--max-new-tokens", 12)
    return run("generate", model, *sampling, *flags(SMALL), *more)


def reply(model, *more):
    result = generate(model, *more)
    assert result.returncode == 0 and result.stdout.strip(), result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return reply(chat_model(tmp_path_factory.mktemp("plain"), NAME))


@pytest.mark.parametrize("name", ["Poids révisés.SAFETENSORS", "MODEL-00001-OF-00001.Safetensors"])
def test_weights_in_upper_case(tmp_path, expected, name):
    model = chat_model(tmp_path / PLACE, NAME)
    (model / "model.safetensors").rename(model / name)
    assert reply(model) == expected


@pytest.mark.parametrize(
    ("name", "text"), [("Gabarit 2.JSON", json.dumps({"chat_template": TEMPLATE})), ("é.JINJA", TEMPLATE)]
)
def test_a_chosen_template_in_upper_case(tmp_path, expected, name, text):
    model = chat_model(tmp_path / PLACE, NAME)
    (model / "chat_template.jinja").unlink()
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert reply(model, "--chat-template", tmp_path / name) == expected


def test_gguf_in_upper_case_and_behind_links(tmp_path):
    file = gguf_kit.convert(tiny_models.MODELS[NAME]).changed(keys={"tokenizer.chat_template": TEMPLATE})
    plain = file.write(tmp_path / "m.gguf")
    (tmp_path / PLACE).mkdir()
    (tmp_path / PLACE / "Modèle 1.GGUF").symlink_to(plain)
    (tmp_path / "lien").symlink_to(PLACE)
    assert reply(tmp_path / "lien") == reply(tmp_path / PLACE / "Modèle 1.GGUF") == reply(plain)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "preprocessor_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "additional_chat_templates",
    ],
)
def test_a_link_to_nothing_is_not_a_file_left_out(tmp_path, name):
    """As in a snapshot that was copied out of the hub's cache without its blobs."""
    model = tiny_vision.write("qwen3_vl", tmp_path)
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to("../../blobs/0a1b")
    assert f"{name} is a link to ../../blobs/0a1b, which does not exist" in failure(generate(model))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf"], ids=["nothing", "a byte-order mark"])
def test_an_empty_file_is_named(tmp_path, name, content):
    (chat_model(tmp_path, NAME) / name).write_bytes(content)
    assert f"{name} is empty" in failure(generate(tmp_path))


# ---- Images ----

PHOTO = noise(64, 96)


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("album") / PLACE).mkdir()
    return folder


@pytest.fixture(scope="module")
def server(album, tmp_path_factory):
    with serve(
        write_model("qwen3_vl", tmp_path_factory), "--allowed-local-media-path", album, *flags(SMALL)
    ) as server:
        yield server


def sees(server, source):
    return answer(server, image_request(QWEN_IMAGE, source))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_an_image_under_any_name_and_with_any_tail(server, album, kind):
    file = encode(PHOTO, kind)
    expected = sees(server, data_uri(file))
    assert expected != sees(server, data_uri(noise(64, 96, seed=1)))
    for name, tail in [
        (f"IMG_0001.{kind}", b""),
        ("Capture d’écran 100% #2 + a?.gif", b"\r\n"),
        ("e\u0301te\u0301", bytes(4096)),
        ("twice.jpg.png", file),
    ]:
        (path := album / name).write_bytes(file + tail)
        uri = path.as_uri()
        for source in [
            str(path),
            uri,
            uri.replace("file://", "FILE://localhost"),
            uri.replace("%C3%A8", "è"),
        ]:
            assert sees(server, source) == expected, source


def test_a_phones_photograph_with_a_second_picture(server):
    """The first is on its side, and a depth map or a preview follows it."""
    file = encode(PHOTO, "MPO", save_all=True, append_images=[noise(32, 32)], exif=exif(6))
    upright = Image.open(io.BytesIO(file)).transpose(Image.Transpose.ROTATE_270)
    assert sees(server, data_uri(file)) == sees(server, data_uri(upright))


def test_a_data_uri_in_lines_and_without_padding(server):
    file = encode(PHOTO) + b"x" * (1 + (len(encode(PHOTO)) % 3 == 2))
    text = base64.encodebytes(file).decode()
    assert text.endswith("=\n")
    for payload in [text, text.rstrip("=\n"), text.translate(str.maketrans("+/", "-_"))]:
        assert sees(server, "data:application/octet-stream;base64," + payload) == sees(
            server, data_uri(PHOTO)
        )


def branded(*brands):
    """The first box of an ISO media file."""
    return (
        struct.pack(">I", 12 + 4 * len(brands))
        + b"ftyp"
        + brands[0]
        + bytes(4)
        + b"".join(brands[1:] + brands[:1])
    )


OTHER_FORMATS = [
    ("a HEIC", branded(b"heic", b"mif1")),
    ("a HEIC", branded(b"heix", b"mif1")),
    ("a HEIC", branded(b"hevc", b"msf1")),
    ("a HEIF", branded(b"mif1", b"heic")),
    ("an AVIF", branded(b"avif", b"mif1")),
    ("an AVIF", branded(b"avis", b"msf1")),
    ("a GIF", encode(PHOTO, "GIF")),
    ("a BMP", encode(PHOTO, "BMP")),
    ("a TIFF", encode(PHOTO, "TIFF", big_tiff=True)),
    ("a TIFF", encode(Image.new("I;16B", (4, 4)), "TIFF")),
    ("a JPEG 2000", encode(PHOTO, "JPEG2000")),
    ("a JPEG XL", b"\0\0\0\x0cJXL \r\n\x87\n"),
    ("a JPEG XL", b"\xff\x0a\xfa\x7f"),
]


@pytest.mark.parametrize(("name", "file"), OTHER_FORMATS, ids=[name for name, _ in OTHER_FORMATS])
def test_another_format_is_named_whatever_its_extension(server, album, name, file):
    (album / "photo.jpg").write_bytes(file)
    for source in [str(album / "photo.jpg"), data_uri(file)]:
        message = refusal(server, "/generate", image_request(QWEN_IMAGE, source))
        assert f"this is {name} file; convert it to PNG, JPEG or WebP" in message


# ---- Documents. tests/e2e/test_ocr.py has their names, and bytes before and after a PDF. ----


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="pdftoppm is not installed")
def test_documents_that_are_turned_cropped_locked_or_of_another_format(tmp_path, tmp_path_factory):
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%s) /U (%s) >> /ID [(a) (a)]" % (
        b"o" * 32,
        b"u" * 32,
    )
    files = {
        "turned.pdf": pdf_file(100, 200, page=b"/Rotate 90"),
        "cropped.pdf": pdf_file(20_000, 20_000, page=b"/CropBox [50 50 250 150]"),
        "turned.JPG": encode(noise(100, 200), "JPEG", exif=exif(8)),
        "locked.pdf": pdf_file(100, 200, trailer=lock),
        "IMG_0002.HEIC": branded(b"heic", b"mif1"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    model = write_model("deepseek_ocr", tmp_path_factory)
    options = ["--image-mode", "tiny", "--dpi", 72, "--format", "json", "--max-new-tokens", 1]
    result = run("ocr", "--model", model, *options, *files, cwd=tmp_path)
    for name in list(files)[:3]:
        (page,) = json.loads(next((tmp_path / "ocr").glob(f"{name}*.json")).read_text())["pages"]
        assert (page["width"], page["height"]) == (200, 100)
    assert result.returncode == 1
    assert re.search("locked.pdf: .*password", result.stderr)
    assert re.search("IMG_0002.HEIC.*this is a HEIC file", result.stderr)
