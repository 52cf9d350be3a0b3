"""The error for TensorFlow names that tsckpt.compat does not provide."""

from collections.abc import Callable
from typing import NoReturn


def unsupported_message(name: str) -> str:
    return (
        f"there is no {name}: this is not TensorFlow but tsckpt.compat, which has only its "
        "functions for reading and writing checkpoints"
    )


def unsupported_getattr(module: str) -> Callable[[str], NoReturn]:
    """Return a module `__getattr__` that raises this error. `module` is the name in TensorFlow."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(unsupported_message(f"{module}.{name}"))

    return refuse
