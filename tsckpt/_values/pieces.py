"""The wrappers that say where an array belongs: in a larger tensor, or under a second name.

A tensor of numbers that is made a run at a time, so that it can be saved in bounded memory.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box, Shape, checked_shape, whole_numbers
from tsckpt._core.types import Array


class Piece:
    """The box of a tensor of shape `shape` that begins at `start` and holds `array`."""

    __slots__ = ("array", "shape", "start")

    def __init__(self, array: Any, *, shape: Iterable[int], start: Iterable[int]) -> None:
        self.array = array
        self.shape = checked_shape(shape)
        self.start = whole_numbers("start", start)

    def __repr__(self) -> str:
        return f"Piece({self.array!r}, shape={self.shape}, start={self.start})"


class Tie(NamedTuple):
    """A tensor or `Piece` that an earlier name has too, so that a format may store it once."""

    first: str
    value: Any


def array_in(value: Any) -> Any:
    """Without any `Tie` or `Piece` around it."""
    value = value.value if isinstance(value, Tie) else value
    return value.array if isinstance(value, Piece) else value


def with_array(value: Any, array: Any) -> Any:
    """That array, in whatever `array_in` takes off the value."""
    if isinstance(value, Tie):
        return Tie(value.first, with_array(value.value, array))
    return Piece(array, shape=value.shape, start=value.start) if isinstance(value, Piece) else array


def box_of_piece(piece: Piece, size: Shape) -> Box:
    """Where a piece whose array has the shape `size` lies in its tensor."""
    if len(size) == len(piece.start) == len(piece.shape):
        box = tuple(range(at, at + n) for at, n in zip(piece.start, size, strict=True))
        if all(a.start >= 0 and a.stop <= dim for a, dim in zip(box, piece.shape, strict=True)):
            return box
    raise InvalidArgumentError(
        f"a piece of shape {size} at {piece.start} does not fit the shape {piece.shape}"
    )


class LazyTensor:
    """`make(start, out)` fills a flat array with the elements from `start` on, in C order.

    Threads call it, in any order.
    """

    def __init__(
        self, shape: Shape, dtype: DType, make: Callable[[int, Array], None], first: int = 0
    ) -> None:
        self.shape, self.dtype, self.make, self.first = shape, dtype, make, first

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def fill(self, start: int, out: Array) -> None:
        self.make(self.first + start, out)

    def __getitem__(self, index: tuple[slice, ...]) -> "LazyTensor":
        """Only for a box that is contiguous in C order, as those from `boxes.cut` are."""
        offset = 0
        for dim, axis in zip(self.shape, index, strict=True):
            offset = offset * dim + axis.start
        shape = tuple(axis.stop - axis.start for axis in index)
        return LazyTensor(shape, self.dtype, self.make, self.first + offset)


Elements: TypeAlias = Array | LazyTensor
