"""Files under the names, and behind the links, that people give them. Each reader's own tests have the
byte-order marks and line ends."""

import json

import gguf_kit
import pytest
import tiny_models
import tiny_vision
from harness import failure, run
from samples import SMALL, TEMPLATE, chat_model, flags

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
