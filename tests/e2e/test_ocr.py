"""updraft ocr, with a tiny DeepSeek-OCR whose answer is scripted by the last letter of the prompt."""

import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest
import tiny_vision
from harness import UPDRAFT, failure, run, serve
from image_kit import data_uri, encode, exif, noise, write_model
from PIL import Image
from serving import DUMMY, tiny_model


def mark(label, *boxes):
    return f"<|ref|>{label}<|/ref|><|det|>{list(boxes)}<|/det|>"


LAYOUT = (
    f"{mark('title', [100, 50, 899, 130])}\n# Café\n\n"
    f"{mark('image', [0, 333, 333, 666])}\n\n"
    f"{mark('text', [500, 400, 999, 600], [100, 1200, 0, 800])}\nOne.\n\nTwo."
)
BROKEN = (
    f"Before {mark('text', [1, 2, 3])} <|ref|>a {mark('x', [0, 0, 999, 999])}after <|ref|>b<|/ref|><|det|>[[1"
)
ANSWERS = {".": LAYOUT, "w": mark("EXIT", [0, 0, 9, 9]) + mark("12", [9, 9, 99, 99]), "b": BROKEN}
END = tiny_vision.FIRST_SPECIAL + 1
FIRST_ANSWER = tiny_vision.FIRST_SPECIAL + len(tiny_vision.OCR_TOKENS)
SUCCESSORS = {ord(last): FIRST_ANSWER + i for i, last in enumerate(ANSWERS)}
SUCCESSORS |= dict.fromkeys(list(SUCCESSORS.values()), END)

needs_poppler = pytest.mark.skipif(not shutil.which("pdftoppm"), reason="pdftoppm is not installed")


class Scripted(tiny_vision.VisionModel):
    """Each answer is one token. The layers add nothing, so a token's successor follows from its embedding."""

    def tokenizer(self):
        tokenizer = super().tokenizer()
        added = tokenizer["added_tokens"]
        added += [added[-1] | {"id": FIRST_ANSWER + i, "content": x} for i, x in enumerate(ANSWERS.values())]
        return tokenizer

    def tensor(self, name, shape):
        values = super().tensor(name, shape)
        if name.endswith(("o_proj.weight", "down_proj.weight", "embed_tokens.weight", "lm_head.weight")):
            values[:] = 0
        for place, (token, successor) in enumerate(SUCCESSORS.items()):
            if "embed_tokens" in name or "lm_head" in name:
                values[successor if "lm_head" in name else token, place] = 1
        return values


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    base, size = tiny_vision.MODELS["deepseek_ocr"], {"vocab_size": FIRST_ANSWER + len(ANSWERS)}
    config = base.config | size | {"language_config": base.config["language_config"] | size}
    return Scripted(base.name, config, base.files).write(tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def ocr(model, tmp_path):
    def ocr(*arguments, status=0, **options):
        result = run("ocr", "--model", model, "--image-mode", "tiny", *arguments, cwd=tmp_path, **options)
        assert result.returncode == status, result.stderr
        return result

    noise(300, 600).save(tmp_path / "a.png")
    return ocr


def write_pdf(path, *sizes):
    pages = [noise(*size, seed=i) for i, size in enumerate(sizes)]
    pages[0].save(path, save_all=True, append_images=pages[1:], resolution=144, title="x\nPages: 77")


def results(folder):
    return sorted(
        str(path.relative_to(folder))
        for path in folder.rglob("*.*")
        if path.suffix in (".md", ".json", ".png")
    )


def pages_of(path):
    return json.loads(path.read_text())["pages"]


def test_markdown_with_a_figure(ocr, tmp_path):
    name = "-é (1) $(x).jpg"
    (tmp_path / name).write_bytes(encode(noise(600, 300), "JPEG", exif=exif(6)))
    assert ocr("--", name).stdout == f"ocr/{name}.md\n"
    link = "-%C3%A9%20%281%29%20%24%28x%29.jpg.files/page-1-figure-1.png"
    assert (tmp_path / f"ocr/{name}.md").read_text() == f"# Café\n\n![]({link})\n\nOne.\n\nTwo.\n"
    upright = Image.open(tmp_path / name).transpose(Image.Transpose.ROTATE_270)
    figure = Image.open(tmp_path / f"ocr/{name}.files/page-1-figure-1.png")
    assert figure.tobytes() == upright.crop((0, 200, 100, 400)).tobytes()


def test_json_with_boxes_and_their_drawing(ocr, tmp_path):
    Image.new("RGB", (300, 600), "white").save(tmp_path / "a.png")
    ocr("a.png", "--format", "json", "--draw-boxes", "--output", "deep/er")
    result = json.loads((tmp_path / "deep/er/a.png.json").read_text())
    (page,) = result["pages"]
    assert (result["source"], result["complete"]) == ("a.png", True)
    assert (page["page"], page["width"], page["height"], page["text"]) == (1, 300, 600, LAYOUT)
    assert page["regions"] == [
        {"label": "title", "boxes": [[30, 30, 269, 78]], "text": "# Café"},
        {"label": "image", "boxes": [[0, 200, 100, 400]], "text": ""},
        {"label": "text", "boxes": [[150, 240, 300, 360], [0, 480, 30, 600]], "text": "One.\n\nTwo."},
    ]
    drawn = np.asarray(Image.open(tmp_path / "deep/er/a.png.files/page-1-boxes.png").convert("L"))
    outside, edge, inside = drawn[50, 269], drawn[50, 268], drawn[50, 200]
    assert edge < 128 < inside < outside == 255


def test_words_with_boxes_and_broken_marks_lose_no_text(ocr, tmp_path):
    ocr("a.png", "--prompt", "w")
    assert (tmp_path / "ocr/a.png.md").read_text() == "EXIT\n\n12\n"
    ocr("a.png", "--prompt", "b", "--format", "json", "--draw-boxes")
    before, after = BROKEN.split(mark("x", [0, 0, 999, 999]))
    assert pages_of(tmp_path / "ocr/a.png.json")[0]["regions"] == [
        {"label": "", "boxes": [], "text": before.strip()},
        {"label": "x", "boxes": [[0, 0, 300, 600]], "text": after},
    ]


@pytest.mark.parametrize("name", ["deepseek_ocr", "qwen3_vl"])
def test_batched_pages_get_what_the_server_answers_for_each(name, tmp_path, tmp_path_factory):
    model, images = write_model(name, tmp_path_factory), [noise(64, 96, seed=i) for i in range(3)]
    flags = ["--image-mode", "tiny"] if name == "deepseek_ocr" else []
    for i, image in enumerate(images):
        image.save(tmp_path / f"{i}.png")
    options = ["--format", "json", "--prompt", "R", "--max-tokens", 12, "--batch-size", 2, *flags]
    run("ocr", "0.png", "1.png", "2.png", "--model", model, *options, cwd=tmp_path)
    texts = [pages_of(next((tmp_path / "ocr").glob(f"{i}.png*.json")))[0]["text"] for i in range(3)]
    with serve(model, *flags) as server:
        for image, text in zip(images, texts, strict=True):
            parts = [{"type": "image", "image": data_uri(image)}, {"type": "text", "text": "R"}]
            body = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 12}
            reply = server.call("/v1/chat/completions", body | {"skip_special_tokens": False})
            assert reply["choices"][0]["message"]["content"] == text
    assert len(set(texts)) > 1


