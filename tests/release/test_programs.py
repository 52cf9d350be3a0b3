"""Programs that were written for a release must run, unchanged, on every later one."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual
from tests.support import FIXTURES

PROGRAMS = FIXTURES / "programs"
ROOT = Path(__file__).parents[2]
# A page whose programs have not changed since is run by tests/test_docs.py.
CURRENT = {manual.programs_of(page) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
PAGES = [page for page in sorted(PROGRAMS.glob("*/manual/*.md")) if page.read_text() not in CURRENT]
# What each example takes, and the last line that it prints.
EXAMPLES = {
    "demo.py": ([], "columns 256-383: .* equal to what was saved"),
    "reshard.py": (["model"], r"rank 2 restored its \(400, 100\) columns"),
    "train.py": (["run"], r"final weights \w+ best step 120"),
    "with_dask.py": (["model"], r"chunks \(4000, 200\) equal True"),
}
FRAMEWORK_EXAMPLES = ["train_pytorch.py", "train_flax.py"]  # tests/frameworks runs these
LORA_EXAMPLE = "finetune_lora.py"  # and this


def examples(names):
    """Parameters for a test of those examples. One that releases share is run only once."""
    paths = [path for name in names for path in sorted(PROGRAMS.glob(f"*/examples/{name}"))]
    return [
        pytest.param(path, id=f"{path.parents[1].name}-{path.name}")
        for path in {path.read_text(): path for path in paths}.values()
    ]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("page", "title"), manual.sections(PAGES))
def test_python_of_the_manual(page, title):
    manual.run_section(page, title)


@pytest.mark.parametrize("page", list(filter(manual.commands, PAGES)), ids=lambda page: page.name)
def test_commands_of_the_manual(page):
    assert set(manual.run_commands(page).values()) == {0}


def test_no_example_is_left_out():
    names = {path.name for path in PROGRAMS.glob("*/examples/*.py")}
    assert names == {*EXAMPLES, *FRAMEWORK_EXAMPLES, LORA_EXAMPLE}


@pytest.mark.parametrize("example", examples(EXAMPLES))
def test_examples(example, tmp_path):
    if example.name == "with_dask.py":
        pytest.importorskip("distributed")
    # The demo finds its checkpoint by where it lies in a checkout.
    shutil.copytree(example.parent, tmp_path / "examples")
    shutil.copytree(FIXTURES / "tensorflow", tmp_path / "tests/fixtures/tensorflow")
    arguments, last_line = EXAMPLES[example.name]
    command = [sys.executable, tmp_path / "examples" / example.name, *arguments]
    assert re.fullmatch(last_line, subprocess.check_output(command, text=True).splitlines()[-1])
