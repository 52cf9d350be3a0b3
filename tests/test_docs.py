"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests import manual

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize(("page", "title"), manual.sections(PAGES.values()))
def test_python_examples_run(page, title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run_section(page, title)


@pytest.mark.parametrize("page", PAGES)
def test_no_python_example_is_passed_over(page):
    """A repeated title, or a comment that looks like a heading, would hide one from the test."""
    tested = "\n".join(manual.python_by_section(PAGES[page]).values())
    assert tested == "\n".join(manual.code_blocks(PAGES[page].read_text(), "python"))


@pytest.mark.parametrize("page", ["README.md", "cli.md"])
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    statuses = manual.run_commands(PAGES[page])
    assert statuses == dict.fromkeys(statuses, 0) != {}


def test_readme_lists_every_page():
    listed = re.findall(r"^\|.*\]\(docs/([\w.-]+)\)", PAGES["README.md"].read_text(), re.MULTILINE)
    assert set(listed) == PAGES.keys() - {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