@needs_poppler
def test_a_bad_page_is_reported_and_a_rerun_reads_only_that(ocr, tmp_path):
    write_pdf(tmp_path / "-r 1.pdf", (200, 300), (800, 800), (300, 200))
    result = ocr("--max-image-pixels", "200k", "--batch-size", 2, "--", "-r 1.pdf", "a.png", status=1)
    assert "-r 1.pdf, page 2: the page is 800x800" in result.stderr
    assert "1 of 2 files was not read in full" in result.stderr
    assert sorted(result.stdout.splitlines()) == ["ocr/-r 1.pdf.partial.md", "ocr/a.png.md"]
    partial = (tmp_path / "ocr/-r 1.pdf.partial.md").read_text()
    assert "<!-- page 2 -->\n\n> **Page 2 could not be read.**\n\n<!-- page 3 -->\n\n# Café" in partial

    result = ocr("--", "-r 1.pdf", "a.png")
    assert "skipping 1 finished file" in result.stderr and "of 1 pages" in result.stderr
    assert (tmp_path / "ocr/-r 1.pdf.md").read_text().count("# Café") == 3
    assert not (tmp_path / "ocr/-r 1.pdf.partial.md").exists()
    ocr("--format", "json", "--dpi", 72, "--", "-r 1.pdf")
    assert [page["width"] for page in pages_of(tmp_path / "ocr/-r 1.pdf.json")] == [100, 400, 150]


@needs_poppler
def test_a_page_that_poppler_cannot_draw_does_not_pass_for_blank(ocr, tmp_path):
    write_pdf(tmp_path / "a.pdf", (200, 300), (200, 300))
    (tmp_path / "a.pdf").write_bytes((tmp_path / "a.pdf").read_bytes().replace(b"/image Do", b"/other Do", 1))
    assert "a.pdf, page 1: pdftoppm: Syntax Error" in ocr("a.pdf", "--format", "json", status=1).stderr
    assert ["error" in page for page in pages_of(tmp_path / "ocr/a.pdf.partial.json")] == [True, False]


@needs_poppler
def test_bad_files_do_not_stop_the_rest(ocr, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:999])
    (tmp_path / "cut.pdf").write_bytes(b"%PDF-1.4\n")
    (tmp_path / "empty.jpg").touch()
    os.mkfifo(tmp_path / "pipe")
    bad = ["cut.png", "cut.pdf", "empty.jpg", "missing.png", "pipe", "."]
    result = ocr(*bad, "a.png", status=1)
    assert all(f" {name}: " in result.stderr for name in bad)
    assert results(tmp_path / "ocr") == ["a.png.files/page-1-figure-1.png", "a.png.md"]


