"""The wrappers in which a tensor's data is passed to a writer: `Piece`, `Tie` and `LazyTensor`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box, Shape, checked_ints, checked_shape
from tsckpt._core.types import Array


class Piece:
    """A rectangular part of a larger tensor, with its position in that tensor.

    Save a tensor as several pieces, in any order, as long as they neither overlap nor leave a gap.
    In a template for `like=` or `into=`, a piece selects the part to read. Whether it fits within
    `shape` is checked when it is saved or loaded.

    Args:
        array: The values of this part. It has as many axes as the whole tensor.
        shape: The shape of the whole tensor.
        start: The index in the whole tensor of the first element of `array`.

    Attributes:
        array: The array, as it was given.
        shape: The shape of the whole tensor, as a tuple.
        start: The index of the first element, as a tuple.

    Raises:
        InvalidArgumentError: `shape` or `start` is not a sequence of integers, or `shape` is
            negative or too large.

    Example:
        >>> import numpy as np
        >>> import tsckpt
        >>> with tsckpt.Writer("model") as writer:
        ...     for row in range(2):
        ...         piece = tsckpt.Piece(np.full((1, 3), row), shape=(2, 3), start=(row, 0))
        ...         writer.add("w", piece)
        >>> tsckpt.load("model")["w"].tolist()
        [[0, 0, 0], [1, 1, 1]]
    """

    __slots__ = ("array", "shape", "start")

    def __init__(self, array: Any, *, shape: Iterable[int], start: Iterable[int]) -> None:
        self.array = array
        self.shape = checked_shape(shape)
        self.start = checked_ints("start", start)

    def __repr__(self) -> str:
        return f"Piece({self.array!r}, shape={self.shape}, start={self.start})"


class Tie(NamedTuple):
    """A tensor or `Piece` tied to the earlier name `first`, so a format may store it once."""

    first: str
    value: Any


def unwrap_array(value: Any) -> Any:
    """Return the array inside any `Tie` and `Piece` wrappers."""
    value = value.value if isinstance(value, Tie) else value
    return value.array if isinstance(value, Piece) else value


def rewrap_array(value: Any, array: Any) -> Any:
    """Return `array` in the same `Tie` and `Piece` wrappers as `value`."""
    if isinstance(value, Tie):
        return Tie(value.first, rewrap_array(value.value, array))
    return Piece(array, shape=value.shape, start=value.start) if isinstance(value, Piece) else array


def box_of_piece(piece: Piece, size: Shape) -> Box:
    """Return the box that a piece covers, given its array's shape. Raises if it does not fit."""
    if len(size) == len(piece.start) == len(piece.shape):
        box = tuple(range(at, at + n) for at, n in zip(piece.start, size, strict=True))
        if all(a.start >= 0 and a.stop <= dim for a, dim in zip(box, piece.shape, strict=True)):
            return box
    raise InvalidArgumentError(
        f"a piece of shape {size} at {piece.start} does not fit the shape {piece.shape}"
    )


class LazyTensor:
    """A numeric tensor that is produced a block at a time, so it can be saved in bounded memory.

    `make(start, out)` fills the flat array `out` with the elements from index `start` on, in C
    order. It may be called in any order, and if `is_thread_safe`, by several threads. `first` is
    added to every `start`.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        make: Callable[[int, Array], None],
        first: int = 0,
        is_thread_safe: bool = True,
    ) -> None:
        self.shape, self.dtype, self.make, self.first = shape, dtype, make, first
        self.is_thread_safe = is_thread_safe

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def fill(self, start: int, out: Array) -> None:
        """Fill the flat array `out` with the elements from index `start` on."""
        self.make(self.first + start, out)

    def __getitem__(self, index: tuple[slice, ...]) -> "LazyTensor":
        """Return a box of this tensor. It must be contiguous in C order, as `boxes.cut` ensures."""
        offset = 0
        for dim, axis in zip(self.shape, index, strict=True):
            offset = offset * dim + axis.start
        shape = tuple(axis.stop - axis.start for axis in index)
        return LazyTensor(shape, self.dtype, self.make, self.first + offset, self.is_thread_safe)


class CopyStream(Protocol):
    """An accelerator's stream on which tensors are copied to pinned memory, asynchronously."""

    def new_buffer(self, size: int) -> Array | None:
        """Return that many bytes of pinned memory, or None if no more can be pinned."""

    def synchronize(self) -> None:
        """Wait until all copies that were started are done."""


class AsyncTensor(LazyTensor):
    """A lazy tensor on an accelerator that can also copy it to the host asynchronously.

    `start_copy` is like `make`, but `out` is filled only once `stream` has been synchronized.
    """

    def __init__(
        self, lazy: LazyTensor, stream: CopyStream, start_copy: Callable[[int, Array], None]
    ) -> None:
        super().__init__(lazy.shape, lazy.dtype, lazy.make)
        self.stream, self.start_copy = stream, start_copy


Elements: TypeAlias = Array | LazyTensor
