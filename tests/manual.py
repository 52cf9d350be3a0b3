"""Runs the examples on a page of the manual."""

import re
import shlex
import shutil

import pytest

from tests.support import FIXTURES
from tsckpt import cli

OPTIONAL_PACKAGES = {
    name: f"import {name}"
    for name in ("accelerate", "dask", "jax", "lightning", "optax", "torch", "transformers")
}
OPTIONAL_PACKAGES["fsspec"] = "memory://"
FRAMEWORK_IMPORT = re.compile("import (jax|lightning|optax|torch|transformers)")


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def python_by_section(page):
    sections = re.split(r"^#+ ", page.read_text(), flags=re.MULTILINE)
    by_title = {text.partition("\n")[0]: code_blocks(text, "python") for text in sections}
    return {title: "\n".join(blocks) for title, blocks in by_title.items() if blocks}


def first_program(page):
    return code_blocks(page.read_text(), "python")[0]


def sections(pages):
    """Parameters for a test of (page, title)."""
    return [
        pytest.param(
            page,
            title,
            id=f"{page.name}-{title}",
            marks=[pytest.mark.framework] if FRAMEWORK_IMPORT.search(code) else [],
        )
        for page in pages
        for title, code in python_by_section(page).items()
    ]


def run_section(page, title):
    """A section may build on the page's earlier ones that need no optional package."""
    shutil.copytree(FIXTURES / "tensorflow/objects", "tf_model")
    names = {}
    for other, code in python_by_section(page).items():
        needed = [package for package, sign in OPTIONAL_PACKAGES.items() if sign in code]
        if other == title:
            for package in needed:
                pytest.importorskip(package)
            return exec(code, names)
        if not needed:
            exec(code, names)


def commands(page):
    return re.findall("^tsckpt .*", "".join(code_blocks(page.read_text(), "sh")), re.MULTILINE)


def run_commands(page):
    """Beside a checkpoint in "run". Gives each one's exit status."""
    shutil.copytree(FIXTURES / "tensorflow/objects", "run")
    return {line: cli.main(shlex.split(line, comments=True)[1:]) for line in commands(page)}


def programs_of(page):
    """The page with only its Python, under each section's title, and its `tsckpt` commands."""
    blocks = [
        f"## {title}\n\n```python\n{code}```\n" for title, code in python_by_section(page).items()
    ]
    if lines := commands(page):
        blocks.append("".join(f"{line}\n" for line in ["```sh", *lines, "```"]))
    return "\n".join(blocks)