@needs_poppler
def test_files_as_people_save_them(ocr, tmp_path):
    write_pdf(tmp_path / "a.pdf", (300, 600))
    (tmp_path / "MAILED.PDF").write_bytes(b"\xef\xbb\xbf\r\n" + (tmp_path / "a.pdf").read_bytes() + b"\r\n")
    (tmp_path / "no extension").symlink_to("a.pdf")
    (tmp_path / "photo.pdf").write_bytes(encode(noise(300, 600), "JPEG", comment="%PDF-1.4"))
    latin = os.fsdecode(b"re\xe7u.png")
    shutil.copy(tmp_path / "a.png", tmp_path / latin)
    names = ["MAILED.PDF", "no extension", "photo.pdf", latin]
    ocr(*names, "--format", "json", errors="surrogateescape")
    pages = [pages_of(tmp_path / f"ocr/{name}.json")[0] for name in names]
    assert [(page["width"], page["height"], page["text"]) for page in pages] == [(300, 600, LAYOUT)] * 4


def test_poppler_missing_or_stuck(ocr, tmp_path):
    write_pdf(tmp_path / "a.pdf", (20, 30))
    assert "install poppler-utils" in ocr("a.pdf", status=1, env={"PATH": str(tmp_path)}).stderr
    (tmp_path / "pdfinfo").write_text(f"#!/bin/sh\nexec {shutil.which('sleep')} 3600\n")
    (tmp_path / "pdfinfo").chmod(0o755)
    result = ocr("a.pdf", "--render-timeout", 0.05, status=1, env={"PATH": str(tmp_path)})
    assert "--render-timeout" in result.stderr


def test_text_that_breaks_off_is_not_whole(ocr, tmp_path):
    assert "had not ended after 1 tokens" in ocr("a.png", "--max-tokens", 1, status=1).stderr
    assert (tmp_path / "ocr/a.png.partial.md").read_text().endswith("Two.\n\n> **Page 1 breaks off here.**\n")
    assert not (tmp_path / "ocr/a.png.md").exists()


def test_what_a_rerun_does(ocr, tmp_path):
    def reads(*flags):
        result = ocr("a.png", "--log-level", "info", *flags)
        return "loaded" in result.stderr, result.stdout != ""

    assert reads() == (True, True)
    assert reads() == (False, False)
    assert reads("--format", "json") == reads("--draw-boxes") == (False, True)
    assert reads("--draw-boxes") == (False, False)
    (tmp_path / "ocr/a.png.md").unlink()
    assert reads() == (False, True)
    assert reads("--overwrite") == reads("--prompt", "w") == reads() == (True, True)
    noise(30, 60).save(tmp_path / "a.png")
    assert reads() == (True, True)

    journal = tmp_path / "ocr/.updraft/a.png.jsonl"
    header, page, _ = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(header + page[:-9])
    assert reads() == (True, True)
    assert reads() == (False, False)
    failure(run("ocr", "a.png", "--model", tmp_path / "mistyped", cwd=tmp_path))
    assert reads() == (False, False)


def test_the_results_of_others_are_left_alone(ocr, tmp_path):
    (tmp_path / "b").mkdir()
    noise(9, 9).save(tmp_path / "b/a.png")
    assert "have one name" in ocr("a.png", "b/a.png", status=2).stderr
    ocr("a.png")
    assert "taken by another file" in ocr("b/a.png", status=1).stderr
    (tmp_path / "b/a.png.md").write_text("mine")
    assert "--overwrite" in ocr("a.png", "--output", "b", status=1).stderr
    assert (tmp_path / "b/a.png.md").read_text() == "mine"
    (tmp_path / "ocr/a.png.json").write_text("my labels")
    assert "--overwrite" in ocr("a.png", "--format", "json", status=1).stderr
    assert (tmp_path / "ocr/a.png.json").read_text() == "my labels"


def test_a_result_that_cannot_be_written_is_not_finished(ocr, tmp_path):
    (tmp_path / "ocr").mkdir()
    (tmp_path / "ocr/a.png.files").touch()
    assert "cannot make the folder" in ocr("a.png", status=1).stderr
    assert not (tmp_path / "ocr/a.png.md").exists()
    (tmp_path / "ocr/a.png.files").unlink()
    assert ocr("a.png").stdout == "ocr/a.png.md\n"


def test_a_terminal_gets_a_bar(model, ocr, tmp_path):
    ours, theirs = pty.openpty()
    command = [UPDRAFT, "ocr", "a.png", "--model", model, "--image-mode", "tiny"]
    subprocess.run(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    assert b"\r[....................] reading: 0% of 1 pages" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


def test_usage(tmp_path):
    assert "a file is needed" in failure(run("ocr"))
    noise(9, 9).save(tmp_path / "a.png")
    text_model = tiny_model(tmp_path, None)
    assert "takes only text" in failure(run("ocr", "a.png", "--model", text_model, *DUMMY, cwd=tmp_path))
