"""A package's public names, each imported on first use, so that the command starts quickly."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any


def importing_on_demand(
    package: str, names_by_module: Mapping[str, str], submodules: str = ""
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Its `__getattr__` and `__dir__`. The names are separated by spaces."""
    homes = {name: home for home, names in names_by_module.items() for name in names.split()}
    namespace = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name in submodules.split():
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        return namespace[name]

    return get, lambda: sorted({*namespace, *namespace["__all__"]})


def is_the_command() -> bool:
    """Whether this process is `tsckpt` or `python -m tsckpt`."""
    program = os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0]
    return program == "tsckpt" or sys.orig_argv[1:3] == ["-m", "tsckpt"]
