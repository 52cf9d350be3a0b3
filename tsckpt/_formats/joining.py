"""Keeps tensors until the commit, and joins their slices, for formats that store only wholes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tsckpt._core.boxes import BoxTree, boxes_of_run, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.selection import Window, window
from tsckpt._core.slices import Box, box_of, shape_of, view, whole_extents
from tsckpt._core.types import Array
from tsckpt._formats.raw import raw_stream
from tsckpt._formats.spool import Spool
from tsckpt._kernels._item import Item
from tsckpt._transfer import workers
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.stream import Stream
from tsckpt._transfer.workers import SEGMENT_BYTES, Scratch
from tsckpt._values.lazy import Elements

_BYTES_PER_COLUMN = 16 << 10
_MAX_SEGMENT_BYTES = 64 << 20


class Kept:
    """One tensor, which has come whole or in slices. It is borrowed, or else spooled."""

    def __init__(self, first: Item, spool: Spool | None) -> None:
        self.name = first.name
        self.dtype: DType = first.dtype
        self.shape = first.shape
        self._spool = spool
        self._boxes: list[Box] = []
        self._slices: list[Elements | Callable[[], ByteRange]] = []

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def add(self, item: Item) -> None:
        self._boxes.append(box_of(item.extents or whole_extents(self.shape), self.shape))
        if self._spool is None:
            self._slices.append(item.array)
        elif self.dtype.kind == "O":  # the strings themselves cannot change
            self._slices.append(item.array.copy())
        else:
            self._slices.append(self._spool.put(raw_stream(item.array, self.dtype)))

    def objects(self) -> Array:
        """All the elements of a tensor of strings."""
        joined = np.empty(self.shape, object)
        for box, array in zip(self._boxes, self._slices, strict=True):
            view(joined, box)[...] = array
        return joined

    def stream(self) -> Stream:
        """The bytes of a tensor of numbers, in C order."""
        slices = [one() if callable(one) else one for one in self._slices]
        if len(slices) > 1:
            return self._joined(slices)
        only = slices[0]
        return (
            Stream.from_file(only) if isinstance(only, ByteRange) else raw_stream(only, self.dtype)
        )

    def _joined(self, slices: list[Any]) -> Stream:
        tree, itemsize = BoxTree(self._boxes), self.dtype.itemsize

        def produce(start: int, size: int, scratch: Scratch) -> memoryview:
            buffer = scratch.take(size)
            rest = np.frombuffer(buffer, self.dtype.numpy)
            for wanted in boxes_of_run(self.shape, start // itemsize, (start + size) // itemsize):
                out, rest = rest[: volume(wanted)].reshape(shape_of(wanted)), rest[volume(wanted) :]
                for number in tree.touching(wanted):
                    _fill(window(wanted, out, self._boxes[number]), slices[number])
            return buffer

        # A spooled slice counted as progress when it was spooled.
        progress = self.nbytes if self._spool is None else 0
        return Stream.in_segments(self.nbytes, produce, progress, self._segment_bytes())

    def _segment_bytes(self) -> int:
        """A segment visits all slices that lie side by side, so with many, it must be long."""
        columns = sum(shape_of(box)[1:] != self.shape[1:] for box in self._boxes)
        wanted = max(columns * _BYTES_PER_COLUMN, SEGMENT_BYTES)
        return min(wanted + -wanted % SEGMENT_BYTES, _MAX_SEGMENT_BYTES)


class Keeper:
    """The tensors that have been kept, in the order in which they first came."""

    def __init__(self, spool: Spool | None) -> None:
        self._spool = spool
        self._tensors: dict[bytes, Kept] = {}

    def add(self, item: Item) -> None:
        if item.name not in self._tensors:
            self._tensors[item.name] = Kept(item, self._spool)
        self._tensors[item.name].add(item)

    def __iter__(self) -> Iterator[Kept]:
        return iter(self._tensors.values())


def _fill(wanted: Window, stored: Array | ByteRange) -> None:
    if isinstance(stored, ByteRange):
        workers.run(stored.read(wanted, verify=False))
    else:
        wanted.out[...] = view(stored, wanted.ranges)
