"""`install`, which makes `import tensorflow` return tsckpt.compat."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tsckpt.compat._absent import explanation, refusing
from tsckpt.compat._reader import CheckpointReader
from tsckpt.compat.train import NewCheckpointReader

_OWN_NAME = "tsckpt.compat"


def module_of(name: str, **members: Any) -> ModuleType:
    """Create a stand-in for a TensorFlow package that has only those members."""
    module = ModuleType(name)
    spec = ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __getattr__=refusing(name), __spec__=spec, __path__=[])
    return module


def reader_module(name: str) -> ModuleType:
    """Create a stand-in for one of the TensorFlow modules that export `CheckpointReader`."""
    return module_of(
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
    own = sys.modules[_OWN_NAME]
    if (present := sys.modules.get("tensorflow")) is own:
        return
    if present is not None:
        raise RuntimeError(
            "TensorFlow is imported already, so tsckpt.compat cannot take its place; "
            "call install() before any import of it"
        )
    sys.modules.update(_by_import_path(own))
    sys.meta_path.insert(0, _Refuser())


def _by_import_path(own: Any) -> dict[str, ModuleType]:
    """Return the entries for `sys.modules`: each supported import path and its module."""
    tool = importlib.import_module(f"{_OWN_NAME}.inspect_checkpoint")
    reader = reader_module("tensorflow.python.training.py_checkpoint_reader")
    training = module_of("tensorflow.python.training", py_checkpoint_reader=reader)
    tools = module_of("tensorflow.python.tools", inspect_checkpoint=tool)
    inner = {"pywrap_tensorflow": own.pywrap_tensorflow, "training": training, "tools": tools}
    own.python = module_of("tensorflow.python", **inner)
    modules = {
        "tensorflow.compat": own.compat,
        "tensorflow.python": own.python,
        **{f"tensorflow.python.{name}": module for name, module in inner.items()},
        reader.__name__: reader,
        "tensorflow.python.tools.inspect_checkpoint": tool,
    }
    for root in "tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2":
        modules[root] = own
        for name in "dtypes", "errors", "raw_ops", "train":
            modules[f"{root}.{name}"] = getattr(own, name)
    return modules


class _Refuser:
    """An import hook that explains why a TensorFlow submodule is missing.

    All supported ones are already in `sys.modules`, so Python asks it only about the others.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(("tensorflow.", f"{_OWN_NAME}.")):
            # With the module's name in the error, `from tensorflow import x` would drop the text.
            raise ModuleNotFoundError(explanation(name.replace(_OWN_NAME, "tensorflow")))
