"""Bounds the work on a pickle, which can refer to one value any number of times."""

import contextlib
from collections.abc import Iterator

from tsckpt._core.errors import CheckpointError, DataLossError
from tsckpt._core.limits import MAX_NESTING, MAX_PICKLE_EXPANSION, MIN_PICKLE_ALLOWANCE

VALUE_COST = 64  # beside that of its name and its own bytes


class OverLimitError(Exception):
    """Unlike a ValueError, it costs more than one value."""


class Allowance:
    """In bytes, roughly those of memory."""

    def __init__(self, pickle_bytes: int) -> None:
        self._left = MIN_PICKLE_ALLOWANCE + MAX_PICKLE_EXPANSION * pickle_bytes

    def add(self, pickle_bytes: int) -> None:
        self._left += MAX_PICKLE_EXPANSION * pickle_bytes

    def spend(self, cost: int, depth: int = 0) -> None:
        self._left -= cost
        if self._left < 0:
            raise OverLimitError(
                f"its pickle repeats values until it is over the limit of {MAX_PICKLE_EXPANSION} "
                "times its size"
            )
        if depth > MAX_NESTING:
            raise OverLimitError(f"its containers nest over the limit of {MAX_NESTING} deep")


@contextlib.contextmanager
def refusing(path: str) -> Iterator[None]:
    """Around the work on that file's pickle."""
    try:
        yield
    except CheckpointError:
        raise
    except (OverLimitError, ValueError) as error:
        raise DataLossError(f"{error!s:.300}", path=path) from None
