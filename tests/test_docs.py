"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import FIXTURES
from tsckpt import cli

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
OPTIONAL_SECTIONS = {"Dask": "dask", "Remote storage": "fsspec", "PyTorch": "torch", "JAX": "jax"}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def sections_with_python(page):
    sections = re.split(r"^#+ ", page.read_text(), flags=re.MULTILINE)
    return {text.partition("\n")[0]: code for text in sections if (code := blocks(text, "python"))}


@pytest.mark.parametrize(
    ("page", "title"),
    [(name, title) for name in PAGES for title in sections_with_python(PAGES[name])],
)
def test_python_examples_run(page, title, tmp_path, monkeypatch):
    """Each section may build on the page's earlier ones that need no optional package."""
    if title in OPTIONAL_SECTIONS:
        pytest.importorskip(OPTIONAL_SECTIONS[title])
    monkeypatch.chdir(tmp_path)
    names = {}
    for other, code in sections_with_python(PAGES[page]).items():
        if other == title or other not in OPTIONAL_SECTIONS:
            exec("\n".join(code), names)
        if other == title:
            break


@pytest.mark.parametrize("page", ["README.md", "cli.md"])
def test_commands_run(page, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "tensorflow/objects", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    lines = re.findall("^tsckpt .*", "".join(blocks(PAGES[page].read_text(), "sh")), re.MULTILINE)
    statuses = {line: cli.main(shlex.split(line, comments=True)[1:]) for line in lines}
    assert statuses == dict.fromkeys(lines, 0) != {}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
