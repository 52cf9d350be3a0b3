"""The mapping from a position in a pipeline's output to the source rows of that element.

It is pure arithmetic, so resuming at any position replays nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.types import Array
from tsckpt._kernels.arrays import _shuffle

NO_ROW = -1  # the row index that pads a short batch
_ENDLESS = 2**62  # the length of an endless dataset: never reached, and within int64


@dataclass(frozen=True)
class Order:
    """The order of a pipeline's elements, with random access by position.

    `shuffle`, `shard`, `repeat` and `batch` mirror the methods of `Dataset`. Each returns a new
    order whose `rows_at` maps its positions to those of this one.
    """

    length: int
    # Maps flat arrays of positions and their epochs to row indices. It may overwrite the positions.
    rows_at: Callable[[Array, Array], Array] = lambda positions, epochs: positions
    batch_shape: tuple[int, ...] = ()  # the shape of one element's row indices
    has_short_batch: bool = False
    is_endless: bool = False

    def rows(self, start: int, stop: int) -> Array:
        """Return the row indices of the elements from `start` to `stop`, padded with `NO_ROW`."""
        return self.rows_at(np.arange(start, stop), np.zeros(stop - start, np.int64))

    def shuffle(self, seed: int) -> "Order":
        if self.is_endless:
            raise InvalidArgumentError(
                "an endless dataset cannot be shuffled; shuffle, then repeat"
            )

        def rows_at(positions: Array, epochs: Array) -> Array:
            _shuffle.permute(positions, epochs, self.length, seed % 2**64)
            return self.rows_at(positions, epochs)

        return replace(self, rows_at=rows_at)

    def shard(self, count: int, index: int) -> "Order":
        step = min(count, _ENDLESS)
        return replace(
            self,
            length=len(range(index, self.length, count)),
            rows_at=lambda positions, epochs: self.rows_at(positions * step + index, epochs),
        )

    def repeat(self, count: int | None) -> "Order":
        if not self.length or count == 0:
            return replace(self, length=0, is_endless=False)
        if self.is_endless:
            return self
        times = _ENDLESS // self.length if count is None else count
        if times * self.length > _ENDLESS:
            raise InvalidArgumentError("a dataset is limited to 2**62 elements")

        def rows_at(positions: Array, epochs: Array) -> Array:
            passes, positions = np.divmod(positions, self.length)
            return self.rows_at(positions, epochs * times + passes)

        return replace(self, length=times * self.length, rows_at=rows_at, is_endless=count is None)

    def batch(self, size: int, drop_remainder: bool) -> "Order":
        if self.has_short_batch:
            raise InvalidArgumentError(
                "batches of different sizes cannot be batched; pass drop_remainder to the first"
            )
        length, remainder = divmod(self.length, size)
        keeps_remainder = bool(remainder) and not drop_remainder and not self.is_endless
        size = size if length else max(remainder, 1)

        def rows_at(positions: Array, epochs: Array) -> Array:
            members = (positions[:, None] * size + np.arange(size)).reshape(-1)
            absent = np.flatnonzero(members >= self.length)
            members[absent] = 0
            rows = self.rows_at(members, epochs.repeat(size))
            rows[absent] = NO_ROW
            return rows.reshape(len(positions), size, *self.batch_shape)

        return replace(
            self,
            length=length + keeps_remainder,
            rows_at=rows_at,
            batch_shape=(size, *self.batch_shape),
            has_short_batch=keeps_remainder and length > 0,
        )
