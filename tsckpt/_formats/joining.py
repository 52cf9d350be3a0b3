"""Buffers tensors until the commit and joins their slices, for formats that cannot slice."""

import math
from collections.abc import Iterator

import numpy as np

from tsckpt._core.boxes import BoxTree, split_flat_range
from tsckpt._core.dtypes import DType
from tsckpt._core.selection import region
from tsckpt._core.slices import Box, Shape, box_of, view, whole_extents
from tsckpt._core.types import Array
from tsckpt._formats.row_blocks import RowBlocks, count_columns
from tsckpt._formats.spool import Spool, Spooled
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._transfer import copying
from tsckpt._transfer.output import Stream, raw_stream
from tsckpt._transfer.workers import ONE_THREAD
from tsckpt._values.pieces import LazyTensor

FEW_COLUMNS = 32  # up to this many slices side by side, joining needs no row blocks


class BufferedTensor:
    """One tensor that has arrived whole or in slices. Each slice is borrowed or spooled to disk."""

    def __init__(self, first: WriteItem, spool: Spool, row_blocks: RowBlocks) -> None:
        self.name = first.name
        self.dtype: DType = first.dtype
        self.shape = first.shape
        self._spool, self._row_blocks = spool, row_blocks
        self._items: list[WriteItem] = []

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def add(self, item: WriteItem) -> None:
        """Hold on to a slice, or to the whole tensor. It is copied unless it can be borrowed."""
        is_lazy_slice = item.extents is not None and isinstance(item.array, LazyTensor)
        if is_lazy_slice or not item.is_borrowed:
            if self.dtype.kind == "O":  # a shallow copy is enough, as strings are immutable
                held = item.array.copy()
            else:
                held = self._spool.put(raw_stream(item.array, self.dtype))
            item = item.with_array(item.extents, held)
        self._items.append(item)

    def objects(self) -> Array:
        """Return a string tensor as one array."""
        whole = np.empty(self.shape, object)
        for box, item in zip(self._boxes(), self._items, strict=True):
            view(whole, box)[...] = item.array
        return whole

    def content(self) -> Stream | Spooled:
        """Return the bytes of a numeric tensor, in C order."""
        if len(self._items) == 1:
            only = self._items[0].array
            return only if isinstance(only, Spooled) else raw_stream(only, self.dtype)
        boxes, slices = self._boxes(), [item.array for item in self._items]
        whole = joined(self.shape, self.dtype, boxes, slices)
        if (columns := count_columns(boxes)) > FEW_COLUMNS:
            whole = self._row_blocks.wrap(whole, columns)
        uncounted = sum(one.nbytes for one in slices if not isinstance(one, Spooled))
        return raw_stream(whole, self.dtype)._replace(array_bytes=uncounted)

    def _boxes(self) -> list[Box]:
        whole = whole_extents(self.shape)
        return [box_of(item.extents or whole, self.shape) for item in self._items]


class TensorBuffer:
    """The buffered tensors, in the order in which they first arrived."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._row_blocks = spool, RowBlocks()
        self._tensors: dict[bytes, BufferedTensor] = {}

    def add(self, item: WriteItem) -> None:
        if item.name not in self._tensors:
            self._tensors[item.name] = BufferedTensor(item, self._spool, self._row_blocks)
        self._tensors[item.name].add(item)

    def __iter__(self) -> Iterator[BufferedTensor]:
        return iter(self._tensors.values())


def joined(
    shape: Shape, dtype: DType, boxes: list[Box], slices: list[Array | Spooled]
) -> LazyTensor:
    """Return a lazy tensor made of those slices. It reads only what it needs of spooled ones."""
    tree = BoxTree.of(boxes)
    stored = [one.byte_range() if isinstance(one, Spooled) else one for one in slices]

    def make(start: int, out: Array) -> None:
        copies = []
        for wanted, part in split_flat_range(shape, start, out):
            for number in tree.touching(wanted):
                target, one = region(wanted, part, boxes[number]), stored[number]
                if isinstance(one, np.ndarray):
                    target.out[...] = view(one, target.ranges)
                else:
                    copies.append(one.copy_to(target))
        copying.run(copies, False, ONE_THREAD)

    return LazyTensor(shape, dtype, make)
