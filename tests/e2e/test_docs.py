"""The manual's links lead somewhere, and the files and commands that it names exist."""

import re

import pytest
from harness import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub("`[^`\n]*`", "", prose(page)))
    return [target.partition("#")[::2] for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths(page):
    broken = []
    for name, anchor in links(page):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    paths = re.findall(r"`((?:src|tests|tools|bench|cmake|python|web|docs)/[a-z0-9_./*]+)`", prose(page))
    broken += [path for path in paths if not any(ROOT.glob(path.rstrip("/")))]
    tests = re.findall(r"`(test_\w+\.py)`", prose(page))
    broken += [name for name in tests if not any(ROOT.glob(f"tests/*/{name}"))]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {ROOT / name for name, _ in links(ROOT / "README.md")} >= set(MANUAL)


def test_contributing_has_the_commands_of_the_makefile():
    offered = re.findall(r"^##  make ([a-z][\w-]*)", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"`make ([a-z][\w-]*)", prose(ROOT / "CONTRIBUTING.md"))) == {*offered, "help"}
