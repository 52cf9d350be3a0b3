"""Streams: bytes to be written, of which any thread can produce any range."""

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

WRITE_SEGMENT_BYTES = 2 << 20  # the size of a huge page, so the page cache can use one
_CACHE_LINE_BYTES = 64

Fill: TypeAlias = Callable[[int, memoryview, Scratch], None]  # fills a buffer, from an offset
MakePart: TypeAlias = Callable[[int, Scratch], bytes | memoryview]  # returns a part, by number


class Stream(NamedTuple):
    """A source of `size` bytes: an array or buffer, or a function that produces any range.

    The engine reads an array in C order without the GIL. To call a function it takes the GIL.
    """

    size: int
    content: Array | bytes | memoryview | Fill
    array_bytes: int = 0  # the in-memory size of its arrays, in which progress is counted
    segment_bytes: int = WRITE_SEGMENT_BYTES  # the best size to produce at once

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Stream":
        return cls(len(data), data)

    @classmethod
    def from_file(cls, stored: ByteRange) -> "Stream":
        """Return a stream of the bytes of `stored`, which are not verified."""

        def read(start: int, out: memoryview, _: Scratch) -> None:
            stored.source.read_into(stored.offset + start, out, stored.subject)

        return cls(stored.size, read)

    @classmethod
    def in_parts(cls, sizes: Iterable[int], make: MakePart, array_bytes: int) -> "Stream":
        """Return a stream of parts that can only be produced whole, such as blocks of varints."""
        parts = _Parts(sizes, make)
        return cls(parts.starts[-1], parts.fill, array_bytes)

    def fill(self, start: int, out: memoryview, scratch: Scratch) -> None:
        """Fill `out` with the stream's bytes from `start` on."""
        if callable(self.content):
            self.content(start, out, scratch)
        else:
            _copy.gather(self.content, start, out)

    def join(self) -> bytes:
        """Return all of the stream's bytes."""
        if isinstance(self.content, np.ndarray):
            return self.content.tobytes()
        data = bytearray(self.size)
        self.fill(0, memoryview(data), Scratch())
        return bytes(data)


def raw_stream(array: Elements, dtype: DType) -> Stream:
    """Return a stream of the elements as little-endian bytes in C order."""
    size = array.nbytes
    if not isinstance(array, LazyTensor) and array.dtype.isnative:
        return Stream(size, array, size, _segment_bytes_for(array))
    return _computed_stream(array, dtype, size)


def _computed_stream(array: Elements, dtype: DType, size: int) -> Stream:
    """Return `raw_stream` for a lazy tensor or a big-endian array, which need Python code."""
    if isinstance(array, LazyTensor):

        def make(start: int, out: memoryview, _: Scratch) -> None:
            array.fill(start // dtype.itemsize, np.frombuffer(out, dtype.numpy))

        return Stream(size, _in_whole_elements(dtype.itemsize, make), size)

    def swap(start: int, out: memoryview, _: Scratch) -> None:
        _copy.gather(array, start, out)
        swap_bytes(np.frombuffer(out, dtype.numpy), dtype.swap_unit)

    return Stream(size, _in_whole_elements(dtype.itemsize, swap), size, _segment_bytes_for(array))


def _segment_bytes_for(array: Array) -> int:
    """Return the segment size for an array.

    A transposed array may need larger segments, with enough rows to use up each cache line that is
    fetched.
    """
    if array.nbytes <= WRITE_SEGMENT_BYTES:
        return WRITE_SEGMENT_BYTES
    array = array.squeeze()
    densest = min(range(array.ndim), key=lambda axis: abs(array.strides[axis]) or math.inf)
    wanted = _CACHE_LINE_BYTES * math.prod(array.shape[densest + 1 :])
    return WRITE_SEGMENT_BYTES if wanted <= WRITE_SEGMENT_BYTES else 2 * WRITE_SEGMENT_BYTES


def _in_whole_elements(unit: int, fill: Fill) -> Fill:
    """Wrap `fill` so that it is only asked for whole elements. A segment can end inside one."""

    def widened(start: int, out: memoryview, scratch: Scratch) -> None:
        before, after = start % unit, -(start + len(out)) % unit
        if before or after:
            room = scratch.take(before + len(out) + after)
            fill(start - before, room, scratch.second)
            out[:] = room[before : before + len(out)]
        else:
            fill(start, out, scratch)

    return widened


class _CachedPart:
    """A part that spans several segments, which is cached until all of it has been consumed."""

    def __init__(self, size: int) -> None:
        self.lock, self.remaining = threading.Lock(), size
        self.data: bytes | None = None


class _Parts:
    """Serves byte ranges from parts that can only be produced whole.

    Each part is produced only once. Otherwise, if its array changed, one half could come from
    before the change and the other from after it.
    """

    def __init__(self, sizes: Iterable[int], make: MakePart) -> None:
        self.starts, self._make = [0, *itertools.accumulate(sizes)], make
        self._cached: dict[int, _CachedPart] = {}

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
        """Return a whole part, of which the caller consumes `count` bytes."""
        if count == self._size(number):
            return self._make_checked(number, scratch)
        cached = self._cached.setdefault(number, _CachedPart(self._size(number)))
        with cached.lock:
            if cached.data is None:
                cached.data = bytes(self._make_checked(number, scratch))
            cached.remaining -= count
            if not cached.remaining:
                del self._cached[number]
            return cached.data

    def _make_checked(self, number: int, scratch: Scratch) -> bytes | memoryview:
        data = self._make(number, scratch)
        if len(data) != self._size(number):
            raise RuntimeError("an array was changed while it was being saved")
        return data
