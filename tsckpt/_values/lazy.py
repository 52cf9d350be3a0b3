"""A tensor of numbers that is made a run at a time, so that it can be saved in bounded memory."""

import math
from collections.abc import Callable
from typing import TypeAlias

from tsckpt._core.dtypes import DType
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array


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
