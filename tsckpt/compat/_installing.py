"""Lets `import tensorflow` give tsckpt.compat, in code that cannot be changed."""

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
    """One of TensorFlow's, with only those members."""
    module = ModuleType(name)
    spec = ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __getattr__=refusing(name), __spec__=spec, __path__=[])
    return module


def reader_module(name: str) -> ModuleType:
    return module_of(
        name, CheckpointReader=CheckpointReader, NewCheckpointReader=NewCheckpointReader
    )


def install() -> None:
    """From now on, `import tensorflow` gives this module, even if TensorFlow is installed.

    Raises `RuntimeError` if TensorFlow has been imported already. A second call does nothing.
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
    """Every module that is here has been imported, so it is asked only for those that are not."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(("tensorflow.", f"{_OWN_NAME}.")):
            # With the module's name in the error, `from tensorflow import x` would drop the text.
            raise ModuleNotFoundError(explanation(name.replace(_OWN_NAME, "tensorflow")))
