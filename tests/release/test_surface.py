"""What programs may rely on. A release may add to public_surface.txt, but never take from it."""

import argparse
import importlib
import inspect
import pkgutil
import re
import shutil
from pathlib import Path

import pytest

import tsckpt
from tests.support import FIXTURES, run_python
from tsckpt.cli._arguments import parser

ROOT = Path(__file__).parents[2]
MODULES = [
    "tsckpt",
    *(
        module.name
        for module in pkgutil.walk_packages(tsckpt.__path__, "tsckpt.")
        if "._" not in module.name
    ),
]
PROTOCOLS = {"array", "enter", "getitem", "iter", "len", "next"}
PRIVATE_CONSTRUCTORS = re.compile(
    r".*\.(Checkpoint|StoredTensor|Part|Dataset|DatasetIterator|Tensor|TensorProto|tools\.[A-Z]\w+)"
)


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("tsckpt")


def members(cls):
    bases = filter(is_ours, cls.__mro__)
    own = {name for base in bases for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(own):
        if not name.startswith("_") or (name.endswith("__") and name[2:-2] in PROTOCOLS):
            yield name, getattr(cls, name, None)


def is_inherited(name, cls):
    """Whether its members are pinned under another name, or are protobuf's."""
    return name == "TensorProto" or (issubclass(cls, Exception) and name != "CheckpointError")


def public_objects():
    for package in "dask", "jax", "lightning", "transformers":
        pytest.importorskip(package)
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (value := getattr(module, name))
            if inspect.isclass(value) and not is_inherited(name, value):
                for member, inner in members(value):
                    yield f"{module.__name__}.{name}.{member}", inner


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"{name}: {', '.join(base.__name__ for base in value.__mro__[1:-3])}".rstrip(": ")
    if not (callable(value) and is_ours(value)) or name.endswith("__"):
        return name
    if PRIVATE_CONSTRUCTORS.fullmatch(name):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def commands():
    (choice,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in choice.choices.items():
        words = (max(a.option_strings or [a.metavar], key=len) for a in command._actions)
        yield " ".join(["tsckpt", name, *words])


def surface():
    return [*(describe(*pair) for pair in public_objects()), *commands()]


@pytest.mark.framework
def test_surface_is_as_pinned():
    assert surface() == (ROOT / "tests/public_surface.txt").read_text().splitlines()


def extends(line, released):
    """Whether a line of the surface only adds arguments, flags or bases to a released one."""
    old, new = (re.findall(r"[^\s(),:]+", text) for text in (released, line))
    remaining = iter(new)
    return new[0] == old[0] and all(word in remaining for word in old)


@pytest.mark.framework
@pytest.mark.parametrize("pinned", sorted(FIXTURES.glob("programs/*/surface.txt")))
def test_nothing_that_was_released_is_gone(pinned):
    current = surface()
    # For `save` and `Writer`, None says what that default meant: V2, unless the suffix differs.
    released = re.sub(r"(\.(save|Writer)\(path.*format=)'v2'", r"\1None", pinned.read_text())
    changed = set(released.splitlines()) - set(current)
    assert [old for old in changed if not any(extends(new, old) for new in current)] == []


@pytest.mark.framework
def test_everything_public_has_a_docstring():
    assert [
        name
        for name, value in public_objects()
        if (isinstance(value, property) or (callable(value) and is_ours(value)))
        and not name.endswith("__")
        and not value.__doc__
    ] == []


def words_in_code(page):
    text = (ROOT / "docs" / page).read_text()
    return set(
        re.findall(r"[\w-]+", " ".join(re.findall("^```[^`]+```|`[^`]+`|^## tsckpt.*", text, re.M)))
    )


@pytest.mark.framework
def test_manual_mentions_every_name_and_flag():
    names = [name for name, _ in public_objects() if not name.startswith("tsckpt.compat.")]
    last_parts = {name.split(".")[-1] for name in names if not name.endswith("__")}
    flags = {word for word in " ".join(commands()).split() if word.startswith("--")}
    assert last_parts - words_in_code("api.md") == set()
    assert flags - words_in_code("cli.md") == set()


@pytest.mark.parametrize("use", ["pass", "tsckpt.save(path, {'w': 1.0}), tsckpt.load(path)"])
def test_heavy_packages_are_not_imported_unless_needed(path, use):
    loaded = run_python(f"import sys, tsckpt; path = sys.argv[1]; {use}; print(*sys.modules)", path)
    assert "numpy" in loaded.split()
    heavy = {"ml_dtypes", "google.protobuf", "fsspec", "dask", "cramjam", "torch", "jax"}
    assert not heavy & set(loaded.split())


def test_unbuilt_checkout_says_how_to_build(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "*.pyd")
    shutil.copytree(tsckpt.__path__[0], tmp_path / "tsckpt", ignore=unbuilt)
    script = """
import sys
sys.path.insert(0, sys.argv[1])
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
try:
    import tsckpt
except ImportError as error:
    print(error)
"""
    assert "pip install --editable ." in run_python(script, tmp_path)
