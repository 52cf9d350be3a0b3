"""`help()` is enough: a public docstring lists every parameter, and has an example that runs."""

import doctest
import inspect
import re

import pytest

from tests.release.test_surface import PRIVATE_CONSTRUCTORS, is_ours, public_objects

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def documented():
    """Each public function, class and method once, by its first name."""
    names = {}
    for name, value in public_objects():
        if callable(value) and is_ours(value) and not name.endswith("__"):
            names.setdefault(getattr(value, "__func__", value), name)
    return {name: value for value, name in names.items()}


def is_error(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def test_every_parameter_has_an_entry(documented):
    missing = [
        f"{name}: {parameter}"
        for name, value in documented.items()
        if not is_error(value) and not PRIVATE_CONSTRUCTORS.fullmatch(name)
        for parameter in inspect.signature(value).parameters
        if parameter not in ("self", "cls")
        and not re.search(rf"^ +\**{parameter}: \S", value.__doc__, re.MULTILINE)
    ]
    assert missing == []


def test_every_function_and_class_has_an_example(documented):
    """A method may rely on its class's example, and a result on that of its function."""
    missing = [
        name
        for name, value in documented.items()
        if "." not in value.__qualname__
        and not (is_error(value) or PRIVATE_CONSTRUCTORS.fullmatch(name))
        and ">>> " not in value.__doc__
    ]
    assert missing == []


def test_examples_run(documented, tmp_path, monkeypatch):
    failed = []
    for name, value in documented.items():
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        example = doctest.DocTestParser().get_doctest(value.__doc__, {}, name, None, 0)
        if doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed:
            failed.append(name)
    assert failed == []
