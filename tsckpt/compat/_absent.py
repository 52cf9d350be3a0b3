"""The error for any of TensorFlow's names that are not here."""

from collections.abc import Callable
from typing import NoReturn


def explanation(name: str) -> str:
    return (
        f"there is no {name}: this is not TensorFlow but tsckpt.compat, which has only its "
        "functions for reading and writing checkpoints"
    )


def refusing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module that TensorFlow calls so."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(explanation(f"{module}.{name}"))

    return refuse
