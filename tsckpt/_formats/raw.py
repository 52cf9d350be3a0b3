"""Elements as they lie in memory, in C order: how most formats hold numbers."""

import math
from collections.abc import Callable

import numpy as np

from tsckpt import _copy
from tsckpt._core.dtypes import DType
from tsckpt._core.selection import Window
from tsckpt._core.types import Array
from tsckpt._kernels._plan import Copy
from tsckpt._transfer.byte_range import ByteRange, swap_bytes
from tsckpt._transfer.plan import Payload
from tsckpt._transfer.stream import Stream
from tsckpt._transfer.workers import SEGMENT_BYTES, Scratch, Work
from tsckpt._values.lazy import Elements, Lazy

_CACHE_LINE_BYTES = 64
_MAX_SEGMENT_BYTES = 4 << 20


class RawPayload(Payload):
    """Numbers in C order. `swap_unit` is the size of each, if their bytes must be reversed."""

    def __init__(self, byte_range: ByteRange, swap_unit: int = 1) -> None:
        self._range, self._swap_unit = byte_range, swap_unit

    def read(self, window: Window, verify: bool) -> Work:
        return self._range.read(window, verify, self._swap_unit)

    def verify(self) -> Work:
        return self._range.verify()

    def plain_bytes(self) -> ByteRange | None:
        return self._range if self._swap_unit == 1 else None

    def as_copy(self, out: Array | None) -> Copy | None:
        return self._range.copy_to(out) if self._swap_unit == 1 and self._range.size else None


def raw_stream(array: Elements, dtype: DType) -> Stream:
    return Stream.in_segments(
        array.nbytes, byte_source(array, dtype), array.nbytes, _segment_for(array)
    )


def _segment_for(array: Elements) -> int:
    """Of a transposed array, enough rows to use up each cache line that is fetched."""
    if isinstance(array, Lazy) or array.nbytes <= SEGMENT_BYTES:
        return SEGMENT_BYTES
    array = array.squeeze()
    densest = min(range(array.ndim), key=lambda axis: abs(array.strides[axis]) or math.inf)
    wanted = _CACHE_LINE_BYTES * math.prod(array.shape[densest + 1 :])
    return min(wanted + -wanted % SEGMENT_BYTES, _MAX_SEGMENT_BYTES)


def byte_source(array: Elements, dtype: DType) -> Callable[[int, int, Scratch], memoryview]:
    """Gives, by start and size, little-endian bytes in C order: in place if they lie that way."""
    if isinstance(array, Lazy):
        unit = dtype.itemsize
        return lambda start, size, _: _bytes_of(array.run(start // unit, (start + size) // unit))
    swap_unit = 1 if array.dtype.isnative else dtype.swap_unit
    if array.flags.c_contiguous and swap_unit == 1:
        in_place = _bytes_of(array)
        return lambda start, size, _: in_place[start : start + size]

    def gather(start: int, size: int, scratch: Scratch) -> memoryview:
        buffer = scratch.take(size)
        _copy.gather(array, start, buffer)
        if swap_unit > 1:
            swap_bytes(buffer, swap_unit)
        return buffer

    return gather


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
