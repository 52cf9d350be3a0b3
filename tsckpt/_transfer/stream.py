"""Bytes that are to be written, any stretch of which any thread can make."""

import bisect
import itertools
import math
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import DType
from tsckpt._core.types import Array
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.copying import swap_bytes
from tsckpt._transfer.workers import Scratch
from tsckpt._values.pieces import Elements, LazyTensor

WRITE_SEGMENT_BYTES = 2 << 20  # a huge page, which the page cache can then take as one
_CACHE_LINE_BYTES = 64

Fill: TypeAlias = Callable[[int, memoryview, Scratch], None]  # from a start, as much as fits
Maker: TypeAlias = Callable[[int, Scratch], bytes | memoryview]  # of the part with that number


class Stream(NamedTuple):
    """The engine takes an array's bytes, in C order, without the GIL. A function it must call."""

    size: int
    content: Array | bytes | memoryview | Fill
    array_bytes: int = 0  # of the arrays that it stands for, in which progress is counted
    segment_bytes: int = WRITE_SEGMENT_BYTES  # that are best made at once

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Stream":
        return cls(len(data), data)

    @classmethod
    def from_file(cls, stored: ByteRange) -> "Stream":
        """Its bytes, unchecked."""

        def read(start: int, out: memoryview, _: Scratch) -> None:
            stored.source.read_into(stored.offset + start, out, stored.subject)

        return cls(stored.size, read)

    @classmethod
    def in_parts(cls, sizes: Iterable[int], make: Maker, array_bytes: int) -> "Stream":
        """From parts that can only be made whole, such as runs of varints."""
        parts = _Parts(sizes, make)
        return cls(parts.starts[-1], parts.fill, array_bytes)

    def fill(self, start: int, out: memoryview, scratch: Scratch) -> None:
        if callable(self.content):
            self.content(start, out, scratch)
        else:
            _copy.gather(self.content, start, out)

    def join(self) -> bytes:
        if isinstance(self.content, np.ndarray):
            return self.content.tobytes()
        data = bytearray(self.size)
        self.fill(0, memoryview(data), Scratch())
        return bytes(data)


def raw_stream(array: Elements, dtype: DType) -> Stream:
    """The little-endian bytes of the elements."""
    size = array.nbytes
    if not isinstance(array, LazyTensor) and array.dtype.isnative:
        return Stream(size, array, size, _segment_for(array))
    return _made_stream(array, dtype, size)


def _made_stream(array: Elements, dtype: DType, size: int) -> Stream:
    if isinstance(array, LazyTensor):

        def make(start: int, out: memoryview, _: Scratch) -> None:
            array.fill(start // dtype.itemsize, np.frombuffer(out, dtype.numpy))

        return Stream(size, in_whole_units(dtype.itemsize, make), size)

    def swap(start: int, out: memoryview, _: Scratch) -> None:
        _copy.gather(array, start, out)
        swap_bytes(np.frombuffer(out, dtype.numpy), dtype.swap_unit)

    return Stream(size, in_whole_units(dtype.itemsize, swap), size, _segment_for(array))


def _segment_for(array: Array) -> int:
    """Of a transposed array, enough rows to use up each cache line that is fetched."""
    if array.nbytes <= WRITE_SEGMENT_BYTES:
        return WRITE_SEGMENT_BYTES
    array = array.squeeze()
    densest = min(range(array.ndim), key=lambda axis: abs(array.strides[axis]) or math.inf)
    wanted = _CACHE_LINE_BYTES * math.prod(array.shape[densest + 1 :])
    return WRITE_SEGMENT_BYTES if wanted <= WRITE_SEGMENT_BYTES else 2 * WRITE_SEGMENT_BYTES


def in_whole_units(unit: int, fill: Fill) -> Fill:
    """Widens what is asked of `fill`, since a segment can end within an element."""

    def widened(start: int, out: memoryview, scratch: Scratch) -> None:
        before, after = start % unit, -(start + len(out)) % unit
        if before or after:
            room = scratch.take(before + len(out) + after)
            fill(start - before, room, scratch.second)
            out[:] = room[before : before + len(out)]
        else:
            fill(start, out, scratch)

    return widened


class _Shared:
    """A part that lies in several segments."""

    def __init__(self, size: int) -> None:
        self.lock, self.untaken = threading.Lock(), size
        self.data: bytes | None = None


class _Parts:
    """Makes each part only once, or the halves of one could come from before and after a change."""

    def __init__(self, sizes: Iterable[int], make: Maker) -> None:
        self.starts, self._make = [0, *itertools.accumulate(sizes)], make
        self._shared: dict[int, _Shared] = {}

    def fill(self, start: int, out: memoryview, scratch: Scratch) -> None:
        number, done = bisect.bisect(self.starts, start) - 1, 0
        while done < len(out):
            skipped = start + done - self.starts[number]
            count = min(self._size(number) - skipped, len(out) - done)
            data = self._take(number, count, scratch)
            out[done : done + count] = memoryview(data)[skipped : skipped + count]
            number, done = number + 1, done + count

    def _size(self, number: int) -> int:
        return self.starts[number + 1] - self.starts[number]

    def _take(self, number: int, count: int, scratch: Scratch) -> bytes | memoryview:
        if count == self._size(number):
            return self._made(number, scratch)
        shared = self._shared.setdefault(number, _Shared(self._size(number)))
        with shared.lock:
            if shared.data is None:
                shared.data = bytes(self._made(number, scratch))
            shared.untaken -= count
            if not shared.untaken:
                del self._shared[number]
            return shared.data

    def _made(self, number: int, scratch: Scratch) -> bytes | memoryview:
        data = self._make(number, scratch)
        if len(data) != self._size(number):
            raise RuntimeError("an array was changed while it was being saved")
        return data
