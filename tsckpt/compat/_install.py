"""`install`, which makes `import tensorflow` return tsckpt.compat."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tsckpt.compat._reader import CheckpointReader
from tsckpt.compat._unsupported import unsupported_getattr, unsupported_message
from tsckpt.compat.train import NewCheckpointReader

_OWN_NAME = "tsckpt.compat"


def stub_module(name: str, **members: Any) -> ModuleType:
    """Create a stand-in for a TensorFlow package that has only those members."""
    module = ModuleType(name)
    spec = ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __getattr__=unsupported_getattr(name), __spec__=spec, __path__=[])
    return module


def stub_reader_module(name: str) -> ModuleType:
    """Create a stand-in for one of the TensorFlow modules that export `CheckpointReader`."""
    return stub_module(
        name, CheckpointReader=CheckpointReader, NewCheckpointReader=NewCheckpointReader
    )


def install() -> None:
    """Make `import tensorflow` return `tsckpt.compat`, even if TensorFlow is installed.

    This is for code that you cannot edit. It lasts for the rest of the process, and a second call
    does nothing.

    Raises:
        RuntimeError: TensorFlow has already been imported.

    Example:
        >>> import tsckpt
        >>> tsckpt.compat.install()  # doctest: +SKIP
        >>> import tensorflow as tf  # doctest: +SKIP
    """
    compat = sys.modules[_OWN_NAME]
    if (present := sys.modules.get("tensorflow")) is compat:
        return
    if present is not None:
        raise RuntimeError(
            "TensorFlow is imported already, so tsckpt.compat cannot take its place; "
            "call install() before any import of it"
        )
    sys.modules.update(_stub_modules(compat))
    sys.meta_path.insert(0, _UnsupportedFinder())


def _stub_modules(compat: Any) -> dict[str, ModuleType]:
    """Return the entries for `sys.modules`: each supported import path and its module."""
    tool = importlib.import_module(f"{_OWN_NAME}.inspect_checkpoint")
    reader = stub_reader_module("tensorflow.python.training.py_checkpoint_reader")
    training = stub_module("tensorflow.python.training", py_checkpoint_reader=reader)
    tools = stub_module("tensorflow.python.tools", inspect_checkpoint=tool)
    inner = {"pywrap_tensorflow": compat.pywrap_tensorflow, "training": training, "tools": tools}
    compat.python = stub_module("tensorflow.python", **inner)
    modules = {
        "tensorflow.compat": compat.compat,
        "tensorflow.python": compat.python,
        **{f"tensorflow.python.{name}": module for name, module in inner.items()},
        reader.__name__: reader,
        "tensorflow.python.tools.inspect_checkpoint": tool,
    }
    for root in "tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2":
        modules[root] = compat
        for name in "dtypes", "errors", "raw_ops", "train":
            modules[f"{root}.{name}"] = getattr(compat, name)
    return modules


class _UnsupportedFinder:
    """An import hook that explains why a TensorFlow submodule is missing.

    All supported ones are already in `sys.modules`, so Python asks it only about the others.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(("tensorflow.", f"{_OWN_NAME}.")):
            # No `name=`: with it, `from tensorflow import x` would replace this message.
            raise ModuleNotFoundError(unsupported_message(name.replace(_OWN_NAME, "tensorflow")))
